"""A model's own copy of its weights leaves memory."""

import os
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from small_models import parse_model, relative_error

TABLE, MATRIX = np.random.default_rng(0).normal(size=(2, 2048, 2048)).astype(np.float32)


@pytest.fixture
def model(tmp_path):
    text = "g (int64[n] ids) => (float[n,2048] y) { rows = Gather (table, ids) y = MatMul (rows, matrix) }"
    onnx.save(parse_model(text, {"table": TABLE, "matrix": MATRIX}), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def assert_right(program, count):
    ids = np.arange(count) * 7
    assert relative_error(program.run({"ids": ids})["y"], TABLE[ids] @ MATRIX) < 1e-5


def resident_bytes_mapped_from(folder):
    """None if nothing is mapped from there."""
    _, *mappings = Path("/proc/self/smaps").read_text().split(str(folder))
    return sum(1024 * int(each.partition("Rss:")[2].split()[0]) for each in mappings) if mappings else None


def test_weights_serve_new_plans_and_saving_from_a_nameless_file(model, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("INGOT_CACHE_DIR", str(cache))
    program = ingot.compile(model, "cpu")
    model.unlink()
    assert resident_bytes_mapped_from(cache) < MATRIX.nbytes / 2
    assert os.listdir(cache) == []
    for count in (5, 1, 200):
        assert_right(program, count)
    assert_right(ingot.load(program.serialize()), 3)
    del program
    assert resident_bytes_mapped_from(cache) is None


@pytest.mark.parametrize("cache", ["{model}/below a file", "/dev/shm"])
def test_a_cache_folder_that_is_unusable_or_in_memory_holds_no_weights(model, monkeypatch, cache):
    monkeypatch.setenv("INGOT_CACHE_DIR", cache.format(model=model))
    program = ingot.compile(model, "cpu")
    assert resident_bytes_mapped_from("/dev/shm/weights-") is None
    assert_right(program, 5)


def test_weights_stay_in_memory_if_no_file_may_grow(model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        program = ingot.compile(model, "cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_right(program, 5)


def test_a_program_survives_its_external_data(target, model):
    data = model.with_name("model.data")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location=data.name)
    program = ingot.compile(model, target, precision="fp32")
    with data.open("r+b") as file:
        file.write(bytes(1 << 20))
        file.truncate()
    assert_right(program, 1)
    assert_right(ingot.load(program.serialize()), 1)


def test_the_small_weights_of_a_large_model_follow_it_into_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    text = "g (int64[n] ids) => (float[n,4] y) { rows = Gather (large, ids) y = MatMul (rows, small) }"
    weights = {"large": TABLE[:64] + 1, "small": MATRIX[:, :4] + 1}
    program = ingot.compile(parse_model(text, weights), "cpu")
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 2
    expected = weights["large"][:3] @ weights["small"]
    assert relative_error(program.run({"ids": np.arange(3)})["y"], expected) < 1e-5
