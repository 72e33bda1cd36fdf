"""Complex tensors, as their two parts, and Fourier transforms.

An operator that is linear in its complex operands is its real converter applied to each part, and a product
is that converter applied to each pair of parts.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ingot.torch._graph import Complex, Graph, Operand, Size, Value, dtype_of, is_complex
from ingot.torch._operators import indexing, layers, movement, reductions  # noqa: F401  They fill the table.
from ingot.torch._operators.pointwise import angle_of, hypotenuse, is_negative
from ingot.torch._operators.table import (
    COMPLEX_CONVERTERS,
    CONVERTERS,
    Call,
    converts,
    require,
    require_static,
)

_converts = partial(converts, table=COMPLEX_CONVERTERS)


def _part(g: Graph, number: int, x: Any) -> Any:
    """The real (0) or the imaginary (1) part of an operand, or of each in a list."""
    if isinstance(x, list | tuple):
        return [_part(g, number, each) for each in x]
    if isinstance(x, Complex | complex):
        return x.imag if number else x.real
    if number == 0 or x is None:
        return x
    if not isinstance(x, Value):
        return 0
    return dataclasses.replace(g.full(movement.all_sizes(x), 0, x.dtype), example=x.example)


def _parts(c: Call, x: Any) -> tuple[Value, Value]:
    return c.g.tensor(_part(c.g, 0, x), c.dtype), c.g.tensor(_part(c.g, 1, x), c.dtype)


def _linear(name: str, operands: Sequence[int], c: Call, *arguments: Any) -> Any:
    """`operands` are the numbers of the arguments in which the operator is linear."""
    settings = [x for i, x in enumerate(arguments) if i not in operands]
    require(not any(isinstance(x, Complex | complex) for x in settings), "with a complex setting")

    def of_part(number: int) -> Any:
        return CONVERTERS[name](
            c, *(_part(c.g, number, x) if i in operands else x for i, x in enumerate(arguments))
        )

    if isinstance(c.result, list | tuple):
        return list(map(Complex, of_part(0), of_part(1)))
    return Complex(of_part(0), of_part(1)) if is_complex(c.result) else of_part(0)


for _operands, _names in {
    (0,): (
        "alias", "detach", "clone", "lift_fresh_copy", "view", "_unsafe_view", "permute", "unsqueeze",
        "squeeze.dims", "expand", "repeat", "slice.Tensor", "select.int", "split_with_sizes", "cat", "flip",
        "roll", "unfold", "diagonal", "as_strided", "triu", "tril", "embedding", "index_select", "gather",
        "index.Tensor", "masked_select", "neg", "sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum",
        "sym_size.int", "sym_numel", "scalar_tensor", "reflection_pad1d", "reflection_pad2d",
        "replication_pad1d", "replication_pad2d",
    ),
    (0, 1): (
        "add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar", "copy", "slice_scatter", "select_scatter",
        "diagonal_scatter", "full_like", "fill.Scalar", "fill.Tensor",
    ),
    (0, 2): ("constant_pad_nd", "index_put"),
    (0, 3): ("scatter.src", "scatter.value", "scatter_add"),
    (1, 2): ("where.self",),
    (1,): ("full",),
    (): ("empty.memory_format", "empty_strided", "empty_permuted"),
}.items():  # fmt: skip
    for _name in _names:
        _converts(_name)(partial(_linear, f"aten.{_name}", _operands))


def _product(multiply: Callable[[Value, Value], Value], c: Call, x: Any, y: Any) -> Complex:
    (a, b), (u, v) = _parts(c, x), _parts(c, y)
    if not isinstance(y, Complex | complex):
        return Complex(multiply(a, u), multiply(b, u))
    if not isinstance(x, Complex | complex):
        return Complex(multiply(a, u), multiply(a, v))
    return Complex(multiply(a, u) - multiply(b, v), multiply(a, v) + multiply(b, u))


_multiply = _converts("mul.Tensor", "mul.Scalar")(partial(_product, Value.__mul__))
_matmul = _converts("mm", "bmm", "matmul")(partial(_product, lambda x, y: x.op("MatMul", y)))


def _sum(c: Call, x: Complex, y: Any) -> Complex:
    real, imag = _parts(c, y)
    return Complex(x.real + real, x.imag + imag)


@_converts("linear")
def _dense(c: Call, x: Complex, weights: Complex, bias: Complex | None) -> Complex:
    order = list(reversed(range(weights.real.rank)))
    y = _matmul(c, x, Complex(weights.real.transpose(order), weights.imag.transpose(order)))
    return _sum(c, y, bias) if bias else y


@_converts("addmm", "baddbmm")
def _add_product(c: Call, bias: Complex, x: Complex, y: Complex, beta: Any, alpha: Any) -> Complex:
    product = _multiply(c, _matmul(c, x, y), alpha)
    return product if beta == 0 else _sum(c, product, _multiply(c, bias, beta))


@_converts("div.Tensor", "div.Scalar", "true_divide.Tensor")
def _divide(c: Call, x: Any, y: Any) -> Complex:
    (a, b), (u, v) = _parts(c, x), _parts(c, y)
    if not isinstance(y, Complex | complex):
        return Complex(a / u, b / u)
    # The divisor is scaled first, so that its square neither overflows nor vanishes.
    size = u.op("Abs").op("Max", v.op("Abs"))
    is_zero = size.compare("Equal", 0)
    u, v = (u / size), (v / size)
    norm = u * u + v * v
    return Complex(
        is_zero.where(a, (a * u + b * v) / norm) / size, is_zero.where(b, (b * u - a * v) / norm) / size
    )


@_converts("reciprocal")
def _reciprocal(c: Call, x: Complex) -> Complex:
    return _divide(c, 1, x)


@_converts("convert_element_type", library="prims")
@_converts("_to_copy")
def _cast(c: Call, x: Any, *_: Any) -> Any:
    if is_complex(c.result):
        return Complex(*_parts(c, x))
    return x.real.to(torch.bool).op("Or", x.imag.to(torch.bool)) if c.dtype == torch.bool else x.real


@_converts("view_as_complex")
def _from_pairs(c: Call, pairs: Value) -> Complex:
    return Complex.from_pairs(pairs)


@_converts("view_as_real")
def _to_pairs(c: Call, x: Complex) -> Value:
    return x.pairs()


@_converts("complex")
def _from_parts(c: Call, real: Value, imag: Value) -> Complex:
    return Complex(real.op("Expand", imag.sizes()), imag.op("Expand", real.sizes()))


@_converts("polar")
def _polar(c: Call, length: Value, angle: Value) -> Complex:
    return Complex(length * angle.op("Cos"), length * angle.op("Sin"))


@_converts("_conj", "_conj_physical", "conj_physical")
def _conjugate(c: Call, x: Complex) -> Complex:
    return Complex(x.real, x.imag.op("Neg"))


@_converts("abs")
def _length(c: Call, x: Complex) -> Value:
    return hypotenuse(x.real, x.imag)


@_converts("angle")
def _angle(c: Call, x: Complex) -> Value:
    return angle_of(x.imag, x.real)


@_converts("sgn")
def _direction(c: Call, x: Complex) -> Complex:
    length = _length(c, x)
    return _divide(c, x, length.compare("Equal", 0).op("Not").where(length, 1))


@_converts("exp")
def _exp(c: Call, x: Complex) -> Complex:
    return _polar(c, x.real.op("Exp"), x.imag)


@_converts("log")
def _log(c: Call, x: Complex) -> Complex:
    return Complex(_length(c, x).op("Log"), _angle(c, x))


@_converts("sqrt")
def _sqrt(c: Call, x: Complex) -> Complex:
    larger = (_length(c, x) * 0.5 + x.real.op("Abs") * 0.5).op("Sqrt")
    smaller = larger.compare("Equal", 0).where(larger, x.imag.op("Abs") / (larger * 2))
    is_left = x.real.compare("Less", 0)
    height = is_left.where(larger, smaller)
    return Complex(is_left.where(smaller, larger), is_negative(x.imag).where(height.op("Neg"), height))


@_converts("pow.Tensor_Scalar")
def _power(c: Call, x: Any, exponent: Any) -> Complex:
    require(
        isinstance(x, Complex) and isinstance(exponent, int | float), "with a complex or varying exponent"
    )
    if exponent in (2, 3):
        square: Complex = _multiply(c, x, x)
        return square if exponent == 2 else _multiply(c, square, x)
    return _polar(c, _length(c, x).op("Pow", exponent), _angle(c, x) * exponent)


def _equal(differs: bool, c: Call, x: Any, y: Any) -> Value:
    dtype = dtype_of(torch.empty((), dtype=torch.result_type(*map(_example, (x, y)))))
    first, second = (
        c.g.tensor(_part(c.g, i, x), dtype).compare("Equal", c.g.tensor(_part(c.g, i, y), dtype))
        for i in (0, 1)
    )
    return first.op("And", second).op("Not") if differs else first.op("And", second)


def _example(x: Any) -> Any:
    return x.real.example if isinstance(x, Complex) else getattr(x, "example", x)


_converts("eq.Tensor", "eq.Scalar")(partial(_equal, False))
_converts("ne.Tensor", "ne.Scalar")(partial(_equal, True))


def _transformed(pairs: Value, axes: Sequence[int], length: Size | None = None, **attributes: int) -> Value:
    require_static(axes)
    for axis in axes:
        size = None if length is None else pairs.graph.tensor(length)
        pairs = pairs.op("DFT", size, pairs.graph.constant(axis), **attributes)
    return pairs


def _normalized(y: Value, sizes: Sequence[Any], rule: int, *, is_inverse: bool) -> Value:
    """Rules 0, 1 and 2 divide by 1, by the size's root and by the size. ONNX's inverse does the last."""
    exponent = is_inverse - rule / 2
    count: Operand = math.prod(sizes)
    return y * y.graph.tensor(count, torch.float64).op("Pow", exponent).to(y.dtype) if exponent else y


@_converts("_fft_c2c")
def _complex_transform(c: Call, x: Complex, axes: list[int], rule: int, is_forward: bool) -> Complex:
    y = _transformed(x.pairs(), axes, inverse=not is_forward)
    return Complex.from_pairs(_normalized(y, list(map(x.real.size, axes)), rule, is_inverse=not is_forward))


@_converts("_fft_r2c")
def _real_transform(c: Call, x: Value, axes: list[int], rule: int, is_one_sided: bool) -> Complex:
    y = _transformed(_transformed(x.unsqueeze(-1), axes[-1:], onesided=is_one_sided), axes[:-1])
    return Complex.from_pairs(_normalized(y, list(map(x.size, axes)), rule, is_inverse=False))


@_converts("_fft_c2r")
def _transform_to_real(c: Call, x: Complex, axes: list[int], rule: int, length: Size) -> Value:
    y = _transformed(_transformed(x.pairs(), axes[:-1], inverse=1), axes[-1:], length, inverse=1, onesided=1)
    y = y.op("Squeeze", c.g.sizes([-1]))
    return _normalized(y, [*map(x.real.size, axes[:-1]), length], rule, is_inverse=True)
