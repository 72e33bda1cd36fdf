import copy
import inspect
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import ingot
from torch_support import (  # noqa: F401
    Network,
    compiled,
    error_of,
    fresh_compiler,
    image,
    on_devices,
    recorded_compilations,
    torch,
)

nn = torch.nn
assert_close = torch.testing.assert_close


@on_devices
@torch.no_grad()
def test_inputs_may_have_any_strides_and_outputs_lie_as_eagers_do(target):
    model = Network().to(target)
    function, x = compiled(model), image(target)
    for view in (x, x.contiguous(memory_format=torch.channels_last), image(target, 2, 18)[..., 1:9, ::2]):
        actual, expected = function(view), model(view)
        assert_close(actual, expected, check_stride=True)
        assert_close(function(view), expected)
        assert not actual[0]._is_view()


@on_devices
@torch.no_grad()
def test_one_program_serves_dynamic_shapes(target, compilations):
    model = Network().to(target)
    function = compiled(model, dynamic=True)
    for batch, side in ((2, 8), (4, 11), (2, 8), (5, 6)):
        x = image(target, batch, side)
        assert_close(function(x), model(x))
    assert len(compilations) == 1
    assert compilations[0].stats()["lowerings"] == 1


def test_an_integer_argument_may_vary():
    def function(x, count):
        return x[:count] * count, count + 1

    fast, x = compiled(function, dynamic=True), torch.randn(9)
    for count in (3, 5, 3):
        assert_close(fast(x, count), function(x, count))


@on_devices
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
@torch.no_grad()
def test_narrow_modules_and_autocast(target, dtype, bound):
    model, x = Network().to(target), image(target)
    expected = model(x)
    with torch.autocast(target, dtype):
        cast = compiled(model)(x)
    for actual in (cast, compiled(copy.deepcopy(model).to(dtype))(x.to(dtype))):
        for got, wanted in zip(actual, expected, strict=True):
            assert got.dtype == dtype
            assert error_of(got, wanted) < bound


@pytest.mark.slow
@pytest.mark.parametrize("has_gradients", [False, True])
def test_inductors_freezing_may_be_on(has_gradients):
    """Scripts for torch_migraphx have it on, and a graph then owns its weights."""
    model, x = Network(), image()
    with torch._inductor.config.patch(freezing=True), torch.set_grad_enabled(has_gradients):
        function = compiled(model)
        assert_close(function(x), model(x))
        with torch.no_grad():
            model.head.bias.add_(1)
        assert_close(function(x), model(x))


def test_a_graph_break_needs_calibration_by_calls():
    first, second = (nn.Linear(32, 32).requires_grad_(False) for _ in range(2))

    def function(x):
        y = first(x)
        torch._dynamo.graph_break()
        return second(y)

    x = torch.randn(64, 32)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="give `calibration` a number"):
        compiled(function, fullgraph=False, precision="int8", calibration=[x])(x)
    fast = compiled(function, fullgraph=False, precision="int8", calibration=1)
    assert_close(fast(x), function(x))
    assert 1e-3 < error_of(fast(x), function(x)) < 0.05


def test_dropout_with_gradients_is_left_to_pytorch():
    model, x = nn.Sequential(nn.Linear(4, 64), nn.Dropout()), torch.randn(1, 4)
    y = compiled(model, fallback=True)(x)
    y.sum().backward()
    assert_close(model[0].bias.grad, (y[0] != 0) * 2.0)


def test_random_operators_follow_pytorchs_seed():
    def function(x):
        y = torch.bernoulli(x.sigmoid()) + torch.randn_like(x)
        return nn.functional.dropout(y, 0.5), torch.randint(9, (9,)), x.exp().multinomial(3)

    fast, x = compiled(function, fallback=True), torch.randn(64)
    fast(x)
    assert_close(*[(torch.manual_seed(7), call(x), call(x))[1:] for call in (fast, function)])
    assert not torch.equal(fast(x)[0], fast(x)[0])


