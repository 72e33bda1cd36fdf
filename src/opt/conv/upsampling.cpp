// A convolution of an image that was upsampled by repeating its pixels multiplies each pixel by several taps
// in turn. Adding those taps first makes it a transposed convolution of the small image, which for a 3 by 3
// window and a factor of 2 takes 4 multiplications in place of 9, and stores no large image.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/elements.h"
#include "base/format.h"
#include "base/parallel.h"
#include "opt/match.h"
#include "opt/rules.h"
#include "weights/statistics.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

/// An image whose pixels each repeat `factors[i]` times along spatial axis i.
struct Repeated {
  /// Has the elements of the small image, which has `shape`.
  Value source;
  Shape shape;
  Extents factors;
};

std::optional<Repeated> as_repeated(Value image) {
  if (image.as<op::Reshape>() == nullptr || image.input(0).as<op::Broadcast>() == nullptr)
    return std::nullopt;
  const Value spread = image.input(0);
  Repeated repeated{spread.input(0), Shape(image.rank(), 1), Extents(image.rank() - 2, 1)};
  for (const AxisGroup& group : reshape_groups(spread.shape(), image.shape())) {
    if (group.to.size() != 1) return std::nullopt;
    const int axis = group.to[0];
    for (const int from : group.from) {
      if (repeated.source.dim(from) == spread.dim(from)) {
        repeated.shape[axis] *= spread.dim(from);
      } else if (axis >= 2 && from == group.from.back() && spread.dim(from).is_constant()) {
        repeated.factors[axis - 2] = spread.dim(from).sample();
      } else {
        return std::nullopt;
      }
    }
  }
  return repeated;
}

/// Tap k of an axis adds to taps size - 1 - k + r of the result, for each repeat r. Sums are rounded once.
Weight summed_taps(const Weight& filters, const Extents& factors) {
  Extents shape = filters.shape();
  // Pairs of a tap and one that it adds to, both numbered in row-major order.
  std::vector<std::pair<std::int64_t, std::int64_t>> moves = {{0, 0}};
  for (std::size_t axis = 2; axis < shape.size(); ++axis) {
    const std::int64_t size = std::exchange(shape[axis], shape[axis] + factors[axis - 2] - 1);
    for (const auto& [from, to] : std::exchange(moves, {})) {
      for (std::int64_t k = 0; k < size; ++k) {
        for (std::int64_t r = 0; r < factors[axis - 2]; ++r)
          moves.emplace_back(from * size + k, to * shape[axis] + size - 1 - k + r);
      }
    }
  }
  const auto transform = [shape, moves](std::span<const Tensor> operands) {
    // The tuner asks for this again for each phase and layout, so it works in pieces that stay in the cache.
    constexpr std::int64_t piece = 256;
    const Tensor taps = operands[0].dense();
    const DType type = taps.dtype();
    const Tensor sums = Tensor::empty(type, shape);
    const std::int64_t windows = shape[0] * shape[1];
    const std::int64_t before = taps.elements() / windows;
    const std::int64_t after = sums.elements() / windows;
    parallel_for(windows, piece, [&](std::int64_t begin, std::int64_t end) {
      std::vector<float> given(piece * before);
      std::vector<float> summed(piece * after);
      for (std::int64_t first = begin; first < end; first += piece) {
        const std::int64_t count = std::min(piece, end - first);
        convert_elements(type, taps.data_as<std::uint16_t>() + first * before, DType::f32, given.data(),
                         count * before);
        std::ranges::fill(summed, 0.0F);
        for (const auto& [from, to] : moves) {
          for (std::int64_t i = 0; i < count; ++i) summed[i * after + to] += given[i * before + from];
        }
        convert_elements(DType::f32, summed.data(), type, sums.data_as<std::uint16_t>() + first * after,
                         count * after);
      }
    });
    return sums;
  };
  return {text("sum taps {}", factors), {filters}, filters.dtype(), shape, transform};
}

// conv(repeat(x), w) == conv_transposed(x, sums of w's taps), for 16-bit floats
Replacement convolve_before_repeating(Builder& b, Value value) {
  // Each phase of the result is a launch that reads its own weights, so a small layer would lose.
  constexpr std::int64_t most_phases = 16;
  constexpr double fewest_multiplications_per_phase = 1 << 29;
  constexpr std::int64_t fewest_pixels = 256;
  const auto* conv = value.as<op::Conv>();
  if (conv == nullptr || conv->transposed || conv->groups != 1) return std::nullopt;
  const Weight* filters = constant_of(value.input(1));
  const std::optional<Repeated> image = as_repeated(value.input(0));
  if (filters == nullptr || !image || (filters->dtype() != DType::f16 && filters->dtype() != DType::bf16))
    return std::nullopt;

  op::Conv transposed = *conv;
  transposed.transposed = true;
  for (std::size_t i = 0; i < conv->window.size(); ++i) {
    WindowAxis& axis = transposed.window[i];
    if (axis.stride != 1 || axis.dilation != 1 || !axis.pad.is_constant()) return std::nullopt;
    axis = {axis.size + image->factors[i] - 1, image->factors[i], 1, axis.size - 1 - axis.pad, axis.output};
  }
  const std::int64_t phases = product(to_shape(image->factors)).sample();
  const std::int64_t pixels = product(image->shape).sample() / image->shape[1].sample();
  if (phases == 1 || phases > most_phases || pixels < fewest_pixels ||
      static_cast<double>(pixels) * static_cast<double>(filters->elements()) <
          fewest_multiplications_per_phase ||
      largest_magnitude(converted(*filters, DType::f32)) * static_cast<double>(phases) >
          largest_value(filters->dtype())) {
    return std::nullopt;
  }
  return b.emit(std::move(transposed),
                {b.reshape(image->source, image->shape), b.constant(summed_taps(*filters, image->factors))});
}

}  // namespace

Rules upsampling_rules() { return {convolve_before_repeating}; }

}  // namespace ingot::opt
