#pragma once

#include <cstdint>

#include "ingot/dtype.h"

namespace ingot {

/// How a float type of at most 16 bits is encoded.
struct FloatFormat {
  enum class Special : std::uint8_t {
    ieee,           ///< The top exponent holds infinities and NaNs.
    nan_all_ones,   ///< No infinity; NaN has every exponent and mantissa bit set.
    nan_sign_only,  ///< No infinity or negative zero; NaN is the sign bit alone.
    finite,         ///< Neither infinity nor NaN.
  };
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Special special;
};

/// For the float types of at most 16 bits, but not `f8e8m0`, which is a bare exponent.
FloatFormat float_format(DType type);

/// The largest and the lowest finite values.
double largest_value(DType type);
double lowest_value(DType type);

/// Converts `count` dense elements, which need not be aligned, as ONNX's Cast does:
///  - to a float: rounds to nearest, ties to even (`f8e8m0` rounds up). A value past the range becomes the
///    largest finite one if `saturate` is set or the type has no NaN, and otherwise infinity or else NaN.
///  - float to integer: truncates; NaN gives 0. The result saturates in 64-bit types, and for the others is
///    that of int64, wrapped.
///  - integer to integer wraps, and any non-zero value is true.
void convert_elements(DType from, const void* source, DType to, void* destination, std::int64_t count,
                      bool saturate = false);

/// The value that `value` becomes when stored as `type`.
double rounded_to(DType type, double value, bool saturate = false);

}  // namespace ingot