@pytest.mark.slow
def test_a_random_branch_has_the_gradient_that_eager_mode_gives():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x * torch.rand_like(x), lambda x: x * 2, (x,))

    def outcome(call):
        x = torch.ones(8, requires_grad=True)
        torch.manual_seed(1)
        y = call(x)
        return y, torch.autograd.grad(y.sum(), x)

    assert_close(outcome(compiled(function, fallback=True)), outcome(function))


@on_devices
@pytest.mark.parametrize("has_gradients", [False, True])
def test_forward_mode_tangents_come_through(target, has_gradients):
    layer, x = nn.Linear(4, 4).to(target).requires_grad_(has_gradients), torch.randn(4, device=target)
    function, forward_ad = compiled(lambda x: layer(x).square()), torch.autograd.forward_ad
    function(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        assert_close(*(forward_ad.unpack_dual(y + dual) for y in (function(dual), layer(dual).square())))


@pytest.mark.skipif(
    "name" not in inspect.signature(torch.compile).parameters, reason="this PyTorch names no compiled region"
)
def test_a_region_may_have_a_name():
    assert torch.compile(lambda x: x + 1, backend="ingot", name="region")(torch.ones(1)) == 2


def test_second_derivatives():
    x = torch.randn(4, requires_grad=True)
    cube = compiled(lambda x, square: x * square)(x, x * x)
    (slope,) = torch.autograd.grad(cube.sum(), x, create_graph=True)
    assert_close(slope, 3 * x**2)
    assert_close(torch.autograd.grad((slope * x).sum(), x)[0], 9 * x**2)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_written_input_with_a_gradient_shares_memory_with_the_output(is_whole):
    def function(x, scale):
        return x.mul_(scale) if is_whole else x.mul_(scale)[:2]

    x, scale = torch.ones(4), torch.randn(4, requires_grad=True)
    compiled(function, fallback=not is_whole)(x, scale)[:2].mul_(3)
    x.sum().backward()
    assert_close((x, scale.grad), (scale * torch.tensor([3, 3, 1, 1]), torch.tensor([3.0, 3, 1, 1])))


def test_a_parameter_may_be_written_without_a_gradient():
    def function(x, weight):
        with torch.no_grad():
            weight.clamp_(max=1)
        return x * weight**2

    x, weight = torch.randn(2), nn.Parameter(torch.tensor([0.5, 2.0]))
    compiled(function)(x, weight).sum().backward()
    assert_close((weight, weight.grad), (torch.tensor([0.5, 1]), x * torch.tensor([1, 2])))


def test_a_module_made_in_inference_mode():
    with torch.inference_mode():
        model, x = Network(), image()
        assert_close(compiled(model)(x), model(x))


@pytest.mark.slow
@on_devices
def test_gradients_are_recomputed_and_training_stops_compiling(target, compilations):
    model = Network().to(target)
    twin = copy.deepcopy(model)
    function = compiled(model)
    for _ in range(8):
        x = image(target)
        gradients = []
        for call, module in ((function, model), (twin, twin)):
            leaf = x.clone().requires_grad_()
            features, logits = call(leaf)
            (features.relu_().mean() + logits.square().mean()).backward()
            gradients.append([leaf.grad, *(parameter.grad for parameter in module.parameters())])
            torch.optim.SGD(module.parameters(), 0.1).step()
            module.zero_grad()
        assert_close(*gradients)
    assert len(compilations) == 4


def test_writes_to_inputs_and_buffers_happen_once_and_carry_gradients():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
            self.register_buffer("calls", torch.ones(()))

        def forward(self, x, cache):
            self.calls += 1
            cache[0] = self.layer(x) * self.calls
            return x + 1

    model, x = Counting(), torch.randn(4)
    twin, states = copy.deepcopy(model), []
    for call, module in ((compiled(model), model), (twin, twin)):
        for _ in range(2):
            cache = torch.zeros(2, 4)
            call(x, cache)
        cache.square().sum().backward()
        states.append((cache, module.calls, module.layer.weight.grad))
    assert_close(*states)


def test_outputs_share_memory_as_in_eager():
    def function(x):
        y = x * 2
        return x[1:], y, y.T

    x = torch.randn(3, 3)
    view, y, transposed = compiled(function)(x)
    assert_close((view, y, transposed), function(x))
    assert (view.data_ptr(), transposed.data_ptr()) == (x[1:].data_ptr(), y.data_ptr())


def with_lacking_operators(x):
    y = torch.lgamma(x.exp() + 1)[:, 1:] * 2
    return torch.digamma(y + 2) + torch.rand_like(y) + y.as_strided((3,), (2,), 1)


@on_devices
def test_lacking_operators_stay_in_pytorch_and_are_logged_once(target, caplog, compilations):
    ingot.torch._backend._reported.clear()
    function = compiled(with_lacking_operators, fallback=True)
    for rows in (3, 5):
        x = torch.randn(rows, 4, device=target)
        results = [(torch.manual_seed(1), call(x))[1] for call in (function, with_lacking_operators)]
        assert_close(*results)
    assert caplog.text.count("aten.lgamma stays in PyTorch") == 1
    assert len(compilations) == 2 * 3


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, ingot.UnsupportedError, "(?s)fallback is off.*aten.digamma.*aten.lgamma"),
        ({"fp61": True}, ingot.OptionError, "no option 'fp61'.*fp16"),
        ({"fp16": True, "bf16": True}, ingot.OptionError, "both"),
    ],
)
def test_errors_while_tracing_are_pytorchs_kind(options, kind, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as caught:
        compiled(with_lacking_operators, **options)(torch.randn(3, 4))
    assert isinstance(caught.value.inner_exception, kind)


@on_devices
def test_errors_while_running_are_ingots(target):
    with pytest.raises(ingot.OptionError, match="fp61"):
        compiled(lambda x: x + 1, precision="fp61")(torch.ones(2, device=target))
    table = nn.Embedding(4, 2).to(target).requires_grad_(False)
    function, good, *bad = compiled(table), *(torch.tensor([i], device=target) for i in (1, 4, -1))
    for index in bad:
        with pytest.raises(ingot.InputError, match="embedding"):
            function(index).cpu()
            function(good)  # A GPU's fault is raised by a later call.
        assert_close(function(good), table(good))


@pytest.mark.slow
@on_devices
@torch.no_grad()
def test_the_fast_paths_of_transformer_layers(target, monkeypatch):
    before, after = (
        nn.TransformerEncoderLayer(16, 2, 32, 0, activation, batch_first=True, norm_first=is_first)
        for activation, is_first in (("gelu", True), ("relu", False))
    )
    nn.ModuleList([before, after]).to(target).eval()
    x = torch.randn(2, 5, 16, device=target)
    padding = (torch.arange(5) >= torch.tensor([[5], [3]])).to(target)
    future = torch.ones(5, 5, dtype=torch.bool, device=target).triu(1)

    def function(x):
        attended = before.self_attn(x, x, x, padding), after.self_attn(x, x, x, need_weights=False)[0]
        return before(x), before(x, future), after(x, None, padding), attended

    actual = compiled(function)(x)
    # On a GPU, eager mode's own fast path approximates GELU with tanh.
    monkeypatch.setattr(torch.backends.mha, "get_fastpath_enabled", lambda: False)
    assert_close(actual, function(x))


@pytest.mark.slow
def test_generation_with_a_growing_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).eval()
    prompt = torch.randint(3, 50, (1, 5))
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)
    model.forward = compiled(model.forward, dynamic=None)
    assert_close(model.generate(prompt, max_new_tokens=6, do_sample=False), expected)


