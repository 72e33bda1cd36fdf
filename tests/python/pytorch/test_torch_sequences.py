"""Recurrent layers and embedding bags, from each front end, beside PyTorch."""

import functools
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

import ingot
from torch_support import compiled, error_of, fresh_compiler, nn, on_devices, torch  # noqa: F401

on_compilers = pytest.mark.parametrize("target", ["cpu", "sim", "cuda"], indirect=True)
on_gpu = pytest.mark.parametrize("target", ["cuda"], indirect=True)
pytestmark = pytest.mark.filterwarnings("ignore")


def as_onnx(model, inputs, **keywords):
    file = io.BytesIO()
    torch.onnx.export(model, inputs, file, dynamo=False, **keywords)
    return file.getvalue()


def results(program, *inputs):
    outputs = program.run({spec.name: x for spec, x in zip(program.inputs, inputs, strict=True)})
    return [torch.from_dlpack(y.to_host()) for y in outputs.values()]


def assert_close(actual, expected, tolerance=2e-6):
    expected = torch.utils._pytree.tree_leaves(expected)
    assert [y.shape for y in actual] == [y.shape for y in expected]
    assert max(error_of(a.cpu(), b.cpu()) for a, b in zip(actual, expected, strict=True)) < tolerance


def kernels(program, *inputs):
    feed = {spec.name: x for spec, x in zip(program.inputs, inputs, strict=True)}
    return [step.kernel for step in program.profile(feed)]


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(14, 6, bidirectional=True)
        self.rnn = nn.RNN(12, 4, nonlinearity="relu", bias=False)
        self.eval().requires_grad_(False)

    def forward(self, x, hidden, cell):
        x, last = self.lstm(x, (hidden, cell))
        x, last_of_gru = self.gru(x.transpose(0, 1))
        return *last, last_of_gru, *self.rnn(x)


@on_compilers
def test_recurrent_layers_are_exported_whole(target):
    model, inputs = Layers(), (torch.randn(3, 6, 5), torch.randn(4, 3, 7), torch.randn(4, 3, 7))
    program = ingot.compile(torch.export.export(model, inputs), target, tune="none")
    assert_close(results(program, *inputs), model(*inputs))
    whole = "recurrent:" if target == "cpu" else "persistent"
    assert sum(whole in kernel for kernel in kernels(program, *inputs)) == 4


def test_an_lstm_with_a_projection_is_exported_step_by_step():
    model, x = nn.LSTM(3, 6, proj_size=2).eval().requires_grad_(False), torch.randn(3, 2, 3)
    assert_close(results(ingot.compile(torch.export.export(model, (x,)), "cpu"), x), model(x))


class Packed(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gru = nn.GRU(5, hidden, bidirectional=True)
        self.eval().requires_grad_(False)

    def forward(self, x, lengths):
        y, last = self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return nn.utils.rnn.pad_packed_sequence(y)[0], last


@on_compilers
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("fp16", 2e-3)])
def test_a_recurrent_layer_takes_any_length_and_batch(target, precision, tolerance):
    model = Packed(300 if target == "cuda" else 9)
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    file = as_onnx(
        model, (torch.randn(4, 2, 5), torch.tensor([4, 2])), input_names=list(axes), dynamic_axes=axes
    )
    program = ingot.compile(file, target, precision=precision, tune="none")
    for lengths in ([5, 3, 1], [1, 1], [7] * 4 + [2] * 7):
        inputs = torch.randn(lengths[0], len(lengths), 5), torch.tensor(lengths)
        assert_close(results(program, *inputs), model(*inputs), tolerance)


