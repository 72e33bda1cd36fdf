// Group-wise asymmetric 4-bit rounding. Each group's scale and zero point come from a short search over
// clipped ranges, weighted by the Hessian's diagonal. They are fixed before any weight is rounded (GPTQ's
// static groups), so rows can be rounded in order of importance and still be stored in their own, with no
// permutation at run time.
#include "quant/int4/four_bit_grid.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/check.h"
#include "base/elements.h"
#include "base/parallel.h"

namespace ingot::quant {
namespace {

constexpr float highest_code = 15;
float nearest_code(float value, float reciprocal_scale, float zero) {
  // Floats this large are whole numbers, so the sum does the rounding.
  constexpr float whole = 0x1p23F;
  return (std::min(std::max(value * reciprocal_scale + zero, 0.0F), highest_code) + whole) - whole;
}

/// Rounds scales to a 16-bit type that the products may be computed in, so that all targets see one matrix.
void shorten(Strip& scales, DType type) {
  std::array<std::uint16_t, strip> bits = {};
  Strip rounded = {};
  convert_elements(DType::f32, scales.data(), type, bits.data(), strip);
  convert_elements(type, bits.data(), DType::f32, rounded.data(), strip);
  for (std::int64_t i = 0; i < strip; ++i) {
    if (std::isnormal(rounded[i])) scales[i] = rounded[i];
  }
}

}  // namespace

FourBitGrid::FourBitGrid(const Weights& weights, std::int64_t group_size, std::span<const float> importance)
    : Grid(weights),
      dtype_(weights.values.dtype()),
      group_size_(group_size),
      codes_(depth_ * outputs_),
      scales_(divide_up(depth_, group_size) * outputs_),
      zeros_(scales_.size()),
      energies_(outputs_) {
  for (std::int64_t row = 0; row < depth_; ++row) {
    const float* values = weights_.data_as<float>() + row * outputs_;
    const double weight = importance.empty() ? 1 : importance[row];
    for (std::int64_t i = 0; i < outputs_; ++i) energies_[i] += weight * values[i] * values[i];
  }
  if (!std::isfinite(std::accumulate(energies_.begin(), energies_.end(), 0.0)))
    fail<ModelError>("its weights are not finite");
  for (std::int64_t group = 0; group * group_size < depth_; ++group) choose_levels(group, importance);
}

void FourBitGrid::choose_levels(std::int64_t group, std::span<const float> importance) {
  constexpr float shrinking = 0.04F;
  const int tries = importance.empty() ? 1 : 8;
  const std::int64_t begin = group * group_size_;
  const std::int64_t end = std::min(begin + group_size_, depth_);
  for_each_strip(outputs_, [&](std::int64_t first, std::int64_t count) {
    const auto row_at = [&](std::int64_t row) { return weights_.data_as<float>() + row * outputs_ + first; };
    Strip lows = {};
    Strip highs = {};
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::int64_t i = 0; i < count; ++i) {
        lows[i] = std::min(lows[i], row_at(row)[i]);
        highs[i] = std::max(highs[i], row_at(row)[i]);
      }
    }
    Strip least = {};
    // Errors are counted in steps of the widest levels, so that their squares fit a float.
    Strip units = {};
    for (int attempt = 0; attempt < tries; ++attempt) {
      const float share = 1 - shrinking * static_cast<float>(attempt);
      Strip scales = {};
      Strip reciprocals = {};
      Strip zeros = {};
      Strip errors = {};
      for (std::int64_t i = 0; i < strip; ++i) {
        const float scale = (highs[i] / highest_code - lows[i] / highest_code) * share;
        scales[i] = std::isnormal(scale) ? scale : 1;
      }
      shorten(scales, dtype_ == DType::bf16 ? dtype_ : DType::f16);
      for (std::int64_t i = 0; i < strip; ++i) {
        reciprocals[i] = 1 / scales[i];
        zeros[i] = nearest_code(-lows[i] * share, reciprocals[i], 0);
      }
      if (attempt == 0) units = reciprocals;
      for (std::int64_t row = begin; row < end && tries > 1; ++row) {
        const float* values = row_at(row);
        const float weight = importance[row];
        for (std::int64_t i = 0; i < count; ++i) {
          const float level = (nearest_code(values[i], reciprocals[i], zeros[i]) - zeros[i]) * scales[i];
          const float steps = (level - values[i]) * units[i];
          errors[i] += weight * steps * steps;
        }
      }
      for (std::int64_t i = 0; i < count; ++i) {
        if (attempt > 0 && !(errors[i] < least[i])) continue;
        least[i] = errors[i];
        scales_[group * outputs_ + first + i] = scales[i];
        zeros_[group * outputs_ + first + i] = zeros[i];
      }
    }
  });
}

void FourBitGrid::round_row(std::int64_t row, std::int64_t first, std::span<float> wanted) {
  const float* scales = &scales_[row / group_size_ * outputs_ + first];
  const float* zeros = &zeros_[row / group_size_ * outputs_ + first];
  std::uint8_t* codes = &codes_[row * outputs_ + first];
#pragma omp simd
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const float code = nearest_code(wanted[i], 1 / scales[i], zeros[i]);
    codes[i] = static_cast<std::uint8_t>(code);
    wanted[i] = (code - zeros[i]) * scales[i];
  }
}

void FourBitGrid::round_to_nearest() {
  for_each_strip(outputs_, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t row = 0; row < depth_; ++row) {
      const float* values = weights_.data_as<float>() + row * outputs_ + first;
      Strip levels = {};
      std::copy_n(values, count, levels.begin());
      round_row(row, first, std::span(levels).first(count));
      for (std::int64_t i = 0; i < count; ++i) {
        const double error = values[i] - levels[i];
        errors_[first + i] += error * error;
      }
    }
  });
}

FourBitWeights FourBitGrid::pack() const {
  const std::int64_t groups = divide_up(depth_, group_size_);
  const Tensor codes = Tensor::zeros(DType::u8, {outputs_, groups, group_size_ / 2});
  const Tensor zeros = Tensor::zeros(DType::u8, {outputs_, divide_up(groups, 2)});
  const Tensor scales = Tensor::empty(DType::f32, {outputs_, groups});
  const auto put = [](const Tensor& packed, std::int64_t output, std::int64_t index, int code) {
    packed.data_as<std::uint8_t>()[output * packed.strides()[0] + index / 2] |= code << index % 2 * 4;
  };
  for_each_strip(outputs_, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t output = first; output < first + count; ++output) {
      for (std::int64_t row = 0; row < depth_; ++row)
        put(codes, output, row, codes_[row * outputs_ + output]);
      for (std::int64_t group = 0; group < groups; ++group) {
        put(zeros, output, group, static_cast<int>(zeros_[group * outputs_ + output]));
        scales.data_as<float>()[output * groups + group] = scales_[group * outputs_ + output];
      }
    }
  });
  const double error = std::accumulate(errors_.begin(), errors_.end(), 0.0);
  const double energy = std::accumulate(energies_.begin(), energies_.end(), 0.0);
  return {codes, scales.cast(dtype_), zeros, energy > 0 ? std::sqrt(error / energy) : 0};
}

}  // namespace ingot::quant
