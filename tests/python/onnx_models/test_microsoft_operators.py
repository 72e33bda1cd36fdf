"""The com.microsoft operators, against ONNX Runtime, or NumPy for those that it has only on GPUs."""

import math

import ml_dtypes
import numpy as np
import pytest

import ingot
from single_nodes import Draw, Fixed, Node, real, weights
from small_models import onnxruntime_outputs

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


def skip_group_norm(x, scale, shift, skip, bias):
    total = x + skip[:, None, None] + bias
    return [*group_norm_with_silu(total, scale, shift), total]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gemm_fast_gelu(x, w, bias):
    y = x @ w + bias
    return [y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))]


def clamped_swiglu(x):
    gate, up = np.split(x, 2, -1)
    gate = np.minimum(gate, 1)
    return [gate / (1 + np.exp(-1.5 * gate)) * (np.clip(up, -1, 1) + 0.5)]


def images(d, channels=3):
    return d.floats(d.n, channels, d.m, 5)


FUSED = [
    *(
        node(
            "FusedConv",
            lambda d: [images(d), weights(4, 3, 3, 3), weights(4), images(d, 4)],
            pads=[1] * 4,
            activation=name,
            **({"activation_params": parameters} if parameters else {}),
        )
        for name, parameters in {
            "Relu": [],
            "Tanh": [],
            "LeakyRelu": [0.3],
            "Clip": [-0.5, 2.0],
            "HardSigmoid": [0.3, 0.4],
        }.items()
    ),
    node(
        "NhwcFusedConv",
        lambda d: [d.floats(d.n, d.m, 5, 3), weights(4, 3, 2, 3), weights(4)],
        activation="Relu",
        oracle=lambda x, w, bias: [
            np.maximum(channels_last_convolution(x, np.moveaxis(w, 1, 3), bias)[0], 0)
        ],
    ),
    *(
        node("FusedGemm", lambda d: [d.floats(d.m, 5), weights(3, 5), weights(3)], transB=1, **settings)
        for settings in (
            {"activation": "Sigmoid", "alpha": 0.5},
            {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 0.7},
            {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
            {"activation": "ParametricSoftplus", "activation_alpha": 0.3, "activation_beta": 1.4},
        )
    ),
    node("TransposeMatMul", lambda d: [d.floats(d.n, 5, d.m), weights(5, 3)], transA=1),
    node("GemmFastGelu", lambda d: [tokens(d, 5), weights(5, 3), weights(3)], oracle=gemm_fast_gelu),
    node(
        "SwiGLU",
        lambda d: [tokens(d)],
        limit=1.0,
        activation_alpha=1.5,
        activation_beta=0.5,
        oracle=clamped_swiglu,
    ),
    node("ScaledSiLU", lambda d: [tokens(d)], alpha=0.7),
    node("GatedAdd", lambda d: [tokens(d), tokens(d), tokens(d, 1)]),
    node("GatedRMSNorm", lambda d: [tokens(d), weights(SIZE), tokens(d)]),
    node("GatedRMSNorm", lambda d: [tokens(d), weights(HIDDEN), tokens(d)], activation="sigmoid"),
    node(
        "SkipGroupNorm",
        lambda d: [d.floats(d.n, d.m, 2, 6), weights(6), weights(6, scale=2), d.floats(d.n, 6), weights(6)],
        outputs=2,
        groups=2,
        activation=1,
        oracle=skip_group_norm,
    ),
    *(
        node(
            "BiasSoftmax",
            lambda d, inner=inner: [images(d), d.floats(*((d.n, 1, 1) if inner else (1, 3, d.m)), 5)],
            axis=3,
            is_inner_broadcast=inner,
            oracle=lambda x, bias: [softmax(x + bias)],
        )
        for inner in (0, 1)
    ),
    node("Trilu", lambda d: [images(d), np.int64(1)], upper=0),
    node("GridSample", lambda d: [images(d), d.between(-1, 1, d.n, 2, 3, 2)], mode="bilinear"),
]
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


def sparse_attention(d):
    fresh = 1 if d.n % 2 else 4 * d.m
    totals = d.integers(1, 4 * d.m + 1, d.n, dtype=np.int32) if fresh == 1 else np.full(d.n, fresh, np.int32)
    totals[0] = 4 * d.m
    parts = [d.floats(d.n, fresh, heads * SIZE) for heads in (HEADS, 2, 2)]
    starts = np.array([[0, 1, 3, 5, 8], [0, 1, 2, 4, 7]], np.int32)
    columns = np.array([[0, 0, 1, 1, 2, 1, 2, 3], [0, 1, 0, 2, 0, 2, 3, -1]], np.int32)
    caches = [d.floats(d.n, 2, 64, SIZE) for _ in range(2)]
    return [*parts, *caches, Fixed(starts), Fixed(columns), np.int32(4 * d.m), totals]


def block_sparse(q, k, v, keys, values, starts, columns, _, totals):
    y = np.zeros_like(q).reshape(*q.shape[:2], HEADS, SIZE)
    keys, values = keys.copy(), values.copy()
    for entry, token in np.ndindex(q.shape[:2]):
        place = totals[entry] - q.shape[1] + token
        keys[entry, :, place] = k[entry, token].reshape(2, SIZE)
        values[entry, :, place] = v[entry, token].reshape(2, SIZE)
        for head, query in enumerate(q[entry, token].reshape(HEADS, SIZE)):
            blocks = columns[head % 2, slice(*starts[head % 2, place // 16 :][:2])]
            seen = [i for i in range(place + 1) if i // 16 in blocks]
            y[entry, token, head] = (
                softmax(keys[entry, head // 2, seen] @ query / 4) @ values[entry, head // 2, seen]
            )
    return [y.reshape(q.shape), keys, values]


def t5_bias(both_ways):
    def oracle(table, queries, keys):
        lead = np.arange(keys) - np.arange(queries)[:, None]
        count, distance = (8, np.abs(lead)) if both_ways else (16, np.maximum(-lead, 0))
        far = np.log(np.maximum(distance, 1) / (count // 2)) / math.log(21 / (count // 2)) * (count // 2)
        bucket = np.where(
            distance < count // 2, distance, np.minimum(count // 2 + far.astype(int), count - 1)
        )
        return [table.reshape(3, 16)[None, :, bucket + both_ways * count * (lead > 0)]]

    return node(
        "RelativePositionBias",
        lambda d: [weights(16, 3), np.int64(3 * d.m), np.int64(3 * d.m)],
        max_distance=21,
        is_bidirectional=both_ways,
        oracle=oracle,
    )


def linear_attention(query_heads, key_heads, **settings):
    def inputs(d):
        query, key = (tokens(d, heads * 4) / 3 for heads in (query_heads, key_heads))
        gates = [-d.between(0, 1, d.n, d.m, 4), d.between(0, 1, d.n, d.m, 4)]
        return [query, key, tokens(d, 4 * 3), d.floats(d.n, 4, 4, 3), *gates]

    return node("LinearAttention", inputs, outputs=2, q_num_heads=query_heads, kv_num_heads=4, **settings)


RECURRENT = [
    linear_attention(8, 4),
    linear_attention(2, 2, scale=1.0),
    node(
        "LinearAttentionGate",
        lambda d: [tokens(d, 4), weights(4), weights(4, scale=2), tokens(d, 4)],
        outputs=2,
    ),
    node(
        "CausalConvWithState",
        lambda d: [d.floats(d.n, 6, d.m), weights(6, 1, 4), weights(6), d.floats(d.n, 6, 3)],
        outputs=2,
        activation="silu",
    ),
    node(
        "CausalConvWithState",
        lambda d: [d.floats(d.n, d.m, 2, 3), weights(6, 1, 3), None, d.floats(d.n, 4, 2, 3)],
        outputs=2,
        channels_last=1,
        dilation=2,
    ),
]
ATTENTION = [
    t5_bias(0),
    t5_bias(1),
    node(
        "SparseAttention",
        sparse_attention,
        outputs=3,
        num_heads=HEADS,
        kv_num_heads=2,
        sparse_block_size=16,
        oracle=block_sparse,
    ),
    *(
        node(
            "MRotaryEmbedding",
            lambda d: [tokens(d), d.integers(0, 32, 3, d.n, d.m), *TABLES],
            num_heads=HEADS,
            mrope_section=[4, 3, 1],
            mrope_layout=layout,
        )
        for layout in (0, 1)
    ),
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


def quantized_lstm(directions, per_channel, dtype):
    def codes(inputs):
        return Fixed(
            (HELD.bytes(directions, inputs, 20) // 2 - (64 if dtype == np.int8 else 0)).astype(dtype)
        )

    shape = (directions, 20) if per_channel else (directions,)
    grid = [
        Fixed(HELD.between(0.004, 0.008, *shape)),
        Fixed(np.full(shape, 0 if dtype == np.int8 else 61, dtype)),
    ]
    held = [codes(6), codes(5), weights(directions, 40), None, None, None, None, *grid, *grid]
    direction = "bidirectional" if directions == 2 else "forward"
    # A state that lies on a tie may round to the next code.
    return node(
        "DynamicQuantizeLSTM",
        lambda d: [d.floats(d.m, 1, 6), *held],
        outputs=3,
        hidden_size=5,
        direction=direction,
        atol=2e-3,
    )


def block_table(codes, blocks, zeros=None, **settings):
    held = [Fixed(HELD.between(0.5, 2, *blocks)), None if zeros is None else Fixed(zeros)]
    rows = codes.shape[settings.get("gather_axis", 0)]
    return node(
        "GatherBlockQuantized",
        lambda d: [Fixed(codes), d.integers(-rows, rows, d.n, d.m), *held],
        block_size=16,
        **settings,
    )


def nibbles(dtype, *shape):
    return (HELD.integers(0, 16, *shape) - 8 * (dtype == ml_dtypes.int4)).astype(dtype)


def fp8_product(x, codes, scales, x_scale, bias):
    x = (x / x_scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * x_scale
    return [x @ (codes.astype(np.float32) * scales.repeat(16, 1)[:, :40]).T + bias]


def fp4_product(x, packed, scales, unit):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(3, 32).view(ml_dtypes.float4_e2m1fn)
    scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return [x @ (codes.astype(np.float32) * scales.repeat(16, 1) * unit).T]


OUTPUT = [real(0.0731), Fixed(np.uint8(101))]
# Seven bits, since ONNX Runtime's products of bytes saturate on processors without VNNI.
MATRIX = HELD.bytes(10, 3, dtype=np.int8) // 2
NIBBLES = HELD.bytes(3 * 40 // 2)
PROJECTION = Fixed(HELD.bytes(12, 3 * HIDDEN, dtype=np.int8) // 2)
TABLE_CODES = [Fixed(HELD.bytes(*shape)) for shape in ((20, 8), (12, 8), (2, 8), (8,), (8,))]
FILTERS = Fixed(HELD.bytes(4, 3, 3, 3) // 2)
FP8_CODES = Fixed(HELD.floats(3, 40).astype(ml_dtypes.float8_e4m3fn))
FP4_CODES = [Fixed(HELD.bytes(3, 16)), Fixed(HELD.integers(40, 64, 3, 2, dtype=np.uint8))]
QUANTIZED = [
    quantized_lstm(2, True, np.int8),
    quantized_lstm(1, False, np.uint8),
    block_table(nibbles(ml_dtypes.int4, 9, 40), (9, 3)),
    block_table(nibbles(ml_dtypes.uint4, 40, 6), (3, 6), nibbles(ml_dtypes.uint4, 3, 6), quantize_axis=0),
    block_table(nibbles(ml_dtypes.int4, 32, 5), (2, 5), gather_axis=1, quantize_axis=0),
    block_table(HELD.bytes(9, 24), (9, 3)),
    block_table(HELD.bytes(9, 24), (9, 3), HELD.bytes(9, 2)),
    block_table(HELD.bytes(9, 32), (9, 2), HELD.bytes(9, 2), bits=8),
    node(
        "MatMulBlockQuantizedFp8Weight",
        lambda d: [tokens(d, 40), FP8_CODES, weights(3, 3), real(0.125), weights(3)],
        block_size=16,
        oracle=fp8_product,
    ),
    node(
        "MatMulBlockQuantizedFp4Weight", lambda d: [tokens(d, 32), *FP4_CODES, real(0.3)], oracle=fp4_product
    ),
    node(
        "QAttention",
        lambda d: [
            *(
                d.bytes(d.n, d.m, 12),
                PROJECTION,
                weights(3 * HIDDEN),
                np.float32(0.01),
                weights(3 * HIDDEN, scale=0.01),
            ),
            *(padding(d, d.m + 3), np.uint8(120), Fixed(np.int8(2)), d.floats(2, d.n, HEADS, 3, SIZE)),
        ],
        outputs=2,
        num_heads=HEADS,
        unidirectional=1,
    ),
    node(
        "QEmbedLayerNormalization",
        lambda d: [
            *(d.integers(0, count, d.n, d.m, dtype=np.int32) for count in (20, 2)),
            *TABLE_CODES,
            padding(d, d.m),
            *(real(0.01 * i) for i in range(1, 6)),
            *(Fixed(np.uint8(100 + 9 * i)) for i in range(5)),
        ],
        outputs=2,
    ),
    node(
        "QGemm",
        lambda d: [
            *coded(d.bytes(d.m, 10)),
            *coded(MATRIX.T, 0.002, 3),
            Fixed(np.int32([900, -4000, 7])),
            *OUTPUT,
        ],
        transB=1,
    ),
    node(
        "QGemm",
        lambda d: [*coded(d.bytes(10, d.m)), Fixed(MATRIX), weights(3, scale=0.01), Fixed(MATRIX[0])],
        transA=1,
        alpha=0.5,
    ),
    node(
        "QLinearConv",
        lambda d: [*coded(d.bytes(d.n, d.m, 5, 6)), FILTERS, real(0.001), Fixed(np.uint8(60)), *OUTPUT],
        channels_last=1,
        group=2,
        pads=[1, 0, 2, 1],
        strides=[2, 1],
    ),
    node("NhwcMaxPool", lambda d: [d.bytes(d.n, d.m, 5, 3)], kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    node(
        "QLinearWhere",
        lambda d: [d.floats(d.n, d.m) > 0, *coded(d.bytes(d.n, d.m)), *coded(d.bytes(d.m), 0.03, 7), *OUTPUT],
    ),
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
for version in (12, 13):
    # ONNX Runtime looks the exponentials up in a table, which can be one code off.
    QUANTIZED.append(
        node(
            "QLinearSoftmax",
            lambda d: [*coded(d.bytes(d.n, d.m, 3)), real(1 / 256), Fixed(np.uint8(0))],
            axis=1,
            atol=1,
        )
    )
    QUANTIZED[-1].attributes["opset"] = version
ALL = POINTWISE + FUSED + ATTENTION + RECURRENT + QUANTIZED


@pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("node", ALL, ids=repr)
def test_one_program_serves_every_size(node, target):
    node.check(target)


def test_every_operator_is_compared():
    supported = {name.rpartition(".")[2] for name in ingot.supported_operators() if "microsoft" in name}
    # Two are the standard's own operators under another domain, and test_experts.py has the others.
    assert supported - {node.name for node in ALL} == {"QuantizeLinear", "DequantizeLinear", "MoE", "QMoE"}


@pytest.mark.parametrize("name", ["Attention", "MultiHeadAttention"])
def test_a_past_with_room_to_spare_acts_as_its_used_rows(name, target):
    draw, is_packed = Draw(2, 3), name == "Attention"
    x, cache = tokens(draw), draw.floats(2, 2, HEADS, 12, SIZE)
    if is_packed:
        start = [x, weights(HIDDEN, 3 * HIDDEN, scale=0.1), weights(3 * HIDDEN), None]
    else:
        start = [x, tokens(draw), tokens(draw), None, None, None]

    def attention(past, *more, **attributes):
        operands = [*start, *([past] if is_packed else past), *more]
        return node(
            name, lambda _: operands, outputs=3 - is_packed, num_heads=HEADS, unidirectional=1, **attributes
        )

    for used in (0, 4, 9, 10):
        length = np.int32([used])
        shared = (
            attention(cache, None, length, past_present_share_buffer=1)
            if is_packed
            else attention(cache, length)
        )
        program = ingot.compile(shared.model(), target, tune="none")
        if used == 10:
            with pytest.raises(ingot.Error, match="room for 12 rows"):
                program.run(shared.feed(2, 3))
            continue
        plain = attention(cache[:, :, :, :used])
        y, *present = (np.asarray(each) for each in program.run(shared.feed(2, 3)).values())
        expected, *rows = onnxruntime_outputs(plain.model(), plain.feed(2, 3)).values()
        np.testing.assert_allclose(y, expected, atol=2e-5)
        whole = np.concatenate([np.reshape(rows, (2, 2, HEADS, -1, SIZE)), cache[:, :, :, used + 3 :]], 3)
        np.testing.assert_allclose(np.reshape(present, cache.shape), whole, atol=2e-5)


def test_four_bit_weights_stay_packed(tmp_path):
    node = n_bits(4, 64)
    ingot.compile(node.model(), "ref", dump=tmp_path).run(node.feed(2, 3))
    assert "matmul<uint4" in (tmp_path / "lowered.txt").read_text()