@on_devices
def test_cond_and_while_loop(target, compilations):
    weights = torch.randn(4, 4, device=target)

    def function(x, limit):
        x = torch.cond(x.sum() > 0, lambda x: x @ weights, lambda x: x.cos(), (x,))
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(
            lambda i, x: i < limit, lambda i, x: (i + 1, (x @ weights).tanh()), (start, x)
        )

    fast = compiled(function)
    for sign, turns in ((1, 3), (-1, 5), (1, 0)):
        x, limit = sign * torch.rand(2, 4, device=target), torch.tensor(turns, device=target)
        expected = x @ weights if sign > 0 else x.cos()
        for _ in range(turns):
            expected = (expected @ weights).tanh()
        assert_close(fast(x, limit), (limit, expected), rtol=1e-4, atol=1e-4)
    assert len(compilations) == 1


def has_integer_products(folder):
    return any(re.search(r"int32.* = conv", file.read_text()) for file in folder.rglob("pass*"))


@on_devices
@pytest.mark.parametrize("form", ["tensors", "dicts", "calls"])
@torch.no_grad()
def test_int8_with_calibration(target, form, tmp_path):
    model, samples = Network().to(target), [image(target) for _ in range(4)]
    calibration = {"tensors": iter(samples), "dicts": [{"x": x} for x in samples], "calls": 4}[form]
    function = compiled(
        model, precision="int8", calibration=calibration, keep_float=["head/*"], dump=tmp_path
    )
    for x in samples if form == "calls" else ():
        assert_close(function(x), model(x))
    x = image(target)
    assert 1e-3 < error_of(function(x)[0], model(x)[0]) < 0.05
    assert has_integer_products(tmp_path)


