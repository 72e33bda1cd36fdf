#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/attention.h"
#include "ir/builder.h"

namespace ingot::opt {

/// An Attention taken apart, for a rule to change.
struct AttentionParts {
  explicit AttentionParts(Value attention);
  AttentionParts(op::Attention attention, std::vector<Value> all);
  Value emit(Builder& b) const;

  const Dim& queries() const { return operands[0].dim(2); }
  const Dim& keys() const { return operands[1].dim(2); }
  /// [batch, heads, queries, keys].
  Shape scores() const { return {operands[0].dim(0), operands[0].dim(1), queries(), keys()}; }

  bool has_bias() const { return extras.bias || op.function.bias >= 0; }

  op::Attention op;
  std::vector<Value> operands;
  AttentionExtras<Value> extras;
};

/// An additive mask that is 0 where `keep` holds, and `fill` elsewhere.
struct TwoValued {
  Value keep;
  double fill = 0;
};
/// For booleans, a choice between two numbers, or a constant.
std::optional<TwoValued> as_two_valued(Builder& b, Value mask);

/// The rule for a whole mask whose false, if it is boolean, stands for minus infinity.
std::optional<Value> mask_as_causal(Builder& b, Value value);

/// Gives an attention whose mask has been split the map of that mask's blocks, and the gap that goes with it.
void add_block_map(Builder& b, AttentionParts& parts);
/// Booleans [..., n] as uint32 [..., ceil(n / 32 / multiple) * multiple].
Value packed_bits(Builder& b, Value flags, std::int64_t multiple);
/// `x` with `fill` after it on `axis`, up to a multiple of `multiple`.
Value padded_to(Builder& b, Value x, int axis, std::int64_t multiple, double fill);

}  // namespace ingot::opt
