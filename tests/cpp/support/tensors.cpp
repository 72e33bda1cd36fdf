#include "support/tensors.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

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
