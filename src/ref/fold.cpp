// Constant folding while lowering, where it decides shapes. Small integer tensors are computed as symbolic
// Dims. An operator that only moves elements is evaluated on their positions, so it needs no symbolic form.
#include "ref/fold.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/check.h"
#include "base/elements.h"
#include "ir/matmul.h"
#include "ir/op_dims.h"
#include "ref/evaluate.h"

namespace ingot::ref {
namespace {

using Dims = std::vector<Dim>;

constexpr std::int64_t most_constant_elements = 256;
// Enough for any shape or list of pads. Longer tensors are data, and comparing them would pile up guards.
constexpr std::int64_t most_symbolic_elements = 32;

bool has_at_most(const TensorType& type, std::int64_t elements) {
  return is_static(type.shape) && type.elements().sample() <= elements;
}

bool is_small_constant(Value value) {
  if (!value.node->is_constant || !has_at_most(value.type(), most_constant_elements)) return false;
  return value.as<op::Constant>() || (is_view(value.node->op) && is_small_constant(value.input(0)));
}

bool has_static_attributes(Op op) {
  bool all = true;
  for_each_dim(op, [&](Dim& dim) { all = all && dim.is_constant(); });
  return all;
}

/// Whether `dtype` holds the value, guarded.
bool fits(const Dim& value, DType dtype) {
  if (dtype == DType::i64) return true;
  if (decide_less(value, static_cast<std::int64_t>(lowest_value(dtype)))) return false;
  return dtype == DType::u64 || !decide_less(static_cast<std::int64_t>(largest_value(dtype)), value);
}

bool all_fit(const Dims& values, DType dtype) {
  return std::ranges::all_of(values, [&](const Dim& value) { return fits(value, dtype); });
}

Dim truncated_quotient(const Dim& a, const Dim& b) {
  if (const std::optional<Dim> exact = decide_equal(b, 0) ? std::nullopt : exact_div(a, b)) return *exact;
  return decide_less(a, 0) == decide_less(b, 0) ? floor_div(a, b) : -floor_div(-a, b);
}

std::optional<Dim> apply_to_sizes(Fn fn, const Dims& x) {
  switch (fn) {
    case Fn::neg: return -x[0];
    case Fn::abs: return decide_less(x[0], 0) ? -x[0] : x[0];
    case Fn::sign: return decide_less(0, x[0]) ? 1 : decide_less(x[0], 0) ? -1 : 0;
    case Fn::add: return x[0] + x[1];
    case Fn::sub: return x[0] - x[1];
    case Fn::mul: return x[0] * x[1];
    case Fn::div: return truncated_quotient(x[0], x[1]);
    case Fn::rem: return x[0] - truncated_quotient(x[0], x[1]) * x[1];
    case Fn::min: return decide_min(x[0], x[1]);
    case Fn::max: return decide_max(x[0], x[1]);
    case Fn::equal: return decide_equal(x[0], x[1]) ? 1 : 0;
    case Fn::less: return decide_less(x[0], x[1]) ? 1 : 0;
    case Fn::less_equal: return decide_less(x[1], x[0]) ? 0 : 1;
    case Fn::select: return decide_equal(x[0], 0) ? x[2] : x[1];
    default: return std::nullopt;
  }
}

Tensor counting_tensor(const Shape& shape, std::int64_t first) {
  std::vector<std::int64_t> numbers(product(shape).sample());
  std::iota(numbers.begin(), numbers.end(), first);
  return Tensor::from_integers(DType::i64, samples(shape), numbers);
}

/// Follows the elements through a node that only moves them, by evaluating it on their numbers.
std::optional<Dims> moved(const Node& node, const std::vector<Dims>& operands) {
  if (!has_static_attributes(node.op)) return std::nullopt;
  const bool is_indexed = node.as<op::Gather>() || node.as<op::Scatter>();
  Dims pool;
  std::vector<Tensor> numbers;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Shape& shape = node.inputs[i].shape();
    if (is_indexed && i == 1) {
      if (!is_static(operands[i])) return std::nullopt;
      numbers.push_back(Tensor::from_integers(DType::i64, samples(shape), samples(operands[i])));
    } else {
      numbers.push_back(counting_tensor(shape, std::ssize(pool)));
      pool.insert(pool.end(), operands[i].begin(), operands[i].end());
    }
  }
  Node on_numbers = node;
  on_numbers.types[0].dtype = DType::i64;
  Dims result;
  for (const std::int64_t number : evaluate(on_numbers, numbers)[0].to_integers())
    result.push_back(pool[number]);
  return result;
}

std::optional<Dims> mapped(Fn fn, const std::vector<Dims>& operands) {
  Dims result;
  for (std::size_t i = 0; i < operands[0].size(); ++i) {
    Dims arguments;
    for (const Dims& operand : operands) arguments.push_back(operand[i]);
    const std::optional<Dim> value = apply_to_sizes(fn, arguments);
    if (!value) return std::nullopt;
    result.push_back(*value);
  }
  return result;
}

Dims reduced(const Node& node, const op::Reduce& reduce, const Dims& x) {
  const Tensor places = counting_tensor(node.types[0].shape, 0);
  Extents strides = places.strides();
  for (const int axis : reduce.axes) strides[axis] = 0;
  Dims result;
  auto element = x.begin();
  for (const std::int64_t place : places.strided(samples(node.inputs[0].shape()), strides).to_integers()) {
    if (place == std::ssize(result)) {
      result.push_back(*element++);
    } else {
      result[place] = *apply_to_sizes(function_of(reduce.combine), {result[place], *element++});
    }
  }
  return result;
}

std::optional<Dims> checked_indices(Dims indices, const Dim& limit) {
  for (Dim& index : indices) {
    if (decide_less(index, 0)) index += limit;
    if (decide_less(index, 0) || !decide_less(index, limit)) return std::nullopt;
  }
  return indices;
}

std::optional<Dims> computed_sizes(const Node& node) {
  if (node.inputs.empty() || is_float(node.types[0].dtype)) return std::nullopt;
  if (std::ranges::any_of(node.inputs,
                          [](Value x) { return !has_at_most(x.type(), most_symbolic_elements); })) {
    return std::nullopt;
  }
  std::vector<Dims> operands;
  for (const Value& input : node.inputs) {
    std::optional<Dims> sizes = known_sizes(input);
    if (!sizes) return std::nullopt;
    operands.push_back(std::move(*sizes));
  }
  if (const auto* elementwise = node.as<op::Elementwise>()) return mapped(elementwise->fn, operands);
  if (const auto* reduce = node.as<op::Reduce>()) return reduced(node, *reduce, operands[0]);
  if (const auto* check = node.as<op::CheckIndex>()) return checked_indices(operands[0], check->limit);
  if (const auto* cast = node.as<op::Cast>()) {
    if (cast->to == DType::i64) return operands[0];
    if (cast->to != DType::boolean) return std::nullopt;
    for (Dim& value : operands[0]) value = decide_equal(value, 0) ? 0 : 1;
    return operands[0];
  }
  const auto* scatter = node.as<op::Scatter>();
  const bool moves = is_view(node.op) || node.as<op::Concat>() || node.as<op::Pad>() ||
                     node.as<op::Gather>() || (scatter != nullptr && !scatter->combine);
  return moves ? moved(node, operands) : std::nullopt;
}

std::optional<Value> fold_sizes(Builder& builder, const Node& node) {
  const TensorType& type = node.types[0];
  std::optional<Dims> sizes;
  try {
    sizes = computed_sizes(node);
    if (!sizes || !all_fit(*sizes, type.dtype)) return std::nullopt;
  } catch (const ModelError&) {
    return std::nullopt;  // An overflow wraps, and a zero divisor faults, when the node runs.
  }
  return builder.cast(builder.sizes(std::move(*sizes), type.shape), type.dtype);
}

/// The nodes that `root` depends on, each after its operands, unless one of them depends on the request.
std::optional<std::vector<Node*>> closed_dependencies(Node* root) {
  // Giving up keeps the search short for the many values that do come from an input, far upstream.
  constexpr int most_symbolic_nodes = 512;
  int symbolic_nodes = 0;
  std::vector<Node*> order;
  std::unordered_map<const Node*, std::size_t> operands_seen;
  for (std::vector<Node*> path = {root}; !path.empty();) {
    Node* node = path.back();
    std::size_t& seen = operands_seen[node];
    if (seen == 0 && !node->is_constant &&
        (node->as<op::Input>() || node->as<op::Random>() || binds_symbols(node->op) ||
         !subgraphs(node->op).empty() || ++symbolic_nodes > most_symbolic_nodes)) {
      return std::nullopt;
    }
    if (seen == node->inputs.size()) {
      order.push_back(node);
      path.pop_back();
    } else if (Node* operand = node->inputs[seen++].node; !operands_seen.contains(operand)) {
      path.push_back(operand);
    }
  }
  return order;
}

Node with_fixed_sizes(Node node) {
  for_each_dim(node.op, [](Dim& dim) { dim = dim.fix(); });
  for (TensorType& type : node.types) {
    for (Dim& dim : type.shape) dim = dim.fix();
  }
  return node;
}

/// A few bytes of a model can ask for any amount of work, so it must be in proportion to the stored weights.
bool is_affordable(const std::vector<Node*>& nodes) {
  constexpr double work_for_each_weight = 16;
  double allowance = 1 << 28;
  for (Node* node : nodes) {
    for (int i = 0; i < std::ssize(node->types); ++i) {
      const Value value = node->result(i);
      const auto elements = static_cast<double>(value.type().elements().sample());
      allowance +=
          node->as<op::Constant>() ? work_for_each_weight * elements : -elements - multiplications(value);
    }
  }
  return allowance >= 0;
}

}  // namespace

