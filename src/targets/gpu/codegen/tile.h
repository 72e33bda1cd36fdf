#pragma once

#include <vector>

#include "schedule/fused.h"

namespace ingot::gpu {

/// The box of a loop's points that one thread covers at a time. Its points are numbered in row-major order,
/// and each extent divides the loop's size on that axis.
struct Tile {
  std::vector<int> extents;

  int points() const { return step(-1); }
  /// How far apart the numbers of neighbours along `axis` are.
  int step(int axis) const;
  int coordinate(int point, int axis) const { return point / step(axis) % extents[axis]; }
};

/// How a tile's elements move to or from memory: see `Points` in kernels/loops/points.cuh.
struct Access {
  int width = 1;
  int step = 1;
};

/// For each axis of a loop, whether something changes along it.
using AxisFlags = std::vector<bool>;

AxisFlags moving_axes(const View& view);
/// The axes that each instruction's value changes along.
std::vector<AxisFlags> varying_axes(const Fused& fused);

/// Whether each instruction's value depends on memory or an operator's result, and not on places alone.
std::vector<bool> following_data(const Fused& fused);

/// The widest aligned vectors that cover the view's elements in every tile. No vector runs along a `barred`
/// axis, and they stay aligned when the view moves by any multiple of `shift`.
Access widest_access(const View& view, const Tile& tile, const AxisFlags& barred, const Dim& shift);

}  // namespace ingot::gpu
