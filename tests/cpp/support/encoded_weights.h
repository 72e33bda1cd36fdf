#pragma once

#include <cstdint>
#include <vector>

#include "ir/ops.h"

namespace ingot::testing {

constexpr DType weight_codes[] = {DType::u4, DType::i4,       DType::f4e2m1, DType::u8,
                                  DType::i8, DType::f8e4m3fn, DType::f8e5m2};

/// The operands of `encoding` for weights [matrices..., k, n] of a size near 1. Integer codes take every
/// value.
std::vector<Tensor> random_encoded_weights(const WeightEncoding& encoding, const Extents& shape,
                                           std::uint64_t seed);

/// int64 below `limit`. The low ones are the more common, as some experts are.
Tensor random_indices(const Extents& shape, std::int64_t limit, std::uint64_t seed);

}  // namespace ingot::testing
