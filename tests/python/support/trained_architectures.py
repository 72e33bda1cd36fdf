"""Trained transformers as each of PyTorch's two exporters writes them, with their sizes left symbolic."""

import shutil

from trained_models import cached

EXPORTERS = ("dynamo", "torchscript")
FLAN_T5 = "google/flan-t5-small"
GPT2 = "openai-community/gpt2"
GPT2_CACHE = [f"{kind}{layer}" for layer in range(12) for kind in ("key", "value")]
WHISPER = "openai/whisper-tiny"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def export(model, forward, inputs, outputs, path, exporter):
    """Exports `forward(model, *inputs)`. `inputs` maps names to an example and its symbolic axes."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *arguments):
            return forward(self.model, *arguments)

    if exporter == "dynamo":
        free = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values())
        options = {"dynamo": True, "dynamic_shapes": (free,), "external_data": False, "opset_version": 20}
    else:
        named = {name: axes for name, (_, axes) in inputs.items()}
        options = {"dynamo": False, "dynamic_axes": named, "opset_version": 17}
    examples = tuple(example for example, _ in inputs.values())
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            examples,
            path,
            input_names=[*inputs],
            output_names=outputs,
            verbose=False,
            **options,
        )


def exported(write):
    """Turns `write(path, exporter)` into a function of the exporter that returns the cached file."""
    return lambda exporter: cached(f"{write.__name__}_{exporter}.onnx")(lambda path: write(path, exporter))()


def downloaded(name, repository, file):
    def write(path):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, file), path)

    return cached(name)(write)


gpt2_tokenizer = downloaded("gpt2_tokenizer.json", GPT2, "tokenizer.json")
whisper_tokenizer = downloaded("whisper_tokenizer.json", WHISPER, "tokenizer.json")
flan_t5_tokenizer = downloaded("flan_t5_tokenizer.json", FLAN_T5, "tokenizer.json")
kokoro = downloaded("kokoro.onnx", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
kokoro_tokenizer = downloaded(
    "kokoro_tokenizer.json", "onnx-community/Kokoro-82M-v1.0-ONNX", "tokenizer.json"
)
voice = downloaded("voice.onnx", "rhasspy/piper-voices", VOICE)
voice_settings = downloaded("voice.json", "rhasspy/piper-voices", VOICE + ".json")


@exported
def gpt2(path, exporter):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    def forward(model, tokens, mask, positions, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    inputs = {
        "tokens": (torch.ones(2, 3, dtype=torch.long), {0: "batch", 1: "length"}),
        "mask": (torch.ones(2, 8, dtype=torch.long), {0: "batch", 1: "total"}),
        "positions": (torch.arange(5, 8).repeat(2, 1), {0: "batch", 1: "length"}),
        **{f"past_{name}": (torch.zeros(2, 12, 5, 64), {0: "batch", 2: "past"}) for name in GPT2_CACHE},
    }
    model = AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager")
    export(model, forward, inputs, ["logits", *GPT2_CACHE], path, exporter)


@exported
def whisper(path, exporter):
    import torch
    from transformers import WhisperForConditionalGeneration

    def forward(model, features, tokens):
        mask = torch.ones_like(tokens)
        return model(features, decoder_input_ids=tokens, decoder_attention_mask=mask, use_cache=False).logits

    inputs = {
        "features": (torch.zeros(2, 80, 3000), {0: "batch"}),
        "tokens": (torch.ones(2, 5, dtype=torch.long), {0: "batch", 1: "length"}),
    }
    export(
        WhisperForConditionalGeneration.from_pretrained(WHISPER), forward, inputs, ["logits"], path, exporter
    )


@exported
def detr(path, exporter):
    import torch
    from transformers import DetrForObjectDetection

    def forward(model, image):
        found = model(image)
        return found.logits, found.pred_boxes

    inputs = {"image": (torch.zeros(2, 3, 160, 224), {0: "batch", 2: "height", 3: "width"})}
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    export(model, forward, inputs, ["logits", "boxes"], path, exporter)


@exported
def vit(path, exporter):
    import torch
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"image": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    export(model, lambda model, image: model(image).logits, inputs, ["logits"], path, exporter)


@cached("flan_t5_encoder.onnx")
def flan_t5_encoder(path):
    import torch
    from transformers import T5EncoderModel

    inputs = {"tokens": (torch.ones(2, 5, dtype=torch.long), {0: "batch", 1: "length"})}
    model = T5EncoderModel.from_pretrained(FLAN_T5)
    export(model, lambda model, tokens: model(tokens).last_hidden_state, inputs, ["hidden"], path, "dynamo")
