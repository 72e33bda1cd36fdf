#include "ir/attention.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <vector>

#include "base/check.h"

namespace ingot {
namespace {

bool has_shape(const TensorType& type, const Shape& shape) {
  return std::ranges::equal(type.shape, shape, [](const Dim& a, const Dim& b) { return decide_equal(a, b); });
}

bool is_float_beside(const TensorType& q, const TensorType& type) {
  return type.dtype == DType::f32 || (type.dtype == q.dtype && size_of(q.dtype) > 1);
}

/// `length` is the least that a row may have.
bool covers_scores(const TensorType& term, const TensorType& q, const Dim& length, bool may_repeat) {
  if (term.rank() != 4) return false;
  const Dim& batch = term.shape[0];
  const bool repeats = may_repeat && batch.is_constant() && batch != 0 && exact_div(q.shape[0], batch);
  const bool is_longer = term.shape[3] == ceil_div(length, 8) * 8;
  return has_shape(
      term, {repeats ? batch : q.shape[0], q.shape[1], q.shape[2], is_longer ? term.shape[3] : length});
}

bool is_mask(const TensorType& mask, const TensorType& q, const Dim& keys) {
  if (mask.dtype == DType::u32)
    return covers_scores(mask, q, ceil_div(keys, mask_block_size) * (mask_block_size / keys_per_word), true);
  return (mask.dtype == DType::boolean || is_float_beside(q, mask)) && covers_scores(mask, q, keys, true);
}

bool is_grid(const TensorType& rows, const TensorType& columns, const TensorType& q, const Dim& keys) {
  if (rows.rank() != 5 || columns.rank() != 5 || !columns.shape[4].is_constant()) return false;
  const auto fits = [&](const TensorType& part) {
    return part.dtype == rows.dtype &&
           has_shape(part, {q.shape[0], q.shape[1], rows.shape[2], rows.shape[3], part.shape[4]});
  };
  return is_float_beside(q, rows) && fits(rows) && fits(columns) &&
         decide_equal(rows.shape[2] * rows.shape[3], q.shape[2]) &&
         decide_equal(rows.shape[4] * columns.shape[4], keys);
}

bool suits_function(const op::Attention& op, const std::vector<TensorType>& terms, const Shape& scores) {
  const auto reads_its_term = [&](const ScoreValue& value) {
    if (value.kind != ScoreValue::Kind::term && value.kind != ScoreValue::Kind::lookup) return true;
    const TensorType& term = terms.at(static_cast<std::size_t>(value.number));
    return value.dtype == (is_float(term.dtype) ? DType::f32 : term.dtype) &&
           (value.kind == ScoreValue::Kind::term ? has_shape(term, scores) : term.rank() == 1);
  };
  return (op.function.score < 0 || op.softcap == 0) &&
         (op.function.bias < 0 || !(op.has_bias || op.has_grid_bias)) &&
         std::ranges::all_of(op.function.values, reads_its_term);
}

std::string function_text(const ScoreFunction& function) {
  std::vector<std::string> values;
  for (const ScoreValue& value : function.values) {
    const std::string operands = join(value.operands);
    const std::string forms[] = {"score",
                                 text("axis {}", value.number),
                                 text("term {}", value.number),
                                 text("term {}[{}]", value.number, operands),
                                 text("{}", value.number),
                                 text("{}({})", value.fn, operands),
                                 text("cast({})", operands)};
    values.push_back(text("{} {}", value.dtype, forms[static_cast<int>(value.kind)]));
  }
  std::string line = text(" function {{{}}}", join(values, "; "));
  if (function.score >= 0) line += text(" gives score {}", function.score);
  if (function.bias >= 0) line += text(" gives bias {}", function.bias);
  return line;
}

}  // namespace

TensorType infer_attention(const op::Attention& op, const std::vector<TensorType>& operands) {
  const std::int64_t named = 3 + op.function.terms + op.has_bias + 2 * op.has_grid_bias + op.has_sinks +
                             op.has_block_map + op.has_gap;
  INGOT_CHECK(std::ssize(operands) == named || std::ssize(operands) == named + 1);
  const TensorType& q = operands[0];
  const TensorType& k = operands[1];
  const TensorType& v = operands[2];
  const bool is_fp8 = q.dtype == DType::f8e4m3fn;
  const bool match = q.rank() == 4 && k.rank() == 4 && v.rank() == 4 &&
                     ((is_float(q.dtype) && is_arithmetic(q.dtype)) || is_fp8) && k.dtype == q.dtype &&
                     v.dtype == q.dtype && has_shape(k, {q.shape[0], k.shape[1], k.shape[2], q.shape[3]}) &&
                     has_shape(v, {q.shape[0], k.shape[1], k.shape[2], v.shape[3]}) && k.shape[1].fix() > 0 &&
                     q.shape[1].fix() % k.shape[1].fix() == 0;
  if (!match) fail<ModelError>("the queries {}, keys {} and values {} do not match", q, k, v);

  const Dim& keys = k.shape[2];
  const auto [mask, terms, bias, rows, columns, sinks, block_map, gap] = extras_of(op, operands);
  if (mask && !is_mask(*mask, q, keys))
    fail<ModelError>("the mask {} does not match the queries {} and keys {}", *mask, q, k);
  if (sinks && !(is_float_beside(q, *sinks) && has_shape(*sinks, {q.shape[1]})))
    fail<ModelError>("the sinks {} do not match the queries {}", *sinks, q);
  // Only the optimiser makes the rest.
  INGOT_CHECK(suits_function(op, terms, {q.shape[0], q.shape[1], q.shape[2], keys}));
  INGOT_CHECK(!bias || (is_float_beside(q, *bias) && covers_scores(*bias, q, keys, false)));
  INGOT_CHECK(!rows || (columns && !mask && !bias && is_grid(*rows, *columns, q, keys)));
  const Shape map_shape = {q.shape[0], ceil_div(q.shape[2], mask_block_size), 2,
                           ceil_div(ceil_div(keys, mask_block_size), keys_per_word)};
  INGOT_CHECK(!block_map || (mask && block_map->dtype == DType::u32 && has_shape(*block_map, map_shape)));
  INGOT_CHECK(!gap || (block_map && *gap == TensorType{DType::f32, {}}));
  return {is_fp8 ? DType::f32 : q.dtype, {q.shape[0], q.shape[1], q.shape[2], v.shape[3]}};
}

std::string attention_text(const op::Attention& op) {
  std::string line = text("scale {}", op.scale);
  if (op.causal_offset) line += text(" causal {}{}", *op.causal_offset, op.adds_causal_mask ? " added" : "");
  if (op.zero_masked_rows) line += " zero_masked_rows";
  if (op.zero_nan_rows) line += " zero_nan_rows";
  if (op.replacing_limit) line += text(" replacing {}", *op.replacing_limit);
  if (op.softcap != 0) line += text(" softcap {}", op.softcap);
  if (!op.function.values.empty()) line += function_text(op.function);
  if (op.fill != op::Attention().fill) line += text(" fill {}", op.fill);
  if (op.has_bias) line += " bias";
  if (op.fill_replaces_bias) line += " where kept";
  if (op.has_grid_bias) line += " grid_bias";
  if (op.has_sinks) line += " sinks";
  if (op.has_block_map) line += op.has_gap ? " block_map gap" : " block_map";
  return line;
}

}  // namespace ingot
