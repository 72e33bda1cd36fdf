"""PyTorch's operators as ONNX nodes, a module for each family, and as decompositions into one another."""

from ingot.torch._operators import (  # noqa: F401  Each fills the table.
    assertions,
    complex_numbers,
    control_flow,
    images,
    indexing,
    layers,
    movement,
    pointwise,
    quantized,
    recurrent,
    reductions,
    searching,
    segments,
    triangles,
)
