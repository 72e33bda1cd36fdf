"""Any write to a module's weights shows in the next call of its compiled function."""

import ctypes
import gc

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
def test_changed_weights_are_packed_again(target, compilations):
    model, x = Network().to(target), image(target)
    function = compiled(model)

    def check(count):
        for _ in range(20):
            assert_close(function(x), model(x))
        assert len(compilations) == count

    check(1)
    model.head.weight.mul_(2)
    check(2)
    model.body[1].running_mean = torch.randn(16, device=target)
    check(3)
    model.head.bias.data.add_(1)
    check(4)
    model.half().float()  # The allocator may well hand back the same addresses.
    check(5)


@on_devices
@torch.no_grad()
def test_modules_that_share_code_keep_their_own_weights(target, compilations):
    models, x = [Network().to(target) for _ in range(2)], image(target)
    functions = [compiled(model) for model in models]
    for _ in range(3):
        for model, function in zip(models, functions, strict=True):
            assert_close(function(x), model(x))
    assert len(compilations) == 2
    del models, functions, model, function
    gc.collect()
    assert sum(program in compilations for program in ingot.torch.programs()) < 2


@on_devices
@pytest.mark.slow
@pytest.mark.parametrize("compiles_step", [False, True])
def test_training_shows_though_it_changes_no_versions(target, compiles_step, compilations):
    """Neither a fused optimizer nor batch normalization counts its writes."""
    model, x = Network().to(target), image(target)
    function, optimizer = compiled(model), torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    step = torch.compile(optimizer.step, backend="aot_eager", disable=not compiles_step)
    for _ in range(7):
        with torch.no_grad():
            assert_close(function(x), model(x))
        model.train()(x + 1)[1].sum().backward()
        step()
        model.eval()
    assert len(compilations) == 4


@torch.inference_mode()
def test_a_compiled_write_to_a_buffer_made_in_inference_mode_shows():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(4))

        def forward(self, x):
            self.calls += 1
            torch._dynamo.graph_break()
            return x + self.calls

    function, x = compiled(Counting(), fullgraph=False), torch.randn(4)
    for calls in (1, 2, 3):
        assert_close(function(x), x + calls)


def swap_rows(weight):
    weight.data[:2] = weight.data[:2].flip(0)


def transpose(weight):
    weight.data.copy_(weight.data.T.clone())


def through_storage(weight):
    weight.untyped_storage()[3] = 65


def through_dlpack(weight):
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data)).neg_()


@on_devices
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_that_leave_the_version_alone(target, mode, compilations):
    with mode():
        layer, x = nn.Linear(8, 8).to(target), torch.randn(3, 8, device=target)
        function, address = compiled(layer), layer.weight.data_ptr()
        for count, write in enumerate((id, swap_rows, transpose, through_storage, through_dlpack), 1):
            write(layer.weight)
            for _ in range(20):
                assert_close(function(x), layer(x))
            assert len(compilations) == count
    assert layer.weight.data_ptr() == address


@on_devices
@torch.no_grad()
def test_weights_are_read_only_when_a_pointer_was_taken(target, compilations, monkeypatch):
    layer, x = nn.Linear(8, 8).to(target), torch.randn(3, 8, device=target)
    function, expected, reads = compiled(layer), layer(x), []
    function(x)
    fingerprint = ingot.torch._weights._fingerprint
    monkeypatch.setattr(ingot.torch._weights, "_fingerprint", lambda s: reads.append(s) or fingerprint(s))
    function(x)
    assert not reads
    layer.bias.data_ptr()
    for _ in range(3):
        assert_close(function(x), expected)
    assert (len(reads), len(compilations)) == (1, 1)


@on_devices
@torch.no_grad()
def test_every_function_that_reads_a_weight_sees_the_write(target):
    layer, x = nn.Linear(8, 8).to(target), torch.randn(3, 8, device=target)
    plain, doubled = compiled(lambda x: layer(x)), compiled(lambda x: layer(x) * 2)
    for _ in range(2):
        assert_close((plain(x), doubled(x), plain(x)), (layer(x), layer(x) * 2, layer(x)))
        layer.weight.data.neg_()


@torch.no_grad()
def test_data_may_move_within_one_storage_or_between_layers():
    first, second, x = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    model, adapters = nn.Sequential(first, second), torch.randn(2, 4, 4)
    function = compiled(model)
    for adapter in adapters:
        first.weight.data = adapter
        assert_close(function(x), model(x))
    first.weight.data, second.weight.data = second.weight.data, first.weight.data
    assert_close(function(x), model(x))


def from_numpy(weight, folder):
    array = weight.numpy().copy()
    return torch.from_numpy(array), array


def viewed_by_numpy(weight, folder):
    return weight, weight.numpy()


def from_a_file(weight, folder):
    weight.numpy().tofile(folder / "weight")
    mapped = torch.from_file(str(folder / "weight"), shared=True, size=weight.numel())
    return mapped.view(weight.shape), np.memmap(folder / "weight", np.float32)


def lent_to_numpy(weight, folder):
    return weight, np.from_dlpack(weight.detach())


def lent_to_pytorch(weight, folder):
    return weight, torch.from_dlpack(weight[2:])


def mapped_by_numpy(weight, folder):
    weight.numpy().tofile(folder / "weight")
    array = np.memmap(folder / "weight", np.float32, "c", shape=weight.shape)
    return torch.from_numpy(array), array


def in_shared_memory(weight, folder):
    weight.share_memory_()
    return weight, np.from_dlpack(weight)


