"""An application for Ray Serve: `serve run ray_serve:application model=model.onnx replicas=2`."""

from typing import Any

import ingot


def application(arguments: dict[str, str]) -> Any:
    program = ingot.compile(arguments["model"], arguments.get("target", "auto"))
    return ingot.ray.deployment(program, replicas=int(arguments.get("replicas", 1)))
