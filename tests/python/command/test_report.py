"""The page of `ingot perf --report`, and names that look like code."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import ingot
from command_support import facts, folder  # noqa: F401
from quantizable_models import convolutional
from small_models import assert_layer_output, layer, layer_input

MARKUP = """</title></svg><script>alert("é")</script><img src=x onerror='alert(1)'>&amp;"""
TAGS = "a body br dd div dl dt h1 h2 html meta nav p path rect small style svg table td text th title tr"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.elements, self.words = [], []
        self.feed(Path(file).read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data)


def test_the_page_holds_every_step_and_layer_as_text():
    model = convolutional()
    for number, node in enumerate(model.graph.node):
        node.name = f"{MARKUP}{number}"
    onnx.save(model, "<b>.onnx")
    shown = facts("perf", "<b>.onnx", "--cpu", "--int8", "-n", "1", "--report", "page.html")
    page = Page("page.html")
    assert {tag for tag, _ in page.elements} <= set(TAGS.split())
    names = {each.get("id") for _, each in page.elements}
    links = [each["href"] for _, each in page.elements if "href" in each]
    assert {link.removeprefix("#") for link in links} <= names
    assert sum(link.startswith("#step-") for link in links) == len(shown["steps"]) > 3
    assert sum(tag == "path" for tag, _ in page.elements) == 1 + sum(
        len(s["sources"]) for s in shown["steps"]
    )
    assert shown["layers"]
    assert {each["name"] for each in shown["steps"] + shown["layers"]} | {"<b>.onnx"} <= set(page.words)


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
def test_names_are_not_code_in_kernels(target):
    model = layer()
    name = '*/ " \\\n#error a name became code\n // \\'
    model.graph.node[0].name = model.graph.node[1].name = model.graph.name = name
    model.graph.node[0].input[0] = model.graph.input[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    program = ingot.compile(model, target, kernels=["portable"], dump="dump")
    assert_layer_output(np.asarray(program.run({name: layer_input()})["y"]), layer_input())
    sources = [file.read_text() for file in Path("dump").rglob("*.cu")]
    assert sources
    assert not any("#error a name" in source for source in sources)
