"""Products that choose a matrix for each row: mixtures of experts, and gathered adapters."""

import ml_dtypes
import numpy as np
import pytest

import ingot
from single_nodes import Draw, Fixed, Node
from small_models import onnxruntime_outputs, parse_model, relative_error

EXPERTS, WIDTH, HIDDEN = 5, 64, 32
HELD = Draw(0, 0)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def tokens(d):
    return [d.floats(d.n, d.m, WIDTH), d.floats(d.n * d.m, EXPERTS)]


def layer(outputs, inputs, bias=True):
    weights = HELD.floats(EXPERTS, outputs, inputs) / np.float32(inputs**0.5)
    return [Fixed(weights), Fixed(HELD.floats(EXPERTS, outputs)) if bias else None]


def moe(gated=False, bias=True, third=False, **settings):
    held = layer(HIDDEN * (1 + gated), WIDTH, bias) + layer(WIDTH, HIDDEN, bias)
    held += layer(HIDDEN, WIDTH) if third else []
    return Node("com.microsoft.MoE", lambda d: tokens(d) + held, **settings)


def quantized_moe(bits, block=0, zeros=False, router_weights=False, **settings):
    held, points = [], []
    for outputs, inputs in ((2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)):
        groups = (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
        scales = HELD.between(0.2, 0.6, *groups) / 2**bits
        held += [HELD.bytes(EXPERTS, outputs, inputs * bits // 8), scales, HELD.floats(EXPERTS, outputs)]
        points.append(Fixed(HELD.bytes(*groups[:-1], -(-groups[-1] * bits // 8))) if zeros else None)

    def inputs(d):
        mixing = d.between(0.1, 1, d.n * d.m, EXPERTS) if router_weights else None
        return [*tokens(d), *map(Fixed, held), None, None, None, *points, None, mixing]

    settings |= {"block_size": block} if block else {}
    return Node("com.microsoft.QMoE", inputs, expert_weight_bits=bits, k=2, atol=1e-4, **CLAMPED, **settings)


def mixed(x, logits, expert):
    """The two best of `expert(x, number)`, in NumPy."""
    rows = x.reshape(-1, WIDTH).astype(np.float64)
    best = np.argsort(-logits, 1)[:, :2]
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    y = [sum(chances[i, e] * expert(row, e) for e in best[i]) for i, row in enumerate(rows)]
    return [np.reshape(y, x.shape).astype(np.float32)]


def silu(x):
    return x / (1 + np.exp(-x))


def mixtral(x, logits, w1, b1, w2, b2, w3, b3):
    return mixed(x, logits, lambda v, e: w2[e] @ (silu(w1[e] @ v + b1[e]) * (w3[e] @ v + b3[e])) + b2[e])


def gated_by_halves(x, logits, w1, b1, w2, b2):
    def expert(v, e):
        gate, linear = np.split(w1[e] @ v + b1[e], 2)
        return w2[e] @ (silu(gate) * linear) + b2[e]

    return mixed(x, logits, expert)


def fp8_moe():
    def oracle(x, logits, q1, s1, _, q2, s2):
        w1, w2 = (q.astype(np.float64) * s.repeat(16, 1).repeat(16, 2) for q, s in ((q1, s1), (q2, s2)))
        return mixed(x, logits, lambda v, e: w2[e] @ np.maximum(w1[e] @ v, 0))

    def coded(outputs, inputs):
        codes = HELD.floats(EXPERTS, outputs, inputs).astype(ml_dtypes.float8_e4m3fn)
        return [Fixed(codes), Fixed(HELD.between(0.05, 0.2, EXPERTS, outputs // 16, inputs // 16))]

    held = [*coded(HIDDEN, WIDTH), None, *coded(WIDTH, HIDDEN)]
    settings = {"quant_type": "fp8", "expert_weight_bits": 8, "block_size": 16, "k": 2}
    return Node("com.microsoft.QMoE", lambda d: tokens(d) + held, oracle=oracle, **settings)


# ONNX Runtime has the last three only on GPUs. Its QMoE for the CPU normalizes whatever the attribute says.
MIXTURES = {
    "clamped swiglu": moe(gated=True, k=2, normalize_routing_weights=1, **CLAMPED),
    "int4 blocks": quantized_moe(4, 16, zeros=True, normalize_routing_weights=1),
    "swiglu": moe(gated=True, bias=False, k=3, **SWIGLU),
    **{name: moe(k=1, activation_type=name) for name in ("relu", "gelu", "silu", "identity")},
    "int4 channels": quantized_moe(4, normalize_routing_weights=1),
    "int4 channels with zeros": quantized_moe(4, zeros=True, normalize_routing_weights=1),
    "int8 channels with zeros": quantized_moe(8, zeros=True, normalize_routing_weights=1),
    "router weights": quantized_moe(4, 32, router_weights=True),
    "normalized router weights": quantized_moe(4, 32, router_weights=True, normalize_routing_weights=1),
    "third layer": moe(third=True, k=2, activation_type="silu", oracle=mixtral),
    "halves": moe(gated=True, k=2, activation_type="swiglu", swiglu_fusion=2, oracle=gated_by_halves),
    "fp8 blocks": fp8_moe(),
}


@pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_of_experts(name, target):
    MIXTURES[name].check(target)


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_int4_experts_in_fp16(target):
    node = MIXTURES["int4 blocks"]
    program = ingot.compile(node.model(), target, precision="fp16", tune="none")
    for size in ((1, 2), (3, 10)):
        feed = node.feed(*size)
        (expected,) = node.expected(node.model(), feed)
        assert relative_error(np.asarray(program.run(feed)["y0"].to_host()), expected) < 2e-3


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        (moe(k=6), ingot.InputError, "cannot choose 6 of 5 experts"),
        (moe(gated=True, bias=False, k=1), ingot.InputError, "the result of fc2 must have the shape"),
        (moe(k=1, use_sparse_mixer=1), ingot.InputError, "sparse mixer chooses 2"),
        (quantized_moe(2), ingot.UnsupportedError, "of 2 bits"),
        (quantized_moe(4, weights_prepacked=1), ingot.UnsupportedError, "prepacked"),
    ],
)
def test_what_cannot_be_mixed_is_refused(node, error, message):
    with pytest.raises(error, match=message):
        ingot.compile(node.model(), "cpu").run(node.feed(2, 3))


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_sparse_mixer_routes_as_phi_does(target):
    torch = pytest.importorskip("torch")
    phi = pytest.importorskip("transformers.models.phimoe.modeling_phimoe")

    def oracle(x, logits, w1, b1, w2, b2):
        weights, chosen = (t.numpy() for t in phi.sparsemixer(torch.tensor(logits), 0.01, training=False))
        assert (weights < 1).any()
        inner = np.maximum(np.einsum("tkoi,ti->tko", w1[chosen], x.reshape(-1, WIDTH)) + b1[chosen], 0)
        y = np.einsum("tkoi,tki->tko", w2[chosen], inner) + b2[chosen]
        return [np.einsum("tko,tk->to", y, weights).reshape(x.shape)]

    node = moe(k=2, use_sparse_mixer=1, oracle=oracle)
    usual = node.inputs
    node.inputs = lambda d: [usual(d)[0], d.between(1, 1.08, d.n * d.m, EXPERTS), *usual(d)[2:]]
    node.check(target)


def adapters(is_quantized):
    weights = {"q": HELD.bytes(6, 64, 64, dtype=np.int8), "s": HELD.between(0.001, 0.002, 6, 2, 64)}
    source = "w = DequantizeLinear <axis = 1, block_size = 32> (q, s)" if is_quantized else ""
    text = (
        f"g (float[n,3,64] x, int64[n] ids) => (y) {{ {source} own = Gather (w, ids) y = MatMul (x, own) }}"
    )
    return parse_model(text, weights if is_quantized else {"w": HELD.floats(6, 64, 64) / 8}, opset=21)


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_gathered_matrices_are_not_copied(is_quantized, target):
    model = adapters(is_quantized)
    program = ingot.compile(model, target, tune="none")
    feed = {"x": HELD.floats(40, 3, 64), "ids": HELD.integers(-6, 6, 40)}
    y = np.asarray(program.run(feed)["y"].to_host())
    assert relative_error(y, onnxruntime_outputs(model, feed)["y"]) < 2e-6
    assert program.stats()["scratch_bytes"] < 40 * 64 * 64

    feed["ids"][7] = 1 << 40
    with pytest.raises(ingot.InputError, match="index"):
        program.run(feed)["y"].to_host()
