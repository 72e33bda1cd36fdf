"""Text to tokens, and tokens to text as they arrive."""

from collections.abc import Sequence
from pathlib import Path

from ingot._errors import InputError, ModelError
from ingot.llm._extra import require
from ingot.llm._folder import read_text

_MOST_CONTEXT = 8


class Tokenizer:
    """A folder's tokenizer.json. Safe from many threads."""

    def __init__(self, file: Path) -> None:
        library = require("tokenizers", "working with text")
        self.definition = read_text(file)
        try:
            self._tokenizer = library.Tokenizer.from_str(self.definition)
        except Exception as error:  # It raises no type of its own.
            raise ModelError(f"'{file}' is no valid tokenizer: {error}") from error
        # Some files keep the settings of their training, which would cut a prompt short or pad it.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a prompt is not valid Unicode: {error}") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def special_tokens(self, texts: Sequence[str]) -> set[int]:
        """The tokens that these texts name and that `decode` leaves out."""
        added = self._tokenizer.get_added_tokens_decoder() if texts else {}
        return {number for number, token in added.items() if token.special and token.content in texts}


class Detokenizer:
    """Gives the text that each token adds, and holds a character back until all its bytes have come.

    SentencePiece drops the space that starts a text, so a continuation needs the tokens `before` it.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        # A token's text depends on what precedes it, so the last piece is decoded again with it.
        self._window: list[int] = []
        self._given_tokens = 0
        self._given_length = 0
        for count in range(1, min(len(before), _MOST_CONTEXT) + 1):
            window = [int(token) for token in before[-count:]]
            if (text := tokenizer.decode(window)) and "\N{REPLACEMENT CHARACTER}" not in text:
                self._window, self._given_tokens, self._given_length = window, count, len(text)
                break

    def add(self, token: int) -> str:
        self._window.append(token)
        piece = self.rest()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        del self._window[: self._given_tokens]
        self._given_tokens = len(self._window)
        self._given_length = len(self._tokenizer.decode(self._window))
        return piece

    def rest(self) -> str:
        return self._tokenizer.decode(self._window)[self._given_length :]
