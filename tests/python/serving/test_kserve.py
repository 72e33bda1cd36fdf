"""Triton's own clients, against one real server."""

import os
import queue
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ingot
from server_support import ENDLESS, infer_body, lookup, mixer, serving, spinner, summer, wait_until
from small_models import (
    assert_layer_output,
    identity,
    layer,
    layer_input,
    onnxruntime_outputs,
    parse_model,
)

grpc = pytest.importorskip("tritonclient.grpc")
http = pytest.importorskip("tritonclient.http")
utils = pytest.importorskip("tritonclient.utils")
Refused = utils.InferenceServerException

TYPES = ["bool", "uint8", "int16", "int64", "uint64", "float16", "float64", "bfloat16"]
HOUR = "max_queue_delay_microseconds: 3600000000"
STATE = 'state [{ input_name: "past" output_name: "present" }]'
REPOSITORY = {
    "joined": (
        layer(),
        """\ufeffname: "joined"\r\nplatform: "onnxruntime_onnx"\r\nmax_batch_size: 4  # rows\r
        input [{ name: "x" data_type: TYPE_FP32 dims: [ 4 ] }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" }]
        instance_group [{ count: 1 kind: KIND_CPU }]
        dynamic_batching { """
        + HOUR
        + " }",
    ),
    "mixer": (mixer(), f"max_batch_size: 4 dynamic_batching {{ {HOUR} }}"),
    "lookup": (
        lookup(),
        """max_batch_size: 3
        input [{ name: "i" data_type: TYPE_INT64 dims: [ 1 ] reshape: { shape: [] } }]
        output [{ name: "y" data_type: TYPE_FP32 dims: [ 1 ] reshape: { shape: [] } }]
        dynamic_batching { """
        + HOUR
        + " }",
    ),
    "summer": (summer(), f"sequence_batching {{ max_sequence_idle_microseconds: 600000000 {STATE} }}"),
    "forgetful": (summer(), f"sequence_batching {{ max_sequence_idle_microseconds: 1000 {STATE} }}"),
    "growing": (
        parse_model("""g (float[1] x, float[1] first, float[length] past) => (y, present) {
            sum = Add(x, first) present = Concat<axis = 0>(past, sum) y = Identity(present) }"""),
        f"""sequence_batching {{ {STATE} control_input [{{ name: "first"
            control [{{ kind: CONTROL_SEQUENCE_START fp32_false_true: [ 0, 100 ] }}] }}] }}""",
    ),
    "counter": (spinner(), "sequence_batching {}"),
    "versions": (layer(), "version_policy { all {} }"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (model, config) in REPOSITORY.items():
        (folder / "repository" / name / "2").mkdir(parents=True)
        onnx.save(model, folder / "repository" / name / "2" / "model.onnx")
        (folder / "repository" / name / "config.pbtxt").write_text(config)
    (folder / "repository/joined/labels.txt").write_text("cat\r\ndog\r\nfox\r\n")
    (folder / "repository/versions/10").mkdir()
    onnx.save(mixer(), folder / "repository/versions/10/model.onnx")
    files = {"layer": layer()}
    files |= {name: identity(getattr(ml_dtypes, name, name)) for name in TYPES}
    for name, model in files.items():
        onnx.save(model, folder / f"{name}.onnx")
    ingot.compile(layer(), "ref").save(folder / "saved.ingot")
    words = [folder / "repository", folder / "saved.ingot", f"other={folder}/layer.onnx"]
    with serving(*words, *(folder / f"{name}.onnx" for name in files), "--cpu", "--tune", "none") as server:
        yield server


class Client:
    """Either of tritonclient's."""

    def __init__(self, library, server):
        self.library, self._address = library, server.grpc if library is grpc else server.http

    def connect(self):
        return self.library.InferenceServerClient(self._address)

    def inputs(self, arrays, **options):
        made = []
        for name, array in arrays.items():
            made.append(
                self.library.InferInput(name, list(array.shape), utils.np_to_triton_dtype(array.dtype))
            )
            made[-1].set_data_from_numpy(array, **options)
        return made

    def infer(self, model, arrays, output="y", **options):
        with self.connect() as client:
            return client.infer(model, self.inputs(arrays), **options).as_numpy(output)

    def ask(self, question, *arguments):
        with self.connect() as client:
            answer = getattr(client, question)(
                *arguments, **({"as_json": True} if self.library is grpc else {})
            )
            return answer.get("config", answer)

    def at_once(self, model, requests):
        def attempt(arrays):
            try:
                return self.infer(model, arrays)
            except Refused as error:
                return error

        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(attempt, requests))

    def batches(self, model):
        (stats,) = self.ask("get_inference_statistics", model)["model_stats"]
        return {
            int(each["batch_size"]): int(each["compute_infer"]["count"])
            for each in stats.get("batch_stats", ())
        }


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    return Client({"http": http, "grpc": grpc}[request.param], server)


def test_health_and_metadata(client):
    with client.connect() as triton:
        assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("layer")
        assert not triton.is_model_ready("absent") and not triton.is_model_ready("layer", "2")
        assert "saved" in str(triton.get_model_repository_index())
        with pytest.raises(Refused):
            triton.load_model("layer")
    assert "binary_tensor_data" in client.ask("get_server_metadata")["extensions"]
    (x,) = client.ask("get_model_metadata", "layer")["inputs"]
    assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 4])
    config = client.ask("get_model_config", "joined")
    assert config["max_batch_size"] == 4 and list(map(int, config["input"][0]["dims"])) == [4]
    assert int(config["dynamic_batching"]["max_queue_delay_microseconds"]) == 3600_000_000
    assert "dynamic_batching" not in client.ask("get_model_config", "mixer")


