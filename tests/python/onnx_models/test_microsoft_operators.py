"""The com.microsoft operators, against ONNX Runtime, or NumPy for those that it has only on GPUs."""

import math

import numpy as np
import pytest

import ingot
from single_nodes import Draw, Fixed, Node, real, weights

HEADS, SIZE = 4, 16
HIDDEN = HEADS * SIZE
HELD = Draw(0, 0)
ANGLES = HELD.floats(32, SIZE // 2)
TABLES = [Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))]


def node(name, inputs, **settings):
    return Node(f"com.microsoft.{name}", inputs, **settings)


def tokens(d, width=HIDDEN):
    return d.floats(d.n, d.m, width)


def padding(d, length):
    return (np.arange(length) < d.integers(1, length + 1, d.n, 1)).astype(np.int32)


def split_gelu(x, bias):
    value, gate = np.split(x + bias, 2, -1)
    return [(value * gate * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) / 2).astype(np.float32)]


def group_norm_with_silu(x, scale, shift):
    groups = x.reshape(len(x), -1, 2, 3)
    centered = groups - groups.mean((1, 3), keepdims=True)
    y = (centered / np.sqrt(centered.var((1, 3), keepdims=True) + 1e-5)).reshape(x.shape) * scale + shift
    return [y / (1 + np.exp(-y))]


def channels_last_convolution(x, w, bias):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2))
    return [np.einsum("nhwcij,oijc->nhwo", windows, w) + bias]


POINTWISE = [
    node("Gelu", lambda d: [tokens(d)]),
    node("BiasGelu", lambda d: [tokens(d), weights(HIDDEN)]),
    node("FastGelu", lambda d: [tokens(d), weights(HIDDEN)]),
    node("QuickGelu", lambda d: [tokens(d)]),
    node(
        "BiasAdd", lambda d: [tokens(d), weights(HIDDEN), tokens(d)], oracle=lambda x, b, skip: [x + b + skip]
    ),
    node("BiasSplitGelu", lambda d: [tokens(d), weights(HIDDEN)], oracle=split_gelu),
    node(
        "GroupNorm",
        lambda d: [d.floats(d.n, d.m, 2, 6), weights(6), weights(6, scale=2)],
        groups=2,
        activation=1,
        oracle=group_norm_with_silu,
    ),
    node(
        "NhwcConv",
        lambda d: [d.floats(d.n, d.m, 5, 3), weights(4, 2, 3, 3), weights(4)],
        oracle=channels_last_convolution,
    ),
    node("FusedMatMul", lambda d: [d.floats(d.n, 5, d.m), weights(3, 5)], transA=1, transB=1, alpha=0.5),
    Node("SimplifiedLayerNormalization", lambda d: [tokens(d), weights(HIDDEN)]),
    node(
        "SkipLayerNormalization",
        lambda d: [tokens(d), d.floats(d.m, HIDDEN), *(weights(HIDDEN, scale=s) for s in (1, 2, 3))],
        outputs=(0, 3),
    ),
    node(
        "SkipSimplifiedLayerNormalization",
        lambda d: [tokens(d), tokens(d), weights(HIDDEN), weights(HIDDEN, scale=2)],
        outputs=(0, 3),
    ),
    node(
        "EmbedLayerNormalization",
        lambda d: [
            *(d.integers(0, count, d.n, d.m, dtype=np.int32) for count in (20, 2)),
            *(
                weights(20, 8),
                weights(12, 8),
                weights(2, 8),
                weights(8),
                weights(8, scale=2),
                padding(d, d.m),
            ),
        ],
        outputs=3,
    ),
]


def self_attention(mask, past=None, **settings):
    def inputs(d):
        cache = d.floats(2, d.n, HEADS, past, SIZE) if past else None
        return [tokens(d, 12), weights(12, 3 * HIDDEN), weights(3 * HIDDEN), mask(d), cache]

    return node("Attention", inputs, outputs=2 if past else 1, num_heads=HEADS, **settings)


def grouped_attention(*, past, fresh=None, spare=0, packed=False, extra=lambda d: [], **settings):
    """With one fresh token, each batch entry has a past of its own length."""

    def inputs(d):
        batch, length = (1, d.m) if past and not fresh else (d.n, fresh or d.m)
        total = past + length
        last = d.integers(0, total, batch) if fresh else np.full(batch, total - 1)
        last[0] = total - 1
        parts = [d.floats(batch, length, heads * SIZE) for heads in (HEADS, 2, 2)]
        is_filled = np.arange(past + spare)[:, None] < (last + 1 - length).reshape(-1, 1, 1, 1)
        caches = [d.floats(batch, 2, past + spare, SIZE) * is_filled for _ in range(2)]
        lengths = [last.astype(np.int32), np.int32(total)]
        return [*([np.concatenate(parts, 2), None, None] if packed else parts), *caches, *lengths, *extra(d)]

    return node("GroupQueryAttention", inputs, outputs=3, num_heads=HEADS, kv_num_heads=2, **settings)


