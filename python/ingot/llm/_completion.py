"""What follows a prompt, and how it is put together from the engine's tokens."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ingot._core import Generation
from ingot.llm._schema import Matcher
from ingot.llm._tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Completion:
    """What the model has written after one prompt."""

    text: str | None
    """Without special tokens, and up to any stop string. None if there is no tokenizer."""
    tokens: list[int]
    """With the end token, or the one that completed the stop string."""
    logprobs: list[float] | None
    """If they were asked for: the model's own for each token, before temperature, penalties and filters."""
    finish_reason: str
    """Either "stop", or "length" where `max_tokens` or the context ran out."""


class Draft:
    """A completion that is being written."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        continued: Sequence[int],
        stop: Sequence[str],
        end_tokens: Collection[int],
        matcher: Matcher | None,
    ) -> None:
        self.matcher = matcher
        self.finish_reason: str | None = None
        self._detokenizer = None if tokenizer is None else Detokenizer(tokenizer, continued)
        self._stop = stop
        self._stop_tokens = set() if tokenizer is None else tokenizer.special_tokens(stop)
        self._end_tokens = end_tokens
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._pieces: list[str] = []
        self._held = ""  # It may be the start of a stop string.

    def extend(self, tokens: list[int], logprobs: list[float], finish_reason: str | None) -> str:
        """Returns the text that is settled now. Tokens after a stop string are dropped."""
        settled = len(self._pieces)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self._tokens.append(token)
            self._logprobs.append(logprob)
            if token in self._stop_tokens:
                finish_reason = "stop"
                break
            if self._detokenizer and token not in self._end_tokens:
                self._write(self._detokenizer.add(token))
            if self.finish_reason:
                return "".join(self._pieces[settled:])
            if self.matcher and self.matcher.add(token):
                finish_reason = "stop"
        if finish_reason and self._detokenizer:
            self._write(self._detokenizer.rest())
            self._pieces.append(self._held)
        self.finish_reason = self.finish_reason or finish_reason
        return "".join(self._pieces[settled:])

    def _write(self, piece: str) -> None:
        text = self._held + piece
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            text = text[: min(found)]
            end = len(text)
        else:
            starts = range(max(len(text) - max(map(len, self._stop), default=0), 0), len(text))
            end = next(
                (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)), len(text)
            )
        self._pieces.append(text[:end])
        self._held = text[end:]

    def completion(self, with_logprobs: bool) -> Completion:
        assert self.finish_reason
        text = "".join(self._pieces) if self._detokenizer else None
        return Completion(text, self._tokens, self._logprobs if with_logprobs else None, self.finish_reason)


def follow(generation: Generation, drafts: Sequence[Draft]) -> Iterator[str]:
    """Writes the drafts, and yields their new text.

    The first piece is empty, and comes at once. From then on, however it ends, no work is left behind.
    """
    try:
        for number, draft in enumerate(drafts):
            if draft.matcher:
                generation.allow(number, draft.matcher.mask())
        yield ""
        while news := generation.read():
            for number, tokens, logprobs, finish_reason in news:
                draft = drafts[number]
                if draft.finish_reason:
                    continue
                text = draft.extend(tokens, logprobs, finish_reason)
                if draft.finish_reason:
                    generation.cancel(number)
                elif draft.matcher:
                    generation.allow(number, draft.matcher.mask())
                if text:
                    yield text
    finally:
        cancel_all(generation, len(drafts))


def cancel_all(generation: Generation, count: int) -> None:
    """Dropping the generation does the same, but a traceback may keep it for long."""
    for number in range(count):
        generation.cancel(number)
