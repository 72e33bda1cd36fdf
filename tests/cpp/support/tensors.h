#pragma once

#include <cstdint>

#include "ingot/tensor.h"

namespace ingot::testing {

/// Seeded values: floats are normal with this deviation, integers uniform in [-4 * spread, 4 * spread] (from
/// 0 if unsigned), and booleans fair.
Tensor random_tensor(DType dtype, const Extents& shape, std::uint64_t seed, double spread = 1);

/// |actual - expected| / |expected| in the Euclidean norm. Equal NaNs and infinities agree; any other
/// mismatch in those, or in type or shape, gives infinity.
double relative_error(const Tensor& actual, const Tensor& expected);

/// A vector of the values that identities fail for: NaN, the infinities, both zeros and the ends of the
/// range, with a few plain numbers.
Tensor special_values(DType dtype);

/// A copy of floats with one or two seeded elements made NaN or infinite. Other types stay as they are.
Tensor with_non_finite_values(const Tensor& tensor, std::uint64_t seed);

}  // namespace ingot::testing
