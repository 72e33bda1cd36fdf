#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "schedule/epilogue_extras.h"
#include "schedule/schedule.h"
#include "targets/gpu/providers/provider.h"

/// Moves norms and rotations into the GEMMs and convolutions around them, as `Step::extras`. Unlike a region,
/// that is settled before the tuner runs, by the cost models. So one step can end a norm and begin the next,
/// and no kernel is compiled for the steps apart.
namespace ingot::gpu {

struct NormFusion {
  Schedule& schedule;
  const Chip& chip;
  const Options& options;
  std::span<const std::shared_ptr<const KernelProvider>> providers;

  StepRequest request_for(const Step& step) const {
    return {schedule, step, chip, options.precision == Precision::tf32};
  }
  /// Every candidate that the options allow for a step, whether or not it does the step's extras.
  std::vector<Candidate> candidates(const Step& step) const;
  bool has_library(const Step& step) const;
};

/// The steps that must stay as they are, since a region with a GEMM may take them. They are found at the
/// first question, which must come before any step moves.
class ReservedSteps {
 public:
  explicit ReservedSteps(const NormFusion& fusion) : fusion_(fusion) {}

  bool contains(int position) const;

 private:
  const NormFusion& fusion_;
  mutable std::optional<std::set<int>> positions_;
};

void fuse_norms(const NormFusion& fusion);

// The passes.
void fold_row_norms(const NormFusion& fusion);
void fuse_head_loops(const NormFusion& fusion);
void hand_over_group_moments(const NormFusion& fusion);

/// Whether the step is a MatMul by one matrix of numbers, or a plain convolution of one group.
bool has_matrix_of_results(const Step& step);
/// For such a step: a view of its epilogue's shape as [rows, columns], and back.
std::optional<View> as_matrix(const Step& step, const View& view);
View as_epilogue_view(const Step& step, const View& matrix);

/// The store, if any, by which such a step fills `matrix` with 16-bit floats, in whole aligned vectors.
std::optional<int> store_of(const Step& step, const View& matrix);

/// The same for any MatMul by one matrix, and any type.
std::optional<int> whole_store_of(const Step& step, const View& matrix);

/// A copy of the step's extras, or empty ones.
EpilogueExtras extras_of(const Step& step);

/// The least among Ingot's own candidates. Infinite if the options allow none.
double modelled_microseconds(const NormFusion& fusion, const Step& step);
/// Whether some candidate does the step with its extras in so long, and no library is likely to be far
/// quicker without them.
bool runs_within(const NormFusion& fusion, const Step& step, double microseconds);

void erase_steps(Schedule& schedule, const std::set<int>& positions);

}  // namespace ingot::gpu
