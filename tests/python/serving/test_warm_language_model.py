"""What a server needs of an LLM, on each target."""

import os
import select
import subprocess
import sys

import numpy as np
import pytest

import ingot
from tiny_llama import TinyLlama, log_softmax


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_the_likeliest_tokens_are_reported_to_an_event_loop(tmp_path, target):
    model = TinyLlama(tmp_path)
    llm, inbox, prompts = ingot.LLM(tmp_path, target), ingot._core.Inbox(), model.prompts([5, 9, 2])
    llm._engine.ring(inbox)
    generation = llm._engine.start(prompts, {"max_tokens": 6, "ignore_eos": True, "top_logprobs": 20})
    tokens, ranked = [[] for _ in prompts], [[] for _ in prompts]
    while sum(map(len, tokens)) < 18:
        assert select.select([inbox], [], [], 120)[0]
        inbox.take()
        for number, more, _, _, alternatives in generation.poll():
            tokens[number] += more
            ranked[number] += alternatives
    for prompt, written, found in zip(prompts, tokens, map(np.array, ranked), strict=True):
        expected = log_softmax(model.logits(prompt + written))[len(prompt) - 1 : -1]
        np.testing.assert_allclose(found[..., 1], -np.sort(-expected)[:, :20], atol=2e-4)
        np.testing.assert_allclose(
            found[..., 1], np.take_along_axis(expected, found[..., 0].astype(int), 1), atol=2e-4
        )


@pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)
def test_after_a_warmup_the_usual_calls_compile_nothing(tmp_path, target):
    TinyLlama(tmp_path)
    script = f"""
import ingot, sys
llm = ingot.LLM(sys.argv[1], "{target}")
llm.warmup()
assert llm.stats()["free_pages"] == llm.stats()["pages"]
print("warm", file=sys.stderr)
for count, length in [(1, 1), (1, 200), (3, 7), (40, 30)]:
    for settings in [{{}}, {{"temperature": 0.7}}, {{"top_p": 0.9}}]:
        llm.generate([[2 + i] * length for i in range(count)], 3, **settings)
"""
    environment = os.environ | {"INGOT_LOG": "info", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], env=environment, capture_output=True, text=True
    )
    before, _, after = done.stderr.partition("warm\n")
    assert done.returncode == 0 and "lowered for" in before and "lowered for" not in after, done.stderr