ATTENTION = [
    self_attention(lambda d: None, unidirectional=1, scale=0.1),
    self_attention(lambda d: padding(d, d.m)),
    self_attention(lambda d: padding(d, d.m + 3), past=3, unidirectional=1),
    self_attention(lambda d: d.integers(1, d.m, d.n, dtype=np.int32)),
    self_attention(
        lambda d: np.concatenate([d.integers(4, d.m, d.n), d.integers(0, 3, d.n)]).astype(np.int32)
    ),
    node(
        "MultiHeadAttention",
        lambda d: [
            tokens(d),
            d.floats(d.n, 5, HIDDEN),
            d.floats(d.n, 5, 8),
            weights(2 * HIDDEN + 8),
            padding(d, 5),
            d.floats(1, HEADS, d.m, 5),
        ],
        num_heads=HEADS,
    ),
    node(
        "MultiHeadAttention",
        lambda d: [
            tokens(d),
            tokens(d),
            tokens(d),
            None,
            None,
            None,
            *(d.floats(d.n, HEADS, 3, SIZE) for _ in range(2)),
        ],
        outputs=3,
        num_heads=HEADS,
        unidirectional=1,
    ),
    node(
        "MultiHeadAttention",
        lambda d: [tokens(d), *(d.floats(d.n, HEADS, 5, SIZE) for _ in range(2)), weights(3 * HIDDEN)],
        num_heads=HEADS,
    ),
    node("RotaryEmbedding", lambda d: [tokens(d), d.integers(0, 32, d.n, d.m), *TABLES]),
    node(
        "RotaryEmbedding",
        lambda d: [d.floats(d.n, 2, d.m, 24), np.array([d.n]), *TABLES],
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=SIZE,
    ),
    grouped_attention(past=0),
    grouped_attention(past=0, spare=12, packed=True, extra=lambda d: TABLES, do_rotary=1),
    grouped_attention(past=5, local_window_size=3, softcap=2.0),
    grouped_attention(past=6, fresh=1, extra=lambda d: TABLES, do_rotary=1, rotary_interleaved=1),
    grouped_attention(past=6, fresh=1, spare=4, smooth_softmax=1),
    grouped_attention(
        past=4, extra=lambda d: [None, None, None, d.floats(1, 1, d.m, d.m + 4), weights(HEADS)]
    ),
]


def coded(values, scale=0.05, zero=120):
    return [values, real(scale), Fixed(np.array(zero).astype(values.dtype))]


def n_bits(bits, depth, zeros=None, bias=None):
    groups = -(-depth // 32)
    held = [Fixed(HELD.bytes(6, groups, 4 * bits)), weights(6, groups, scale=2.0**-bits), zeros, None, bias]
    return node(
        "MatMulNBits", lambda d: [tokens(d, depth), *held], K=depth, N=6, bits=bits, block_size=32, atol=1e-4
    )


OUTPUT = [real(0.0731), Fixed(np.uint8(101))]
# Seven bits, since ONNX Runtime's products of bytes saturate on processors without VNNI.
MATRIX = HELD.bytes(10, 3, dtype=np.int8) // 2
NIBBLES = HELD.bytes(3 * 40 // 2)
QUANTIZED = [
    n_bits(4, 64),
    n_bits(4, 80, Fixed(HELD.bytes(6, 2)), weights(6)),
    n_bits(4, 64, weights(6, 2, scale=4)),
    n_bits(8, 80, Fixed(HELD.bytes(6, 3))),
    n_bits(2, 64),
    *(
        node(
            "MatMulBnb4",
            lambda d: [tokens(d, 40), Fixed(NIBBLES), weights(8)],
            K=40,
            N=3,
            block_size=16,
            quant_type=kind,
        )
        for kind in (0, 1)
    ),
    node(
        "MatMulIntegerToFloat",
        lambda d: [
            d.bytes(d.n, d.m, 10),
            Fixed(MATRIX),
            np.float32(0.01),
            weights(3, scale=0.02),
            np.uint8(9),
            Fixed(MATRIX[0]),
            weights(3),
        ],
    ),
    node(
        "DynamicQuantizeMatMul",
        lambda d: [tokens(d, 10), Fixed(MATRIX), real(0.01), Fixed(np.int8(3)), weights(3)],
    ),
    node("QLinearAdd", lambda d: [*coded(d.bytes(d.n, d.m)), *coded(d.bytes(d.m), 0.03, 7), *OUTPUT]),
    node("QLinearMul", lambda d: [*coded(d.bytes(d.n, d.m)), *coded(d.bytes(d.n, 1), 0.01), *OUTPUT]),
    node(
        "QLinearSigmoid",
        lambda d: [*coded(d.bytes(d.n, d.m, dtype=np.int8), zero=-3), real(1 / 256), Fixed(np.int8(-128))],
    ),
    node("QLinearLeakyRelu", lambda d: [*coded(d.bytes(d.n, d.m)), *OUTPUT], alpha=0.2),
    node(
        "QLinearAveragePool",
        lambda d: [*coded(d.bytes(d.n, d.m, 5, 3)), *OUTPUT],
        kernel_shape=[3, 2],
        pads=[1, 0, 1, 1],
        channels_last=1,
    ),
    node("QLinearGlobalAveragePool", lambda d: [*coded(d.bytes(d.n, 3, d.m, 5)), *OUTPUT]),
    node(
        "QLinearConcat", lambda d: [*OUTPUT, *coded(d.bytes(d.n, d.m)), *coded(d.bytes(d.n, 2), 0.1)], axis=-1
    ),
]
ALL = POINTWISE + ATTENTION + QUANTIZED


@pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("node", ALL, ids=repr)
def test_one_program_serves_every_size(node, target):
    node.check(target)


def test_every_operator_is_compared():
    supported = {name.rpartition(".")[2] for name in ingot.supported_operators() if "microsoft" in name}
    # Two are the standard's own operators under another domain, and test_experts.py has the others.
    assert supported - {node.name for node in ALL} == {"QuantizeLinear", "DequantizeLinear", "MoE", "QMoE"}


def test_four_bit_weights_stay_packed(tmp_path):
    node = QUANTIZED[0]
    ingot.compile(node.model(), "ref", dump=tmp_path).run(node.feed(2, 3))
    assert "matmul<uint4" in (tmp_path / "lowered.txt").read_text()
