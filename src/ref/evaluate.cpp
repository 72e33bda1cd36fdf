#include "ref/evaluate.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/interrupt.h"
#include "ref/primitives.h"

namespace ingot::ref {
namespace {

Tensor compute(const op::Constant& op, const Evaluation&) { return op.value.read(); }

Tensor compute(const op::Sizes& op, const Evaluation& e) {
  return Tensor::from_integers(DType::i64, e.shape, ingot::evaluate(op.values, e.bindings));
}

Tensor compute(const op::Bitcast& op, const Evaluation& e) {
  const Tensor& x = e.in[0];
  return {op.to, x.shape(), x.strides(), x.data(), x.owner()};
}

Tensor compute(const op::Watch&, const Evaluation& e) { return e.in[0]; }

Tensor compute(const op::Reshape&, const Evaluation& e) {
  // Axes of size 1 come and go without a copy, whatever the strides.
  const Tensor& x = e.in[0];
  Extents strides;
  int from = 0;
  for (const std::int64_t size : e.shape) {
    while (from < x.rank() && x.shape()[from] == 1) ++from;
    if (x.is_dense() || (size != 1 && (from == x.rank() || x.shape()[from] != size)))
      return x.reshaped(e.shape);
    strides.push_back(size == 1 ? 0 : x.strides()[from++]);
  }
  return x.strided(e.shape, strides);
}

Tensor compute(const op::Transpose& op, const Evaluation& e) { return e.in[0].transposed(op.permutation); }

Tensor compute(const op::Broadcast&, const Evaluation& e) {
  Extents strides = e.in[0].strides();
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (e.in[0].shape()[axis] != e.shape[axis]) strides[axis] = 0;
  }
  return e.in[0].strided(e.shape, strides);
}

Tensor compute(const op::Slice& op, const Evaluation& e) {
  Extents strides = e.in[0].strides();
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    offset += op.starts[axis].evaluate(e.bindings) * strides[axis];
    if (e.shape[axis] > 1) strides[axis] *= op.steps[axis];
  }
  return e.in[0].strided(e.shape, strides, offset);
}

Tensor compute(const op::Concat& op, const Evaluation& e) {
  Tensor result = e.blank();
  std::int64_t start = 0;
  for (const Tensor& part : e.in) {
    copy(part, result.strided(part.shape(), result.strides(), start * result.strides()[op.axis]));
    start += part.shape()[op.axis];
  }
  return result;
}

Tensor compute(const op::Pad& op, const Evaluation& e) {
  Tensor result = e.blank();
  copy(e.in[1].strided(e.shape, Extents(e.shape.size(), 0)), result);
  std::int64_t offset = 0;
  for (int axis = 0; axis < result.rank(); ++axis) {
    offset += op.before[axis].evaluate(e.bindings) * result.strides()[axis];
  }
  copy(e.in[0], result.strided(e.in[0].shape(), result.strides(), offset));
  return result;
}

Tensor compute(const op::Gather& op, const Evaluation& e) {
  const Tensor data = e.in[0].dense();
  const std::vector<std::int64_t> indices = e.in[1].to_integers();
  const std::int64_t length = data.shape()[op.axis];
  const auto row_bytes =
      static_cast<std::int64_t>(row_major_strides(data.shape())[op.axis] * size_of(e.dtype));
  Tensor result = e.blank();
  char* out = result.data_as<char>();
  for (std::int64_t block = 0; block < data.bytes(); block += length * row_bytes) {
    for (const std::int64_t index : indices) {
      INGOT_CHECK(index >= 0 && index < length);
      std::memcpy(out, data.data_as<char>() + block + index * row_bytes, row_bytes);
      out += row_bytes;
    }
  }
  return result;
}

std::vector<Tensor> compute(const op::Branch& op, const Evaluation& e) {
  const Graph& taken = e.in[0].to_integers()[0] != 0 ? *op.if_true : *op.if_false;
  return evaluate(taken, e.in.subspan(1), e.bindings, e.run);
}

std::vector<Tensor> compute(const op::Loop& op, const Evaluation& e) {
  const std::int64_t trips = e.in[0].to_integers()[0];
  bool go = e.in[1].to_integers()[0] != 0;
  std::vector<Tensor> arguments(e.in.begin() + 1, e.in.end());
  std::vector<Tensor> scanned;
  for (std::size_t i = op.state_count; i + 1 < e.node.types.size(); ++i) {
    const TensorType& type = e.node.types[i];
    scanned.push_back(Tensor::zeros(type.dtype, ingot::evaluate(type.shape, e.bindings)));
  }
  std::int64_t iteration = 0;
  for (; go && iteration < trips; ++iteration) {
    arguments[0] = Tensor::from_integers(DType::i64, {}, {&iteration, 1});
    const std::vector<Tensor> results = evaluate(*op.body, arguments, e.bindings, e.run + iteration);
    go = results[0].to_integers()[0] != 0;
    std::copy_n(results.begin() + 1, op.state_count, arguments.begin() + 1);
    for (std::size_t i = 0; i < scanned.size(); ++i) {
      const Tensor& row = results[1 + op.state_count + i];
      INGOT_CHECK(iteration < scanned[i].shape()[0]);
      copy(row, scanned[i].strided(row.shape(), {}, iteration * row.elements()));
    }
  }
  std::vector<Tensor> results(arguments.begin() + 1, arguments.begin() + 1 + op.state_count);
  results.insert(results.end(), scanned.begin(), scanned.end());
  results.push_back(Tensor::from_integers(DType::i64, {}, {&iteration, 1}));
  return results;
}

}  // namespace

std::vector<Tensor> evaluate(const Node& node, std::span<const Tensor> inputs, Bindings bindings,
                             std::uint64_t run) {
  INGOT_CHECK(!node.types.empty() && inputs.size() == node.inputs.size());
  const Evaluation e = {
      node, inputs, bindings, run, node.types[0].dtype, ingot::evaluate(node.types[0].shape, bindings)};
  if (node.types.size() == 1 && subgraphs(node.op).empty() && std::ranges::count(e.shape, 0) > 0) {
    return {e.blank()};
  }
  return std::visit(
      [&](const auto& op) -> std::vector<Tensor> {
        if constexpr (requires { compute(op, e); }) {
          return {compute(op, e)};
        } else {
          INGOT_UNREACHABLE();
        }
      },
      node.op);
}

std::vector<Tensor> evaluate(const Graph& graph, std::span<const Tensor> inputs, Bindings bindings,
                             std::uint64_t run) {
  INGOT_CHECK(inputs.size() == graph.inputs().size());
  std::vector<std::vector<Tensor>> results(graph.nodes().size());
  std::vector<int> reads(graph.nodes().size());
  const auto take = [&](const std::vector<Value>& values) {
    std::vector<Tensor> tensors;
    for (const auto [node, index] : values) {
      tensors.push_back(results[node->id].at(index));
      if (++reads[node->id] == node->uses) results[node->id].clear();
    }
    return tensors;
  };
  for (const auto& node : graph.nodes()) {
    poll_interrupt();
    const auto* input = node->as<op::Input>();
    results[node->id] = input != nullptr ? std::vector{inputs[input->index]}
                                         : evaluate(*node, take(node->inputs), bindings, run);
  }
  return take(graph.outputs());
}

}  // namespace ingot::ref
