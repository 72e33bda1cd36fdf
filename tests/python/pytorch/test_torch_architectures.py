"""Architectures from timm, transformers and diffusers, tiny and with random weights, against eager mode."""

import pytest

from torch_support import compiled, error_of, fresh_compiler, on_devices, recorded_compilations, torch  # noqa: F401

pytestmark = pytest.mark.slow

SHALLOW, ONE_BLOCK = {"depths": (1, 1, 1, 1)}, {"depth": 1, "img_size": 64}
WINDOWED = {"img_size": 56, "depths": (2, 1), "num_heads": (2, 4), "embed_dim": 16}
TIMM = {
    **{name: {} for name in (
        "resnet10t", "test_resnet", "test_byobnet", "test_efficientnet", "test_efficientnet_gn",
        "test_efficientnet_evos", "test_nfnet", "test_mambaout", "lcnet_035", "test_convnext",
        "mobilenetv3_small_050", "regnetx_002", "efficientvit_b0",
    )},
    **dict.fromkeys((
        "test_vit", "test_vit3", "deit_tiny_distilled_patch16_224", "beit_base_patch16_224", "convit_tiny",
        "vit_relpos_small_patch16_224", "cait_xxs24_224", "xcit_nano_12_p16_224",
        "vit_pe_core_tiny_patch16_384",
    ), ONE_BLOCK),
    **dict.fromkeys((
        "convnextv2_atto", "inception_next_atto", "pvt_v2_b0", "davit_tiny", "edgenext_xx_small",
        "fasternet_t0", "starnet_s050",
    ), SHALLOW),
    "swin_tiny_patch4_window7_224": WINDOWED,
    "swinv2_tiny_window8_256": WINDOWED | {"img_size": 64},
    "eva02_tiny_patch14_224": {"img_size": 56, "depth": 1},
}  # fmt: skip

# Each replaces the setting of that name, wherever a configuration has it.
TINY = {
    "vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
    "hidden_size": 32, "d_model": 32, "embedding_size": 32, "intermediate_size": 48,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "d_ff": 48, "ffn_dim": 48, "word_embed_proj_dim": 32, "num_hidden_layers": 1,
    "encoder_layers": 1, "decoder_layers": 1, "num_decoder_layers": 1, "num_attention_heads": 4,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "d_kv": 8, "num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "image_size": 64, "use_cache": False,
}  # fmt: skip
WORDS, PIXELS = ("input_ids", "attention_mask"), ("pixel_values",)
PAIRS = (*WORDS, "decoder_input_ids")
SOUND = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1,
}  # fmt: skip
TRANSFORMERS = {
    **{name: ({}, WORDS) for name in (
        "bert", "roberta", "albert", "distilbert", "electra", "mpnet", "roformer", "convbert",
        "nystromformer", "gpt2", "gpt_neox", "opt", "bloom", "mpt", "falcon", "llama", "mistral", "qwen2",
        "qwen3", "gemma", "phi", "phi3", "olmo2", "cohere", "granite", "starcoder2", "stablelm", "mixtral",
        "qwen3_moe", "olmoe", "gpt_oss", "glm4", "nemotron", "persimmon", "qwen2_moe",
    )},
    "deberta-v2": ({"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, WORDS),
    "modernbert": ({"cls_token_id": 1, "sep_token_id": 2}, WORDS),
    "gptj": ({"rotary_dim": 4}, WORDS),
    "gemma2": ({"sliding_window": 4}, WORDS),
    "gemma3_text": ({"sliding_window": 4}, WORDS),
    "llama4_text": ({"intermediate_size_mlp": 48}, WORDS),
    "deepseek_v2": (LATENT, WORDS),
    "deepseek_v3": (LATENT, WORDS),
    "fnet": ({}, ("input_ids",)),
    "mamba": ({"intermediate_size": 64}, ("input_ids",)),
    "t5": ({}, PAIRS),
    "bart": ({}, PAIRS),
    "m2m_100": ({}, PAIRS),
    "whisper": ({"num_mel_bins": 8, "max_source_positions": 10}, ("input_features", "decoder_input_ids")),
    "wav2vec2": (SOUND, ("input_values",)),
    "wavlm": (SOUND, ("input_values",)),
    "hubert": (SOUND, ("input_values",)),
    "poolformer": ({"depths": [1, 1, 1, 1]}, PIXELS),
    "focalnet": ({"depths": [1, 1, 1, 1]}, PIXELS),
    "dinov2": ({}, PIXELS),
    "yolos": ({"image_size": [32, 48]}, PIXELS),
    "clip": ({}, (*WORDS, *PIXELS)),
    "siglip": ({}, (*WORDS, *PIXELS)),
    "segformer": ({"depths": [1, 1, 1, 1]}, PIXELS),
}  # fmt: skip

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}
IMAGE, TEXT, POOLED = (2, 4, 8, 8), (2, 5, 16), (2, 16)
# Each has its settings, and the shapes of its inputs.
DIFFUSERS = {
    "UNet2DModel": (
        BLOCKS | {"in_channels": 4, "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
                  "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": IMAGE, "timestep": (2,)},
    ),
    "UNet2DConditionModel": (
        BLOCKS | {"cross_attention_dim": 16, "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
                  "up_block_types": ("UpBlock2D", "UpBlock2D"), "mid_block_type": None},
        {"sample": IMAGE, "timestep": (2,), "encoder_hidden_states": TEXT},
    ),
    "AutoencoderKL": (
        BLOCKS | {"in_channels": 4, "down_block_types": ("DownEncoderBlock2D",) * 2,
                  "up_block_types": ("UpDecoderBlock2D",) * 2},
        {"sample": IMAGE},
    ),
    "VQModel": ({"in_channels": 4, "block_out_channels": (8,), "norm_num_groups": 4}, {"sample": IMAGE}),
    "Transformer2DModel": (
        HEADS | {"in_channels": 4, "norm_num_groups": 2, "cross_attention_dim": 16},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "PixArtTransformer2DModel": (
        HEADS | {"sample_size": 8, "cross_attention_dim": 24, "caption_channels": 16},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT, "timestep": (2,)},
    ),
    "SD3Transformer2DModel": (
        HEADS | {"sample_size": 8, "in_channels": 4, "joint_attention_dim": 16, "caption_projection_dim": 24,
                 "pooled_projection_dim": 16},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT, "pooled_projections": POOLED,
         "timestep": (2,)},
    ),
    "FluxTransformer2DModel": (
        HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 16,
                 "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 4)},
        {"hidden_states": (2, 6, 4), "encoder_hidden_states": TEXT, "pooled_projections": POOLED,
         "timestep": (2,), "img_ids": (6, 3), "txt_ids": (5, 3)},
    ),
    "WanTransformer3DModel": (
        HEADS | {"in_channels": 4, "text_dim": 16, "ffn_dim": 32, "rope_max_seq_len": 16},
        {"hidden_states": (2, 4, 2, 8, 8), "timestep": (2,), "encoder_hidden_states": TEXT},
    ),
    "SanaTransformer2DModel": (
        HEADS | {"in_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 12,
                 "cross_attention_dim": 24, "caption_channels": 16, "sample_size": 8},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT, "timestep": (2,)},
    ),
}  # fmt: skip


