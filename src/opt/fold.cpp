// Constant folding. Views of weights only change strides, and casts and concats of them become transforms,
// which run when the weight is placed. The reference evaluator computes the rest at once. A fold is refused
// if its result is much larger than what it replaces, or if it would take long.
#include <algorithm>
#include <functional>
#include <iterator>
#include <span>

#include "ingot/error.h"
#include "opt/match.h"
#include "opt/rules.h"
#include "ref/evaluate.h"
#include "ref/fold.h"
#include "weights/recipe.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

// A larger fold would store a broadcast, or the wide form of quantized weights, that a fused kernel computes
// for free.
constexpr std::int64_t most_growth_bytes = 1 << 20;
// About a tenth of a second in the plain evaluator. A target does more than this sooner on every run.
constexpr double most_multiplications = 1 << 25;

std::int64_t bytes_of(const TensorType& type) {
  return type.elements().sample() * static_cast<std::int64_t>(size_of(type.dtype));
}

/// The weights of a node's operands, if each is a Constant or a broadcast of one.
std::optional<std::vector<Weight>> constant_operands(const Node& node) {
  std::vector<Weight> operands;
  for (const Value& input : node.inputs) {
    const Weight* weight = constant_of(unbroadcast(input));
    if (weight == nullptr) return std::nullopt;
    const Extents shape = samples(input.shape());
    Extents strides = weight->strides();
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (shape[axis] != weight->shape()[axis]) strides[axis] = 0;
    }
    operands.push_back(weight->strided(shape, strides));
  }
  return operands;
}

bool is_worth_folding(Value value) {
  std::int64_t stored = 0;
  std::int64_t largest = bytes_of(value.type());
  for (const Value& input : value.node->inputs) {
    stored += bytes_of(unbroadcast(input).type());
    largest = std::max(largest, bytes_of(input.type()));
  }
  // Left alone, a cast of weights would be paid on every run, and would hide them from packing.
  const bool widens_floats =
      value.as<op::Cast>() && is_float(value.input(0).dtype()) && largest <= 2 * stored;
  return (widens_floats || largest <= stored + most_growth_bytes) &&
         ref::multiplications(value) <= most_multiplications;
}

/// A reshape of a strided tensor as a view, if the axes that it merges are evenly spaced.
std::optional<Weight> reshaped_view(const Weight& tensor, const Shape& shape) {
  if (tensor.elements() == 0) return std::nullopt;
  Extents strides(shape.size(), 1);
  for (const AxisGroup& group : reshape_groups(to_shape(tensor.shape()), shape)) {
    const std::int64_t innermost = tensor.strides()[group.from.back()];
    std::int64_t stride = innermost;
    for (auto axis = group.from.rbegin(); axis != group.from.rend(); stride *= tensor.shape()[*axis++]) {
      if (tensor.strides()[*axis] != stride) return std::nullopt;
    }
    stride = innermost;
    for (auto axis = group.to.rbegin(); axis != group.to.rend(); stride *= shape[*axis++].sample()) {
      strides[*axis] = stride;
    }
  }
  return tensor.strided(samples(shape), strides);
}

Weight sliced(const Weight& weight, const op::Slice& slice) {
  Extents strides = weight.strides();
  std::int64_t offset = 0;
  for (int axis = 0; axis < weight.rank(); ++axis) {
    offset += slice.starts[axis].sample() * strides[axis];
    if (slice.shape[axis].sample() > 1) strides[axis] *= slice.steps[axis];
  }
  return weight.strided(samples(slice.shape), strides, offset);
}

Weight folded_weight(Value value, const std::vector<Weight>& operands) {
  if (const auto* cast = value.as<op::Cast>(); cast && !cast->saturate)
    return converted(operands[0], cast->to);
  const auto is_byte_integer = [](DType type) { return type == DType::u8 || type == DType::i8; };
  if (value.as<op::Bitcast>() && is_byte_integer(value.dtype()) && is_byte_integer(operands[0].dtype()))
    return with_bits_flipped(operands[0], 0, value.dtype());
  if (value.is(Fn::bit_xor) && value.dtype() == DType::u8 && constant_of(value.input(0)) &&
      scalar_of(value.input(1)))
    return with_bits_flipped(operands[0], static_cast<std::uint8_t>(*scalar_of(value.input(1))), DType::u8);
  if (const auto* concat = value.as<op::Concat>()) return concatenated(operands, concat->axis);
  if (const auto* transpose = value.as<op::Transpose>())
    return operands[0].transposed(transpose->permutation);
  if (const auto* slice = value.as<op::Slice>(); slice && !is_empty(value))
    return sliced(operands[0], *slice);
  if (value.as<op::Reshape>()) {
    const std::optional<Weight> view = reshaped_view(operands[0], value.shape());
    return view ? *view : operands[0].reshaped(samples(value.shape()));
  }
  std::vector<Tensor> tensors;
  for (const Weight& operand : operands) tensors.push_back(operand.read());
  return ref::evaluate(*value.node, tensors)[value.index];
}

