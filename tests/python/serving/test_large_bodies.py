"""Large JSON is read and written in pieces, by another thread than the event loop's."""

import asyncio
import gzip
import json
import threading

import numpy as np
import pytest

import ingot
from server_support import infer_body
from small_models import parse_model

pytest.importorskip("uvicorn")
from ingot.serve import _json
from ingot.serve._replica import Replica

INFER = "/v2/models/negate/infer"


@pytest.fixture(scope="module")
def application():
    program = ingot.compile(parse_model("g (float[a,b,c] x) => (float[a,b,c] y) { y = Neg (x) }"), "cpu")
    return Replica({"negate": program}, [], None, None).application


async def call(application, path, body=None, headers=()):
    messages, sent = asyncio.Queue(), []
    messages.put_nowait({"type": "http.request", "body": body or b""})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST" if body else "GET", "path": path}
    await application(scope | {"headers": [(b"host", b"localhost"), *headers]}, messages.get, send)
    return sent[0]["status"], json.loads(b"".join(message.get("body", b"") for message in sent))


@pytest.mark.parametrize("shape", [(1, 3, 80_000), (3, 3_000, 7)])
def test_the_pieces_join_to_the_whole(application, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    async def both():
        plain = await call(application, "/", json.dumps({"x": x.tolist()}).encode())
        np.testing.assert_array_equal(plain[1]["y"], -x)
        x.flat[-2:] = np.nan, np.inf
        body = gzip.compress(json.dumps(infer_body(x=x)).encode(), 1)
        _, answer = await call(application, INFER, body, [(b"content-encoding", b"gzip")])
        np.testing.assert_array_equal(answer["outputs"][0]["data"], -x.ravel())
        for last, cause in (("a", "must hold numbers"), (1e39, "float32 cannot")):
            body = infer_body(x=x)
            body["inputs"][0]["data"][-1] = last
            status, answer = await call(application, INFER, json.dumps(body).encode())
            assert status == 400 and cause in answer["error"]

    asyncio.run(both())


@pytest.mark.parametrize("step", ["to_array", "encode_array"])
@pytest.mark.parametrize("path", [INFER, "/"])
def test_others_are_answered_meanwhile(application, path, step, monkeypatch):
    has_begun, may_end, original = threading.Event(), threading.Event(), getattr(_json, step)

    def held(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        has_begun.set()
        assert may_end.wait(120)
        return original(*arguments)

    monkeypatch.setattr(_json, step, held)
    x = np.ones((1, 1, _json.LEAST_BYTES_APART), np.float32)
    body = json.dumps(infer_body(x=x) if path == INFER else {"x": x.tolist()}).encode()

    async def both():
        large = asyncio.ensure_future(call(application, path, body))
        while not (has_begun.is_set() or large.done()):
            await asyncio.sleep(0.001)
        assert await call(application, "/v2/health/live") == (200, {"live": True})
        may_end.set()
        assert (await large)[0] == 200

    asyncio.run(both())
