"""What the tests of the PyTorch backend share. Importing this skips a module where PyTorch is absent."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is installed only by ./dev test --slow")

on_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def compiled(function, *, dynamic=False, fullgraph=True, backend="ingot", **options):
    """With no graph break and no fallback, so that a right answer can only have come from Ingot."""
    options = {"fallback": False, "tune": "none"} | options
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def error_of(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
