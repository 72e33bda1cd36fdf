"""An LLM on an event loop, behind a queue."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

from ingot import _core
from ingot._errors import Error, InputError, OverloadedError
from ingot.llm import LLM
from ingot.llm._completion import Draft
from ingot.llm._tokenizer import Detokenizer, Tokenizer
from ingot.serve._errors import Refusal
from ingot.serve._metrics import Metrics, Timing
from ingot.serve._openai.tools import CallFormat, Messages, StrictCalls
from ingot.serve._settings import Settings

# Tokenizing holds the GIL, so a text that cannot fit is refused unread.
MOST_CHARACTERS_A_TOKEN = 32

_COUNTERS = {
    "prefix_cache_hit_tokens_total": "shared_tokens",
    "computed_tokens_total": "computed_tokens",
    "generated_tokens_total": "generated_tokens",
    "preemptions_total": "preemptions",
    "steps_total": "steps",
}


@dataclass
class Job:
    prompts: list[list[int]]
    settings: dict[str, Any]
    """Those of `LLM.generate`, and `top_logprobs`."""
    copies: int = 1
    """Choice `i * copies + j` is copy j of prompt i."""
    holds_only_calls: bool = False
    """Whether the schema is for the tool calls in a reply, and not for all of it."""


class Piece(NamedTuple):
    choice: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    finish_reason: str | None


def _unfollowable(error: Error) -> InputError:
    """For a schema that leads nowhere. It is the client's fault, and the later lines quote the reply."""
    return InputError(str(error).partition("\n")[0])


class _Gate:
    """Admits as many sequences as a step holds. The others wait here, where they can be refused."""

    def __init__(self, room: int, settings: Settings) -> None:
        self.room = self._free = room
        self.waiting: collections.deque[tuple[int, asyncio.Future[None]]] = collections.deque()
        self._settings = settings

    async def enter(self, count: int) -> None:
        if not self.waiting and count <= self._free:
            self._free -= count
            return
        if len(self.waiting) >= self._settings.max_queue_size:
            raise OverloadedError(f"{len(self.waiting)} requests are waiting, which is the limit")
        admitted = asyncio.get_running_loop().create_future()
        self.waiting.append((count, admitted))
        try:
            await asyncio.wait([admitted], timeout=self._settings.max_queue_time)
            if not admitted.done():
                raise OverloadedError(
                    f"the request has waited for its limit of {self._settings.max_queue_time} s"
                )
        except BaseException:
            if not admitted.done():
                self.waiting.remove((count, admitted))
            self.leave(count if admitted.done() else 0)
            raise

    def leave(self, count: int) -> None:
        self._free += count
        while self.waiting and self.waiting[0][0] <= self._free:
            count, admitted = self.waiting.popleft()
            self._free -= count
            admitted.set_result(None)


@dataclass
class Run:
    """The choices of one job, as they are written."""

    news: asyncio.Event
    # For each copy.
    generations: list[_core.Generation]
    drafts: list[list[Draft]]
    strict: dict[int, StrictCalls]
    on_first_token: Any
    token_counts: collections.Counter[int] = field(default_factory=collections.Counter)
    finished: int = 0

    @property
    def is_over(self) -> bool:
        return self.finished == len(self.drafts) * len(self.drafts[0])

    async def read(self) -> list[Piece]:
        """All that has come since the last call, so a reader that lags gets fewer and longer pieces."""
        while not (pieces := self._poll()):
            await self.news.wait()
        if self.on_first_token:
            self.on_first_token()
            self.on_first_token = None
        return pieces

    def _poll(self) -> list[Piece]:
        pieces = []
        for copy, generation in enumerate(self.generations):
            for number, tokens, logprobs, reason, ranked in generation.poll():
                draft, choice = self.drafts[copy][number], number * len(self.generations) + copy
                if draft.finish_reason:
                    continue
                try:
                    text = draft.extend(tokens, logprobs, reason)
                    mask = draft.matcher.mask() if draft.matcher and not draft.finish_reason else None
                except Error as error:
                    raise (_unfollowable(error) if draft.matcher else error) from None
                if draft.finish_reason:
                    generation.cancel(number)
                    self.finished += 1
                    # Those after a stop string do not count.
                    kept = len(draft.completion(False).tokens) - self.token_counts[choice]
                    tokens, logprobs = tokens[:kept], logprobs[:kept]
                elif mask is not None:
                    generation.allow(number, mask)
                self.token_counts[choice] += len(tokens)
                pieces.append(Piece(choice, text, tokens, logprobs, ranked, draft.finish_reason))
        return pieces

    def cancel(self) -> None:
        for generation in self.generations:
            for number in range(len(self.drafts[0])):
                generation.cancel(number)


