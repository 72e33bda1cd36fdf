#pragma once

#include <span>

#include "ir/builder.h"

namespace ingot::lowering {

/// Splits each unsigned word along the last axis into fields of `bits`, which divides the word's width,
/// lowest first. With a `run` of n, each n words give all their lowest fields first, then all their next
/// ones.
Value bit_fields(Builder& b, Value words, int bits, std::int64_t run = 1);

/// uint8 of this shape, from bytes that hold each list along its last axis in fields of `bits`, lowest first.
Value unpacked_codes(Builder& b, Value bytes, const Shape& shape, int bits);

/// table[code] for each code, which must be in range.
Value looked_up(Builder& b, std::span<const double> table, DType type, Value codes);

}  // namespace ingot::lowering
