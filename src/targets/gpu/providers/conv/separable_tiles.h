#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/ops.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/device/chip.h"
#include "targets/gpu/providers/conv/fragments.h"

namespace ingot::gpu {

/// What the tiling of kernels/conv/separable.cuh depends on.
struct SeparableSizes {
  /// The depthwise convolution's input, [images, channels, height, width], and its window.
  Shape image;
  WindowAxis down;
  WindowAxis across;
  SlabMma mma;
  /// Of an element of the expansion's input, the depthwise convolution's and the projection's.
  int x_bytes = 2;
  int wide_bytes = 2;
  int narrow_bytes = 2;
  /// The channels before the expansion and after the projection, or 0 where there is none.
  std::int64_t k = 0;
  std::int64_t n = 0;
  bool has_sums = false;
  /// For each point of the first two epilogues.
  double expand_instructions = 0;
  double depthwise_instructions = 0;
  /// The least memory traffic.
  double bytes = 0;
};

/// One way to run that kernel, whose Config has the same names.
struct SeparableTiling {
  const SeparableSizes* sizes = nullptr;
  int chunk = 0;
  int sub_width = 0;
  int sub_height = 0;
  int subs_across = 0;
  int subs_down = 0;
  int chunks_per_block = 0;

  int threads() const;
  int width() const { return subs_across * sub_width; }
  int height() const { return subs_down * sub_height; }
  Dim tiles_across() const { return ceil_div(sizes->across.output, width()); }
  Dim tiles_down() const { return ceil_div(sizes->down.output, height()); }
  /// The blocks that share a tile's channels.
  std::int64_t slices() const;
  /// A thread's adjacent columns of the projection, and the most that it stores of the expansion at once.
  int project_run() const;
  int expand_width() const;

  int shared_bytes() const;
  /// On one SM; 0 if it does not fit.
  int blocks(const Chip& chip) const;
  double microseconds(const Chip& chip) const;
  std::string name() const;
  /// All of the kernel's Config but its types and `sums`.
  std::vector<Setting> settings() const;
};

/// The most promising few. They refer to `sizes`.
std::vector<SeparableTiling> separable_tilings(const SeparableSizes& sizes, const Chip& chip);

}  // namespace ingot::gpu
