#pragma once

#include <optional>

#include "weights/weight.h"

/// The constants that let a GEMM's epilogue apply the norm before it.
namespace ingot {

/// float32 [n]: a matrix [n, k] of floats times a vector [k], or without one, the sums of its rows.
Weight times_vector(const Weight& matrix, const std::optional<Weight>& vector);

/// A vector of floats as the product of two factors.
struct UnitGain {
  /// Of the vector's type. Its largest finite magnitude is above a half and at most 1, unless all are zero.
  Weight unit;
  /// One float32, a power of two.
  Weight factor;
};
UnitGain as_unit_gain(const Weight& gain);

}  // namespace ingot
