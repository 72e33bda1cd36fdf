"""Who may call a server."""

import hmac
import ipaddress
from collections.abc import Iterable, Mapping
from http import HTTPStatus

from ingot._errors import OptionError
from ingot.serve._errors import Refusal

_MOST_REMEMBERED_HOSTS = 64


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _name_in(authority: str) -> str:
    """Without the port, and the brackets of an IPv6 address."""
    name, colon, port = authority.lower().rpartition(":")
    is_port = colon and port.isdigit() and (":" not in name or name.endswith("]"))
    return (name if is_port else authority.lower()).removeprefix("[").removesuffix("]").removesuffix(".")


class Access:
    """Checks of the API key, and of the Host and Origin headers, which keep web pages from using a server.

    Args:
        api_key: If given, every request but those for health needs `Authorization: Bearer KEY`.
        hosts: The names that the Host header may have, beside localhost. "*" allows any.
        any_address: Whether it may have any IP address, and not only one of the loopback interface. Rebinding
            a DNS name cannot produce one.
    """

    def __init__(
        self, api_key: str | None = None, hosts: Iterable[str] = (), *, any_address: bool = False
    ) -> None:
        if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
            raise OptionError("an API key must be one or more ASCII characters, without spaces")
        self._key = api_key and api_key.encode()
        self.has_key = api_key is not None
        self._hosts = {"localhost", *map(_name_in, [hosts] if isinstance(hosts, str) else hosts)}
        self._any_address = any_address
        self._accepted: set[bytes] = set()

    def check_key(self, authorization: bytes) -> None:
        if not self._key:
            return
        scheme, _, key = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
            message = "this server needs its API key, in the header 'Authorization: Bearer KEY'"
            raise Refusal(HTTPStatus.UNAUTHORIZED, message, "invalid_api_key")

    def check_host(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host", b"")
        if host in self._accepted:
            return
        name = _name_in(host.decode("latin-1"))
        address = _address(name)
        if not ({name, "*"} & self._hosts or (address and (self._any_address or address.is_loopback))):
            raise Refusal(HTTPStatus.FORBIDDEN, f"the host '{name}' is not allowed: see --allow-host")
        if len(self._accepted) < _MOST_REMEMBERED_HOSTS:
            self._accepted.add(host)

    def check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        origin = headers.get(b"origin")
        if origin is not None and origin.lower().partition(b"://")[2] != headers.get(b"host", b"?").lower():
            raise Refusal(HTTPStatus.FORBIDDEN, "requests from another origin are not allowed")
