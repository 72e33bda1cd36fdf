"""Ctrl-C, and the interpreter's exit, while Ingot is at work. A process that is not stopped times out."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

from command_support import folder  # noqa: F401
from small_models import parse_model

PATIENCE = 120

# Each is run by a path of its own: in blocks of turns, with a condition, and with sizes read in every turn.
BODIES = {
    "counted": "more = Identity(go) next = Neg(s)",
    "guarded": "more = Less(i, trips) next = Neg(s)",
    "hosted": "more = Identity(go) kept = Cast<to = 9>(s) same = Compress(s, kept) next = Neg(same)",
}


def save_loop(kind):
    text = f"""g (float[n] x, int64 trips) => (float[n] y) {{
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[] s) => (bool more, float[] next) {{
            {BODIES[kind]}
        }}>
    }}"""
    onnx.save(parse_model(text), f"{kind}.onnx")


def python(script, *words):
    preamble = """import ingot, numpy as np, os, signal, sys, threading, time
x, endless = np.float32([1, 2]), np.array(2**62)
"""
    return subprocess.run(
        [sys.executable, "-c", preamble + script, *words], capture_output=True, text=True, timeout=PATIENCE
    )


INTERRUPTING = """
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(work):
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        work()
    except KeyboardInterrupt:
        print("stopped")
"""


def test_ctrl_c_stops_a_loop_and_the_program_goes_on(target):
    for kind in BODIES:
        save_loop(kind)
    script = """
for kind in sys.argv[2:]:
    program = ingot.compile(f"{kind}.onnx", sys.argv[1], threads=1, tune="none", memory_limit=1)
    program.run({"x": x, "trips": np.array(70)})
    interrupt(lambda: program.run({"x": x, "trips": endless}))
    print(np.asarray(program.run({"x": x, "trips": np.array(71)})["y"]).tolist())
"""
    done = python(INTERRUPTING + script, target, *BODIES)
    assert done.stdout == "stopped\n[-1.0, -2.0]\n" * len(BODIES), done.stderr


@pytest.mark.parametrize(("target", "size"), [("ref", 256), ("cpu", 1536)], indirect=["target"])
def test_ctrl_c_stops_a_long_network_before_its_end(target, size):
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, h0)" for i in range(300))
    onnx.save(parse_model(f"g (float[n, n] h0) => (float[n, n] h300) {{ {nodes} }}"), "deep.onnx")
    script = """
program, eye = ingot.compile("deep.onnx", sys.argv[1], threads=1), np.eye(int(sys.argv[2]), dtype=np.float32)
program.warmup({"h0": eye.shape})
out = np.zeros_like(eye)
interrupt(lambda: program.run({"h0": eye}, out={"h300": out}))
print(out.any(), np.asarray(program.run({"h0": eye[:2, :2]})["h300"]).tolist())
"""
    done = python(INTERRUPTING + script, target, str(size))
    assert done.stdout == "stopped\nFalse [[1.0, 0.0], [0.0, 1.0]]\n", done.stderr


def test_ctrl_c_stops_the_command():
    save_loop("counted")
    np.save("trips.npy", np.array(2**62))
    with subprocess.Popen(
        [sys.executable, "-m", "ingot", "run", "counted.onnx", "--cpu", "-i", "trips=trips.npy"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith(b"input x") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT


# The last line is printed by an exit handler of C's, which a hasty exit would skip.
EXITING = """
import ctypes
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"handlers ran")), None)
def exit_during(*works):
    started = threading.Barrier(len(works) + 1)
    def repeat(work):
        started.wait()
        while True:
            work()
    for work in works:
        threading.Thread(target=repeat, args=[work], daemon=True).start()
    started.wait()
    time.sleep(0.2)
    sys.exit(7)
"""


def test_exit_with_threads_in_short_and_endless_requests(target):
    save_loop("counted")
    script = """
free = ingot.compile("counted.onnx", sys.argv[1], threads=1, tune="none")
limited = ingot.compile("counted.onnx", sys.argv[1], threads=1, tune="none", memory_limit=1)
for program in (free, limited):
    program.run({"x": x, "trips": np.array(17)})
exit_during(
    lambda: np.asarray(free.run({"x": x, "trips": np.array(1)})["y"]),
    *[lambda: limited.run({"x": x, "trips": endless})] * 2,
)"""
    done = python(EXITING + script, target)
    assert (done.returncode, done.stdout, done.stderr) == (7, "handlers ran\n", "")


def test_exit_with_threads_that_compile_quantize_and_factor():
    script = """
def samples(wait):
    while True:
        yield {"x": np.ones((1, 4), np.float32)}
        wait()
def quantize(wait):
    ingot.quantize("layer.onnx", "int8", samples(wait), target="cpu", threads=1)
exit_during(
    lambda: ingot.compile("layer.onnx", "cpu", threads=1),
    lambda: ingot.linalg.cholesky(np.eye(64)),
    lambda: quantize(lambda: time.sleep(0.001)),
    lambda: quantize(threading.Event().wait),
)"""
    done = python(EXITING + script)
    assert (done.returncode, done.stdout, done.stderr) == (7, "handlers ran\n", "")


def test_exit_with_threads_in_python_code_that_ingot_has_called():
    script = """
def forever(*arguments, **keywords):
    while True:
        time.sleep(0.001)
def array(**methods):
    return type("Array", (), methods)()
program = ingot.compile("layer.onnx", "ref")
requests = [
    {"x": array(__array__=forever)},
    {"x": array(__dlpack__=forever, __dlpack_device__=lambda self: (1, 0))},
    array(keys=forever),
]
exit_during(*(lambda request=request: program.run(request) for request in requests), lambda: program.inputs)
"""
    done = python(EXITING + script)
    assert (done.returncode, done.stdout, done.stderr) == (7, "handlers ran\n", "")


def test_exit_with_threads_in_python_code_that_ingot_reaches_indirectly():
    """An import, an attribute and a repr may each run Python code, which gives up the GIL."""
    script = """
import builtins
def forever(*arguments):
    while True:
        time.sleep(0.001)
def odd(**methods):
    return type("Odd", (), methods)()
program = ingot.compile("layer.onnx", "ref")
real = builtins.__import__
builtins.__import__ = lambda name, *rest: forever() if name == "ingot._arrays" else real(name, *rest)
exit_during(
    lambda: program.inputs,
    lambda: program.run({"x": odd(__getattr__=forever)}),
    lambda: program.run({odd(__repr__=forever): x}),
)"""
    done = python(EXITING + script)
    assert (done.returncode, done.stdout, done.stderr) == (7, "handlers ran\n", "")


def test_exit_with_a_thread_that_cannot_be_stopped():
    """Opening a pipe waits for its reader, and none comes."""
    script = """
os.mkfifo("pipe")
program = ingot.compile("layer.onnx", "ref")
print("last words")
exit_during(lambda: program.save("pipe"))"""
    done = python(EXITING + script)
    assert (done.returncode, done.stdout, done.stderr) == (7, "last words\n", "")


def test_a_worker_still_serves_the_handlers_of_atexit():
    script = """import atexit, concurrent.futures, queue, threading
jobs, answer = queue.Queue(), concurrent.futures.Future()
atexit.register(lambda: (jobs.put(None), print(answer.result())))
import ingot, numpy as np
program = ingot.compile("layer.onnx", "ref")
def serve():
    jobs.get()
    answer.set_result(program.run({"x": np.load("x.npy")})["y"].shape)
threading.Thread(target=serve, daemon=True).start()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (0, "(5, 3)\n"), done.stderr
