"""The examples in the manual, and the model that they speak of."""

import re
from pathlib import Path

import numpy as np

from small_models import parse_model

ROOT = Path(__file__).parents[3]


def blocks(page, language):
    return re.findall(rf"^```{re.escape(language)}\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)


def classifier(input_name="image", side="224"):
    random = np.random.default_rng(0)
    text = f"""
    g (float[batch,3,{side},{side}] {input_name}) => (float[batch,10] logits) {{
        a = Conv <strides = [32, 32]> ({input_name}, filters, bias)
        b = Relu (a)
        c = ReduceMean <axes = [2, 3], keepdims = 0> (b)
        [lm_head] logits = MatMul (c, matrix)
    }}"""
    shapes = {"filters": (32, 3, 3, 3), "bias": (32,), "matrix": (32, 10)}
    return parse_model(
        text, {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    )


def images(side=224):
    return list(np.random.default_rng(1).normal(size=(6, 1, 3, side, side)).astype(np.float32))
