"""Models that hand tensors from one request to the next, and ONNX Runtime's results for them."""

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from against_onnxruntime import floats


def parse(graph, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def index(*values):
    return np.array(values, np.int64)


def recurrent():
    """Its state is replaced whole."""
    return parse(
        """g (float[batch, 4] x, float[batch, 4] h) => (float[batch, 4] y, float[batch, 4] new_h) {
            product = MatMul(h, w)
            sum = Add(product, x)
            new_h = Tanh(sum)
            y = Mul(new_h, x)
        }""",
        w=floats(4, 4),
    )


def growing():
    return parse(
        """g (float[1, 4] x, float[length, 4] past) => (float[1, 4] y, float[longer, 4] present) {
            present = Concat<axis = 0>(past, x)
            y = ReduceSum(present, axis)
        }""",
        axis=index(0),
    )


def ledger():
    """Adds a row of a table to a row of its state, so that running it twice shows."""
    return parse(
        """g (int64[1, 1] row, int64[1] entry, int64[1] pick, float[6, 4] sums)
            => (float[1, 4] y, float[6, 4] new_sums) {
            old = GatherND(sums, row)
            amount = Gather(table, entry)
            total = Add(old, amount)
            new_sums = ScatterND(sums, row, total)
            y = Gather(new_sums, pick)
        }""",
        table=floats(5, 4),
    )


def ledger_steps(count):
    return [{"row": index([i % 3]), "entry": index(i % 5), "pick": index(i * 2 % 3)} for i in range(count)]


def grouped_attention(capacity=12, bias=False):
    return parse(
        f"""g (float[batch, length, 32] q, float[batch, length, 16] k, float[batch, length, 16] v,
              float[batch, 2, {capacity}, 8] keys, float[batch, 2, {capacity}, 8] values, int32[batch] last,
              int32 total {", float[batch, 1, length, seen] bias" if bias else ""})
            => (float[batch, length, 32] y, float[batch, 2, {capacity}, 8] new_keys,
                float[batch, 2, {capacity}, 8] new_values) {{
            y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
                q, k, v, keys, values, last, total {', "", "", "", bias' if bias else ""})
        }}"""
    )


def tokens(lengths, count, seed):
    """`count` new tokens, after which the batch's entries have these lengths."""
    batch = len(lengths)
    return {
        "q": floats(batch, count, 32, seed=seed),
        "k": floats(batch, count, 16, seed=seed + 100),
        "v": floats(batch, count, 16, seed=seed + 200),
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def fed_its_own_outputs(model, pairs, first_values, steps):
    """ONNX Runtime's other outputs for each step, and its state after the last."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names, state, results = [output.name for output in model.graph.output], dict(first_values), []
    for step in steps:
        outputs = dict(zip(names, session.run(None, step | state), strict=True))
        state = {name: outputs.pop(output) for name, output in pairs.items()}
        results.append(outputs)
    return results, state


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        array = tensor if isinstance(tensor, np.ndarray) else np.asarray(tensor.to_host())
        np.testing.assert_allclose(array, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
