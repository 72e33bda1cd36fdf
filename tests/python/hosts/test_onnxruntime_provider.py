"""Ingot as a plugin of ONNX Runtime, against that runtime's own CPU provider."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as statuses
from packaging.version import Version

import ingot
from field_cases import CASES
from small_models import (
    assert_layer_output,
    layer,
    layer_input,
    onnxruntime_outputs,
    parse_model,
    relative_error,
)

on_gpus = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
but_the_simulator = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


def session_of(model, options, *, falls_back=False, config=None, weights=None):
    settings = onnxruntime.SessionOptions()
    for name, value in (weights or {}).items():
        settings.add_initializer(name, value)
    settings.intra_op_num_threads = 1
    for key, value in (
        {"session.disable_cpu_ep_fallback": str(int(not falls_back))} | (config or {})
    ).items():
        settings.add_session_config_entry(key, value)
    ingot.ort.add_provider(settings, options)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings, enable_fallback=False)


def assert_agrees(session, model, inputs, rtol=1e-4, atol=1e-5):
    for got, (name, wanted) in zip(
        session.run(None, inputs), onnxruntime_outputs(model, inputs).items(), strict=True
    ):
        assert (np.shape(got), np.asarray(got).dtype) == (np.shape(wanted), np.asarray(wanted).dtype), name
        if np.asarray(wanted).dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


@but_the_simulator
@pytest.mark.parametrize("name", CASES)
def test_field_cases(name, target, tmp_path):
    case, path = CASES[name](), tmp_path / "model.onnx"
    onnx.save(case.model, path, save_as_external_data=case.has_external_data, size_threshold=0)
    session = session_of(path, {"target": target, "precision": case.precision})
    for _ in range(2):
        assert_agrees(session, path, case.inputs, case.rtol, case.atol)


def with_machine_learning(text, weights=None):
    """A model that may use ai.onnx.ml, which Ingot lacks."""
    model = parse_model(text, weights)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return model


def split_model():
    text = """
    g (float[batch,4] x) => (float[batch,4] y) {
        a = Sin (x)
        b = MatMul (a, w)
        middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (b)
        side = Cos (a)
        c = MatMul (middle, w)
        y = Add (c, side)
    }
    """
    return with_machine_learning(text, {"w": layer_input(4, seed=3)})


@pytest.mark.parametrize("device_io", [False, True])
def test_a_model_is_split_around_a_node_that_ingot_lacks(target, device_io, tmp_path):
    options = {"target": target, "device_io": device_io, "dump": tmp_path}
    assert_agrees(session_of(split_model(), options, falls_back=True), split_model(), {"x": layer_input()})
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(statuses.Fail, match="fallback to CPU EP has been explicitly disabled"):
        session_of(split_model(), options)


SPLIT_CASES = {
    "a sequence across the gap": """
        g (float[batch,4] x) => (float[batch,4] y, seq(float[batch,4]) all) {
            a = Sin (x)
            first = SequenceConstruct (a)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (a)
            all = SequenceInsert (first, middle)
            y = Cos (middle)
        }""",
    "inside a loop": """
        g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {3}, float k = {0.5}> {
            a = Sin (x)
            y = Loop (turns, "", a) <body = body (int64 i, bool go, float[?,4] v)
                                                => (bool on, float[?,4] next) {
                on = Identity (go)
                b = Mul (v, k)
                c = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (b)
                next = Add (c, a)
            }>
        }""",
    "strings": """
        g (float[batch,4] x) => (float[batch,4] y) {
            a = Floor (x)
            words = Cast <to = 8> (a)
            b = Cast <to = 1> (words)
            y = Add (b, x)
        }""",
}


@pytest.mark.parametrize("name", SPLIT_CASES)
def test_awkward_splits(name, tmp_path):
    model = with_machine_learning(SPLIT_CASES[name])
    assert_agrees(
        session_of(model, {"target": "cpu", "dump": tmp_path}, falls_back=True), model, {"x": layer_input()}
    )
    assert len(list(tmp_path.iterdir())) >= 2


def test_stale_shapes_at_a_split_are_only_hints(target):
    model = split_model()
    for name in ("middle", "side"):
        model.graph.value_info.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 4])
        )
    session = session_of(model, {"target": target}, falls_back=True)
    for batch in (1, 3, 5, 1):
        assert_agrees(session, split_model(), {"x": layer_input(batch)})


def test_a_fixed_symbol_binds_only_the_models_inputs():
    model = with_machine_learning("""
        g (float[n,4] x) => (float[?,4] y) <float[n,4] middle> {
            twice = Concat <axis = 0> (x, x)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (twice)
            y = Concat <axis = 0> (middle, x)
        }""")
    session = session_of(model, {"target": "cpu", "shapes": {"n": 5}}, falls_back=True)
    assert_agrees(session, model, {"x": layer_input(5)})


def test_random_nodes_on_both_sides_of_a_split_draw_their_own_numbers():
    model = with_machine_learning("""
        g (float[n] x) => (float[n] first, float[n] second) {
            first = RandomNormalLike (x)
            middle = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (first)
            second = RandomNormalLike (middle)
        }""")
    session = session_of(model, {"target": "cpu", "seed": 0}, falls_back=True)
    first, second = session.run(None, {"x": np.zeros(10_000, np.float32)})
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_sessions_that_share_a_cached_program_repeat_random_numbers_only_with_a_seed(tmp_path):
    model = parse_model("g (float[8] x) => (float[8] y) { y = RandomNormalLike (x) }")

    def draw(**options):
        session = session_of(model, {"target": "cpu", "cache_dir": tmp_path} | options)
        return session.run(None, {"x": np.zeros(8, np.float32)})[0].tolist()

    assert draw() != draw()
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)


@pytest.mark.parametrize(
    ("kind", "codes"), [("INT4", [-8, 7, 1, -2, 3]), ("INT2", [-2, 1, 0, -1, 1]), ("UINT2", [3, 1, 0, 2, 3])]
)
def test_packed_weights(kind, codes):
    text = """g (float[5] x) => (float[5] y) <float step = {0.5}> {
        w = DequantizeLinear (codes, step)
        y = Mul (x, w)
    }"""
    model = parse_model(text, opset=25)
    model.graph.initializer.append(
        onnx.helper.make_tensor("codes", getattr(onnx.TensorProto, kind), [5], codes)
    )
    (y,) = session_of(model, {"target": "cpu"}).run(None, {"x": np.full(5, 2, np.float32)})
    assert y.tolist() == codes


def test_threads_share_a_session():
    session = session_of(layer(), {"target": "cpu"})

    def request(number):
        x = layer_input(1 + number % 7, number)
        assert_layer_output(session.run(None, {"x": x})[0], x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(request, range(100)))


def place_of(gpu):
    return {"device_type": "gpu", "device_id": 0, "vendor_id": 0x10DE if gpu == "cuda" else 0xFFFF}


def device_of(gpu):
    """For the calls behind those of IOBinding, which take no vendor."""
    kind = statuses.OrtDevice
    return kind(kind.gpu(), kind.default_memory(), place_of(gpu)["vendor_id"], 0)


def values_of(**arrays):
    """The caller must keep them for as long as a session uses them."""
    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in arrays.items()}


def with_weights(model, **arrays):
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(onnx.numpy_helper.from_array(arrays[tensor.name], tensor.name))
    return model


def product():
    text = (
        "g (float[batch,4] x) => (float[batch,4] y) <float[1] b = {1}> { p = MatMul (x, w) y = Sub (p, b) }"
    )
    return parse_model(text, {"w": layer_input(4, seed=3)})


def loop_of_products():
    text = """g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {2}> {
        y = Loop (turns, "", x) <body = body (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] next) {
            on = Identity (go)
            next = MatMul (v, w)
        }>
    }"""
    return parse_model(text, {"w": layer_input(4, seed=3)})


def split_loop():
    return with_machine_learning(SPLIT_CASES["inside a loop"])


def loop_with_its_own_weight():
    return parse_model("""g (float[batch,4] x) => (float[batch,4] y) <int64 turns = {2}> {
        y = Loop (turns, "", x) <body = body (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] next) {
            on = Identity (go)
            next = If (go) <then_branch = a () => (float[?,4] p) <float k = {2}> { p = Mul (v, k) },
                            else_branch = b () => (float[?,4] q) { q = Neg (v) }>
        }>
    }""")


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("make", [product, split_model, loop_of_products, split_loop])
def test_a_weight_of_the_session_replaces_the_models(target, make, drops):
    name, array = ("k", np.array(-3, np.float32)) if make is split_loop else ("w", layer_input(4, seed=4))
    weights, options = values_of(**{name: array}), {"target": target, "drop_initializers": drops}
    session = session_of(make(), options, falls_back=make in (split_model, split_loop), weights=weights)
    for batch in (5, 2):
        assert_agrees(session, with_weights(make(), **{name: array}), {"x": layer_input(batch)})
        array *= -0.5


def test_a_weight_that_starts_as_the_models_can_be_updated(target):
    weights = values_of(w=layer_input(4, seed=3))
    session = session_of(product(), {"target": target}, weights=weights)
    for seed in (3, 4, 5):
        w = layer_input(4, seed)
        weights["w"].update_inplace(w)
        assert_agrees(session, with_weights(product(), w=w), {"x": layer_input()})


def test_a_weight_inside_a_body_can_be_replaced(target):
    model, x, weights = loop_with_its_own_weight(), layer_input(), values_of(k=np.array(-3, np.float32))
    assert_agrees(session_of(model, {"target": target}), model, {"x": x})
    session = session_of(model, {"target": target}, falls_back=True, weights=weights)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x * 9, rtol=1e-6)


@on_gpus
def test_with_device_io_a_weight_on_the_host_is_an_error(target):
    weights = values_of(w=layer_input(4, seed=4))
    session = session_of(product(), {"target": target, "device_io": True}, weights=weights)
    for _ in range(2):
        with pytest.raises(statuses.InvalidArgument, match=r"replaces 'w'.*on the GPU"):
            session.run(None, {"x": layer_input()})


@on_gpus
def test_with_device_io_a_weight_of_the_session_lies_on_the_gpu(target):
    options, w = {"target": target, "device_io": True}, layer_input(4, seed=4)
    plain = session_of(product(), options)
    assert_agrees(plain, product(), {"x": layer_input()})
    # add_initializer takes only a value that does not own its memory, and a binding can make one.
    owner, binding = onnxruntime.OrtValue.ortvalue_from_numpy(w, **place_of(target)), plain.io_binding()
    binding._iobinding.bind_output("y", device_of(target), np.float32, w.shape, owner.data_ptr())
    weights = {"w": binding.get_outputs()[0]}
    session = session_of(product(), options, weights=weights)
    assert_agrees(session, with_weights(product(), w=w), {"x": layer_input()})


def test_one_cached_program_serves_every_value_of_a_weight(tmp_path):
    options, inputs = {"target": "cpu", "cache_dir": tmp_path}, {"x": layer_input()}
    for seed in (4, 5):
        w = layer_input(4, seed)
        weights = values_of(w=w)
        assert_agrees(session_of(product(), options, weights=weights), with_weights(product(), w=w), inputs)
        assert len(list(tmp_path.iterdir())) == 1
    for drops in (False, True):
        assert_agrees(session_of(product(), options | {"drop_initializers": drops}), product(), inputs)
    assert len(list(tmp_path.iterdir())) == 2


def write_context(model, path, weights=None):
    config = {"ep.context_enable": "1", "ep.context_file_path": str(path)}
    return session_of(model, {"target": "cpu"}, config=config, weights=weights)


@pytest.mark.parametrize(
    ("make", "name", "has_notes"),
    [(product, "w", True), (product, "w", False), (loop_with_its_own_weight, "k", True)],
)
def test_a_weight_that_is_compiled_into_a_context_model_cannot_be_replaced(make, name, has_notes, tmp_path):
    path = tmp_path / "context.onnx"
    write_context(make(), path)
    written = onnx.load(path)
    assert not written.graph.initializer
    if not has_notes:
        attributes = written.graph.node[0].attribute
        attributes.remove(next(each for each in attributes if each.name == "notes"))
        onnx.save(written, path)
    assert_agrees(session_of(path, {"target": "cpu"}), make(), {"x": layer_input()})
    weights = values_of(**{name: layer_input(4)})
    with pytest.raises((statuses.InvalidArgument, statuses.Fail), match=f"cannot replace '{name}'"):
        session_of(path, {"target": "cpu"}, weights=weights)


def test_a_context_model_takes_the_weights_that_its_session_replaced(tmp_path):
    path, w, inputs = tmp_path / "context.onnx", layer_input(4, seed=4), {"x": layer_input()}
    weights = values_of(w=w)
    assert_agrees(write_context(product(), path, weights), with_weights(product(), w=w), inputs)
    assert [each.name for each in onnx.load(path).graph.initializer] == ["w"]
    w *= 2
    assert_agrees(session_of(path, {"target": "cpu"}, weights=weights), with_weights(product(), w=w), inputs)
    with pytest.raises((statuses.InvalidArgument, statuses.Fail), match="session that replaced 'w'"):
        session_of(path, {"target": "cpu"})


def run_bound(session, x, output_shape, gpu):
    place = place_of(gpu)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type(output_shape, np.float32, **place)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(x, **place))
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    return y.numpy()


def log_of(script, **variables):
    """Runs a script that can use this module's names."""
    environment = os.environ | variables | {"INGOT_LOG": "debug", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"from test_onnxruntime_provider import *\n{script}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def counters_after(script, **variables):
    """Those of each of the script's subgraphs."""
    lines = [line for line in log_of(script, **variables).splitlines() if "ends with" in line]
    return [{name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", line)} for line in lines]


@on_gpus
@pytest.mark.parametrize("options", [{"device_io": False}, {"device_io": True}, {"target": "cpu"}], ids=str)
def test_io_binding(target, options):
    session = session_of(layer(), {"target": target} | options)
    assert_layer_output(run_bound(session, layer_input(), [5, 3], target), layer_input())


SCALE = "ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]>"
MAKERS_OF_THE_OUTPUT = {
    "Ingot": f"a = {SCALE} (x) y = Sin (a)",
    "Ingot, for the CPU too": f"y = Sin (x) z = {SCALE} (y)",
    "the CPU": f"a = Sin (x) y = {SCALE} (a)",
    "the CPU alone": f"y = {SCALE} (x)",
}


def check_bound_outputs(gpu, options):
    for nodes in MAKERS_OF_THE_OUTPUT.values():
        outputs = "float[5,4] y" + (", float[5,4] z" if "z =" in nodes else "")
        model, x = with_machine_learning(f"g (float[5,4] x) => ({outputs}) {{ {nodes} }}"), layer_input()
        y = run_bound(session_of(model, {"target": gpu} | options, falls_back=True), x, [5, 4], gpu)
        assert relative_error(y, onnxruntime_outputs(model, {"x": x})["y"]) < 1e-5, nodes


@on_gpus
@pytest.mark.parametrize("options", [{"device_io": False}, {"device_io": True}, {"target": "cpu"}], ids=str)
def test_an_output_of_a_split_model_can_be_bound_on_the_gpu(target, options):
    """The host can reach the simulator's memory, so there only the copies show that it did not."""
    log = log_of(f"check_bound_outputs({target!r}, {options!r})")
    if not options.get("device_io"):  # For each model, x and y.
        assert log.count("had 80 bytes copied to the GPU") == 2 * len(MAKERS_OF_THE_OUTPUT)


@on_gpus
def test_an_output_that_is_bound_to_the_gpu_without_a_buffer_gets_one_there(target):
    session = session_of(layer(), {"target": target})
    binding = session.io_binding()
    binding.bind_cpu_input("x", layer_input())
    binding._iobinding.bind_output("y", device_of(target))
    session.run_with_iobinding(binding)
    (y,) = binding.get_outputs()
    assert y.device_name() != "cpu"
    assert_layer_output(y.numpy(), layer_input())


@on_gpus
def test_tensors_are_taken_where_they_lie(target):
    """The host can reach the simulator's memory, so there only the counts of transfers show a mix-up."""
    (bound,) = counters_after(f"""
model = parse_model("g (float[300,300] x) => (float[300,300] y) {{ y = Neg (x) }}")
session, x = session_of(model, {{"target": "{target}", "device_io": True}}), np.ones((300, 300), np.float32)
np.testing.assert_array_equal(run_bound(session, x, x.shape, "{target}"), -x)
del session
""")
    assert (bound["uploads"], bound["downloads"]) == (0, 0)
    split = counters_after(f"""
session = session_of(split_model(), {{"target": "{target}", "device_io": True}}, falls_back=True)
assert_agrees(session, split_model(), {{"x": layer_input()}})
del session
""")
    assert sorted(each["uploads"] for each in split) == [0, 1]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
def test_io_binding_of_pytorchs_tensors(target):
    torch = pytest.importorskip("torch", reason="PyTorch is installed by ./dev test --frameworks")
    session = session_of(layer(), {"target": target, "device_io": True})
    x, y = torch.from_numpy(layer_input()).cuda(), torch.empty(5, 3, device="cuda")
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    session.run_with_iobinding(binding)
    assert_layer_output(y.cpu(), layer_input())


@on_gpus
def test_the_first_request_of_each_session_equals_the_later_ones(target):
    script = f"""
text = '''g (float[batch,4] x, float[batch,3] b) => (float[batch,3] y, float[batch,3] z) {{
    product = MatMul (x, w)
    y = Add (product, b)
    z = Softmax (y)
}}'''
model = parse_model(text, {{"w": layer_input(4)[:, :3].copy()}})
options = {{"target": "{target}", "migraphx_hip_graph_enable": 1, "migraphx_max_dynamic_batch": 8}}
for seed in range(2):
    session = session_of(model, options)
    inputs = {{"x": layer_input(3, seed), "b": layer_input(3, 9)[:, :3].copy()}}
    first = session.run(None, inputs)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, inputs), first)
    assert_agrees(session, model, inputs)
    del session
"""
    counts = counters_after(script, ORT_MIGRAPHX_COALESCE_IO="1", ORT_MIGRAPHX_VERIFY_HIP_GRAPH="1")
    assert [(each["padded"], each["uploads"], each["replays"] >= 4) for each in counts] == [(5, 5, True)] * 2


@pytest.mark.parametrize("embeds", ["0", "1"])
def test_a_context_model_needs_no_source(embeds, tmp_path):
    path = tmp_path / "made" / "context.onnx"
    path.parent.mkdir()
    config = {"ep.context_enable": "1", "ep.context_file_path": str(path), "ep.context_embed_mode": embeds}
    session_of(split_model(), {"target": "cpu"}, falls_back=True, config=config)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["EPContext", "Scaler", "EPContext"]
    assert len(list(path.parent.glob("*.ingot"))) == (2 if embeds == "0" else 0)
    path = path.parent.rename(tmp_path / "moved") / path.name
    assert_agrees(session_of(path, {"target": "cpu"}, falls_back=True), split_model(), {"x": layer_input()})


CONTEXT_CASES = {
    "a weight that is an input too": "g (float[n,4] x, float[4,4] w) => (float[n,4] y) { y = MatMul (x, w) }",
    "an input that is folded on loading": """
        g (float[n,4] x) => (float[n,4] y) {
            words = Cast <to = 8> (w)
            v = Cast <to = 1> (words)
            y = MatMul (x, v)
        }""",
    "inputs that are merged on loading": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            words = Cast <to = 8> (v)
            a = Cast <to = 1> (words)
            b = Cast <to = 1> (words)
            y = Mul (a, b)
        }""",
    "a weight in a branch that Ingot has part of": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            top = ReduceMax <keepdims = 0> (v)
            low = ReduceMin <keepdims = 0> (v)
            varies = Greater (top, low)
            y = If (varies) <then_branch = a () => (float[n,4] scaled) <float[4] k = {1, 2, 3, 4}> {
                product = Mul (v, k)
                scaled = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (product)
            }, else_branch = b () => (float[n,4] sine) { sine = Sin (x) }>
        }""",
    "a node that nothing reads": """
        g (float[n,4] x) => (float[n,4] y) {
            v = MatMul (x, w)
            y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]> (v)
            unread = Sin (y)
        }""",
}


@pytest.mark.parametrize("name", CONTEXT_CASES)
def test_awkward_context_models(name):
    if "branch" in name and Version(onnxruntime.__version__) < Version("1.31"):
        pytest.skip("before 1.31, ONNX Runtime loses the type of a value that only a branch reads")
    model = with_machine_learning(CONTEXT_CASES[name], {"w": layer_input(4, seed=3)})
    settings = onnxruntime.SessionOptions()
    ingot.ort.add_provider(settings, {"target": "cpu"})
    compiler = onnxruntime.ModelCompiler(
        settings, model.SerializeToString(), embed_compiled_data_into_model=True
    )
    written = compiler.compile_to_bytes()
    assert "EPContext" in [node.op_type for node in onnx.load_from_string(written).graph.node]
    assert_agrees(session_of(written, {"target": "cpu"}, falls_back=True), model, {"x": layer_input()})


@pytest.mark.parametrize(
    ("name", "message"), [("../other.ingot", "not in the model's folder"), (None, "damaged|truncated")]
)
def test_a_bad_context_is_an_error(name, message, tmp_path):
    path = tmp_path / "context.onnx"
    session_of(
        layer(), {"target": "cpu"}, config={"ep.context_enable": "1", "ep.context_file_path": str(path)}
    )
    model = onnx.load(path)
    (reference,) = (each for each in model.graph.node[0].attribute if each.name == "ep_cache_context")
    saved = tmp_path / reference.s.decode()
    saved.write_bytes(saved.read_bytes()[:-9])
    reference.s = name.encode() if name else reference.s
    onnx.save(model, path)
    with pytest.raises((statuses.InvalidGraph, statuses.Fail), match=message):
        session_of(path, {"target": "cpu"})


def test_the_cache_folder(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", str(tmp_path))

    def request(**options):
        assert_layer_output(
            session_of(layer(), {"target": "cpu"} | options).run(None, {"x": layer_input()})[0], layer_input()
        )
        return {file.name: file.stat().st_ino for file in tmp_path.iterdir()}

    first = request()
    assert len(first) == 1
    assert request() == first
    assert request(force_recompile=True) != first
    (tmp_path / next(iter(first))).write_bytes(b"damaged")
    assert len(request()) == 1
    assert "compiling again" in capfd.readouterr().err
    assert len(request(migraphx_exhaustive_tune=True)) == 2


def convolutions():
    random = np.random.default_rng(0)
    text = """g (float[1,8,6,6] x) => (float[1,8,2,2] y) {
        a = Conv (x, w)
        b = Relu (a)
        y = Conv (b, w)
    }"""
    x = random.normal(size=(1, 8, 6, 6)).astype(np.float32)
    return parse_model(text, {"w": random.normal(0, 0.2, (8, 8, 3, 3)).astype(np.float32)}), x


def write_table(kind, ranges, folder):
    if kind == "tensorrt":
        lines = [f"{name}: {np.float32(most / 127).view(np.uint32):08x}" for name, most in ranges.items()]
        (folder / "table").write_text("TRT-8601-EntropyCalibration2\r" + "\r\n".join(lines) + "\n")
        return "table"
    from onnxruntime.quantization import calibrate, write_calibration_table

    data = {name: (np.float32([-most]), np.float32([most])) for name, most in ranges.items()}
    write_calibration_table(calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, data), str(folder))
    return "calibration.flatbuffers"


@pytest.mark.parametrize(
    ("kind", "precision", "bound"), [("flatbuffers", "int8", 0.03), ("tensorrt", "fp8", 0.1)]
)
def test_calibration_tables(kind, precision, bound, tmp_path, monkeypatch):
    model, x = convolutions()
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_PATH", str(tmp_path))

    def error(ranges):
        table = write_table(kind, ranges, tmp_path)
        options = {
            "target": "cpu",
            f"migraphx_{precision}_enable": True,
            "migraphx_int8_calibration_table_name": table,
        }
        return relative_error(session_of(model, options).run(None, {"x": x})[0], expected)

    assert 1e-3 < error({"x": 4, "b": 6}) < bound
    assert error({"x": 4, "b": 0.5}) > 0.3


def test_variables_override_migraphxs_keys_but_not_ingots(monkeypatch):
    model, x = convolutions()
    expected = onnxruntime_outputs(model, {"x": x})["y"]

    def is_narrow(**options):
        return (
            relative_error(session_of(model, {"target": "cpu"} | options).run(None, {"x": x})[0], expected)
            > 1e-5
        )

    assert is_narrow(migraphx_bf16_enable=True)
    monkeypatch.setenv("ORT_MIGRAPHX_BF16_ENABLE", "1")
    assert is_narrow(migraphx_bf16_enable=False)
    assert not is_narrow(precision="fp32")


def test_other_migraphx_keys_are_ignored_with_a_warning(capfd):
    session_of(layer(), {"target": "cpu", "migraphx_mem_limit": 1 << 30})
    assert capfd.readouterr().err.count("migraphx_mem_limit means nothing to Ingot") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp61": 1}, "no option 'fp61'.*precision.*fp16_enable"),
        ({"migraphx_fp16_enable": "maybe"}, "migraphx_fp16_enable is 'maybe'"),
        ({"fp16_enable": 1, "bf16_enable": 1}, "both on"),
        ({"batch_buckets": [1, "x"]}, "batch_buckets has 'x'"),
        ({"target": "abacus"}, "abacus"),
        ({"precision": "int8", "calibration_table": __file__}, "damaged"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ingot.OptionError, match=message):
        ingot.ort.add_provider(onnxruntime.SessionOptions(), options)


def test_errors_become_statuses(target):
    model = parse_model("g (float[n] x, int64[1] i) => (float[1] y) { [pick] y = Gather (x, i) }")
    session, x = session_of(model, {"target": target, "shapes": {"n": 3}}), np.arange(3, dtype=np.float32)
    with pytest.raises(statuses.InvalidArgument, match=r"Ingot.*pick"):
        session.run(None, {"x": x, "i": np.array([3])})
    with pytest.raises(statuses.InvalidArgument, match="size 2, not 3"):
        session.run(None, {"x": x[:2], "i": np.array([0])})
    assert session.run(None, {"x": x, "i": np.array([2])})[0] == 2
    with pytest.raises(
        (statuses.InvalidArgument, statuses.Fail), match=r"needs calibration.*calibration_table"
    ):
        session_of(convolutions()[0], {"target": target, "precision": "int8"})
