"""A choice as each of the two endpoints shows it, in pieces or whole."""

from typing import Any

from ingot.serve._openai.generator import Generator, Piece, Run
from ingot.serve._openai.tools import CallReader

Fields = dict[str, Any]

# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


def _text(spelling: bytes) -> str:
    """OpenAI's form for a token that is part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class TextChoice:
    """For /v1/completions. `echo` comes before the text."""

    def __init__(
        self, generator: Generator, index: int, wants_logprobs: bool, echo: str, offset: int
    ) -> None:
        self._generator, self._index, self._wants_logprobs = generator, index, wants_logprobs
        self._echo, self._offset = echo, offset

    def deltas(self, piece: Piece, run: Run) -> list[Fields]:
        text, self._echo = self._echo + piece.text, ""
        fields = {"index": self._index, "text": text, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._generator.tokenizer is None:
            fields["token_ids"] = piece.tokens
        elif not (text or piece.finish_reason or self._wants_logprobs):
            return []
        if self._wants_logprobs:
            fields["logprobs"] = self._logprobs(piece)
        return [fields]

    def _logprobs(self, piece: Piece) -> Fields:
        spell = self._generator.bytes_of
        fields: Fields = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for at, (token, logprob) in enumerate(zip(piece.tokens, piece.logprobs, strict=True)):
            ranked = [*(piece.top_logprobs[at] if piece.top_logprobs else ()), (token, logprob)]
            fields["tokens"].append(_text(spell(token)))
            fields["token_logprobs"].append(max(logprob, _LEAST_LOGPROB))
            fields["top_logprobs"].append({_text(spell(each)): max(x, _LEAST_LOGPROB) for each, x in ranked})
            fields["text_offset"].append(self._offset)
            # Each character counts at its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spell(token))
        return fields

    def whole(self, deltas: list[Fields]) -> Fields:
        fields = deltas[-1] | {"text": "".join(delta["text"] for delta in deltas)}
        if "token_ids" in fields:
            fields["token_ids"] = [token for delta in deltas for token in delta["token_ids"]]
        if self._wants_logprobs:
            lists = {
                name: [x for delta in deltas for x in delta["logprobs"][name]] for name in fields["logprobs"]
            }
            fields["logprobs"] = lists
        return fields


class ChatChoice:
    """For /v1/chat/completions. Each tool call comes whole, at the end."""

    def __init__(
        self,
        generator: Generator,
        index: int,
        wants_logprobs: bool,
        calls: CallReader | None,
        most_calls: int | None,
    ) -> None:
        self._generator, self._index, self._wants_logprobs = generator, index, wants_logprobs
        self._calls, self._most_calls = calls, most_calls
        self._has_begun = False

    def _chunk(self, delta: Fields, logprobs: Fields | None = None, reason: str | None = None) -> Fields:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def deltas(self, piece: Piece, run: Run) -> list[Fields]:
        chunks = [] if self._has_begun else [self._chunk({"role": "assistant", "content": ""})]
        self._has_begun = True
        text, reason, calls = piece.text, piece.finish_reason, list[Fields]()
        if self._calls:
            text = self._calls.add(text)
            if reason:
                strict = run.strict.get(self._index)
                rest, calls = self._calls.finish(strict is None or strict.has_held)
                text += rest
        if text or self._wants_logprobs:
            chunks.append(
                self._chunk({"content": text}, self._logprobs(piece) if self._wants_logprobs else None)
            )
        for number, call in enumerate(calls[: self._most_calls]):
            chunks.append(self._chunk({"tool_calls": [{"index": number} | call]}))
        if reason:
            chunks.append(self._chunk({}, None, "tool_calls" if calls and reason == "stop" else reason))
        return chunks

    def _logprobs(self, piece: Piece) -> Fields:
        def describe(token: int, logprob: float) -> Fields:
            spelling = self._generator.bytes_of(token)
            return {
                "token": _text(spelling),
                "logprob": max(logprob, _LEAST_LOGPROB),
                "bytes": list(spelling),
            }

        content = []
        for at, chosen in enumerate(zip(piece.tokens, piece.logprobs, strict=True)):
            ranked = piece.top_logprobs[at] if piece.top_logprobs else ()
            content.append(describe(*chosen) | {"top_logprobs": [describe(*each) for each in ranked]})
        return {"content": content, "refusal": None}

    def whole(self, deltas: list[Fields]) -> Fields:
        text = "".join(each["delta"].get("content", "") for each in deltas)
        calls = [call for each in deltas for call in each["delta"].get("tool_calls", ())]
        message: Fields = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        if calls:
            message["tool_calls"] = [
                {name: call[name] for name in ("id", "type", "function")} for call in calls
            ]
        content = [token for each in deltas if each["logprobs"] for token in each["logprobs"]["content"]]
        return {
            "index": self._index,
            "message": message,
            "logprobs": {"content": content, "refusal": None} if self._wants_logprobs else None,
            "finish_reason": deltas[-1]["finish_reason"],
        }
