#include "weights/norm_terms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "base/parallel.h"

namespace ingot {
namespace {

double factor_of(const std::vector<double>& gains) {
  double largest = 0;
  for (const double gain : gains) {
    if (std::isfinite(gain)) largest = std::max(largest, std::abs(gain));
  }
  constexpr double widest_exponent = 100;
  return largest == 0
             ? 1
             : std::exp2(std::clamp(std::ceil(std::log2(largest)), -widest_exponent, widest_exponent));
}

}  // namespace

Weight times_vector(const Weight& matrix, const std::optional<Weight>& vector) {
  const auto multiply = [](std::span<const Tensor> operands) {
    const Tensor rows = operands[0].dense();
    const std::int64_t k = rows.shape()[1];
    const std::vector<double> factors = operands.size() > 1 ? operands[1].to_doubles() : std::vector(k, 1.0);
    Tensor result = Tensor::empty(DType::f32, {rows.shape()[0]});
    parallel_for(rows.shape()[0], 64, [&](std::int64_t begin, std::int64_t end) {
      std::vector<float> row(k);
      for (std::int64_t i = begin; i < end; ++i) {
        convert_elements(rows.dtype(), rows.data_as<char>() + i * k * size_of(rows.dtype()), DType::f32,
                         row.data(), k);
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (std::int64_t j = 0; j < k; ++j) sum += row[j] * factors[j];
        result.data_as<float>()[i] = static_cast<float>(sum);
      }
    });
    return result;
  };
  std::vector<Weight> operands = {matrix};
  if (vector) operands.push_back(*vector);
  return {
      vector ? "times vector" : "row sums", std::move(operands), DType::f32, {matrix.shape()[0]}, multiply};
}

UnitGain as_unit_gain(const Weight& gain) {
  const auto unit = [](std::span<const Tensor> operands) {
    std::vector<double> gains = operands[0].to_doubles();
    const double factor = factor_of(gains);
    for (double& one : gains) one /= factor;
    return Tensor::from_doubles(operands[0].dtype(), operands[0].shape(), gains);
  };
  const auto factor = [](std::span<const Tensor> operands) {
    return Tensor::from_doubles(DType::f32, {1}, std::array{factor_of(operands[0].to_doubles())});
  };
  return {{"unit gain", {gain}, gain.dtype(), gain.shape(), unit},
          {"factor of a gain", {gain}, DType::f32, {1}, factor}};
}

}  // namespace ingot
