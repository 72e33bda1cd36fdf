"""ingot.LLM."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ingot import _core
from ingot._calibration import Progress
from ingot._errors import Error, InputError, OptionError
from ingot.llm._chat_template import ChatTemplate, Messages
from ingot.llm._completion import Completion, Draft, cancel_all, follow
from ingot.llm._defaults import Defaults
from ingot.llm._folder import find_folder
from ingot.llm._schema import Schema, SchemaCompiler
from ingot.llm._tokenizer import Tokenizer

Prompt = str | Sequence[int]

_Part = TypeVar("_Part")


class LLM:
    """A language model with its KV cache. The calls of all threads join one batch.

    Args:
        model: A folder as transformers writes it, with safetensors, or a name on the Hugging Face hub.
        target: "auto", "ref", "cpu", "cuda" or "hip".
        device: Which GPU.
        threads: For CPU work; by default, one for each processor.
        precision: "fp32", "fp16", "bf16", "fp8", "int8" or "int4"; by default, as the weights are stored.
        calibration: For int4: texts or lists of tokens, with which the weights are rounded by GPTQ.
        kv_cache: "fp8" keeps keys and values in a byte each; by default, they follow `precision`.
        max_context: The most tokens in a prompt and its completion together. By default the model's, or else
            as many as the cache holds.
        memory_limit: The most bytes that the KV cache may take.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        target: str = "auto",
        *,
        device: int = 0,
        threads: int | None = None,
        precision: str | None = None,
        calibration: Iterable[Prompt] | None = None,
        kv_cache: str | None = None,
        max_context: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        options = dict(locals())  # The extension picks those that it knows.
        self._folder = find_folder(model)
        self._defaults = Defaults(self._folder)
        # These are read now, so that the folder may go, but only a call that needs one fails for it.
        self._tokenizer: Tokenizer | Error = InputError(
            f"'{self._folder}' has no tokenizer.json, so it works on lists of tokens, and not on text"
        )
        self._template: ChatTemplate | Error = self._tokenizer
        if (self._folder / "tokenizer.json").exists():
            self._tokenizer = _attempt(Tokenizer, self._folder / "tokenizer.json")
            self._template = _attempt(ChatTemplate, self._folder)
        samples = None if options.pop("calibration") is None else self._tokens_of(calibration, "calibration")
        if samples == []:
            raise InputError("calibration has no samples")
        self._adapters: list[str] = []
        with Progress() as progress:
            self._engine = _core.LLM(self._folder, options | {"samples": samples, "progress": progress})

    @property
    def target(self) -> str:
        """The target in use, such as "cpu" or "cuda"."""
        return self._engine.target

    @property
    def max_context(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._engine.max_context

    @property
    def adapters(self) -> list[str]:
        """The names that `add_adapter` has been given."""
        return list(self._adapters)

    def warmup(self) -> None:
        """Compiles ahead of traffic: the model for every size of step, and the usual kinds of sampling.

        Call it after adding adapters.
        """
        unset = dict.fromkeys(("top_k", "top_p", "min_p", "json_schema"))
        calls: list[dict[str, Any]] = [
            {},
            {"temperature": 1.0},
            {"temperature": 1.0, "top_p": 0.9},
            {"json_schema": {}},
        ]
        self._engine.warmup([self._sampling(unset | call) for call in calls] + [{"top_logprobs": 1}])

    def stats(self) -> dict[str, int]:
        """Counts of pages, sequences, steps and tokens."""
        return self._engine.stats()

    def add_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Reads a PEFT LoRA from a folder or the hub, for `adapter=name`.

        The first compiles the model again with room for several. Choosing one compiles nothing.
        """
        if not isinstance(name, str):
            raise OptionError(f"an adapter's name is {name!r}, but must be a string")
        self._engine.add_adapter(name, find_folder(folder))
        self._adapters.append(name)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights as they are run, without adapters, as a checkpoint that transformers loads."""
        self._engine.save(folder)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 256,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        logprobs: bool = False,
        json_schema: Schema | None = None,
        adapter: str | None = None,
    ) -> list[Completion]:
        """Completes each prompt, which is a text or a list of tokens.

        A setting that is None is generation_config.json's, and otherwise off.

        Args:
            max_tokens: A completion also ends where the context does.
            temperature: 0 takes the likeliest token. If it is None and a filter is given, it is 1.
            top_k: Keeps this many of the likeliest tokens; 0 keeps all.
            top_p: Keeps the fewest of those whose probability reaches this, and any that tie with the last.
            min_p: Keeps the tokens that are at least this share as likely as the likeliest.
            repetition_penalty: As in transformers, for the tokens in the prompt or after it; 1 is none.
            presence_penalty: Is taken from the logit of each token that has been generated.
            frequency_penalty: The same, for each time that it has been.
            seed: A prompt's random numbers depend on this alone. By default, each draws its own.
            stop: Texts that end a completion, and are left out of it.
            ignore_eos: Goes on past the model's end tokens.
            logprobs: Also gives each token's log-probability.
            json_schema: The text is JSON that fits this schema, unless `max_tokens` cuts it short.
            adapter: A name that `add_adapter` has been given.
        """
        generation, drafts = self._start(locals())
        try:
            for _ in follow(generation, drafts):
                pass
        except KeyboardInterrupt:  # It may come before `follow` has begun.
            cancel_all(generation, len(drafts))
            raise
        return [draft.completion(logprobs) for draft in drafts]

    def chat(
        self, messages: Messages, *, template_variables: Mapping[str, object] | None = None, **settings: Any
    ) -> Completion:
        """The assistant's reply to a list of {"role": ..., "content": ...}. The settings are `generate`'s.

        The chat template also sees `template_variables`, such as {"enable_thinking": False}.
        """
        return self.generate([self._chat_tokens(messages, template_variables)], **settings)[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        *,
        template_variables: Mapping[str, object] | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """The text of `chat` or of `generate`, in pieces as it is written. Dropping the iterator stops it."""
        _present(self._tokenizer)
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given = self._chat_tokens(given, template_variables)
        elif template_variables:
            raise OptionError("template_variables are for messages, but this prompt is none")
        call = inspect.signature(self.generate).bind([given], **settings)
        call.apply_defaults()
        pieces = follow(*self._start(call.arguments))
        next(pieces)  # Closing a generator that has not begun would stop nothing.
        return pieces

    def _chat_tokens(self, messages: Messages, variables: Mapping[str, object] | None) -> list[int]:
        tokenizer = _present(self._tokenizer)
        if not isinstance(variables, Mapping | None):
            raise OptionError(f"template_variables is {variables!r}, but must be a dict")
        # The template writes the special tokens itself.
        return _Conversation(
            tokenizer.encode(_present(self._template).render(messages, variables or {}), False)
        )

    def _tokens_of(self, given: object, argument: str) -> list[list[int]]:
        prompts = [given] if isinstance(given, str) else given
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
            raise InputError(f"{argument} is of type {type(given).__name__}, but must be a list")
        lists = []
        for number, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                tokens = _present(self._tokenizer).encode(prompt)
            else:
                tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            if not isinstance(tokens, list | tuple | range):
                kind = type(prompt).__name__
                raise InputError(
                    f"{argument}[{number}] is of type {kind}, but must be a text or a list of tokens"
                )
            lists.append(tokens if isinstance(tokens, _Conversation) else list(tokens))
        return lists

    def _sampling(self, call: Mapping[str, Any]) -> dict[str, object]:
        return self._defaults.complete(call) | {"is_constrained": call["json_schema"] is not None}

    @cached_property
    def _schemas(self) -> SchemaCompiler:
        return SchemaCompiler(_present(self._tokenizer), self._engine.vocabulary, self._engine.end_tokens)

    def _start(self, call: Mapping[str, Any]) -> tuple[_core.Generation, list[Draft]]:
        """`call` has the arguments of `generate`."""
        prompts = self._tokens_of(call["prompts"], "prompts")
        stop = _stop_strings(call["stop"])
        tokenizer = _present(self._tokenizer) if stop or isinstance(self._tokenizer, Tokenizer) else None
        matcher = None if call["json_schema"] is None else self._schemas.compile(call["json_schema"])
        ends = () if call["ignore_eos"] else self._engine.end_tokens
        continued = [[] if isinstance(prompt, _Conversation) else prompt for prompt in prompts]
        generation = self._engine.start(prompts, self._sampling(call))  # It checks the tokens.
        try:
            drafts = [Draft(tokenizer, each, stop, ends, matcher and matcher.copy()) for each in continued]
        except BaseException:
            cancel_all(generation, len(prompts))
            raise
        return generation, drafts


class _Conversation(list[int]):
    """A chat's tokens. The reply is a text of its own, and not the rest of theirs."""


def _stop_strings(stop: object) -> list[str]:
    texts = list(stop) if isinstance(stop, list | tuple | set) else [] if stop is None else [stop]
    if not all(isinstance(text, str) and text for text in texts):
        raise OptionError(f"stop is {stop!r}, but must be a list of texts, none of them empty")
    return list(map(str, texts))


def _attempt(read: Callable[[Path], _Part], path: Path) -> _Part | Error:
    try:
        return read(path)
    except Error as error:
        return type(error)(str(error))  # Without its traceback, whose frames would keep the model alive.


def _present(part: _Part | Error) -> _Part:
    if isinstance(part, Error):
        raise type(part)(str(part))
    return part
