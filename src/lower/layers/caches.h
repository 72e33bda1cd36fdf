#pragma once

#include <cstdint>
#include <functional>

#include "lower/context.h"

/// What ONNX Runtime's decoders carry from one step to the next. KV caches and their new rows are [batch,
/// heads, rows, size], and counts of tokens are int64 [batch, 1, 1].
namespace ingot::lowering {

/// The KV cache, lengthened to `capacity`, with each batch entry's new rows written from its own `past` on.
/// Zeros follow them: a NaN that was left there would reach the result even with no weight.
Value updated_kv_cache(Builder& b, Value cache, Value fresh, Value past, const Dim& capacity);

/// The KV cache with the new rows at `places` [batch, 1, length], and all others as they were.
Value with_new_rows(Builder& b, Value cache, Value fresh, Value places);

/// One step of a KV cache that holds only the latest tokens, in order from its first row. When it is full, it
/// drops all that the window no longer needs.
class WindowedCache {
 public:
  /// The step has `length` rows, and takes each batch entry from `past` tokens to `totals`.
  WindowedCache(Builder& b, const Dim& capacity, std::int64_t window, Value past, Value totals,
                const Dim& length);

  /// The cache followed by the new rows, with zeros in those that hold no token.
  Value rows(Value cache, Value fresh) const;
  /// The position of the token in each of those rows, as [batch, 1, rows], or -1.
  Value places() const { return places_; }
  /// The cache after the step, from `rows`.
  Value updated(Value rows) const;

 private:
  /// How many rows are in use after so many tokens.
  Value resident(Value tokens) const;

  Builder& b_;
  Dim capacity_;
  std::int64_t window_;
  Value past_;
  Value totals_;
  Value places_;
};

// With the attribute `state_window`, a recurrent state has a first axis for the states after the last few
// tokens, so that a speculative decoder can step back.

/// The state to go on from.
Value last_state(const Context& c, Value states);
/// The state to hand on after `length` tokens. `after` gives the state after so many.
Value recent_states(const Context& c, const Dim& length, const std::function<Value(const Dim&)>& after);

}  // namespace ingot::lowering
