"""The ASGI application, which `ingot serve` and Ray Serve both run."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus

from ingot._core import Program
from ingot.llm import LLM
from ingot.serve import _metrics
from ingot.serve._access import Access
from ingot.serve._errors import Refusal, report
from ingot.serve._http import Exchange, Message, Receive, Send, Traffic
from ingot.serve._kserve import http as kserve
from ingot.serve._models import Models
from ingot.serve._openai import routes as openai
from ingot.serve._settings import Settings

Handler = Callable[..., Awaitable[None]]

_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")
_WHAT_IS_SERVED = (
    "OpenAI's clients have /v1/models, /v1/completions and /v1/chat/completions, "
    "and Triton's have /v2/models/NAME/infer and /v2/health/ready"
)
_HEADERS: dict[int, list[tuple[bytes, bytes]]] = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.SERVICE_UNAVAILABLE: [(b"retry-after", b"1")],
}


async def _show_metrics(models: Models, exchange: Exchange) -> None:
    await exchange.respond([await models.metrics.text()], _metrics.CONTENT_TYPE)


# A handler takes the models, the exchange, and the groups of its path. The first that matches is taken.
_ROUTES: list[tuple[str, re.Pattern[str], Handler]] = [
    (method, re.compile(path), handler)
    for method, path, handler in (*kserve.ROUTES, *openai.ROUTES, ("GET", "/metrics", _show_metrics))
]


class Application:
    """Serves Programs by the Open Inference Protocol, and LLMs by OpenAI's API, on one event loop.

    Args:
        models: By name. They are warm when this returns. With None, it is not ready until they are added.
        access: By default, there is no API key, and the Host header must name the loopback interface.
    """

    def __init__(
        self,
        models: Mapping[str, Program | LLM] | None,
        settings: Settings | None = None,
        access: Access | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self.access = access or Access()
        self.traffic = Traffic(self.settings)
        self.models = Models(self.settings)
        # For a POST that no route takes.
        self.default_handler: Handler | None = None
        for name, model in (models or {}).items():
            self.models.add(name, model)
        self.models.is_loaded = models is not None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        exchange = Exchange(scope, receive, send, self.traffic)
        try:
            try:
                handler, groups = self._route(exchange)
                await handler(self.models, exchange, *groups)
            except Exception as error:
                await self._refuse(exchange, report(error))
        except asyncio.CancelledError:
            if exchange.is_abandoned:
                return
            if not self.models.is_draining:
                raise
            # The time for draining is over.
            if not exchange.has_started or exchange.is_streaming:
                await self._refuse(
                    exchange, Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")
                )
        finally:
            exchange.close()

    def _route(self, exchange: Exchange) -> tuple[Handler, tuple[str | None, ...]]:
        path, headers = exchange.path, exchange.headers
        self.access.check_host(headers)
        if path not in _HEALTH_PATHS:
            self.access.check_key(headers.get(b"authorization", b""))
        self.access.check_origin(headers)
        for method, pattern, handler in _ROUTES:
            if method == exchange.method and (match := pattern.fullmatch(path)):
                return handler, match.groups()
        if self.default_handler and exchange.method == "POST":
            return self.default_handler, ()
        if any(pattern.fullmatch(path) for _, pattern, _ in _ROUTES):
            raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} does not take {exchange.method}")
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is nothing at {path}: {_WHAT_IS_SERVED}")

    async def _refuse(self, exchange: Exchange, refusal: Refusal) -> None:
        if exchange.has_started:
            await openai.end_stream(exchange, refusal)
            return
        is_openai = exchange.path.startswith("/v1/") and bool(
            self.models.generators or not self.default_handler
        )
        body = openai.describe_error(refusal) if is_openai else {"error": str(refusal)}
        await exchange.respond_with_json(body, refusal.status, _HEADERS.get(refusal.status, ()))
