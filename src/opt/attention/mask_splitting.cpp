// Takes an Attention's one mask apart into what a GPU's kernel reads directly. A model builds that mask from
// small tensors that repeat along different axes: a bias for each head, padding for each sequence, a table
// for each window, a row and a column of a grid. Their sum would be as large as the scores, so the kernel
// gets the parts instead. What is left is then packed into bits or aligned, and mapped.
#include "opt/attention/mask_splitting.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "opt/attention/parts.h"
#include "opt/attention/score_functions.h"
#include "opt/match.h"

namespace ingot::opt {
namespace {

/// Rows that are a multiple of this long can be read in the widest vectors.
constexpr std::int64_t row_multiple = 8;

/// An attention that has a mask, which has not been packed or mapped yet.
std::optional<AttentionParts> masked_attention(Value value) {
  if (!value.as<op::Attention>()) return std::nullopt;
  AttentionParts parts(value);
  const std::optional<Value>& mask = parts.extras.mask;
  const bool is_whole =
      mask && mask->dtype() != DType::u32 && !parts.extras.block_map && mask->dim(3) == parts.keys();
  return is_whole ? std::optional(std::move(parts)) : std::nullopt;
}

/// What is stored of a term of the scores: no repeats, and no wider than q needs.
Value stored(Value term, const AttentionParts& parts) {
  const Value source = unbroadcast(term);
  const bool is_widened = source.as<op::Cast>() && source.dtype() == DType::f32 &&
                          source.input(0).dtype() == parts.operands[0].dtype() &&
                          size_of(source.input(0).dtype()) == 2;
  return is_widened ? unbroadcast(source.input(0)) : source;
}

/// Whether work on the mask ahead of the kernel pays for its launches. It does not in decoding.
bool is_large(const AttentionParts& parts) {
  constexpr std::int64_t fewest_queries = 32;
  constexpr std::int64_t fewest_scores = 1 << 20;
  return (parts.queries().sample() >= fewest_queries || parts.queries() == parts.keys()) &&
         !is_at_most(product(parts.scores()), fewest_scores - 1);
}

/// Whether a kernel takes enough steps through the keys to gain by skipping some. The answer is guarded.
bool is_long(const AttentionParts& parts) {
  constexpr std::int64_t most_short_keys = 256;
  return is_large(parts) && decide_less(most_short_keys, parts.keys());
}

bool is_matrix(Value term) { return term.dim(2) != 1 && term.dim(3) != 1; }

/// The two operands of a sum, which may be reshaped before or after it, without those reshapes.
std::optional<std::pair<Value, Value>> reshaped_summands(Value mask, const AttentionParts& parts) {
  const auto unshaped = [&](Value value) {
    for (int step = 0; step < 3; ++step) {
      if (value.as<op::Reshape>() || (value.as<op::Cast>() && stored(value, parts) != value))
        value = value.input(0);
    }
    return value;
  };
  const Value sum = unshaped(mask);
  if (!sum.is(Fn::add)) return std::nullopt;
  return std::pair(unshaped(sum.input(0)), unshaped(sum.input(1)));
}

// A mask that is rows[..., :, none] + columns[..., none, :] over a grid of keys == those two
Replacement split_grid(Builder& b, Value value) {
  std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || parts->op.replacing_limit || parts->has_bias()) return std::nullopt;
  const Value mask = unbroadcast(*parts->extras.mask);
  const auto summands = reshaped_summands(mask, *parts);
  if (!summands || mask.dim(2) != parts->queries() || mask.dim(0) != value.dim(0)) return std::nullopt;
  auto [rows, columns] = *summands;
  const Shape grid = rows.shape();
  const int rank = rows.rank();
  if (columns.shape() != grid || rank < 3 || !rows.as<op::Broadcast>() || !columns.as<op::Broadcast>() ||
      !grid.back().is_constant() || grid[rank - 2] * grid.back() != parts->keys() ||
      grid.back() == parts->keys())
    return std::nullopt;
  if (rows.input(0).dim(-1) != 1) std::swap(rows, columns);
  if (rows.input(0).dim(-1) != 1 || columns.input(0).dim(-2) != 1) return std::nullopt;
  rows = stored(rows, *parts);
  columns = stored(columns, *parts);
  if (rows.dtype() != columns.dtype()) return std::nullopt;

