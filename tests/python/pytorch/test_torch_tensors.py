from collections import UserDict

import numpy as np
import pytest

import ingot
from small_models import assert_layer_output, identity, layer, layer_input

on_cuda = pytest.mark.parametrize("target", ["cuda"], indirect=True)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.mark.parametrize("target", ["ref", "cuda"], indirect=True)
def test_tensors_may_be_strided_and_require_gradients(torch, target):
    program, x = ingot.compile(layer(), target), layer_input()
    dense = torch.from_numpy(x).to("cuda" if target == "cuda" else "cpu")
    padded = torch.nn.functional.pad(dense, (1, 2))
    for source in (dense, dense.T.contiguous().T, padded[:, 1:5], torch.nn.Parameter(dense), dense * 1):
        y = torch.from_dlpack(program.run({"x": source})["y"])
        assert y.device == dense.device
        assert_layer_output(y.cpu(), x)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "bool", "int64"])
def test_element_types_survive(torch, name):
    x = torch.arange(6).view(2, 3).to(getattr(torch, name))
    y = torch.from_dlpack(ingot.compile(identity(name), "ref").run({"x": x})["y"])
    assert y.dtype == x.dtype
    assert y.float().tolist() == x.float().tolist()


def test_tensors_without_plain_memory_are_refused(torch):
    program, x = ingot.compile(layer(), "ref"), torch.from_numpy(layer_input())
    for source in (x.to_sparse(), x.to("meta"), x.to(torch.complex64)):
        with pytest.raises(ingot.InputError, match="input 'x'"):
            program.run({"x": source})


def test_tensors_that_only_claim_to_have_memory_are_refused(torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **keywords):
            raise NotImplementedError

    freed = [torch.ones(rows + 5, 4)[rows:] for rows in (1, 100_000)]
    for view in freed:
        view.untyped_storage().resize_(0)
    program = ingot.compile(layer(), "ref")
    for source in (*freed, torch.Tensor._make_wrapper_subclass(Wrapper, (5, 4))):
        with pytest.raises(ingot.InputError, match="input 'x' has no memory"):
            program.run({"x": source})
    assert program.run({"x": torch.ones(0, 4)})["y"].shape == (0, 3)


def test_a_subclass_may_lend_other_memory_than_its_own(torch):
    class Doubled(torch.Tensor):
        def __dlpack__(self, **terms):
            return (self.as_subclass(torch.Tensor) * 2).__dlpack__(**terms)

    program, x = ingot.compile(layer(), "ref"), layer_input()
    plain_kinds = [type("Plain", (torch.Tensor,), {}) for _ in range(70)]
    for kind in (Doubled, *plain_kinds, Doubled):
        y = program.run({"x": torch.from_numpy(x).as_subclass(kind)})["y"]
        assert_layer_output(y, 2 * x if kind is Doubled else x)


def delayed_copy(torch, x):
    """A copy of x that the current stream writes only after tens of milliseconds."""
    source = torch.from_numpy(x).cuda()
    late = torch.zeros_like(source)
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)
    return late.copy_(source)


@on_cuda
@pytest.mark.parametrize("producer", ["default", "side"])
@pytest.mark.parametrize("consumer", [None, "default", "side", "other"])
def test_a_run_waits_for_the_stream_that_writes_its_input(torch, target, producer, consumer):
    streams = {
        "default": torch.cuda.default_stream(),
        "side": torch.cuda.Stream(),
        "other": torch.cuda.Stream(),
    }
    program, x = ingot.compile(layer(), target), layer_input()
    handle = consumer and streams[consumer].cuda_stream
    for _ in range(3):  # Warmed up, so that no compiling hides a race.
        program.run({"x": torch.zeros(5, 4, device="cuda")}, stream=handle)
    with torch.cuda.stream(streams[producer]):
        late = delayed_copy(torch, x).requires_grad_()
        y = program.run({"x": late}, stream=handle)["y"]
    assert_layer_output(torch.from_dlpack(y).cpu(), x)


@on_cuda
def test_out_takes_a_device_tensor(torch, target):
    x, buffer = layer_input(), torch.empty(5, 3, device="cuda")
    ingot.compile(layer(), target).run({"x": torch.from_numpy(x).cuda()}, out={"y": buffer})
    assert_layer_output(np.asarray(buffer.cpu()), x)


@on_cuda
def test_work_that_borrowing_itself_queues_is_waited_for(torch, target):
    class Lazy(UserDict):
        def __getitem__(self, name):
            return delayed_copy(torch, x)

    program, x, side = ingot.compile(layer(), target), layer_input(), torch.cuda.Stream()
    out = {"y": torch.empty(5, 3, device="cuda")}
    for _ in range(3):
        program.run({"x": torch.zeros(5, 4, device="cuda")}, out, side.cuda_stream)
    for make in (lambda: Lazy(x=None), lambda: {"x": delayed_copy(torch, -x)._neg_view()}):
        out["y"].zero_()
        program.run(make(), out, side.cuda_stream)
        torch.cuda.synchronize()
        assert_layer_output(out["y"].cpu(), x)


@on_cuda
def test_each_submit_waits_for_the_stream_that_writes_its_input(torch, target):
    buffer, side = torch.zeros(5, 4, device="cuda"), torch.cuda.Stream()
    request = ingot.compile(layer(), target).prepare({"x": buffer})
    for seed in range(3):
        buffer.copy_(delayed_copy(torch, layer_input(seed=seed)))
        request.submit(side.cuda_stream).wait()
        assert_layer_output(request.outputs["y"].to_host(), layer_input(seed=seed))
