"""Token masks that hold a completion to a JSON schema, from llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from ingot._errors import Error, ModelError, OptionError
from ingot.llm._extra import require
from ingot.llm._tokenizer import Tokenizer

Schema = Mapping[str, object] | str

# With free whitespace, a model that is unsure can write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    """Follows one completion."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary)

    def mask(self) -> bytes:
        bits = bytes(self._matcher.compute_bitmask())
        self._check()
        return bits[: 4 * -(-self._vocabulary // 32)]

    def add(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"json_schema cannot be followed: {self._matcher.get_error()}")


class SchemaCompiler:
    """Indexes a vocabulary once, for any number of schemas."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: list[int]) -> None:
        self._library = require("llguidance", "json_schema")
        self._vocabulary = vocabulary
        end = end_tokens or None
        try:
            self._tokenizer = self._library.LLTokenizer(tokenizer.definition, eos_token=end)
            if self._tokenizer.vocab_size < vocabulary:
                self._tokenizer = self._library.LLTokenizer(tokenizer.definition, vocabulary, end)
        except ValueError as error:
            raise ModelError(f"json_schema cannot be used with this model's tokenizer: {error}") from error

    def bytes_of(self, token: int) -> bytes:
        """They may be part of a character."""
        return bytes(self._tokenizer.decode_bytes([token]))

    def tokens_of(self, text: str) -> list[int]:
        """Those that spell exactly this text."""
        return list(self._tokenizer.tokenize_str(text))

    def compile(self, schema: Schema) -> Matcher:
        kind = self._library.LLMatcher
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            matcher = kind(
                self._tokenizer, kind.grammar_from_json_schema(text, defaults=_LAYOUT), log_level=0
            )
        except (TypeError, ValueError) as error:
            raise OptionError(f"json_schema is not valid: {error}") from error
        if matcher.is_error():
            raise OptionError(f"json_schema is not valid: {matcher.get_error()}")
        return Matcher(matcher, self._vocabulary)
