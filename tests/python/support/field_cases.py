"""Small models with the structures that break ONNX compilers in the field."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import onnx
from onnx import helper

from small_models import parse_model

RTOL = 1e-3
ATOL = 1e-4


@dataclass
class Case:
    """A model, its inputs and the tolerance: |got - want| <= atol + rtol * |want|.

    Precision "fp16" means that the product must stay within the tolerance of
    the fp32 result after its own conversion of the model to fp16.
    """

    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    rtol: float
    atol: float
    precision: str = "fp32"
    has_external_data: bool = False


def _list_initializers_as_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Declare every initializer as a graph input too, ahead of the real inputs."""
    for tensor in model.graph.initializer:
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.insert(0, info)
    return model


def _normal(rng: np.random.Generator, *shape: int, std: float = 1.0) -> np.ndarray:
    """Draw a float32 tensor from a normal distribution centred on zero."""
    return rng.normal(0.0, std, shape).astype(np.float32)


def channels_last_resize() -> Case:
    """A transposed image feeds Conv and Resize; sliced and broadcast views feed a pool."""
    rng = np.random.default_rng(101)
    text = """
    g (float[2,6,10,3] image, float[2,1,1,10] ramp)
        => (float[2,4,12,20] up, float[2,3,3,5] pooled)
    <float[4] scales = {1, 1, 2, 2}, int64[1] one = {1}, int64[1] three = {3},
     int64[4] plane_shape = {2, 1, 6, 10}>
    {
        planar = Transpose <perm = [0, 3, 1, 2]> (image)
        conv = Conv <pads = [1, 1, 1, 1]> (planar, w, b)
        act = LeakyRelu <alpha = 0.1> (conv)
        up = Resize <mode = "nearest", nearest_mode = "floor",
                     coordinate_transformation_mode = "asymmetric"> (act, "", scales)
        chroma = Slice (planar, one, three, one)
        plane = Expand (ramp, plane_shape)
        joined = Concat <axis = 1> (chroma, plane)
        pooled = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (joined)
    }
    """
    weights = {"w": _normal(rng, 4, 3, 3, 3, std=0.2), "b": _normal(rng, 4)}
    inputs = {"image": _normal(rng, 2, 6, 10, 3), "ramp": _normal(rng, 2, 1, 1, 10)}
    return Case(parse_model(text, weights), inputs, RTOL, ATOL)


def qdq_uint8_depthwise() -> Case:
    """Asymmetric uint8 QDQ around padded depthwise and grouped per-axis convolutions."""
    rng = np.random.default_rng(102)
    text = """
    g (float[1,6,7,7] x) => (float[1,4,4,4] y)
    <float x_scale = {0.0213}, uint8 x_zero = {93},
     float mid_scale = {0.0371}, uint8 mid_zero = {141},
     float y_scale = {0.0433}, uint8 y_zero = {117}>
    {
        xq = QuantizeLinear (x, x_scale, x_zero)
        xd = DequantizeLinear (xq, x_scale, x_zero)
        dw = DequantizeLinear <axis = 0> (dw_q, dw_scale, dw_zero)
        bias = DequantizeLinear <axis = 0> (bias_q, bias_scale)
        mid = Conv <group = 6, pads = [1, 1, 1, 1], strides = [2, 2]> (xd, dw, bias)
        midq = QuantizeLinear (mid, mid_scale, mid_zero)
        midd = DequantizeLinear (midq, mid_scale, mid_zero)
        pw = DequantizeLinear <axis = 0> (pw_q, pw_scale, pw_zero)
        mixed = Conv <group = 2> (midd, pw)
        yq = QuantizeLinear (mixed, y_scale, y_zero)
        y = DequantizeLinear (yq, y_scale, y_zero)
    }
    """
    dw_scale = rng.uniform(0.002, 0.008, 6).astype(np.float32)
    weights = {
        "dw_q": rng.integers(-127, 128, (6, 1, 3, 3), dtype=np.int8),
        "dw_scale": dw_scale,
        "dw_zero": np.zeros(6, np.int8),
        "bias_q": rng.integers(-4000, 4000, 6, dtype=np.int32),
        "bias_scale": dw_scale * np.float32(0.0213),
        "pw_q": rng.integers(0, 256, (4, 3, 1, 1), dtype=np.uint8),
        "pw_scale": rng.uniform(0.003, 0.007, 4).astype(np.float32),
        "pw_zero": np.array([101, 128, 150, 119], np.uint8),
    }
    inputs = {"x": _normal(rng, 1, 6, 7, 7, std=1.3)}
    # The tolerance is one step of the output scale.
    return Case(parse_model(text, weights, opset=19), inputs, 0.0, 0.044)


