#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ingot/options.h"
#include "schedule/schedule.h"
#include "targets/gpu/codegen/kernel.h"
#include "targets/gpu/device/chip.h"

namespace ingot::gpu {

/// What a source of candidates is asked about. All of it outlives the candidates.
struct StepRequest {
  /// `Candidate::build` may add scratch, counters and constants to it. Whatever a chosen candidate's launches
  /// name becomes a temporary of the step.
  Schedule& schedule;
  const Step& step;
  const Chip& chip;
  /// Whether float32 products may round their operands to tf32.
  bool allow_tf32 = false;
};

/// One way to run a step.
struct Candidate {
  /// Unique among the step's candidates and stable, since tuning choices are stored by it: "portable
  /// 128x128x64".
  std::string name;
  KernelFamily family = KernelFamily::portable;
  /// The cost model's time at the sample sizes, launch included. The tuner times the best few of each family,
  /// and without timing takes the best of Ingot's own.
  double microseconds = 0;
  /// The launches, in order, which refer to nothing of the request. Called from one thread, and only for
  /// candidates in contention. It may record guards. An Error drops the candidate.
  std::function<std::vector<Launch>()> build;
  /// Whether the launches also do the step's `extras`.
  bool does_extras = false;
};

/// The name of a region's candidate that leaves its steps as they are.
constexpr std::string_view steps_apart = "steps apart";

/// Candidates for any step but a MatMul, GroupedMatMul, Conv or Attention; at least one. In loops/.
std::vector<Candidate> general_candidates(const StepRequest& request);

/// The portable candidates for a MatMul, GroupedMatMul, Conv or Attention; at least one. In matrix/.
std::vector<Candidate> matrix_candidates(const StepRequest& request);

/// The launches for a canonical loop, such as a copy or a standalone epilogue. In loops/.
std::vector<Launch> loop_launches(const Fused& loop, Schedule& schedule, const Chip& chip);

}  // namespace ingot::gpu
