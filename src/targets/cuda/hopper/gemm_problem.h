#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::cuda {

/// The operands of kernels/hopper_block_scales.cuh.
struct BlockScales {
  View of_rows;
  View of_weights;
  std::int64_t group_columns = 0;
};

/// A matmul or a convolution as a GEMM of inputs [m, K] by constant weights, where K is taps times channels.
struct GemmProblem {
  /// [m, channels], or with `window`, [images, spatial..., channels].
  View inputs;
  std::optional<std::vector<WindowAxis>> window;
  /// The constant [n, ...], whose other axes run over the taps and then the channels.
  View weights;
  gpu::MatrixAxes axes;
  Dim m;
  std::int64_t n = 0;
  std::int64_t channels = 0;
  std::int64_t taps = 1;
  /// `inputs` and `channels` are those of the first group, and `n` counts the columns of them all.
  std::int64_t groups = 1;
  /// How many taps of zeros come before and after each row of the weights' own, where `inputs` has joined
  /// pixels.
  std::array<std::int64_t, 2> zero_taps = {};
  /// The bytes of K in one pipeline stage, which is also the width of the swizzle.
  int row_bytes = 128;
  /// The shared memory that each warp gets for each column's own values, such as a bias.
  int column_bytes = 0;
  std::optional<BlockScales> block_scales;

  std::int64_t group_columns() const { return n / groups; }
  int tile_k() const { return row_bytes / static_cast<int>(size_of(inputs.dtype)); }
  std::int64_t chunks() const { return (channels + tile_k() - 1) / tile_k(); }
  std::int64_t k_tiles() const { return taps * chunks(); }
  int column_cache_bytes(int warpgroups, int tile_n) const { return 4 * warpgroups * tile_n * column_bytes; }
};

/// Nothing if the kernel cannot run the step.
std::optional<GemmProblem> gemm_problem(const gpu::StepRequest& request);
/// The same, with float32 taken as tf32.
std::optional<GemmProblem> gemm_problem(const Step& step, const Schedule& schedule);
/// For a convolution of several groups, which those two refuse.
std::optional<GemmProblem> grouped_problem(const gpu::StepRequest& request);

/// The `Windows` of kernels/hopper_windows.cuh.
std::string windows_text(gpu::KernelWriter& writer, const GemmProblem& problem);
/// A tensor map for one K tile of so many rows.
gpu::Descriptor input_map(const GemmProblem& problem, int rows);

}  // namespace ingot::cuda
