#pragma once

#include <optional>
#include <span>
#include <vector>

#include "targets/cpu/kernel.h"

namespace ingot::cpu {

/// Which pixels of x [batch, channels, spatial...] each output pixel of a convolution or a pool reads, for
/// one run. Output pixels are numbered in row-major order over the batch and the spatial axes, and so are a
/// window's taps.
class Window {
 public:
  Window(const Frame& frame, const View& x, std::span<const WindowAxis> axes, bool transposed = false);

  struct Axis {
    std::int64_t size = 1;
    std::int64_t stride = 1;
    std::int64_t dilation = 1;
    std::int64_t pad = 0;
    std::int64_t output = 1;
    std::int64_t input = 1;
    /// Elements between neighbouring pixels of x.
    std::int64_t input_stride = 0;
  };

  /// Consecutive output pixels that differ only on the last axis.
  struct Line {
    /// The number of the whole line that it is part of, and where in that it starts.
    std::int64_t number = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  /// The pixels of a line for which a tap lies inside x: `first`, `first + step`, and so on, counted from the
  /// line's.
  struct Reach {
    std::int64_t first = 0;
    std::int64_t step = 1;
    std::int64_t count = 0;
    /// What they read: a row of channels for each.
    Matrix input;
  };

  std::int64_t pixels() const { return pixels_; }
  std::int64_t taps() const { return taps_; }
  const Axis& last_axis() const { return axes_.back(); }

  /// The longest line that starts at `pixel` and ends by `end`.
  Line line(std::int64_t pixel, std::int64_t end) const;
  Reach reach(const Line& line, std::int64_t tap) const;
  /// x as a matrix with a row for each output pixel, if each reads one pixel and those are evenly spaced.
  std::optional<Matrix> as_matrix() const;
  /// Whether the taps along the last axis read one run of memory, given this many channels to a pixel.
  bool has_adjacent_taps(std::int64_t channels) const;

 private:
  std::vector<Axis> axes_;
  bool transposed_;
  /// The rows are the images of the batch.
  Matrix x_;
  std::int64_t pixels_;
  std::int64_t taps_ = 1;
};

}  // namespace ingot::cpu
