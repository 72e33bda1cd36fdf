"""Elementwise operators. PyTorch promotes types and ONNX does not, so operands are cast first."""

import math
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from ingot.torch._graph import TYPE_CODES, Operand, Value
from ingot.torch._operators.table import Call, converts, require, require_static

_ON_BOOLEANS = {
    "Add": "Or", "Mul": "And", "Max": "Or", "Min": "And",
    "BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor",
}  # fmt: skip


def _overloads(name: str) -> list[str]:
    return [f"{name}.{overload}" for overload in ("default", "Tensor", "Scalar", "Scalar_Tensor")]


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _promoted(c: Call, *operands: Operand) -> list[Value]:
    return [c.g.tensor(operand, c.dtype) for operand in operands]


def _is_rounded(operand: Operand, dtype: torch.dtype) -> bool:
    """Whether this is one of the host's scalars, and may lose something in `dtype`."""
    if not isinstance(operand, Value):
        return float(torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype)) != operand
    is_on_host = getattr(operand.example, "is_cpu", True)
    return operand.rank == 0 and is_on_host and operand.dtype not in (dtype, torch.bool)


def scalar_type(dtype: torch.dtype, *scalars: Operand) -> torch.dtype:
    """The type in which to compute so that no scalar is rounded to 16 bits first."""
    wide = widened(dtype)
    return wide if wide != dtype and any(_is_rounded(scalar, dtype) for scalar in scalars) else dtype


def scaled(x: Value, factor: Operand) -> Value:
    """The product, in `scalar_type`."""
    dtype = scalar_type(x.dtype, factor)
    return x if factor == 1 else x.to(dtype) * x.graph.tensor(factor, dtype)


def _sparing_scalars(c: Call, *operands: Operand, on_cpu: Collection[int] = (1,)) -> list[Value]:
    """Like `_promoted`, but in float32 where eager mode keeps one of the host's scalars in that type.

    Its GPU kernels spare every such operand, and its CPU kernels only those numbered `on_cpu`.
    """
    numbers = on_cpu if getattr(c.result, "is_cpu", False) else range(len(operands))
    types = [scalar_type(c.dtype, x) if i in numbers else c.dtype for i, x in enumerate(operands)]
    common = reduce(torch.promote_types, types)
    return [c.g.tensor(x, dtype).to(common) for x, dtype in zip(operands, types, strict=True)]


def _combine(op_type: str, x: Value, y: Value, **attributes: Any) -> Value:
    return x.op(_ON_BOOLEANS.get(op_type, op_type) if x.dtype == torch.bool else op_type, y, **attributes)


def truncate(x: Value) -> Value:
    return x.compare("Less", 0).where(x.op("Ceil"), x.op("Floor"))


def _unary(op_type: str, c: Call, x: Value) -> Value:
    return x.to(c.dtype).op(op_type)


def _rounding(op_type: str, c: Call, x: Value) -> Value:
    return x.op(op_type) if x.dtype.is_floating_point else x


def _formula(formula: Callable[[Value], Value], c: Call, x: Value) -> Value:
    return formula(x.to(widened(c.dtype)))


def _binary(op_type: str, c: Call, x: Operand, y: Operand, **attributes: Any) -> Value:
    return _combine(op_type, *_promoted(c, x, y), **attributes)


