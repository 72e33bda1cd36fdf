#pragma once

#include <cstdint>
#include <optional>
#include <vector>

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

/// Whether a product is of 16-bit floats, or of 8-bit integers with exact sums.
bool has_narrow_operands(DType operand, DType result);

/// A convolution's pixels as rows, and its channels as columns.
MatrixAxes pixel_axes(int rank);

/// A view of an epilogue's shape as [rows, columns], if it is that in whole vectors of 16 bytes.
std::optional<View> as_rows(const View& view, const MatrixAxes& axes);

/// The number of the epilogue's store that writes just these rows.
std::optional<int> store_of(const Fused& epilogue, const MatrixAxes& axes, const View& rows);

/// Whether an epilogue looks anything up. A generated one's `Inputs` may hold that too.
bool has_lookups(const Fused& epilogue);
/// The views of the other loads that its `Inputs` hold.
std::vector<View> row_inputs(const Fused& epilogue, const MatrixAxes& axes);
/// Whether those that its `Columns` hold are all of constants.
bool has_constant_columns(const Fused& epilogue, const MatrixAxes& axes, const Schedule& schedule);

/// Whether the epilogue loads from a buffer that `earlier` writes. They cannot then share a kernel.
bool loads_from(const Fused& epilogue, const Step& earlier);

bool is_private(const Step& region, int buffer);

}  // namespace ingot::gpu
