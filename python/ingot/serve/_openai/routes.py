"""/v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import TypeVar

import msgspec

from ingot._errors import InputError
from ingot.serve import _json
from ingot.serve._errors import Refusal
from ingot.serve._http import Exchange
from ingot.serve._metrics import Timing
from ingot.serve._models import Models
from ingot.serve._openai import requests
from ingot.serve._openai.choices import ChatChoice, Fields, TextChoice
from ingot.serve._openai.generator import Generator, Job
from ingot.serve._openai.requests import ChatRequest, CompletionRequest, Function, Request, unsupported
from ingot.serve._openai.tools import CallReader

# OpenAI's, for /v1/completions. A chat may fill the context.
_USUAL_MAX_TOKENS = 16
_TEMPLATE_VARIABLES = ("messages", "tools")
# Below this, handing a prompt to another thread holds the loop up longer than tokenizing it does.
_LEAST_BYTES_FOR_THREAD = 2048

_Tokens = TypeVar("_Tokens")


def describe_error(refusal: Refusal) -> Fields:
    kind = "invalid_request_error" if refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR else "server_error"
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.field, "code": refusal.code}}


async def end_stream(exchange: Exchange, refusal: Refusal) -> None:
    await exchange.send_events([_json.encode(describe_error(refusal))], is_last=True)


def _describe_model(models: Models, name: str) -> Fields:
    generator, adapter = models.generator(name)
    fields = {"id": name, "object": "model", "created": generator.created, "owned_by": "ingot"}
    return fields | {"parent": adapter and generator.name, "max_model_len": generator.llm.max_context}


async def _list_models(models: Models, exchange: Exchange) -> None:
    models.require_loaded()
    data = [_describe_model(models, name) for name in models.generators]
    await exchange.respond_with_json({"object": "list", "data": data})


async def _show_model(models: Models, exchange: Exchange, name: str) -> None:
    await exchange.respond_with_json(_describe_model(models, name))


async def _tokenize(body: bytes, work: Callable[..., _Tokens], *arguments: object) -> _Tokens:
    return (
        work(*arguments) if len(body) < _LEAST_BYTES_FOR_THREAD else await asyncio.to_thread(work, *arguments)
    )


def _job(
    request: Request,
    generator: Generator,
    prompts: list[list[int]],
    asked: int | None,
    usual: int,
    **more: object,
) -> Job:
    context, longest = generator.llm.max_context, max(map(len, prompts))
    if longest + (asked or 1) > context:
        message = (
            f"the prompt has {longest} tokens and the completion {asked or 1}, but the context is {context}"
        )
        raise Refusal(HTTPStatus.BAD_REQUEST, message, "context_length_exceeded")
    settings = request.sampling() | {"max_tokens": asked or usual, "seed": request.seed} | more
    return Job(prompts, settings, request.n)


async def _answer(
    exchange: Exchange,
    request: Request,
    generator: Generator,
    job: Job,
    choices: Sequence[TextChoice | ChatChoice],
    timing: Timing,
) -> None:
    is_chat = isinstance(request, ChatRequest)
    head: Fields = {
        "id": ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12),
        "object": "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion",
        "created": int(time.time()),
        "model": request.model,
    }
    wants_usage = bool(request.stream_options and request.stream_options.include_usage)
    # All of a chunk but its choice is the same each time.
    before = _json.encode(head | ({"usage": None} if wants_usage else {}))[:-1] + b',"choices":['
    kept: list[list[Fields]] = [[] for _ in choices]
    async with generator.run(job, timing) as run:
        while not run.is_over:
            events = []
            for piece in await run.read():
                deltas = choices[piece.choice].deltas(piece, run)
                if request.stream:
                    events += [b"%b%b]}" % (before, msgspec.json.encode(delta)) for delta in deltas]
                else:
                    kept[piece.choice] += deltas
            if events:
                await exchange.send_events(events)
    read, written = sum(map(len, job.prompts)), sum(run.token_counts.values())
    usage = {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}
    if request.stream:
        last = [_json.encode(head | {"choices": []} | usage)] if wants_usage else []
        await exchange.send_events([*last, b"[DONE]"], is_last=True)
    else:
        whole = [choice.whole(deltas) for choice, deltas in zip(choices, kept, strict=True)]
        await exchange.respond_with_json(head | {"choices": whole} | usage)


async def _complete(models: Models, exchange: Exchange) -> None:
    body = await exchange.read()
    request = await _json.apart(len(body), requests.read, body, CompletionRequest)
    generator, adapter = models.generator(request.model)
    with generator.meter.request() as timing:
        given, wants_logprobs = await _json.apart(len(body), request.prompts), request.logprobs is not None
        if not 1 <= len(given) * request.n <= requests.MOST_CHOICES:
            raise InputError(f"the number of prompts times n must be from 1 to {requests.MOST_CHOICES}")
        if request.best_of not in (None, request.n):
            raise unsupported("best_of", "is supported only if it equals n")
        if request.echo and wants_logprobs:
            raise unsupported("echo", "is not supported with logprobs, as a prompt's are not computed")
        prompts = await _tokenize(body, generator.prompt_tokens, given)
        more = {"adapter": adapter, "json_schema": request.schema(), "top_logprobs": request.logprobs}
        job = _job(request, generator, prompts, request.max_tokens, _USUAL_MAX_TOKENS, **more)
        choices = list[TextChoice]()
        for prompt in given:
            text = prompt if isinstance(prompt, str) else generator.text_of(prompt) if request.echo else ""
            for _ in range(request.n):
                choices.append(
                    TextChoice(generator, len(choices), wants_logprobs, text * request.echo, len(text))
                )
        await _answer(exchange, request, generator, job, choices, timing)


def _callable(request: ChatRequest) -> list[Function]:
    """The functions that the reply may call."""
    functions, choice = [tool.function for tool in request.tools], request.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise InputError("two tools have one name")
    for function in functions:
        kind = (function.parameters or {}).get("type", "object")
        if "object" not in (kind if isinstance(kind, list) else [kind]):
            raise unsupported("tools", f"has '{function.name}', whose parameters must be of type object")
    if isinstance(choice, requests.Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise InputError("tool_choice asks for a function that is not among the tools")
    return [] if choice == "none" else functions


async def _chat(models: Models, exchange: Exchange) -> None:
    body = await exchange.read()
    request = await _json.apart(len(body), requests.read, body, ChatRequest)
    generator, adapter = models.generator(request.model)
    with generator.meter.request() as timing:
        if request.top_logprobs and not request.logprobs:
            raise unsupported("top_logprobs", "needs logprobs")
        if len(limits := {request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise InputError("max_tokens and max_completion_tokens differ")
        if request.chat_template_kwargs.keys() & _TEMPLATE_VARIABLES:
            raise unsupported("chat_template_kwargs", "cannot replace the messages or the tools")
        functions, form, schema = _callable(request), generator.call_format, request.schema()
        messages, variables = await _json.apart(
            len(body),
            lambda: form.conversation(list(map(requests.plain_message, request.messages)), functions),
        )
        prompt = await _tokenize(
            body, generator.chat_tokens, messages, variables | request.chat_template_kwargs
        )

        is_optional = request.tool_choice == "auto"
        if functions and not is_optional and schema is not None:
            # The reply is one call, with no text to hold to the format. A wrong format is still an error.
            await asyncio.to_thread(generator.check_schema, schema)
        holds_only_calls = is_optional and schema is None and any(function.strict for function in functions)
        if functions and (not is_optional or schema is not None or holds_only_calls):
            schema = form.schema(functions, schema if is_optional else None)
        more = {"adapter": adapter, "json_schema": schema, "top_logprobs": request.top_logprobs}
        job = _job(request, generator, [prompt], next(iter(limits), None), generator.llm.max_context, **more)
        job.holds_only_calls = holds_only_calls
        names, most_calls = (
            {function.name for function in functions},
            None if request.parallel_tool_calls else 1,
        )
        choices = [
            ChatChoice(
                generator, index, request.logprobs, CallReader(form, names) if names else None, most_calls
            )
            for index in range(request.n)
        ]
        await _answer(exchange, request, generator, job, choices, timing)


ROUTES: list[tuple[str, str, Callable[..., Awaitable[None]]]] = [
    ("POST", "/v1/chat/completions", _chat),
    ("POST", "/v1/completions", _complete),
    ("GET", "/v1/models", _list_models),
    ("GET", "/v1/models/(.+)", _show_model),
]
