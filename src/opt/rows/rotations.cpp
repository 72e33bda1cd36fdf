// RoPE, however it is spelt, splits a head into two lanes (its halves, or its even and odd places), mixes
// them, and concatenates the results. Each part of that concat would be a loop with strided stores. Instead
// the lanes become an axis of size 2. A point finds its partner in the mirror image along that axis, which is
// a view, and a select replaces the concat. The whole rotation is then one loop.
//
// A norm of each head just before it is spelt out, so that the partner is normalised in that loop too. If the
// heads come from a concat of sequences, each sequence is rotated straight into its place.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "opt/match.h"
#include "opt/passes.h"

namespace ingot::opt {
namespace {

/// Bounds each walk through the graph.
constexpr int deepest = 8;
constexpr std::size_t most_sequences = 4;
constexpr int most_steps = 256;

bool is_arithmetic_step(Value value) {
  return (value.as<op::Elementwise>() || value.as<op::Cast>()) && is_float(value.dtype());
}

bool is_function(Value value) {
  return is_arithmetic_step(value) || value.as<op::Watch>() || value.as<op::Quantize>();
}

bool widens(Value value) {
  return value.as<op::Cast>() && size_of(value.dtype()) > size_of(value.input(0).dtype());
}

Shape without_units(Shape shape) {
  std::erase(shape, Dim(1));
  return shape;
}

Value without_unit_reshapes(Value value) {
  while (value.as<op::Reshape>() && without_units(value.shape()) == without_units(value.input(0).shape()))
    value = value.input(0);
  return value;
}

/// Where the two lanes lie within the last axis.
struct Lanes {
  Dim length;
  bool are_interleaved = false;

  /// With the last axis as two, one of which is the lanes'.
  Shape split(Shape shape, std::int64_t lanes = 2) const {
    shape.back() = length;
    shape.insert(shape.end() - (are_interleaved ? 0 : 1), lanes);
    return shape;
  }
  int axis_in(int split_rank) const { return split_rank - (are_interleaved ? 1 : 2); }
};

/// The Slice that takes both `first` and `second`, if in its row-major order they are the two lanes.
std::optional<op::Slice> both_lanes(Value first, Value second, const Lanes& lanes) {
  op::Slice both = *first.as<op::Slice>();
  const op::Slice& other = *second.as<op::Slice>();
  const auto axis = std::ranges::mismatch(both.starts, other.starts).in1 - both.starts.begin();
  if (first.input(0) != second.input(0) || axis == first.rank()) return std::nullopt;
  const Dim gap = other.starts[axis] - both.starts[axis];
  op::Slice moved = both;
  moved.starts[axis] = other.starts[axis];
  if (moved != other) return std::nullopt;

  Dim stride = product(std::span(both.shape).subspan(axis + 1));
  if (gap == both.shape[axis] && both.steps[axis] == 1) {
    stride *= gap;
  } else if (gap != 1 || both.steps[axis] != 2) {
    return std::nullopt;
  }
  both.shape[axis] *= 2;
  both.steps[axis] = 1;
  return stride == (lanes.are_interleaved ? Dim(1) : lanes.length) ? std::optional(both) : std::nullopt;
}

/// The one operand that is as large as the value, if the value is a function of it or keeps its last axis.
Value operand_towards_norm(Value value) {
  if (const auto* transpose = value.as<op::Transpose>())
    return transpose->permutation.back() == value.rank() - 1 ? value.input(0) : Value();
  if (!is_function(value)) return {};
  std::vector<Value> large = value.node->inputs;
  std::erase_if(large, [](Value input) { return input.as<op::Broadcast>() || input.node->is_constant; });
  return large.size() == 1 ? large[0] : Value();
}

bool comes_from_norm(Value value) {
  for (int depth = 0; value && depth < deepest; ++depth, value = operand_towards_norm(value)) {
    if (const auto* norm = value.as<op::Normalize>())
      return norm->axes == std::vector{value.rank() - 1} && value.dtype() != DType::f64;
  }
  return false;
}

/// Whether `target` is the value, or an operand of the few functions that give it.
bool follows_from(Value value, const auto& is_target, int depth = deepest / 2) {
  if (is_target(value)) return true;
  value = without_unit_reshapes(value);
  return is_target(value) ||
         (depth > 0 && is_function(value) && std::ranges::any_of(value.node->inputs, [&](Value input) {
            return follows_from(input, is_target, depth - 1);
          }));
}

/// A concat of two functions of the lanes of `heads`.
struct Rotation {
  Value concat;
  Lanes lanes;
  std::array<Value, 2> slices;
  /// The lanes together, with one last axis.
  Value heads;
  /// The functions and reshapes after the concat that only lead to one another, with the concat first.
  std::vector<Value> tail;
};

class Rewriter {
 public:
  Rewriter(Builder& b, const Rotation& rotation) : b_(b), r_(rotation) {}

