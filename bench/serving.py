"""Times what a server leans on: loops, changing shapes, a growing KV cache, loading, and many threads.

python bench/serving.py request prepared tensors loop shapes decoder load sizes threads
"""

import argparse
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import ingot

WIDTH, HEADS, HEAD_SIZE = 768, 12, 64
HEADER = '<ir_version: 9, opset_import: ["" : 20]>'

LAYER = """
    n{i} = LayerNormalization(h{i}, gain, shift)
    p{i} = MatMul(n{i}, qkv{i})
    qw{i}, kw{i}, vw{i} = Split<axis = 2, num_outputs = 3>(p{i})
    qh{i} = Reshape(qw{i}, split)  q{i} = Transpose<perm = [0, 2, 1, 3]>(qh{i})
    kh{i} = Reshape(kw{i}, split)  k{i} = Transpose<perm = [0, 2, 1, 3]>(kh{i})
    vh{i} = Reshape(vw{i}, split)  v{i} = Transpose<perm = [0, 2, 1, 3]>(vh{i})
    {cache}
    kt{i} = Transpose<perm = [0, 1, 3, 2]>(keys{i})
    raw{i} = MatMul(q{i}, kt{i})  scores{i} = Mul(raw{i}, scale)  weights{i} = Softmax(scores{i})
    mixed{i} = MatMul(weights{i}, values{i})
    back{i} = Transpose<perm = [0, 2, 1, 3]>(mixed{i})  joined{i} = Reshape(back{i}, join)
    a{i} = MatMul(joined{i}, out{i})  r{i} = Add(h{i}, a{i})
    m{i} = LayerNormalization(r{i}, gain, shift)
    u{i} = MatMul(m{i}, up{i})  g{i} = Gelu(u{i})  d{i} = MatMul(g{i}, down{i})  h{next} = Add(r{i}, d{i})
"""


def transformer(layers: int, is_decoder: bool) -> onnx.ModelProto:
    """BERT's or GPT-2's sizes, with random weights. The decoder takes one token and a cache of any length."""
    vocabulary = 50257 if is_decoder else 1000
    matrices = {"table": (vocabulary, WIDTH), "gain": (WIDTH,), "shift": (WIDTH,)}
    inputs, outputs, nodes = ["int64[1, 1] ids" if is_decoder else "int64[batch, length] ids"], ["y"], ""
    for i in range(layers):
        cache = f"keys{i} = Identity(k{i}) values{i} = Identity(v{i})"
        if is_decoder:
            cache = f"keys{i} = Concat<axis = 2>(past_keys{i}, k{i}) "
            cache += f"values{i} = Concat<axis = 2>(past_values{i}, v{i})"
            inputs += [f"float[1, {HEADS}, past, {HEAD_SIZE}] past_{name}{i}" for name in ("keys", "values")]
            outputs += [f"keys{i}", f"values{i}"]
        nodes += LAYER.format(i=i, next=i + 1, cache=cache)
        matrices |= {f"qkv{i}": (WIDTH, 3 * WIDTH), f"out{i}": (WIDTH, WIDTH)}
        matrices |= {f"up{i}": (WIDTH, 4 * WIDTH), f"down{i}": (4 * WIDTH, WIDTH)}
    head = "tied = Transpose(table) y = MatMul(last, tied)" if is_decoder else "y = Identity(last)"
    model = onnx.parser.parse_model(f"""{HEADER} g ({", ".join(inputs)}) => ({", ".join(outputs)})
        <int64[4] split = {{0, 0, {HEADS}, {HEAD_SIZE}}}, int64[3] join = {{0, 0, {WIDTH}}},
         float scale = {{0.125}}> {{
        h0 = Gather(table, ids) {nodes} last = LayerNormalization(h{layers}, gain, shift) {head} }}""")
    return with_weights(model, matrices)


