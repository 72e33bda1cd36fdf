"""The engine on tokens: batches, the KV cache, adapters and refusals, against a model in NumPy."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import ingot
from tiny_llama import END, TinyLlama, bytes_for, log_softmax

GREEDY = {"ignore_eos": True, "logprobs": True}
FAST_TARGETS = ["cpu", "cuda", "hip"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TinyLlama(tmp_path_factory.mktemp("llama"), context=4096)


def generate_and_check(model, llm, prompts, count, weights=None, **settings):
    results = llm.generate(prompts, count, **GREEDY, **settings)
    for prompt, result in zip(prompts, results, strict=True):
        assert (len(result.tokens), result.finish_reason) == (count, "length")
        model.check(prompt, result.tokens, result.logprobs, weights=weights)
    return results


def assert_idle(llm):
    stats = llm.stats()
    assert (stats["free_pages"], stats["running"], stats["waiting"]) == (stats["pages"], 0, 0)


def test_unequal_prompts_share_steps_and_outlast_a_small_cache(model, target):
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(8))
    results = generate_and_check(model, llm, model.prompts([1, 15, 16, 17, 33]), 20)
    assert results[0].text is None
    assert llm.stats()["preemptions"] > 0
    assert llm.stats()["steps"] < 60
    assert_idle(llm)


def test_an_fp8_cache_takes_a_byte_for_each_element_and_only_rounds_them(model, target):
    llm = ingot.LLM(model.folder, target, kv_cache="fp8", memory_limit=bytes_for(8) // 4)
    assert llm.stats()["pages"] == 8
    prompts = model.prompts([3, 33])
    for prompt, result in zip(prompts, llm.generate(prompts, 12, **GREEDY), strict=True):
        errors = []
        for cached in (ml_dtypes.float8_e4m3fn, np.float64):
            logits = model.logits([*prompt, *result.tokens], cached=cached)[len(prompt) - 1 : -1]
            errors.append(np.abs(log_softmax(logits)[range(12), result.tokens] - result.logprobs).max())
        assert errors[0] < 2e-4 < errors[1]


@pytest.mark.parametrize("target", FAST_TARGETS, indirect=True)
def test_a_long_prompt_is_read_in_chunks(model, target):
    llm = ingot.LLM(model.folder, target)
    generate_and_check(model, llm, model.prompts([2003, 2100]), 1)
    assert llm.stats()["steps"] > 1


def test_a_prefix_is_computed_once(model, target):
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(8))
    (first,) = model.prompts([48])
    generate_and_check(model, llm, [first], 2)
    # The third has the same tokens in its second page, but after others.
    generate_and_check(model, llm, [first, [*first[:20], 7], [first[0] ^ 1, *first[1:33]]], 2)
    assert llm.stats()["shared_tokens"] == 32 + 16


@pytest.mark.parametrize("target", FAST_TARGETS, indirect=True)
def test_a_thousand_requests_through_a_cache_for_a_tenth_of_them(model, target):
    random = np.random.default_rng(1)
    stems = model.prompts(random.integers(0, 40, 20), seed=2)
    prompts = [stems[i % 20] + tail for i, tail in enumerate(model.prompts(random.integers(1, 50, 1000)))]
    counts = random.integers(1, 60, 1000).tolist()
    pages = sum(-(-(len(prompt) + count) // 16) for prompt, count in zip(prompts, counts, strict=True))
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(pages // 10))
    # All are queued at once, and every seventh would never end.
    calls = [
        llm._engine.start([prompt], {"max_tokens": 4096 if i % 7 == 0 else counts[i], "ignore_eos": True})
        for i, prompt in enumerate(prompts)
    ]
    for i in range(0, 1000, 14):
        calls[i].cancel(0)
    read = {}
    for i, call in enumerate(calls):
        read[i] = call.read()
        if i % 7 == 0:
            call.cancel(0)
    for i, call in enumerate(calls):
        while news := call.read():
            read[i] += news
        _, tokens, logprobs, reasons = zip(*read[i], strict=True)
        tokens, logprobs = (
            np.concatenate(each)[: counts[i] if i % 7 == 0 else None] for each in (tokens, logprobs)
        )
        assert i % 7 == 0 or (len(tokens), reasons[-1]) == (counts[i], "length")
        if len(tokens):
            model.check(prompts[i], tokens.astype(int).tolist(), logprobs)
    assert_idle(llm)


@pytest.mark.parametrize("target", FAST_TARGETS, indirect=True)
def test_threads_each_get_their_own_answer(model, target):
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(12))
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda prompt: generate_and_check(model, llm, [prompt], 25), model.prompts(range(1, 33)))
        )
    assert_idle(llm)


def test_an_end_token_stops_a_completion(tmp_path, target):
    model = TinyLlama(tmp_path, logits=np.eye(270)[END])
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(8))
    assert llm.generate([[5, 6]]) == [ingot.Completion(None, [END], None, "stop")]
    assert llm.generate([[5, 6]], 3, ignore_eos=True)[0].tokens == [END] * 3
    assert_idle(llm)


def test_each_request_has_its_own_adapter_and_shares_no_page_with_another(model, target, tmp_path):
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(8))
    prompts, merged = model.prompts([20]), {None: None}
    generate_and_check(model, llm, prompts, 2)
    # The second fits the room that the first made, and the third needs a higher rank.
    for name, rank in {"first": 2, "second": 8, "third": 20}.items():
        merged[name] = model.lora(tmp_path / name, rank)
        llm.add_adapter(name, tmp_path / name)
        calls = {each: llm._engine.start(prompts, {"max_tokens": 1, "adapter": each}) for each in merged}
        for each, call in calls.items():
            ((_, tokens, logprobs, _),) = call.read()
            model.check(prompts[0], tokens, logprobs, weights=merged[each])
    generate_and_check(model, llm, prompts, 3, weights=merged["first"], adapter="first")
    with pytest.raises(ingot.OptionError, match=r"no adapter 'fourth'.*first, second, third"):
        llm.generate(prompts, adapter="fourth")
    with pytest.raises(ingot.OptionError, match="an adapter 'first' already"):
        llm.add_adapter("first", tmp_path / "second")


def test_the_context_bounds_prompts_and_completions(model):
    llm = ingot.LLM(model.folder, "cpu", max_context=20)
    (result,) = llm.generate(model.prompts([17]), ignore_eos=True)
    assert (len(result.tokens), result.finish_reason) == (3, "length")
    with pytest.raises(ingot.InputError, match="prompt 1 has 20 tokens, but the context is 20"):
        llm.generate(model.prompts([3, 20]))
    assert llm.stats()["generated_tokens"] == 3


def test_too_little_memory_is_named(model):
    with pytest.raises(
        ingot.OutOfMemoryError, match=f"memory_limit is 99, but .* 16 tokens takes {bytes_for(1)}"
    ):
        ingot.LLM(model.folder, "cpu", memory_limit=99)
    with pytest.raises(ingot.OutOfMemoryError, match=f"for 100 tokens takes {bytes_for(7)} bytes"):
        ingot.LLM(model.folder, "cpu", memory_limit=bytes_for(6), max_context=100)
    llm = ingot.LLM(model.folder, "cpu", memory_limit=bytes_for(2))
    assert llm.max_context == 32
    generate_and_check(model, llm, model.prompts([30, 30]), 2)
    with pytest.raises(ingot.InputError, match=r"context is 32.*own is 4096.*memory_limit"):
        llm.generate(model.prompts([40]))


def test_logits_that_are_not_finite_are_an_error(tmp_path, target):
    model = TinyLlama(tmp_path, logits=np.where(np.arange(270) == 9, np.nan, 0))
    llm = ingot.LLM(model.folder, target, memory_limit=bytes_for(8))
    with pytest.raises(ingot.ModelError, match="not finite after 2 tokens"):
        llm.generate([[5, 6]])
    assert_idle(llm)


def test_bad_arguments_are_named(model, tmp_path):
    llm = ingot.LLM(model.folder, "cpu")
    for prompts, message in [
        ([[]], "prompt 0 has no tokens"),
        ([[1], [270]], "prompt 1 has the token 270, but the vocabulary's are 0 to 269"),
        ([[2**40]], "must be integers from 0 to 269"),
        ([[1.5]], "must be integers"),
        ([1, 2], r"prompts\[0\] is of type int"),
        (None, "prompts is of type NoneType"),
        (["text"], "has no tokenizer.json"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            llm.generate(prompts)
    wrong = {
        "max_tokens": 0,
        "temperature": np.nan,
        "top_k": 1.5,
        "top_p": 0,
        "min_p": 2,
        "seed": -1,
        "stop": [""],
    }
    for name, value in (wrong | {"repetition_penalty": 0, "presence_penalty": np.inf}).items():
        with pytest.raises(ingot.OptionError, match=f"{name} is .*, but must be"):
            llm.generate([[1]], **{name: value})
    wrong = {"max_context": 0, "memory_limit": -1, "threads": 0, "precision": "fp7", "kv_cache": "int8"}
    for name, value in wrong.items():
        with pytest.raises(ingot.OptionError, match=name):
            ingot.LLM(model.folder, "cpu", **{name: value})
    for path, message in [(f"{tmp_path}/absent", "no folder"), (model.folder / "config.json", "is a file")]:
        with pytest.raises(ingot.FileError, match=message):
            ingot.LLM(path)
    assert llm.generate([]) == []
    assert len(llm.generate(np.int64([[1, 2], [3, 4]]), 1)) == 2


def test_a_call_keeps_its_model_alive(model):
    call = ingot.LLM(model.folder, "cpu")._engine.start([[1]], {"max_tokens": 1})
    gc.collect()
    assert call.read()[0][3] == "length"
