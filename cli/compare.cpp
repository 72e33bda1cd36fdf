#include "compare.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "output.h"
#include "session.h"

namespace ingot::cli {
namespace {

Comparison compare_floats(const std::vector<double>& got, const std::vector<double>& expected,
                          const Tolerance& tolerance) {
  long double difference = 0;  // The squares of large doubles need the range.
  long double size = 0;
  double largest = 0;
  std::int64_t outliers = 0;
  const auto [absolute, relative] = tolerance.elementwise.value_or(std::pair(0.0, 0.0));
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double a = got[i];
    const double b = expected[i];
    if (!std::isfinite(a) || !std::isfinite(b)) {
      if (a == b || (std::isnan(a) && std::isnan(b))) continue;
      return {false, fmt::format("element {} is {:g}, not {:g}", i, a, b),
              std::numeric_limits<double>::infinity()};
    }
    difference += std::pow(static_cast<long double>(a) - b, 2);
    size += std::pow(static_cast<long double>(b), 2);
    largest = std::max({largest, std::abs(a), std::abs(b)});
    outliers += std::abs(a - b) > absolute + relative * std::abs(b) ? 1 : 0;
  }
  const double error = difference == 0 ? 0 : static_cast<double>(std::sqrt(difference / size));
  const double rms = difference == 0 ? 0 : static_cast<double>(std::sqrt(difference / got.size()) / largest);
  Comparison result = {error <= tolerance.relative.value_or(error) && rms <= tolerance.rms.value_or(rms) &&
                           (outliers == 0 || !tolerance.elementwise),
                       fmt::format("error {:.2e}", error), error};
  if (tolerance.rms) result.finding += fmt::format(", rms {:.2e}", rms);
  if (tolerance.elementwise) result.finding += fmt::format(", {} elements out of bounds", outliers);
  return result;
}

}  // namespace

std::string to_string(const Tolerance& tolerance) {
  std::vector<std::string> bounds;
  if (tolerance.relative) bounds.push_back(fmt::format("{:g}", *tolerance.relative));
  if (tolerance.rms) bounds.push_back(fmt::format("rms {:g}", *tolerance.rms));
  if (const auto& each = tolerance.elementwise)
    bounds.push_back(fmt::format("atol {:g} and rtol {:g}", each->first, each->second));
  return joined(bounds);
}

Comparison compare(const Tensor& got, const Tensor& expected, const Tolerance& tolerance) {
  if (got.dtype() != expected.dtype() || got.shape() != expected.shape())
    return {false, fmt::format("ref gives {}", to_string(expected))};
  if (is_float(got.dtype())) return compare_floats(got.to_doubles(), expected.to_doubles(), tolerance);
  const std::vector<std::int64_t> a = got.to_integers();
  const std::vector<std::int64_t> b = expected.to_integers();
  const std::int64_t unequal = std::inner_product(a.begin(), a.end(), b.begin(), std::int64_t{0},
                                                  std::plus<>(), std::not_equal_to<>());
  return {unequal == 0, fmt::format("{} elements differ", unequal)};
}

bool agree(const Outputs& got, const Outputs& expected, const Tolerance& tolerance) {
  return std::ranges::equal(flatten(got), flatten(expected), [&](const auto& a, const auto& b) {
    return compare(a.second, b.second, tolerance).agrees;
  });
}

}  // namespace ingot::cli