def resnet50() -> onnx.ModelProto:
    """With random weights, and batch norms left for the compiler to fold."""
    nodes: list[str] = []
    weights: dict[str, tuple[int, ...]] = {"head": (2048, 1000)}

    def conv(x: str, inputs: int, outputs: int, size: int, stride: int = 1) -> str:
        y = f"c{len(nodes)}"
        weights.update({f"{y}w": (outputs, inputs, size, size), f"gain{outputs}": (outputs,)})
        window = f"strides = {[stride] * 2}, pads = {[size // 2] * 4}"
        statistics = ", ".join([f"gain{outputs}"] * 4)
        nodes.append(f"{y}raw = Conv<{window}>({x}, {y}w) {y} = BatchNormalization({y}raw, {statistics})")
        return y

    def apply(operator: str, *operands: str) -> str:
        nodes.append(f"v{len(nodes)} = {operator}({', '.join(operands)})")
        return f"v{len(nodes) - 1}"

    x, channels = apply("Relu", conv("image", 3, 64, 7, 2)), 64
    x = apply("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = apply("Relu", conv(x, channels, width, 1))
            y = conv(apply("Relu", conv(y, width, width, 3, stride)), width, 4 * width, 1)
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x, channels = apply("Relu", apply("Add", y, shortcut)), 4 * width
    y = apply("MatMul", apply("Flatten", apply("GlobalAveragePool", x)), "head")
    graph = f"g (float[1, 3, 224, 224] image) => ({y}) {{ {' '.join(nodes)} }}"
    return with_weights(onnx.parser.parse_model(f"{HEADER} {graph}"), weights)


def with_weights(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.03
    # Each starts at its own place in the noise, or equal weights would be stored and read once.
    for number, (name, shape) in enumerate(shapes.items()):
        values = np.resize(np.roll(noise, number), shape) + np.float32(name.startswith("gain"))
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - start)


def steady(program: ingot.Program, inputs: dict[str, Any], runs: int = 30) -> float:
    return statistics.median(milliseconds(lambda: program.run(inputs)) for _ in range(runs))


def placed(array: np.typing.NDArray[Any], target: str) -> Any:
    return array if target in ("ref", "cpu") else ingot.to_device(array, target)


def time_request(target: str, layers: int) -> None:
    model = onnx.parser.parse_model(f"{HEADER} g (float[256] x) => (y) {{ y = Relu(x) }}")
    inputs = {"x": placed(np.ones(256, np.float32), target)}
    print(f"request: {1e3 * steady(ingot.compile(model, target), inputs, 5000):.1f} us for one kernel")


def many_relus(pairs: int, target: str) -> ingot.Program:
    inputs, outputs = (", ".join(f"float[256] {letter}{i}" for i in range(pairs)) for letter in "xy")
    nodes = " ".join(f"y{i} = Relu(x{i})" for i in range(pairs))
    return ingot.compile(
        onnx.parser.parse_model(f"{HEADER} g ({inputs}) => ({outputs}) {{ {nodes} }}"), target
    )


def time_prepared(target: str, layers: int) -> None:
    """The host's time in a submit, and the time until its end, with a kernel for each pair of tensors."""
    for pairs in (1, 32):
        inputs = {f"x{i}": placed(np.ones(256, np.float32), target) for i in range(pairs)}
        request, submits, totals = many_relus(pairs, target).prepare(inputs), [], []
        for _ in range(5000):
            start = time.perf_counter()
            event = request.submit()
            submits.append(time.perf_counter() - start)
            event.wait()
            totals.append(time.perf_counter() - start)
        submit, total = (1e6 * statistics.median(times) for times in (submits, totals))
        print(f"prepared, {2 * pairs} tensors: {submit:.1f} us to submit, {total:.1f} us in all")


def time_tensors(target: str, layers: int) -> None:
    """The host's time in a call with as many outputs as inputs, and what each further tensor adds to it."""
    import torch

    def microseconds(pairs: int, make: Callable[[], Any], stream: int | None) -> float:
        inputs, out = ({f"{letter}{i}": make() for i in range(pairs)} for letter in "xy")
        program, times = programs[pairs], []
        for _ in range(1000):
            torch.cuda.synchronize()
            times.append(milliseconds(partial(program.run, inputs, out, stream)))
        return 1e3 * statistics.median(times)

    programs, side = {pairs: many_relus(pairs, target) for pairs in (1, 32)}, torch.cuda.Stream()
    streams = {"no stream": None, "PyTorch's stream": 0, "another stream": side.cuda_stream}
    makers = {
        "Ingot": lambda: placed(np.ones(256, np.float32), target),
        "PyTorch": lambda: torch.ones(256, device="cuda"),
    }
    for where, stream in streams.items():
        for library, make in makers.items():
            few, many = (microseconds(pairs, make, stream) for pairs in programs)
            print(
                f"tensors of {library}, {where}: {few:.1f} us with 2, {many:.1f} us with 64, "
                f"{(many - few) / 62:.2f} us for each"
            )


def time_loop(target: str, layers: int) -> None:
    model = onnx.parser.parse_model(pathlib.Path(__file__).with_name("stepper.onnxtxt").read_text())
    grid = np.zeros((256, 256), np.float32)
    grid[0] = 1
    inputs = {"x": placed(grid, target)}
    for replay in ("all", "off"):
        program = ingot.compile(model, target, replay=replay)
        turns = np.asarray(program.run(inputs)["steps"].to_host())
        print(f"loop, replay {replay}: {turns} turns in {steady(program, inputs, 9):.2f} ms")


def time_shapes(target: str, layers: int) -> None:
    model = ingot.read_onnx(transformer(layers, is_decoder=False))
    program = ingot.compile(model, target, precision="fp16")

    def request(batch: int, length: int) -> dict[str, Any]:
        return {"ids": placed(np.ones((batch, length), np.int64), target)}

    extras = []
    for number in np.random.default_rng(0).permutation(32 * 128)[:200].tolist():
        inputs = request(1 + number % 32, 1 + number // 32)
        extras.append(milliseconds(partial(program.run, inputs)) - steady(program, inputs, 4))
    print(
        f"shapes: {program.stats()['lowerings']} lowerings for {len(extras)} shapes; a new one costs "
        f"{statistics.median(extras):.2f} ms extra (median), {np.quantile(extras, 0.9):.2f} (90th percentile)"
    )
    for shape in ([1, 128], [32, 128]):
        static = ingot.compile(model, target, precision="fp16", shapes={"ids": shape})
        times = [steady(each, request(*shape)) for each in (program, static)]
        print(f"shapes: {shape} takes {times[0]:.3f} ms, and {times[1]:.3f} ms when fixed")


def time_decoder(target: str, layers: int) -> None:
    names = [f"{name}{i}" for i in range(layers) for name in ("keys", "values")]
    io_types = {prefix + name: "float16" for name in names for prefix in ("", "past_")}
    program = ingot.compile(transformer(layers, is_decoder=True), target, precision="fp16", io_types=io_types)
    empty = placed(np.zeros((1, HEADS, 0, HEAD_SIZE), np.float16), target)
    inputs = {"ids": np.array([[7]])} | {f"past_{name}": empty for name in names}
    times, work = [], []
    for _ in range(528):
        start = time.perf_counter()
        outputs = program.run(inputs)
        times.append(1e3 * (time.perf_counter() - start))
        inputs |= {f"past_{name}": outputs[name] for name in names}
        work.append(program.stats()["lowerings"] + program.stats()["kernels_compiled"])
    print(
        f"decoder: {statistics.median(times[-32:]):.3f} ms a token at a context of 512 "
        f"({steady(program, inputs):.3f} ms at one length); token {work.index(work[-1])} compiled last"
    )


def time_load(target: str, layers: int) -> None:
    program = ingot.compile(resnet50(), target, precision="fp16")
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "saved.ingot")
        program.save(file)
        os.environ["INGOT_CACHE_DIR"] = folder
        start = time.perf_counter()
        loaded = ingot.load(file)
        loaded.run({"image": np.zeros((1, 3, 224, 224), np.float32)})
        print(
            f"load: {file.stat().st_size >> 20} MiB in {time.perf_counter() - start:.2f} s with no cache, "
            "its first request included, "
            f"compiling {loaded.stats()['kernels_compiled']} kernels"
        )


def measure_sizes(target: str, layers: int) -> None:
    """Against the layers' codes, and the embedding table in the type that the target reads it in."""
    rng = np.random.default_rng(0)
    tokens = {"ids": rng.integers(1000, size=(1, 128))}
    image = {"image": rng.standard_normal((1, 3, 224, 224), np.float32)}
    encoder = transformer(layers, is_decoder=False)
    for name, model, precision, sample in (
        ("ResNet-50", resnet50(), "int8", image),
        ("encoder", encoder, "int8", tokens),
        ("encoder", encoder, "int4", None),
    ):
        program = ingot.compile(model, target, precision=precision, calibration=[sample] if sample else None)
        matrices = {x.name: np.prod(x.dims) for x in model.graph.initializer if len(x.dims) > 1}
        table = matrices.pop("table", 0) * (4 if target == "cpu" else 2)
        narrow, saved = table + sum(matrices.values()) * int(precision[-1]) / 8, len(program.serialize())
        print(f"sizes: {name} in {precision}, {saved / 1e6:.1f} MB, {saved / narrow:.3f} times its weights")


def time_threads(target: str, layers: int) -> None:
    threads, requests = 8, 12500
    program = ingot.compile(
        onnx.parser.parse_model(f"{HEADER} g (float[n] x) => (y) {{ y = Add(x, x) }}"), target, threads=1
    )

    def serve(thread: int, count: int) -> int:
        xs = (np.full(1 + request % 7, thread + request, np.float32) for request in range(count))
        return sum(not np.array_equal(program.run({"x": x})["y"], 2 * x) for x in xs)

    def resident_mib() -> float:
        return (
            int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
        )

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(partial(serve, count=requests // 10), range(threads)))
        before, start = resident_mib(), time.perf_counter()
        wrong = sum(pool.map(partial(serve, count=requests), range(threads)))
    print(
        f"threads: {threads * requests} requests in {time.perf_counter() - start:.1f} s, {wrong} wrong; "
        f"memory grew by {resident_mib() - before:.1f} MiB"
    )


PARTS = {
    "request": time_request,
    "prepared": time_prepared,
    "tensors": time_tensors,
    "loop": time_loop,
    "shapes": time_shapes,
    "decoder": time_decoder,
    "threads": time_threads,
    "load": time_load,
    "sizes": measure_sizes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--layers", type=int, default=12, help="of the transformers")
    arguments = parser.parse_args()
    for name, part in PARTS.items():
        if name in arguments.parts:
            part(arguments.target, arguments.layers)


if __name__ == "__main__":
    main()
