"""`precision`, `calibration` and `save`."""

import importlib.util
import json
import shutil

import pytest

import ingot
from random_checkpoints import errors, random_model, random_prompts, read_tensors, torch, transformers

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}
FAMILIES = {
    "llama": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "gemma2": {"head_dim": 16},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 64},
}
on_devices = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("sim", marks=pytest.mark.slow), "cuda", "hip"], indirect=True
)
on_cpu = pytest.mark.parametrize("target", ["cpu"], indirect=True)


def reloaded(folder):
    """What transformers makes of a saved checkpoint, which must leave it no weight missing or unexpected."""
    is_quantized = "quantization_config" in json.loads((folder / "config.json").read_text())
    if is_quantized and importlib.util.find_spec("compressed_tensors") is None:
        pytest.skip("no compressed_tensors")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        attn_implementation="eager",
        experts_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def rounded_by_row(weights, dtype, tries=1):
    top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scales = weights.abs().amax(1, keepdim=True) / top * 2 ** (torch.arange(tries) / tries)[:, None, None]
    codes = weights / scales
    rounded = (codes if dtype.is_floating_point else codes.round()).to(dtype).float() * scales
    return rounded[(rounded - weights).square().sum(2).argmin(0), range(len(weights))]


def rounded_in_groups(weights):
    groups = weights.unflatten(1, (-1, 64 if weights.shape[1] % 64 == 0 else 32))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = (high / 15 - low / 15).half().float()
    zeros = (-low * (1 / scales)).round()
    return (((groups * (1 / scales) + zeros).round().clamp(0, 15) - zeros) * scales).flatten(1)


def cost_of(dtype, model):
    """The mean error of transformers' log-probabilities in a 16-bit type."""
    tokens = torch.tensor(random_prompts([40]))
    exact = model(tokens).logits.log_softmax(-1)
    return (model.to(dtype)(tokens).logits.float().log_softmax(-1) - exact).abs().mean()


ROUNDINGS = {
    "fp16": lambda weights: weights.half().float(),
    "bf16": lambda weights: weights.bfloat16().float(),
    "fp8": lambda weights: rounded_by_row(weights, torch.float8_e4m3fn, tries=8),
    "int8": lambda weights: rounded_by_row(weights, torch.int8),
    "int4": rounded_in_groups,
}


@pytest.mark.parametrize(
    "target", ["ref", "cpu", pytest.param("sim", marks=pytest.mark.slow), "cuda", "hip"], indirect=True
)
@pytest.mark.parametrize("precision", ROUNDINGS)
def test_a_precision_rounds_the_weights_as_documented(tmp_path, target, precision):
    model = random_model(tmp_path)
    is_float = precision in ("fp16", "bf16")
    for name, weights in model.named_parameters():
        if weights.ndim == 2 and (is_float or "embed" not in name):
            weights.copy_(ROUNDINGS[precision if is_float or "lm_head" not in name else "int8"](weights))
    differences = errors(ingot.LLM(tmp_path, target, precision=precision), model)
    if target == "ref" or (target == "cpu" and is_float):
        assert differences.max() < 2e-4
        return
    # The activations are narrow too, so the bar is what 16-bit ones cost transformers.
    assert differences.mean() < 1.5 * cost_of(torch.float16 if precision == "fp16" else torch.bfloat16, model)


@on_devices
def test_float16_survives_a_residual_stream_that_it_cannot_hold(tmp_path, target):
    model = random_model(tmp_path)
    for name, weights in model.named_parameters():
        weights.copy_((weights * (2**15 if "down_proj" in name else 1)).half())
    model.save_pretrained(tmp_path)
    assert model(torch.tensor([[5]]), output_hidden_states=True).hidden_states[1].abs().max() > 65504
    assert errors(ingot.LLM(tmp_path, target, precision="fp16"), model).mean() < 0.02


SAVED = [("llama", None), ("llama", "int4"), ("gpt2", "int8")]
ALL_SAVED = [
    (family, precision) for family in FAMILIES for precision in (None, "bf16", "fp8", "int8", "int4")
]


