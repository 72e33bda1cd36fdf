"""ingot.Batcher."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ingot import _core
from ingot._core import Program, State, Tensor
from ingot._errors import OptionError

_LONGEST_WAIT = 24 * 3600


def _microseconds(name: str, seconds: float) -> int:
    if not isinstance(seconds, int | float) or not 0 <= seconds <= _LONGEST_WAIT:
        raise OptionError(f"{name} is {seconds!r}, but must be from 0 to {_LONGEST_WAIT} seconds")
    return round(seconds * 1e6)


def _timeout(seconds: float | None) -> int | None:
    return None if seconds is None else _microseconds("timeout", seconds)


class Batcher:
    """Joins the requests of many threads or tasks along the batch axis, and runs them as one.

    It does so only where the compiler proves that rows do not affect each other. Any other request runs
    alone, and a request fails only if it would fail alone.

    Args:
        max_batch_size: The most rows that are joined. A larger request runs alone.
        max_queue_delay: How many seconds a request may wait for others to join it. With 0, a batch is what
            arrived while the one before it ran.
        preferred_batch_sizes: A batch of one of these sizes, or above them all, waits no longer.
        max_queue_size: The most requests that may wait. One more is an OverloadedError.
        workers: How many batches run at once; by default, 2 on a GPU and 1 on the CPU.
    """

    def __init__(
        self,
        program: Program,
        *,
        max_batch_size: int = 64,
        max_queue_delay: float = 0,
        preferred_batch_sizes: Sequence[int] = (),
        max_queue_size: int = 1024,
        workers: int | None = None,
    ) -> None:
        delay = _microseconds("max_queue_delay", max_queue_delay)
        try:
            self._batcher = _core.Batcher(
                program, max_batch_size, delay, preferred_batch_sizes, max_queue_size, workers
            )
        except TypeError:
            raise OptionError("a Batcher takes a Program, and its sizes and counts are integers") from None
        # Also at exit, when its threads must stop before the libraries that they run in are unloaded.
        weakref.finalize(self, self._batcher.close)

    def run(
        self, inputs: Mapping[str, object], *, state: State | None = None, timeout: float | None = None
    ) -> dict[str, Tensor | Any]:
        """As `Program.run`. A request that has not started within `timeout` seconds is an OverloadedError."""
        return self._batcher.run(inputs, state, _timeout(timeout))

    async def run_async(
        self, inputs: Mapping[str, object], *, state: State | None = None, timeout: float | None = None
    ) -> dict[str, Tensor | Any]:
        """The same for asyncio. Cancelling the task cancels the request."""
        return (await self._reply(inputs, state, _timeout(timeout)))[0]

    async def _reply(
        self, inputs: Mapping[str, object], state: State | None, timeout_us: int | None
    ) -> tuple[dict[str, Tensor | Any], int, int]:
        """The outputs, and the nanoseconds in the queue and after it."""
        import ingot._inbox  # Not at the top, as asyncio would slow `import ingot`.

        ticket, future = ingot._inbox.start(self._batcher.submit, inputs, state, timeout_us)
        try:
            return await future  # type: ignore[no-any-return]
        except BaseException:
            self._batcher.cancel(ticket)
            raise
        finally:
            del future  # Its error refers to this frame, and the cycle would keep the inputs.

    def warmup(self, sample: Mapping[str, object], *, state: State | None = None) -> bool:
        """Compiles and captures what batches of such requests need, and says whether they are joined."""
        return self._batcher.warmup(sample, state)

    def stats(self) -> dict[str, Any]:
        """`waiting` requests; and by their rows, the number of `batches` and their `nanoseconds` in all."""
        waiting, batches = self._batcher.stats()
        return {
            "waiting": waiting,
            "batches": {rows: count for rows, (count, _) in batches.items()},
            "nanoseconds": {rows: time for rows, (_, time) in batches.items()},
        }

    def close(self) -> None:
        """Cancels every request, refuses later ones, and waits for the threads."""
        self._batcher.close()

    def __enter__(self) -> "Batcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
