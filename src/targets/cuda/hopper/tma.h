#pragma once

#include <vector>

#include "schedule/view.h"
#include "targets/gpu/codegen/kernel.h"

namespace ingot::cuda {

/// Whether TMA can read the view: its last axis has stride 1, it starts on 16 bytes, its other strides are
/// positive multiples of that, and its sizes fit 32 bits. The answer is guarded.
bool is_mappable(const View& view);

/// A TMA tensor map for boxes of a mappable view. `box` has a size for each axis, and its last is 32, 64 or
/// 128 bytes, by which the rows are swizzled. float32 is rounded to tf32 on the way.
gpu::Descriptor tiled_map(const View& view, const std::vector<int>& box);

/// A view of float32 for a map that does not round it.
inline View unrounded(View view) {
  view.dtype = DType::u32;
  return view;
}

/// Whether an im2col map can express the window over a view [images, spatial..., channels], which has one to
/// three spatial axes. The answer is guarded.
bool is_mappable(const std::vector<WindowAxis>& window, const View& view);

/// A TMA im2col map for boxes of `channels` from each of `pixels` consecutive windows of such a view.
gpu::Descriptor im2col_map(const View& view, const std::vector<WindowAxis>& window, int pixels, int channels);

}  // namespace ingot::cuda