def assert_matches(model, inputs, device, compilations):
    # Layer scales and last norms start at zero, which would hide their branches.
    for parameter in model.parameters():
        if (parameter.abs() < 1e-3).all():
            torch.nn.init.normal_(parameter, std=0.2)
    model, inputs = model.eval().to(device), {name: x.to(device) for name, x in inputs.items()}
    with torch.no_grad():
        expected, actual = (
            torch.utils._pytree.tree_leaves(call(**inputs))
            for call in (model, compiled(model, fullgraph=False))
        )
    assert compilations
    assert len(actual) == len(expected) > 0
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert error_of(got, wanted) < 1e-4


def tiny(kind, settings):
    usual = kind()
    chosen = {name: value for name, value in TINY.items() if isinstance(getattr(usual, name, ""), int | None)}
    chosen = {kind.attribute_map.get(name, name): value for name, value in chosen.items()}
    chosen = {
        name: value for name, value in chosen.items() if not isinstance(getattr(kind, name, 0), property)
    }
    parts = {
        name: tiny(part, {}).to_dict()
        for name, part in kind.sub_configs.items()
        if name.endswith(("text_config", "vision_config"))
    }
    return kind(**chosen | parts | settings)


@on_devices
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, target, compilations):
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **TIMM[name])
    side = TIMM[name].get("img_size", 64)
    assert_matches(model, {"x": torch.randn(2, 3, side, side)}, target, compilations)


@on_devices
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name, target, compilations):
    transformers = pytest.importorskip("transformers")
    settings, names = TRANSFORMERS[name]
    model = transformers.AutoModel.from_config(tiny(transformers.CONFIG_MAPPING[name], settings))
    inputs = {
        "input_ids": torch.randint(3, 99, (2, 12)),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
        "decoder_input_ids": torch.randint(3, 99, (2, 5)),
        "input_features": torch.randn(2, 8, 20),
        "input_values": torch.randn(2, 200),
        "pixel_values": torch.randn(2, 3, 64, 64),
    }
    assert_matches(model, {key: inputs[key] for key in names}, target, compilations)


@on_devices
@pytest.mark.parametrize("name", DIFFUSERS)
def test_diffusers(name, target, compilations):
    settings, shapes = DIFFUSERS[name]
    model = getattr(pytest.importorskip("diffusers"), name)(**settings)
    assert_matches(model, {key: torch.rand(shape) for key, shape in shapes.items()}, target, compilations)