double multiplications(Value value) {
  const auto elements = [](Value of) { return static_cast<double>(of.type().elements().sample()); };
  const auto size = [](const Dim& dim) { return static_cast<double>(dim.sample()); };
  if (is_matmul(value.node->op)) return elements(value) * size(value.input(0).dim(-1));
  if (value.as<op::Conv>())
    return elements(value) * elements(value.input(1)) / std::max(1.0, size(value.dim(1)));
  if (value.as<op::Recurrent>()) return elements(value.input(0)) * size(value.dim(-1));
  if (value.as<op::Attention>())
    return (elements(value) + elements(value.input(0))) * size(value.input(1).dim(2));
  return 0;
}

std::optional<Value> fold_small(Builder& builder, const Node& node) {
  const TensorType& type = node.types[0];
  if (!has_at_most(type, most_constant_elements) || node.as<op::Quantize>() || node.as<op::Dequantize>()) {
    return std::nullopt;
  }
  if (!node.is_constant)
    return has_at_most(type, most_symbolic_elements) ? fold_sizes(builder, node) : std::nullopt;
  // Rewrites recognise a bias or a scale by its Broadcast.
  if (node.as<op::Broadcast>() && is_float(type.dtype)) return std::nullopt;
  if (!std::ranges::all_of(node.inputs, is_small_constant)) return std::nullopt;
  std::vector<Tensor> operands;
  for (const Value& input : node.inputs) operands.push_back(known_tensor(input).value());
  try {
    return builder.constant(evaluate(node, operands)[0].dense());
  } catch (const InputError&) {
    return std::nullopt;  // The fault is raised if the node ever runs.
  }
}

