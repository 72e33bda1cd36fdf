#pragma once

#include <cstdint>
#include <string>

#include "ingot/dtype.h"

namespace ingot {

/// Functions of single elements. Integer arithmetic wraps.
// clang-format off
enum class Fn : std::uint8_t {
  // Of one number.
  neg, abs,
  sign,       ///< NaN stays NaN.
  // Of one float.
  floor, ceil,
  round,      ///< Ties to even.
  sqrt, rsqrt, exp, expm1, log, log1p, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh, erf,
  sigmoid,
  silu,       ///< x * sigmoid(x)
  gelu,       ///< With erf.
  gelu_tanh,
  // Of one float, giving a boolean.
  is_nan,
  // Of one integer or boolean; logical for a boolean.
  bit_not,
  // Of two numbers.
  add, sub, mul,
  div,        ///< Integers truncate. An integer divided by zero gives 0 and is a fault.
  rem,        ///< Takes the sign of the dividend, as C's fmod and % do. An integer zero is a fault, as above.
  pow,        ///< A negative integer power is 0, unless the base is 1 or -1.
  min, max,   ///< NaN wins.
  // Of two integers or booleans.
  bit_and, bit_or, bit_xor,
  shift_left, shift_right,  ///< A count that is negative or past the width shifts every bit out.
  // Of two values of any type, giving a boolean.
  equal, less, less_equal,
  // Of a boolean and two values of any type.
  select,
};
// clang-format on

constexpr int function_count = static_cast<int>(Fn::select) + 1;

int arity(Fn fn);
bool gives_boolean(Fn fn);
/// Whether `fn` takes operands of `type`; for `select`, as its two choices.
bool accepts(Fn fn, DType type);
/// The enumerator's own name.
std::string to_string(Fn fn);

/// How a reduction joins two elements. NaN wins in `min` and `max`, which are "all" and "any" for booleans.
enum class Combine : std::uint8_t { sum, product, min, max };

Fn function_of(Combine combine);
/// The result of combining no elements. Infinite for `min` and `max`, which stands for an integer type's end.
double identity_of(Combine combine);
std::string to_string(Combine combine);

/// The types that arithmetic is defined on: all but the floats of under 16 bits and the integers of under 8,
/// which are only stored, moved, selected, cast and quantized. Matrix products take 8-bit floats too.
bool is_arithmetic(DType type);

}  // namespace ingot