def qdq_fp8_gemm() -> Case:
    """Both Gemm operands pass through float8 E4M3 QDQ pairs, with saturating values."""
    rng = np.random.default_rng(103)
    text = """
    g (float[5,32] x) => (float[5,16] y)
    <float x_scale = {0.0047}, float w_scale = {0.0013}>
    {
        xq = QuantizeLinear (x, x_scale, zero)
        xd = DequantizeLinear (xq, x_scale, zero)
        wq = QuantizeLinear (w, w_scale, zero)
        wd = DequantizeLinear (wq, w_scale, zero)
        y = Gemm <transB = 1> (xd, wd, b)
    }
    """
    fp8 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    weights = {
        "zero": np.zeros((), fp8),
        "w": _normal(rng, 16, 32, std=0.18),
        "b": _normal(rng, 16),
    }
    return Case(parse_model(text, weights, opset=19), {"x": _normal(rng, 5, 32)}, 2e-3, 2e-3)


def fp16_rmsnorm_causal_attention() -> Case:
    """A decomposed RMSNorm whose squares overflow fp16, then a softmax masked by -inf."""
    rng = np.random.default_rng(104)
    text = """
    g (float[1,8,64] x) => (float[1,8,64] normed, float[1,8,16] context)
    <float two = {2}, float epsilon = {1e-6}, float scale = {0.25}>
    {
        squares = Pow (x, two)
        power = ReduceMean <axes = [-1]> (squares)
        padded = Add (power, epsilon)
        rms = Sqrt (padded)
        unit = Div (x, rms)
        normed = Mul (unit, gain)
        q = MatMul (normed, wq)
        k = MatMul (normed, wk)
        v = MatMul (normed, wv)
        kt = Transpose <perm = [0, 2, 1]> (k)
        raw = MatMul (q, kt)
        scores = Mul (raw, scale)
        masked = Where (causal, scores, minus_infinity)
        attention = Softmax <axis = -1> (masked)
        context = MatMul (attention, v)
    }
    """
    weights = {name: _normal(rng, 64, 16, std=0.125) for name in ("wq", "wk", "wv")}
    weights["gain"] = 1 + _normal(rng, 64, std=0.1)
    weights["causal"] = np.tri(8, dtype=bool)
    weights["minus_infinity"] = np.array(-np.inf, np.float32)
    x = _normal(rng, 1, 8, 64, std=4.0)
    x[0, 0, 11] = 3100.0
    x[0, 3, 40] = -870.0
    x[0, 5] *= 90.0
    return Case(parse_model(text, weights), {"x": x}, 1e-2, 2e-2, "fp16")


def maxpool_ceil_mode() -> Case:
    """MaxPool of negative values: ceil_mode drops a window that starts in the padding."""
    rng = np.random.default_rng(105)
    text = """
    g (float[2,3,7,8] x)
        => (float[2,3,4,5] ceiled, float[2,3,3,3] dilated, float[2,3,4,4] same)
    {
        ceiled = MaxPool <ceil_mode = 1, kernel_shape = [2, 3], strides = [2, 2],
                          pads = [1, 1, 1, 1]> (x)
        dilated = MaxPool <ceil_mode = 1, kernel_shape = [2, 3], strides = [2, 2],
                           dilations = [3, 2]> (x)
        same = MaxPool <auto_pad = "SAME_UPPER", kernel_shape = [2, 3],
                        strides = [2, 2]> (x)
    }
    """
    return Case(parse_model(text, opset=22), {"x": _normal(rng, 2, 3, 7, 8) - 5}, 0.0, 0.0)


def convtranspose_stride_dilation() -> Case:
    """ConvTranspose with strides, dilations, uneven pads and output_padding at once."""
    rng = np.random.default_rng(106)
    text = """
    g (float[2,3,5,4] x) => (float[2,2,11,12] y)
    {
        y = ConvTranspose <strides = [2, 3], dilations = [2, 3], pads = [2, 0, 1, 3],
                           output_padding = [1, 2]> (x, w, b)
    }
    """
    weights = {"w": _normal(rng, 3, 2, 3, 2, std=0.4), "b": _normal(rng, 2)}
    return Case(parse_model(text, weights), {"x": _normal(rng, 2, 3, 5, 4)}, RTOL, ATOL)


