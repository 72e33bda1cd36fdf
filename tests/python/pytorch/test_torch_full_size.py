"""What a user of torch_migraphx runs, at its real size, on a GPU."""

from pathlib import Path

import pytest

import ingot
from torch_support import error_of, fresh_compiler, torch  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["cuda"], indirect=True)]


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("fp16", 3e-3), ("int8", 3e-2)])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "sliced"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_detector(target, precision, bound, layout, has_gradients, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    import workloads

    model, (x,) = workloads.load("detector")
    model, x = model.cuda().requires_grad_(), x.cuda()
    if precision == "int8":
        pytest.importorskip("torchao", reason="PT2E quantization is in torchao")
        from pt2e import quantized

        model = quantized(model, [x])
    if layout == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    elif layout == "sliced":
        x = torch.nn.functional.pad(x, (3, 2, 1, 4))[..., 1:-4, 3:-2]
    options = {"fp16": precision == "fp16", "fallback": False, "tune": "none"}
    function = torch.compile(model, backend="migraphx", options=options)
    with torch.set_grad_enabled(has_gradients):
        for actual, expected in zip(function(x), model(x), strict=True):
            assert actual.requires_grad == expected.requires_grad
            assert error_of(actual, expected) < bound


def test_an_eager_script_inverts_a_matrix_of_over_two_billion_elements(target):
    size = 48_000
    if torch.cuda.mem_get_info()[0] < 5 * 4 * size**2:
        pytest.skip("the GPU has too little free memory")
    a = torch.rand(size, 64, device="cuda")
    a = a @ a.T / 64
    a.diagonal().add_(100)
    with ingot.torch.patch_linalg():
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(a))
    probes = torch.randn(size, 4, device="cuda")
    assert error_of(inverse @ (a @ probes), probes) < 1e-3
    ingot.linalg.release_plans()
