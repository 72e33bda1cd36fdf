// Rounds weights to int8 or fp8: symmetric round-to-nearest, with a scale for each output channel. Where an
// input's mean is not zero, the rounding errors shift the output by a constant, which bias correction takes
// out. What is left is noise, estimated from the input's variances.
#include "quant/weights.h"

#include "base/parallel.h"
#include "quant/encoding.h"

namespace ingot::quant {
namespace {

/// Output channels that are worked on together: a cache line of their codes, where they lie side by side.
constexpr std::int64_t tile_rows = 64;

/// The code of a value that float8e4m3fn holds exactly.
std::uint8_t fp8_code(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const float magnitude = std::abs(value);
  const auto normal = static_cast<std::int32_t>((bits >> 20 & 0x7ff) - (120 << 3));
  const auto subnormal = static_cast<std::int32_t>(magnitude * 0x1p9F);
  return static_cast<std::uint8_t>((bits >> 24 & 0x80) | (magnitude < 0x1p-6F ? subnormal : normal));
}

float largest_magnitude(const float* values, std::int64_t count) {
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (std::int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  return largest;
}

/// What each weight of a row reads, for one group after another. The moments are those after smoothing.
struct Operands {
  std::vector<float> shifts, factors, means, variances;

  Operands(const Weights& weights, const Statistics& input, const Smoothing& smoothing) {
    const std::int64_t taps = weights.taps();
    for (std::int64_t c = 0; c < weights.channels(); ++c) {
      const double factor = smoothing.factor(c);
      const double variance = std::max(input.mean_square(c) - input.mean(c) * input.mean(c), 0.0);
      shifts.insert(shifts.end(), taps, smoothing.shift(c));
      factors.insert(factors.end(), taps, smoothing.factor(c));
      means.insert(means.end(), taps, static_cast<float>((input.mean(c) - smoothing.shift(c)) / factor));
      variances.insert(variances.end(), taps, static_cast<float>(variance / (factor * factor)));
    }
  }
};

class Rounder {
 public:
  Rounder(const Weights& weights, const Operands& operands, const WeightRules& rules)
      : weights_(weights),
        operands_(operands),
        rules_(rules),
        source_(weights.values.cast(DType::f32)),
        rows_(weights.outputs()),
        depth_(weights.depth()),
        least_range_(rules.per_channel ? 0 : largest_magnitude(source_.data_as<float>(), source_.elements())),
        errors_(rows_),
        result_{Tensor::empty(rules.is_fp8 ? DType::f8e4m3fn : DType::i8, source_.shape()),
                std::vector<float>(rows_), std::vector<double>(rows_)} {}

  QuantizedWeights run() {
    parallel_for((rows_ + tile_rows - 1) / tile_rows, 1, [&](std::int64_t begin, std::int64_t end) {
      std::vector<float> values(tile_rows * pitch());
      std::vector<std::uint8_t> codes(values.size());
      for (std::int64_t tile = begin; tile < end; ++tile)
        round_tile(tile * tile_rows, values.data(), codes.data());
    });
    for (const double error : errors_) result_.error += error;
    return std::move(result_);
  }

 private:
  /// Rows a power of two apart would all compete for one set of the cache.
  std::int64_t pitch() const { return depth_ + 80; }

  void round_tile(std::int64_t first, float* values, std::uint8_t* codes) {
    const std::int64_t count = std::min(tile_rows, rows_ - first);
    const std::int64_t pitch = this->pitch();
    const float* from = source_.data_as<float>();
    auto* to = result_.codes.data_as<std::uint8_t>();
    if (weights_.axis == 0) {
      for (std::int64_t n = first; n < first + count; ++n) {
        std::copy_n(from + n * depth_, depth_, values);
        round_row(n, values, to + n * depth_);
      }
      return;
    }
    const std::int64_t rows = rows_;
    const std::int64_t depth = depth_;
    for (std::int64_t k = 0; k < depth; ++k) {
      for (std::int64_t n = 0; n < count; ++n) values[n * pitch + k] = from[k * rows + first + n];
    }
    for (std::int64_t n = 0; n < count; ++n) round_row(first + n, values + n * pitch, codes + n * pitch);
    for (std::int64_t k = 0; k < depth; ++k) {
      for (std::int64_t n = 0; n < count; ++n) to[k * rows + first + n] = codes[n * pitch + k];
    }
  }

  void round_row(std::int64_t row, float* values, std::uint8_t* codes) {
    const std::int64_t depth = depth_;
    const std::int64_t offset = row / (rows_ / weights_.groups) * depth;
    const float* shifts = operands_.shifts.data() + offset;
    const float* factors = operands_.factors.data() + offset;
    double shifted = 0;
#pragma omp simd reduction(+ : shifted)
    for (std::int64_t k = 0; k < depth; ++k) {
      shifted += values[k] * shifts[k];
      values[k] *= factors[k];
    }
    const float range = std::max(least_range_, largest_magnitude(values, depth));
    result_.scales[row] =
        storable_scale(range / (rules_.is_fp8 ? largest_fp8 : 127), weights_.values.dtype());
    result_.corrections[row] = shifted;
    if (rules_.is_fp8) {
      round_scaled<true>(row, offset, values, codes);
    } else {
      round_scaled<false>(row, offset, values, codes);
    }
  }

  template <bool is_fp8>
  void round_scaled(std::int64_t row, std::int64_t offset, const float* values, std::uint8_t* codes) {
    const std::int64_t depth = depth_;
    const float* means = operands_.means.data() + offset;
    const float* variances = operands_.variances.data() + offset;
    const double scale = result_.scales[row];
    const auto inverse = static_cast<float>(1 / scale);
    float bias = 0;
    float noise = 0;
#pragma omp simd reduction(+ : bias, noise)
    for (std::int64_t k = 0; k < depth; ++k) {
      const float steps = values[k] * inverse;
      const float rounded =
          is_fp8 ? nearest_fp8(steps) : nearest_integer(std::min(127.0F, std::max(-127.0F, steps)));
      codes[k] = is_fp8 ? fp8_code(rounded) : static_cast<std::uint8_t>(static_cast<std::int32_t>(rounded));
      bias += (steps - rounded) * means[k];
      noise += (steps - rounded) * (steps - rounded) * variances[k];
    }
    result_.corrections[row] += bias * scale;
    errors_[row] = noise * scale * scale;
  }

  const Weights& weights_;
  const Operands& operands_;
  WeightRules rules_;
  Tensor source_;
  std::int64_t rows_;
  std::int64_t depth_;
  float least_range_;
  std::vector<double> errors_;
  QuantizedWeights result_;
};

}  // namespace

QuantizedWeights quantize_weights(const Weights& weights, const Statistics& input, const Smoothing& smoothing,
                                  const WeightRules& rules) {
  const Operands operands(weights, input, smoothing);
  return Rounder(weights, operands, rules).run();
}

std::vector<double> channel_importance(const Weights& weights) {
  const Tensor source = weights.values.cast(DType::f32);
  const std::int64_t per_group = weights.channels() / weights.groups;
  const std::int64_t rows = weights.axis == 0 ? weights.outputs() / weights.groups : 1;
  const std::int64_t run = weights.axis == 0 ? weights.taps() : weights.outputs();
  std::vector<double> importance(weights.channels());
  parallel_for(weights.channels(), 64, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t n = 0; n < rows; ++n) {
      for (std::int64_t c = begin; c < end; ++c) {
        const float* values =
            source.data_as<float>() + ((c / per_group * rows + n) * per_group + c % per_group) * run;
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (std::int64_t i = 0; i < run; ++i) sum += static_cast<double>(values[i]) * values[i];
        importance[c] += sum;
      }
    }
  });
  return importance;
}

Weights some_outputs(const Weights& weights, std::int64_t count) {
  if (weights.outputs() <= count) return weights;
  Extents shape = weights.values.shape();
  Extents strides = weights.values.strides();
  shape[weights.axis] = count;
  strides[weights.axis] *= weights.outputs() / count;
  return {weights.values.strided(shape, strides).dense(), weights.axis};
}

Tensor scaled_rows(const Tensor& weights, std::span<const double> factors) {
  const Tensor source = weights.cast(DType::f32);
  const Tensor scaled = Tensor::empty(DType::f32, weights.shape());
  const std::int64_t depth = weights.elements() / std::ssize(factors);
  for (std::int64_t n = 0; n < std::ssize(factors); ++n) {
    const float* from = source.data_as<float>() + n * depth;
    std::transform(from, from + depth, scaled.data_as<float>() + n * depth,
                   [factor = factors[n]](float weight) { return static_cast<float>(weight * factor); });
  }
  return scaled.cast(weights.dtype());
}

}  // namespace ingot::quant
