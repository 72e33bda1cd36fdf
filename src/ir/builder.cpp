// Hash-consing. A new node is first tried as an identity, as work on an empty tensor and against the folder,
// and is then looked up by its operator and operands. So CSE happens as a graph is built, and equal values
// compare equal by address.
#include "ir/builder.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/check.h"
#include "base/elements.h"
#include "base/hash.h"

namespace ingot {
namespace {

bool has_no_elements(const TensorType& type) {
  return std::ranges::any_of(type.shape, [](const Dim& size) { return size.sample() == 0; });
}

std::uint64_t hash_of(const Node& node) {
  constexpr std::int64_t most_bytes_hashed = 1024;
  std::uint64_t hash = node.op.index();
  const auto include = [&](std::span<const Dim> dims) {
    for (const Dim& dim : dims) hash = hash_combine(hash + 1, dim.sample());
  };
  for (const Value& input : node.inputs) hash = hash_combine(hash, std::hash<Value>()(input));
  for (const TensorType& type : node.types) include(type.shape);
  if (const auto* sizes = node.as<op::Sizes>()) include(sizes->values);
  if (const auto* slice = node.as<op::Slice>()) include(slice->starts);
  if (const auto* random = node.as<op::Random>()) hash = hash_combine(hash, random->seed);
  if (const auto* constant = node.as<op::Constant>()) {
    if (constant->value.bytes() > most_bytes_hashed) {
      return hash_combine(hash, constant->value.address());
    }
    const Tensor dense = constant->value.read().dense();
    return hash_combine(hash, std::hash<std::string_view>()(
                                  {dense.data_as<char>(), static_cast<std::size_t>(dense.bytes())}));
  }
  return hash;
}

/// Whether the node gives its first operand back unchanged.
bool is_identity(const Node& node) {
  if (node.types.size() != 1 || node.inputs.empty() || node.inputs[0].type() != node.types[0]) return false;
  if (const auto* transpose = node.as<op::Transpose>()) return std::ranges::is_sorted(transpose->permutation);
  if (const auto* slice = node.as<op::Slice>()) {
    return std::ranges::all_of(slice->starts, [](const Dim& start) { return start == 0; }) &&
           std::ranges::all_of(slice->steps, [](std::int64_t step) { return step == 1; });
  }
  if (const auto* cast = node.as<op::Cast>()) return !cast->saturate;
  return node.as<op::Reshape>() || node.as<op::Broadcast>() || node.as<op::Bitcast>() ||
         node.as<op::Concat>() || node.as<op::Pad>() || node.as<op::Reduce>();
}

}  // namespace

Node& Builder::share(Node& node) {
  if (binds_symbols(node.op)) return node;
  // A sweep shares every node. In a large graph, each entry that a rehash or a collision visits is a cache
  // miss.
  if (known_.empty()) known_.reserve(4 * graph_.nodes().size());
  const std::uint64_t hash = hash_of(node);
  for (auto [entry, end] = known_.equal_range(hash); entry != end;) {
    Node& known = *entry->second;
    // Nodes that were replaced or emptied would pile up under the hash of one that is made again and again.
    const bool is_gone = !known.replacements.empty() || known.op.index() != node.op.index();
    if (!is_gone && known.inputs == node.inputs && known.op == node.op) return known;
    entry = is_gone ? known_.erase(entry) : std::next(entry);
  }
  known_.emplace(hash, &node);
  return node;
}

std::vector<Value> Builder::emit_all(Op op, std::vector<Value> inputs) {
  Node& node = graph_.add(std::move(op), std::move(inputs), origin_);
  std::vector<Value> results = shortcut(node);
  if (results.empty()) {
    Node& shared = share(node);
    for (int i = 0; i < std::ssize(shared.types); ++i) results.push_back(shared.result(i));
  }
  if (!results.empty() && results[0].node != &node) {
    for (const Value& input : node.inputs) --input.node->uses;
    node.inputs.clear();
  }
  return results;
}

std::vector<Value> Builder::shortcut(const Node& node) {
  if (is_identity(node)) return {node.inputs[0]};
  if (binds_symbols(node.op) || !subgraphs(node.op).empty()) return {};
  if (std::vector<Value> results = without_empty_tensors(node); !results.empty()) return results;
  if (folder_ != nullptr && node.types.size() == 1 && !node.as<op::Constant>()) {
    if (const std::optional<Value> folded = folder_(*this, node)) return {*folded};
  }
  return {};
}

std::vector<Value> Builder::without_empty_tensors(const Node& node) {
  if (is_view(node.op) || node.as<op::Constant>()) return {};
  if (!std::ranges::all_of(node.types, has_no_elements)) {
    if (std::ranges::none_of(node.inputs, is_empty)) return {};
    if (node.as<op::Scatter>()) return {node.inputs[0]};
    if (node.as<op::Pad>()) return {broadcast(node.inputs[1], node.types[0].shape)};
    if (node.as<op::Concat>()) {
      std::vector<Value> parts = node.inputs;
      std::erase_if(parts, is_empty);
      return {emit(node.op, std::move(parts))};
    }
  }
  double fill = 0;
  if (const auto* reduce = node.as<op::Reduce>()) fill = identity_of(reduce->combine);
  if (const auto* pool = node.as<op::Pool>()) fill = identity_of(pool->combine);
  std::vector<Value> results;
  for (const TensorType& type : node.types) results.push_back(full(type.dtype, type.shape, fill));
  return results;
}

Value Builder::scalar(DType dtype, double value) {
  if (std::isinf(value) && dtype == DType::boolean) value = value > 0 ? 1 : 0;
  if (std::isinf(value) && is_integer(dtype) && bits_of(dtype) < 64) {
    value = value > 0 ? largest_value(dtype) : lowest_value(dtype);
  }
  return constant(Tensor::from_doubles(dtype, {}, {&value, 1}));
}

Value Builder::sizes(std::vector<Dim> values, Shape shape) {
  if (is_static(values)) return constant(Tensor::from_integers(DType::i64, samples(shape), samples(values)));
  return emit(op::Sizes{std::move(values), std::move(shape)}, {});
}

Value Builder::iota(const Shape& shape, int axis) {
  Shape line(shape.size(), 1);
  line.at(axis) = shape[axis];
  return broadcast(reshape(emit(op::Iota{shape[axis]}, {}), line), shape);
}

Value Builder::map(Fn fn, std::vector<Value> operands) {
  Shape shape = operands.at(0).shape();
  for (const Value& operand : operands) shape = broadcast_shapes(shape, operand.shape());
  for (Value& operand : operands) operand = broadcast(operand, shape);
  return emit(op::Elementwise{fn}, std::move(operands));
}

Value Builder::move_axis(Value x, int from, int to) {
  from += from < 0 ? x.rank() : 0;
  to += to < 0 ? x.rank() : 0;
  if (std::min(from, to) < 0 || std::max(from, to) >= x.rank()) {
    fail<ModelError>("{} has no axis {}", x.type(), std::max(from, to));
  }
  std::vector<int> permutation(x.rank());
  std::iota(permutation.begin(), permutation.end(), 0);
  permutation.erase(permutation.begin() + from);
  permutation.insert(permutation.begin() + to, from);
  return transpose(x, std::move(permutation));
}

Value Builder::broadcast(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (x.rank() < std::ssize(shape)) {
    Shape padded = x.shape();
    padded.insert(padded.begin(), shape.size() - padded.size(), 1);
    x = reshape(x, std::move(padded));
  }
  return emit(op::Broadcast{shape}, {x});
}

Value Builder::slice(Value x, int axis, const Dim& start, const Dim& length, std::int64_t step) {
  if (axis < 0 || axis >= x.rank()) fail<ModelError>("{} has no axis {}", x.type(), axis);
  op::Slice slice{std::vector<Dim>(x.rank(), 0), std::vector<std::int64_t>(x.rank(), 1), x.shape()};
  slice.starts[axis] = start;
  slice.steps[axis] = length == 1 ? 1 : step;
  slice.shape[axis] = length;
  return emit(std::move(slice), {x});
}

Value Builder::reduce(Combine combine, Value x, std::vector<int> axes) {
  std::ranges::sort(axes);
  return emit(op::Reduce{combine, std::move(axes)}, {x});
}

Value Builder::matmul(Value a, Value b, std::optional<DType> result) {
  if (a.rank() == 0 || b.rank() == 0)
    fail<ModelError>("cannot multiply {} by {} as matrices", a.type(), b.type());
  if (a.rank() == 1 || b.rank() == 1) {
    const bool row = a.rank() == 1;
    const Value product =
        row ? matmul(reshape(a, {1, a.dim(0)}), b, result) : matmul(a, reshape(b, {b.dim(0), 1}), result);
    Shape shape = product.shape();
    shape.erase(shape.end() - (row && b.rank() > 1 ? 2 : 1));
    return reshape(product, std::move(shape));
  }
  const Shape b_batch(b.shape().begin(), b.shape().end() - 2);
  const Shape batch = broadcast_shapes({a.shape().begin(), a.shape().end() - 2}, b_batch);
  const auto batched = [&](Value matrix) {
    Shape shape = batch;
    shape.insert(shape.end(), matrix.shape().end() - 2, matrix.shape().end());
    return broadcast(matrix, shape);
  };
  const Value right = product(b_batch) == 1 ? reshape(b, {b.dim(-2), b.dim(-1)}) : batched(b);
  return emit(op::MatMul{result.value_or(a.dtype())}, {batched(a), right});
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape shape = a.size() < b.size() ? b : a;
  for (std::size_t i = 0; i < shorter.size(); ++i) {
    Dim& size = shape[shape.size() - shorter.size() + i];
    const Dim& other = shorter[i];
    if (other == 1 || other == size) continue;
    if (size == 1) {
      size = other;
    } else if (size.sample() == other.sample()) {
      decide_equal(size, other);
      if (other.is_constant()) size = other;
    } else if (size.sample() == 1 || other.sample() == 1) {
      (size.sample() == 1 ? size : other).fix();
      if (size.sample() == 1) size = other;
    } else {
      fail<ModelError>("the shapes {} and {} do not broadcast", samples(a), samples(b));
    }
  }
  return shape;
}

bool is_empty(Value value) { return has_no_elements(value.type()); }

std::optional<double> uniform_value(Value value) {
  constexpr std::int64_t most_elements_read = 4096;
  while (is_view(value.node->op)) value = value.input(0);
  const auto* constant = value.as<op::Constant>();
  if (constant == nullptr || constant->value.elements() == 0 ||
      constant->value.elements() > most_elements_read) {
    return std::nullopt;
  }
  const std::vector<double> values = constant->value.to_doubles();
  const double first = values[0];
  // A 64-bit integer past this is not exactly a double.
  if (is_integer(value.dtype()) && std::fabs(first) >= 0x1p53) return std::nullopt;
  const auto same = [&](double other) {
    return std::bit_cast<std::uint64_t>(other) == std::bit_cast<std::uint64_t>(first);
  };
  return std::ranges::all_of(values, same) ? std::optional(first) : std::nullopt;
}

std::vector<int> inverse_permutation(const std::vector<int>& permutation) {
  std::vector<int> inverse(permutation.size());
  for (int i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  return inverse;
}

}  // namespace ingot
