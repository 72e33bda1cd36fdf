"""Runs the built `ingot` command."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from small_models import layer, layer_input

COMMAND = Path(ingot.__file__).with_name("bin") / "ingot"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "layer.onnx")
    np.save("x.npy", layer_input())


def command(*words, status=0, **environment):
    """What the command printed: as errors, if it is expected to end with one."""
    done = subprocess.run(
        [COMMAND, *words], env=os.environ | environment, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 2 else done.stdout


def facts(*words, status=0):
    return json.loads(command(*words, "--json", status=status))
