#pragma once

#include <optional>

#include "lower/context.h"

namespace ingot::lowering {

/// [batch, length, heads * size] -> [batch, heads, length, size], and back.
Value split_heads(Builder& b, Value x, const Dim& heads);
Value join_heads(Builder& b, Value x);

/// RoPE: rotates pairs among the first channels of x [batch, heads, length, size] by the angles whose cosines
/// and sines are [batch or 1, length, pairs]. A pair is two neighbours if `interleaved`, and otherwise
/// `pairs` apart.
Value rotated(Builder& b, Value x, Value cosines, Value sines, bool interleaved);

/// Scaled dot-product attention in all its variants, on [batch, heads, length, size]. Null values are left
/// out.
struct AttentionSpec {
  Value query;
  Value key;
  Value value;
  /// By default, 1 / sqrt(size).
  std::optional<double> scale;
  /// If not zero, a score s becomes softcap * tanh(s / softcap).
  double softcap = 0;
  /// These two broadcast to [batch, heads, queries, keys].
  Value bias;
  Value is_allowed;
  std::optional<Dim> causal_offset;
  /// A further score for each head, which takes its share of the softmax and has no value.
  Value sink;

  void add_bias(Builder& b, Value more);
  void allow_only(Builder& b, Value condition);
};

double scale_of(const AttentionSpec& spec);

/// The steps of attention, spelt out.
struct AttentionSteps {
  Value products;
  Value capped;
  Value scores;
  Value probabilities;
  Value output;
};

/// A query that is allowed no key gives zeros. Unless `shows_steps`, only the output is set.
AttentionSteps attend(Builder& b, const AttentionSpec& spec, bool shows_steps = false);

}  // namespace ingot::lowering