def _with_alpha(op_type: str, c: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    operands = _sparing_scalars(c, x, y, alpha, on_cpu=())
    if alpha == 1:
        return _combine(op_type, *operands[:2])
    left, right, factor = (operand.to(widened(operand.dtype)) for operand in operands)
    return _combine(op_type, left, _combine("Mul", right, factor))


def _scaling(op_type: str, c: Call, x: Operand, y: Operand) -> Value:
    return _combine(op_type, *_sparing_scalars(c, x, y))


def _logarithm(base: int, c: Call, x: Value) -> Value:
    """Exact at the powers of the base, since its floor is often taken."""
    wide = x.to(torch.float64)
    y = wide.op("Log") / math.log(base)
    if c.dtype != torch.float64:
        return y
    # A GPU's `pow` may be off in its last bit too, so the powers are looked up.
    exponents = range(-1074, 1024) if base == 2 else range(-307, 309)
    powers = c.g.constant([float(Fraction(base) ** n) for n in exponents], torch.float64)
    whole = y.op("Round")
    place = whole.to(torch.int64).op("Clip", exponents[0], exponents[-1]) - exponents[0]
    return powers.op("Gather", place).compare("Equal", wide).where(whole, y)


def _comparison(op_type: str, c: Call, x: Operand, y: Operand) -> Value:
    examples = [each.example if isinstance(each, Value) else each for each in (x, y)]
    _, dtype = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    if dtype == torch.bool and op_type != "Equal":
        dtype = torch.uint8
    if not any(isinstance(example, torch.Tensor) for example in examples) and dtype.is_floating_point:
        dtype = torch.float64
    return c.g.tensor(x, dtype).compare(op_type, c.g.tensor(y, dtype))


def _logical(op_type: str, c: Call, *operands: Operand) -> Value:
    return c.g.op(op_type, *(c.g.tensor(operand, torch.bool) for operand in operands))


for _name in (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "expm1", "log",
    "log1p", "mish", "neg", "reciprocal", "relu", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
):  # fmt: skip
    converts(_name)(partial(_unary, _name.capitalize()))
converts("hardswish")(partial(_unary, "HardSwish"))
for _name in ("ceil", "floor", "round"):
    converts(_name)(partial(_rounding, _name.capitalize()))

_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "exp2": lambda x: x.graph.constant(2, x.dtype).op("Pow", x),
    "trunc": lambda x: truncate(x) if x.dtype.is_floating_point else x,
}
for _name, _function in _FORMULAS.items():
    converts(_name)(partial(_formula, _function))
for _base in (2, 10):
    converts(f"log{_base}")(partial(_logarithm, _base))

for _name, _op_type in {
    "maximum": "Max", "minimum": "Min", "clamp_min": "Max", "clamp_max": "Min",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
}.items():  # fmt: skip
    converts(*_overloads(_name))(partial(_binary, _op_type))
converts("pow.Tensor_Tensor", "pow.Scalar")(partial(_binary, "Pow"))
converts(*_overloads("fmod"))(partial(_binary, "Mod", fmod=1))
converts(*_overloads("add"))(partial(_with_alpha, "Add"))
converts(*_overloads("sub"))(partial(_with_alpha, "Sub"))
converts(*_overloads("mul"))(partial(_scaling, "Mul"))
converts(*_overloads("div"), *_overloads("true_divide"))(partial(_scaling, "Div"))
for _name, _direction in (("left", "LEFT"), ("right", "RIGHT")):
    converts(
        f"bitwise_{_name}_shift.Tensor",
        f"bitwise_{_name}_shift.Tensor_Scalar",
        *_overloads(f"__{_name[0]}shift__"),
    )(partial(_binary, "BitShift", direction=_direction))

for _name, _op_type in {
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}.items():  # fmt: skip
    converts(*_overloads(_name))(converts(_name, library="python")(partial(_comparison, _op_type)))
for _name in ("and", "or", "xor", "not"):
    converts(f"logical_{_name}")(partial(_logical, _name.capitalize()))

# Python's arithmetic on symbolic numbers.
for _name, _op_type in {
    "add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "pow": "Pow", "sym_max": "Max",
    "sym_min": "Min", "and_": "BitwiseAnd", "or_": "BitwiseOr",
}.items():  # fmt: skip
    converts(_name, library="python")(partial(_binary, _op_type))
for _name, _op_type in {"neg": "Neg", "abs": "Abs", "sym_not": "Not", "_sym_sqrt": "Sqrt"}.items():
    converts(_name, library="python")(partial(_unary, _op_type))
for _name in ("ceil", "floor"):
    converts(_name, library="python")(partial(_rounding, _name.capitalize()))


