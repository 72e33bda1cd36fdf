"""Attention whose scores are changed point by point: FlexAttention, and the same spelt out and exported."""

import io
import math

import pytest

import ingot
from torch_support import compiled, error_of, fresh_compiler, nn, torch  # noqa: F401

flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = pytest.mark.filterwarnings("ignore")
on_gpus = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
HEADS, LENGTH = 4, 70


def mods(name, device):
    torch.manual_seed(1)
    slopes, table = torch.rand(HEADS).to(device), torch.randn(HEADS, 2 * LENGTH).to(device)
    documents = torch.arange(2 * LENGTH, device=device).view(2, LENGTH) // 30
    return {
        "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q), lambda b, h, q, k: q > k),
        "capped_table": (
            lambda s, b, h, q, k: 3 * torch.tanh(s * slopes[h]) + table[h][q - k + LENGTH],
            lambda b, h, q, k: documents[b][q] == documents[b][k],
        ),
        "checkers": (lambda s, b, h, q, k: torch.where((q + k + b) % 2 == 0, s * s, s.relu()), None),
        "buckets": (lambda s, b, h, q, k: s * (1 + torch.floor((q - k) / 41)), None),
    }[name]


def attentions(dump):
    (schedule,) = dump.rglob("schedule-0.txt")
    return schedule.read_text().count("attention<")


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
@pytest.mark.parametrize("name", ["alibi", "capped_table", "checkers", "buckets"])
def test_flex_attention_matches_eager(name, target, tmp_path):
    inputs = [torch.randn(2, LENGTH, heads, 16).half() for heads in (HEADS, 2, 2)]

    def attention_on(device):
        score_mod, mask_mod = mods(name, device)
        mask = mask_mod and flex.create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device=device)

        def attend(*inputs):
            y = flex.flex_attention(*(x.transpose(1, 2) for x in inputs), score_mod, mask, enable_gqa=True)
            return y.transpose(1, 2).view(2, LENGTH, -1)

        return attend

    device = "cuda" if target == "cuda" else "cpu"
    with torch.no_grad():
        actual = compiled(attention_on(device), target=target, dump=tmp_path)(*(x.to(device) for x in inputs))
        # On a GPU, eager mode divides by a number's reciprocal, which puts 41 in the wrong bucket.
        assert error_of(actual.cpu(), attention_on("cpu")(*(x.float() for x in inputs))) < 2e-3
    assert target == "cpu" or attentions(tmp_path) == 1


def test_flex_attention_takes_any_length_and_gives_its_statistics():
    def attend(q, k, v):
        y, more = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 8, return_aux=wanted)
        return y, more.lse

    # PyTorch gives no statistics on the CPU unless it is compiling for something else.
    wanted = flex.AuxRequest(lse=True)
    function = compiled(attend, dynamic=True)
    for length in (5, 9):
        q, k, v = torch.randn(3, 2, HEADS, length, 16).unbind()
        places = torch.arange(length)
        scores = q @ k.mT / 4 - (places[:, None] - places).abs() / 8
        with torch.no_grad():
            y, lse = function(q, k, v)
        assert error_of(y, scores.softmax(-1) @ v) < 1e-5 and error_of(lse, scores.logsumexp(-1)) < 1e-5


class Tempered(nn.Module):
    """A scale for each head that comes with the request, a clamp, and a mask."""

    def forward(self, q, k, v, temperature, padding):
        scores = (q @ k.transpose(2, 3) * temperature.exp()[:, None, None]).clamp(-4, 4)
        return scores.masked_fill(padding[:, None, None], -math.inf).softmax(-1) @ v


@on_gpus
@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_work_on_scores_is_fused(dynamo, target, tmp_path):
    if dynamo:
        pytest.importorskip("onnxscript")
    inputs = (*torch.randn(3, 2, HEADS, LENGTH, 16).unbind(), -torch.rand(HEADS), torch.rand(2, LENGTH) < 0.3)
    file = io.BytesIO()
    exported = torch.onnx.export(Tempered().eval(), inputs, None if dynamo else file, dynamo=dynamo)
    model = exported.model_proto.SerializeToString() if dynamo else file.getvalue()
    program = ingot.compile(model, target=target, precision="fp16", tune="none", dump=tmp_path)
    (y,) = program.run({spec.name: x for spec, x in zip(program.inputs, inputs, strict=True)}).values()
    assert error_of(torch.from_dlpack(y.to_host()), Tempered()(*inputs)) < 2e-3
    assert attentions(tmp_path) == 1
