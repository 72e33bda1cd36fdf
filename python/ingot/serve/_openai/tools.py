"""Tool calls: how a model is told of the tools, and how its calls are read.

A chat template shows its own format when it is given a made-up call. If that is a JSON object with a name and
arguments, it is used. Any other model is told of the tools in its first message.
"""

import json
import re
import secrets
import string
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ingot._errors import Error
from ingot.llm._schema import Matcher, SchemaCompiler
from ingot.llm._tokenizer import Detokenizer
from ingot.serve._openai.requests import Function

Messages = list[dict[str, Any]]
Schema = dict[str, Any]

_INSTRUCTIONS = """You can call these functions, each described in JSON:
{tools}

To call one, write:
<tool_call>{{"name": FUNCTION, "arguments": OBJECT}}</tool_call>
Its result comes back between <tool_response> and </tool_response>."""
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# The keywords of a schema that hold plain values, and those whose keys are no keywords.
_VALUES = ("const", "enum", "default", "examples")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# Mistral's templates take no other form.
_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe(function: Function) -> dict[str, Any]:
    fields = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": fields | {"parameters": function.parameters or _NO_ARGUMENTS}}


@dataclass(frozen=True)
class CallFormat:
    is_native: bool = False
    marker: str = "<tool_call>"
    """What comes before a call. Without one, calls can only start a reply."""
    arguments_key: str = "arguments"

    @staticmethod
    def of(render: Callable[[Messages, dict[str, Any]], str]) -> "CallFormat":
        """`render` gives a conversation as the model's replies are decoded, without special tokens."""
        question = [{"role": "user", "content": "Hello"}]
        function = {"name": "probe", "arguments": {"word": "lorem"}}
        call = {"id": "a" * _ID_LENGTH, "type": "function", "function": function}
        rest: Messages = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "ipsum", "name": "probe", "tool_call_id": call["id"]},
        ]
        parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}}
        variables = {"tools": [describe(Function("probe", "A probe", parameters))]}
        try:
            before, whole = render(question, variables), render(question + rest, variables)
        except Error:
            return CallFormat()
        differences = (at for at, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b)
        reply = whole[next(differences, len(before)) :]
        found = re.search(r'\[?\s*\{\s*"name": ?"probe",\s*"(\w+)": ?\{\s*"word": ?"lorem"', reply)
        if "probe" not in before or "ipsum" not in reply or not found:
            return CallFormat()
        return CallFormat(True, "".join(reply[: found.start()].split()[-1:]), found[1])

    def conversation(
        self, messages: Messages, functions: Sequence[Function]
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages and the variables for the chat template."""
        tools = list(map(describe, functions))
        if self.is_native:
            return messages, {"tools": tools} if tools else {}
        plain: Messages = []
        for number, message in enumerate(messages):
            if message["role"] == "tool":
                result = f"<tool_response>{message['content']}</tool_response>"
                if number > 0 and messages[number - 1]["role"] == "tool":
                    result = f"{plain.pop()['content']}\n{result}"
                plain.append({"role": "user", "content": result})
                continue
            calls = [
                f"<tool_call>{_dumps(each['function'])}</tool_call>" for each in message.get("tool_calls", ())
            ]
            plain.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
            plain[-1].pop("tool_calls", None)
        if tools:
            # Some templates refuse a system message, so none is added.
            text = _INSTRUCTIONS.format(tools="\n".join(_dumps(tool["function"]) for tool in tools))
            plain[0]["content"] = f"{text}\n\n{plain[0]['content']}"
        return plain, {}

    def schema(self, functions: Sequence[Function], reply: Schema | None = None) -> Schema:
        """Of one call, or else of the reply."""
        parts = [(each.parameters or _NO_ARGUMENTS) | {"type": "object"} for each in functions]
        parts += [] if reply is None else [reply]
        options: list[Schema] = [{"$ref": f"#/$defs/{number}"} for number in range(len(parts))]
        for number, function in enumerate(functions):
            fields = {"name": {"const": function.name}, self.arguments_key: options[number]}
            options[number] = _NO_ARGUMENTS | {"properties": fields, "required": list(fields)}
        return {
            "anyOf": options,
            "$defs": {str(n): _moved(part, f"#/$defs/{n}") for n, part in enumerate(parts)},
        }


def _moved(schema: Any, root: str) -> Any:
    """With its references to its own parts, once it lies at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            moved[key] = {name: _moved(each, root) for name, each in value.items()}
        elif key not in _VALUES:
            moved[key] = _moved(value, root)
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return {
        key: value
        for key, value in moved.items()
        if not (key in ("$id", "$schema") and isinstance(value, str))
    }


def _opening(marker: str) -> re.Pattern[str]:
    """Up to the brace of a call: at the start of the text, or after the marker."""
    after_marker = "|" + re.escape(marker) + r"[\s\[]*" if marker else ""
    return re.compile(r"(?:\A[\s\[,;]*" + after_marker + r")(?=\{)")


class StrictCalls:
    """In place of a Matcher: lets the model write anything, but holds each call to the schema."""

    def __init__(self, call: Matcher, form: CallFormat, schemas: SchemaCompiler, text: Detokenizer) -> None:
        # False if a token went from free text too far into a call, which then counts as text.
        self.has_held = True
        self._blank, self._schemas, self._detokenizer = call, schemas, text
        self._opening = _opening(form.marker)
        self._everything = b"\xff" * len(call.mask())
        self._call: Matcher | None = None
        self._free_text = ""

    def mask(self) -> bytes:
        return self._call.mask() if self._call else self._everything

    def add(self, token: int) -> bool:
        piece = self._detokenizer.add(token)
        if self._call:
            if self._call.add(token):
                self._call = None
            return False
        self._free_text += piece
        if self.has_held and (found := self._opening.search(self._free_text)):
            begun, self._free_text = self._free_text[found.end() :].rstrip(), ""
            try:
                self._call = self._blank.copy()
                for each in self._schemas.tokens_of(begun):
                    self._call.add(each)
            except Error:
                self._call, self.has_held = None, False
        return False


class CallReader:
    """Parts a reply, as it is written, into its text and its calls. Whatever is no valid call stays text."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._held = ""
        self._has_text = False
        self._is_in_calls = False

    def add(self, piece: str) -> str:
        """Returns the text that cannot be part of a call."""
        text, marker = self._held + piece, self._form.marker
        if self._is_in_calls or (not self._has_text and text.lstrip()[:1] in ("{", "[")):
            self._is_in_calls, end = True, 0
        elif marker and marker in text:
            self._is_in_calls, end = True, len(text[: text.index(marker)].rstrip())
        else:
            begun = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
            end = len(text[: len(text) - begun].rstrip())
        self._held = text[end:]
        self._has_text |= end > 0
        return text[:end]

    def finish(self, accepts_calls: bool = True) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls as the API has them."""
        marker, rest, calls = self._form.marker, self._held, list[dict[str, Any]]()
        opening = _opening(marker)
        end_marker = re.escape(marker.replace("<", "</", 1)) if "<" in marker else ""
        # A call that follows an end marker needs a marker of its own, as StrictCalls expects.
        closing = re.compile(r"[\s\]]*(?:" + end_marker + r"(?![\s\[,;]*\{))?\s*")
        while accepts_calls and self._is_in_calls and (found := opening.match(rest.lstrip())):
            try:
                value, end = json.JSONDecoder().raw_decode(rest.lstrip(), found.end())
            except (ValueError, RecursionError):
                break
            name, arguments = value.get("name"), value.get(self._form.arguments_key, value.get("arguments"))
            if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
                break
            identifier = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
            function = {
                "name": name,
                "arguments": _dumps(arguments).encode(errors="backslashreplace").decode(),
            }
            calls.append({"id": identifier, "type": "function", "function": function})
            rest = closing.sub("", rest.lstrip()[end:], count=1)
        return rest, calls