@pytest.mark.parametrize(
    "source",
    [
        from_numpy,
        viewed_by_numpy,
        lent_to_numpy,
        lent_to_pytorch,
        from_a_file,
        mapped_by_numpy,
        in_shared_memory,
    ],
)
@torch.no_grad()
def test_memory_that_others_can_write_is_read_in_place(source, tmp_path, compilations):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    layer.weight.data, alias = source(torch.randn(8, 8), tmp_path)
    function = compiled(layer)
    for _ in range(3):
        assert_close(function(x), layer(x))
        alias *= -2
    assert len(compilations) == 1


@pytest.mark.parametrize("options", [{}, {"precision": "int8", "calibration": 1}])
@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.from_dlpack])
@torch.no_grad()
def test_a_numpy_view_made_after_the_first_call(view, options):
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(64, 32)
    function = compiled(layer, **options)
    function(x), function(x)
    alias = view(layer.weight.detach())
    for _ in range(3):
        assert (1e-3 if options else -1) < error_of(function(x), layer(x)) < 0.05
        alias *= -1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_loaded_weights_are_packed(is_mapped, mode, tmp_path, compilations):
    model, x = Network(), image()
    torch.save(model.state_dict(), tmp_path / "state")
    expected = model(x)
    model.load_state_dict(torch.load(tmp_path / "state", mmap=is_mapped), assign=True)
    function = compiled(model)
    with mode():
        for _ in range(3):
            assert_close(function(x), expected)
        model.head.weight.data.neg_()
        assert_close(function(x), model(x))
    assert [len(program.inputs) for program in compilations] == [1, 1]


@pytest.mark.parametrize("keeps_base", [False, True])
@torch.no_grad()
def test_a_buffer_that_is_a_view_of_a_mapped_file(keeps_base, tmp_path, compilations):
    """safetensors gives such views."""
    layer, x = nn.BatchNorm1d(4).eval(), torch.randn(3, 4)
    torch.randn(6).numpy().tofile(tmp_path / "means")
    bases = [torch.from_file(str(tmp_path / "means"), shared=False, size=6)]
    layer.running_mean = bases[0][2:]
    if not keeps_base:
        bases = [layer.running_mean]
    function = compiled(layer)
    for _ in range(2):
        expected = layer(x)
        assert_close(function(x), expected)
        bases[0].data.neg_()
        assert not torch.allclose(layer(x), expected)
    assert [len(program.inputs) for program in compilations] == ([2] if keeps_base else [1, 1])


def test_views_ties_and_autograd_leave_weights_packed(compilations):
    model, x = Network(), image()
    model.neck.bias.data = model.body[0].bias.data
    state, expected = model.state_dict(), model(x)
    rows = state["head.weight"][1:].T
    function = compiled(model)
    assert_close(function(x), expected)
    rows.neg_()
    assert_close(function(x), model(x))
    assert [len(program.inputs) for program in compilations] == [1, 1]


@torch.no_grad()
def test_data_may_become_another_view_of_itself():
    layer, x = nn.Linear(4, 4, bias=False), torch.randn(3, 4)
    function, data = compiled(layer), layer.weight.data
    for view in (data, data.T, data[:1].expand(4, 4)):
        layer.weight.data = view
        assert_close(function(x), layer(x))
    layer.weight.data = data[:2]
    with pytest.raises(ingot.InputError, match=r"traced as torch.float32 \[4, 4\]"):
        function(x)


@torch.no_grad()
def test_refresh_shows_a_write_through_a_kept_pointer():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    pointer = ctypes.cast(layer.weight.data_ptr(), ctypes.POINTER(ctypes.c_float))
    function, alias = compiled(layer), np.ctypeslib.as_array(pointer, (64,))
    function(x)
    alias *= -1
    ingot.torch.refresh(layer)
    assert_close(function(x), layer(x))


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@torch.no_grad()
def test_a_warm_module_can_be_captured(target):
    model, x = Network().cuda(), image("cuda")
    function, graph = compiled(model), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = function(x)
    x.copy_(image("cuda"))
    expected = model(x)
    graph.replay()
    assert_close(captured, expected)
    # The graph's program outlives its weights' values.
    model.head.bias.data.add_(1)
    assert_close(function(x), model(x))
    gc.collect()
    captured[0].zero_()
    graph.replay()
    assert_close(captured, expected)


@on_devices
@torch.no_grad()
def test_an_exported_program_takes_another_modules_state_dict(target):
    first, second, x = Network().to(target), Network().to(target), image(target)
    for parameter in second.parameters():
        parameter.mul_(torch.rand_like(parameter) + 0.5)
    program = ingot.compile(torch.export.export(first, (x,)), target, precision="fp32")
    program.update_weights(second.state_dict(keep_vars=True))
    results = program.run({program.inputs[0].name: x}).values()
    assert_close(tuple(map(torch.from_dlpack, results)), second(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@torch.no_grad()
def test_a_captured_graph_keeps_its_weights_through_updates(target):
    layer, x = nn.Linear(1024, 1024).to(target), torch.randn(8, 1024, device=target)
    program = ingot.compile(torch.export.export(layer, (x,)), target, precision="fp32")
    inputs, out = {program.inputs[0].name: x}, {"output_0": torch.empty_like(x)}
    program.run(inputs, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        program.run(inputs, out, torch.cuda.current_stream().cuda_stream)
    for _ in range(3):
        weight = torch.randn_like(layer.weight) / 32
        program.update_weights({"weight": weight})
        program.run(inputs, out)
        assert_close(out["output_0"], x @ weight.T + layer.bias, rtol=1e-4, atol=1e-4)
    graph.replay()
    assert_close(out["output_0"], layer(x), rtol=1e-4, atol=1e-4)