  Value result() {
    const Value end = r_.tail.back();
    Value joined = r_.heads;
    while (widens(joined)) joined = joined.input(0);
    const auto* concat = joined.as<op::Concat>();
    if (concat == nullptr || concat->axis == joined.rank() - 1 || joined.node->inputs.size() > most_sequences)
      return b_.reshape(after_concat(end), end.shape());

    std::vector<Value> parts;
    Dim start = 0;
    for (const Value& part : joined.node->inputs) {
      sequence_ = {joined, part, concat->axis, start};
      parts.push_back(b_.reshape(after_concat(end), part.shape()));
      start += part.dim(concat->axis);
    }
    return b_.reshape(b_.concat(std::move(parts), concat->axis), end.shape());
  }

  /// Whether the arithmetic around the concat is far more than a rotation's. Both lanes would do all of it.
  bool gave_up() const { return steps_ > most_steps; }

 private:
  /// The part of a concat of sequences that is being rotated.
  struct Sequence {
    Value joined;
    Value part;
    int axis = 0;
    Dim start;
  };

  Value in_sequence(Value value) {
    if (!sequence_) return value;
    return b_.slice(value, sequence_->axis, sequence_->start, sequence_->part.dim(sequence_->axis));
  }

  Value again(Value value, const auto& operand) {
    ++steps_;
    std::vector<Value> operands;
    for (const Value& input : value.node->inputs) operands.push_back(operand(input));
    b_.set_origin(value.node->origin);
    return b_.emit(value.node->op, std::move(operands));
  }

  Value viewed(Value value, bool mirrored) {
    const Value split = b_.reshape(value, r_.lanes.split(value.shape()));
    return mirrored ? b_.slice(split, r_.lanes.axis_in(split.rank()), 1, 2, -1) : split;
  }

  Value normalized(Value norm, bool mirrored) {
    b_.set_origin(norm.node->origin);
    const op::Normalize& settings = *norm.as<op::Normalize>();
    const auto mean = [&](Value x) {
      return b_.div(b_.reduce(Combine::sum, x, {x.rank() - 2, x.rank() - 1}),
                    static_cast<double>(norm.dim(-1).sample()));
    };
    Value x = b_.cast(viewed(norm.input(0), false), DType::f32);
    Value wanted = b_.cast(viewed(norm.input(0), mirrored), DType::f32);
    if (settings.centered) {
      const Value average = mean(x);
      x = b_.sub(x, average);
      wanted = b_.sub(wanted, average);
    }
    const Value scale = b_.map(Fn::rsqrt, b_.add(mean(b_.mul(x, x)), settings.epsilon));
    return b_.cast(b_.mul(wanted, scale), norm.dtype());
  }

  /// What is cheaper to compute again than to store is mirrored at its source.
  Value in_lanes(Value value, bool mirrored) {
    if (!widens(value) && !comes_from_norm(value)) return viewed(value, mirrored);
    if (value.as<op::Normalize>()) return normalized(value, mirrored);
    if (const auto* transpose = value.as<op::Transpose>()) {
      std::vector<int> permutation = transpose->permutation;
      permutation.push_back(value.rank());
      return b_.transpose(in_lanes(value.input(0), mirrored), std::move(permutation));
    }
    return again(value, [&](Value input) { return in_lanes(input, mirrored); });
  }

  /// For the heads, or what they are widened from.
  Value heads_in_lanes(Value value, bool mirrored) {
    if (!sequence_) return in_lanes(value, mirrored);
    if (value == sequence_->joined) return in_lanes(sequence_->part, mirrored);
    return again(value, [&](Value input) { return heads_in_lanes(input, mirrored); });
  }

  /// A value of one lane's shape, at the points of both. It is right at those of `lane`.
  Value before_concat(Value value, int lane) {
    value = without_unit_reshapes(value);
    const auto is_lane = [&](Value other) { return other == r_.slices[0] || other == r_.slices[1]; };
    if (is_lane(value)) return heads_in_lanes(r_.heads, value != r_.slices[lane]);
    if (!gave_up() && is_arithmetic_step(value) && follows_from(value, is_lane))
      return again(value, [&](Value input) { return before_concat(input, lane); });
    const Value spread = b_.broadcast(b_.reshape(value, r_.lanes.split(r_.heads.shape(), 1)),
                                      r_.lanes.split(r_.heads.shape()));
    return in_sequence(spread);
  }