@on_gpu
@pytest.mark.parametrize("kernel_families", [["portable"], ["native"]])
def test_recurrent_kernels_share_the_gpu_with_other_streams(target, kernel_families):
    model, x = nn.LSTM(16, 512, bidirectional=True).eval().requires_grad_(False), torch.randn(60, 24, 16)
    program = ingot.compile(
        as_onnx(model, (x,)), target, precision="fp16", kernels=kernel_families, tune="none"
    )
    expected, x = results(program, x), x.cuda()
    assert_close(expected, model(x.cpu()), 2e-3)
    other = torch.randn(2048, 2048, device="cuda")

    def work(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(20):
                other @ other
                outputs = program.run({program.inputs[0].name: x}, stream=stream.cuda_stream)
            stream.synchronize()
        return [torch.from_dlpack(y.to_host()) for y in outputs.values()]

    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(work, range(4)):
            assert all(map(torch.equal, actual, expected))


class Bags(nn.Module):
    def __init__(self, padding=None):
        super().__init__()
        modes = "sum", "mean", "max"
        self.even = nn.ModuleList(nn.EmbeddingBag(20 + i, 8, mode="mean") for i in range(3))
        self.ragged = nn.ModuleList(nn.EmbeddingBag(20, 5, mode=mode, padding_idx=padding) for mode in modes)
        self.weighted = nn.EmbeddingBag(20, 6, mode="sum", include_last_offset=True)
        self.eval().requires_grad_(False)

    def forward(self, ids, flat, offsets, weights):
        even = [table(ids[:, i]) for i, table in enumerate(self.even)]
        ragged = [table(flat, offsets[:-1]) for table in self.ragged]
        return (torch.cat([*even, *ragged, self.weighted(flat, offsets, weights)], 1),)


def bag_inputs(device="cpu"):
    flat = torch.tensor([3, 7, 3, 19, 0, 3, 11, 5, 5])
    inputs = torch.randint(20, (4, 3, 5)), flat, torch.tensor([0, 1, 1, 6, 9]), torch.randn(9)
    return tuple(x.to(device) for x in inputs)


@on_devices
def test_embedding_bags_are_compiled(target):
    model, inputs = Bags(padding=3).to(target), bag_inputs(target)
    assert_close(compiled(model)(*inputs), model(*inputs))


@functools.cache
def exported_bags(exporter):
    model, inputs = Bags(padding=3 if exporter.endswith("padding") else None), bag_inputs()
    if exporter == "program":
        return model, inputs, torch.export.export(model, inputs)
    if exporter == "torchscript":
        return model, inputs, as_onnx(model, inputs)
    pytest.importorskip("onnxscript")
    exported = torch.onnx.export(model, inputs, dynamo=True, verbose=False)
    return model, inputs, exported.model_proto.SerializeToString()


@on_compilers
@pytest.mark.parametrize("exporter", ["program", "torchscript", "dynamo", "dynamo with padding"])
def test_exported_bags_share_launches_and_report_faults(target, exporter):
    model, inputs, source = exported_bags(exporter)
    program = ingot.compile(source, target, tune="none")
    assert_close(results(program, *inputs), model(*inputs))
    bags = sum("embedding" in kernel for kernel in kernels(program, *inputs))
    assert bags == (7 if target == "cpu" else 5)

    ids, flat, offsets, weights = inputs
    with pytest.raises(ingot.InputError, match="out of range"):
        results(program, ids + 19, flat, offsets, weights)
    with pytest.raises(ingot.InputError, match="offsets"):
        results(program, ids, flat, offsets.flip(0), weights)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(10, 4) for _ in range(8))
        self.eval().requires_grad_(False)

    def forward(self, ids, weights):
        rows = [table(ids[:, i]) for i, table in enumerate(self.tables)]
        pooled = [y.mean(1) for y in rows[:3]] + [(y * weights.unsqueeze(-1)).sum(1) for y in rows[3:5]]
        return (torch.cat([*pooled, rows[5].amax(1), *(y.flatten(1) for y in rows[6:])], 1),)


@pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)
@pytest.mark.parametrize("is_onnx", [False, True])
def test_gathered_rows_become_bags(target, is_onnx):
    model, inputs = Lookups(), (torch.randint(10, (5, 8, 3), dtype=torch.int32), torch.randn(5, 3))
    source = as_onnx(model, inputs) if is_onnx else torch.export.export(model, inputs)
    program = ingot.compile(source, target, tune="none")
    assert_close(results(program, *inputs), model(*inputs))
    assert sum("embedding bags" in kernel for kernel in kernels(program, *inputs)) == 3
    if is_onnx:
        assert_close(results(program, inputs[0] - 10, inputs[1]), model(*inputs))
    with pytest.raises(ingot.InputError, match="out of range"):
        results(program, inputs[0] - (11 if is_onnx else 10), inputs[1])


class Tagger(nn.Module):
    """Its table is most of its weights."""

    def __init__(self, reader):
        super().__init__()
        self.table = (nn.EmbeddingBag if reader == "bag" else nn.Embedding)(4000, 32)
        layers = {"lstm": nn.LSTM(32, 32), "rnn": nn.RNN(32, 16, nonlinearity="relu", bidirectional=True)}
        self.layer = layers.get(reader)
        self.head = nn.Linear(32, 32, bias=False)
        self.eval().requires_grad_(False)

    def forward(self, ids):
        rows = self.table(ids)
        return self.head(self.layer(rows)[0] if self.layer else rows)


@functools.cache
def exported_tagger(reader):
    torch.manual_seed(0)
    model, batches = Tagger(reader), torch.randint(4000, (9, 8, 3))
    samples = [{"ids": ids.numpy()} for ids in batches[1:]]
    return model, batches[0], samples, torch.export.export(model, (batches[0],))


@on_compilers
@pytest.mark.parametrize("reader", ["bag", "lstm"])
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.02), ("fp8", 0.06), ("int4", 0.12)])
def test_a_table_before_a_bag_or_a_recurrent_layer_is_halved_on_gpus(target, reader, precision, tolerance):
    model, ids, samples, exported = exported_tagger(reader)
    calibration = samples if precision == "int8" else None
    program = ingot.compile(exported, target, precision=precision, calibration=calibration, tune="none")
    assert_close(results(program, ids), model(ids), tolerance)
    saved = ingot.load(program.serialize(), "cpu").serialize()
    assert (len(saved) < 0.7 * model.table.weight.nbytes) == (target != "cpu")


@pytest.mark.parametrize("reader", ["lstm", "rnn"])
def test_a_quantized_file_has_its_recurrent_layer_in_float_and_runs_elsewhere(reader, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, ids, samples, exported = exported_tagger(reader)
    result = ingot.quantize(exported, "int8", samples, target="cpu")
    assert [(layer.op_type, layer.precision) for layer in result.report] == [("MatMul", "int8")]
    result.save(tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx", options).run(None, {"ids": ids.numpy()})
    assert_close([torch.from_numpy(y) for y in outputs], model(ids), 0.03)


def test_a_recurrent_layer_that_is_unrolled_first_is_quantized():
    *_, exported = exported_tagger("lstm")
    report = ingot.quantize(exported.run_decompositions(), "int4", target="cpu").report
    assert len(report) > 2
    assert {layer.precision for layer in report} == {"int4"}
