#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/ops.h"

namespace ingot {

/// A strided window on one of a schedule's buffers: element (i, j, ...) is at offset + i * strides[0] + ...,
/// counted in elements. Strides may be zero or negative, and mean nothing on an axis of size 1.
struct View {
  int buffer = -1;
  DType dtype = DType::f32;
  Shape shape;
  std::vector<Dim> strides;
  Dim offset;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const View&) const = default;
};

/// Axes from the one that varies slowest in memory to the fastest.
using AxisOrder = std::vector<int>;

AxisOrder row_major_order(int rank);
/// For [batch, channels, spatial...].
AxisOrder channels_last_order(int rank);
/// The order of a view's strides at the samples. Axes that do not move in memory keep their places.
AxisOrder order_of(const View& view);

/// A view without gaps of a whole buffer.
View dense_view(int buffer, const TensorType& type, const AxisOrder& order);
View dense_view(int buffer, const TensorType& type);
/// Whether the view has no gaps when walked in `order`. Its offset may be any.
bool is_dense(const View& view, const AxisOrder& order);
bool is_dense(const View& view);

View transposed(const View& view, std::span<const int> permutation);
/// Nothing if no strides can express the new shape.
std::optional<View> reshaped(const View& view, const Shape& shape);
/// Applies a Reshape, Transpose, Broadcast or Slice. Only a Reshape can fail.
std::optional<View> apply_view(const View& view, const Op& op);

/// How many elements the view reads: its size without the axes that it repeats.
Dim distinct_elements(const View& view);

/// The largest power of two, up to `limit`, such that the view can be read along `axis` in vectors of that
/// many elements, each adjacent in memory and aligned to its size, for every request. Buffers are aligned to
/// 16 bytes.
int vector_width(const View& view, int axis, int limit);

/// Rewrites views of one shape with the fewest axes: within each run of consecutive axes that `group_sizes`
/// counts off, it drops those of size 1 and merges neighbours that every view walks as one. Returns the runs'
/// new lengths.
std::vector<int> merge_axes(Shape& shape, std::span<View* const> views, const std::vector<int>& group_sizes);

std::string to_string(const View& view);

}  // namespace ingot
