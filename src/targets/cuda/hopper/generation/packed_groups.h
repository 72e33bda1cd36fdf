#pragma once

#include "schedule/schedule.h"

namespace ingot::cuda {

/// The scales and zero points of a product by constant codes, as kernels/generation/hopper_gemv.cuh streams
/// them: bytes [matrices, slabs, groups, bytes]. A slab has 64 columns. For each of its 32 quads of threads,
/// a group has the scales of the quad's two columns, and then any zero points. Zeros fill whole tiles, and
/// whole stages of several groups.
Weight packed_groups(const Schedule& schedule, const Step& step);

}  // namespace ingot::cuda
