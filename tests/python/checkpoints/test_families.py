"""Every family, with unusual settings in both of transformers' spellings, against its log-probabilities."""

import pytest

import ingot
from random_checkpoints import assert_matches, random_model, read_tensors, torch, write_tensors

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32}
LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5], "long_factor": [1.5, 2.0, 4.0, 8.0, 9.0, 20.0]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 11, "sliding_window": 5}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 64}

CASES = {
    "llama": {
        "rope_scaling": LLAMA3,
        "rope_theta": 500.0,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 24,
    },
    "llama-new": {"rope_parameters": LLAMA3 | {"rope_theta": 300.0}, "tie_word_embeddings": True},
    "llama-linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, "num_key_value_heads": None},
    "llama-dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rms_norm_eps": 0.01},
    "llama-yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "mscale": 0.7,
            "mscale_all_dim": 1.3,
            ORIGINAL: 32,
        }
    },
    "llama-yarn-betas": {
        "rope_scaling": {
            "type": "yarn",
            "factor": 2.0,
            "beta_fast": 6,
            "beta_slow": 2,
            "attention_factor": 1.3,
        },
        ORIGINAL: 64,
    },
    "llama-proportional": {
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0}
    },
    "llama-ignored": {"sliding_window": 3, "partial_rotary_factor": 0.5, "final_logit_softcapping": 1.0},
    "mistral": {"sliding_window": 6, "head_dim": 8, "num_key_value_heads": 1, "attention_bias": True},
    "mistral-listed": {"sliding_window": 4, "head_dim": 16, "layer_types": [FULL, SLIDING]},
    "mixtral": EXPERTS | {"sliding_window": 9, "hidden_act": "gelu"},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen2-unused-window": {
        "sliding_window": 5,
        "max_window_layers": 0,
        "rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 32},
    },
    "qwen3": {
        "head_dim": 32,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 17,
        "layer_types": [SLIDING, FULL],
    },
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 8},
    "qwen3_moe-normalized": QWEN_EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2, "head_dim": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma2-uncapped": GEMMA
    | {
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "layer_types": [FULL, SLIDING],
        "hidden_act": "relu",
        "tie_word_embeddings": False,
    },
    "gemma3_text": GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_theta": 700.0,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "attn_logit_softcapping": 1.0,
    },
    "gemma3_text-new": GEMMA
    | {
        "layer_types": [FULL, SLIDING],
        "rope_parameters": {
            FULL: LLAMA3,
            SLIDING: {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
        },
        "final_logit_softcapping": 4.0,
        "attention_bias": True,
    },
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 10, "rope_theta": 90.0},
    "phi3-short": {
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope"} | LONGROPE,
        ORIGINAL: 64,
    },
    # One sequence stays short, one is long, and one outgrows the short factors while it is generated.
    "phi3-long": {
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75} | LONGROPE,
        ORIGINAL: 9,
    },
    "gpt_oss": EXPERTS | {"head_dim": 16, "sliding_window": 5},
    "gpt_oss-old": EXPERTS
    | {
        "head_dim": 8,
        "sliding_window": 20,
        "layer_types": [FULL, SLIDING],
        "attention_bias": False,
        "rope_theta": 900.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": False, ORIGINAL: 32},
    },
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
        "mlp_bias": True,
    },
    "smollm3-listed": {"no_rope_layers": [0, 1], "sliding_window": 6, "tie_word_embeddings": False},
    "gpt2": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80, "layer_norm_epsilon": 0.01},
    "gpt2-unscaled": GPT2
    | {"scale_attn_weights": False, "activation_function": "relu", "tie_word_embeddings": False},
}
# Between them, these take every branch of the graph.
QUICK = {
    "cpu": ("llama", "qwen3_moe", "gemma3_text", "phi3-long", "gpt_oss", "smollm3", "gpt2"),
    "sim": ("gemma2",),
}
ACTIVATIONS = """gelu gelu_python gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh gelu_python_tanh
    quick_gelu relu relu2 relu6 leaky_relu hardswish mish sigmoid tanh linear swish""".split()  # noqa: SIM905

on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)


def each_case():
    for target in ("cpu", "sim", "cuda", "hip"):
        for case in CASES:
            is_quick = case in QUICK.get(target, QUICK["cpu"] + QUICK["sim"])
            yield pytest.param(target, case, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("target", "case"), list(each_case()), indirect=["target"])
def test_a_family_matches_transformers(tmp_path, target, case):
    model = random_model(tmp_path, case.partition("-")[0], **CASES[case])
    assert_matches(ingot.LLM(tmp_path, target), model)


@pytest.mark.slow
@on_cpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_matches_transformers(tmp_path, target, activation):
    model = random_model(tmp_path, hidden_act=activation, num_hidden_layers=1)
    assert_matches(ingot.LLM(tmp_path, target), model)


@on_cpu
def test_shards_of_bf16_are_read(tmp_path, target):
    model = random_model(tmp_path, dtype=torch.bfloat16, saving={"max_shard_size": "40KB"})
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_matches(ingot.LLM(tmp_path, target), model)


@on_cpu
@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe-normalized"])
def test_experts_are_also_read_from_one_tensor(tmp_path, target, case):
    model = random_model(tmp_path, case.partition("-")[0], **CASES[case])
    assert any(".experts.0." in name for name in read_tensors(tmp_path))
    write_tensors(tmp_path, model.state_dict())
    assert any(name.endswith(".experts.gate_up_proj") for name in read_tensors(tmp_path))
    assert_matches(ingot.LLM(tmp_path, target), model)


@on_cpu
def test_a_checkpoint_of_the_base_model_is_read(tmp_path, target):
    """As OpenAI's GPT-2 is stored."""
    model = random_model(tmp_path, "gpt2", **GPT2)
    write_tensors(tmp_path, model.transformer.state_dict())
    assert_matches(ingot.LLM(tmp_path, target), model)


@on_cpu
def test_tied_embeddings_may_be_stored_as_the_head(tmp_path, target):
    model = random_model(tmp_path, tie_word_embeddings=True)
    tensors = read_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    write_tensors(tmp_path, tensors)
    assert_matches(ingot.LLM(tmp_path, target), model)


@on_cpu
def test_yarn_allows_the_context_that_it_stretches_to(tmp_path, target):
    scaling = {"type": "yarn", "factor": 4.0, ORIGINAL: 16}
    model = random_model(tmp_path, "qwen2", max_position_embeddings=16, rope_scaling=scaling)
    assert ingot.LLM(tmp_path, target).max_context == 16
    assert_matches(ingot.LLM(tmp_path, target, max_context=64), model)
    with pytest.raises(ingot.OptionError, match="max_context is 65, but the model's context is 64"):
        ingot.LLM(tmp_path, target, max_context=65)


@on_cpu
def test_longrope_never_shares_pages_between_its_two_lengths(tmp_path, target):
    model = random_model(tmp_path, "phi3", **CASES["phi3-long"] | {ORIGINAL: 36})
    llm = ingot.LLM(tmp_path, target)
    # These prompts start alike.
    for length in (40, 20, 34, 36, 37, 20):
        assert_matches(llm, model, lengths=[length])
    assert llm.stats()["shared_tokens"] > 0
    assert llm.stats()["free_pages"] == llm.stats()["pages"]
