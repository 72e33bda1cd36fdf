// TMA tensor maps, tiled and im2col. A map holds an address and sizes, so it is encoded when a request's are
// known, and passed among the kernel's arguments.
#include "targets/cuda/hopper/tma.h"

#include <array>
#include <cstring>

#include "base/check.h"
#include "targets/cuda/api.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::cuda {
namespace {

constexpr int most_axes = 5;

/// A view as the driver wants it, with its fastest axis first.
struct Layout {
  Layout(const View& view, std::uintptr_t buffer, Bindings bindings) {
    const auto bytes = static_cast<std::int64_t>(size_of(view.dtype));
    type = bytes == 1                 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : bytes == 2               ? CU_TENSOR_MAP_DATA_TYPE_UINT16
           : view.dtype == DType::f32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                      : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    address = reinterpret_cast<void*>(buffer + view.offset.evaluate(bindings) * bytes);
    for (int i = 0; i < view.rank(); ++i) {
      const int axis = view.rank() - 1 - i;
      sizes[i] = view.shape[axis].evaluate(bindings);
      if (i > 0) strides[i - 1] = sizes[i] == 1 ? 16 : view.strides[axis].evaluate(bindings) * bytes;
    }
  }

  CUtensorMapDataType type;
  void* address;
  cuuint64_t sizes[most_axes] = {};
  cuuint64_t strides[most_axes - 1] = {};
};

CUtensorMapSwizzle swizzle_for(const View& view, int row_elements) {
  const std::size_t bytes = row_elements * size_of(view.dtype);
  return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                       : CU_TENSOR_MAP_SWIZZLE_32B;
}

/// How far the last window's corner is from the last position.
Dim upper_corner(const WindowAxis& window, const Dim& size) {
  return (window.output - 1) * window.stride - window.pad - (size - 1);
}

}  // namespace

bool is_mappable(const View& view) {
  const auto is_aligned = [&](const Dim& elements) {
    return elements.known_divisor() * size_of(view.dtype) % 16 == 0;
  };
  if ((view.shape.back() != 1 && view.strides.back() != 1) || !is_aligned(view.offset)) return false;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (!gpu::fits_32_bits(view.shape[axis])) return false;
    if (axis + 1 == view.rank() || view.shape[axis] == 1) continue;
    if (!is_aligned(view.strides[axis]) || !decide_less(0, view.strides[axis])) return false;
  }
  return true;
}

gpu::Descriptor tiled_map(const View& view, const std::vector<int>& box) {
  const auto encode = [view, box](std::uintptr_t buffer, Bindings bindings, std::byte* destination) {
    const Layout layout(view, buffer, bindings);
    cuuint32_t box_sizes[most_axes] = {};
    std::copy(box.rbegin(), box.rend(), box_sizes);
    const cuuint32_t steps[most_axes] = {1, 1, 1, 1, 1};
    CUtensorMap map;
    check(api().cuTensorMapEncodeTiled(&map, layout.type, view.rank(), layout.address, layout.sizes,
                                       layout.strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                       swizzle_for(view, box.back()), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describing a tensor");
    std::memcpy(destination, &map, sizeof(map));
  };
  return {view.buffer, encode};
}

bool is_mappable(const std::vector<WindowAxis>& window, const View& view) {
  // The axes share 16 bits for a corner, and as many for a tap's offset.
  const std::int64_t range = std::int64_t{1} << (16 / window.size());
  const auto fits = [&](const Dim& corner) {
    return decide_less(-range / 2 - 1, corner) && decide_less(corner, range / 2);
  };
  constexpr std::int64_t largest_stride = 8;
  for (std::size_t i = 0; i < window.size(); ++i) {
    const WindowAxis& axis = window[i];
    if (axis.stride > largest_stride || (axis.size - 1) * axis.dilation >= range || !fits(-axis.pad) ||
        !fits(upper_corner(axis, view.shape[i + 1]))) {
      return false;
    }
  }
  return true;
}

gpu::Descriptor im2col_map(const View& view, const std::vector<WindowAxis>& window, int pixels,
                           int channels) {
  Shape lower_corners;
  Shape upper_corners;
  std::array<cuuint32_t, most_axes> steps = {1, 1, 1, 1, 1};
  for (std::size_t i = window.size(); i-- > 0;) {
    lower_corners.push_back(-window[i].pad);
    upper_corners.push_back(upper_corner(window[i], view.shape[i + 1]));
    steps[window.size() - i] = static_cast<cuuint32_t>(window[i].stride);
  }
  const auto encode = [=](std::uintptr_t buffer, Bindings bindings, std::byte* destination) {
    const Layout layout(view, buffer, bindings);
    int lower[most_axes - 2] = {};
    int upper[most_axes - 2] = {};
    for (std::size_t i = 0; i < lower_corners.size(); ++i) {
      lower[i] = static_cast<int>(lower_corners[i].evaluate(bindings));
      upper[i] = static_cast<int>(upper_corners[i].evaluate(bindings));
    }
    CUtensorMap map;
    check(api().cuTensorMapEncodeIm2col(
              &map, layout.type, view.rank(), layout.address, layout.sizes, layout.strides, lower, upper,
              channels, pixels, steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(view, channels),
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describing a convolution's input");
    std::memcpy(destination, &map, sizeof(map));
  };
  return {view.buffer, encode};
}

}  // namespace ingot::cuda
