"""Real `ingot serve` processes on the loopback interface, and small models for them."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from small_models import parse_model


def mixer():
    """Each row depends on all the others."""
    return parse_model("g (float[batch,4] x) => (float[batch,4] y) { y = Softmax<axis = 0>(x) }")


def lookup():
    """An index past 2 is a fault."""
    return parse_model(
        "g (int64[batch] i) => (float[batch] y) <float[3] table = {10, 11, 12}> { y = Gather(table, i) }"
    )


def summer():
    """With state={"past": "present"}, y is the sum of all x so far."""
    return parse_model("""g (float[1,2] x, float[1,2] past) => (float[1,2] y, float[1,2] present) {
        present = Add(past, x) y = Identity(present) }""")


def spinner():
    """y = n, by counting. With ENDLESS it runs until it is cancelled."""
    return parse_model("""g (int64 n) => (float y) <float zero = {0}, bool yes = {1}> {
        y = Loop(n, yes, zero) <body = b (int64 i, bool go, float a) => (bool again, float c)
            <float one = {1}> { again = Identity(go) c = Add(a, one) }> }""")


ENDLESS = 2**62


def wait_until(holds):
    """The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (value := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def command_for(*words):
    return [sys.executable, "-m", "ingot", "serve", "--port", "0", "--grpc-port", "0", *map(str, words)]


class Server:
    def __init__(self, process, log):
        self.process, self._log, self.headers = process, log, {}
        pattern = r"Listening on http://\S+:(\d+)(?: and grpc://(\S+))?\n"
        self.port, self.grpc = self.wait_for(pattern).groups()
        self.http = f"127.0.0.1:{self.port}"

    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.log()) or self.process.poll() is not None)
        found = re.search(pattern, self.log())
        assert found, self.log()
        return found

    def send(self, path, body=None, headers=None):
        """A connection whose response has yet to be read."""
        connection = http.client.HTTPConnection(self.http, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))
        return connection

    def call(self, path, body=None, headers=None):
        return answer_of(self.send(path, body, headers))

    def metric(self, name, model, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        wanted = (labels | {"model": model}).items()
        return sum(sample.value for sample in samples if wanted <= sample.labels.items())


def answer_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


@contextlib.contextmanager
def running(command, **environment):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
            )
        try:
            server = Server(process, log)
            yield server
            assert "Traceback" not in server.log() and "ingot error" not in server.log(), server.log()
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serving(*words, **environment):
    with running(command_for(*words), **environment) as server:
        server.wait_for("Ready on")
        yield server


def infer_body(**inputs):
    """For JSON, from arrays."""
    types = {"float32": "FP32", "int64": "INT64"}
    return {
        "inputs": [
            {"name": name, "datatype": types[x.dtype.name], "shape": x.shape, "data": x.ravel().tolist()}
            for name, x in inputs.items()
        ]
    }
