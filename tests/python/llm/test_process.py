"""Ctrl-C, forks and the interpreter's exit while a model is at work. A process that hangs times out."""

import os
import subprocess
import sys

import pytest

from tiny_llama import TinyLlama

PREAMBLE = """import ingot, os, signal, sys, threading
llm = ingot.LLM(sys.argv[1], sys.argv[2], max_context=2**16)
def short():
    return llm.generate([[1, 2]], 5, ignore_eos=True)[0].tokens
def endless():
    while True:
        llm.generate([[3]], 2**16, ignore_eos=True)
def until_running():
    while llm.stats()["running"] == 0:
        pass
expected = short()
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = TinyLlama(tmp_path_factory.mktemp("llama"), context=2**16).folder

    def run(script, target="cpu", **environment):
        words = [sys.executable, "-W", "ignore", "-c", PREAMBLE + script, folder, target]
        done = subprocess.run(
            words, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("target", ["cpu", "cuda", "hip"], indirect=True)
def test_ctrl_c_stops_a_call_and_the_model_goes_on(python, target):
    script = """
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=lambda: (until_running(), os.kill(os.getpid(), signal.SIGINT))).start()
try:
    endless()
except KeyboardInterrupt:
    print(llm.stats()["running"], short() == expected)
"""
    assert python(script, target) == "0 True\n"


@pytest.mark.parametrize("name", ["Draft", "follow"])
def test_ctrl_c_just_after_the_start_leaves_nothing_running(python, name):
    script = f"""
def interrupted(*_):
    until_running()
    raise KeyboardInterrupt
sys.modules[ingot.LLM.generate.__module__].{name} = interrupted
try:
    endless()
except KeyboardInterrupt:
    print(llm.stats()["running"])
"""
    assert python(script) == "0\n"


@pytest.mark.parametrize("target", ["cpu", "cuda", "hip"], indirect=True)
@pytest.mark.parametrize(
    "work",
    ["threading.Thread(target=endless, daemon=True).start()", "call = llm._engine.start([[3]], forever)"],
    ids=["daemon", "unread"],
)
def test_the_interpreter_ends_in_the_middle_of_a_completion(python, target, work):
    script = f"forever = dict(max_tokens=2**16, ignore_eos=True)\n{work}\nuntil_running()\nprint('ending')"
    assert python(script, target, INGOT_LOG="debug") == "ending\n"


def test_both_sides_of_a_fork_go_on(python):
    script = """
threading.Thread(target=endless, daemon=True).start()
until_running()
if os.fork() == 0:
    sys.exit(0 if short() == expected else 1)
print(os.wait()[1], short() == expected)
"""
    assert python(script) == "0 True\n"
