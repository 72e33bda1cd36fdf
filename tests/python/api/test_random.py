"""Which Programs draw the same random numbers, and which do not."""

import multiprocessing
import pickle

import numpy as np
import onnx
import pytest

import ingot
from command_support import command, facts, folder  # noqa: F401
from small_models import parse_model

MIXED = parse_model("""g () => (float[8] free, float[8] seeded) {
    free = RandomUniform<shape = [8]>()
    seeded = RandomUniform<shape = [8], seed = 3.0>()
}""")
NOISY = parse_model(
    """g (float[16, 32] x) => (float[16, 32] y) {
        noise = RandomNormalLike(x)
        noisy = Add(x, noise)
        y = MatMul(noisy, w)
    }""",
    {"w": np.random.default_rng(0).standard_normal((32, 32), np.float32)},
)
X = {"x": np.ones((16, 32), np.float32)}


def draws(program, name, inputs=None):
    """Those of its next two requests."""
    return [tuple(np.asarray(program.run(inputs or {})[name]).flat) for _ in range(2)]


def test_only_a_seed_makes_programs_agree(target):
    def programs(**options):
        first = ingot.compile(MIXED, target, **options)
        saved = first.serialize()
        return [first, ingot.compile(MIXED, target, **options), ingot.load(saved), ingot.load(saved)]

    assert len({each for program in programs() for each in draws(program, "free")}) == 8
    for seed in (0, 2**64 - 1):
        expected = draws(ingot.compile(MIXED, "ref", seed=seed), "free")
        assert [draws(program, "free") for program in programs(seed=seed)] == [expected] * 4
        assert len({*expected, *draws(ingot.compile(MIXED, target, seed=1), "free")}) == 4

    expected = draws(ingot.compile(MIXED, "ref"), "seeded")
    assert [draws(program, "seeded") for program in programs() + programs(seed=5)] == [expected] * 8


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_a_new_seed_needs_no_new_kernel(target, tmp_path, monkeypatch):
    saved = pickle.dumps(ingot.compile(MIXED, target))
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path / "empty"))
    assert pickle.loads(saved).stats()["kernels_compiled"] == 0


def test_a_file_names_the_seed_only_if_one_was_given():
    assert b"seed" not in ingot.compile(NOISY, "ref").serialize()
    assert b"seed" in ingot.compile(NOISY, "ref", seed=0).serialize()


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "7"])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(ingot.OptionError, match=r"seed is .*, but must be an integer from 0"):
        ingot.compile(MIXED, "ref", seed=seed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("model", "name", "inputs", "seed", "distinct"),
    [
        (NOISY, "y", X, None, 6),
        (NOISY, "y", X, 1, 2),
        (MIXED, "seeded", {}, None, 2),
        (MIXED, "free", {}, None, 6),
    ],
    ids=["no seed", "the program's", "the node's", "another node's"],
)
def test_forked_children_draw_their_own_unless_seeded(model, name, inputs, seed, distinct):
    program, context = ingot.compile(model, "cpu", threads=1, seed=seed), multiprocessing.get_context("fork")
    seen = []
    for _ in range(2):
        ours, theirs = context.Pipe()
        child = context.Process(target=lambda end: end.send(draws(program, name, inputs)), args=[theirs])
        child.start()
        theirs.close()
        seen += ours.recv()
        child.join()
    assert len({*seen, *draws(program, name, inputs)}) == distinct


def test_an_error_budget_compares_equal_draws():
    result = ingot.quantize(NOISY, "int8", [X] * 4, target="cpu", max_error=0.1)
    assert [layer.precision for layer in result.report] == ["int8"]
    assert result.error < 0.1


def test_the_command_seeds_and_verifies():
    onnx.save(MIXED, "mixed.onnx")
    command("compile", "mixed.onnx", "--cpu", "-o", "saved")
    expected = list(draws(ingot.compile(MIXED, "ref", seed=10), "free")[0])
    for file in ("mixed.onnx", "saved"):
        first, second, seeded = (
            facts("run", file, "--cpu", *flags)["outputs"][0]["first"]
            for flags in ([], [], ["--seed", "010"])
        )
        assert first != second
        assert seeded == expected
        assert facts("verify", file, "--cpu")["agrees"]


def test_bisecting_does_not_blame_a_random_operator():
    onnx.save(NOISY, "noisy.onnx")
    words = ("verify", "noisy.onnx", "--cpu", "--fill0", "x", "--bf16", "--tolerance", "1e-4")
    assert facts(*words, "--keep-float", "Add*", status=1)["culprit"]["op_type"] == "MatMul"
