"""What /metrics shows, in Prometheus's format."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

import prometheus_client
from prometheus_client import Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ingot.serve._errors import status_of

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LABELS = ["model", "version"]
_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)] + [100]
_ROWS = [2**power for power in range(11)]
_OUTCOMES = ("success", "invalid", "refused", "cancelled", "error")
# What a model reports when it is asked, by the name that follows "ingot_".
_READINGS = {
    "queue_length": "Requests that are waiting",
    "sequences": "Sequences that have a State, or that a language model is generating",
    "plans": "Plans in the Program's cache",
    "kv_cache_usage_ratio": "The share of the KV cache's pages that sequences hold",
    "kv_cache_tokens": "The tokens that the KV cache has room for",
    "prefix_cache_hit_tokens_total": "Tokens that were found in the KV cache",
    "computed_tokens_total": "Tokens that the model has read",
    "generated_tokens_total": "Tokens that the model has written",
    "preemptions_total": "Sequences that gave up their pages, to be computed again",
    "steps_total": "Steps of a language model",
}

Readings = Mapping[str, Any]


def _outcome_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    status = status_of(error)
    return "refused" if status == HTTPStatus.SERVICE_UNAVAILABLE else "invalid" if status < 500 else "error"


class Meter:
    """Counts the requests of one model. Times are in nanoseconds."""

    def __init__(self, metrics: "Metrics", labels: list[str]) -> None:
        self._metrics, self._labels = metrics, labels
        self._outcomes = {outcome: metrics.requests.labels(*labels, outcome) for outcome in _OUTCOMES}
        self._latency = metrics.latency.labels(*labels)
        self._queue = metrics.queue.labels(*labels)
        # For Triton's statistics: a count and a time.
        self.successes, self.failures, self.waits = [0, 0], [0, 0], [0, 0]
        self.last_success_ms = 0

    def request(self) -> "Timing":
        return Timing(self)

    def note_end(self, elapsed: int, error: BaseException | None) -> None:
        totals = self.failures if error else self.successes
        totals[0] += 1
        totals[1] += elapsed
        self._outcomes[_outcome_of(error) if error else "success"].inc()
        if not error:
            self._latency.observe(elapsed * 1e-9)
            self.last_success_ms = time.time_ns() // 1_000_000

    def note_wait(self, elapsed: int) -> None:
        self.waits[0] += 1
        self.waits[1] += elapsed
        self._queue.observe(elapsed * 1e-9)

    def note_first_token(self, elapsed: int) -> None:
        self._metrics.first_token.labels(*self._labels).observe(elapsed * 1e-9)


class Timing:
    """A context around one request."""

    __slots__ = ("_meter", "start")

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.start = time.perf_counter_ns()

    def __enter__(self) -> "Timing":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._meter.note_end(time.perf_counter_ns() - self.start, error)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = prometheus_client.CollectorRegistry()

        def histogram(name: str, text: str) -> Any:
            return Histogram(f"ingot_{name}_seconds", text, _LABELS, buckets=_SECONDS, registry=registry)

        self.requests = Counter("ingot_requests", "Requests", [*_LABELS, "outcome"], registry=registry)
        self.latency = histogram("request_duration", "From a request's arrival to its answer, if it succeeds")
        self.queue = histogram("queue_duration", "From a request's arrival in the queue to its start")
        self.first_token = histogram("time_to_first_token", "From a request's arrival to its first token")
        self._readers: list[tuple[list[str], Callable[[], Readings]]] = []
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def add(self, name: str, version: str, read: Callable[[], Readings]) -> Meter:
        """`read` gives any of `_READINGS`, and as "batches" the number of those of each size."""
        self._readers.append(([name, version], read))
        return Meter(self, [name, version])

    def collect(self) -> Iterator[Any]:
        readings = [(labels, read()) for labels, read in self._readers]
        for name, text in _READINGS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"ingot_{name}", text, labels=_LABELS)
            for labels, values in readings:
                if name in values:
                    family.add_metric(labels, values[name])
            yield family
        sizes = HistogramMetricFamily("ingot_batch_size", "Rows in each batch", labels=_LABELS)
        for labels, values in readings:
            if (batches := values.get("batches")) is not None:
                buckets = [
                    (f"{most}.0", sum(n for rows, n in batches.items() if rows <= most)) for most in _ROWS
                ]
                buckets.append(("+Inf", sum(batches.values())))
                sizes.add_metric(labels, buckets, sum(rows * n for rows, n in batches.items()))
        yield sizes

    async def text(self) -> bytes:
        # A language model reports between two steps.
        return bytes(await asyncio.to_thread(prometheus_client.generate_latest, self._registry))
