"""The entry point of the backend named "migraphx"."""

import importlib.util
import sys

from torch._dynamo.backends import registry

from ingot.torch._backend import backend

__all__ = ["backend"]


class _GiveWay:
    """Frees the name when torch_migraphx is imported, as PyTorch refuses to register a name twice."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch_migraphx" and registry._COMPILER_FNS.get("migraphx") is backend:
            del registry._COMPILER_FNS["migraphx"]


if "torch_migraphx" not in sys.modules and importlib.util.find_spec("torch_migraphx"):
    sys.meta_path.insert(0, _GiveWay())
