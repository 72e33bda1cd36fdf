"""A checkpoint that Ingot cannot run gets an error that names the cause."""

import json
import shutil

import pytest

import ingot
from random_checkpoints import change_config, random_model, read_tensors, torch, write_tensors

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    random_model(root / "whole")
    random_model(root / "sharded", saving={"max_shard_size": "100KB"})
    return root


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "whole")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "sharded")


def assert_refused(folder, error, message, **options):
    with pytest.raises(error, match=message):
        ingot.LLM(folder, "cpu", **options)


def framed(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it has only 0 bytes"),
        (lambda data: data[:100], r"header is damaged or truncated: it claims \d+ bytes, in a file of 100"),
        (lambda data: data[:-1], "truncated or damaged: tensor '.*' ends at byte"),
        (lambda data: data + b"\0", "1 bytes of its data belong to no tensor"),
        (lambda data: b"\xff" * 8 + data[8:], "header is damaged"),
        (lambda data: data[:20] + b"\xff\0" + data[22:], "its header is not valid JSON"),
        (lambda data: framed(b"[]"), r"its header is \[\], but must be an object"),
        (lambda data: framed(b"[" * 100_000 + b"]" * 100_000), "nests values more than 64 deep"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(folder, damage, message):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(folder, ingot.ModelError, f"model.safetensors' as safetensors: .*{message}")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"data_offsets": [0, 256]}, f"'{NORM}' and '.*' overlap"),
        ({"data_offsets": [2**40, 2**40 + 256]}, f"'{NORM}' ends at byte 1099511628032, past"),
        ({"data_offsets": [-4, 252]}, r"data_offsets\[0\]' in its header is -4"),
        ({"data_offsets": [256, 0]}, r"data_offsets\[1\]' in its header is 0"),
        ({"data_offsets": [2**63, 2**64 - 1]}, "must be a whole number"),
        ({"data_offsets": None}, "must be two offsets"),
        ({"shape": [65]}, r"float32\[65\], which needs 260 bytes, but it has 256"),
        ({"shape": [2**62, 2**62]}, "4611686018427387904"),
        ({"shape": [1.5]}, "must be a whole number"),
        ({"dtype": "C64"}, '"C64": Ingot does not read that element type'),
    ],
)
def test_a_wrong_entry_in_the_header(folder, entry, message):
    file = folder / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[NORM] |= entry
    file.write_bytes(framed(json.dumps(header).encode()) + data[end:])
    assert_refused(folder, ingot.ModelError, message)


def test_a_missing_shard(sharded):
    shard = sorted(sharded.glob("model-*.safetensors"))[1]
    shard.unlink()
    assert_refused(sharded, ingot.FileError, f"the shard '{shard.name}' is missing")


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (lambda shards: next(s for s in shards.values() if s != shards[NORM]), f"lacks the tensor '{NORM}'"),
        (lambda shards: f"../sharded/{shards[NORM]}", "a file in the same folder"),
    ],
)
def test_a_wrong_index(sharded, place, message):
    index = "model.safetensors.index.json"
    shards = json.loads((sharded / index).read_text())["weight_map"]
    change_config(sharded, index, weight_map=shards | {NORM: place(shards)})
    assert_refused(sharded, ingot.ModelError, message)


def test_a_pickle_is_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, ingot.FileError, "pytorch_model.bin is a pickle")


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, f"lacks the tensor '{NORM}'"),
        (torch.ones(63), rf"'{NORM}' of .* is float32\[63\], but the config calls for the shape \[64\]"),
        (torch.ones(64, dtype=torch.int32), r"is int32\[64\], but the config calls for float32 or"),
    ],
)
def test_a_wrong_tensor(folder, replacement, message):
    tensors = read_tensors(folder) | {NORM: replacement}
    write_tensors(folder, {name: values for name, values in tensors.items() if values is not None})
    assert_refused(folder, ingot.ModelError, message)


def test_weights_that_float16_cannot_hold(folder):
    tensors = read_tensors(folder)
    tensors["lm_head.weight"][100, 63] = -70_000
    write_tensors(folder, tensors)
    message = "'lm_head.weight' has weights that are too large for it"
    assert_refused(folder, ingot.OptionError, message, precision="fp16")


@pytest.mark.parametrize("precision", ["int4", "int8", "fp8"])
def test_weights_that_are_not_finite_are_not_quantized(folder, precision):
    tensors = read_tensors(folder)
    tensors["model.layers.1.mlp.up_proj.weight"][70, 3] = torch.nan
    write_tensors(folder, tensors)
    message = "'model.layers.1.mlp.up_proj' cannot be quantized: its weights are not finite"
    assert_refused(folder, ingot.ModelError, message, precision=precision)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "falcon"}, "'model_type' in .* is \"falcon\": Ingot generates text with llama, "),
        ({"hidden_act": "xielu"}, "'hidden_act' in .* is \"xielu\""),
        ({"rope_scaling": {"type": "mrope"}}, "'rope_scaling.type' in .* is \"mrope\""),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "partial_rotary_factor": 0.5},
            "rotates whole heads",
        ),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, '"bitsandbytes": Ingot reads gptq, '),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, '"gemv"'),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, '"marlin"'),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "format": "marlin-24"}},
            '"marlin-24"',
        ),
    ],
)
def test_an_unknown_value_is_refused_by_name(folder, settings, message):
    change_config(folder, **settings)
    assert_refused(folder, ingot.UnsupportedError, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": "64"}, "'hidden_size' in .* is \"64\", but must be a whole number"),
        ({"num_attention_heads": 0}, "'num_attention_heads' in .* is 0"),
        ({"num_key_value_heads": 3}, "must be a divisor of the 4 heads"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2."),
        ({"intermediate_size": 90}, r"float32\[96, 64\], but the config calls for the shape \[90, 64\]"),
        ({"head_dim": 15}, "RoPE cannot pair 15 channels"),
        ({"rope_theta": -1}, "'rope_theta' in .* is -1, but must be above zero"),
        ({"rope_scaling": {"type": "linear"}}, "'rope_scaling.factor' in .* is missing"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "must be a list for 2 layers"),
    ],
)
def test_a_wrong_config(folder, settings, message):
    change_config(folder, **settings)
    assert_refused(folder, ingot.ModelError, message)


def test_a_config_that_is_not_json(folder):
    (folder / "config.json").write_text("<html>")
    assert_refused(folder, ingot.ModelError, "config.json' is not valid JSON")
