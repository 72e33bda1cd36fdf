"""The command, who may call it, its limits, and how it starts and stops."""

import gzip
import json
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import ingot
from server_support import (
    ENDLESS,
    answer_of,
    command_for,
    infer_body,
    running,
    serving,
    spinner,
    summer,
    wait_until,
)
from small_models import assert_layer_output, layer, layer_input

triton = pytest.importorskip("tritonclient.grpc")
pytest.importorskip("uvicorn")
from ingot.serve import Access, Application, _command, _sources  # noqa: E402
from ingot.serve._flags import parse_flags  # noqa: E402

KEY = {"authorization": "Bearer sesame"}
LAYER, SPINNER = "/v2/models/layer/infer", "/v2/models/spinner/infer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model in (layer, spinner, summer):
        onnx.save(model(), folder / f"{model.__name__}.onnx")
    ingot.compile(summer(), "cpu", state={"past": "present"}).save(folder / "summer.ingot")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    files = [folder / name for name in ("layer.onnx", "spinner.onnx", "summer.ingot")]
    limits = {
        "body-size": 10_000,
        "pending-bytes": 15_000,
        "queue-size": 1,
        "queue-time": 3600,
        "sequences": 1,
    }
    flags = [f"--max-{name}={value}" for name, value in limits.items()]
    with serving(*files, "--cpu", "--allow-host", "Models.example", *flags, INGOT_API_KEY="sesame") as server:
        server.headers = KEY
        yield server


def spin(n):
    return infer_body(n=np.array(n))


def test_the_key_is_needed_for_all_but_health(server):
    for path, body in (
        (LAYER, infer_body(x=layer_input())),
        ("/metrics", None),
        ("/v1/models", None),
        ("/v2", None),
    ):
        assert server.call(path, body)[0] == 200
        for wrong in ("", "Bearer sesam", "sesame", "Bearer sésame"):
            assert server.call(path, body, {"authorization": wrong})[0] == 401
    assert server.call("/v2/health/ready", None, {"authorization": ""})[0] == 200
    with triton.InferenceServerClient(server.grpc) as client:
        assert client.is_server_ready() and client.is_model_ready("layer", headers=KEY)
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("layer", [])


def test_run_takes_the_key_from_the_environment_too():
    script = "import ingot; ingot.serve.run({}, port=0, grpc_port=None)"
    with running([sys.executable, "-c", script], INGOT_API_KEY="sesame") as server:
        assert [server.call("/v2", None, headers)[0] for headers in ({}, KEY)] == [401, 200]


def test_other_hosts_and_origins_are_refused(server):
    for host in ("localhost:1", "[::1]:80", "127.0.0.1", "models.example:8000"):
        assert server.call("/v2", None, {"Host": host, "Origin": f"http://{host}"})[0] == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1", ""):
        assert server.call("/v2", None, {"Host": host})[0] == 403
    for origin in ("http://other.example", "null", "http://127.0.0.1:1"):
        assert server.call(LAYER, infer_body(x=layer_input()), {"Origin": origin})[0] == 403
    Access(any_address=True).check_host({b"host": b"192.0.2.1:8000"})


