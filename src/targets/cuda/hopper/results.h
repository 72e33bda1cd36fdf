#pragma once

#include <map>
#include <memory>

#include "targets/cuda/hopper/gemm_problem.h"

/// The host's side of kernels/hopper_epilogue.cuh.
namespace ingot::cuda {

/// How many adjacent columns a thread holds, unless it stores bytes and takes twice as many.
constexpr int usual_run = 8;

/// Defines `Results`: the step's epilogue, and how TileEpilogue is to run it.
std::string define_results(gpu::KernelWriter& writer, const Step& step, const GemmProblem& problem, int run,
                           int spare_registers);

/// What the step's extras add to `epilogue_clocks`.
double extras_clocks(const Step& step, int results, int warpgroups);

/// Whether the GEMM reads the step's own K-major matrix, and needs no packed copy.
bool reads_weights_in_place(const GemmProblem& problem);
/// That matrix as [groups of 4 runs, run / 2, 4, 2, K], whose rows are in the order of PackedWeights.
View weights_in_place(const GemmProblem& problem, int run);

/// A problem's weights as the kernels read them: [n, taps * chunks * tile_k], padded with zeros to whole
/// chunks. Each group's columns are padded to a multiple of 4 runs. Within each 4 runs, column run * q + 2j +
/// e is row 8j + 2q + e. Copies share what has been packed.
class PackedWeights {
 public:
  PackedWeights(Schedule& schedule, const GemmProblem& problem);

  View in_runs_of(int run) const;

 private:
  struct Shared {
    Schedule& schedule;
    GemmProblem problem;
    std::map<int, View> by_run;
  };

  std::shared_ptr<Shared> shared_;
};

}  // namespace ingot::cuda