def pads_from_reversed_shape() -> Case:
    """Pad amounts come from dynamic dimensions through a Slice with a negative step."""
    rng = np.random.default_rng(107)
    text = """
    g (float[N,2,H,W] x) => (float[N,3,P,Q] y, float[N,2,H,R] mirrored)
    <int64[2] width_height = {-1, -2}, int64 two = {2}, int64[1] four = {4},
     int64[2] pairs = {-1, 2}, int64[1] zero = {0}, int64[1] minus_one = {-1},
     int64[1] minus_two = {-2}, int64[1] far_left = {-9223372036854775807}>
    {
        shape = Shape (x)
        extent = Gather (shape, width_height)
        odd = Mod (extent, two)
        before = Unsqueeze (odd, minus_one)
        after = Sub (two, before)
        spatial = Concat <axis = 1> (before, after)
        listed = Reshape (spatial, minus_one)
        unpadded = ConstantOfShape <value = int64[1] {0}> (four)
        all_axes = Concat <axis = 0> (listed, unpadded)
        last_first = Reshape (all_axes, pairs)
        first_last = Slice (last_first, minus_one, far_left, zero, minus_one)
        sides = Transpose (first_last)
        pads = Reshape (sides, minus_one)
        padded = Pad (x, pads)
        y = Conv <strides = [2, 2]> (padded, w)
        mirrored = Slice (x, minus_two, far_left, minus_one, minus_two)
    }
    """
    model = parse_model(text, {"w": _normal(rng, 3, 2, 3, 3, std=0.3)}, opset=13)
    return Case(model, {"x": _normal(rng, 3, 2, 6, 9)}, RTOL, ATOL)


def int64_hash_buckets() -> Case:
    """Integer Mod, Div and Mul on ids that fit neither int32 nor a float mantissa."""
    rng = np.random.default_rng(108)
    text = """
    g (int64[10] ids, int32[4] small_ids)
        => (int64[10] bucket, int64[10] shard, float[10,3] rows, int32[4] small_bucket)
    <int64 multiplier = {31}, int64 buckets = {48}, int64 shard_size = {4294967311},
     int32 small_buckets = {64}>
    {
        mixed = Mul (ids, multiplier)
        bucket = Mod (mixed, buckets)
        magnitude = Abs (ids)
        shard = Div (magnitude, shard_size)
        rows = Gather (table, bucket)
        small_bucket = Mod (small_ids, small_buckets)
    }
    """
    edges = [7, 2**24 + 1, 2**31 - 1, 2**31, 2**32 + 5, 2**53 + 1, -(2**40) - 3]
    inputs = {
        "ids": np.array([*edges, *rng.integers(2**54, 2**57, 3)], np.int64),
        "small_ids": np.array([2**25 - 1, 2**30 + 63, 2**31 - 65, -70], np.int32),
    }
    return Case(parse_model(text, {"table": _normal(rng, 48, 3)}), inputs, 0.0, 0.0)


def empty_split_gather() -> Case:
    """A zero-width Split part goes through scalar and vector Gathers into a Concat."""
    rng = np.random.default_rng(109)
    text = """
    g (float[1,20,7] head, int64[5] keep) => (float[5,5] found, float[5,0] kept_extras)
    <int64[3] widths = {4, 3, 0}, int64 first = {0}>
    {
        all_boxes, all_scores, all_extras = Split <axis = 2> (head, widths)
        boxes = Gather (all_boxes, first)
        scores = Gather (all_scores, first)
        extras = Gather (all_extras, first)
        best = ReduceMax <axes = [1]> (scores)
        kept_boxes = Gather (boxes, keep)
        kept_best = Gather (best, keep)
        kept_extras = Gather (extras, keep)
        found = Concat <axis = 1> (kept_boxes, kept_extras, kept_best)
    }
    """
    inputs = {"head": _normal(rng, 1, 20, 7), "keep": rng.permutation(20)[:5]}
    return Case(parse_model(text), inputs, 0.0, 0.0)


