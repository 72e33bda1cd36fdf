"""The first layers of image models, which the optimiser and the planner rearrange the most."""

import numpy as np
import pytest

import ingot
from small_models import onnxruntime_outputs, parse_model, relative_error

TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3}


def normalising_network(window, stride):
    """Takes a camera's bytes through a stem and a residual block with a projected shortcut."""
    random = np.random.default_rng(window)

    def filters(*shape):
        return (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    pad = window // 2
    text = f"""
    g (uint8[batch,37,42,3] image) => (float[batch,32,height,width] y) {{
        floats = Cast <to = 1> (image)
        centred = Sub (floats, mean)
        scaled = Div (centred, deviation)
        x = Transpose <perm = [0, 3, 1, 2]> (scaled)
        stem = Conv <strides = [{stride}, {stride}], pads = [{pad}, {pad}, {pad}, {pad}]> (x, first)
        features = Relu (stem)
        narrow = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (features, spatial)
        branch = Conv (narrow, expand, bias)
        shortcut = Conv <strides = [2, 2]> (features, project, bias)
        y = Add (branch, shortcut)
    }}
    """
    weights = {
        "mean": np.float32([124, 116, 104]),
        "deviation": np.float32([58, 57, 59]),
        "first": filters(16, 3, window, window),
        "spatial": filters(8, 16, 3, 3),
        "expand": filters(32, 8, 1, 1),
        "project": filters(32, 16, 1, 1),
        "bias": filters(32),
    }
    return parse_model(text, weights)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("window", "stride"), [(3, 1), (7, 2)])
def test_a_normalised_image_is_padded_with_zeros_afterwards(target, window, stride, precision):
    model = normalising_network(window, stride)
    program = ingot.compile(model, target, precision=precision)
    for batch in (3, 2):
        inputs = {"image": np.random.default_rng(batch).integers(0, 256, (batch, 37, 42, 3), np.uint8)}
        expected = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(program.run(inputs)["y"], expected) < TOLERANCES[precision]


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (7, 2)])
def test_on_hopper_the_stem_reads_the_image_itself(window, stride, tmp_path):
    model = normalising_network(window, stride)
    ingot.compile(model, "cuda:sm_90", precision="fp16", shapes={"batch": 64}, dump=tmp_path)
    assert "hopper stem" in (tmp_path / "choices-0.txt").read_text().splitlines()[0]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_dense_block_and_a_resize_of_its_features(target, precision):
    text = """
    g (float[batch,8,height,width] x) => (float[batch,8,tall,wide] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w0)
        xa = Concat <axis = 1> (x, a)
        b = Conv <pads = [1, 1, 1, 1]> (xa, w1)
        xab = Concat <axis = 1> (x, a, b)
        active = Relu (xab)
        c = Conv <pads = [1, 1, 1, 1]> (active, w2)
        cxab = Concat <axis = 1> (c, x, a, b)
        resized = Resize <mode = "linear"> (cxab, , scales)
        y = Conv <pads = [1, 1, 1, 1]> (resized, w3)
    }
    """
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.normal(0, 0.1, (8, 8 * (i + 1), 3, 3)).astype(np.float32) for i in range(4)}
    model = parse_model(text, weights | {"scales": np.float32([1, 1, 1.5, 2])})
    program = ingot.compile(model, target, precision=precision)
    for shape in ((2, 8, 6, 5), (3, 8, 4, 7)):
        inputs = {"x": random.normal(size=shape).astype(np.float32)}
        expected = onnxruntime_outputs(model, inputs)["y"]
        assert relative_error(program.run(inputs)["y"], expected) < TOLERANCES[precision]


def test_a_pixel_shuffle_after_a_convolution_moves_whole_pixels(target, tmp_path):
    text = """
    g (float[2,4,5,6] x) => (float[2,8,10,12] y) {
        wide = Conv <pads = [1, 1, 1, 1]> (x, w, b)
        y = DepthToSpace <blocksize = 2, mode = "CRD"> (wide)
    }
    """
    random = np.random.default_rng(1)
    x, w, b = (random.normal(size=shape).astype(np.float32) for shape in ((2, 4, 5, 6), (32, 4, 3, 3), 32))
    model = parse_model(text, {"w": w, "b": b})
    y = ingot.compile(model, target, dump=tmp_path).run({"x": x})["y"]
    assert relative_error(y, onnxruntime_outputs(model, {"x": x})["y"]) < 1e-5
    assert target == "ref" or "[2, 2, 2, 8, 5, 6]" in next(tmp_path.glob("pass*_align.txt")).read_text()
