"""Runs the manual's examples as they are written, on the CPU where there is no GPU."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ingot
from command_support import command, folder  # noqa: F401
from manual import ROOT, blocks, classifier, images
from small_models import onnxruntime_outputs, parse_model, relative_error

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


def test_the_quick_start():
    run_commands("docs/guide/quick-start.md")
    assert run_python("docs/guide/quick-start.md")["best"] == EXPECTED.argmax(1)


def test_the_command():
    run_commands("docs/reference/command.md")
    assert relative_error(np.load("out/logits.npy"), EXPECTED) < 3e-3


def test_the_readme():
    assert error_of(run_python("README.md")["program"]) < 3e-3


def test_python():
    names = run_python("docs/reference/python.md")
    assert names["logits"].shape == (8, 10)
    assert np.asarray(names["chosen"]).tolist() == [[0], [1]]


def test_quantization():
    samples = [{"image": image} for image in IMAGES]
    names = run_python("docs/guide/quantization.md", images=IMAGES, samples=samples, passages=samples)
    assert error_of(ingot.compile("model-int8.onnx")) < 0.02
    assert names["disagreement"]({"logits": EXPECTED}, {"logits": -EXPECTED}) == 1


def test_state():
    graph = "g (float[2] x, float[2] past) => (y, present) { present = Add(past, x) y = Neg(present) }"
    onnx.save(parse_model(graph), "stream.onnx")
    names = run_python("docs/guide/state.md", chunks=np.float32([[1, 2], [3, 4]]))
    assert np.asarray(names["results"][-1]).tolist() == names["last"].tolist() == [-4, -6]


def test_batching():
    assert (
        relative_error(run_python("docs/guide/batching.md", images=IMAGES)["results"][0]["logits"], EXPECTED)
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
    (logits,) = run_python("docs/guide/migraphx.md", images=pictures, image=pictures[0])["results"]
    assert relative_error(np.array(logits), onnxruntime_outputs(model, {"x": pictures[0]})["logits"]) < 0.05


def test_linear_algebra():
    matrix = np.float32([[4, 1], [1, 3]])
    np.testing.assert_allclose(
        run_python("docs/reference/linalg.md", hessian=matrix.copy())["hessian"] @ matrix,
        np.eye(2),
        atol=1e-6,
    )


@pytest.mark.skipif(
    not Path(ingot.__file__).with_name("libingot_ort.so").exists(), reason="the provider is not built"
)
def test_onnxruntime():
    session = run_python("docs/guide/onnxruntime.md", onnxruntime=onnxruntime, options={})["session"]
    assert session.get_providers()[0] == ingot.ort.PROVIDER
    assert relative_error(session.run(None, {"image": IMAGES[0]})[0], EXPECTED) < 1e-5


def test_pytorch_export():
    torch = pytest.importorskip("torch")
    (example,) = (
        block for block in blocks("docs/guide/pytorch.md", "python") if "torch.export.export" in block
    )

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x)

    names = {"ingot": ingot, "torch": torch, "model": Layer(4, 3), "x": torch.ones(5, 4)}
    exec(example, names)
    torch.testing.assert_close(names["y"], names["model"](names["x"]), atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_between_pages_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*\.md|)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]