def raw(server, data):
    """The server's error, or nothing if it closes the connection without one."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        connection.sendall(data)
        answer = b""
        while b"}" not in answer and (more := connection.recv(4096)):
            answer += more
        return answer


HEAD = f"POST {LAYER} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer sesame\r\n".encode()


def test_an_unknown_path_is_told_the_endpoints(server):
    status, answer = server.call("/chat/completions", {})
    assert status == 404 and "/v1/chat/completions" in answer["error"]


def test_sizes_are_limited(server):
    assert raw(server, HEAD + b"content-length: 1000000000000\r\n\r\n").startswith(b"HTTP/1.1 413")
    chunks = b"transfer-encoding: chunked\r\n\r\n" + (b"1000\r\n" + b" " * 0x1000 + b"\r\n") * 3
    assert raw(server, HEAD + chunks).startswith(b"HTTP/1.1 413")
    assert server.call(LAYER, gzip.compress(b" " * 5_000_000), {"Content-Encoding": "gzip"})[0] == 413
    assert raw(server, HEAD + b"x: " + b"a" * 66_000).startswith(b"HTTP/1.1 431")
    assert raw(server, b"\x16\x03\x01 no HTTP").startswith(b"HTTP/1.1 400")
    assert (server.call("/nothing")[0], server.call("/v2/health/live", {})[0]) == (404, 405)
    with triton.InferenceServerClient(server.grpc) as client:
        x = triton.InferInput("x", [1000, 4], "FP32").set_data_from_numpy(layer_input(1000))
        with pytest.raises(triton.InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.infer("layer", [x], headers=KEY)


def test_bodies_in_flight_are_limited_together(server):
    padded = infer_body(x=layer_input()) | {"id": "a" * 8000}
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        slow.sendall(HEAD + b"content-length: 9999\r\n\r\n" + b" " * 9000)
        wait_until(lambda: server.call(LAYER, padded)[0] == 503)
    wait_until(lambda: server.call(LAYER, padded)[0] == 200)


def test_a_full_queue_refuses_and_a_client_that_leaves_cancels_its_work(server):
    def count(outcome):
        return server.metric("ingot_requests_total", "spinner", outcome=outcome)

    # One runs and one waits, or is refused if the first has yet to start. The third finds no room.
    endless = [server.send(SPINNER, spin(ENDLESS)) for _ in range(3)]
    wait_until(lambda: count("refused") > 0)
    for connection in endless:
        connection.close()
    wait_until(lambda: count("refused") + count("cancelled") == 3)
    assert server.call(SPINNER, spin(3))[1]["outputs"][0]["data"] == [3]

    with triton.InferenceServerClient(server.grpc) as client:
        n = triton.InferInput("n", [], "INT64").set_data_from_numpy(np.array(ENDLESS))
        with pytest.raises(triton.InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("spinner", [n], headers=KEY, client_timeout=0.2)
    assert wait_until(lambda: server.call(SPINNER, spin(4))[1].get("outputs"))[0]["data"] == [4]


@pytest.mark.parametrize("pause", [0, 0.2])
def test_a_client_that_leaves_cancels_its_pipelined_work(server, pause):
    def request(n):
        body = json.dumps(spin(n)).encode()
        return HEAD.replace(b"layer", b"spinner") + b"content-length: %d\r\n\r\n%b" % (len(body), body)

    def cancelled():
        return server.metric("ingot_requests_total", "spinner", outcome="cancelled")

    before = cancelled()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(request(ENDLESS))
        time.sleep(pause)  # After it, the server has stopped reading when the client leaves.
        connection.sendall(request(1))
    wait_until(lambda: cancelled() > before)
    assert wait_until(lambda: server.call(SPINNER, spin(4))[1].get("outputs"))[0]["data"] == [4]


def test_sequences_are_limited(server):
    def start(sequence, **more):
        body = infer_body(x=np.float32([[1, 2]])) | {
            "parameters": {"sequence_id": sequence, "sequence_start": True} | more
        }
        return server.call("/v2/models/summer/infer", body)[0]

    assert [start(1), start(2), start(1, sequence_end=True), start(2)] == [200, 503, 200, 200]


def test_idle_and_slow_connections_are_closed(folder):
    with serving(folder / "layer.onnx", "--cpu", "--no-grpc", "--idle-timeout", "0.2") as server:
        assert raw(server, b"") == raw(server, b"\r\n") == b""
        # On a loaded machine, the connection may be idle for that long before the request starts.
        for start in (HEAD, HEAD + b"content-length: 9\r\n\r\n{"):
            assert raw(server, start)[:12] in (b"HTTP/1.1 408", b"")


# Loading waits for a file that the test writes.
SLOW_TO_LOAD = """
import os, sys, time, ingot

