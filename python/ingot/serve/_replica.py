"""The application as a replica of Ray Serve runs it, where one Program also takes plain JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from ingot._core import Program
from ingot._errors import InputError
from ingot.serve import _json, _sources
from ingot.serve._access import Access
from ingot.serve._application import Application
from ingot.serve._flags import parse_flags
from ingot.serve._http import Exchange
from ingot.serve._kserve.tensors import Array
from ingot.serve._models import Models
from ingot.serve._settings import MOST_SECONDS, Settings


def _as_json(array: Array) -> object:
    """JSON has no NaN and no infinity, so those are null."""
    if array.dtype.kind in "biu":
        return array.tolist()
    wide = array.astype(np.float64)
    return np.where(np.isfinite(wide), wide.astype(object), np.array(None)).tolist()


def _read_inputs(body: bytes, types: Mapping[str, np.dtype[Any] | None]) -> dict[str, Array]:
    given = _json.parse(body)
    if not isinstance(given, dict):
        raise InputError(f"the body must be a JSON object with the keys {list(types)}")
    return {name: _json.to_array(name, x, types.get(name)) for name, x in given.items()}


class Replica:
    def __init__(
        self,
        models: Mapping[str | None, Program | str],
        words: Sequence[str],
        settings: Settings | None,
        access: Access | None,
    ) -> None:
        """A path without a name has its own. Ray's proxy does the listening, and the shedding of load."""
        usual = Settings(
            max_queue_size=1 << 30,
            max_queue_time=MOST_SECONDS,
            max_body_size=1 << 30,
            max_pending_bytes=1 << 40,
        )
        self.application = Application({}, settings or usual, access or Access(hosts="*"))
        served, flags = self.application.models, parse_flags(words)
        for name, model in models.items():
            if isinstance(model, Program):
                served.add(name or "", model)
                continue
            for source in _sources.find(model, name):
                _sources.add(served, source, flags)
        self.programs = [served.program(name) for name in served.programs]
        if self.programs:
            self.application.default_handler = self._answer

    async def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not self.programs:
            raise InputError("a language model takes no tensors: use /v1/completions or /v1/chat/completions")
        with self.programs[0].meter.request():
            return {name: np.asarray(value) for name, value in (await self.programs[0].run(inputs)).items()}

    async def _answer(self, models: Models, exchange: Exchange) -> None:
        """Answers a JSON object of nested lists, by input name, with one by output name."""
        types = {each.name: each.dtype for each in self.programs[0].program.inputs}
        body = await exchange.read()
        outputs = await self.run(await _json.apart(len(body), _read_inputs, body, types))
        answer = {
            name: await _json.apart(y.nbytes, _json.encode_array, y, _as_json) for name, y in outputs.items()
        }
        await exchange.respond([msgspec.json.encode(answer)], b"application/json")
