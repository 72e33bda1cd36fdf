"""A server's limits. Each is also a flag of `ingot serve`."""

from dataclasses import dataclass, field, fields
from typing import Any

from ingot._errors import OptionError

MOST_SECONDS = 24 * 3600


def _setting(default: float, text: str, least: float = 1) -> Any:
    return field(default=default, metadata={"help": text, "least": least})


@dataclass(frozen=True)
class Settings:
    """Times are in seconds. A model's config.pbtxt overrides those that it has too."""

    max_batch_size: int = _setting(64, "The most rows that are joined into a batch")
    max_queue_delay: float = _setting(0.0, "How long a request may wait for others to join it", 0)
    max_queue_size: int = _setting(1024, "The most requests that may wait for one model")
    max_queue_time: float = _setting(10.0, "A request that has waited this long is refused", 1e-3)
    max_body_size: int = _setting(64 << 20, "The most bytes in a request")
    max_pending_bytes: int = _setting(1 << 30, "The most bytes in all unanswered requests together")
    max_connections: int = _setting(4096, "The most HTTP connections, and the most gRPC calls")
    idle_timeout: float = _setting(60.0, "A connection that makes no progress for this long is closed", 0.1)
    max_sequences: int = _setting(1024, "The most sequences that one model keeps a State for")
    sequence_timeout: float = _setting(60.0, "A sequence without a request for this long expires", 1e-3)
    drain_timeout: float = _setting(30.0, "How long SIGTERM waits for the requests in flight", 0)

    def __post_init__(self) -> None:
        for each in fields(self):
            value, least = getattr(self, each.name), each.metadata["least"]
            kinds, most = ((int,), 1 << 40) if each.type is int else ((int, float), MOST_SECONDS)
            if type(value) not in kinds or not least <= value <= most:
                what = "a whole number" if each.type is int else "seconds"
                raise OptionError(f"{each.name} is {value!r}, but must be {what} from {least} to {most}")
        if self.max_body_size > self.max_pending_bytes:
            raise OptionError(
                f"max_body_size is {self.max_body_size}, so max_pending_bytes must be at least as much"
            )
