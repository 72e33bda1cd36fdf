"""JSON bodies, and arrays in them. As in Triton, NaN and Infinity are numbers.

Large ones are handled by another thread. That frees the event loop only if no call holds Python's lock for
long, so the work is done in pieces.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from ingot._errors import InputError

MOST_NESTING = 64
# About a millisecond's work. Less is quicker done than handed over.
LEAST_BYTES_APART = 64 << 10
# What one call of a parser reads, and what one call converts or writes: some tens of milliseconds at most.
_MOST_BYTES_AT_ONCE = 4 << 20
_MOST_NUMBERS_AT_ONCE = 1 << 14

_Shape = TypeVar("_Shape")
_Result = TypeVar("_Result")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# Python's lock can pass to another thread whenever the parser calls one of these.
_decode_with_pauses = json.JSONDecoder(
    object_hook=lambda fields: fields,
    parse_float=lambda digits: float(digits),
    parse_int=lambda digits: int(digits),
).decode
# More threads would only take more turns at that lock from the event loop.
_worker = ThreadPoolExecutor(1, "ingot-json")


async def apart(size: int, work: Callable[..., _Result], *arguments: object) -> _Result:
    """Does work on `size` bytes, off the event loop unless they are few."""
    if size < LEAST_BYTES_APART:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_worker, work, *arguments)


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
    loads = _decode_with_pauses if len(text) > _MOST_BYTES_AT_ONCE else json.loads
    try:
        return loads(text.removeprefix(b"\xef\xbb\xbf").decode())
    except ValueError as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None


def convert(value: object, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"the request is not valid: {error}") from None


def decode(text: bytes, decoder: "msgspec.json.Decoder[_Shape]") -> _Shape:
    """As `parse` and `convert`, but several times quicker for a text that is strictly JSON."""
    if len(text) <= _MOST_BYTES_AT_ONCE:
        _check_nesting(text, "the body")
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return decoder.decode(text)
    return convert(parse(text), cast(type[_Shape], decoder.type))


def encode(value: object) -> bytes:
    return _encode(value).encode()


def _converted(name: str, given: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    with (
        contextlib.suppress(OverflowError, ValueError, TypeError),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        if dtype.kind in "biu":
            array = given.astype(dtype)
            is_lost = array.astype(object) != given
        else:
            wide = given.astype(np.float64)
            array = wide.astype(dtype)
            is_lost = np.isfinite(wide) & ~np.isfinite(array)
        if not np.any(is_lost):
            return array
    raise InputError(f"input '{name}' holds numbers that {dtype} cannot")


def to_array(name: str, numbers: object, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """From nested lists. Rounding a float is the only change that a number may undergo."""
    try:
        given = np.array(numbers, object)
    except ValueError:
        given = np.array(None)
    flat, step = given.ravel(), _MOST_NUMBERS_AT_ONCE
    pieces = [flat[start : start + step] for start in range(0, len(flat) or 1, step)]
    if not all(set(map(type, piece.tolist())) <= {int, float, bool} for piece in pieces):
        raise InputError(f"input '{name}' must hold numbers, in lists of equal lengths")
    dtype = dtype or np.asarray(numbers).dtype
    return np.concatenate([_converted(name, piece, dtype) for piece in pieces]).reshape(given.shape)


def _to_numbers(array: NDArray[Any]) -> object:
    return (array if array.dtype.kind in "biuO" else array.astype(np.float64)).tolist()


def encode_array(
    array: NDArray[Any], to_lists: Callable[[NDArray[Any]], object] = _to_numbers
) -> msgspec.Raw:
    """As nested lists, for msgspec to put into an answer. It writes no NaN itself."""
    if array.size <= _MOST_NUMBERS_AT_ONCE:
        return msgspec.Raw(encode(to_lists(array)))
    if step := _MOST_NUMBERS_AT_ONCE // array[0].size:
        parts = [encode(to_lists(array[start : start + step]))[1:-1] for start in range(0, len(array), step)]
    else:
        parts = [bytes(encode_array(row, to_lists)) for row in array]
    return msgspec.Raw(b"[%b]" % b",".join(parts))
