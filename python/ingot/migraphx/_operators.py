"""MIGraphX's operators, as ONNX nodes.

Each is a function of a writer and the operands, whose keywords are the operator's attributes.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

import ingot
from ingot.migraphx._shape import dtype_of, element_type, shape

Ints = Sequence[int]


class Value(NamedTuple):
    name: str
    shape: shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.shape.type())


class Writer(Protocol):
    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str: ...
    def nodes(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]: ...
    def constant(self, value: Any, dtype: Any = np.int64) -> str: ...
    def cast(self, value: str, dtype: Any) -> str: ...


Emit = Callable[..., str | list[str]]
OPERATORS: dict[str, Emit] = {}
_ONNX_NAMES: dict[str, tuple[str, ...]] = {}
RECURRENT = ("rnn", "gru", "lstm")
"""Their value is every step's hidden state. They also hold the last states, for `SELECTORS`."""
SELECTORS = {"get_tuple_elem": 0, "rnn_last_hs_output": 1, "rnn_last_cell_output": 2}
"""Which of its operand's values each one takes, unless it has an `index`."""


def _operator(name: str, *onnx_names: str) -> Callable[[Emit], Emit]:
    """`onnx_names` are the nodes of a parsed model that `ins_names` selects by this name."""
    _ONNX_NAMES[name] = onnx_names
    return lambda emit: OPERATORS.setdefault(name, emit)


def require_operator(name: str, attributes: Mapping[str, object]) -> None:
    if name in ("if", "undefined", *SELECTORS):
        return
    if name not in OPERATORS:
        raise ingot.UnsupportedError(
            f"there is no operator '{name}'; Ingot has {', '.join(sorted(OPERATORS))}"
        )
    parameters = inspect.signature(OPERATORS[name]).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    if unknown := [key for key in attributes if key not in known]:
        raise ingot.UnsupportedError(f"'{name}' is given the attributes {unknown}, but takes {known}")


def onnx_operators_of(names: Collection[str]) -> set[str]:
    if unknown := [name for name in names if name not in _ONNX_NAMES]:
        raise ingot.OptionError(f"ins_names has {unknown}, but must be 'all' or from {sorted(_ONNX_NAMES)}")
    return {op_type for name in names for op_type in _ONNX_NAMES[name]}


def _with_attributes(emit: Emit, names: Collection[str]) -> Emit:
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    emit.__dict__["__signature__"] = inspect.Signature(keywords)
    return emit


def _direct(op_type: str, **defaults: Any) -> Emit:
    """An operator whose operands and attributes are ONNX's."""

    def emit(w: Writer, *operands: Value, **attributes: Any) -> str:
        return w.node(op_type, *(each.name for each in operands), **(defaults | attributes))

    return _with_attributes(emit, defaults)


def _comparison(op_type: str) -> Emit:
    """The result has the operands' type."""
    return lambda w, a, b: w.cast(w.node(op_type, a.name, b.name), a.dtype)


def _logical(op_type: str) -> Emit:
    return lambda w, *xs: w.cast(w.node(op_type, *(w.cast(x.name, bool) for x in xs)), xs[0].dtype)


def _reduction(op_type: str) -> Emit:
    return lambda w, x, *, axes=(): w.node(op_type, x.name, w.constant(axes))


def _truth_reduction(op_type: str) -> Emit:
    def emit(w: Writer, x: Value, *, axes: Ints = ()) -> str:
        return w.cast(w.node(op_type, w.cast(w.cast(x.name, bool), np.int32), w.constant(axes)), x.dtype)

    return emit


def _scatter(op_type: str, reduction: str) -> Emit:
    return _direct(op_type, reduction=reduction, **({"axis": 0} if op_type == "ScatterElements" else {}))


