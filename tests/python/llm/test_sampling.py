"""The sampler, on models whose logits are known."""

import numpy as np
import pytest
import scipy.stats

import ingot
from tiny_llama import TinyLlama, bytes_for, log_softmax

FILTERS = [
    {"temperature": 1.3},
    {"top_k": 5},
    {"top_k": 100, "top_p": 0.8, "temperature": 2},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.3, "temperature": 3},
    {"top_p": 0.1, "temperature": 5},
    {"min_p": 0.05},
]


def probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """By sorting, as transformers does."""
    p = np.exp(log_softmax(logits / temperature))
    order = np.argsort(-p)
    if top_k:
        p[p < p[order[top_k - 1]]] = 0
    if top_p < 1:
        p[order[np.cumsum(p[order]) - p[order] >= top_p * p.sum()]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def draw(llm, count, **settings):
    return llm.generate([[2]], count, ignore_eos=True, logprobs=True, **settings)[0]


def draw_together(llm, count, all_settings, prompt=(2,)):
    calls = [
        llm._engine.start([list(prompt)], {"max_tokens": count, "ignore_eos": True, "temperature": 1} | each)
        for each in all_settings
    ]
    return [[token for news in iter(call.read, []) for token in news[0][1]] for call in calls]


@pytest.mark.parametrize("target", ["cpu", "cuda", "hip"], indirect=True)
@pytest.mark.parametrize("vocabulary", [270, 16401])
def test_tokens_follow_the_filtered_distribution(tmp_path, target, vocabulary):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, vocabulary)
    # In the larger, a few hundred likely tokens are scattered, and the last chunk is partial.
    logits[random.permutation(vocabulary)[270:]] -= 45
    logits[-1] = 4
    llm = ingot.LLM(TinyLlama(tmp_path, logits=logits).folder, target)
    for settings in FILTERS:
        tokens = np.ravel(
            draw_together(
                llm, 50 if vocabulary < 1000 else 15, [settings | {"seed": seed} for seed in range(30)]
            )
        )
        expected = len(tokens) * probabilities(logits, **settings)
        assert np.all(expected[tokens] > 0), settings
        # Rare tokens are pooled.
        pools = np.where(expected < 5, np.argmax(expected), np.arange(vocabulary))
        used = np.unique(pools)
        observed = np.bincount(pools[tokens], minlength=vocabulary)[used]
        assert scipy.stats.chisquare(observed, np.bincount(pools, expected)[used]).pvalue > 1e-4, settings


def test_a_seed_gives_the_same_tokens_in_any_batch_and_on_any_target(tmp_path, target):
    logits = np.random.default_rng(1).normal(0, 2, 270)
    folder = TinyLlama(tmp_path, logits=logits).folder
    llm, host = (ingot.LLM(folder, each, memory_limit=bytes_for(8)) for each in (target, "cpu"))
    settings = [each | {"seed": 7} for each in [*FILTERS, {"temperature": 0}]]
    alone = [draw(host, 12, **each) for each in settings]
    assert alone[-1].tokens == [np.argmax(logits)] * 12
    assert draw_together(llm, 12, settings) == [result.tokens for result in alone]
    np.testing.assert_allclose(alone[0].logprobs, log_softmax(logits)[alone[0].tokens], atol=1e-4)


def test_seeds_differ_and_so_do_prompts_without_one(tmp_path):
    llm = ingot.LLM(TinyLlama(tmp_path, logits=np.zeros(270)).folder, "cpu")
    results = [draw(llm, 20, temperature=1, seed=seed) for seed in (0, 1, 2**64 - 1, None)]
    results += llm.generate([[2], [2]], 20, temperature=1, ignore_eos=True)
    assert len({tuple(result.tokens) for result in results}) == 6
    assert draw(llm, 3, temperature=0).tokens == [0] * 3


def test_penalties_count_every_token_so_far(tmp_path, target):
    logits = np.random.default_rng(2).normal(0, 1, 270) - 2
    llm = ingot.LLM(TinyLlama(tmp_path, logits=logits).folder, target, memory_limit=bytes_for(8))
    prompt = np.argsort(-logits)[[0, 0, 2, 7]].tolist()
    cases = [(1.5, 0, 0), (1, 0.3, 0), (1, 0, 0.2), (0.9, -0.1, 0.4), (1, 0, 0)]
    names = ["repetition_penalty", "presence_penalty", "frequency_penalty"]
    settings = [dict(zip(names, case, strict=True), temperature=0) for case in cases]
    for (repetition, presence, frequency), tokens in zip(
        cases, draw_together(llm, 12, settings, prompt), strict=True
    ):
        for count, token in enumerate(tokens):
            factor = np.where(np.isin(np.arange(270), prompt + tokens[:count]), repetition, 1)
            times = np.bincount(np.int64(tokens[:count]), minlength=270)
            scaled = np.where(logits < 0, logits * factor, logits / factor)
            assert token == np.argmax(scaled - presence * (times > 0) - frequency * times)


def test_each_token_of_a_constrained_prompt_waits_for_its_mask(tmp_path, target):
    model = TinyLlama(tmp_path)
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(2))
    call = llm._engine.start(model.prompts([20]), {"is_constrained": True, "ignore_eos": True})
    random, tokens = np.random.default_rng(3), model.prompts([20])[0]
    for turn in range(3):
        allowed = random.random(288) < 0.1
        call.allow(0, np.packbits(allowed, bitorder="little").tobytes())
        ((_, (token,), _, _),) = call.read()
        assert token == np.argmax(np.where(allowed[:270], model.logits(tokens)[-1], -np.inf))
        tokens.append(token)
        if turn == 1:  # It holds every page, and must not keep others out while it waits.
            assert len(draw(llm, 2).tokens) == 2
    with pytest.raises(ingot.InputError, match="allows no token"):
        call.allow(0, bytes(35) + b"\xff")
    with pytest.raises(ingot.InputError, match="has 2 words, but a vocabulary of 270 needs 9"):
        call.allow(0, bytes(8))


def test_the_checkpoint_gives_the_defaults(tmp_path):
    model = TinyLlama(tmp_path, logits=np.linspace(0, 1, 270))
    assert set(draw(ingot.LLM(model.folder, "cpu"), 60).tokens) == {269}
    model.write("generation_config.json", {"do_sample": True, "temperature": 0.6, "top_k": 2})
    llm = ingot.LLM(model.folder, "cpu")
    assert set(draw(llm, 60, seed=0).tokens) == {268, 269}
    assert set(draw(llm, 60, seed=0, top_k=3).tokens) == {267, 268, 269}
    assert set(draw(llm, 60, temperature=0).tokens) == {269}
    model.write("generation_config.json", {"do_sample": False, "temperature": 0.6, "top_k": 2})
    assert set(draw(ingot.LLM(model.folder, "cpu"), 60).tokens) == {269}
