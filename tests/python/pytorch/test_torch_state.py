"""Buffers and inputs that a graph writes, against eager mode."""

import copy

import numpy as np
import pytest

import ingot
from torch_support import compiled, error_of, fresh_compiler, nn, on_devices, torch  # noqa: F401

assert_close = torch.testing.assert_close
BATCH, HEADS, CAPACITY, WIDTH = 3, 2, 7, 8


def start_of(at):
    start = at[0].item()
    torch._check(start >= 0)
    torch._check(start + len(at) <= CAPACITY)
    return start


def by_index_copy(cache, x, at):
    cache[1].index_copy_(2, at, x)


def by_index_put(cache, x, at):
    cache[1, :, :, at] = x


def by_sequence(cache, x, at):
    cache[1, torch.arange(BATCH, device=at.device)[:, None], :, at[None]] = x.transpose(1, 2)


def by_slots(cache, x, at):
    first = torch.arange(BATCH * HEADS, 2 * BATCH * HEADS, device=at.device)[:, None] * CAPACITY
    cache.view(-1, WIDTH).index_put_(((first + at).flatten(),), x.reshape(-1, WIDTH))


def by_scatter(cache, x, at):
    cache[1].scatter_(2, at.view(1, 1, -1, 1).expand_as(x), x)


def by_slice(cache, x, at):
    start = start_of(at)
    cache[1, :, :, start : start + len(at)] = x


def by_slice_of_some_sequences(cache, x, at):
    start = start_of(at)
    cache[1, :2, :, start : start + len(at)] = x[:2]


def by_index_of_every_other_sequence(cache, x, at):
    cache[-1, ::2, :, at] = x[:2]


def by_negative_index(cache, x, at):
    cache[1, :, :, -5:][:, :, at[:1] - 5] = x[:, :, :1]


# Each with the number of rows that it writes.
WRITES = {
    by_index_copy: 12, by_index_put: 12, by_sequence: 12, by_slots: 12, by_scatter: 12, by_slice: 12,
    by_slice_of_some_sequences: 8, by_index_of_every_other_sequence: 8, by_negative_index: 6,
}  # fmt: skip
each_write = pytest.mark.parametrize("write", WRITES, ids=lambda write: write.__name__)


class Cached(nn.Module):
    def __init__(self, write=by_index_copy):
        super().__init__()
        self.write, self.project = write, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("cache", torch.randn(2, BATCH, HEADS, CAPACITY, WIDTH))
        self.requires_grad_(False)

    def forward(self, x, at):
        self.write(self.cache, self.project(x), at)
        return (x @ self.cache[1].mT).sum(1)


def steps(device="cpu"):
    return [
        {
            "x": torch.randn(BATCH, HEADS, 2, WIDTH, device=device),
            "at": torch.tensor([i, i + 1], device=device),
        }
        for i in (0, 2, 3, 1, 4)
    ]


def exported(module, step):
    return torch.export.export(copy.deepcopy(module), (), step)


def as_torch(tensor):
    return torch.from_numpy(np.array(tensor.to_host()))


def assert_streams_alike(program, module, requests):
    eager, state = copy.deepcopy(module), program.new_state()
    for step in requests:
        outputs = program.run(step, state=state)
        assert list(outputs) == ["output_0"]
        assert_close(as_torch(outputs["output_0"]), eager(**step), rtol=1e-4, atol=1e-4)
    for name, value in state.values().items():
        assert_close(as_torch(value), eager.get_buffer(name.removeprefix("self.")), rtol=1e-4, atol=1e-4)


def updates_in(folder):
    """The lines of the first plan that write in place. No plan may copy a cache."""
    plans = [file.read_text() for file in sorted(folder.rglob("lowered.txt"))]
    assert not any("= scatter" in plan for plan in plans)
    return [line for line in plans[0].splitlines() if "= update" in line]


