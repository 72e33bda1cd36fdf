#pragma once

#include "lower/context.h"

namespace ingot::lowering {

/// A window may be longer than its input, but one beyond this as well is a mistake that would run for ages.
constexpr std::int64_t longest_overhanging_window = 1 << 16;

/// A sliding window, as the attributes strides, dilations, pads, auto_pad and ceil_mode describe it.
struct Window {
  std::vector<WindowAxis> axes;
  /// The declared padding at the end of each axis. In ceil_mode the last window may reach past it.
  std::vector<Dim> pads_after;

  Shape outputs() const;
};

/// A list attribute of `count` values, none below `least`, which is also the default.
Extents window_attribute(const Context& c, const char* name, std::size_t count, std::int64_t least);

/// The window of this size over these spatial sizes.
Window window_of(const Context& c, const Shape& input, const Extents& kernel);
/// The window of the attribute kernel_shape over x [batch, channels, spatial...].
Window pool_window(const Context& c, Value x);
/// The convolution of x by w that the node describes.
op::Conv convolution_of(const Context& c, Value x, Value w, DType result);

/// The input position that each output position reads at each tap, as [output, size]. Padding lies outside
/// the input.
Value tap_positions(Builder& b, const WindowAxis& axis);

/// Where every window's taps fall in the flattened spatial axes. Both are [taps, outputs], each row-major.
struct Taps {
  /// Clamped into the input.
  Value positions;
  Value is_inside;
};

Taps taps_of(Builder& b, const Window& window, const Shape& input);

/// The mean of each window of x [batch, channels, spatial...], as AveragePool's attributes describe it.
Value average_pool(const Context& c, Value x);

}  // namespace ingot::lowering
