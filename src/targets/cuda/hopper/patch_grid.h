#pragma once

#include <string>

#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::cuda {

/// A convolution of stride 1, cut into patches as kernels/hopper_patch_grid.cuh does.
struct PatchGrid {
  static constexpr int patch_outputs = 64;

  Dim images;
  WindowAxis down;
  WindowAxis across;
  /// The axis of the layers, which a patch has one of.
  WindowAxis deep = {.output = 1};
  /// Of a patch's outputs: 8, or all 64.
  int outputs_across = 8;
  /// Whether `down` runs over the batch, and so is outside the layers in the result.
  bool lines_are_images = false;

  /// The inputs that one patch reads.
  std::int64_t height() const;
  std::int64_t width() const;
  std::int64_t pixels() const { return height() * width(); }
  Dim count() const;
  bool has_layers() const { return deep != WindowAxis{.output = 1}; }
  /// Whether the strides are 1, and a patch reads at most this many inputs along each axis.
  bool has_sides_within(std::int64_t inputs) const;

  /// The kernel's PatchGrid.
  std::string initializer(gpu::KernelWriter& writer) const;
  /// The lines of a kernel's Config that give the patch's shape, the taps and the dilations.
  std::string window_config() const;
};

}  // namespace ingot::cuda
