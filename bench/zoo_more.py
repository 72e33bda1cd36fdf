"""Further architectures of the zoo's kinds, which show how far its gains carry: `race.py --zoo zoo_more`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from zoo import Call, Workload, classifier, hf, prefill


def qwen3() -> Workload:
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    return prefill(hf("Qwen3ForCausalLM", "Qwen3Config", **sizes, **heads), 4096)


def phi() -> Workload:
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 32, "partial_rotary_factor": 0.4}
    return prefill(hf("PhiForCausalLM", "PhiConfig", **sizes, **heads), 2048)


def gemma3() -> Workload:
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 6, "vocab_size": 32000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 1024}
    return prefill(hf("Gemma3ForCausalLM", "Gemma3TextConfig", **sizes, **heads), 4096)


def denoiser(model: nn.Module, *inputs: Tensor) -> Workload:
    return Call(model, lambda m, *x: m(*x, return_dict=False)[0]), inputs


def wan() -> Workload:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4)
    return denoiser(model, torch.randn(1, 16, 4, 60, 80), torch.tensor([500]), torch.randn(1, 512, 4096))


def sd3() -> Workload:
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(
        num_layers=4, num_attention_heads=24, caption_projection_dim=1536, pos_embed_max_size=192
    )
    latents, text, pooled = torch.randn(2, 16, 128, 128), torch.randn(2, 154, 4096), torch.randn(2, 2048)
    return denoiser(model, latents, text, pooled, torch.tensor([500, 500]))


def vae_encoder() -> Workload:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    model = AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks)
    return model.encoder, (torch.randn(2, 3, 384, 640),)


class Speech(nn.Module):
    """A convolution over a spectrogram, and three layers of bidirectional GRUs."""

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Conv1d(80, 256, 5, stride=2, padding=2)
        self.recurrent = nn.GRU(256, 384, num_layers=3, bidirectional=True)
        self.head = nn.Linear(768, 64)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.recurrent(self.front(x).relu().permute(2, 0, 1))[0])


ZOO: dict[str, Callable[[], Workload]] = {
    "qwen3": qwen3,
    "phi": phi,
    "gemma3": gemma3,
    "wan": wan,
    "sd3": sd3,
    "vae_encoder": vae_encoder,
    "densenet": lambda: classifier("densenet121", 32),
    "regnet": lambda: classifier("regnety_032", 32),
    "resnext": lambda: classifier("resnext101_32x8d", 16),
    "gru": lambda: (Speech(), (torch.randn(8, 80, 400),)),
}
