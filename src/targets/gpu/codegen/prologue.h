#pragma once

#include <string>

#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {

/// Defines, for a loop that computes `image`, whose pixels have 4 or 8 bytes, or a multiple of 16,
///
///     struct Prologue {
///       using Part = ...;  // 16 bytes of a pixel, or all of a shorter one
///       struct Pixel;      // what was loaded for one pixel
///       static Pixel load(const Arguments&, Index number);
///       static void compute(const Arguments&, const Pixel&, Part* parts);
///     };
///
/// Pixels are numbered row-major over the batch, and nothing checks bounds. Loading is apart from computing
/// so that a kernel can do other work meanwhile.
std::string write_prologue(KernelWriter& writer, const Fused& loop, const View& image);

}  // namespace ingot::gpu
