"""LoRA adapters that PEFT has written give PEFT's results."""

import pytest

import ingot
from random_checkpoints import (
    assert_matches,
    change_config,
    random_model,
    read_tensors,
    torch,
    write_tensors,
)

peft = pytest.importorskip("peft")

WEIGHTS = "adapter_model.safetensors"
CASES = {
    "llama": (
        {},
        {
            "target_modules": "all-linear",
            "r": 5,
            "rank_pattern": {"v_proj": 11},
            "alpha_pattern": {r"1\.mlp\.up_proj": 3},
        },
    ),
    "phi3": (
        {},
        {"target_modules": ["qkv_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1]},
    ),
    "gpt2": (
        {"n_embd": 48, "n_layer": 2, "n_head": 3},
        {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    ),
    "mixtral": ({"num_local_experts": 3}, {"target_modules": ["q_proj", "o_proj"]}),
}


def adapted(model, folder, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=7, **settings))
    for name, values in model.requires_grad_(False).named_parameters():
        if "lora_" in name:
            values.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("sim", marks=pytest.mark.slow), "cuda", "hip"], indirect=True
)
@pytest.mark.parametrize(
    "family", [f if f == "llama" else pytest.param(f, marks=pytest.mark.slow) for f in CASES]
)
def test_an_adapter_matches_peft(tmp_path, target, family):
    sizes, settings = CASES[family]
    model = adapted(random_model(tmp_path, family, **sizes), tmp_path / "lora", **settings)
    llm = ingot.LLM(tmp_path, target)
    llm.add_adapter("lora", tmp_path / "lora")
    assert_matches(llm, model, adapter="lora")
    with model.disable_adapter():
        assert_matches(llm, model)


def test_what_is_not_a_plain_lora_for_this_model_is_refused(tmp_path):
    folder = tmp_path / "lora"
    adapted(random_model(tmp_path), folder, target_modules=["q_proj"])
    llm = ingot.LLM(tmp_path, "cpu")
    config, tensors = (folder / "adapter_config.json").read_text(), read_tensors(folder, WEIGHTS)
    for key, value in {"use_dora": True, "peft_type": "IA3", "init_lora_weights": "pissa"}.items():
        change_config(folder, "adapter_config.json", **{key: value})
        with pytest.raises(ingot.UnsupportedError, match=key):
            llm.add_adapter("lora", folder)
        (folder / "adapter_config.json").write_text(config)
    for name, message in {
        "base_model.model.lm_head.weight": "has the tensor 'base_model.model.lm_head.weight'",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight": r"calls for the shape \[64, 8\]",
    }.items():
        write_tensors(folder, tensors | {name: torch.ones(3, 3)}, WEIGHTS)
        with pytest.raises(ingot.ModelError, match=message):
            llm.add_adapter("lora", folder)
