#pragma once

#include <functional>
#include <vector>

#include "targets/gpu/codegen/epilogue.h"
#include "targets/gpu/providers/provider.h"

/// The host's side of kernels/norms/extras.cuh: what a kernel's provider needs to do `Step::extras`.
namespace ingot::gpu {

/// The provider's candidates for a step that has extras.
std::vector<Candidate> candidates_with_extras(const StepRequest& request, const KernelProvider& provider);

/// Whether tiles of so many columns can do the step's extras, as far as their columns decide that.
bool has_room_for_extras(const Step& step, int tile_n);

/// As `write_epilogue`, with a member of `Epilogue` for each of the step's extras.
EpilogueCode write_epilogue_and_extras(KernelWriter& writer, const Step& step, const MatrixAxes& axes,
                                       int widest);

/// How many runs of `rows` rows one image may meet, if the step leaves a GroupNorm's statistics.
Dim blocks_in_an_image(const Step& step, int rows);

/// The kernel that `write` gives, and any launches that finish its extras. For a GroupNorm, it leaves sums in
/// so many `slots` for each image.
std::vector<Launch> launches_with_extras(const StepRequest& request, const Dim& slots,
                                         const std::function<Kernel(const StepRequest&)>& write);

}  // namespace ingot::gpu
