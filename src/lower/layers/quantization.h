#pragma once

#include <cstdint>

#include "lower/context.h"

namespace ingot::lowering {

/// Codes, with a scale and a zero point that broadcast to them.
struct Quantized {
  Value values;
  Value scale;
  Value zero;
};

/// Three of the node's inputs. The zero point may be left out.
Quantized quantized_input(Context& c, int values, int scale, int zero);

Value quantized(Builder& b, Value x, Value scale, Value zero);
Value dequantized(Builder& b, const Quantized& q);

/// Fits uint8 to the range of x, widened to hold zero: one range for each position of the first `kept_axes`.
Quantized quantized_dynamically(Builder& b, Value x, int kept_axes = 0);

/// The float32 product of two matrices of 8-bit integers.
Value real_product(Builder& b, const Quantized& a, const Quantized& w);

/// A scale or zero point, for the whole of x, for each position of an axis, or for blocks of them -> x's
/// shape.
Value spread_over(Builder& b, Value parameter, Value x, std::int64_t axis, std::int64_t block);

}  // namespace ingot::lowering