def if_branches_differ_in_shape() -> Case:
    """If branches read outer values and differ in rank or size; two conditions are data."""
    rng = np.random.default_rng(110)
    text = """
    g (float[2,3,4,5] x, float level) => (float[2,3] flat, float[2,A] low, float[2,B] high)
    <int64 height_axis = {2}, int64 one = {1}, int64[1] axes = {2}>
    {
        pooled = GlobalAveragePool (x)
        shape = Shape (pooled)
        height = Gather (shape, height_axis)
        is_one = Equal (height, one)
        squeezed = If (is_one) <
            then_branch = drop () => (float[2,3,1] dropped) {
                dropped = Squeeze (pooled, axes)
            },
            else_branch = keep () => (float[2,3,1,1] kept) { kept = Identity (pooled) }
        >
        flat = Flatten (squeezed)
        peak = ReduceMax <keepdims = 0> (x)
        below = Less (peak, level)
        low = If (below) <
            then_branch = a () => (float[2,6] a_out) { a_out = MatMul (flat, w) },
            else_branch = b () => (float[2,3] b_out) { b_out = Mul (flat, level) }
        >
        above = Not (below)
        high = If (above) <
            then_branch = c () => (float[2,6] c_out) { c_out = MatMul (flat, w_next) },
            else_branch = d () => (float[2,3] d_out) { d_out = Add (flat, peak) }
        >
    }
    """
    weights = {"w": _normal(rng, 3, 6), "w_next": _normal(rng, 3, 6)}
    inputs = {"x": _normal(rng, 2, 3, 4, 5), "level": np.array(1.5, np.float32)}
    return Case(parse_model(text, weights), inputs, RTOL, ATOL)


def nms_fewer_than_limit() -> Case:
    """NonMaxSuppression keeps fewer boxes than its limit, and later nodes count them."""
    rng = np.random.default_rng(111)
    text = """
    g (float[1,12,4] boxes, float[1,2,12] scores)
        => (int64[K,3] picks, float[1,K,4] kept, float mean_score)
    <int64[1] limit = {10}, float[1] overlap = {0.5}, float[1] floor = {0.3},
     int64 box_column = {2}>
    {
        picks = NonMaxSuppression (boxes, scores, limit, overlap, floor)
        rows = Gather <axis = 1> (picks, box_column)
        kept = Gather <axis = 1> (boxes, rows)
        kept_scores = GatherND (scores, picks)
        mean_score = ReduceMean <keepdims = 0> (kept_scores)
    }
    """
    corners = np.repeat(np.arange(4, dtype=np.float32) * 30, 3).reshape(1, 12, 1)
    boxes = corners + np.array([0, 0, 20, 20], np.float32) + _normal(rng, 1, 12, 4, std=0.5)
    scores = rng.permutation(np.linspace(0.05, 0.95, 24, dtype=np.float32)).reshape(1, 2, 12)
    scores[0, 0, :3] *= 0.1  # Row [0, 0, 0] is never a pick, so zero padding shows.
    return Case(parse_model(text), {"boxes": boxes, "scores": scores}, RTOL, ATOL)


def many_aliased_outputs() -> Case:
    """Thirteen oddly named outputs, among them an input, a constant and a duplicate."""
    rng = np.random.default_rng(112)
    names = ["10", "2", "out:0", "out_0", "out.0", "/a/b", "a b", "float", "größe", "Out_0"]
    outputs = [*names, "copy", "input.1", "anchors"]
    signature = ", ".join(f'float[2,3] "{name}"' for name in outputs)
    chain = "\n".join(
        f'"{name}" = Add ("{previous}", "input:1")' for previous, name in pairwise(["input.1", *names])
    )
    text = f"""
    g (float[2,3] "input.1", float[2,3] "input:1") => ({signature})
    {{
        {chain}
        copy = Identity ("out:0")
    }}
    """
    inputs = {"input.1": _normal(rng, 2, 3), "input:1": _normal(rng, 2, 3)}
    return Case(parse_model(text, {"anchors": _normal(rng, 2, 3)}), inputs, RTOL, ATOL)


