"""Tensors past 2^31 and 2^32 elements. The C++ tests run the GPU's 64-bit kernels on small ones."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

import ingot
from small_models import parse_model

WIDTH = 4104
ON_GPU = pytest.mark.parametrize("target", ["cuda"], indirect=True)
LIMITS = pytest.mark.parametrize("bits", [31, 32])


def test_past_two_billion_elements_on_the_cpu():
    rows = 2**31 // WIDTH + 3
    model = parse_model(
        f"""g (uint8[{rows}, {WIDTH}] x, int64[2] picks) => (y, picked) {{
            y = Add(x, ramp)
            picked = Gather(y, picks)
        }}""",
        {"ramp": (ramp := np.arange(WIDTH).astype(np.uint8))},
    )
    x = np.zeros((rows, WIDTH), np.uint8)  # Pages that are never written take no memory.
    x[-3:] = np.random.default_rng(0).integers(1, 256, (3, WIDTH))
    outputs = ingot.compile(model, "cpu").run({"x": x, "picks": np.array([-1, 0])})
    y = np.asarray(outputs["y"])
    np.testing.assert_array_equal(y[-5:], x[-5:] + ramp)
    np.testing.assert_array_equal(y[:5], x[:5] + ramp)
    np.testing.assert_array_equal(outputs["picked"], x[[-1, 0]] + ramp)


def test_a_model_that_protobuf_cannot_serialize():
    class TooLarge:
        def SerializeToString(self):
            raise ValueError("exceeds maximum protobuf size of 2GB")

    with pytest.raises(ingot.ModelError, match="save it with external data"):
        ingot.compile(TooLarge())


def normal(*shape, scale=1.0):
    return (scale * np.random.default_rng(0).normal(size=shape)).astype(np.float16)


@dataclass
class Case:
    """Nodes that compute y from x, in which each position of x's first axis gives one of y's `axis`."""

    nodes: str
    expected: Callable
    """Of PyTorch, a run of those positions in float32, and the weights."""
    item: tuple = (WIDTH,)
    """The shape of x after its first axis."""
    largest: int = WIDTH
    """The elements of the largest tensor for each position."""
    weights: dict = field(default_factory=dict)
    axis: int = 0
    kernels: list | None = None

    def compile(self, bits, target):
        shape = [2**bits // self.largest + 3, *self.item]
        model = parse_model(f"g (float16{shape} x) => (y) {{ {self.nodes} }}", self.weights)
        return shape, ingot.compile(model, target, tune="none", kernels=self.kernels)


def product(depth, columns, kernels):
    weights = {"w": normal(depth, columns, scale=depth**-0.5)}
    return Case("y = MatMul(x, w)", lambda _, x, w: x @ w, (depth,), weights=weights, kernels=kernels)


def convolution(kernels):
    return Case(
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)",
        lambda torch, x, w: (w.flatten(1) @ torch.nn.functional.unfold(x, 3, padding=1)).reshape(
            -1, 16, 20, 24
        ),
        (16, 20, 24),
        16 * 20 * 24,
        {"w": normal(16, 16, 3, 3, scale=0.1)},
        kernels=kernels,
    )


CASES = {
    "elementwise": Case(
        "a = Add(x, w)  y = Relu(a)", lambda _, x, w: (x + w).relu(), weights={"w": normal(WIDTH)}
    ),
    "transpose": Case("y = Transpose(x)", lambda _, x: x.T, axis=1),
    "reduce": Case("y = ReduceMean<axes = [1]>(x)", lambda _, x: x.mean(1, keepdim=True)),
    "softmax": Case("y = Softmax(x)", lambda _, x: x.softmax(1)),
    "gather": Case(
        "y = Gather<axis = 1>(x, w)",
        lambda _, x, w: x[:, w.long()],
        weights={"w": np.random.default_rng(0).permutation(WIDTH)},
    ),
    "concat": Case(
        "n = Neg(x)  y = Concat<axis = 1>(x, n)", lambda torch, x: torch.cat([x, -x], 1), (WIDTH // 2,)
    ),
    "matmul of a large input": product(WIDTH, 64, None),
    "matmul to a large output": product(64, WIDTH, None),
    "portable matmul of a large input": product(WIDTH, 64, ["portable"]),
    "portable matmul to a large output": product(64, WIDTH, ["portable"]),
    "convolution": convolution(None),
    "portable convolution": convolution(["portable"]),
}


def across_rows(rows, target):
    """Work along the long axis, and over the whole tensor."""
    model = parse_model(
        f"""g (float16[{rows}, {WIDTH}] x, int64[3] picks) => (picked, highest, place) {{
            picked = Gather(x, picks)
            highest = ReduceMax<axes = [0], keepdims = 0>(x)
            flat = Reshape(x, all)
            place = ArgMax(flat)
        }}""",
        {"all": np.array([-1])},
    )
    return ingot.compile(model, target, tune="none")


def random_on_gpu(torch, shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[1] < 48 << 30:
        pytest.skip("the GPU has less than 48 GiB of memory")
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    for part in x.view(-1).split(2**30):
        part.normal_()
    return x


@pytest.mark.slow
@ON_GPU
@LIMITS
@pytest.mark.parametrize("name", CASES)
def test_every_element_on_the_gpu(target, bits, name):
    torch = pytest.importorskip("torch")
    case = CASES[name]
    shape, program = case.compile(bits, target)
    x = random_on_gpu(torch, shape)
    y = torch.from_dlpack(program.run({"x": x})["y"])
    assert max(x.numel(), y.numel()) > 2**bits
    weights = [torch.tensor(w, device="cuda").float() for w in case.weights.values()]
    count = 2**26 // case.largest
    for part, actual in zip(x.split(count), y.split(count, case.axis), strict=True):
        expected = case.expected(torch, part.float(), *weights)
        assert (actual - expected).abs().max() < 2e-3 * expected.abs().max()


@pytest.mark.slow
@ON_GPU
@LIMITS
def test_the_far_end_is_found_on_the_gpu(target, bits):
    torch = pytest.importorskip("torch")
    rows = 2**bits // WIDTH + 3
    x = random_on_gpu(torch, (rows, WIDTH))
    x[-1] += 20
    x[-1, -2] = 50
    outputs = across_rows(rows, target).run({"x": x, "picks": np.array([rows - 1, 0, -2])})
    picked, highest, place = (torch.from_dlpack(output) for output in outputs.values())
    assert torch.equal(picked, torch.stack([x[-1], x[0], x[-2]]))
    assert torch.equal(highest, x[-1])
    assert place.item() == rows * WIDTH - 2