  Value selected() {
    const Value first = before_concat(r_.concat.input(0), 0);
    const Value second = before_concat(r_.concat.input(1), 1);
    b_.set_origin(r_.concat.node->origin);
    const Extents shape = r_.lanes.are_interleaved ? Extents{2} : Extents{2, 1};
    const Value is_first = b_.constant(Tensor::from_doubles(DType::boolean, shape, std::array{1.0, 0.0}));
    return b_.select(is_first, first, second);
  }

  Value after_concat(Value value) {
    if (value == r_.concat) return selected();
    const auto is_heads = [&](Value other) { return other == r_.heads; };
    if (is_heads(value)) return heads_in_lanes(value, false);
    const bool is_in_tail = std::ranges::count(r_.tail, value) > 0;
    if (is_in_tail && value.as<op::Reshape>()) return after_concat(value.input(0));
    if (is_in_tail || (!gave_up() && is_function(value) && follows_from(value, is_heads)))
      return again(value, [&](Value input) { return after_concat(input); });
    return in_sequence(b_.reshape(value, r_.lanes.split(r_.heads.shape())));
  }

  Builder& b_;
  const Rotation& r_;
  std::optional<Sequence> sequence_;
  int steps_ = 0;
};

void collect_slices(Value value, std::vector<Value>& slices, int depth = deepest / 2) {
  value = without_unit_reshapes(value);
  if (value.as<op::Slice>() && !value.node->is_constant && std::ranges::count(slices, value) == 0)
    slices.push_back(value);
  if (depth == 0 || !is_arithmetic_step(value)) return;
  for (const Value& input : value.node->inputs) collect_slices(input, slices, depth - 1);
}

std::optional<Rotation> as_rotation(Builder& b, Value concat) {
  if (!concat.as<op::Concat>() || concat.node->inputs.size() != 2 || concat.node->is_constant ||
      concat.as<op::Concat>()->axis != concat.rank() - 1 || !is_float(concat.dtype()) ||
      !is_arithmetic(concat.dtype()) || concat.input(0).shape() != concat.input(1).shape()) {
    return std::nullopt;
  }
  Shape shape = concat.shape();
  const bool are_interleaved = shape.back() == 2 && shape.size() > 1;
  if (are_interleaved) {
    shape.pop_back();
    shape.back() *= 2;
  }
  if (!shape.back().is_constant()) return std::nullopt;
  const Lanes lanes = {floor_div(shape.back(), 2), are_interleaved};

  // The first part must read the second lane, or else nothing changes places.
  std::vector<Value> slices;
  collect_slices(concat.input(0), slices);
  const std::vector<Value> partners = slices;
  collect_slices(concat.input(1), slices);
  for (const Value& second : partners) {
    for (const Value& first : slices) {
      const std::optional<op::Slice> both = both_lanes(first, second, lanes);
      if (!both) continue;
      b.set_origin(concat.node->origin);
      Value heads = b.emit(*both, {first.input(0)});
      if (heads.as<op::Reshape>() && heads.shape() != shape) heads = heads.input(0);
      return Rotation{concat, lanes, {first, second}, b.reshape(heads, shape), {concat}};
    }
  }
  return std::nullopt;
}

}  // namespace

bool fuse_rotations(Graph& graph) {
  const std::size_t count = graph.nodes().size();
  std::vector<Value> sole_user(count);
  Builder b(graph);
  for (const auto& node : graph.nodes()) {
    if (node->as<op::Slice>()) b.share(*node);
    for (const Value& input : node->inputs) {
      if (has_one_use(input) && node->types.size() == 1) sole_user[input.node->id] = node->result();
    }
  }
  std::vector<std::pair<Value, Value>> replacements;
  std::vector<bool> is_in_a_tail(count);
  for (std::size_t id = 0; id < count; ++id) {
    if (graph.nodes()[id]->types.size() != 1) continue;
    std::optional<Rotation> rotation = as_rotation(b, graph.nodes()[id]->result());
    if (!rotation) continue;
    for (Value next = sole_user[id]; next && std::ssize(rotation->tail) < deepest;
         next = sole_user[next.node->id]) {
      const bool goes_on =
          is_function(next) || (next.as<op::Reshape>() && next.shape() == rotation->heads.shape());
      if (!goes_on || is_in_a_tail[next.node->id]) break;
      is_in_a_tail[rotation->tail.emplace_back(next).node->id] = true;
    }
    Rewriter rewriter(b, *rotation);
    const Value result = rewriter.result();
    if (!rewriter.gave_up()) replacements.emplace_back(rotation->tail.back(), result);
  }
  for (const auto& [old, value] : replacements) graph.replace(*old.node, {value});
  graph.tidy();
  return !replacements.empty();
}

}  // namespace ingot::opt
