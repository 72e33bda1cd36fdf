"""A real local cluster, on the loopback interface."""

import json
import os
import runpy
import signal
import socket
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
import manual
from server_support import infer_body
from small_models import assert_layer_output, layer, layer_input
from tiny_llama import TinyLlama

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    # Without this file, Ray asks the clouds' metadata servers where it is, even with its statistics off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps it to loopback.
        # By default, Serve kills a proxy that has not started in 15 s, which a busy machine can exceed.
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
        ray = pytest.importorskip("ray", reason="Ray is installed by ./dev test --frameworks")
        ray.init("local", num_cpus=6, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
        yield ray
        ray.shutdown()


@pytest.fixture
def serve(ray):
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    yield serve, f"http://127.0.0.1:{port}/"
    serve.shutdown()


@pytest.fixture
def model(tmp_path):
    onnx.save(layer(), tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


def processes_of(ray, word):
    """Of this cluster's living actors whose class has the word in its name."""
    actors = ray._private.state.actors().values()
    return [each["Pid"] for each in actors if each["State"] == "ALIVE" and word in each["ActorClassName"]]


def post(address, body, **headers):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(address, json.dumps(body).encode(), headers)) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error) if error.code < 500 else None


@pytest.mark.slow
def test_no_row_is_lost_when_a_worker_is_killed(ray, model):
    x = layer_input(200_000)
    rows = ray.data.range(len(x), override_num_blocks=100)
    rows = rows.map_batches(lambda batch: batch | {"x": x[batch["id"]]})
    results = ingot.ray.map_batches(rows, ingot.compile(model, "cpu"), replicas=2, batch_size=50)
    batches = iter(results.iter_batches(batch_size=1000, prefetch_batches=0))
    seen = [next(batches)]
    victim = processes_of(ray, "_Rows")[0]
    os.kill(victim, signal.SIGKILL)
    seen += batches
    restarts = [each["NumRestarts"] for each in ray._private.state.actors().values()]
    assert max(restarts) >= 1
    ids = np.concatenate([batch["id"] for batch in seen])
    assert sorted(ids) == list(range(len(x)))
    assert_layer_output(np.concatenate([batch["y"] for batch in seen]), x[ids])


@pytest.mark.slow
def test_a_missing_column_is_named(ray, model, tmp_path):
    ingot.compile(model, "cpu").save(tmp_path / "saved")
    with pytest.raises(Exception, match=r"columns \['id'\], but the model needs \['x'\]"):
        ingot.ray.map_batches(ray.data.range(3), tmp_path / "saved", target="cpu").take_all()


@pytest.mark.slow
def test_serving_outlasts_a_replica_and_bad_requests(ray, serve, model):
    serve, address = serve
    application = runpy.run_path(EXAMPLES / "ray_serve.py")["application"]
    handle = serve.run(application({"model": str(model), "replicas": "2", "target": "cpu"}))
    x = layer_input()
    assert_layer_output(handle.run.remote({"x": x}).result()["y"], x)
    for body, cause in [
        ({"x": [[1]]}, "axis 1"),
        ({"x": [["a"]]}, "numbers"),
        ({"x": [[1e39] * 4]}, "float32 cannot"),
        ([], "JSON object"),
        ({}, "'x'"),
    ]:
        status, answer = post(address, body)
        assert status == 400
        assert cause in answer["error"]
    os.kill(processes_of(ray, "ServeReplica")[0], signal.SIGKILL)
    # A request that was already on its way to that replica fails, and is its sender's to repeat.
    answers = [handle.run.remote({"x": x}) for _ in range(20)]
    for answer in answers:
        try:
            outputs = answer.result()
        except ray.exceptions.RayActorError:
            outputs = handle.run.remote({"x": x}).result()
        assert_layer_output(outputs["y"], x)
    replies = [post(address + "v2/models/ingot/infer", infer_body(x=x)) for _ in range(20)]
    assert sum(status == 200 for status, _ in replies) >= 19
    for answer in (answer for status, answer in replies if status == 200):
        assert_layer_output(np.reshape(answer["outputs"][0]["data"], (5, 3)), x)


def test_a_replica_speaks_plain_json_and_both_protocols(serve, model, tmp_path):
    import openai
    import tritonclient.http as triton

    serve, address = serve
    folder = TinyLlama(tmp_path).with_tokenizer().folder
    models = {"layer": ingot.compile(model, "cpu"), "tiny": folder}
    handle = serve.run(ingot.ray.deployment(models, flags=["--max-context", "64"]), route_prefix="/app")
    address, x = address + "app", layer_input()
    assert_layer_output(handle.run.remote({"x": x}).result()["y"], x)
    status, answer = post(address, {"x": x.tolist()})
    assert status == 200
    assert_layer_output(answer["y"], x)
    assert post(address + "/predict", {"x": [[float("nan")] * 4]}) == (200, {"y": [[None] * 3]})
    assert post(address, {"x": [["a"]]})[0] == 400
    assert post(address, {"x": x.tolist()}, Origin="http://other.invalid")[0] == 403

    with triton.InferenceServerClient(address.removeprefix("http://")) as client:
        given = triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x)
        assert_layer_output(client.infer("layer", [given]).as_numpy("y"), x)
    messages = [{"role": "user", "content": "Hello"}]
    with openai.OpenAI(base_url=address + "/v1", api_key="none") as client:
        chunks = client.chat.completions.create(model="tiny", messages=messages, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == ingot.LLM(folder, "cpu", max_context=64).chat(messages).text


def test_the_example_for_ray_data(ray, model, tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", layer_input(100))
    words = [model, tmp_path / "rows.npy", tmp_path / "out", "--target", "cpu"]
    monkeypatch.setattr(sys, "argv", ["ray_data.py", *map(str, words)])
    runpy.run_path(EXAMPLES / "ray_data.py", run_name="__main__")
    scored = ray.data.read_parquet(str(tmp_path / "out")).take_batch(1000)
    assert len(scored["y"]) == 100
    assert_layer_output(scored["y"], scored["row"])


@pytest.mark.slow
def test_the_manuals_examples(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(manual.classifier(), "model.onnx")
    names = {"images": manual.images(), "image": manual.images()[2]}
    for example in manual.blocks("docs/reference/ray.md", "python"):
        exec(example, names)
    (row,) = (row for row in names["scored"] if row["id"] == 2)
    np.testing.assert_allclose(row["logits"], names["logits"][0], rtol=1e-2, atol=1e-2)