/// Rules read small constants again and again, and recipes are followed by recursion.
Weight computed(Value value, const std::vector<Weight>& operands) {
  constexpr std::int64_t least_deferred_bytes = 16 << 10;
  constexpr int deepest = 16;
  const Weight weight = folded_weight(value, operands);
  const int depth = weight.recipe()->depth;
  const bool is_small = !is_view(value.node->op) && weight.bytes() < least_deferred_bytes;
  return depth > (is_small ? 0 : deepest) ? weight.make() : weight;
}

Replacement folded(Builder& b, Value value) {
  const std::optional<std::vector<Weight>> operands = constant_operands(*value.node);
  if (!operands) return std::nullopt;
  try {
    return b.constant(computed(value, *operands));
  } catch (const InputError&) {
    return std::nullopt;  // A fault belongs to the run that reaches it.
  }
}

// f(constants...) == a constant
Replacement fold_constants(Builder& b, Value value) {
  if (!value.node->is_constant || value.as<op::Constant>() || value.as<op::Broadcast>()) return std::nullopt;
  return is_worth_folding(value) ? folded(b, value) : std::nullopt;
}

Replacement fold_all_but_weights(Builder& b, Value value) {
  const bool is_weights =
      value.as<op::Dequantize>() && value.rank() > 1 && bits_of(value.input(0).dtype()) == 8;
  return is_weights ? std::nullopt : fold_constants(b, value);
}

// Weights that a model quantizes itself shrink, however large they are.
Replacement fold_quantize(Builder& b, Value value) {
  return value.as<op::Quantize>() && value.node->is_constant ? folded(b, value) : std::nullopt;
}

// A convolution's weights are packed for its kernel, which can be done ahead of time only to a constant.
Replacement fold_quantized_filters(Builder& b, Value conv) {
  if (!conv.as<op::Conv>()) return std::nullopt;
  const ViewChain weights = view_chain(conv.input(1));
  if (!weights.source.as<op::Dequantize>() || !weights.source.node->is_constant) return std::nullopt;
  const Replacement floats = folded(b, weights.source);
  if (!floats) return std::nullopt;
  return b.emit(conv.node->op, {conv.input(0), weights.applied_to(b, *floats)});
}

template <class Code>
Tensor sums_of(const Tensor& codes, const Extents& shape, std::int64_t length, std::int64_t inner) {
  const Tensor sums = Tensor::zeros(DType::i32, shape);
  const Code* row = codes.data_as<Code>();
  for (std::int64_t first = 0; first < sums.elements(); first += inner) {
    std::uint32_t* totals = sums.data_as<std::uint32_t>() + first;
    for (std::int64_t k = 0; k < length; ++k, row += inner)
      std::transform(row, row + inner, totals, totals, std::plus<std::uint32_t>());
  }
  return sums;
}

// sum(cast(8-bit weights)) == a constant, though the cast alone is too large to fold
Replacement fold_sums_of_codes(Builder& b, Value value) {
  const auto* reduce = value.as<op::Reduce>();
  if (reduce == nullptr || reduce->combine != Combine::sum || value.dtype() != DType::i32 ||
      !value.input(0).as<op::Cast>() ||
      reduce->axes.back() - reduce->axes.front() >= std::ssize(reduce->axes))
    return std::nullopt;
  const Weight* codes = constant_of(value.input(0).input(0));
  if (codes == nullptr || (codes->dtype() != DType::i8 && codes->dtype() != DType::u8)) return std::nullopt;
  const std::int64_t length = codes->elements() / value.type().elements().sample();
  const std::int64_t inner = product(std::span(value.shape()).subspan(reduce->axes.back())).sample();
  const auto sum = codes->dtype() == DType::i8 ? sums_of<std::int8_t> : sums_of<std::uint8_t>;
  return b.constant(sum(codes->read().dense(), samples(value.shape()), length, inner));
}

/// Whether a broadcast as this operand costs nothing, and can move to after the node.
bool takes_broadcast(Value value, std::size_t operand) {
  return value.as<op::Elementwise>() || (value.as<op::Gather>() && operand == 1) ||
         (value.as<op::Attention>() && operand == 3);
}

// A constant that repeats along an axis == a broadcast of a smaller one. So a uniform operand has one
// element.
Replacement broadcast_repeats(Builder& b, Value value) {
  for (std::size_t i = 0; i < value.node->inputs.size(); ++i) {
    const Value operand = value.node->inputs[i];
    const Weight* tensor = constant_of(unbroadcast(operand));
    if (tensor == nullptr || tensor->elements() <= 1 || !takes_broadcast(value, i)) continue;
    const Weight smaller = without_repeats(*tensor);
    if (smaller.elements() == tensor->elements()) continue;
    std::vector<Value> operands = value.node->inputs;
    operands[i] = b.broadcast(b.constant(smaller.read().dense()), operand.shape());
    return b.emit(value.node->op, std::move(operands));
  }
  return std::nullopt;
}

}  // namespace

Rules folding_rules() {
  return {fold_constants, fold_sums_of_codes, fold_quantized_filters, broadcast_repeats};
}

Rules folding_rules_sparing_weights() { return {fold_all_but_weights, fold_quantize}; }

}  // namespace ingot::opt
