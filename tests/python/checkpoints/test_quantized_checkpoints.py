"""Quantized checkpoints give the results of the weights that their codes stand for.

Each is written by its own library. Those for GPTQ and AWQ do not install beside a current PyTorch, so
their files are packed here, and slow tests compare that packing with theirs where they can be imported.
"""

import importlib
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ingot
from random_checkpoints import (
    assert_matches,
    change_config,
    errors,
    random_model,
    read_tensors,
    torch,
    write_tensors,
)

SMALL = {"num_hidden_layers": 1}
MIXTRAL = SMALL | {"num_local_experts": 3, "num_experts_per_tok": 2}
pytestmark = pytest.mark.parametrize(
    "target", ["cpu", pytest.param("sim", marks=pytest.mark.slow), "cuda", "hip"], indirect=True
)


@pytest.fixture(autouse=True)
def eager():
    """Some of these libraries would spend minutes in torch.compile."""
    with torch.compiler.set_stance("force_eager"):
        yield


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rewrite(folder, encode, config, parts=("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
    """Replaces each matrix by what `encode` gives, and returns transformers' model of the decoded weights."""
    stored, decoded = read_tensors(folder), read_tensors(folder)
    for name in [name for name in stored if name.endswith(parts)]:
        tensors, decoded[name] = encode(stored.pop(name))
        stored |= {name.removesuffix(".weight") + part: values for part, values in tensors.items()}
    write_tensors(folder, decoded)
    loader = importlib.import_module("transformers").AutoModelForCausalLM
    model = loader.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    write_tensors(folder, stored)
    change_config(folder, quantization_config=config)
    return model


def levels(weights, bits, group, shuffled=False, symmetric=False):
    outputs, inputs = weights.shape
    index = torch.arange(inputs) // (group if group > 0 else inputs)
    index = index[torch.randperm(inputs)] if shuffled else index
    shape = (outputs, int(index.max()) + 1)
    scales = ((1 + torch.rand(shape)) / 2**bits).half().float()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, shape)
    codes = (weights / scales[:, index] + zeros[:, index]).round().clamp(0, 2**bits - 1).long()
    decoded = (codes - zeros[:, index]) * scales[:, index]
    return SimpleNamespace(codes=codes, scales=scales, zeros=zeros, index=index.int(), decoded=decoded)


def words(fields, bits):
    """Each row as a stream of bits, the lowest first, in int32."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1).astype(np.uint8)
    return torch.from_numpy(
        np.packbits(np.ascontiguousarray(stream), axis=1, bitorder="little").view(np.int32)
    )


def gptq_tensors(q, bits, offset=1):
    return {
        ".qweight": words(q.codes, bits).T,
        ".qzeros": words(q.zeros.T - offset, bits),
        ".scales": q.scales.T.half(),
        ".g_idx": q.index,
    }


def awq_tensors(q):
    def interleaved(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {".qweight": interleaved(q.codes), ".qzeros": interleaved(q.zeros), ".scales": q.scales.T.half()}


@pytest.mark.parametrize(
    ("family", "bits", "group", "settings"),
    [
        ("llama", 4, 32, {"desc_act": True}),
        ("mixtral", 4, 16, {"sym": True}),
        slow("mixtral", 4, 32, {"desc_act": True}),
        slow("qwen2", 4, 64, {"checkpoint_format": "gptq_v2"}),
        slow("llama", 4, -1, {}),
        slow("phi3", 8, 32, {"desc_act": True}),
        slow("llama", 3, 32, {}),
        slow("llama", 2, 16, {}),
    ],
)
def test_gptq(tmp_path, target, family, bits, group, settings):
    def encode(weights):
        q = levels(weights, bits, group, settings.get("desc_act"), settings.get("sym"))
        return gptq_tensors(q, bits, offset=int("checkpoint_format" not in settings)), q.decoded

    random_model(tmp_path, family, **MIXTRAL)
    model = rewrite(tmp_path, encode, {"quant_method": "gptq", "bits": bits, "group_size": group} | settings)
    assert_matches(ingot.LLM(tmp_path, target), model)


def awq_checkpoint(folder):
    def encode(weights):
        q = levels(weights, 4, 32)
        return awq_tensors(q), q.decoded

    random_model(folder, "qwen2", **SMALL)
    return rewrite(folder, encode, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"})


def test_awq(tmp_path, target):
    model = awq_checkpoint(tmp_path)
    assert_matches(ingot.LLM(tmp_path, target), model)


def test_codes_are_never_rounded_again(tmp_path, target):
    model = awq_checkpoint(tmp_path)
    assert errors(ingot.LLM(tmp_path, target, precision="int4"), model).mean() < 0.05  # The head is in int8.
    with pytest.raises(ingot.OptionError, match=r"precision is fp8, but .* is already quantized to uint4"):
        ingot.LLM(tmp_path, target, precision="fp8")
    with pytest.raises(ingot.OptionError, match="calibration needs weights in floats"):
        ingot.LLM(tmp_path, target, precision="int4", calibration=[[1, 2, 3]])


def test_a_tensor_of_an_unknown_scheme_is_refused(tmp_path, target):
    awq_checkpoint(tmp_path)
    name = "model.layers.0.mlp.up_proj.pre_quant_scale"
    write_tensors(tmp_path, read_tensors(tmp_path) | {name: torch.ones(64)})
    with pytest.raises(ingot.UnsupportedError, match=name):
        ingot.LLM(tmp_path, target)


def module_of(package, module, monkeypatch):
    """Leaves out the package's own __init__, which needs old releases of other libraries."""
    spec = importlib.util.find_spec(package) or pytest.skip(f"no {package}")
    monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.{module}")


def linear_of(weights):
    layer = torch.nn.Linear(*reversed(weights.shape), bias=False)
    layer.weight.data = weights
    return layer


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_these_tests_pack_as_autogptq_does(target, monkeypatch, bits):
    q = levels(torch.randn(64, 96) * 0.2, bits, 32, shuffled=True)
    theirs = module_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda", monkeypatch).QuantLinear(
        bits, 32, 96, 64, False
    )
    theirs.pack(linear_of(q.decoded), q.scales, q.zeros.float(), q.index)
    for part, values in gptq_tensors(q, bits).items():
        assert torch.equal(values, theirs.state_dict()[part[1:]].to(values.dtype))