std::optional<std::vector<Dim>> known_sizes(Value value) {
  if (is_float(value.dtype())) return std::nullopt;
  if (const auto* sizes = value.as<op::Sizes>()) return sizes->values;
  if (!has_at_most(value.type(), most_constant_elements)) return std::nullopt;
  if (const auto* constant = value.as<op::Constant>()) {
    const Dims values = to_shape(constant->value.to_integers());
    return value.dtype() != DType::u64 || all_fit(values, DType::u64) ? std::optional(values) : std::nullopt;
  }
  if (!value.as<op::Cast>()) return std::nullopt;
  const std::optional<Dims> values = known_sizes(value.input(0));
  return values && all_fit(*values, value.dtype()) ? values : std::nullopt;
}

std::optional<Tensor> known_tensor(Value value) {
  if (const auto* constant = value.as<op::Constant>()) return constant->value.read();
  const std::optional<std::vector<Node*>> order = closed_dependencies(value.node);
  if (!order || !is_affordable(*order)) return std::nullopt;
  std::unordered_map<const Node*, int> reads_left;
  for (const Node* node : *order) {
    for (const Value& input : node->inputs) ++reads_left[input.node];
  }
  std::unordered_map<const Node*, std::vector<Tensor>> results;
  for (const Node* node : *order) {
    std::vector<Tensor> operands;
    for (const Value& input : node->inputs) {
      operands.push_back(results.at(input.node)[input.index]);
      if (--reads_left[input.node] == 0) results.erase(input.node);
    }
    results[node] =
        node->is_constant ? evaluate(*node, operands) : evaluate(with_fixed_sizes(*node), operands);
  }
  return results.at(value.node)[value.index];
}

}  // namespace ingot::ref