@pytest.mark.parametrize("model", ["layer", "other", "saved"])
def test_answers_are_right(client, model):
    for rows in (1, 5, 100, 50_000, 0):
        assert_layer_output(client.infer(model, {"x": layer_input(rows)}), layer_input(rows))


def test_large_answers_to_many_clients_are_whole(server):
    """Some fit a socket's buffer and some do not. Requests without a body keep the server busy."""
    client = Client(http, server)
    busy = [server.send("/v2/models/layer/infer", b"", {"Content-Length": "1"}) for _ in range(4)]

    def ask(seed):
        with client.connect() as triton:
            for columns in (20_000, 1_000_000, 3, 50_000):
                x = np.arange(seed, seed + columns)[None]
                np.testing.assert_array_equal(triton.infer("int64", client.inputs({"x": x})).as_numpy("y"), x)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(ask, range(3)))
    for connection in busy:
        connection.close()


@pytest.mark.parametrize("name", TYPES)
def test_each_type_comes_back_exactly(client, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    edges = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else [np.nan, -np.inf]
    x = np.array([[0, 1, 3], [*edges, 1]], dtype)
    assert client.infer(name, {"x": x}).tobytes() == x.tobytes()
    if client.library is http and name != "bfloat16":
        with client.connect() as triton:
            wanted = [http.InferRequestedOutput("y", binary_data=False)]
            result = triton.infer(
                name, client.inputs({"x": x}, binary_data=False), outputs=wanted, request_id="é"
            )
        np.testing.assert_array_equal(result.as_numpy("y"), x, strict=True)
        assert result.get_response()["id"] == "é"


def test_compression(client):
    name = "request_compression_algorithm" if client.library is http else "compression_algorithm"
    for algorithm in ("gzip", "deflate"):
        assert_layer_output(client.infer("layer", {"x": layer_input()}, **{name: algorithm}), layer_input())


def test_grpc_takes_typed_contents(server):
    import grpc as rpc

    request = grpc.service_pb2.ModelInferRequest(model_name="layer")
    request.inputs.add(name="x", datatype="FP32", shape=[5, 4]).contents.fp32_contents.extend(
        layer_input().flat
    )
    with rpc.insecure_channel(server.grpc) as channel:
        response = grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
        with pytest.raises(rpc.RpcError, match="INVALID_ARGUMENT"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    assert_layer_output(grpc.InferResult(response).as_numpy("y"), layer_input())


def test_the_config_gives_the_batches(client, server):
    before, requests = client.batches("joined").get(4, 0), [{"x": layer_input(1, seed)} for seed in range(8)]
    for request, y in zip(requests, client.at_once("joined", requests), strict=True):
        assert_layer_output(y, request["x"])
    assert client.batches("joined") == {4: before + 2}
    assert server.metric("ingot_batch_size_sum", "joined") == 4 * (before + 2)
    for name in ("queue_duration", "request_duration"):
        assert server.metric(f"ingot_{name}_seconds_count", "joined") >= 8
    with pytest.raises(Refused, match="5 rows, but max_batch_size is 4"):
        client.infer("joined", {"x": layer_input(5)})


def test_a_model_that_mixes_its_rows_is_never_batched(client):
    requests = [{"x": layer_input(2, seed)} for seed in range(6)]
    for request, y in zip(requests, client.at_once("mixer", requests), strict=True):
        np.testing.assert_allclose(y, onnxruntime_outputs(mixer(), request)["y"], rtol=1e-5)
    assert list(client.batches("mixer")) == [2]


def test_a_bad_request_spares_its_batch(client):
    first, bad, last = client.at_once("lookup", [{"i": np.int64([[i]])} for i in (0, 3, 2)])
    assert (first.tolist(), last.tolist()) == ([[10]], [[12]])
    assert isinstance(bad, Refused) and "index" in str(bad)


def test_versions(client):
    assert client.ask("get_model_metadata", "versions")["versions"] == ["2", "10"]
    assert client.infer("versions", {"x": layer_input()}).shape == (5, 4)
    assert_layer_output(client.infer("versions", {"x": layer_input()}, model_version="2"), layer_input())


def test_classification(client):
    wanted = [client.library.InferRequestedOutput("y", class_count=2)]
    x = layer_input(4)
    y = onnxruntime_outputs(layer(), {"x": x})["y"]
    for row, texts in zip(y, client.infer("joined", {"x": x}, outputs=wanted), strict=True):
        value, index, label = texts[0].decode().split(":")
        assert (int(index), label, len(texts)) == (row.argmax(), ["cat", "dog", "fox"][row.argmax()], 2)
        assert float(value) == pytest.approx(row.max(), abs=1e-5)


def test_each_sequence_has_a_state(client, server):
    def add(sequence, x, model="summer", **flags):
        return client.infer(model, {"x": np.float32([[x, 0]])}, sequence_id=sequence, **flags)[0, 0]

    assert [add(1, 5, sequence_start=True), add("b", 7, sequence_start=True), add(1, 1), add("b", 1)] == [
        5,
        7,
        6,
        8,
    ]
    with pytest.raises(Refused, match="axis"):
        client.infer("summer", {"x": layer_input()}, sequence_id=1)
    assert [add(1, 1, sequence_end=True), add("b", 2, sequence_start=True, sequence_end=True)] == [7, 2]
    for sequence, cause in ((1, "sequence_start"), (0, "needs a sequence_id")):
        with pytest.raises(Refused, match=cause):
            add(sequence, 1)
    add(9, 1, "forgetful", sequence_start=True)
    wait_until(lambda: server.metric("ingot_sequences", "forgetful") == 0)
    with pytest.raises(Refused, match="expired"):
        add(9, 1, "forgetful")


def test_the_wait_for_a_turn_in_a_sequence_is_limited(server):
    def body(n, **parameters):
        return infer_body(n=np.array(n)) | {"parameters": {"sequence_id": 1} | parameters}

    endless = server.send("/v2/models/counter/infer", body(ENDLESS, sequence_start=True))
    wait_until(lambda: server.metric("ingot_sequences", "counter") == 1)
    status, answer = server.call("/v2/models/counter/infer", body(1, timeout=1000))
    assert status == 503 and "limit of 0.001 s" in answer["error"]
    endless.close()
    wait_until(lambda: server.metric("ingot_sequences", "counter") == 0)


def test_a_stream_keeps_its_order_and_outlives_an_error(server):
    client, results = Client(grpc, server), queue.Queue()
    with client.connect() as triton:
        triton.start_stream(lambda result, error: results.put(error or result.as_numpy("y").tolist()))
        for i in range(20):
            inputs = client.inputs({"x": np.float32([i] * (2 if i == 10 else 1))})
            triton.async_stream_infer(
                "growing", inputs, sequence_id=4, sequence_start=i == 0, sequence_end=i == 19
            )
        answers = [results.get(timeout=120) for _ in range(20)]
    assert isinstance(answers[10], Refused)
    assert answers[-1] == [100, *range(1, 10), *range(11, 20)]


def changed(**fields):
    return {"inputs": [infer_body(x=layer_input(1))["inputs"][0] | fields]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe{\x00", "not valid JSON"),
        (b'{"a":"]]]\\"", "inputs":' + b"[" * 100_000, "nested more than 64"),
        ([], "Expected `object`"),
        ({"inputs": []}, "missing"),
        ({"inputs": changed()["inputs"] * 2}, "twice"),
        (changed() | {"outputs": [{"name": "z"}]}, "no output 'z'"),
        (changed() | {"parameters": {"timeout": "soon"}}, "timeout"),
        (changed(name="\ud800"), "."),
        (changed(datatype="BYTES"), "datatype"),
        (changed(datatype="FP64"), "float32"),
        (changed(shape=[2, 4]), "its data has"),
        (changed(shape=[-1, -4]), "negative"),
        (changed(shape=[0, 2**40], data=[]), "limited"),
        (changed(shape=[1] * 40), "40 axes"),
        (changed(data=[1, 2, "3", 4]), "must hold numbers"),
        (changed(data=[[1, 2, 3], [4]]), "equal lengths"),
        (changed(data=[1e39] * 4), "float32 cannot"),
        (changed(datatype="INT8", data=[1, 2, 3, 300]), "int8 cannot"),
        (changed(datatype="INT64", data=[1, 2, 3, 0.5]), "int64 cannot"),
        (changed(data=None, parameters={"binary_data_size": 16}), "0 bytes are left"),
        (changed(parameters={"shared_memory_region": "a"}), "shared memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_request_is_told_why(server, body, cause):
    status, answer = server.call("/v2/models/layer/infer", body)
    assert status == 400 and re.search(cause, answer["error"])


def test_a_name_is_never_a_path(server, tmp_path):
    onnx.save(layer(), tmp_path / "new.onnx")
    for name in (tmp_path / "new.onnx", "../layer", "..%2Flayer"):
        assert server.call(f"/v2/models/{name}/infer", infer_body(x=layer_input()))[0] == 404
        assert server.call(f"/v2/repository/models/{name}/load", {})[0] == 400


@pytest.mark.parametrize(("protocol", "model"), [("http", "layer"), ("grpc", "layer"), ("grpc", "summer")])
def test_perf_analyzer_runs_unmodified(server, tmp_path, pytestconfig, protocol, model):
    home = Path(sys.prefix) / "perf_analyzer"
    if not home.exists() and not pytestconfig.getoption("--frameworks"):
        pytest.skip("perf_analyzer is installed by ./dev test --frameworks")
    before = server.metric("ingot_requests_total", model, outcome="success")
    words = ["-m", model, "-i", protocol, "-u", getattr(server, protocol), "--concurrency-range", "2"]
    # A fixed count, since its usual search for a stable rate depends on the machine's load.
    words += ["--request-count", "100", "-f", tmp_path / "report.csv"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(home / "nvidia/cuda_runtime/lib")}
    done = subprocess.run(
        [home / "bin/perf_analyzer", *words], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Successful request count" in done.stdout, done.stdout + done.stderr
    assert "Server Queue" in (tmp_path / "report.csv").read_text()
    assert server.metric("ingot_requests_total", model, outcome="success") >= before + 100
