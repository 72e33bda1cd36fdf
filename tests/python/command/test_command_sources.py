"""Models that the command has Python read or download, and the rows of `perf`."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from command_support import command, facts, folder  # noqa: F401
from small_models import parse_model

PYTHON = {"INGOT_PYTHON": sys.executable}


def test_an_exported_program_runs_with_its_state():
    torch = pytest.importorskip("torch")

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(5, 4))

        def forward(self, x):
            return self.total.add_(x) * 2

    torch.export.save(torch.export.export(Total(), (torch.zeros(5, 4),)), "total.pt2")
    Path("scratch").mkdir()
    assert "total.pt2" in command(
        "run", "total.pt2", "--cpu", "-i", "x.npy", "--save", "out", TMPDIR="scratch", **PYTHON
    )
    np.testing.assert_allclose(np.load("out/output_0.npy"), 2 * (np.load("x.npy") + 1))
    np.testing.assert_allclose(np.load("out/total.npy"), np.load("x.npy") + 1)
    assert not list(Path("scratch").glob("ingot-*"))


def test_a_name_on_the_hub_is_found_in_its_cache():
    pytest.importorskip("huggingface_hub")
    repository, commit = Path("cache/models--maker--model"), "0" * 40
    (repository / "snapshots" / commit / "onnx").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    os.rename("layer.onnx", file := repository / "snapshots" / commit / "onnx" / "model.onnx")
    offline = {"HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": "1", **PYTHON}
    assert "output y" in command("run", "maker/model/onnx/model.onnx", "--cpu", **offline)
    assert "would replace" in command(
        "compile", "maker/model/onnx/model.onnx", "--cpu", "-o", file, status=2, **offline
    )
    assert "cannot be fetched from the hub" in command("run", "maker/other/model.onnx", status=2, **offline)
    assert "hub" not in command("run", "cache/mistyped/model.onnx", status=2, **offline)


def test_a_repository_without_a_file_is_told_what_to_name():
    assert "maker/model-0.5B/onnx/model.onnx" in command("run", "maker/model-0.5B", status=2)
    for mistyped in ("absent/model.onnx", "absent/model.ingot", "./absent", "absent"):
        assert "hub" not in command("run", mistyped, status=2)


def test_perf_joins_repeated_layers():
    nodes = " ".join(f'["/layer.{i}/dense2"] x{i + 1} = MatMul (x{i}, w)' for i in range(11))
    text = f"g (float[4,16] x0) => (float[4,16] y) {{ {nodes} [head] y = Softmax (x11) }}"
    onnx.save(parse_model(text, {"w": np.eye(16, dtype=np.float32)}), "deep.onnx")
    words = ("perf", "deep.onnx", "--cpu", "-n", "1")
    header, layers, head = command(*words).split("\n\n")[1].splitlines()[:3]
    assert (layers.split()[5], head.split()[5]) == ("11", "1")
    assert (layers[header.index("nodes") :], head[header.index("nodes") :]) == ("/layer.*/dense2", "head")
    assert len(facts(*words)["steps"]) == 12