@pytest.mark.slow
@on_devices
@pytest.mark.parametrize("folds", [False, True])
@torch.no_grad()
def test_pt2e_graphs_run_in_eight_bits(target, folds, tmp_path):
    pytest.importorskip("torchao", reason="PT2E quantization is in torchao")
    from pt2e import quantized

    x = image(target)
    model = quantized(Network().to(target), [x], fold_quantize=folds)
    for got, wanted in zip(compiled(model, backend="migraphx", dump=tmp_path)(x), model(x), strict=True):
        assert error_of(got, wanted) < 2e-3
    assert has_integer_products(tmp_path)


@torch.no_grad()
def test_the_options_of_torch_migraphx(tmp_path, caplog, capsys, compilations):
    model, x, file = Network(), image(), tmp_path / "compiled.pt"
    options = {"bf16": True, "use_aot": True, "verbose": True, "deallocate": True, "exhaustive_tune": True}
    first = compiled(model, backend="migraphx", save_compiled=file, save_mxr=tmp_path / "part", **options)(x)
    assert 1e-4 < error_of(first[0], model(x)[0]) < 3e-2
    assert "convolution" in capsys.readouterr().err
    assert "deallocate is ignored" in caplog.text
    assert [len(ingot.load(each).outputs) for each in tmp_path.glob("part_*.mxr")] == [2]

    loaded = compiled(model, backend="migraphx", load_compiled=file)
    assert_close(loaded(x), first, rtol=0, atol=0)
    assert len(compilations) == 1
    model.head.bias.add_(1)
    assert_close(loaded(x), model(x))
    assert "has no program for this graph" in caplog.text


@torch.no_grad()
def test_save_compiled_names_a_program_as_the_first_release_did(tmp_path):
    """Under any other name, the files that users have saved would no longer serve."""
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)).eval()
    for weight in model.parameters():
        weight.copy_(torch.arange(weight.numel()).reshape(weight.shape) / 64)
    compiled(model, save_compiled=tmp_path / "saved")(torch.ones(1, 2, 4, 4))
    name = "f2d6a56cbfbdb54cae9985e88d5f9048f684cf11023f6b8bf530d44eee0b9512.ingot"
    assert zipfile.ZipFile(tmp_path / "saved").namelist() == [name]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@torch.no_grad()
