#include "support/tensors.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "base/elements.h"

namespace ingot::testing {

Tensor random_tensor(DType dtype, const Extents& shape, std::uint64_t seed, double spread) {
  std::mt19937_64 engine(seed);
  std::normal_distribution<double> normal(0, spread);
  const int most = dtype == DType::boolean ? 1 : static_cast<int>(std::min(4 * spread, 1e9));
  std::uniform_int_distribution<int> uniform(is_signed(dtype) ? -most : 0, most);
  std::size_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  std::vector<double> values(count);
  for (double& value : values) value = is_float(dtype) ? normal(engine) : uniform(engine);
  return Tensor::from_doubles(dtype, shape, values);
}

Tensor special_values(DType dtype) {
  if (dtype == DType::boolean) return Tensor::from_integers(dtype, {2}, Extents{0, 1});
  if (is_integer(dtype)) {
    const auto top = static_cast<std::int64_t>(std::uint64_t{1} << (bits_of(dtype) - 1));
    const std::int64_t below_top = ~top;
    // These wrap to both ends of a signed or an unsigned type.
    return Tensor::from_integers(dtype, {8}, Extents{0, 1, 2, 41, -1, top, top | 1, below_top});
  }
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const double largest = largest_value(dtype);
  return Tensor::from_doubles(
      dtype, {12},
      std::vector{NAN + 0.0, infinity, -infinity, 0.0, -0.0, 1.0, -1.0, 2.0, 41.0, 0.1, largest, -largest});
}

Tensor with_non_finite_values(const Tensor& tensor, std::uint64_t seed) {
  if (!is_float(tensor.dtype()) || tensor.elements() == 0) return tensor;
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr double choices[] = {std::numeric_limits<double>::quiet_NaN(), infinity, -infinity};
  std::mt19937_64 engine(seed);
  std::vector<double> values = tensor.to_doubles();
  for (std::uint64_t count = 1 + engine() % 2; count > 0; --count) {
    const double choice = choices[engine() % std::size(choices)];
    values[engine() % values.size()] = choice;
  }
  return Tensor::from_doubles(tensor.dtype(), tensor.shape(), values);
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  constexpr double mismatch = std::numeric_limits<double>::infinity();
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) return mismatch;
  if (!is_float(expected.dtype()) && actual.to_integers() == expected.to_integers()) return 0;
  const std::vector<double> got = actual.to_doubles();
  const std::vector<double> wanted = expected.to_doubles();
  double difference = is_float(expected.dtype()) ? 0 : 1;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (std::isfinite(got[i]) && std::isfinite(wanted[i])) {
      difference += (got[i] - wanted[i]) * (got[i] - wanted[i]);
      norm += wanted[i] * wanted[i];
    } else if (got[i] != wanted[i] && !(std::isnan(got[i]) && std::isnan(wanted[i]))) {
      return mismatch;
    }
  }
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace ingot::testing
