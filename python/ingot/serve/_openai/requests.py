"""The requests' fields. One that is not here, or has a value that cannot be honoured, is refused."""

from http import HTTPStatus
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from ingot._errors import InputError
from ingot.serve import _json
from ingot.serve._errors import Refusal

MOST_CHOICES = 128

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Count = Annotated[int, Meta(ge=1, le=2**31)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]

# Fields that are accepted only with a value that asks for nothing.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "logit_bias": ({},),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "suffix": ("",),
}
# Fields that only label a request.
_LABELS = ("user", "safety_identifier", "metadata", "prompt_cache_key")


class _Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(_Fields):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(_Fields):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: FunctionCall


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class Message(msgspec.Struct):
    """Clients send a reply back whole, so the assistant's may have other fields."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Request(_Fields, kw_only=True):
    model: str
    max_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    temperature: float | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    # These are not OpenAI's.
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    def schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None:
            return None
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise InputError("response_format has json_schema if, and only if, that is its type")
        if wanted.json_schema:
            return wanted.json_schema.schema
        return {"type": "object"} if wanted.type == "json_object" else None

    def sampling(self) -> dict[str, Any]:
        """As `LLM.generate` takes it."""
        names = ("temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return {name: getattr(self, name) for name in (*names, "stop", "ignore_eos")} | {
            # With a top_p of 0 only the likeliest token is left, and a top_k of -1 keeps all.
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else self.top_k and max(self.top_k, 0),
        }


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[Any]
    logprobs: _Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or (self.prompt and type(self.prompt[0]) is int):
            return [_json.convert(self.prompt, str | list[int])]  # type: ignore[arg-type]
        return _json.convert(self.prompt, list[str | list[int]])


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


_Kind = TypeVar("_Kind", bound=Request)


def unsupported(field: str, reason: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, f"{field} {reason}", "unsupported_parameter", field)


def read(body: bytes, kind: type[_Kind]) -> _Kind:
    given = _json.parse(body)
    if not isinstance(given, dict):
        raise InputError("the body must be a JSON object")
    fields = {}
    for name, value in given.items():
        if value is None or name in _LABELS or value in _IDLE_VALUES.get(name, ()):
            continue
        if name not in kind.__struct_fields__:
            raise unsupported(name, "is not supported")
        fields[name] = value
    request = _json.convert(fields, kind)
    for message in fields.get("messages", ()):
        for name, value in message.items():
            if value is not None and name not in Message.__struct_fields__ and message["role"] != "assistant":
                raise unsupported("messages", f"has the field '{name}', which is not supported")
    if request.stream_options and not request.stream:
        raise unsupported("stream_options", "needs stream")
    return request


def plain_message(message: Message) -> dict[str, Any]:
    """As chat templates take it."""
    content = message.content
    if isinstance(content, list):
        if other := next((part for part in content if part.type != "text" or part.text is None), None):
            raise unsupported("messages", f"has a part of type '{other.type}', but each must be text")
        content = "\n".join(part.text or "" for part in content)
    if content is None and not message.tool_calls:
        raise InputError(f"a message of the {message.role} has no content")
    plain: dict[str, Any] = {"role": message.role.replace("developer", "system"), "content": content or ""}
    plain |= {name: value for name in ("name", "tool_call_id") if (value := getattr(message, name))}
    for call in message.tool_calls or ():
        text = call.function.arguments.encode(errors="surrogatepass") or b"{}"
        function = {"name": call.function.name, "arguments": _json.parse(text, "a tool call's arguments")}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain
