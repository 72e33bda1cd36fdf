"""Trained models and real photographs, fetched once into the folder that INGOT_TEST_MODELS names.

PyTorch and the network are needed only for what the folder lacks.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ.get("INGOT_TEST_MODELS", Path(__file__).parents[3] / "build" / "models"))
PHOTOGRAPHS = ("chelsea", "coffee", "rocket", "astronaut", "camera", "coins", "brick", "hubble_deep_field")


def cached(name):
    """Turns a function that writes a file into one that returns its path, writing it only once."""

    def decorate(write):
        def path():
            if not (FOLDER / name).exists():
                FOLDER.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=FOLDER) as drafts, skipped_without_packages(name):
                    write(Path(drafts) / name)
                    (Path(drafts) / name).replace(FOLDER / name)
            return FOLDER / name

        return path

    return decorate


@contextlib.contextmanager
def skipped_without_packages(name):
    try:
        yield
    except ModuleNotFoundError as error:
        pytest.skip(f"{FOLDER} lacks {name}, and making it needs the package {error.name}")


def download_from_minilm(name, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), path)


@cached("minilm.onnx")
def minilm(path):
    download_from_minilm("onnx/model.onnx", path)


@cached("minilm_tokenizer.json")
def minilm_tokenizer(path):
    download_from_minilm("tokenizer.json", path)


def export_classifier(model, path):
    import torch

    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        opset_version=20,
        external_data=False,
        verbose=False,
    )


@cached("resnet18.onnx")
def resnet18(path):
    import timm

    export_classifier(timm.create_model("resnet18.a1_in1k", pretrained=True), path)


@cached("resnet50.onnx")
def resnet50(path):
    from transformers import AutoModelForImageClassification

    export_classifier(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), path)


@cached("photographs.npy")
def photograph_pixels(path):
    from PIL import Image, ImageOps
    from skimage import data

    images = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    np.save(path, np.stack([ImageOps.fit(image, (224, 224)) for image in images]))


def photographs():
    """The photographs as ImageNet classifiers take them: normalised, and channels first."""
    normalised = (np.load(photograph_pixels()) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normalised.astype(np.float32).transpose(0, 3, 1, 2)
