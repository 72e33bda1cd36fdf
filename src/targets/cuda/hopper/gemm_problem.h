#pragma once

#include <array>
#include <optional>

#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// A matmul or a convolution as the Hopper kernel sees it: rows of inputs, a tap at a time, by constant
/// weights.
struct GemmProblem {
  /// [rows, channels], or with `window`, [images, height, width, channels].
  View inputs;
  std::optional<std::array<WindowAxis, 2>> window;
  /// The constant [columns, ...], whose other axes run over the taps and then the channels.
  View weights;
  gpu::MatrixAxes axes;
  Dim rows;
  std::int64_t columns = 0;
  std::int64_t channels = 0;
  std::int64_t taps = 1;
  /// How much of a row one stage holds.
  int row_bytes = 128;
  /// The shared memory that each warp gets for each column's own values, such as a bias.
  int column_bytes = 0;

  int depth() const { return row_bytes / static_cast<int>(size_of(inputs.dtype)); }
  std::int64_t chunks() const { return (channels + depth() - 1) / depth(); }
  std::int64_t steps() const { return taps * chunks(); }
  int shelf_bytes(int warpgroups, int tile_columns) const {
    return 4 * warpgroups * tile_columns * column_bytes;
  }
};

/// Nothing if the kernel cannot run the step.
std::optional<GemmProblem> matrix_problem(const gpu::StepRequest& request);

}  // namespace ingot::cuda