_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor Identity Log Max
    Min Mul Neg Pow PRelu Relu Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh"""
for _name in _SAME_NAME.split():
    _operator(_name.lower(), _name)(_direct(_name))
for _name in ("Equal", "Greater", "Less"):
    _operator(_name.lower(), _name)(_comparison(_name))
for _name in ("And", "Or", "Xor"):
    _operator(f"logical_{_name.lower()}", _name)(_logical(_name))
for _name in ("Max", "Mean", "Min", "Prod", "Sum"):
    _operator(f"reduce_{_name.lower()}", f"Reduce{_name}")(_reduction(f"Reduce{_name}"))
for _name in ("none", "add", "mul", "min", "max"):
    _operator(f"scatter_{_name}", "ScatterElements")(_scatter("ScatterElements", _name))
    _operator(f"scatternd_{_name}", "ScatterND")(_scatter("ScatterND", _name))

_RENAMED: list[tuple[str, str, dict[str, Any]]] = [
    ("argmax", "ArgMax", {"axis": 0, "select_last_index": 0}),
    ("argmin", "ArgMin", {"axis": 0, "select_last_index": 0}),
    ("bitwise_and", "BitwiseAnd", {}),
    ("concat", "Concat", {"axis": 0}),
    ("contiguous", "Identity", {}),
    ("elu", "Elu", {"alpha": 1.0}),
    ("flatten", "Flatten", {"axis": 1}),
    ("gather", "Gather", {"axis": 0}),
    ("gathernd", "GatherND", {"batch_dims": 0}),
    ("leaky_relu", "LeakyRelu", {"alpha": 0.01}),
    ("logsoftmax", "LogSoftmax", {"axis": 1}),
    ("lrn", "LRN", {"alpha": 1e-4, "beta": 0.75, "bias": 1.0, "size": 1}),
    ("nearbyint", "Round", {}),
    ("quant_dot", "MatMulInteger", {}),
    ("recip", "Reciprocal", {}),
    ("softmax", "Softmax", {"axis": 1}),
]
for _name, _op_type, _defaults in _RENAMED:
    _operator(_name, _op_type)(_direct(_op_type, **_defaults))

_operator("dot", "MatMul", "Gemm", "Einsum")(_direct("MatMul"))
_operator("not", "Not")(_logical("Not"))
_operator("reduce_all")(_truth_reduction("ReduceMin"))
_operator("reduce_any")(_truth_reduction("ReduceMax"))
_operator("isnan", "IsNaN")(lambda w, x: w.cast(w.node("IsNaN", x.name), x.dtype))
_operator("isinf", "IsInf")(lambda w, x: w.node("IsInf", x.name))
_operator("rsqrt")(lambda w, x: w.node("Reciprocal", w.node("Sqrt", x.name)))
_operator("log2")(lambda w, x: w.node("Div", w.node("Log", x.name), w.constant(np.log(2), x.dtype)))
_operator("fmod", "Mod")(lambda w, a, b: w.node("Mod", a.name, b.name, fmod=1))
_operator("clip", "Clip")(lambda w, x, low, high: w.node("Min", w.node("Max", x.name, low.name), high.name))
_operator("where", "Where")(lambda w, c, a, b: w.node("Where", w.cast(c.name, bool), a.name, b.name))
_operator("convert", "Cast")(lambda w, x, *, target_type: w.cast(x.name, dtype_of(element_type(target_type))))
_operator("reshape", "Reshape")(lambda w, x, *, dims: w.node("Reshape", x.name, w.constant(dims)))
_operator("transpose", "Transpose")(
    lambda w, x, *, permutation: w.node("Transpose", x.name, perm=permutation)
)
_operator("unsqueeze", "Unsqueeze")(lambda w, x, *, axes: w.node("Unsqueeze", x.name, w.constant(axes)))
_operator("multibroadcast", "Expand")(
    lambda w, x, *, out_lens: w.node("Expand", x.name, w.constant(out_lens))
)


@_operator("sqdiff")
def _sqdiff(w: Writer, a: Value, b: Value) -> str:
    difference = w.node("Sub", a.name, b.name)
    return w.node("Mul", difference, difference)


@_operator("mod", "Mod")
def _mod(w: Writer, a: Value, b: Value) -> str:
    """The remainder has the divisor's sign."""
    if a.dtype.kind in "iu":
        return w.node("Mod", a.name, b.name)
    return w.node("Mod", w.node("Add", w.node("Mod", a.name, b.name, fmod=1), b.name), b.name, fmod=1)


@_operator("squeeze", "Squeeze")
def _squeeze(w: Writer, x: Value, *, axes: Ints = ()) -> str:
    squeezed = w.node("Squeeze", x.name, *([w.constant(axes)] if axes else []))
    keeps_an_axis = len(axes) < x.shape.ndim() if axes else x.shape.dynamic() or x.shape.elements() != 1
    return squeezed if keeps_an_axis else w.node("Reshape", squeezed, w.constant([1]))


@_operator("broadcast")
def _broadcast(w: Writer, x: Value, *, out_lens: Ints, axis: int = 0) -> str:
    trailing = [1] * (len(out_lens) - axis - x.shape.ndim())
    aligned = w.node("Reshape", x.name, w.constant([*x.shape.lens(), *trailing]))
    return w.node("Expand", aligned, w.constant(out_lens))


def _strided_slice(w: Writer, x: str, axes: Ints, steps: Ints) -> str:
    far = np.iinfo(np.int64).max
    starts, ends = zip(*((0, far) if step > 0 else (-1, -far) for step in steps), strict=True)
    return w.node("Slice", x, *map(w.constant, (starts, ends, axes, steps)))


_operator("step")(lambda w, x, *, axes, steps: _strided_slice(w, x.name, axes, steps))
_operator("reverse")(lambda w, x, *, axes: _strided_slice(w, x.name, axes, [-1] * len(axes)))


@_operator("slice", "Slice")
def _slice(w: Writer, x: Value, *, axes: Ints, starts: Ints, ends: Ints) -> str:
    return w.node("Slice", x.name, *map(w.constant, (starts, ends, axes)))


@_operator("pad", "Pad")
def _pad(w: Writer, x: Value, *, pads: Ints, value: float = 0, mode: int = 0) -> str:
    filling = ("constant", "reflect", "edge")[mode]
    return w.node("Pad", x.name, w.constant(pads), w.constant(value, x.dtype), mode=filling)