class Models(dict):
    def items(self):
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        yield "layer", ingot.compile(sys.argv[2], "cpu")

settings = ingot.serve.Settings(max_batch_size=2, max_queue_delay=3600, drain_timeout=3600, max_connections=8)
ingot.serve.run(Models(), port=0, grpc_port=0, settings=settings)
"""


def test_it_is_live_while_it_loads_and_drains_on_sigterm(folder, tmp_path):
    with running([sys.executable, "-c", SLOW_TO_LOAD, tmp_path / "go", folder / "layer.onnx"]) as server:
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/layer/ready", "/v1/models")
        assert [server.call(path)[0] for path in paths] == [200, 503, 503, 503]
        (tmp_path / "go").touch()
        server.wait_for("Ready on")
        assert [server.call(path)[0] for path in paths] == [200] * 4

        # The first request waits for a second, whose body is sent only after the signal.
        body = json.dumps(infer_body(x=layer_input(1))).encode()
        first = server.send(LAYER, body)
        second = server.send(LAYER, body[:9], {"Content-Length": str(len(body))})
        server.call("/v2")
        idle = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(8)]
        assert raw(server, b"").startswith(b"HTTP/1.1 503")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for("Draining")
        assert idle[0].recv(1) == b""
        second.send(body[9:])
        for status, answer in map(answer_of, (first, second)):
            assert status == 200
            assert_layer_output([answer["outputs"][0]["data"]], layer_input(1))
        assert server.process.wait(120) == 0


@pytest.mark.parametrize("seconds", [0, 3600])
def test_a_request_that_outlasts_the_draining_is_refused(folder, seconds):
    with serving(folder / "spinner.onnx", "--cpu", "--drain-timeout", seconds) as server:
        endless = server.send(SPINNER, spin(ENDLESS))
        server.call("/v2")
        server.process.terminate()
        server.wait_for("Draining")
        if seconds:
            server.process.terminate()
        assert answer_of(endless) == (503, {"error": "the server is stopping"})
        assert server.process.wait(120) == 0


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_a_model_on_a_gpu(folder, target):
    with serving(folder / "layer.onnx", "--target", target, "--max-batch-size", "4") as server:
        inputs = [layer_input(1 + seed % 2, seed) for seed in range(12)]
        connections = [server.send(LAYER, infer_body(x=x)) for x in inputs]
        for x, (_, answer) in zip(inputs, map(answer_of, connections), strict=True):
            assert_layer_output(np.reshape(answer["outputs"][0]["data"], (-1, 3)), x)
        server.process.terminate()
        assert server.process.wait(120) == 0


def test_a_model_that_cannot_be_loaded_ends_the_command(tmp_path):
    (tmp_path / "broken.onnx").write_text("<html>")
    done = subprocess.run(command_for(tmp_path / "broken.onnx"), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "ingot: broken: " in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("layer.onnx --host 0.0.0.0", "needs an API key"),
        ("layer.onnx --api-key=", "API key must be"),
        ("layer.onnx --port 70000", "from 0 to 65535"),
        ("layer.onnx --max-queue-time nan", "max_queue_time"),
        ("layer.onnx --precision fp17", "fp17"),
        ("layer.onnx --fp16 --bf16", "both fp16 and bf16"),
        ("layer.onnx --max-context 9", "none of the models takes --max-context"),
        ("layer.onnx --adapter a", "needs one language model"),
        ("summer.ingot --fp16", "keeps its own options"),
        ("summer.ingot summer.onnx", "two models are named 'summer'"),
        ("absent.onnx", "no file or folder"),
        ("/absent/folder/model.onnx", "no file or folder"),
        (".", "nor a Triton repository"),
    ],
)
def test_a_wrong_command_line_is_refused_before_it_listens(folder, monkeypatch, words, cause):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("INGOT_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would have listened"))
    with pytest.raises(ingot.Error, match=cause):
        _command.main(words.split())


def load(*words, flags=""):
    models = Application({}).models
    loaded = [
        _sources.add(models, source, parse_flags(["--cpu", *flags.split()]))
        for source in _sources.find_all(map(str, words))
    ]
    models.close()
    return loaded[0]


def test_a_file_on_the_hub_is_served(tmp_path):
    pytest.importorskip("huggingface_hub")
    repository, commit = tmp_path / "models--maker--model", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    onnx.save(layer(), snapshot / "layer.onnx")
    with serving("maker/model/layer.onnx", "--cpu", HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1") as server:
        (output,) = server.call(LAYER, infer_body(x=layer_input()))[1]["outputs"]
    assert_layer_output(np.reshape(output["data"], output["shape"]), layer_input())


def test_the_flags_of_run_apply(folder, tmp_path):
    program = load(folder / "layer.onnx", flags="--shape batch=5 --io-type x=float16 --output product")
    assert [(x.name, x.shape, x.dtype.name) for x in program.inputs] == [("x", (5, 4), "float16")]
    assert [y.name for y in program.outputs] == ["product"]
    np.save(tmp_path / "samples.npy", layer_input(64))
    quantized = load(folder / "layer.onnx", flags=f"--int8 --calibration {tmp_path}/samples.npy")
    expected = ingot.compile(layer(), "cpu", precision="int8", calibration=[{"x": layer_input(64)}])
    np.testing.assert_array_equal(*(each.run({"x": layer_input()})["y"] for each in (quantized, expected)))


def test_a_repository_places_its_language_model(tmp_path, monkeypatch):
    (tmp_path / "chat/1").mkdir(parents=True)
    (tmp_path / "chat/1/config.json").touch()
    monkeypatch.setattr(_sources, "LLM", lambda path, **options: options)

    def opened(group, *flags):
        (tmp_path / "chat/config.pbtxt").write_text(f"instance_group {{ {group} }}")
        return _sources._open_language_model(_sources.find(str(tmp_path))[0], parse_flags(flags))

    assert opened("kind: KIND_CPU").get("target") == "cpu"
    assert opened("gpus: [3]").get("device") == 3
    assert opened("kind: KIND_CPU", "--target", "ref").get("target") == "ref"


def test_an_exported_program_is_served_and_batched(tmp_path):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Linear(4, 3), torch.from_numpy(layer_input(1))
    rows = torch.export.Dim("rows", max=16)
    torch.export.save(
        torch.export.export(module, (torch.ones(2, 4),), dynamic_shapes=[{0: rows}]), tmp_path / "net.pt2"
    )
    with ingot.Batcher(load(tmp_path / "net.pt2")) as batcher:
        assert batcher.warmup({"input": x})
        (y,) = batcher.run({"input": x}).values()
    np.testing.assert_allclose(y, module(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("max_batch_size: many", "config.pbtxt.*many"),
        ('name: "other"', "that of its folder"),
        ("ensemble_scheduling {}", "ensembles"),
        ("version_policy { specific { versions: [3] } }", "names 3"),
        ('default_model_filename: "model.plan"', "none of model.plan"),
        ('input { name: "z" data_type: TYPE_FP32 dims: [4] }', "has the input 'z'"),
        ('max_batch_size: 2 input { name: "x" data_type: TYPE_FP32 dims: [5] }', r"FP32\[-1, 5\]"),
        ('input { name: "x" data_type: TYPE_STRING }', "TYPE_STRING"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, config, cause):
    (tmp_path / "layer/1").mkdir(parents=True)
    onnx.save(layer(), tmp_path / "layer/1/model.onnx")
    (tmp_path / "layer/config.pbtxt").write_text(config)
    with pytest.raises(ingot.Error, match=cause):
        load(tmp_path)
