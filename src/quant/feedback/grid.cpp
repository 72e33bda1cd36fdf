#include "quant/feedback/grid.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <numeric>
#include <span>
#include <vector>

#include "base/check.h"
#include "base/parallel.h"
#include "quant/encoding.h"

namespace ingot::quant {
namespace {

/// Dense float32 [depth, outputs].
Tensor by_input(const Weights& weights) {
  if (weights.axis == 1) return weights.values.cast(DType::f32);
  return weights.values.dense()
      .strided({weights.depth(), weights.outputs()}, {1, weights.depth()})
      .cast(DType::f32);
}

}  // namespace

void for_each_strip(std::int64_t outputs, const std::function<void(std::int64_t, std::int64_t)>& body) {
  parallel_for(divide_up(outputs, strip), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = begin * strip; first < end * strip; first += strip)
      body(first, std::min(strip, outputs - first));
  });
}

Grid::Grid(const Weights& weights)
    : depth_(weights.depth()), outputs_(weights.outputs()), weights_(by_input(weights)), errors_(outputs_) {}

// The layer's squared error is |factor' errors|^2. Row j of that product holds only the errors of rows j and
// after, so going backwards, each row's levels can bring it as near to zero as they allow.
void Grid::round_with_feedback(std::span<const std::int64_t> rows, const Tensor& factor,
                               const Tensor& carried) {
  const std::int64_t size = std::ssize(rows);
  for_each_strip(outputs_, [&](std::int64_t first, std::int64_t count) {
    const auto carried_at = [&](std::int64_t j) { return carried.data_as<float>() + j * outputs_ + first; };
    std::vector<Strip> sums(size);
    for (std::int64_t j = 0; j < size; ++j) std::copy_n(carried_at(j), count, sums[j].begin());
    for (std::int64_t j = size - 1; j >= 0; --j) {
      const float* values = weights_.data_as<float>() + rows[j] * outputs_ + first;
      const float* factors = factor.data_as<float>() + j * size;
      Strip levels = {};
      for (std::int64_t i = 0; i < count; ++i) levels[i] = values[i] + sums[j][i] / factors[j];
      round_row(rows[j], first, std::span(levels).first(count));
      Strip own = {};
      for (std::int64_t i = 0; i < count; ++i) {
        own[i] = values[i] - levels[i];
        const double left = sums[j][i] + factors[j] * own[i];
        errors_[first + i] += left * left;
      }
      std::copy_n(own.begin(), count, carried_at(j));
      for (std::int64_t k = 0; k < j; ++k) {
        const float share = factors[k];
        for (std::int64_t i = 0; i < strip; ++i) sums[k][i] += share * own[i];
      }
    }
  });
}

ByteGrid::ByteGrid(const Weights& weights, const Smoothing& smoothing, const QuantizedWeights& nearest)
    : Grid(weights),
      source_(weights),
      smoothing_(smoothing),
      nearest_(nearest),
      steps_(Tensor::empty(DType::f32, {depth_, outputs_})) {
  if (smoothing.factors.empty()) return;
  std::vector<double> factors(depth_);
  for (std::int64_t row = 0; row < depth_; ++row) factors[row] = smoothing.factor(row / weights.taps());
  weights_ = scaled_rows(weights_, factors);
}

void ByteGrid::round_row(std::int64_t row, std::int64_t first, std::span<float> wanted) {
  const float* scales = &nearest_.scales[first];
  float* steps = steps_.data_as<float>() + row * outputs_ + first;
  const bool is_fp8 = is_float(nearest_.codes.dtype());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const float exact = wanted[i] / scales[i];
    steps[i] = is_fp8 ? nearest_fp8(exact) : nearest_integer(std::min(127.0F, std::max(-127.0F, exact)));
    wanted[i] = steps[i] * scales[i];
  }
}

QuantizedWeights ByteGrid::result(const Statistics& input, double rows) const {
  QuantizedWeights result = nearest_;
  const Tensor before = by_input({nearest_.codes, source_.axis});
  for (std::int64_t row = 0; row < depth_; ++row) {
    const std::int64_t channel = row / source_.taps();
    const double mean = (input.mean(channel) - smoothing_.shift(channel)) / smoothing_.factor(channel);
    const float* old_steps = before.data_as<float>() + row * outputs_;
    const float* steps = steps_.data_as<float>() + row * outputs_;
    for (std::int64_t i = 0; i < outputs_; ++i)
      result.corrections[i] += (old_steps[i] - steps[i]) * result.scales[i] * mean;
  }
  const Tensor codes =
      (source_.axis == 1 ? steps_ : steps_.transposed(std::array{1, 0})).cast(nearest_.codes.dtype());
  result.codes = codes.reshaped(nearest_.codes.shape());
  result.error = std::min(nearest_.error, std::accumulate(errors_.begin(), errors_.end(), 0.0) / rows);
  return result;
}

}  // namespace ingot::quant
