"""What the standard's own cases leave out: symbolic sizes, empty tensors, and rarer attributes."""

import itertools

import numpy as np
import onnx
import pytest

import ingot
from single_nodes import Draw, Fixed, Node, real, reals, weights
from small_models import onnxruntime_outputs, parse_model

real_targets = pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
END = 2**63 - 1


def image(d, channels=4):
    return d.floats(d.n, channels, d.m, 8)


def boxes(d, count):
    corner = d.between(-2, 6, count, 2)
    return np.concatenate([corner, corner + d.between(0, 7, count, 2)], 1)


MOVEMENT = [
    Node("Reshape", lambda d: [image(d), Fixed([0, -1, 2, 4])]),
    Node("Reshape", lambda d: [image(d), np.array([d.m, -1, d.n])]),
    Node("Flatten", lambda d: [image(d)], axis=-1),
    Node("Squeeze", lambda d: [d.floats(d.n, 1, d.m)]),
    Node("Expand", lambda d: [d.floats(d.n, 1), np.array([2, 1, d.m])]),
    Node("Tile", lambda d: [d.floats(d.n, d.m), np.array([d.n, 2])]),
    Node("SpaceToDepth", lambda d: [d.floats(d.n, 2, 2 * d.m, 4)], blocksize=2),
    Node("DepthToSpace", lambda d: [image(d, 8)], blocksize=2, mode="CRD"),
    *(
        Node("Slice", lambda d, bounds=bounds: [image(d), *(Fixed([x]) for x in bounds)])
        for bounds in [(1, END, 2, 3), (-2, -END - 1, 2, -2), (8, 2, 2, -1), (7, 9, 2, 1), (-8, -1, 2, END)]
    ),
    Node(
        "Slice",
        lambda d: [image(d), np.array([d.n - 3]), np.array([END if d.n % 2 else -END - 1]), Fixed([2])],
    ),
    Node("Split", lambda d: [image(d)], outputs=3, axis=2, num_outputs=3),
    Node("Concat", lambda d: [image(d), d.floats(d.n, 4, d.n - 1, 8), image(d)], axis=2),
    *(
        Node("Pad", lambda d: [image(d), Fixed([0, 0, 3, -2, 0, 0, -1, 4])], mode=mode)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    Node("CenterCropPad", lambda d: [image(d), Fixed([9, 5])], axes=[2, 3]),
    Node("Gather", lambda d: [image(d), Fixed([[-1, -3], [-5, 0]])], axis=2),
    Node("Gather", lambda d: [image(d), Fixed([-1, -3, -5])], axis=2),
    Node("GatherElements", lambda d: [image(d), d.integers(-d.m, d.m, d.n, 3, 5, 2)], axis=2),
    Node("GatherND", lambda d: [image(d), d.integers(-4, 4, d.n, 3, 2)], batch_dims=1),
    Node("ScatterND", lambda d: [image(d), d.integers(-1, 1, 5, 2), d.floats(5, d.m, 8)], reduction="max"),
    Node(
        "ScatterElements",
        lambda d: [d.floats(d.m, 5), d.integers(0, 4, d.m - 1, 9), d.floats(d.m - 1, 9)],
        axis=1,
        reduction="add",
    ),
    Node("ReverseSequence", lambda d: [d.floats(d.m, d.n, 2), d.integers(0, d.m + 1, d.n)]),
    Node("Trilu", lambda d: [image(d), np.array(d.n - 2)], upper=0),
    Node("OneHot", lambda d: [d.integers(-9, 9, d.n, 3), np.array(d.m), reals(-1, 2)], axis=1),
    Node("Range", lambda d: [np.array(d.m), np.array(d.n - 3), Fixed(-2)]),
    Node("Range", lambda d: [np.float32(-0.0), np.float32(d.m / 10), real(0.25)]),
]

ARITHMETIC = [
    Node("Mod", lambda d: [d.integers(-50, 50, d.n, d.m), Fixed([[-7]])]),
    Node("Softmax", lambda d: [image(d)], opset=11, axis=2),
    Node("Hardmax", lambda d: [image(d)], opset=11),
    Node("ArgMin", lambda d: [d.integers(0, 3, d.n, d.m, dtype=np.int32)], axis=1, select_last_index=1),
    Node("CumSum", lambda d: [image(d), Fixed(2)], exclusive=1, reverse=1),
    Node("LogCumSumExp", lambda d: [image(d) * 60], opset=29, axis=2, oracle="onnx"),
    Node("ReduceMean", lambda d: [np.full((d.n, 400 * d.m), 900, np.float16), Fixed([1])]),
    Node("ReduceLogSumExp", lambda d: [image(d) * 90, Fixed([0, 2])], keepdims=0),
    Node("ImageScaler", lambda d: [image(d)], opset=8, scale=0.5, bias=[1.0, -2.0, 0.25, 4.0]),
    Node("LRN", lambda d: [image(d, 7)], size=3, alpha=0.4),
    Node("InstanceNormalization", lambda d: [image(d), weights(4), weights(4, scale=2)]),
    Node("GroupNormalization", lambda d: [image(d, 6), weights(6), weights(6, scale=2)], num_groups=2),
    Node("LayerNormalization", lambda d: [image(d), weights(8)], outputs=3),
    Node(
        "Gemm", lambda d: [d.floats(5, d.n), weights(3, 5), d.floats(d.n, 1)], transA=1, transB=1, alpha=2.0
    ),
    Node("MatMul", lambda d: [d.floats(d.m), d.floats(d.n, d.m, 3)]),
    Node("Det", lambda d: [d.floats(d.n, 5, 5) * (d.floats(5, 5) > -0.5)], atol=1e-4),
    Node("Einsum", lambda d: [image(d), d.floats(d.n, 8, 3), weights(4, 3)], equation="bchw,bwk,ck->hb"),
    Node(
        "Einsum",
        lambda d: [d.floats(d.n, 1, d.m, 3), d.floats(1, 2, 3, 5)],
        equation="...ij,...jA",
        oracle="onnx",
    ),
    Node("Einsum", lambda d: [d.floats(3, d.m, 3), d.floats(d.n)], equation="iji,k->kij"),
    Node("DFT", lambda d: [d.floats(d.n, d.m, 2), Fixed(8)], inverse=1),
    Node("DFT", lambda d: [d.floats(d.n, 1200, 1)], onesided=1, atol=2e-4, oracle="onnx"),
    Node("STFT", lambda d: [d.floats(d.n, 4 * d.m, 1), Fixed(3), weights(10)], atol=1e-4),
    Node("TopK", lambda d: [image(d), np.array([d.n])], outputs=2, axis=2, largest=0),
    Node(
        "TfIdfVectorizer",
        lambda d: [d.integers(0, 3, d.n, d.m)],
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=3,
        pool_int64s=[2, 0, 1, 1, 0, 2, 2, 0, 1],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[1, 0, 4, 3, 2],
        weights=[0.5, 1.0, 2.0, 3.0, 4.0],
    ),
    Node("NonZero", lambda d: [d.integers(0, d.n, d.n, 2, d.m)]),
    Node("Compress", lambda d: [image(d), d.floats(d.m - 2) > 0], axis=2),
    Node("Unique", lambda d: [d.integers(0, 2, 2, d.m, 1)], outputs=4, axis=1, sorted=0),
    Node(
        "NonMaxSuppression",
        lambda d: [
            boxes(d, d.n * d.m).reshape(d.n, d.m, 4),
            d.floats(d.n, 2, d.m),
            Fixed([3]),
            reals(0.2),
            reals(-0.3),
        ],
    ),
]

WINDOWS = [
    *(
        Node(
            name,
            lambda d: [image(d), weights(4, 2, 3, 4), weights(4)],
            group=2,
            strides=[2, 3],
            auto_pad=rule,
        )
        for name in ("Conv", "ConvTranspose")
        for rule in ("SAME_UPPER", "SAME_LOWER", "VALID")
    ),
    *(
        Node(
            "AveragePool",
            lambda d: [image(d)],
            kernel_shape=[3, 2],
            strides=[2, 3],
            pads=[1, 0, 2, 1],
            dilations=[1, 2],
            ceil_mode=ceil,
            count_include_pad=counts,
        )
        for ceil, counts in itertools.product((0, 1), repeat=2)
    ),
    *(
        Node(
            "MaxPool",
            lambda d: [image(d)],
            outputs=2,
            kernel_shape=[2, 3],
            strides=[2, 2],
            pads=[1] * 4,
            **more,
        )
        for more in ({"ceil_mode": 1}, {"storage_order": 1})
    ),
    Node("LpPool", lambda d: [image(d)], kernel_shape=[2, 2], strides=[3, 3], auto_pad="VALID", p=3),
    Node(
        "Col2Im",
        lambda d: [d.floats(d.n, 12, 4 * (d.m + 1)), np.array([d.m, 6]), Fixed([2, 3])],
        pads=[1, 0, 1, 0],
    ),
    *(
        Node(
            "Resize",
            lambda d, to=to: [image(d), None, *to],
            mode=mode,
            coordinate_transformation_mode=mapping,
        )
        for mode in ("nearest", "linear", "cubic")
        for mapping in ("half_pixel", "asymmetric", "align_corners")
        for to in ([reals(1, 1, 2, 0.6)], [reals(1, 1, 1.5, 3)])
    ),
    Node(
        "Resize", lambda d: [image(d), None, None, np.array([d.n, 4, 5, 2 * d.m])], mode="linear", antialias=1
    ),
    Node("Resize", lambda d: [image(d), reals(1, 1, 0.6, 1.7)], opset=10),
    Node("Upsample", lambda d: [image(d), reals(1, 1, 2, 1.5)], opset=9, mode="linear"),
    *(
        Node(
            "GridSample",
            lambda d: [image(d), d.between(-3, 3, d.n, 3, d.m, 2)],
            mode=mode,
            padding_mode=padding,
            align_corners=int(mode == "nearest" or padding == "border"),
        )
        for mode in ("nearest", "linear", "cubic")
        for padding in ("zeros", "border", "reflection")
    ),
    Node("AffineGrid", lambda d: [d.floats(d.n, 2, 3), np.array([d.n, 1, d.m, 3])]),
    *(
        Node(
            "RoiAlign",
            lambda d: [image(d), boxes(d, d.m), d.integers(0, d.n, d.m)],
            opset=21,
            output_height=2,
            **more,
        )
        for more in ({"output_width": 3}, {"mode": "max"}, {"sampling_ratio": 2, "spatial_scale": 0.5})
    ),
    Node(
        "MaxRoiPool",
        lambda d: [image(d), np.column_stack([d.integers(0, d.n, d.m, dtype=np.float32), boxes(d, d.m)])],
        opset=21,
        pooled_shape=[2, 3],
    ),
    Node(
        "DeformConv",
        lambda d: [
            image(d),
            weights(6, 2, 2, 3),
            d.floats(d.n, 24, d.m - 1, 3),
            weights(6),
            d.floats(d.n, 12, d.m - 1, 3),
        ],
        group=2,
        offset_group=2,
        strides=[1, 2],
    ),
]


def recurrent(name, gates, directions, *extra, **attributes):
    def inputs(d):
        lengths = d.integers(1, d.m + 1, d.n, dtype=np.int32)
        held = [
            weights(directions, 4 * gates, 3),
            weights(directions, 4 * gates, 4),
            weights(directions, 8 * gates),
        ]
        states = [d.floats(directions, d.n, 4) for _ in range(2 if name == "LSTM" else 1)]
        return [d.floats(d.m, d.n, 3), *held, lengths, *states, *extra]

    return Node(name, inputs, outputs=3 if name == "LSTM" else 2, hidden_size=4, **attributes)


RECURRENT = [
    recurrent(
        "RNN", 1, 2, direction="bidirectional", activations=["LeakyRelu", "Tanh"], activation_alpha=[0.3]
    ),
    recurrent("GRU", 3, 1, direction="reverse", clip=0.8),
    recurrent("GRU", 3, 2, direction="bidirectional", linear_before_reset=1),
    recurrent("LSTM", 4, 2, weights(2, 12), direction="bidirectional"),
    recurrent("LSTM", 4, 1, input_forget=1, clip=0.9),
]

BYTES_5_3 = Draw(0, 0).bytes(5, 3)
FILTERS = Draw(0, 0).bytes(4, 2, 3, 3)
QUANTIZED = [
    Node(
        "MatMulInteger",
        lambda d: [d.bytes(d.n, d.m, 5), Fixed(BYTES_5_3), np.uint8(d.m), Fixed(BYTES_5_3[0])],
    ),
    Node(
        "QLinearConv",
        lambda d: [
            *(d.bytes(d.n, 4, d.m, 5), real(0.02), Fixed(np.uint8(120))),
            *(Fixed(FILTERS), reals(0.01, 0.02, 0.003, 0.004), Fixed(np.full(4, 130, np.uint8))),
            *(real(0.11), Fixed(np.uint8(100)), Fixed(np.array([500, -900, 0, 70], np.int32))),
        ],
        group=2,
        pads=[1, 2, 0, 1],
    ),
    Node("DynamicQuantizeLinear", lambda d: [d.floats(d.n, d.m) * (d.n - 1)], outputs=3),
    Node("DequantizeLinear", lambda d: [d.bytes(d.n, d.m), d.floats(d.n, -(-d.m // 4))], block_size=4),
    *(
        Node(
            "Unpack",
            lambda d, bits=bits: [d.bytes(d.n, -(-d.m * bits // 8)), np.array(d.m)],
            opset=29,
            oracle="onnx",
            bits=bits,
        )
        for bits in (2, 7)
    ),
    Node(
        "Pack",
        lambda d: [d.integers(0, 5, d.m, d.n, dtype=np.uint8)],
        opset=29,
        oracle="onnx",
        radix=5,
        group_size=3,
        axis=0,
        output_type=12,
    ),
]

ALL = MOVEMENT + ARITHMETIC + WINDOWS + RECURRENT + QUANTIZED


@real_targets
@pytest.mark.parametrize("node", ALL, ids=repr)
def test_one_program_serves_every_size(node, target):
    node.check(target)


@pytest.mark.parametrize("node", [*WINDOWS[:10], *RECURRENT, *QUANTIZED[:2], *ARITHMETIC[:5]], ids=repr)
def test_ordinary_sizes_share_one_plan(node):
    program = ingot.compile(node.model(), "ref")
    for batch, length in ((3, 8), (5, 12), (16, 40), (2, 22)):
        program.run(node.feed(batch, length))
    assert program.stats()["lowerings"] == 1


def test_a_plan_for_one_token_does_not_copy_a_matrix_for_each_of_many():
    text = "g (float[n,64] x, int64[n,1] chosen) => (y) { y = GroupedMatMul (x, w, chosen) }"
    matrices = weights(4, 64, 64).value
    program = ingot.compile(parse_model(text, {"w": matrices}, opset=onnx.defs.onnx_opset_version()), "cpu")
    for tokens in (1, 500):
        d = Draw(tokens, 1)
        x, chosen = d.floats(tokens, 64), d.integers(0, 4, tokens, 1)
        y = np.asarray(program.run({"x": x, "chosen": chosen})["y"])
        np.testing.assert_allclose(y, x[:, None] @ matrices[chosen[:, 0]], atol=1e-4)
    assert program.stats()["scratch_bytes"] < tokens * matrices[0].nbytes / 4


def test_a_mask_of_one_key_is_broadcast_whatever_sizes_came_before():
    text = """g (float[1,1,2,4] q, float[1,1,5,4] k, float[2,n] mask) => (y) {
        y = Attention (q, k, k, mask)
    }"""
    program = ingot.compile(parse_model(text, opset=24), "ref")
    d = Draw(0, 0)
    inputs = {"q": d.floats(1, 1, 2, 4), "k": d.floats(1, 1, 5, 4)}
    _, one, whole = (program.run(inputs | {"mask": np.zeros((2, n), np.float32)})["y"] for n in (3, 1, 5))
    np.testing.assert_allclose(one, whole, rtol=1e-6)


@pytest.mark.parametrize("target", ["ref", "cpu"], indirect=True)
@pytest.mark.parametrize("node", [*WINDOWS[:-5], WINDOWS[-1], *RECURRENT, *QUANTIZED[:2]], ids=repr)
def test_an_empty_batch_gives_empty_outputs(node, target):
    program = ingot.compile(node.model(), target, tune="none")
    single, empty = (program.run(node.feed(batch, 7)).values() for batch in (1, 0))
    for one, none in zip(single, empty, strict=True):
        assert sum(none.shape) == sum(one.shape) - 1
        assert 0 in none.shape


@pytest.mark.parametrize(
    ("formula", "is_symbolic"),
    [
        ("q = Div (sizes, three)  real = Ceil (q)", True),
        ("p = Mul (sizes, half)  q = Sub (three, p)  r = Floor (q)  real = Mul (r, r)", True),
        ("p = Add (sizes, half)  real = Div (p, three)", True),
        ("real = Mul (sizes, inexact)", False),
        ("q = Div (sizes, fifty_five)  real = Mul (q, fifty_five)", False),
    ],
)
def test_sizes_that_pass_through_floats(formula, is_symbolic):
    text = f"""
    g (float[h,w] x) => (float[] y)
    <float three = {{3}}, float half = {{0.5}}, float inexact = {{0.7}}, float fifty_five = {{55}}> {{
        shape = Shape (x)  sizes = Cast <to = 1> (shape)
        {formula}
        whole = Cast <to = 7> (real)  y = ConstantOfShape (whole)
    }}
    """
    model = parse_model(text)
    program = ingot.compile(model, "ref")
    for height in range(10, 34):
        inputs = {"x": np.zeros((height, 50 - height), np.float32)}
        assert program.run(inputs)["y"].shape == onnxruntime_outputs(model, inputs)["y"].shape
    assert (program.stats()["lowerings"] <= 2) == is_symbolic


@real_targets
def test_the_end_bins_of_a_real_signal_are_exactly_real(target):
    node = Node("DFT", lambda d: [d.floats(d.n, 20, 1)], onesided=1, oracle="onnx")
    spectrum = np.asarray(node.check(target).run(node.feed(5, 1))["y0"].to_host())
    assert not spectrum[:, [0, -1], 1].any()


# The elements and bytes of a block.
GGUF_FORMATS = {
    **{
        "q4_0": (32, 18),
        "q4_1": (32, 20),
        "q5_0": (32, 22),
        "q5_1": (32, 24),
        "q8_0": (32, 34),
        "q8_1": (32, 36),
    },
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210)},
    **{"q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66)},
    **{"mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18)},
}


@real_targets
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_packed_formats_decode_any_bytes_as_onnx_does(name, target):
    elements, size = GGUF_FORMATS[name]
    attributes = {"format": f"gguf:{name}", "shape": [3, 4 * elements]}
    Node("DequantizePacked", lambda d: [d.bytes(12 * size)], opset=29, oracle="onnx", **attributes).check(
        target
    )


def draws(node, target):
    program = ingot.compile(node.model(), target, tune="none", seed=0)
    first, second = (np.asarray(program.run(node.feed(1, 1))["y0"].to_host()) for _ in range(2))
    assert not np.array_equal(first, second)
    return first


@real_targets
def test_random_operators_have_their_distributions(target):
    count = 20000
    normal = draws(Node("RandomNormal", lambda d: [], shape=[count], mean=3.0, scale=2.0), target)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.06)
    assert np.mean(abs(normal - 3) < 2) == pytest.approx(0.683, abs=0.015)
    uniform = draws(Node("RandomUniformLike", lambda d: [d.floats(count)], low=-1.0, high=4.0), target)
    assert np.quantile(uniform, [0, 0.3, 1]) == pytest.approx([-1, 0.5, 4], abs=0.06)
    assert draws(Node("Bernoulli", lambda d: [np.full(count, 0.2)]), target).mean() == pytest.approx(
        0.2, abs=0.015
    )
    chances = np.array([[0.5, 0, 0.1, 0.4]], np.float32)
    with np.errstate(divide="ignore"):
        classes = draws(Node("Multinomial", lambda d: [np.log(chances)], sample_size=count), target)
    assert np.bincount(classes[0]) / count == pytest.approx(chances[0], abs=0.015)
    kept = draws(Node("Dropout", lambda d: [np.ones(count, np.float32), real(0.75), np.array(True)]), target)
    assert set(kept) == {0, 4}
    assert kept.mean() == pytest.approx(1, abs=0.06)


@real_targets
@pytest.mark.parametrize("seed", ["", ", seed = 1.0"])
@pytest.mark.parametrize("turns", [2, 40])
def test_each_turn_of_a_loop_draws_afresh(turns, seed, target):
    text = f"""
    g () => (float[] y) <int64 turns = {{{turns}}}> {{
        y = Loop (turns, "") <body = b (int64 i, bool go) => (bool more, float[3] drawn) {{
            more = Identity (go)
            drawn = RandomUniform <shape = [3]{seed}> ()
        }}>
    }}
    """
    drawn = np.asarray(ingot.compile(parse_model(text), target).run({})["y"].to_host())
    assert len(np.unique(drawn, axis=0)) == turns


@real_targets
@pytest.mark.parametrize(
    "node",
    [
        Node("GatherElements", lambda d: [d.floats(2, 3), np.array([[0, 3]])], axis=1),
        Node("GatherND", lambda d: [d.floats(2, 3), np.array([[0, 4]])]),
        Node("ScatterND", lambda d: [d.floats(2, 3), np.array([[-3]]), d.floats(1, 3)]),
        Node("ScatterElements", lambda d: [d.floats(2, 3), np.array([[2**40]]), d.floats(1, 1)]),
        Node("TensorScatter", lambda d: [d.floats(1, 4, 2), d.floats(1, 2, 2), np.array([3])], opset=24),
        Node("ReverseSequence", lambda d: [d.floats(3, 1), np.array([4])]),
        Node("MaxUnpool", lambda d: [d.floats(1, 1, 2), np.array([[[0, -1]]])], kernel_shape=[2]),
        Node("RoiAlign", lambda d: [d.floats(1, 1, 4, 4), boxes(d, 1), np.array([1])], sampling_ratio=1),
        Node("NegativeLogLikelihoodLoss", lambda d: [d.floats(1, 3), np.array([3])]),
        Node("Mod", lambda d: [np.array([5]), np.array([0])]),
    ],
    ids=repr,
)
def test_a_fault_in_the_data_names_the_node(node, target):
    with pytest.raises(ingot.InputError, match="tested"):
        ingot.compile(node.model(), target, tune="none").run(node.feed(1, 1))
