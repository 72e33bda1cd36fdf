"""Architectures from timm and transformers, small and with random weights, against eager PyTorch."""

import pytest

from torch_support import compiled, error_of, fresh_compiler, on_devices, torch  # noqa: F401

pytestmark = pytest.mark.slow

SHALLOW = {"depths": (1, 1, 1, 1)}
TIMM = {
    "resnet10t": (64, {}),
    "test_efficientnet": (64, {}),
    "mobilenetv3_small_050": (64, {}),
    "test_nfnet": (64, {}),
    "convnextv2_atto": (64, SHALLOW),
    "test_vit": (160, {"depth": 2}),
    "swin_tiny_patch4_window7_224": (
        112,
        {"img_size": 112, "depths": (2, 1), "num_heads": (2, 4), "embed_dim": 16},
    ),
    "eva02_tiny_patch14_224": (56, {"img_size": 56, "depth": 2}),
    "mixer_s16_224": (64, {"img_size": 64}),
    "poolformer_s12": (64, {}),
}

TEXT = {
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
PAIR = {
    "vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
WORDS, PIXELS = ("input_ids", "attention_mask"), ("pixel_values",)
TRANSFORMERS = {
    "bert": (TEXT, WORDS),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, WORDS),
    "gpt2": (TEXT | {"use_cache": False}, WORDS),
    "llama": (DECODER, WORDS),
    "gemma2": (DECODER | {"head_dim": 8, "sliding_window": 4}, WORDS),
    "bloom": (TEXT | {"use_cache": False}, WORDS),
    "t5": (
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "use_cache": False},
        (*WORDS, "decoder_input_ids"),
    ),
    "whisper": (
        PAIR | {"num_mel_bins": 8, "max_source_positions": 10},
        ("input_features", "decoder_input_ids"),
    ),
    "wav2vec2": (
        TEXT
        | {
            "conv_dim": (16, 16),
            "conv_stride": (5, 2),
            "conv_kernel": (10, 3),
            "num_conv_pos_embeddings": 16,
        },
        ("input_values",),
    ),
    "segformer": ({"depths": [1, 1, 1, 1]}, PIXELS),
}


def assert_matches(model, inputs):
    with torch.no_grad():
        actual, expected = (
            torch.utils._pytree.tree_leaves(call(**inputs)) for call in (compiled(model), model)
        )
    assert len(actual) == len(expected) > 0
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        assert error_of(got, wanted) < 1e-4


def enlivened(model, device):
    """Layer scales and last norms start at zero, which would hide their branches."""
    for parameter in model.parameters():
        if parameter.abs().max() < 1e-3:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.eval().to(device)


@on_devices
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, target):
    side, settings = TIMM[name]
    model = pytest.importorskip("timm").create_model(name, num_classes=10, **settings)
    assert_matches(enlivened(model, target), {"x": torch.randn(2, 3, side, side, device=target)})


@on_devices
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name, target):
    transformers = pytest.importorskip("transformers")
    settings, names = TRANSFORMERS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    inputs = {
        "input_ids": torch.randint(3, 99, (2, 12)),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long(),
        "decoder_input_ids": torch.randint(3, 99, (2, 5)),
        "input_features": torch.randn(2, 8, 20),
        "input_values": torch.randn(2, 200),
        "pixel_values": torch.randn(2, 3, 64, 64),
    }
    assert_matches(enlivened(model, target), {key: inputs[key].to(target) for key in names})
