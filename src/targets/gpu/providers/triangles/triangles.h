// The jobs of schedule/blocked.h as launches.
#pragma once

#include <functional>

#include "schedule/blocked.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// An update whose operands have been packed: see kernels/triangles/blocked_results.cuh.
struct PackedUpdate {
  /// [rows, K], with the left and right operands of each matrix in turn.
  View packed;
  /// The elements in the aligned vectors along the result's rows.
  int width = 1;
  /// Gives the text of its `UpdateProblem`.
  std::function<std::string(KernelWriter&)> problem;
  /// The grid for tiles of a given side.
  std::function<Grid(Bindings, int side)> grid;
};

/// A kernel for updates of float32 whose operands are split in two float16.
struct SplitKernel {
  std::string name;
  KernelFamily family = KernelFamily::portable;
  /// The share of the chip's 16-bit arithmetic that it reaches.
  double efficiency = 1;
  std::function<Kernel(const PackedUpdate&)> write;
};

/// The portable candidates for a step that `blocked::takes`.
std::vector<Candidate> triangle_candidates(const StepRequest& request);

/// The candidate that runs the step's updates of long K on `kernel`, if it can have any.
std::vector<Candidate> split_candidates(const StepRequest& request, const SplitKernel& kernel);

/// The portable kernel for an update of `type`, whose operands may be split.
Kernel write_update(const StepRequest& request, DType type, const PackedUpdate& update);

}  // namespace ingot::gpu
