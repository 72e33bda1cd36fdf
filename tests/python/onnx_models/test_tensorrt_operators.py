"""TensorRT's suppression plugins and its rounding to 8 and 4 bits, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ingot
from single_nodes import Node
from small_models import parse_model

CLASSES = 3
on_targets = pytest.mark.parametrize("target", ["ref", "cpu", "sim", "cuda"], indirect=True)


def suppressed(corners, scores, is_eligible, limit, *, by_class=True, each_class=None, margin=0):
    """Greedy suppression of corners [boxes, classes, 4]: (box, class) pairs, best first."""

    def overlap(a, b):
        common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + margin, 0))
        return common / (np.prod(a[2:] - a[:2] + margin) + np.prod(b[2:] - b[:2] + margin) - common)

    kept, seen = [], np.zeros(CLASSES)
    for pair in sorted(map(tuple, np.argwhere(is_eligible)), key=lambda pair: -scores[pair]):
        seen[pair[1]] += 1
        rivals = [other for other in kept if not by_class or other[1] == pair[1]]
        if seen[pair[1]] <= (each_class or np.inf) and all(
            overlap(corners[pair], corners[other]) < 0.3 for other in rivals
        ):
            kept.append(pair)
    return kept[:limit]


def detections(corners, scores, is_eligible, limit, no_label, **how):
    batch = len(scores)
    corners = np.broadcast_to(corners.reshape(*scores.shape[:2], -1, 4), (*scores.shape, 4))
    counts, boxes = np.zeros((batch, 1), np.int32), np.zeros((batch, limit, 4), np.float32)
    best, labels = np.zeros((batch, limit), np.float32), np.full((batch, limit), no_label)
    for image in range(batch):
        for place, pair in enumerate(
            suppressed(corners[image], scores[image], is_eligible[image], limit, **how)
        ):
            boxes[image, place], best[image, place] = corners[image][pair], scores[image][pair]
            counts[image], labels[image, place] = place + 1, pair[1]
    return [counts, boxes, best, labels]


def boxes_of(d, *middle, size=1.0):
    starts = d.between(0, 0.6 * size, d.n, 3 * d.m, *middle, 2)
    return np.concatenate([starts, starts + d.between(0.3 * size, 0.6 * size, *starts.shape)], -1)


def scores_of(d):
    return d.between(0, 1, d.n, 3 * d.m, CLASSES)


def efficient(inputs, oracle, limit, **settings):
    settings = {"score_threshold": 0.5, "iou_threshold": 0.3, "max_output_boxes": limit} | settings
    return Node("trt.EfficientNMS_TRT", inputs, outputs=4, oracle=oracle, **settings)


def from_anchors(offsets, logits, anchors):
    centers = offsets[..., :2] * anchors[..., 2:] + anchors[..., :2]
    reach = np.exp(offsets[..., 2:]) * anchors[..., 2:] / 2
    scores = 1 / (1 + np.exp(-logits))
    corners = np.concatenate([centers - reach, centers + reach], -1)
    return detections(corners, scores, (scores >= 0.6) & (np.arange(CLASSES) != 1), 9, np.int32(0))


def clipped(boxes, scores):
    counts, corners, *rest = detections(
        boxes, scores, (scores > 0.5) & (np.arange(CLASSES) > 0), 12, np.float32(-1), each_class=5
    )
    return [counts[:, 0], corners.clip(0, 1), *rest]


BATCHED = {"outputs": 4, "numClasses": CLASSES, "scoreThreshold": 0.5, "iouThreshold": 0.3, "keepTopK": 12}
PLUGINS = {
    "shared boxes": efficient(
        lambda d: [boxes_of(d), scores_of(d)],
        lambda boxes, scores: detections(boxes, scores, scores >= 0.5, 8, np.int32(0)),
        8,
        background_class=[-1],
    ),
    "more room than boxes": efficient(
        lambda d: [boxes_of(d, CLASSES), scores_of(d)],
        lambda boxes, scores: detections(boxes, scores, scores >= 0.5, 100, np.int32(0), by_class=False),
        100,
        class_agnostic=1,
    ),
    "anchors": efficient(
        lambda d: [d.floats(d.n, 3 * d.m, 4) / 4, d.floats(d.n, 3 * d.m, CLASSES), boxes_of(d)[:1]],
        from_anchors,
        9,
        score_threshold=0.6,
        score_activation=1,
        box_coding=1,
        background_class=1,
    ),
    "batched": Node(
        "trt.BatchedNMS_TRT",
        lambda d: [boxes_of(d, 1), scores_of(d)],
        oracle=clipped,
        topK=5,
        backgroundLabelId=0,
        **BATCHED,
    ),
    "batched in pixels": Node(
        "trt.BatchedNMSDynamic_TRT",
        lambda d: [boxes_of(d, CLASSES, size=10), scores_of(d)],
        oracle=lambda boxes, scores: detections(boxes, scores, scores > 0.5, 12, np.float32(-1), margin=1),
        topK=1000,
        isNormalized=0,
        clipBoxes=0,
        **BATCHED,
    ),
}


@pytest.mark.parametrize("target", ["ref", "cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", PLUGINS)
def test_suppression(name, target):
    PLUGINS[name].check(target)


@pytest.mark.parametrize("domain", ["", "TRT"])
def test_the_domain_does_not_matter(domain):
    node = PLUGINS["shared boxes"]
    model, feed = node.model(), node.feed(2, 7)
    model.graph.node[0].domain = domain
    counts = ingot.compile(model, "cpu").run(feed)["y0"]
    np.testing.assert_array_equal(counts, node.expected(model, feed)[0])


def rounded(x, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-top, top).astype(dtype).astype(np.float32)


def largest(x, block):
    return np.abs(x).reshape(len(x), -1, block).max(-1).repeat(block, 1)


def nvfp4(x, unit):
    scales = rounded(largest(x, 16) / 6 / np.float32(unit), ml_dtypes.float8_e4m3fn) * np.float32(unit)
    return rounded(x / np.where(scales > 0, scales, 1), ml_dtypes.float4_e2m1fn) * scales


def mxfp8(x):
    scales = 2 ** np.ceil(np.log2(np.maximum(largest(x, 32) / 448, 1e-30)))
    return rounded(x / scales, ml_dtypes.float8_e4m3fn) * scales


ROUNDINGS = {
    "fp8": (
        "q = trt.TRT_FP8QuantizeLinear (x, unit) y = trt.TRT_FP8DequantizeLinear (q, unit)",
        lambda x: rounded(x / np.float32(0.003), ml_dtypes.float8_e4m3fn) * np.float32(0.003),
    ),
    "nvfp4": (
        """q, s = trt.TRT_FP4DynamicQuantize <axis = -1, block_size = 16, scale_type = 17> (x, unit)
        scales = DequantizeLinear (s, unit)
        y = DequantizeLinear <axis = -1, block_size = 16> (q, scales)""",
        lambda x: nvfp4(x, 0.003),
    ),
    "nvfp4 weights": ("y = trt.TRT_FP4QDQ <block_size = 16> (x)", lambda x: nvfp4(x, np.abs(x).max() / 2688)),
    "mxfp8": (
        """q, s = trt.TRT_MXFP8DynamicQuantize <axis = -1, block_size = 32, output_dtype = 17> (x)
        y = trt.TRT_MXFP8DequantizeLinear <axis = -1, block_size = 32, output_dtype = 1> (q, s)""",
        mxfp8,
    ),
}


@on_targets
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding(name, target):
    nodes, oracle = ROUNDINGS[name]
    model = parse_model(f"g (float[rows,64] x) => (float[rows,64] y) <float unit = {{0.003}}> {{ {nodes} }}")
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    x[1, :32] = 0
    y = ingot.compile(model, target, tune="none").run({"x": x})["y"]
    np.testing.assert_allclose(y.to_host(), oracle(x), rtol=1e-6)
