"""The models of one server, by the names that clients know. A name is never taken for a path."""

from http import HTTPStatus

from ingot._core import Program
from ingot._errors import OptionError
from ingot.llm import LLM
from ingot.serve._errors import Refusal
from ingot.serve._kserve.config import Config
from ingot.serve._kserve.program import ServedProgram
from ingot.serve._metrics import Metrics
from ingot.serve._openai.generator import Generator
from ingot.serve._settings import Settings


class Models:
    def __init__(self, settings: Settings) -> None:
        self.metrics = Metrics()
        # By name and then by version, in ascending order.
        self.programs: dict[str, dict[str, ServedProgram]] = {}
        # With the adapter that each name stands for.
        self.generators: dict[str, tuple[Generator, str | None]] = {}
        self.is_loaded = False
        self.is_draining = False
        self._settings = settings

    @property
    def is_ready(self) -> bool:
        return self.is_loaded and not self.is_draining

    def add(self, name: str, model: Program | LLM, version: str = "1", config: Config | None = None) -> None:
        """Returns once the model is warm."""
        if isinstance(model, LLM):
            for each in (name, *model.adapters):
                self._require_free(each, None)
            if name in model.adapters:
                raise OptionError(f"a model and its adapter are both named '{name}'")
            generator = Generator(name, model, self._settings, self.metrics)
            self.generators |= {name: (generator, None)} | {
                each: (generator, each) for each in model.adapters
            }
        elif isinstance(model, Program):
            self._require_free(name, version)
            served = ServedProgram(name, version, model, config or Config(), self._settings, self.metrics)
            versions = self.programs.get(name, {}) | {version: served}
            self.programs[name] = {each: versions[each] for each in sorted(versions, key=int)}
        else:
            raise OptionError(f"'{name}' is of type {type(model).__name__}, but must be a Program or an LLM")

    def _require_free(self, name: str, version: str | None) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise OptionError(f"a model's name is {name!r}, but must be printable text")
        if name in self.generators or (name in self.programs and version in (None, *self.programs[name])):
            raise OptionError(f"two models are named '{name}': give one another name, as in NAME=MODEL")

    def require_loaded(self) -> None:
        if not self.is_loaded:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is still loading its models")

    def _unknown(self, name: str) -> Refusal:
        if name in self.generators:
            message = f"'{name}' is a language model: use /v1/completions or /v1/chat/completions"
        elif name in self.programs:
            message = f"'{name}' is no language model: use /v2/models/{name}/infer"
        else:
            message = f"there is no model '{name}'; there are {', '.join([*self.programs, *self.generators])}"
        return Refusal(HTTPStatus.NOT_FOUND, message, "model_not_found", "model")

    def program(self, name: str, version: str | None = None) -> ServedProgram:
        """By default, the highest version."""
        self.require_loaded()
        versions = self.programs.get(name)
        if versions is None:
            raise self._unknown(name)
        if not version:
            return next(reversed(versions.values()))
        if version not in versions:
            message = f"'{name}' has no version '{version}'; it has {', '.join(versions)}"
            raise Refusal(HTTPStatus.NOT_FOUND, message)
        return versions[version]

    def generator(self, name: str) -> tuple[Generator, str | None]:
        self.require_loaded()
        if name not in self.generators:
            raise self._unknown(name)
        return self.generators[name]

    def has_ready(self, name: str, version: str | None) -> bool:
        versions = ["1"] if name in self.generators else self.programs.get(name, {})
        return self.is_ready and (version in versions if version else bool(versions))

    def close(self) -> None:
        for versions in self.programs.values():
            for served in versions.values():
                served.batcher.close()