def test_work_goes_on_the_current_stream(target):
    model, x = Network().cuda(), image("cuda")
    function, expected = compiled(model), model(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        function(late)
        torch.cuda._sleep(100_000_000)
        actual = function(late.copy_(x))
        assert not torch.cuda.current_stream().query()
        assert_close(actual, expected)


def test_an_exported_program_compiles_with_its_dynamic_shapes(target):
    model, free = Network(), torch.export.Dim.DYNAMIC
    exported = torch.export.export(model, (image(),), dynamic_shapes={"x": {0: free, 2: free}})
    program = ingot.compile(exported, target, tune="none")
    x = torch.randn(3, 3, 5, 10)
    outputs = program.run({"x": x})
    assert list(outputs) == ["output_0", "output_1"]
    assert_close([torch.from_numpy(np.array(y)) for y in outputs.values()], list(model(x)))


def test_an_exported_program_lists_all_that_it_lacks():
    model = nn.Sequential(nn.Dropout(), nn.FractionalMaxPool2d(2, output_size=3))
    with pytest.raises(ingot.UnsupportedError, match=r"(?s)dropout.*rand"):
        ingot.compile(torch.export.export(model, (image(),)), "ref")


@on_devices
def test_patch_linalg(target, monkeypatch):
    x = torch.randn(2, 70, 90, dtype=torch.float64, device=target)
    a, calls = x @ x.mT, []
    original, expected = torch.linalg.cholesky, torch.linalg.cholesky_ex(a, upper=True)
    inverse = torch.cholesky_inverse(expected.L, True)
    factor = ingot.linalg.cholesky_ex
    monkeypatch.setattr(ingot.linalg, "cholesky_ex", lambda *a, **k: calls.append(1) or factor(*a, **k))
    with ingot.torch.patch_linalg():
        actual = torch.linalg.cholesky_ex(a, upper=True)
        assert type(actual) is type(expected)
        assert_close(actual, expected)
        assert_close(torch.cholesky_inverse(torch.linalg.cholesky(a)), inverse)
        a[1, 40, 40] = -1
        assert torch.linalg.cholesky_ex(a).info.tolist() == [0, 41]
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*order 41"):
            torch.linalg.cholesky(a)
        with pytest.raises(torch.linalg.LinAlgError, match="diagonal element 1 is zero"):
            torch.cholesky_inverse(torch.zeros(2, 2, device=target))
        assert len(calls) == 4
        assert torch.linalg.cholesky(a[0].requires_grad_()).grad_fn is not None
        assert_close(compiled(lambda a: torch.linalg.cholesky(a))(a[0]), expected.L[0].T)
    assert torch.linalg.cholesky is original


def run_python(script, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, timeout=600)


@pytest.mark.slow
def test_the_name_migraphx_needs_no_import_and_gives_way_to_torch_migraphx(tmp_path):
    (tmp_path / "torch_migraphx.py").write_text(
        "import torch._dynamo\n"
        "torch._dynamo.register_backend(lambda graph, inputs: lambda x: [x * 0], name='migraphx')"
    )
    script = """
import sys, torch
assert torch.compile(lambda x: x + 1, backend="migraphx")(torch.ones(1)) == 2
assert sys.modules["ingot"].torch.programs()
import torch_migraphx
assert torch.compile(lambda x: x + 2, backend="migraphx")(torch.ones(1)) == 0
"""
    run_python(script, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["ingot, torch, onnxruntime", "onnxruntime, ingot, torch", "torch, onnxruntime, ingot"]
)
def test_imports_work_in_any_order(order, tmp_path):
    script = f"""
import {order}
from small_models import assert_layer_output, layer, layer_input
x, options = layer_input(), onnxruntime.SessionOptions()
ingot.ort.add_provider(options)
session = onnxruntime.InferenceSession(layer().SerializeToString(), options)
assert_layer_output(session.run(None, {{"x": x}})[0], x)
assert_layer_output(ingot.compile(layer()).run({{"x": torch.from_numpy(x) @ torch.eye(4)}})["y"], x)
"""
    run_python(script, tmp_path)
