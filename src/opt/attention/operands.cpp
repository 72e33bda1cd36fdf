// Canonical operands for Attention. A mask is proven causal by reading it as a half-space, offset + query -
// key >= 0, from a stored triangle or a comparison of positions. Kernels then skip the hidden keys and load
// no mask. Repeated KV heads become grouped-query attention, which spares a copy of the KV cache.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/elements.h"
#include "opt/attention/parts.h"
#include "opt/match.h"
#include "opt/passes.h"
#include "opt/range/bounds.h"
#include "opt/rules.h"

namespace ingot::opt {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

Replacement mask_of(Value attention) {
  return attention.as<op::Attention>() ? AttentionParts(attention).extras.mask : std::nullopt;
}

/// The attention with another mask, which is broadcast as needed, or with none. A `causal_offset` stands for
/// a part of the old mask.
Value with_mask(Builder& b, Value attention, Value mask, std::optional<Dim> causal_offset = std::nullopt) {
  AttentionParts parts(attention);
  if (causal_offset) {
    parts.op.causal_offset = causal_offset;
    parts.op.adds_causal_mask = !parts.op.replacing_limit;
  }
  if (!mask) {
    parts.op.replacing_limit.reset();
    parts.op.fill_replaces_bias = false;
  }
  parts.extras.mask = mask ? Replacement(b.broadcast(mask, attention.input(3).shape())) : std::nullopt;
  return parts.emit(b);
}

// A mask that hides nothing == no mask
Replacement drop_idle_mask(Builder& b, Value value) {
  const Replacement mask = mask_of(value);
  if (!mask || scalar_of(*mask) != (mask->dtype() == DType::boolean ? 1 : 0)) return std::nullopt;
  return with_mask(b, value, {});
}

// Adding select(keep, 0, -inf) == masking by keep
Replacement mask_as_boolean(Builder& b, Value value) {
  const Replacement mask = mask_of(value);
  const auto choice = mask && mask->dtype() != DType::boolean ? as_two_valued(b, *mask) : std::nullopt;
  if (!choice || choice->fill != minus_infinity) return std::nullopt;
  return with_mask(b, value, choice->keep);
}

/// A boolean tensor that is true where offset + i0 * steps[0] + i1 * steps[1] + ... >= 0.
using HalfSpace = Ramp;

HalfSpace complement(HalfSpace half) {
  half.offset = -half.offset - 1;
  for (Dim& step : half.steps) step = -step;
  return half;
}

/// A constant that is true up to a diagonal of its last two axes, or only past one.
std::optional<HalfSpace> constant_half_space(const Tensor& tensor) {
  const int rank = tensor.rank();
  if (rank < 2 || tensor.shape()[rank - 2] < 2 || tensor.shape()[rank - 1] < 2) return std::nullopt;
  const std::int64_t rows = tensor.shape()[rank - 2];
  const std::int64_t columns = tensor.shape()[rank - 1];
  const Tensor dense = tensor.dense();
  const auto* elements = dense.data_as<std::uint8_t>();
  const std::uint8_t lower = elements[(rows - 1) * columns];
  // The diagonal follows from the first row's length, or else from how many rows are empty.
  std::int64_t offset = std::count(elements, elements + columns, lower) - 1;
  for (std::int64_t row = 1; offset < 0 && elements[row * columns] != lower; ++row) --offset;
  for (std::int64_t line = 0; line < tensor.elements() / columns; ++line) {
    const std::uint8_t* row = elements + line * columns;
    const std::int64_t length = std::clamp<std::int64_t>(line % rows + offset + 1, 0, columns);
    if (std::count(row, row + length, lower) != length ||
        std::count(row + length, row + columns, lower) != 0) {
      return std::nullopt;
    }
  }
  HalfSpace half{offset, Shape(rank)};
  half.steps[rank - 2] = 1;
  half.steps[rank - 1] = -1;
  return lower != 0 ? half : complement(half);
}

std::optional<HalfSpace> as_half_space(Value value, int depth = 8) {
  if (const Weight* tensor = constant_of(value)) return constant_half_space(tensor->read());
  if (value.is(Fn::less) || value.is(Fn::less_equal)) {
    const std::optional<Ramp> low = as_ramp(value.input(0));
    std::optional<Ramp> half = as_ramp(value.input(1));
    if (!low || !half) return std::nullopt;
    half->offset = half->offset - low->offset - (value.is(Fn::less) ? 1 : 0);
    for (int axis = 0; axis < value.rank(); ++axis) half->steps[axis] += -low->steps[axis];
    return half;
  }
  if (depth == 0 || !(value.is(Fn::bit_not) || is_view(value.node->op))) return std::nullopt;
  const std::optional<HalfSpace> half = as_half_space(value.input(0), depth - 1);
  if (!half) return std::nullopt;
  return value.is(Fn::bit_not) ? complement(*half) : viewed_ramp(*half, value);
}

/// The offset for which `keep`, of rank 4, is true just where key <= query + offset.
std::optional<Dim> causal_offset_of(Value keep) {
  const std::optional<HalfSpace> half = as_half_space(keep);
  const std::vector<Dim> causal = {0, 0, 1, -1};
  return half && half->steps == causal ? std::optional(half->offset) : std::nullopt;
}

/// Whether no score can give weight to a key whose mask is `fill`.
bool hides_keys(double fill, Value attention, const ValueBounds& bounds) {
  // Zero even in double.
  constexpr double vanishing_exponent = -1000;
  const Value q = attention.input(0);
  const std::optional<std::int64_t> width = known_number(q.dim(-1));
  const double q_reach = bounds(q).magnitude();
  const double k_reach = bounds(attention.input(1)).magnitude();
  // Past its type's range, an operand may be stored as an infinity.
  if (!width || std::max(q_reach, k_reach) > largest_value(q.dtype())) return false;
  if (attention.as<op::Attention>()->function.score >= 0) return false;
  const double reach =
      q_reach * k_reach * static_cast<double>(*width) * std::abs(attention.as<op::Attention>()->scale);
  // Two scores differ by at most twice their reach. As much again is left for rounding.
  return fill + 4 * reach < vanishing_exponent;
}

/// Keys or values in which each head comes `repeats` times in a row.
struct RepeatedHeads {
  Value source;
  std::int64_t repeats = 1;
};

std::optional<RepeatedHeads> as_repeated_heads(Value value) {
  const Value broadcast = value.as<op::Reshape>() ? value.input(0) : value;
  if (!broadcast.as<op::Broadcast>()) return std::nullopt;
  const Value source = broadcast.input(0);
  const auto axis = std::ranges::mismatch(source.shape(), broadcast.shape()).in1 - source.shape().begin();
  if (axis == source.rank()) return std::nullopt;
  const std::optional<std::int64_t> repeats = known_number(broadcast.shape()[axis]);
  const bool repeats_heads = repeats && value.dim(1).sample() % *repeats == 0 &&
                             source.type().elements() * *repeats == value.type().elements() &&
                             product(std::span(source.shape()).subspan(axis)) == value.dim(2) * value.dim(3);
  return repeats_heads ? std::optional(RepeatedHeads{source, *repeats}) : std::nullopt;
}

// attention(q, repeat(k), repeat(v)) == attention(q, k, v) with grouped heads
Replacement group_heads(Builder& b, Value value) {
  if (!value.as<op::Attention>()) return std::nullopt;
  const std::optional<RepeatedHeads> k = as_repeated_heads(value.input(1));
  const std::optional<RepeatedHeads> v = as_repeated_heads(value.input(2));
  if (!k || !v || k->repeats != v->repeats) return std::nullopt;
  std::vector<Value> operands = value.node->inputs;
  for (const int i : {1, 2}) {
    Shape shape = operands[i].shape();
    shape[1] = shape[1].sample() / k->repeats;
    operands[i] = b.reshape((i == 1 ? k : v)->source, std::move(shape));
  }
  return b.emit(value.node->op, std::move(operands));
}

}  // namespace

