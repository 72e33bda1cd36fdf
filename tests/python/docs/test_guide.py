"""Runs the README and each page of the guide as a reader would: every example in order, in one folder.

A `text` block is what the example before it prints. That is on the CPU, unless the example needs a GPU.
"""

import contextlib
import doctest
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest

import ingot
from manual import ROOT, classifier
from server_support import serving

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guide/*.md"))]
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = "stable-diffusion-v1-5/stable-diffusion-v1-5"
DOWNLOADED_MODEL = "Xenova/all-MiniLM-L6-v2"
# tests/install covers pip, CI is `./dev test`, and the script of `./dev run` has a test below.
INSTALLS = ("pip ", "./dev ")
# The entry points of an installed package.
COMMANDS = {"ingot": "main", "migraphx-driver": "migraphx_driver"}
SESSION = """
import json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    exec(json.loads(line), names)
    print("\\0", flush=True)
"""
HAS_GPU = ingot.to_device(b"\0").device != "cpu"


@dataclass
class Example:
    language: str
    code: str
    needs_gpu: bool
    prints: str | None = None
    numbers_vary: bool = False

    def matches(self, printed):
        number = r"\d+(\.\d+)?(e[+-]\d+)?"
        texts = [re.sub(number, "0", each) if self.numbers_vary else each for each in (self.prints, printed)]
        return doctest.OutputChecker().check_output(*texts, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def examples_of(text):
    examples = []
    for remark, language, code in re.findall(
        r"^(?:<!-- ([\w ]+) -->\n\n)?```(\w+)\n(.*?)^```$", text, re.M | re.S
    ):
        assert remark in ("", "needs a GPU", "numbers vary") and language in ("python", "sh", "text")
        if language == "text":
            examples[-1].prints, examples[-1].numbers_vary = code, remark == "numbers vary"
        else:
            examples.append(Example(language, code, remark == "needs a GPU"))
    return examples


class Reader:
    """Has a Python session, a shell, and any server that the page has started."""

    def __init__(self, processes):
        self.processes, self.address = processes, "127.0.0.1:8000"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.session = processes.enter_context(subprocess.Popen([sys.executable, "-c", SESSION], **pipes))

    def python(self, code):
        for module in re.findall(r"^(?:import|from) (\w+)", code, re.M):
            if importlib.util.find_spec(module) is None:
                pytest.skip(f"{module} is not installed")
        print(json.dumps(code.replace("127.0.0.1:8000", self.address)), file=self.session.stdin, flush=True)
        printed = ""
        while not printed.endswith("\0\n"):
            printed += (line := self.session.stdout.readline())
            assert line, f"this example failed:\n{code}"
        return printed.removesuffix("\0\n")

    def sh(self, code):
        return "".join(self.command(line) for line in code.splitlines() if not line.startswith(INSTALLS))

    def command(self, line):
        name, *words = shlex.split(line, comments=True)
        if words[0] == "serve":
            self.address = self.processes.enter_context(serving(*words[1:])).http
            return ""
        entry = [sys.executable, "-c", f"from ingot.__main__ import {COMMANDS[name]} as main; main()"]
        done = subprocess.run([*entry, *words], input="Hello!\n", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def save_tiny_pipeline(folder):
    """Stable Diffusion's parts and image size, with a few random channels."""
    diffusers = pytest.importorskip("diffusers")
    transformers = pytest.importorskip("transformers")
    unet = diffusers.UNet2DConditionModel(
        sample_size=64,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=(32,) * 4, **blocks)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (vae, encoder, tokenizer, unet, scheduler, None, None)
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)


def skip_unless_downloading(config):
    if not (config.getoption("--slow") or config.getoption("--frameworks")):
        pytest.skip("downloads a model: pass --frameworks or --slow")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page(page, tmp_path, monkeypatch, pytestconfig):
    text, is_slow = page.read_text(), pytestconfig.getoption("--slow")
    examples = [example for example in examples_of(text) if HAS_GPU or not example.needs_gpu]
    if not examples:
        pytest.skip("needs a GPU")
    if DOWNLOADED_MODEL in text:
        skip_unless_downloading(pytestconfig)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if "INGOT_MIGRAPHX_GPU=cpu" in text and not HAS_GPU:
        monkeypatch.setenv("INGOT_MIGRAPHX_GPU", "cpu")
    if page.name == "README.md":  # The reader's own model.
        onnx.save(classifier(), "model.onnx")
    # A folder takes the place of the hub's model of that name.
    has_stand_in = LANGUAGE_MODEL in text and not is_slow
    if has_stand_in:
        os.makedirs(LANGUAGE_MODEL)
        pytest.importorskip("tiny_llama").TinyLlama(Path(LANGUAGE_MODEL)).with_tokenizer()
    if PIPELINE in text:
        save_tiny_pipeline(PIPELINE)

    with contextlib.ExitStack() as processes:
        reader = Reader(processes)
        for example in examples:
            printed = getattr(reader, example.language)(example.code)
            is_random = has_stand_in and re.search(r"\bllm\b|\bchat\b", example.code)
            if example.prints and example.needs_gpu == HAS_GPU and not is_random:
                assert example.matches(printed), printed


def test_the_script_of_dev_run(pytestconfig):
    skip_unless_downloading(pytestconfig)
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / "rank_sentences.py"], text=True)
    assert re.findall(r"ms\)\n +[\d.]+ +(\w+)", printed) == ["Knead", "Restart", "Puppies"]


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_a_page_opens_with_an_example_and_what_it_prints(page):
    assert any(example.prints for example in examples_of(page.read_text().partition("\n## ")[0]))
