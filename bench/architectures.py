"""Further architectures, with seeded random weights, to show that the speed is general."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class Called(nn.Module):
    """A transformers model as a function of tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


class Voice(Called):
    """Its output's length depends on the data, so it is neither replayed nor exported through dynamo."""


def classifier(name: str, batch: int) -> Workload:
    from torchvision import models

    model = models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):  # real statistics, and activations near their linear range
            layer.momentum = 1.0
            nn.init.constant_(layer.bias, 1.5)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model, (torch.randn(batch, 3, 224, 224),)


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = Called(GPT2LMHeadModel(GPT2Config()), lambda model, ids: model(ids, use_cache=False).logits)
    return model, (torch.randint(50000, (1, 128)),)


def whisper_tiny() -> Workload:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    def call(model: nn.Module, sound: Tensor, ids: Tensor) -> Any:
        return model(sound, decoder_input_ids=ids, use_cache=False).logits

    model = Called(WhisperForConditionalGeneration(WhisperConfig()), call)
    return model, (torch.randn(1, 80, 3000), torch.randint(50000, (1, 32)))


def detr() -> Workload:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    def call(model: nn.Module, image: Tensor) -> Any:
        found = model(image)
        return found.logits, found.pred_boxes

    model = DetrForObjectDetection(DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"])))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):  # its batch norms are frozen, so the weights must keep the range
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return Called(model, call), (torch.randn(1, 3, 800, 1056),)


def vit_base() -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(num_labels=1000))
    return Called(model, lambda model, image: model(image).logits), (torch.randn(8, 3, 224, 224),)


def voice() -> Workload:
    """VITS with the decoder sizes of a medium Piper voice, and no noise."""
    from transformers import VitsConfig, VitsModel

    config = VitsConfig(
        upsample_initial_channel=256, upsample_rates=[8, 8, 4], upsample_kernel_sizes=[16, 16, 8],
        resblock_kernel_sizes=[3, 5, 7], resblock_dilation_sizes=[[1, 2], [2, 6], [3, 12]],
        noise_scale=0.0, noise_scale_duration=0.0,
    )  # fmt: skip
    return Voice(VitsModel(config), lambda model, ids: model(ids).waveform), (torch.randint(38, (1, 128)),)


ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    "convnext_tiny": lambda: classifier("convnext_tiny", 32),
    "efficientnet_b0": lambda: classifier("efficientnet_b0", 32),
    "vgg16": lambda: classifier("vgg16", 16),
    "gpt2": gpt2,
    "whisper_tiny": whisper_tiny,
    "detr": detr,
    "vit_base": vit_base,
    "voice": voice,
}
