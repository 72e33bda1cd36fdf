// The map that lets a kernel skip what a mask hides, and the mask itself where that changes nothing. It is
// made of ordinary primitives, so all the layers that share a mask share its map, and a constant's is folded.
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "opt/attention/parts.h"
#include "opt/match.h"

namespace ingot::opt {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
/// A key counts as hidden if the mask puts it this far below another. The least fill in use is -1e4.
constexpr double least_gap = 5000;

/// For booleans [batch, heads, queries, n], of which `per_block` lie across a block: whether each block has
/// any that is true, as [batch, blocks of queries, 1, blocks of keys]. An axis of 1 stands for all.
Value any_in_blocks(Builder& b, Value flags, std::int64_t per_block) {
  const std::int64_t height = flags.dim(2) == 1 ? 1 : mask_block_size;
  const Dim rows = ceil_div(flags.dim(2), height);
  const Dim columns = ceil_div(flags.dim(3), per_block);
  const Value whole = padded_to(b, padded_to(b, flags, 2, height, 0), 3, per_block, 0);
  const Value blocks = b.reshape(whole, {flags.dim(0), flags.dim(1), rows, height, columns, per_block});
  return b.reshape(b.reduce(Combine::max, blocks, {1, 3, 5}), {flags.dim(0), rows, 1, columns});
}

Value over_all(Builder& b, Combine combine, Value x) {
  return b.reshape(b.reduce(combine, x, {0, 1, 2, 3}), {});
}

/// What a mask does to each key, or to each word of them.
struct Effects {
  Value is_live;
  Value is_changed;
  std::int64_t per_block = mask_block_size;
  /// As in AttentionExtras, but for the bias. Null if a hidden key never has any weight.
  Value gap;
};

Effects effects_of_bits(Builder& b, Value words, const op::Attention& op) {
  const auto differs = [&](Value x, double word) { return b.map(Fn::bit_not, b.equal(x, word)); };
  Effects effects{differs(words, 0), differs(words, 0xffffffff), mask_block_size / keys_per_word, {}};
  // Under a finite fill, a query that keeps no key weighs them all.
  if (op.fill != -infinity)
    effects.is_live = b.map(Fn::bit_or, effects.is_live, b.equal(b.reduce(Combine::max, words, {3}), 0));
  if (op.fill != -infinity || !op.replacing_limit) effects.gap = b.scalar(DType::f32, -op.fill);
  return effects;
}

Effects effects_of_floats(Builder& b, Value mask) {
  const Value wide = b.cast(mask, DType::f32);
  const Value largest = b.reduce(Combine::max, wide, {3});
  const Value depth =
      b.select(b.equal(wide, -infinity), b.scalar(DType::f32, infinity), b.sub(largest, wide));
  const Value is_hidden = b.less(least_gap, depth);
  const Value gaps = b.reduce(Combine::min, b.select(is_hidden, depth, b.scalar(DType::f32, infinity)), {3});
  return {b.map(Fn::bit_not, is_hidden), b.map(Fn::bit_not, b.equal(wide, 0)), mask_block_size,
          over_all(b, Combine::min, gaps)};
}

}  // namespace

void add_block_map(Builder& b, AttentionParts& parts) {
  const op::Attention& op = parts.op;
  const Value mask = unbroadcast(parts.extras.mask.value());
  const bool is_bits = mask.dtype() == DType::u32;
  Effects effects = is_bits ? effects_of_bits(b, mask, op) : effects_of_floats(b, mask);
  const Value changed = packed_bits(b, any_in_blocks(b, effects.is_changed, effects.per_block), 1);
  // The key that outweighs a hidden one must itself be seen, which the causal rule may prevent.
  const bool hides =
      (is_bits && op.fill == -infinity) || (!op.causal_offset && !(is_bits && op.fill >= -least_gap));
  const Value hidden =
      hides ? packed_bits(b, b.map(Fn::bit_not, any_in_blocks(b, effects.is_live, effects.per_block)), 1)
            : b.full(DType::u32, changed.shape(), 0);
  parts.extras.block_map =
      b.broadcast(b.concat({hidden, changed}, 2),
                  {parts.scores()[0], ceil_div(parts.queries(), mask_block_size), 2, changed.dim(3)});
  if (!hides || !effects.gap) return;
  if (parts.extras.bias && !(op.fill_replaces_bias && op.fill == -infinity)) {
    const Value reach = over_all(b, Combine::max, b.map(Fn::abs, unbroadcast(*parts.extras.bias)));
    effects.gap = b.sub(effects.gap, b.mul(b.cast(reach, DType::f32), 2.0));
  }
  parts.extras.gap = effects.gap;
}

}  // namespace ingot::opt