// A mask that hides the keys after each query == a causal offset
Replacement mask_as_causal(Builder& b, Value value) {
  const Replacement mask = mask_of(value);
  if (!mask || value.as<op::Attention>()->causal_offset) return std::nullopt;
  if (const Value both = unbroadcast(*mask); both.is(Fn::bit_and)) {
    for (const auto& [causal, rest] : either_order(both)) {
      if (const std::optional<Dim> offset = causal_offset_of(causal))
        return with_mask(b, value, rest, offset);
    }
  }
  const std::optional<TwoValued> choice = as_two_valued(b, *mask);
  const std::optional<Dim> offset =
      choice && choice->fill == minus_infinity ? causal_offset_of(choice->keep) : std::nullopt;
  return offset ? Replacement(with_mask(b, value, {}, offset)) : std::nullopt;
}

Rules attention_operand_rules() { return {drop_idle_mask, mask_as_causal, mask_as_boolean, group_heads}; }

bool prove_masks_causal(Graph& graph) {
  struct Triangle {
    Value attention;
    double fill = 0;
    Dim offset;
  };
  std::vector<Value> masked;
  for (const auto& node : graph.nodes()) {
    const auto* attention = node->as<op::Attention>();
    if (attention != nullptr && !attention->causal_offset && mask_of(node->result()))
      masked.push_back(node->result());
  }
  if (masked.empty()) return false;
  Builder b(graph);
  std::vector<Triangle> triangles;
  for (const Value attention : masked) {
    const std::optional<TwoValued> choice = as_two_valued(b, attention.input(3));
    if (const std::optional<Dim> offset = choice ? causal_offset_of(choice->keep) : std::nullopt)
      triangles.push_back({attention, choice->fill, *offset});
  }
  graph.tidy();
  if (triangles.empty()) return false;
  const ValueBounds bounds(graph);
  // A query that sees no key spreads its weight over them all. The guard fails only for sizes that have one.
  std::erase_if(triangles, [&](const Triangle& triangle) {
    return !hides_keys(triangle.fill, triangle.attention, bounds) || decide_less(triangle.offset, 0);
  });
  for (const Triangle& triangle : triangles) {
    b.set_origin(triangle.attention.node->origin);
    graph.replace(*triangle.attention.node, {with_mask(b, triangle.attention, {}, triangle.offset)});
  }
  graph.tidy();
  return !triangles.empty();
}

}  // namespace ingot::opt
