"""JSON bodies, and arrays in them. As in Triton, NaN and Infinity are numbers."""

import json
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from ingot._errors import InputError

MOST_NESTING = 64

_Shape = TypeVar("_Shape")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _nesting(text: bytes) -> int:
    """In linear time, and without recursion."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quoted = np.bitwise_xor.accumulate(marks == ord('"'))
    return int(np.cumsum(_STEPS[marks[~is_quoted]], dtype=np.int32).max(initial=0))


def _check_nesting(text: bytes, what: str) -> None:
    if text.count(b"[") + text.count(b"{") > MOST_NESTING and _nesting(text) > MOST_NESTING:
        raise InputError(f"{what} is nested more than {MOST_NESTING} deep")


def parse(text: bytes, what: str = "the body") -> Any:
    _check_nesting(text, what)
    try:
        return json.loads(text.removeprefix(b"\xef\xbb\xbf").decode())
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None


def convert(value: object, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"the request is not valid: {error}") from None


def decode(text: bytes, decoder: "msgspec.json.Decoder[_Shape]") -> _Shape:
    """As `parse` and `convert`, but several times quicker for a text that is strictly JSON."""
    _check_nesting(text, "the body")
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return convert(parse(text), cast(type[_Shape], decoder.type))


def encode(value: object) -> bytes:
    return _encode(value).encode()


def to_array(name: str, numbers: object, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """From nested lists. Rounding a float is the only change that a number may undergo."""
    try:
        given = np.array(numbers, object)
    except ValueError:
        given = np.array(None)
    if not set(map(type, given.ravel().tolist())) <= {int, float, bool}:
        raise InputError(f"input '{name}' must hold numbers, in lists of equal lengths")
    dtype = dtype or np.asarray(numbers).dtype
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            if dtype.kind in "biu":
                array = given.astype(dtype)
                is_lost = array.astype(object) != given
            else:
                wide = given.astype(np.float64)
                array = wide.astype(dtype)
                is_lost = np.isfinite(wide) & ~np.isfinite(array)
        if not np.any(is_lost):
            return array
    except (OverflowError, ValueError, TypeError):
        pass
    raise InputError(f"input '{name}' holds numbers that {dtype} cannot")


def to_numbers(array: NDArray[Any]) -> Any:
    return (array if array.dtype.kind in "biuO" else array.astype(np.float64)).tolist()
