"""LSTM, GRU and RNN in an exported program.

PyTorch would unroll them over the sequence, even to find the shapes of their results. So each layer is traced
as one operator of Ingot's own, which is ONNX's operator.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, _decomp

from ingot.torch._graph import Value
from ingot.torch._operators.table import Call, converts

aten = torch.ops.aten


class _Cell(NamedTuple):
    op_type: str
    # PyTorch's number for each of ONNX's gates.
    gates: list[int]
    attributes: dict[str, Any]


_CELLS = {
    "lstm": _Cell("LSTM", [0, 3, 1, 2], {}),
    "gru": _Cell("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": _Cell("RNN", [0], {}),
    "rnn_relu": _Cell("RNN", [0], {"activations": ["Relu"]}),
}

torch.library.define(
    "ingot::recurrent", "(Tensor x, Tensor w, Tensor r, Tensor? bias, Tensor[] states, str cell) -> Tensor[]"
)


def _results(x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, states: list[Tensor], cell: str) -> Any:
    return [x.new_empty(x.size(0), *states[0].shape), *(x.new_empty(state.shape) for state in states)]


torch.library.register_fake("ingot::recurrent", _results)


@converts("recurrent", library="ingot")
def _layer(c: Call, x: Value, w: Value, r: Value, bias: Value | None, states: list[Value], cell: str) -> Any:
    op_type, _, attributes = _CELLS[cell]
    is_bidirectional = r.shape[0] == 2
    attributes = attributes | {"direction": "bidirectional" if is_bidirectional else "forward"}
    # ONNX Runtime needs both of these to open a quantized model's file.
    if is_bidirectional and "activations" in attributes:
        attributes["activations"] = 2 * attributes["activations"]
    if isinstance(r.shape[2], int):
        attributes["hidden_size"] = r.shape[2]
    dtypes = [x.dtype] * (1 + len(states))
    return c.g.ops(op_type, [x, w, r, bias, None, *states], dtypes, **attributes)


def _as_layers(
    cell: str, x: Tensor, first: Tensor | list[Tensor], weights: list[Tensor], *settings: Any
) -> Any:
    has_biases, layers, dropout, trains, is_bidirectional, has_batch_first = settings
    states = [first] if isinstance(first, Tensor) else first
    # ONNX's LSTM has no projection.
    if (trains and dropout) or states[0].size(2) != states[-1].size(2):
        y, *last = _decomp.decomposition_table[getattr(aten, cell).input](x, first, weights, *settings)
        # That rule gives an LSTM's last states an axis too many.
        return y, *map(Tensor.reshape_as, last, states)
    gates, directions, count = _CELLS[cell].gates, 1 + is_bidirectional, 4 if has_biases else 2

    def joined(layer: int, number: int) -> Tensor:
        parts = (
            weights[(layer * directions + i) * count + number].chunk(len(gates)) for i in range(directions)
        )
        return torch.cat([part[gate] for part in parts for gate in gates]).unflatten(0, (directions, -1))

    x = x.transpose(0, 1) if has_batch_first else x
    lasts = []
    for layer in range(layers):
        bias = torch.cat([joined(layer, 2), joined(layer, 3)], 1) if has_biases else None
        own = [state.narrow(0, layer * directions, directions) for state in states]
        y, *last = torch.ops.ingot.recurrent(x, joined(layer, 0), joined(layer, 1), bias, own, cell)
        x = y.transpose(1, 2).flatten(2)
        lasts.append(last)
    return x.transpose(0, 1) if has_batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


LAYERED = {getattr(aten, cell).input: functools.partial(_as_layers, cell) for cell in _CELLS}