@_operator("prefix_scan_sum", "CumSum")
def _prefix_sum(w: Writer, x: Value, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> str:
    return w.node("CumSum", x.name, w.constant(axis), exclusive=int(exclusive), reverse=int(reverse))


@_operator("topk", "TopK")
def _topk(w: Writer, x: Value, *, k: int = 1, axis: int = 0, largest: bool = True) -> list[str]:
    return w.nodes(2, "TopK", x.name, w.constant([k]), axis=axis, largest=int(largest))


def _window(x: Value, padding: Ints, stride: Ints, dilation: Ints, padding_mode: int) -> dict[str, Any]:
    """`padding` has one size for each axis, or all the leading ones and then all the trailing ones."""
    rank = x.shape.ndim() - 2
    attributes = {"strides": stride or [1] * rank, "dilations": dilation or [1] * rank}
    if padding_mode != 0:
        return attributes | {"auto_pad": ("SAME_LOWER", "SAME_UPPER")[padding_mode - 1]}
    return attributes | {"pads": [*padding, *padding] if len(padding) == rank else padding or [0] * 2 * rank}


def _convolution(op_type: str) -> Emit:
    def emit(
        w: Writer,
        x: Value,
        weights: Value,
        *,
        padding: Ints = (),
        stride: Ints = (),
        dilation: Ints = (),
        group: int = 1,
        padding_mode: int = 0,
    ) -> str:
        window = _window(x, padding, stride, dilation, padding_mode)
        return w.node(op_type, x.name, weights.name, group=group, **window)

    return emit


_operator("convolution", "Conv")(_convolution("Conv"))
_operator("convolution_backwards", "ConvTranspose")(_convolution("ConvTranspose"))
_operator("quant_convolution", "ConvInteger")(_convolution("ConvInteger"))


@_operator(
    "pooling", "AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"
)
def _pooling(
    w: Writer,
    x: Value,
    *,
    mode: int = 0,
    lengths: Ints = (),
    padding: Ints = (),
    stride: Ints = (),
    dilations: Ints = (),
    ceil_mode: bool = False,
    lp_order: int = 2,
    padding_mode: int = 0,
    count_include_pad: bool = False,
    dyn_global: bool = False,
) -> str:
    op_type = ("AveragePool", "MaxPool", "LpPool")[mode]
    attributes: dict[str, Any] = {"p": lp_order} if op_type == "LpPool" else {}
    if dyn_global:
        return w.node(f"Global{op_type}", x.name, **attributes)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = int(count_include_pad)
    attributes |= _window(x, padding, stride, dilations, padding_mode)
    kernel = lengths or [1] * (x.shape.ndim() - 2)
    return w.node(op_type, x.name, kernel_shape=kernel, ceil_mode=int(ceil_mode), **attributes)


def _recurrent(op_type: str, result_count: int, **defaults: int) -> Emit:
    def emit(
        w: Writer, *operands: Value, direction: int = 0, clip: float = 0, **attributes: int
    ) -> list[str]:
        way = ("forward", "reverse", "bidirectional")[direction]
        names = (each.name for each in operands)
        return w.nodes(
            result_count, op_type, *names, direction=way, clip=float(clip) or None, **defaults | attributes
        )

    return _with_attributes(emit, ["direction", "clip", *defaults])


_operator("rnn", "RNN")(_recurrent("RNN", 2, hidden_size=1))
_operator("gru", "GRU")(_recurrent("GRU", 2, hidden_size=1, linear_before_reset=0))
_operator("lstm", "LSTM")(_recurrent("LSTM", 3, hidden_size=1, input_forget=0))


@_operator("resize", "Resize")
def _resize(
    w: Writer,
    x: Value,
    *,
    scales: Sequence[float] = (),
    sizes: Ints = (),
    mode: str = "nearest",
    nearest_mode: str = "floor",
    coordinate_transformation_mode: str = "half_pixel",
) -> str:
    amounts = ["", w.constant(sizes)] if sizes else [w.constant(scales, np.float32)]
    modes = {"nearest_mode": nearest_mode, "coordinate_transformation_mode": coordinate_transformation_mode}
    return w.node("Resize", x.name, "", *amounts, mode=mode, **modes)


@_operator("quantizelinear", "QuantizeLinear")
def _quantize(
    w: Writer, x: Value, scale: Value, zero: Value | None = None, *, out_type: object = None
) -> str:
    """The scale and the zero point have the shape of `x`, which ONNX's own operator does not allow."""
    dtype = zero.dtype if zero else dtype_of(element_type(out_type or "uint8_type"))
    steps = w.node("Div", x.name, scale.name)
    if dtype.kind in "iu":
        steps = w.node("Round", steps)
    if zero:
        steps = w.node("Add", steps, w.cast(zero.name, x.dtype))
    if dtype.kind in "iu":
        steps = w.node(
            "Clip", steps, *(w.constant(end, x.dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        )
    return w.cast(steps, dtype)


@_operator("dequantizelinear", "DequantizeLinear")
def _dequantize(w: Writer, x: Value, scale: Value, zero: Value | None = None) -> str:
    steps = w.cast(x.name, scale.dtype)
    return w.node("Mul", w.node("Sub", steps, w.cast(zero.name, scale.dtype)) if zero else steps, scale.name)
