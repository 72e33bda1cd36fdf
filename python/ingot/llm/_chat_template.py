"""A checkpoint's chat template, run as transformers runs it: in Jinja's immutable sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ingot._errors import InputError, ModelError
from ingot.llm._extra import require
from ingot.llm._folder import read_settings, read_text

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _sandbox() -> "jinja2.Environment":
    require("jinja2", "a chat template")
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """Marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        sources = read_text(file) if file.exists() else settings.get("chat_template")
        if not sources:
            raise ModelError(f"'{folder}' has no chat template, so it can only continue a plain prompt")
        environment = _sandbox()
        try:
            named = [{"name": "default", "template": sources}] if isinstance(sources, str) else sources
            self._templates = {each["name"]: environment.from_string(each["template"]) for each in named}
        except Exception as error:
            raise ModelError(f"the chat template of '{folder}' is not valid: {error}") from error
        tokens = read_settings(folder / "special_tokens_map.json") | {
            name: value for name, value in settings.items() if value is not None
        }
        self._special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in tokens.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(self, messages: Messages, variables: Mapping[str, object]) -> str:
        """The conversation so far, and the start of the assistant's reply."""
        if (
            not isinstance(messages, Sequence)
            or not messages
            or not all(isinstance(message, Mapping) and "role" in message for message in messages)
        ):
            raise InputError('messages must be a list of one or more {"role": ..., "content": ...}')
        name = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        usual = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._templates[name].render({**self._special_tokens, **usual, **variables})
        except InputError:
            raise
        except Exception as error:  # A template can raise whatever its expressions do.
            raise InputError(f"the chat template fails on these messages: {error!r}") from error