class Generator:
    """Warm once it is made."""

    def __init__(self, name: str, llm: LLM, settings: Settings, metrics: Metrics) -> None:
        self.name, self.llm, self.created = name, llm, int(time.time())
        self.tokenizer = llm._tokenizer if isinstance(llm._tokenizer, Tokenizer) else None
        self.call_format = CallFormat.of(lambda *given: self.text_of(llm._chat_tokens(*given)))
        with contextlib.suppress(Error):  # Only the requests that need it fail for it.
            llm._schemas  # noqa: B018  It indexes the vocabulary.
        llm.warmup()
        self._after_warmup = llm.stats()
        self._gate = _Gate(self._after_warmup["max_running"], settings)
        self._inbox = _core.Inbox()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()
        llm._engine.ring(self._inbox)
        self.meter = metrics.add(name, "1", self._readings)

    def text_of(self, tokens: Sequence[int]) -> str:
        if self.tokenizer is None:
            raise InputError(f"'{self.name}' has no tokenizer")
        if not all(0 <= token < self.llm._engine.vocabulary for token in tokens):
            raise InputError(f"a prompt's tokens must be from 0 to {self.llm._engine.vocabulary - 1}")
        return self.tokenizer.decode(tokens)

    def bytes_of(self, token: int) -> bytes:
        return self.llm._schemas.bytes_of(token) if self.tokenizer else b"token_id:%d" % token

    def _require_room(self, characters: int) -> None:
        if characters > MOST_CHARACTERS_A_TOKEN * self.llm.max_context:
            message = (
                f"the prompt has {characters} characters, but the context is {self.llm.max_context} tokens"
            )
            raise Refusal(HTTPStatus.BAD_REQUEST, message, "context_length_exceeded")

    def _invalid(self, error: Error) -> InputError:
        """Clients know a model by its name, and not by its folder."""
        return InputError(str(error).replace(str(self.llm._folder), self.name))

    def prompt_tokens(self, prompts: Sequence[str | list[int]]) -> list[list[int]]:
        self._require_room(max(map(len, prompts)))
        try:
            return self.llm._tokens_of(prompts, "prompt")
        except Error as error:
            raise self._invalid(error) from None

    def chat_tokens(self, messages: Messages, variables: dict[str, Any]) -> list[int]:
        self._require_room(len(str(messages)) + len(str(variables)))
        try:
            return self.llm._chat_tokens(messages, variables)
        except Error as error:
            raise self._invalid(error) from None

    def check_schema(self, schema: dict[str, Any]) -> None:
        try:
            self.llm._schemas.compile(schema).mask()
        except Error as error:
            raise _unfollowable(self._invalid(error)) from None

    def _start(self, job: Job, timing: Timing) -> Run:
        run = Run(
            self._news, [], [], {}, lambda: self.meter.first_tokens.add(time.perf_counter_ns() - timing.start)
        )
        seed = job.settings["seed"]
        for copy in range(job.copies):
            call = job.settings | {
                "prompts": job.prompts,
                "seed": None if seed is None else (seed + copy) % 2**64,
            }
            try:
                generation, drafts = self.llm._start(call)
            except InputError as error:
                raise self._invalid(error) from None
            run.generations.append(generation)
            run.drafts.append(drafts)
            for number, draft in enumerate(drafts):
                if draft.matcher and self.tokenizer and job.holds_only_calls:
                    strict = StrictCalls(
                        draft.matcher, self.call_format, self.llm._schemas, Detokenizer(self.tokenizer)
                    )
                    draft.matcher = run.strict[number * job.copies + copy] = strict  # type: ignore[assignment]
                if draft.matcher:
                    try:
                        mask = draft.matcher.mask()
                    except Error as error:
                        run.cancel()
                        raise _unfollowable(error) from None
                    generation.allow(number, mask)
        return run

    def _wake_readers(self) -> None:
        self._inbox.take()
        self._news.set()
        self._news.clear()

    @contextlib.asynccontextmanager
    async def run(self, job: Job, timing: Timing) -> AsyncIterator[Run]:
        """However the block ends, no work is left behind."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._news = loop, asyncio.Event()
            loop.add_reader(self._inbox.fileno(), self._wake_readers)
        count, queued = min(len(job.prompts) * job.copies, self._gate.room), time.perf_counter_ns()
        await self._gate.enter(count)
        try:
            self.meter.waits.add(time.perf_counter_ns() - queued)
            # A schema may take long to compile.
            has_schema = job.settings["json_schema"] is not None
            run = (
                await asyncio.to_thread(self._start, job, timing) if has_schema else self._start(job, timing)
            )
            try:
                yield run
            finally:
                run.cancel()
        finally:
            self._gate.leave(count)

    def _readings(self) -> dict[str, float]:
        stats = self.llm.stats()
        return {name: stats[key] - self._after_warmup[key] for name, key in _COUNTERS.items()} | {
            "queue_length": len(self._gate.waiting) + stats["waiting"],
            "sequences": stats["running"],
            "kv_cache_usage_ratio": 1 - stats["free_pages"] / stats["pages"],
            "kv_cache_tokens": stats["pages"] * stats["page_size"],
        }