def function_local_names() -> Case:
    """Local functions reuse value names for different constants; weights are external."""
    rng = np.random.default_rng(113)
    text = """
    g (float[2,4] x) => (float[2,3] y)
    {
        t = local.Shift (x)
        u = local.Project (t, w_wide)
        v = local.Stretch (u)
        y = local.Project (v, w_square)
    }
    <domain: "local", opset_import: ["" : 17]>
    Shift (x) => (y) {
        c = Constant <value = float[4] {0.5, -1.0, 2.0, 0.25}> ()
        y = Add (x, c)
    }
    <domain: "local", opset_import: ["" : 17]>
    Stretch (x) => (y) {
        c = Constant <value = float[3] {3.0, -0.5, 1.5}> ()
        y = Mul (x, c)
    }
    <domain: "local", opset_import: ["" : 17]>
    Project (x, w) => (y) {
        c = Constant <value = float[3] {0.1, 0.2, -0.3}> ()
        t = MatMul (x, w)
        u = Sub (t, c)
        y = Tanh (u)
    }
    """
    weights = {
        "w_wide": _normal(rng, 4, 3, std=0.3),
        "w_square": _normal(rng, 3, 3, std=0.3),
    }
    return Case(parse_model(text, weights), {"x": _normal(rng, 2, 4)}, RTOL, ATOL, has_external_data=True)


def opset8_same_padding() -> Case:
    """An opset 8 classifier with auto_pad, initializers as inputs and a Reshape to fit."""
    rng = np.random.default_rng(114)
    text = """
    g (float[1,1,11,11] x) => (float[1,5] y)
    <int64[2] row = {1, 36}, int64[2] matrix = {36, 5}>
    {
        conv = Conv <auto_pad = "SAME_UPPER", kernel_shape = [4, 4]> (x, w)
        biased = Add (conv, b)
        clipped = Clip <min = 0.0, max = 2.0> (biased)
        pooled = MaxPool <kernel_shape = [3, 3], strides = [3, 3]> (clipped)
        flat = Reshape (pooled, row)
        dense = Reshape (w_dense, matrix)
        logits = MatMul (flat, dense)
        y = Softmax (logits)
    }
    """
    weights = {
        "w": _normal(rng, 4, 1, 4, 4, std=0.25),
        "b": _normal(rng, 4, 1, 1, std=0.3),
        "w_dense": _normal(rng, 4, 3, 3, 5, std=0.12),
    }
    model = _list_initializers_as_inputs(parse_model(text, weights, opset=8))
    return Case(model, {"x": _normal(rng, 1, 1, 11, 11)}, RTOL, ATOL)


def sibling_matmuls_into_heads() -> Case:
    """MatMuls of one input invite horizontal fusion but split into heads differently."""
    rng = np.random.default_rng(115)
    text = """
    g (float[2,5,12] x) => (float[2,3,5,4] context, float[2,5,2,6] gate)
    <int64[4] three_heads = {2, 5, 3, 4}, int64[4] two_heads = {2, 5, 2, 6}>
    {
        q = MatMul (x, wq)
        k = MatMul (x, wk)
        v = MatMul (x, wv)
        s = MatMul (x, ws)
        v_biased = Add (v, bv)
        q_heads = Reshape (q, three_heads)
        k_heads = Reshape (k, three_heads)
        v_heads = Reshape (v_biased, three_heads)
        gate = Reshape (s, two_heads)
        qt = Transpose <perm = [0, 2, 1, 3]> (q_heads)
        kt = Transpose <perm = [0, 2, 3, 1]> (k_heads)
        vt = Transpose <perm = [0, 2, 1, 3]> (v_heads)
        scores = MatMul (qt, kt)
        attention = Softmax (scores)
        context = MatMul (attention, vt)
    }
    """
    weights = {name: _normal(rng, 12, 12, std=0.25) for name in ("wq", "wk", "wv", "ws")}
    weights["bv"] = _normal(rng, 12)
    return Case(parse_model(text, weights), {"x": _normal(rng, 2, 5, 12)}, RTOL, ATOL)


CASES: dict[str, Callable[[], Case]] = {
    build.__name__: build
    for build in (
        channels_last_resize,
        qdq_uint8_depthwise,
        qdq_fp8_gemm,
        fp16_rmsnorm_causal_attention,
        maxpool_ceil_mode,
        convtranspose_stride_dilation,
        pads_from_reversed_shape,
        int64_hash_buckets,
        empty_split_gather,
        if_branches_differ_in_shape,
        nms_fewer_than_limit,
        many_aliased_outputs,
        function_local_names,
        opset8_same_padding,
        sibling_matmuls_into_heads,
    )
}
