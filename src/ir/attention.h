#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/ops.h"

namespace ingot {

/// The keys in a word of a mask of bits, and the side of a block of a block map.
constexpr std::int64_t keys_per_word = 32;
constexpr std::int64_t mask_block_size = 64;

/// The operands of an op::Attention after q, k and v, in their order, as values, types, views or tensors.
/// A "float" is float32, or q's type unless that has 8 bits. All but `mask` and `sinks` are for a target that
/// asks for `split_masks`, and so are bits, a shorter batch and longer rows.
template <class T>
struct AttentionExtras {
  /// Floats or booleans [batch, heads, queries, keys], or bits as uint32 [batch, heads, queries, 2 *
  /// ceil(keys / 64)], the first key's lowest. Its batch may be any static divisor of q's, and then repeats.
  /// Rows may go on past the last key.
  std::optional<T> mask;
  /// What the function reads, in any type that has arithmetic.
  std::vector<T> terms;
  /// Floats [batch, heads, queries, keys], whose rows may go on too.
  std::optional<T> bias;
  /// Relative positions on a grid, which go with no other mask or bias. Both are floats of one type: [batch,
  /// heads, query rows, query columns, key rows] and [..., key columns]. Queries and keys count row by row,
  /// and a key gets the sum of its row's bias and its column's.
  std::optional<T> row_bias;
  std::optional<T> column_bias;
  /// Floats [heads]: a further score, which takes its share of the softmax and has no value.
  std::optional<T> sinks;
  /// What the mask does to each block of 64 queries by 64 keys, in all heads, as bits: uint32 [batch,
  /// ceil(queries / 64), 2, ceil(keys / 2048)]. The first row of bits is set where it hides the whole block.
  /// The second is clear where it changes no score. A map only spares work, and must be true.
  std::optional<T> block_map;
  /// float32 []: how far, at least, the mask and the bias put a hidden key below some other key of its row.
  /// The hidden blocks have no weight only if no scores differ by that much. Without it they never have any.
  std::optional<T> gap;
};

/// For the operands of a valid node.
template <class T>
AttentionExtras<T> extras_of(const op::Attention& op, const std::vector<T>& operands) {
  AttentionExtras<T> extras;
  std::size_t end = operands.size();
  if (op.has_gap) extras.gap = operands[--end];
  if (op.has_block_map) extras.block_map = operands[--end];
  if (op.has_sinks) extras.sinks = operands[--end];
  if (op.has_grid_bias) extras.column_bias = operands[--end];
  if (op.has_grid_bias) extras.row_bias = operands[--end];
  if (op.has_bias) extras.bias = operands[--end];
  end -= op.function.terms;
  extras.terms.assign(operands.begin() + end, operands.begin() + end + op.function.terms);
  if (end > 3) extras.mask = operands[3];
  return extras;
}

/// Replaces the operands after the first three, and sets the flags that name them.
template <class T>
void set_extras(op::Attention& op, std::vector<T>& operands, const AttentionExtras<T>& extras) {
  op.has_bias = extras.bias.has_value();
  op.has_grid_bias = extras.row_bias.has_value();
  op.has_sinks = extras.sinks.has_value();
  op.has_block_map = extras.block_map.has_value();
  op.has_gap = extras.gap.has_value();
  operands.resize(3);
  if (extras.mask) operands.push_back(*extras.mask);
  operands.insert(operands.end(), extras.terms.begin(), extras.terms.end());
  for (const std::optional<T>* operand :
       {&extras.bias, &extras.row_bias, &extras.column_bias, &extras.sinks, &extras.block_map, &extras.gap}) {
    if (*operand) operands.push_back(**operand);
  }
}

/// The result's type. Throws a ModelError if the operands do not match.
TensorType infer_attention(const op::Attention& op, const std::vector<TensorType>& operands);

/// The attributes, for the IR's text.
std::string attention_text(const op::Attention& op);

}  // namespace ingot