  const Dim width = exact_div(parts->queries(), grid[rank - 3]) ? grid[rank - 3] : parts->queries();
  const Dim height = exact_div(parts->queries(), width).value_or(1);
  const auto by_query = [&](Value part, int repeated) {
    Shape whole = grid;
    whole[repeated] = 1;
    const Dim length = whole[rank - 2] * whole[rank - 1];
    const Value shaped =
        b.reshape(b.broadcast(part, whole), {mask.dim(0), mask.dim(1), height, width, length});
    return b.broadcast(shaped, {mask.dim(0), parts->scores()[1], height, width, length});
  };
  parts->extras.mask.reset();
  parts->extras.row_bias = by_query(rows, rank - 1);
  parts->extras.column_bias = by_query(columns, rank - 2);
  return parts->emit(b);
}

/// The first batches of a term [batch, ...], if the others repeat them.
std::optional<Value> first_period(Builder& b, Value term, int depth) {
  const auto with_batch = [](Value like, const Dim& batch) {
    Shape shape = like.shape();
    shape[0] = batch;
    return shape;
  };
  if (term.as<op::Broadcast>()) {
    const Value source = term.input(0);
    const auto period = source.dim(0) == 1 ? std::optional(source) : first_period(b, source, depth);
    return period ? std::optional(b.broadcast(*period, with_batch(term, period->dim(0)))) : std::nullopt;
  }
  if (term.as<op::Reshape>()) {
    const Value repeated = term.input(0);
    if (!repeated.as<op::Broadcast>() || repeated.input(0).dim(0) != 1) return std::nullopt;
    const std::optional<Dim> period = exact_div(term.dim(0), repeated.dim(0));
    if (!period || !period->is_constant()) return std::nullopt;
    return b.reshape(b.broadcast(repeated.input(0), with_batch(repeated, 1)), with_batch(term, *period));
  }
  if (depth == 0 || !(term.as<op::Elementwise>() || term.as<op::Cast>())) return std::nullopt;
  std::vector<Value> operands;
  Dim batch = 1;
  for (const Value& input : term.node->inputs) {
    const std::optional<Value> period = first_period(b, input, depth - 1);
    if (!period || (batch != 1 && period->dim(0) != 1 && period->dim(0) != batch)) return std::nullopt;
    if (period->dim(0) != 1) batch = period->dim(0);
    operands.push_back(*period);
  }
  for (Value& operand : operands) operand = b.broadcast(operand, with_batch(term, batch));
  return b.emit(term.node->op, std::move(operands));
}

// A mask that repeats after so many batches, as those of an image's windows do == its first batches
Replacement keep_one_period(Builder& b, Value value) {
  constexpr int deepest = 4;
  std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || parts->extras.mask->dim(0) != value.dim(0)) return std::nullopt;
  const std::optional<Value> period = first_period(b, *parts->extras.mask, deepest);
  if (!period || period->dim(0) == 1 || period->dim(0) == value.dim(0)) return std::nullopt;
  parts->extras.mask = period;
  return parts->emit(b);
}

/// Whether a bias may hold numbers that are meant to replace scores.
bool may_hold_fills(Value bias, int depth = 4) {
  const Value source = unbroadcast(bias);
  if (!source.is(Fn::add)) return source.is(Fn::select);
  return depth == 0 || may_hold_fills(source.input(0), depth - 1) ||
         may_hold_fills(source.input(1), depth - 1);
}

// A mask that is select(keep, bias, fill) or bias + padding == a bias for each head, and a mask for them all
Replacement split_bias(Builder& b, Value value) {
  std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || parts->has_bias() || parts->extras.mask->dim(0) != value.dim(0)) return std::nullopt;
  const Value mask = stored(*parts->extras.mask, *parts);
  if (!is_float(mask.dtype()) || mask.dim(1) == 1) return std::nullopt;
  const auto split = [&](Value bias, Value rest) {
    parts->extras.bias = b.broadcast(bias, parts->scores());
    parts->extras.mask = b.broadcast(rest, parts->scores());
    return parts->emit(b);
  };
  if (mask.is(Fn::add) && !parts->op.replacing_limit) {
    for (const auto& [bias, rest] : either_order(mask)) {
      if (stored(rest, *parts).dim(1) == 1) return split(stored(bias, *parts), stored(rest, *parts));
    }
  }
  if (!mask.is(Fn::select) || unbroadcast(mask.input(0)).dim(1) != 1) return std::nullopt;
  for (const int filled : {2, 1}) {
    const std::optional<double> fill = scalar_of(mask.input(filled));
    const Value bias = stored(mask.input(3 - filled), *parts);
    if (!fill || scalar_of(bias) || (parts->op.replacing_limit && may_hold_fills(bias))) continue;
    parts->op.fill = *fill;
    parts->op.fill_replaces_bias = true;
    const Value condition = unbroadcast(mask.input(0));
    return split(bias, filled == 2 ? condition : b.map(Fn::bit_not, condition));
  }
  return std::nullopt;
}

