#include "schedule/view.h"

#include <algorithm>
#include <numeric>

#include "base/check.h"

namespace ingot {

AxisOrder row_major_order(int rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

AxisOrder channels_last_order(int rank) {
  AxisOrder order = row_major_order(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

AxisOrder order_of(const View& view) {
  AxisOrder order = row_major_order(view.rank());
  std::vector<int> places;
  for (const int axis : order) {
    if (view.shape[axis] != 1 && view.strides[axis] != 0) places.push_back(axis);
  }
  std::vector<int> moving = places;
  std::ranges::stable_sort(moving, std::greater(),
                           [&](int axis) { return std::abs(view.strides[axis].sample()); });
  for (std::size_t i = 0; i < places.size(); ++i) order[places[i]] = moving[i];
  return order;
}

View dense_view(int buffer, const TensorType& type, const AxisOrder& order) {
  View view{buffer, type.dtype, type.shape, std::vector<Dim>(type.shape.size()), 0};
  Dim stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    view.strides[*axis] = stride;
    stride *= type.shape[*axis];
  }
  return view;
}

View dense_view(int buffer, const TensorType& type) {
  return dense_view(buffer, type, row_major_order(type.rank()));
}

bool is_dense(const View& view, const AxisOrder& order) {
  const View dense = dense_view(view.buffer, {view.dtype, view.shape}, order);
  return std::ranges::all_of(
      order, [&](int axis) { return view.shape[axis] == 1 || view.strides[axis] == dense.strides[axis]; });
}

bool is_dense(const View& view) { return is_dense(view, row_major_order(view.rank())); }

View transposed(const View& view, std::span<const int> permutation) {
  View result = view;
  for (std::size_t i = 0; i < permutation.size(); ++i) {
    result.shape[i] = view.shape[permutation[i]];
    result.strides[i] = view.strides[permutation[i]];
  }
  return result;
}

std::optional<View> reshaped(const View& view, const Shape& shape) {
  // Each run of axes that the view walks as one can be split in any way, and nothing else can be merged.
  View runs = view;
  Shape run_sizes = view.shape;
  View* const views[] = {&runs};
  int run = merge_axes(run_sizes, views, {view.rank()})[0] - 1;

  View result{view.buffer, view.dtype, shape, std::vector<Dim>(shape.size()), view.offset};
  Dim covered = 1;
  for (int axis = result.rank() - 1; axis >= 0; --axis) {
    if (run < 0) {
      if (!decide_equal(shape[axis], 1)) return std::nullopt;
      continue;
    }
    result.strides[axis] = runs.strides[run] * covered;
    covered *= shape[axis];
    if (covered == run_sizes[run]) {
      covered = 1;
      --run;
    }
  }
  // The element counts are guarded to be equal, so the outermost run ends with the shape even where that is
  // not visible in the two expressions.
  if (run > 0) return std::nullopt;
  return result;
}

std::optional<View> apply_view(const View& view, const Op& op) {
  if (const auto* reshape = std::get_if<op::Reshape>(&op)) return reshaped(view, reshape->shape);
  if (const auto* transpose = std::get_if<op::Transpose>(&op))
    return transposed(view, transpose->permutation);
  View result = view;
  if (const auto* slice = std::get_if<op::Slice>(&op)) {
    result.shape = slice->shape;
    for (int axis = 0; axis < view.rank(); ++axis) {
      result.offset += slice->starts[axis] * view.strides[axis];
      result.strides[axis] *= slice->steps[axis];
    }
    return result;
  }
  result.shape = std::get<op::Broadcast>(op).shape;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == 1 || view.shape[axis].sample() != result.shape[axis].sample())
      result.strides[axis] = 0;
  }
  return result;
}

Dim distinct_elements(const View& view) {
  Dim count = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] != 0) count *= view.shape[axis];
  }
  return count;
}

int vector_width(const View& view, int axis, int limit) {
  constexpr std::int64_t buffer_alignment = 16;
  if (view.strides[axis] != 1) return 1;
  std::int64_t divisor = std::gcd(view.shape[axis].known_divisor(), view.offset.known_divisor());
  for (int other = 0; other < view.rank(); ++other) {
    if (other != axis && view.shape[other] != 1)
      divisor = std::gcd(divisor, view.strides[other].known_divisor());
  }
  const std::int64_t most = std::min<std::int64_t>(limit, buffer_alignment / size_of(view.dtype));
  int width = 1;
  while (width * 2 <= most && divisor % (width * 2) == 0) width *= 2;
  return width;
}

std::vector<int> merge_axes(Shape& shape, std::span<View* const> views, const std::vector<int>& group_sizes) {
  std::vector<int> lengths;
  int kept = 0;
  int axis = 0;
  for (const int group_size : group_sizes) {
    const int group_start = kept;
    for (const int end = axis + group_size; axis < end; ++axis) {
      if (shape[axis] == 1) continue;
      const bool merges = kept > group_start && std::ranges::all_of(views, [&](const View* view) {
                            return view->strides[kept - 1] == view->strides[axis] * shape[axis];
                          });
      if (!merges) ++kept;
      shape[kept - 1] = merges ? shape[kept - 1] * shape[axis] : shape[axis];
      for (View* view : views) view->strides[kept - 1] = view->strides[axis];
    }
    lengths.push_back(kept - group_start);
  }
  shape.resize(kept);
  for (View* view : views) {
    view->strides.resize(kept);
    view->shape = shape;
  }
  return lengths;
}

std::string to_string(const View& view) {
  return text("@{}+{} {}{} strides {}", view.buffer, view.offset, view.dtype, view.shape, view.strides);
}

}  // namespace ingot