@each_write
def test_an_exported_cache_is_state_of_which_only_new_rows_are_written(write, target, tmp_path):
    module, requests = Cached(write), steps()
    program = ingot.compile(exported(module, requests[0]), target, tune="none", dump=tmp_path)
    assert [info.name for info in program.inputs] == ["x", "at"]
    assert_streams_alike(program, module, requests)
    (update,) = updates_in(tmp_path)
    assert f"[{WRITES[write]}, {WIDTH}]" in update


@on_devices
@each_write
def test_a_compiled_cache_is_written_in_place(write, target, tmp_path):
    eager = Cached(write).to(target)
    module = copy.deepcopy(eager)
    function = compiled(module, dump=tmp_path)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for step in steps(target):
            version = module.cache._version
            assert_close(function(**step), eager(**step), rtol=1e-4, atol=1e-4)
            assert_close(module.cache, eager.cache)
            assert module.cache._version > version
    (update,) = updates_in(tmp_path)
    assert f"[{WRITES[write]}, {WIDTH}]" in update


class Counter(nn.Module):
    """`x` is also the name of its input, and nothing reads `last`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("x", torch.randn(4))
        self.register_buffer("calls", torch.tensor(5), persistent=False)
        self.register_buffer("last", torch.randn(4))

    def forward(self, x):
        before = self.x * self.calls
        self.x.mul_(0.5).add_(x)
        self.calls += 1
        self.last.copy_(x)
        return before


@pytest.mark.parametrize("way", ["direct", "pt2", "model", "builder", "saved", "onnx"])
def test_state_survives_every_form_of_an_exported_program(way, target, tmp_path):
    module, requests = Counter(), [{"x": torch.randn(4)} for _ in range(4)]
    source = exported(module, requests[0])
    if way == "pt2":
        torch.export.save(source, source := tmp_path / "counter.pt2")
    elif way in ("model", "builder"):
        source = ingot.torch.to_model(source)
        source = source if way == "model" else ingot.ModelBuilder(source).build()
    elif way == "onnx":
        ingot.quantize(source, "fp16", target="cpu").save(source := tmp_path / "counter.onnx")
    program = ingot.compile(source, target, tune="none")
    if way == "saved":
        program.run(requests[0])
        program = ingot.load(program.serialize())
    assert set(program.new_state().values()) == {"self.x", "calls", "last"}
    assert_streams_alike(program, module, requests)


def test_a_file_that_is_no_exported_program_is_named(tmp_path):
    with pytest.raises(ingot.FileError, match=r"absent\.pt2"):
        ingot.compile(tmp_path / "absent.pt2")
    (tmp_path / "text.pt2").write_text("text")
    with pytest.raises(ingot.ModelError, match=r"text\.pt2' is not a program that torch\.export\.save wrote"):
        ingot.compile(tmp_path / "text.pt2")


@pytest.mark.parametrize("precision", ["int8", "int4", "fp16"])
def test_an_exported_program_is_calibrated_as_a_stream(precision, target):
    module, requests = Cached(), steps()
    result = ingot.quantize(exported(module, requests[0]), precision, requests, target=target, group_size=16)
    program = ingot.compile(result.model, target, precision=precision, tune="none")
    for step in requests:
        assert error_of(as_torch(program.run(step)["output_0"]), module(**step)) < 0.1


def test_a_write_that_another_buffer_would_see_is_refused():
    class Overlapping(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("half_of_it", self.whole[:2])

        def forward(self, x):
            self.whole.add_(x)
            return self.half_of_it + 1

    with pytest.raises(ingot.UnsupportedError, match="'whole' or 'half_of_it', which share memory"):
        ingot.compile(torch.export.export(Overlapping(), (torch.ones(4),)), "ref")


def test_a_written_input_is_a_further_output_that_can_be_state(target, tmp_path):
    class Writing(nn.Module):
        def forward(self, cache, x, at):
            cache[at] = x
            return cache.sum(0)

    cache, x, at = torch.randn(5, 4), torch.randn(1, 4), torch.tensor([3])
    source = torch.export.export(Writing(), (cache.clone(), x, at))
    before, after = cache.clone(), cache.index_put((at,), x)
    outputs = ingot.compile(source, target).run({"cache": cache, "x": x, "at": at})
    assert list(outputs) == ["output_0", "cache.next"]
    assert_close([cache, as_torch(outputs["cache.next"])], [before, after])

    program = ingot.compile(source, target, state={"cache": "cache.next"}, dump=tmp_path)
    state = program.new_state({"cache": cache})
    program.run({"x": x, "at": at}, state=state)
    assert_close(as_torch(state.values()["cache"]), after)
    assert updates_in(tmp_path)


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    )
    model.generation_config.cache_implementation = "static"
    return transformers, model.eval().requires_grad_(False)


@on_devices
def test_an_exported_llama_with_a_static_cache(target, tmp_path):
    _, model = tiny_llama()
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    words = torch.randint(50, (1, 6))
    expected = model(words, use_cache=False).logits
    module = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8)
    requests = [{"input_ids": words[:, [i]], "cache_position": torch.tensor([i])} for i in range(6)]
    source = torch.export.export(module, (), requests[0])
    program = ingot.compile(source, target, tune="none", dump=tmp_path)
    for _ in range(2):
        logits = [as_torch(program.run(step)["output_0"]) for step in requests]
        assert_close(torch.cat(logits, 1), expected, rtol=1e-4, atol=1e-4)
        program.reset()
    assert len(updates_in(tmp_path)) == 4


@on_devices
def test_a_compiled_llama_with_a_static_cache(target, tmp_path):
    transformers, model = tiny_llama()
    model, words = model.to(target), torch.randint(50, (1, 6), device=target)
    cache, function = transformers.StaticCache(model.config, max_cache_len=8), compiled(model, dump=tmp_path)
    with torch.no_grad():
        logits = [model(words[:, :3], past_key_values=cache).logits]
        logits += [function(words[:, [i]], past_key_values=cache).logits for i in range(3, 6)]
    assert_close(torch.cat(logits, 1), model(words, use_cache=False).logits, rtol=1e-4, atol=1e-4)
    assert len(updates_in(tmp_path)) == 4


@on_devices
def test_a_write_happens_once_when_a_weight_changes_or_the_program_is_saved(target, tmp_path):
    class Summing(nn.Linear):
        def forward(self, x, total):
            return total.add_(super().forward(x)) * 2

    module, x = Summing(4, 4, device=target).requires_grad_(False), torch.randn(4, device=target)
    function = compiled(module, save_compiled=tmp_path / "programs")
    totals = torch.zeros(4, device=target), torch.zeros(4, device=target)
    for _ in range(2):
        for _ in range(2):
            assert_close(function(x, totals[0]), module(x, totals[1]))
        module.weight.mul_(2)
    assert_close(*totals)


def swapping(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return a + 1


def returning_an_equal_tensor(a, b):
    total = a + b
    a.copy_(total)
    return total


def returning_a_view(a, b):
    a[1] = b[0]
    return a[:2]


def reading_the_old_value_after_a_fallback(a, b):
    old = a.clone()
    a[1] = b[0]
    return torch.special.i0(a) + old


@on_devices
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize(
    "function",
    [swapping, returning_an_equal_tensor, returning_a_view, reading_the_old_value_after_a_fallback],
)
def test_written_arguments_and_results_share_memory_as_in_eager_mode(function, is_dense, dynamic, target):
    first = torch.randn(2, 6, 8, device=target)

    def observe(call):
        whole = first.clone()
        a, b = whole if is_dense else whole.mT[:, ::2]
        results = [call(a, b) for _ in range(3)]
        a.add_(1)
        return whole, results

    assert_close(observe(compiled(function, dynamic=dynamic, fallback=True)), observe(function))