@converts("trunc", "sym_int", "sym_float", library="python")
def _number_as_result(c: Call, x: Value) -> Value:
    return x


@converts("sym_sum", library="python")
def _total(c: Call, terms: list[Operand]) -> Value:
    return reduce(Value.__add__, terms, c.g.constant(0))


@converts("ne", library="python")
@converts(*_overloads("ne"))
def _not_equal(c: Call, x: Operand, y: Operand) -> Value:
    return _comparison("Equal", c, x, y).op("Not")


@converts("pow.Tensor_Scalar")
def _power(c: Call, x: Value, exponent: Operand) -> Value:
    """Eager mode takes a root where it can, which differs at minus zero and minus infinity."""
    if exponent not in (0.5, -0.5) or (c.dtype == torch.float16 and c.result.is_cpu):
        return _binary("Pow", c, x, exponent)
    return _unary("Sqrt", c, x) if exponent == 0.5 else _rsqrt(c, x)


def _signs_differ(x: Value, y: Value) -> Value:
    return (x.op("Sign") * y.op("Sign")).compare("Less", 0)


@converts("mod", library="python")
@converts(*_overloads("remainder"))
def _remainder(c: Call, x: Operand, y: Operand) -> Value:
    left, right = _promoted(c, x, y)
    if not left.dtype.is_floating_point:
        return left % right
    rest = left.op("Mod", right, fmod=1)
    return _signs_differ(rest, right).where(rest + right, rest)


