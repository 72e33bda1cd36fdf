"""Triton's sequence ids, each with a State."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ingot._core import State
from ingot._errors import InputError, OverloadedError
from ingot.serve._settings import Settings

_LONGEST_ID = 128


@dataclass(frozen=True)
class Step:
    """A request's place in its sequence."""

    sequence: int | str
    starts: bool
    ends: bool

    @staticmethod
    def of(parameters: Mapping[str, Any]) -> "Step":
        sequence = parameters.get("sequence_id")
        starts, ends = (parameters.get(name, False) for name in ("sequence_start", "sequence_end"))
        if not sequence:
            raise InputError("the model keeps state, so a request needs a sequence_id other than 0")
        is_number = type(sequence) is int and 0 < sequence < 2**64
        if not is_number and not (type(sequence) is str and len(sequence) <= _LONGEST_ID):
            raise InputError(f"sequence_id must be a positive integer, or up to {_LONGEST_ID} characters")
        if type(starts) is not bool or type(ends) is not bool:
            raise InputError("sequence_start and sequence_end must be true or false")
        return Step(sequence, starts, ends)


class _Sequence:
    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.requests = 0
        # None unless it has started and not ended.
        self.state: State | None = None
        self.is_broken = False
        self.expiry: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def in_turn(self, patience: float) -> AsyncIterator[None]:
        try:
            await asyncio.wait_for(self.turn.acquire(), patience if self.requests > 1 else None)
        except asyncio.TimeoutError:
            raise OverloadedError(f"the request has waited for its limit of {patience} s") from None
        try:
            yield
        finally:
            self.turn.release()


class Sequences:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self.timeout = timeout
        self._settings = settings
        self._sequences: dict[int | str, _Sequence] = {}
        self._requests = 0

    def __len__(self) -> int:
        return len(self._sequences)

    @contextlib.asynccontextmanager
    async def turn(self, step: Step, new_state: Callable[[], State], patience: float) -> AsyncIterator[State]:
        """The requests of a sequence take turns in the order of their arrival, within `patience` seconds.

        One that fails leaves the State as it was. One that is cancelled may or may not have run, so it ends
        the sequence.
        """
        if self._requests >= self._settings.max_queue_size:
            raise OverloadedError(f"{self._requests} requests are waiting, which is the limit")
        if step.sequence not in self._sequences and step.starts and len(self) >= self._settings.max_sequences:
            raise OverloadedError(f"there are {len(self)} sequences, which is the limit")
        sequence = self._sequences.setdefault(step.sequence, _Sequence())
        if sequence.expiry:
            sequence.expiry.cancel()
        sequence.requests += 1
        self._requests += 1
        try:
            async with sequence.in_turn(patience):
                if step.starts:
                    sequence.state, sequence.is_broken = None, False
                state = await asyncio.to_thread(new_state) if step.starts else sequence.state
                if state is None or (sequence.is_broken and not step.starts):
                    raise InputError(
                        f"sequence {step.sequence!r} has not started, or has ended or expired: its first "
                        "request needs sequence_start"
                    )
                yield state
                sequence.state = None if step.ends else state
        except asyncio.CancelledError:
            sequence.is_broken = True
            raise
        finally:
            self._requests -= 1
            sequence.requests -= 1
            if sequence.requests == 0 and (sequence.state is None or sequence.is_broken):
                del self._sequences[step.sequence]
            elif sequence.requests == 0:
                loop = asyncio.get_running_loop()
                sequence.expiry = loop.call_later(self.timeout, self._sequences.pop, step.sequence)
