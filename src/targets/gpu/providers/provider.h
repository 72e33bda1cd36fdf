#pragma once

#include <memory>

#include "schedule/region.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// A source of kernels: the portable ones, those for one architecture, or a vendor's libraries.
class KernelProvider {
 public:
  virtual ~KernelProvider() = default;

  /// Its ways to run a step, or a region that it has offered. Listing them compiles and loads nothing.
  virtual std::vector<Candidate> candidates(const StepRequest& request) const = 0;
  /// The regions that it may have candidates for. Of two that share a step, the first is considered. A region
  /// is taken only if it beats its steps, each run in its own best way.
  virtual std::vector<Region> regions(const Dataflow& /*flow*/) const { return {}; }
};

/// Has a candidate for every step, on every chip.
std::shared_ptr<const KernelProvider> portable_provider();

/// Whether the step is, or holds, a GEMM, a convolution, attention or a triangular operator.
bool is_matrix_step(const Step& step);

}  // namespace ingot::gpu