@converts("floordiv", library="python")
@converts("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
def _divide(c: Call, x: Operand, y: Operand, mode: str | None = "floor") -> Value:
    left, right = _sparing_scalars(c, x, y)
    if not left.dtype.is_floating_point:
        if mode != "floor" or not left.dtype.is_signed:
            return left / right
        if not isinstance(c.result, torch.Tensor):
            return left // right
        return left / right - _signs_differ(left.op("Mod", right, fmod=1), right).to(left.dtype)
    if mode != "floor":
        return truncate(left / right) if mode else left / right
    # Flooring the rounded quotient would be wrong for 1 // 0.1.
    left, right = left.to(widened(left.dtype)), right.to(widened(right.dtype))
    rest = left.op("Mod", right, fmod=1)
    quotient = ((left - rest) / right).op("Round") - _signs_differ(rest, right).to(left.dtype)
    # A zero has the sign of the true quotient.
    quotient = quotient.compare("Equal", 0).where(left / right * 0, quotient)
    return right.compare("Equal", 0).where(left / right, quotient)


@converts("bitwise_not")
def _bitwise_not(c: Call, x: Value) -> Value:
    return x.op("Not" if x.dtype == torch.bool else "BitwiseNot")


@converts("sign")
def _sign(c: Call, x: Value) -> Value:
    """That of NaN is zero."""
    if x.dtype == torch.bool:
        return x
    return x.compare("Greater", 0).to(x.dtype) - x.compare("Less", 0).to(x.dtype)


@converts("isnan")
def _is_nan(c: Call, x: Value) -> Value:
    return x.to(torch.promote_types(widened(x.dtype), torch.float32)).op("IsNaN", dtype=torch.bool)


@converts("rsqrt")
def _rsqrt(c: Call, x: Value) -> Value:
    return x.to(c.dtype).op("Sqrt").op("Reciprocal")


def is_negative(x: Value) -> Value:
    """Minus zero is too."""
    return (x + x.op("Reciprocal")).compare("Less", 0)


def angle_of(y: Value, x: Value) -> Value:
    rise, run = y.op("Abs"), x.op("Abs")
    diagonal = rise.compare("Greater", 0).to(y.dtype)  # For 0 / 0 and infinity / infinity.
    angle = rise.compare("Equal", run).where(diagonal, rise / run).op("Atan")
    angle = is_negative(x).where(math.pi - angle, angle)
    return is_negative(y).where(angle.op("Neg"), angle)


def hypotenuse(x: Value, y: Value) -> Value:
    """Squares only the ratio of the sides, which cannot overflow."""
    x, y = x.op("Abs"), y.op("Abs")
    longer = x.op("Max", y)
    ratio = x.compare("Equal", y).op("Not").where(x.op("Min", y) / longer, 1)
    is_finite = x.compare("Equal", math.inf).op("Or", y.compare("Equal", math.inf)).op("Not")
    return is_finite.where(longer * (ratio * ratio + 1).op("Sqrt"), math.inf)


def _of_two_sides(formula: Callable[[Value, Value], Value], c: Call, x: Value, y: Value) -> Value:
    return formula(x.to(widened(c.dtype)), y.to(widened(c.dtype)))


converts("atan2")(partial(_of_two_sides, angle_of))
converts("hypot")(partial(_of_two_sides, hypotenuse))


@converts("angle")
def _real_angle(c: Call, x: Value) -> Value:
    x = x.to(c.dtype)
    return _is_nan(c, x).where(x, x.compare("Less", 0).to(c.dtype) * math.pi)


@converts("signbit")
def _sign_bit(c: Call, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x.to(torch.int64).compare("Less", 0)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize]
    return x.op("BitCast", to=TYPE_CODES[bits], dtype=bits).compare("Less", 0)


@converts("copysign.Tensor", "copysign.Scalar")
def _copy_sign(c: Call, x: Operand, y: Operand) -> Value:
    size, sign = _promoted(c, x, y)
    return _sign_bit(c, sign).where(size.op("Abs").op("Neg"), size.op("Abs"))


def _ignoring_nan(op_type: str, c: Call, x: Value, y: Value) -> Value:
    x, y = _promoted(c, x, y)
    return _is_nan(c, x).where(y, _is_nan(c, y).where(x, _combine(op_type, x, y)))


converts("fmax")(partial(_ignoring_nan, "Max"))
converts("fmin")(partial(_ignoring_nan, "Min"))


@converts("round.decimals")
def _round_to_decimals(c: Call, x: Value, decimals: int) -> Value:
    require_static(decimals)
    require(x.dtype.is_floating_point, "of integers")
    x, unit = x.to(widened(x.dtype)), 10.0 ** abs(decimals)
    return (x * unit).op("Round") / unit if decimals >= 0 else (x / unit).op("Round") * unit


@converts("silu")
def _silu(c: Call, x: Value) -> Value:
    return x * x.op("Sigmoid")


@converts("gelu")
def _gelu(c: Call, x: Value, approximate: str) -> Value:
    return x.op("Gelu", approximate=approximate)


@converts("hardsigmoid")
def _hard_sigmoid(c: Call, x: Value) -> Value:
    if x.dtype == torch.float64:  # An attribute has only 32 bits.
        return (x + 3).op("Clip", 0, 6) / 6
    return x.op("HardSigmoid", alpha=1 / 6, beta=0.5)


@converts("leaky_relu")
def _leaky_relu(c: Call, x: Value, slope: Operand) -> Value:
    return x.compare("Less", 0).where(scaled(x, slope).to(x.dtype), x)


@converts("elu")
def _elu(c: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    require_static(alpha, scale, input_scale)
    x = x.to(widened(x.dtype))
    return x.compare("Greater", 0).where(x, (x * input_scale).op("Expm1") * alpha) * scale


@converts("clamp", "clamp.Tensor", "hardtanh")
def _clamp(c: Call, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x.to(c.dtype)
    for op_type, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            x = _combine(op_type, x, c.g.tensor(bound, c.dtype))
    return x


@converts("sym_ite", library="python")
@converts("where.self")
def _where(c: Call, condition: Value, x: Operand, y: Operand) -> Value:
    return condition.to(torch.bool).where(c.g.tensor(x, c.dtype), y)


@converts("view.dtype")
def _reinterpret(c: Call, x: Value, dtype: torch.dtype) -> Value:
    require(dtype.itemsize == x.dtype.itemsize and torch.bool not in (dtype, x.dtype), "to another width")
    return x.op("BitCast", to=TYPE_CODES[dtype], dtype=dtype)