// What is left of a mask beside a bias may be a causal offset
Replacement rest_as_causal(Builder& b, Value value) {
  const std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || !parts->has_bias() || !std::isinf(parts->op.fill) || parts->op.fill > 0) return std::nullopt;
  return parts->op.fill_replaces_bias && !parts->op.replacing_limit ? std::nullopt : mask_as_causal(b, value);
}

bool is_worth_packing(const AttentionParts& parts, Value mask) {
  return mask.dim(3) == parts.keys() && ((is_matrix(mask) && is_large(parts)) || is_long(parts));
}

// Adding select(keep, 0, fill) == masking by keep, with that fill
Replacement mask_with_fill(Builder& b, Value value) {
  std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || !is_float(parts->extras.mask->dtype())) return std::nullopt;
  const Value mask = unbroadcast(*parts->extras.mask);
  if (!is_worth_packing(*parts, mask)) return std::nullopt;
  const std::optional<TwoValued> choice = as_two_valued(b, mask.as<op::Cast>() ? uncast(mask) : mask);
  if (!choice || (mask.as<op::Cast>() && uncast(mask) != mask.input(0))) return std::nullopt;
  parts->op.fill = rounded_to(mask.dtype(), choice->fill);
  parts->extras.mask = b.broadcast(choice->keep, parts->extras.mask->shape());
  return parts->emit(b);
}

/// The term with rows that are aligned, if it is shared or is computed by a loop in any case.
Value with_aligned_rows(Builder& b, Value term, const AttentionParts& parts) {
  const Value source = unbroadcast(term);
  const bool is_cheap = source.shape() != parts.scores() || source.as<op::Elementwise>();
  if (!is_float(term.dtype()) || !is_matrix(source) || !is_cheap ||
      source.dim(3).known_divisor() % row_multiple == 0)
    return term;
  const Value padded = padded_to(b, source, 3, row_multiple, 0);
  return b.broadcast(padded, {term.dim(0), term.dim(1), term.dim(2), padded.dim(3)});
}

/// Nothing if the attention's function now computes the bias.
std::optional<Value> prepared_bias(Builder& b, Value bias, AttentionParts& parts) {
  if (add_computed_bias(b, parts, bias)) return std::nullopt;
  return with_aligned_rows(b, bias, parts);
}

// A mask == its bits or its aligned rows, with the map of its blocks
Replacement prepare_mask(Builder& b, Value value) {
  std::optional<AttentionParts> parts = masked_attention(value);
  if (!parts || !is_large(*parts)) return std::nullopt;
  std::optional<Value>& mask = parts->extras.mask;
  const Value source = unbroadcast(mask.value());
  if (source.dtype() == DType::boolean && is_worth_packing(*parts, source)) {
    const Value words = packed_bits(b, source, mask_block_size / keys_per_word);
    mask = b.broadcast(words, {mask->dim(0), mask->dim(1), mask->dim(2), words.dim(3)});
  }
  // Floats that differ between heads are a bias, in which a search for hidden blocks would be wasted.
  const bool may_hide = mask->dtype() == DType::u32 || (is_float(source.dtype()) && source.dim(1) == 1 &&
                                                        (value.dim(1) != 1 || source.dim(2) == 1));
  if (may_hide && source.dim(3) == parts->keys() && mask->dim(0) == value.dim(0) &&
      parts->op.function.bias < 0 && is_long(*parts))
    add_block_map(b, *parts);
  const bool is_bias = !parts->has_bias() && is_float(mask->dtype()) && !parts->op.replacing_limit;
  mask = is_bias ? prepared_bias(b, *mask, *parts) : with_aligned_rows(b, *mask, *parts);
  return parts->emit(b);
}

// A bias == the function that computes it, or its aligned rows
Replacement prepare_bias(Builder& b, Value value) {
  if (!value.as<op::Attention>() || !value.as<op::Attention>()->has_bias) return std::nullopt;
  AttentionParts parts(value);
  if (!is_large(parts)) return std::nullopt;
  parts.extras.bias = prepared_bias(b, parts.extras.bias.value(), parts);
  return parts.emit(b);
}

}  // namespace

Rules mask_splitting_rules() {
  return {split_grid,     keep_one_period, split_bias,  rest_as_causal,
          mask_with_fill, prepare_mask,    prepare_bias};
}

}  // namespace ingot::opt
