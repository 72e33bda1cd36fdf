"""Tiny checkpoints with random weights, and transformers as the judge of what they mean."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def random_model(folder, family="llama", dtype=torch.float32, saving=None, **settings):
    """Saves a model whose config.json has exactly these settings, and returns it in float32.

    The weights are large enough for every setting to show in the result.
    """
    sizes = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2} if family == "gpt2" else SIZES
    text = json.dumps({"model_type": family} | sizes | settings)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    for name, values in model.requires_grad_(False).named_parameters():
        if values.ndim > 1 and not name.endswith("bias"):
            values.normal_(0, 0.2)
        else:
            values += torch.randn_like(values) * 0.3
        values.copy_(values.to(dtype))
    state = {name: values.to(dtype) for name, values in model.state_dict().items()}
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    model.save_pretrained(folder, state_dict=state, **(saving or {}))
    (folder / "config.json").write_text(text)
    return model.eval()


def change_config(folder, name="config.json", **settings):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))


def read_tensors(folder, name="model.safetensors"):
    return {key: values.clone() for key, values in safetensors.load_file(folder / name).items()}


def write_tensors(folder, tensors, name="model.safetensors"):
    dense = {key: values.contiguous().clone() for key, values in tensors.items()}
    safetensors.save_file(dense, folder / name, {"format": "pt"})


def random_prompts(lengths):
    random = np.random.default_rng(0)
    return [random.integers(SIZES["vocab_size"], size=length).tolist() for length in lengths]


@torch.no_grad()
def errors(llm, model, lengths=(1, 7, 37), new=6, **settings):
    """How far each sampled token's log-probability is from that of transformers, in one batch of prompts."""
    prompts = random_prompts(lengths)
    results = llm.generate(prompts, new, temperature=2, seed=1, ignore_eos=True, logprobs=True, **settings)
    differences = []
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.tokens) == new
        # A pass for each token, since LongRoPE makes the earlier positions depend on the length.
        for count, (token, logprob) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
            logits = model(torch.tensor([prompt + result.tokens[:count]]), use_cache=False).logits[0, -1]
            differences.append(abs(logits.float().log_softmax(-1)[token].item() - logprob))
    return np.array(differences)


def assert_matches(llm, model, **settings):
    assert errors(llm, model, **settings).max() < 2e-4
