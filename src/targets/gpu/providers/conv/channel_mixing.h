#pragma once

#include <cstdint>
#include <optional>

#include "schedule/region.h"
#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// A step that multiplies each row by one constant matrix: a 1 by 1 convolution, or a MatMul by weights.
struct ChannelMixing {
  /// [m, k], in whole vectors of 16 bytes.
  View rows;
  /// The constant [n, k].
  View weights;
  MatrixAxes axes;
  std::int64_t n = 0;
  std::int64_t k = 0;

  /// Nothing for any other step, or unless its operands are 16-bit floats or 8-bit integers.
  static std::optional<ChannelMixing> of(const Step& step, const Schedule& schedule);
};

/// A convolution's pixels as rows, and its channels as columns.
MatrixAxes pixel_axes(int rank);

/// A view of an epilogue's shape as [rows, columns], if it is that in whole vectors of 16 bytes.
std::optional<View> as_rows(const View& view, const MatrixAxes& axes);

/// The number of the epilogue's store that writes just these rows.
std::optional<int> store_of(const Fused& epilogue, const MatrixAxes& axes, const View& rows);

/// Whether the epilogue loads from a buffer that `earlier` writes. They cannot then share a kernel.
bool loads_from(const Fused& epilogue, const Step& earlier);

bool is_private(const Step& region, int buffer);

/// Adds weights [blocks, n, k] as fragments for kernels/conv/fragments.cuh, padded with zeros to whole groups
/// of 4 runs and whole steps: [blocks, steps of K, n / 8, fragment]. With `step_bytes` 32 a fragment has 8
/// bytes for each lane, to meet an A from ldmatrix. With 64 it is four of the matrices that ldmatrix and
/// wgmma read, to meet an A of which each lane has 16 adjacent bytes.
View add_fragments(Schedule& schedule, const Weight& weights, int run, int step_bytes);

/// [n, k] as [blocks, block_n, k], padded with zeros.
Weight in_blocks(const Weight& weights, std::int64_t block_n);

}  // namespace ingot::gpu
