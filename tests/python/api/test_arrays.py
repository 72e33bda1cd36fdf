"""How arrays of other libraries come into a request, and how Tensors go out."""

import array
import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import ingot
from small_models import assert_layer_output, identity, layer, layer_input, parse_model

gpu_targets = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)

NUMPY_TYPES = [
    "float16",
    "float32",
    "float64",
    "bool",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
]
NARROW_TYPES = [
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float4_e2m1fn",
    "int4",
    "uint4",
]


class OnlyDlpack:
    """Hides every other protocol of an array, and notes the stream that it was asked for."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, *, stream=None, max_version=None):
        self.stream = stream
        return self.source.__dlpack__(stream=stream, max_version=max_version)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


class OnlyOldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def record_field(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    records["value"] = x
    return records["value"]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


LAYOUTS = {
    "column_major": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "gaps": lambda x: np.repeat(x, 3, axis=1)[:, ::3],
    "big_endian": lambda x: x.astype(">f4"),
    "misaligned": misaligned,
    "record_field": record_field,
    "read_only": read_only,
    "memoryview": memoryview,
    "ctypes": np.ctypeslib.as_ctypes,
    "dlpack": lambda x: OnlyDlpack(np.asfortranarray(x)),
    "old_dlpack": OnlyOldDlpack,
    "tensor": lambda x: ingot.to_device(x, "ref"),
}


def test_inputs_may_have_any_layout(target):
    program, x = ingot.compile(layer(), target), layer_input()
    for arrange in LAYOUTS.values():
        assert_layer_output(program.run({"x": arrange(x)})["y"], x)
    repeated = np.broadcast_to(x[0], (5, 4))
    assert_layer_output(program.run({"x": repeated})["y"], repeated)
    assert program.run({"x": x[:0]})["y"].shape == (0, 3)


@pytest.mark.parametrize("name", NUMPY_TYPES + NARROW_TYPES)
def test_every_element_type_goes_in_and_out(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    x = np.arange(6).reshape(2, 3).astype(dtype).T
    program = ingot.compile(identity(dtype), "ref")
    y = program.run({"x": x})["y"]
    assert (y.dtype, y.shape, y.device) == (dtype, (3, 2), "cpu")
    for result in (y, program.run({"x": OnlyDlpack(y)})["y"]):
        assert np.asarray(result).dtype == dtype
        assert np.asarray(result).tobytes() == x.tobytes()
    if name in NUMPY_TYPES:
        np.testing.assert_array_equal(np.from_dlpack(y), x, strict=True)


@pytest.mark.parametrize("value", [np.float32(1.5), np.int64(-7), np.bool_(True), ml_dtypes.bfloat16(2.5)])
def test_a_numpy_scalar_is_a_tensor_of_rank_zero(value):
    tensor = ingot.to_device(value, "ref")
    assert (tensor.shape, tensor.dtype) == ((), value.dtype)
    assert np.asarray(tensor) == value


def test_a_lazily_negated_torch_tensor_keeps_its_sign():
    torch = pytest.importorskip("torch", reason="PyTorch is installed only for the slow tests")
    negated = (torch.ones(3) * 2j).conj().imag
    program = ingot.compile(parse_model("g (float[3] x) => (float[3] y) { y = Identity (x) }"), "cpu")
    np.testing.assert_array_equal(program.run({"x": negated})["y"], [-2, -2, -2])
    with pytest.raises(ingot.InputError, match="lazily negated"):
        program.run({"x": torch.ones(3)}, out={"y": negated})


def test_buffers_of_the_standard_library():
    for source in (array.array("q", [1, 2]), array.array("d", [1, 2]), (ctypes.c_int32 * 2)(1, 2), b"\1\2"):
        assert memoryview(ingot.to_device(source, "ref")).tolist() == [1, 2]


def test_numpy_shares_an_output_unless_asked_to_copy():
    y = ingot.compile(layer(), "ref").run({"x": layer_input()})["y"]
    assert np.shares_memory(np.asarray(y), np.from_dlpack(y))
    assert not np.shares_memory(np.array(y), np.asarray(y))
    assert not np.shares_memory(np.from_dlpack(y, copy=True), np.asarray(y))
    assert repr(y) == "<ingot.Tensor float32[5, 3] on cpu>"


def test_outputs_outlive_their_program_and_later_runs(target):
    program, x = ingot.compile(layer(), target), layer_input()
    first = np.asarray(program.run({"x": x})["y"])
    for seed in range(1, 4):
        program.run({"x": layer_input(seed=seed)})
    del program
    gc.collect()
    assert_layer_output(first, x)


def test_an_output_never_aliases_an_input(target):
    x = np.ones((2, 3), np.float32)
    y = ingot.compile(identity(np.float32), target).run({"x": x})["y"]
    x[...] = 7
    assert (np.asarray(y) == 1).all()


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
def test_a_run_lets_go_of_its_inputs(target, wrap):
    program, x = ingot.compile(layer(), target), layer_input()
    watcher = weakref.ref(x)
    for _ in range(3):
        program.run({"x": wrap(x)})
    del x
    assert watcher() is None


def test_sequences_are_lists_and_empty_optionals_are_none(target):
    text = """
    g (seq(float[n]) items, optional(float[2]) extra) => (seq(float[n]) longer, bool given) {
        zero = Constant <value = int64 {0}> ()
        first = SequenceAt (items, zero)
        longer = SequenceInsert (items, first)
        given = OptionalHasElement (extra)
    }
    """
    program = ingot.compile(parse_model(text, opset=18), target)
    assert [(each.is_sequence, each.is_optional) for each in program.inputs] == [(True, False), (False, True)]
    items = [np.float32([1, 2]), np.float32([3, 4])]
    for extra in (None, items[0]):
        outputs = program.run({"items": items, "extra": extra})
        assert [np.asarray(item).tolist() for item in outputs["longer"]] == [[1, 2], [3, 4], [1, 2]]
        assert np.asarray(outputs["given"]) == (extra is not None)


def test_out_is_written_in_place(target):
    program, x = ingot.compile(layer(), target), layer_input()
    for buffer in (np.empty((5, 3), np.float32), np.empty((3, 10), np.float32).T[::2]):
        y = program.run({"x": x}, out={"y": buffer})["y"]
        assert_layer_output(buffer, x)
        assert np.shares_memory(np.asarray(y), buffer)


def test_a_tensor_keeps_the_buffer_that_it_was_written_to():
    buffer, x = np.empty((5, 3), np.float32), layer_input()
    watcher = weakref.ref(buffer)
    y = ingot.compile(layer(), "ref").run({"x": x}, out={"y": buffer})["y"]
    del buffer
    assert_layer_output(watcher(), x)
    del y
    assert watcher() is None


@gpu_targets
def test_outputs_are_on_the_device_if_an_input_is(target):
    program, x = ingot.compile(layer(), target), layer_input()
    on_device = ingot.to_device(np.asfortranarray(x), target)
    for source in (on_device, OnlyDlpack(on_device)):
        y = program.run({"x": source})["y"]
        assert y.device == f"{target}:0"
        assert_layer_output(y.to_host(), x)
    assert_layer_output(np.from_dlpack(y, device="cpu"), x)
    with pytest.raises(ingot.InputError, match=rf"on {target}:0.*to_host"):
        np.asarray(y)


@gpu_targets
def test_device_buffers_may_move_between_replays(target):
    program = ingot.compile(layer(), target, shapes={"batch": 5})
    requests = [(x, ingot.to_device(x, target)) for x in (layer_input(seed=seed) for seed in range(4))]
    buffers = [ingot.to_device(np.zeros((5, 3), np.float32), target) for _ in requests]
    for (_, on_device), buffer in zip(requests, buffers, strict=True):
        program.run({"x": on_device}, out={"y": buffer})
    for (x, _), buffer in zip(requests, buffers, strict=True):
        assert_layer_output(buffer.to_host(), x)
    assert program.stats()["replays"] > 0


@gpu_targets
def test_queued_outputs_are_ready_when_read(target):
    program, x = ingot.compile(layer(), target), layer_input()
    source = OnlyDlpack(ingot.to_device(x, target))
    assert_layer_output(program.run({"x": source}, stream=0)["y"].to_host(), x)
    assert source.stream == (1 if target == "cuda" else 0)  # DLPack's names for the default stream.
