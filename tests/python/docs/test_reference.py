"""Runs the reference's examples as they are written, on the CPU where there is no GPU."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from command_support import command, folder  # noqa: F401
from manual import blocks, classifier, images
from small_models import onnxruntime_outputs, relative_error

NEEDS_A_GPU = re.compile("cuda|CUDA|hip|device_io")
IMAGES = images()
EXPECTED = onnxruntime_outputs(classifier(), {"image": IMAGES[0]})["logits"]


@pytest.fixture(autouse=True)
def files(folder):  # noqa: F811
    for name in ("model.onnx", "resnet50.onnx", "gpt2.onnx"):
        onnx.save(classifier(), name)
    np.save("cat.npy", IMAGES[0])
    Path("samples").mkdir()
    for number, image in enumerate(IMAGES):
        np.save(f"samples/{number}", image)


def run_commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("ingot ")]
    assert lines
    for line in lines:
        command(*shlex.split(line, comments=True)[1:])


def run_python(page, **names):
    """The names that the page's examples leave, given those that they take for granted."""
    examples = [block for block in blocks(page, "python") if not NEEDS_A_GPU.search(block)]
    assert examples
    names |= {"ingot": ingot, "np": np}
    for example in examples:
        exec(example, names)
    return names


def error_of(program):
    return relative_error(program.run({"image": IMAGES[0]})["logits"], EXPECTED)


def test_the_command():
    run_commands("docs/reference/command.md")
    assert relative_error(np.load("out/logits.npy"), EXPECTED) < 3e-3


def test_python():
    names = run_python("docs/reference/python.md")
    assert names["logits"].shape == (8, 10)
    assert np.asarray(names["chosen"]).tolist() == [[0], [1]]


def test_quantization():
    samples = [{"image": image} for image in IMAGES]
    names = run_python("docs/reference/quantization.md", images=IMAGES, samples=samples, passages=samples)
    assert error_of(ingot.compile("model-int8.onnx")) < 0.02
    assert names["disagreement"]({"logits": EXPECTED}, {"logits": -EXPECTED}) == 1


def test_batching():
    assert (
        relative_error(
            run_python("docs/reference/batching.md", images=IMAGES)["results"][0]["logits"], EXPECTED
        )
        < 1e-5
    )


def test_saved_programs():
    assert (
        error_of(
            run_python("docs/reference/saved-programs.md", program=ingot.compile("model.onnx"))["program"]
        )
        < 1e-5
    )


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_migraphx(gpu):
    model, pictures = classifier("x", "side"), images(640)
    onnx.save(model, "detector.onnx")
    (logits,) = run_python("docs/reference/migraphx.md", images=pictures, image=pictures[0])["results"]
    assert relative_error(np.array(logits), onnxruntime_outputs(model, {"x": pictures[0]})["logits"]) < 0.05


def test_linear_algebra():
    matrix = np.float32([[4, 1], [1, 3]])
    np.testing.assert_allclose(
        run_python("docs/reference/linalg.md", hessian=matrix.copy())["hessian"] @ matrix,
        np.eye(2),
        atol=1e-6,
    )


def test_pytorch_export():
    torch = pytest.importorskip("torch")
    (example,) = (
        block for block in blocks("docs/reference/pytorch.md", "python") if "torch.export.export" in block
    )

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)

    names = {"ingot": ingot, "torch": torch, "model": Layer(4, 3), "x": torch.ones(5, 4)}
    exec(example, names)
    torch.testing.assert_close(names["y"], names["model"](names["x"]), atol=3e-3, rtol=3e-3)
