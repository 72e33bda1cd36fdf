"""Quantizes a module to int8 with PT2E, as torch_migraphx's quantizer does by default."""

import torch
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver, quantize_pt2e, quantizer

_LAYERS = (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default)


class _Quantizer(quantizer.Quantizer):
    """Symmetric: one scale for a layer's input, and one for each channel of its weights."""

    def annotate(self, model):
        whole = quantizer.QuantizationSpec(torch.int8, MinMaxObserver, -128, 127, torch.per_tensor_symmetric)
        by_channel = quantizer.QuantizationSpec(
            torch.int8, PerChannelMinMaxObserver, -127, 127, torch.per_channel_symmetric, ch_axis=0
        )
        for node in model.graph.nodes:
            if node.target in _LAYERS:
                operands = {node.args[0]: whole, node.args[1]: by_channel}
                node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(
                    operands, _annotated=True
                )
        return model

    def validate(self, model):
        """Any graph will do."""


def quantized(model, samples, fold_quantize=False):
    observed = quantize_pt2e.prepare_pt2e(torch.export.export(model, (samples[0],)).module(), _Quantizer())
    for sample in samples:
        observed(sample)
    return quantize_pt2e.convert_pt2e(observed, fold_quantize=fold_quantize)
