"""MIGraphX's operators and macros, by name and with their attributes."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ingot import _core


def _plain(value: Any) -> Any:
    if isinstance(value, op):  # An activation of a recurrent layer.
        return value.name()
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    value = np.asarray(value).tolist()
    return int(value) if isinstance(value, bool) else value


def _flattened(attributes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, _plain(value)


class Operation:
    def __init__(self, name: str, attributes: Mapping[str, Any], is_macro: bool) -> None:
        self._fields = name, dict(_flattened(attributes)), is_macro
        self._text = _core.mgx_check(self._fields)

    def name(self) -> str:
        return self._fields[0]

    def __repr__(self) -> str:
        return self._text


class op(Operation):
    """With the attribute `onnx`, it is that ONNX operator, as the instructions of a parsed model are."""

    pooling_mode = enum.IntEnum("pooling_mode", ["average", "max", "lpnorm"], start=0)
    rnn_direction = enum.IntEnum("rnn_direction", ["forward", "reverse", "bidirectional"], start=0)

    def __init__(self, name: str, /, **attributes: Any) -> None:
        super().__init__(name, attributes, is_macro=False)

    def values(self) -> dict[str, Any]:
        return dict(self._fields[1])


class macro(Operation):
    """Unlike an operator, it broadcasts its operands and promotes their types."""

    def __init__(self, name: str, /, **options: Any) -> None:
        super().__init__(name, options, is_macro=True)

    def options(self) -> dict[str, Any]:
        return dict(self._fields[1])