@pytest.mark.slow
def test_these_tests_pack_as_autoawq_does(target, monkeypatch):
    q = levels(torch.randn(64, 96) * 0.2, 4, 32)
    packer = module_of("awq", "modules.linear.gemm", monkeypatch).WQLinear_GEMM
    theirs = packer.from_linear(linear_of(q.decoded), 4, 32, scales=q.scales.T, zeros=q.zeros.T)
    for part, values in awq_tensors(q).items():
        assert torch.equal(values, theirs.state_dict()[part[1:]])


@pytest.mark.parametrize(("family", "scale_format"), [("qwen3", "float"), slow("mixtral", "ue8m0")])
def test_block_fp8(tmp_path, target, family, scale_format):
    library = importlib.import_module("transformers.integrations.finegrained_fp8")
    config = {"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": scale_format}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config))

    def encode(weights):
        tensors = library.Fp8Quantize(quantizer).convert({".weight": weights})
        return tensors, library.Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)

    random_model(tmp_path, family, head_dim=16, **MIXTRAL)
    model = rewrite(tmp_path, encode, config)
    assert_matches(ingot.LLM(tmp_path, target), model)


def test_mxfp4(tmp_path, target):
    """transformers only writes it on a GPU, so the codes are random, and it says what they mean."""
    library = importlib.import_module("transformers.integrations.mxfp4")

    def encode(weights):
        experts, inputs, outputs = weights.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        decoded = library.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, decoded

    random_model(tmp_path, "gpt_oss", head_dim=16, **MIXTRAL)
    model = rewrite(tmp_path, encode, {"quant_method": "mxfp4"}, parts="_proj")
    assert_matches(ingot.LLM(tmp_path, target), model)


