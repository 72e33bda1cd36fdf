"""The sampling settings that a checkpoint's generation_config.json asks for."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ingot._errors import ModelError
from ingot._setup import log
from ingot.llm._folder import read_settings

_FILTERS = ("top_k", "top_p", "min_p")
_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda x: 0 <= x <= 1e30),
    "top_k": ("a whole number, 0 or more", lambda x: 0 <= x < 2**63 and x % 1 == 0),
    "top_p": ("above 0, and at most 1", lambda x: 0 < x <= 1),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("from 1e-6 to 1e6", lambda x: 1e-6 <= x <= 1e6),
}
# Settings that change transformers' text, unless they are empty or have this value.
_PASSED_OVER = {"num_beams": 1, "typical_p": 1, "guidance_scale": 1} | dict.fromkeys(
    (
        "bad_words_ids",
        "begin_suppress_tokens",
        "epsilon_cutoff",
        "eta_cutoff",
        "exponential_decay_length_penalty",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "min_length",
        "min_new_tokens",
        "no_repeat_ngram_size",
        "sequence_bias",
        "stop_strings",
        "suppress_tokens",
    )
)


class Defaults:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "generation_config.json"
        self._settings = read_settings(self._file)
        if keys := [key for key, off in _PASSED_OVER.items() if (self._settings.get(key) or off) != off]:
            log(logging.WARNING, f"'{self._file}' sets {', '.join(keys)}, which Ingot does not apply")

    def complete(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """A call's settings, with the file's in place of None. A bad one fails only a call that needs it."""
        given = {name: value for name, value in call.items() if value is not None}
        samples = self._settings.get("do_sample")
        if samples is None:
            samples = "do_sample" not in self._settings and self._settings.get("temperature") is not None
        elif not isinstance(samples, bool):
            raise ModelError(f"do_sample is {samples!r} in '{self._file}', but must be true or false")
        if "temperature" not in given and (samples or given.keys() & _FILTERS):
            temperature = self._number("temperature")
            given["temperature"] = 1.0 if temperature is None or not (samples or temperature) else temperature
        is_greedy = isinstance(given.get("temperature", 0), int | float) and not given.get("temperature")
        wanted = ("repetition_penalty",) if is_greedy else ("repetition_penalty", *_FILTERS)
        return {name: self._number(name) for name in wanted if name not in given} | given

    def _number(self, name: str) -> float | None:
        value = self._settings.get(name)
        if value is None:
            return None
        rule, holds = _RULES[name]
        if type(value) not in (int, float) or not holds(value):
            raise ModelError(f"{name} is {value!r} in '{self._file}', but must be {rule}")
        return int(value) if name == "top_k" else float(value)