@on_cpu
@pytest.mark.parametrize(
    ("family", "precision"),
    [pytest.param(*c, marks=[] if c in SAVED else [pytest.mark.slow]) for c in ALL_SAVED],
)
def test_transformers_loads_what_is_saved(tmp_path, target, family, precision):
    random_model(tmp_path / "source", family, tie_word_embeddings=False, **FAMILIES[family])
    llm = ingot.LLM(tmp_path / "source", "ref", precision=precision)
    shutil.rmtree(tmp_path / "source")
    llm.save(tmp_path / "saved")
    assert (tmp_path / "saved" / "generation_config.json").exists()
    model = reloaded(tmp_path / "saved")
    again = ingot.LLM(tmp_path / "saved", target)
    assert errors(llm, model).max() < 2e-4
    assert errors(again, model).max() < 2e-4


@on_cpu
def test_stored_codes_meet_narrow_activations_unless_fp32_is_asked_for(tmp_path, target):
    model = random_model(tmp_path / "source", dtype=torch.bfloat16, tie_word_embeddings=False)
    ingot.LLM(tmp_path / "source", target, precision="int8").save(tmp_path / "saved")
    for name, weights in model.named_parameters():
        if weights.ndim == 2 and "embed" not in name:
            rounded = ROUNDINGS["int8"](weights)
            weights.copy_(
                rounded.bfloat16() if "lm_head" in name else rounded
            )  # The head is saved as floats.
    assert errors(ingot.LLM(tmp_path / "saved", target, precision="fp32"), model).max() < 2e-4
    assert (
        2e-4
        < errors(ingot.LLM(tmp_path / "saved", target), model).mean()
        < 1.5 * cost_of(torch.bfloat16, model)
    )


@on_cpu
def test_saved_weights_stay_in_4_bits(tmp_path, target):
    random_model(tmp_path / "source", tie_word_embeddings=True)
    llm = ingot.LLM(tmp_path / "source", target, precision="int4")
    llm.save(tmp_path / "saved")
    tensors = read_tensors(tmp_path / "saved")
    assert tensors["model.layers.1.mlp.down_proj.weight_packed"].shape == (64, 96 // 8)
    assert "lm_head.weight" not in tensors
    results = [
        model.generate(random_prompts([9]), 8, temperature=0, logprobs=True)[0].logprobs
        for model in (llm, ingot.LLM(tmp_path / "saved", target, precision="int4"))
    ]
    assert results[0] == results[1]


@on_cpu
def test_saving_never_overwrites_the_source(tmp_path, target):
    random_model(tmp_path / "source")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "config.json").symlink_to(tmp_path / "source" / "config.json")
    before = {file: file.read_bytes() for file in tmp_path.glob("*/*")}
    llm = ingot.LLM(tmp_path / "source", target, precision="int8")
    for folder in ("source", "links"):
        with pytest.raises(ingot.FileError, match="would overwrite"):
            llm.save(tmp_path / folder)
    assert {file: file.read_bytes() for file in tmp_path.glob("*/*")} == before


@on_devices
@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_gptq_beats_plain_rounding(tmp_path, target, family):
    """With few directions in the embeddings, as in a trained model, errors can be steered away from them."""
    model = random_model(tmp_path, family, **FAMILIES[family])
    table = model.get_input_embeddings().weight
    table.copy_(torch.randn(len(table), 6) @ torch.randn(6, 64))
    for name, weights in model.named_parameters():
        weights *= 0.4 if "_proj" in name else 1
    model.save_pretrained(tmp_path)
    plain = ingot.LLM(tmp_path, target, precision="int4")
    calibrated = ingot.LLM(tmp_path, target, precision="int4", calibration=random_prompts([200, 3, 90, 128]))
    means = [errors(llm, model, lengths=(5, 11, 20, 33), new=12).mean() for llm in (plain, calibrated)]
    assert means[1] < 0.6 * means[0]


@on_cpu
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"precision": "tf32"}, ingot.OptionError, "not tf32"),
        ({"calibration": [[1, 2]]}, ingot.OptionError, "calibration is for the precision int4"),
        ({"precision": "int4", "calibration": [[1, 101]]}, ingot.InputError, "the token 101"),
        ({"precision": "int4", "calibration": [[]]}, ingot.InputError, "no tokens"),
    ],
)
def test_wrong_options(tmp_path, target, options, error, message):
    random_model(tmp_path)
    with pytest.raises(error, match=message):
        ingot.LLM(tmp_path, target, **options)