GROUPS = {"strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
COMPRESSED = {
    "w4-asymmetric": ("pack-quantized", {"num_bits": 4, "symmetric": False} | GROUPS),
    "w4": ("pack-quantized", {"num_bits": 4} | GROUPS),
    "w4-channel": ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
    "w8-packed": ("pack-quantized", {"num_bits": 8, "symmetric": False} | GROUPS),
    "w8": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "w8-tensor": ("naive-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    "fp8-tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8-channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8-block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [16, 32]}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    ),
    "mxfp4": ("mxfp4-pack-quantized", FP4 | GROUPS | {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}),
}


def extremes(weights, scheme):
    if scheme.strategy == "tensor":
        return weights.aminmax()
    rows, columns = scheme.block_structure or (1, scheme.group_size or weights.shape[1])
    blocks = weights.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


@pytest.mark.parametrize(
    "case", [case if case in ("w4-asymmetric", "fp8-tensor") else slow(case) for case in COMPRESSED]
)
def test_compressed_tensors(tmp_path, target, case):
    library = pytest.importorskip("compressed_tensors")
    quantization = importlib.import_module("compressed_tensors.quantization")
    form, arguments = COMPRESSED[case]
    model = random_model(tmp_path, **SMALL)
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*k_proj"])
    quantization.apply_quantization_config(model, config)
    decoded = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        scheme, whole = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = quantization.utils.generate_gparam(
                *layer.weight.aminmax()
            )
        scales, zeros = quantization.utils.calculate_qparams(*extremes(layer.weight, scheme), scheme, whole)
        layer.weight_scale.data = scales
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zeros
        decoded[f"{name}.weight"] = quantization.fake_quantize(
            layer.weight, scales, zeros, scheme, global_scale=whole
        )
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format=form)
    compressor.compress_model(model)
    write_tensors(tmp_path, model.state_dict())
    compressor.update_config(tmp_path)
    assert len(decoded) == 6

    reference = random_model(tmp_path / "reference", **SMALL)
    reference.load_state_dict(decoded, strict=False)
    assert_matches(ingot.LLM(tmp_path, target), reference)


QUARK = {
    "Uint4PerGroupSpec": {"ch_axis": -1, "group_size": 32},
    "Int4PerGroupSpec": {"ch_axis": -1, "group_size": 32},
    "Int4PerChannelSpec": {"ch_axis": 0},
    "Uint4PerChannelSpec": {"ch_axis": 0, "symmetric": False},
    "Int8PerGroupSpec": {"ch_axis": -1, "group_size": 32},
    "Int8PerTensorSpec": {"observer_method": "min_max"},
    "Uint8PerChannelSpec": {"ch_axis": 0, "symmetric": False},
    "FP8E4M3PerTensorSpec": {"observer_method": "min_max"},
    "FP8E5M2PerChannelSpec": {"ch_axis": 0},
    "OCP_MXFP4Spec": {"ch_axis": -1},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "packing"), [*((spec, "reorder") for spec in QUARK), ("Int4PerGroupSpec", "order")]
)
def test_quark(tmp_path, target, spec, packing):
    library = pytest.importorskip("quark.torch")
    configs = importlib.import_module("quark.torch.quantization.config.config")
    weights = getattr(configs, spec)(is_dynamic=False, **QUARK[spec]).to_quantization_spec()
    config = configs.QConfig(global_quant_config=configs.QLayerConfig(weight=weights), exclude=["lm_head"])
    model = library.ModelQuantizer(config).quantize_model(random_model(tmp_path / "floats", **SMALL))
    reference = random_model(tmp_path / "floats", **SMALL)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            reference.get_submodule(name).weight.copy_(layer.get_quant_weight(layer.weight))
    library.export_safetensors(library.ModelQuantizer.freeze(model), tmp_path / "codes", pack_method=packing)
    assert_matches(ingot.LLM(tmp_path / "codes", target), reference)
