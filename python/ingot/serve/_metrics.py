"""What /metrics shows, in Prometheus's format."""

import asyncio
import bisect
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ingot.serve._errors import status_of

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LABELS = ["model", "version"]
_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)] + [100.0]
_ROWS = [2**power for power in range(11)]
_OUTCOMES = ("success", "invalid", "refused", "cancelled", "error")
_DURATIONS = {
    "request_duration": ("successes", "From a request's arrival to its answer, if it succeeds"),
    "queue_duration": ("waits", "From a request's arrival in the queue to its start"),
    "time_to_first_token": ("first_tokens", "From a request's arrival to its first token"),
}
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


class Durations:
    """A histogram of nanoseconds. It takes no lock, as only the event loop adds to it."""

    def __init__(self) -> None:
        self.total = 0
        self._counts = [0] * (len(_SECONDS) + 1)

    @property
    def count(self) -> int:
        return sum(self._counts)

    def add(self, elapsed: int) -> None:
        self.total += elapsed
        self._counts[bisect.bisect_left(_SECONDS, elapsed * 1e-9)] += 1

    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, _SECONDS), "+Inf"], itertools.accumulate(self._counts), strict=True))


class Meter:
    """Counts the requests of one model. `read` gives any of `_READINGS`, and "batches" by their size."""

    def __init__(self, labels: list[str], read: Callable[[], Readings]) -> None:
        self.labels, self.read = labels, read
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.successes, self.failures = Durations(), Durations()
        self.waits, self.first_tokens = Durations(), Durations()
        self.last_success = 0.0

    def request(self) -> "Timing":
        return Timing(self)


class Timing:
    """A context around one request."""

    __slots__ = ("_meter", "start")

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.start = time.perf_counter_ns()

    def __enter__(self) -> "Timing":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        meter = self._meter
        meter.outcomes[_outcome_of(error) if error else "success"] += 1
        (meter.failures if error else meter.successes).add(time.perf_counter_ns() - self.start)
        if not error:
            meter.last_success = time.time()


class Metrics:
    def __init__(self) -> None:
        self._meters: list[Meter] = []
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)

    def add(self, name: str, version: str, read: Callable[[], Readings]) -> Meter:
        self._meters.append(Meter([name, version], read))
        return self._meters[-1]

    def collect(self) -> Iterator[Any]:
        meters = list(self._meters)
        requests = CounterMetricFamily(
            "ingot_requests", "Requests that have ended", labels=[*_LABELS, "outcome"]
        )
        for meter, outcome in itertools.product(meters, _OUTCOMES):
            requests.add_metric([*meter.labels, outcome], meter.outcomes[outcome])
        yield requests
        for name, (member, text) in _DURATIONS.items():
            histogram = HistogramMetricFamily(f"ingot_{name}_seconds", text, labels=_LABELS)
            for meter in meters:
                durations = getattr(meter, member)
                histogram.add_metric(meter.labels, durations.buckets(), durations.total * 1e-9)
            yield histogram
        readings = [(meter.labels, meter.read()) for meter in meters]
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
