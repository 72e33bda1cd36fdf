// Packs the weights K-major for TMA, and permutes them along N so that wgmma's accumulator layout leaves each
// thread adjacent columns, which spares the epilogue a transposition. A large matrix is permuted by its
// tensor map instead, so that it keeps the layout which every other kernel reads.
#include "targets/cuda/hopper/results.h"

#include "base/check.h"
#include "schedule/epilogue_extras.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/gpu/providers/norms/extras.h"
#include "weights/transforms.h"

namespace ingot::cuda {
namespace {

/// Splits the leading axis, of whole groups of 4 runs, into four axes that list its columns as wgmma wants.
template <class Sizes>
void split_columns(Sizes& shape, Sizes& strides, std::int64_t columns, int run) {
  const auto column = strides[0];
  shape.insert(shape.erase(shape.begin()), {columns / (4 * run), run / 2, 4, 2});
  strides.insert(strides.erase(strides.begin()), {column * (4 * run), column * 2, column * run, column});
}

/// Zeros can be added only at an axis's end, so each count is added there, and the axis is then mirrored.
Weight with_zero_taps(Weight weights, const std::array<std::int64_t, 2>& counts) {
  if (counts[0] + counts[1] == 0) return weights;
  const int across = weights.rank() - 2;
  for (const std::int64_t count : {counts[1], counts[0]}) {
    Extents shape = weights.shape();
    shape[across] += count;
    weights = zero_padded(weights, shape);
    Extents strides = weights.strides();
    const std::int64_t last = (shape[across] - 1) * strides[across];
    strides[across] = -strides[across];
    weights = weights.strided(shape, strides, last);
  }
  return weights.dense();
}

View add_packed_weights(Schedule& schedule, const GemmProblem& problem, int run) {
  Weight weights = with_zero_taps(schedule.weight(problem.weights), problem.zero_taps);
  const std::int64_t group_columns = round_up(problem.group_columns(), 4 * run);
  const std::int64_t columns = problem.groups * group_columns;
  const std::int64_t channels = problem.chunks() * problem.tile_k();
  if (columns != problem.n || channels != problem.channels) {
    weights = weights.reshaped({problem.groups, problem.group_columns(), problem.taps, problem.channels});
    weights = zero_padded(weights, {problem.groups, group_columns, problem.taps, channels})
                  .reshaped({columns, problem.taps, channels});
  }
  Extents shape = weights.shape();
  Extents strides = weights.strides();
  split_columns(shape, strides, columns, run);
  return reshaped(schedule.add_constant(weights.strided(shape, strides)), {columns, problem.taps * channels})
      .value();
}

}  // namespace

std::string define_results(gpu::KernelWriter& writer, const Step& step, const GemmProblem& problem, int run,
                           int spare_registers) {
  return gpu::write_epilogue_and_extras(writer, step, problem.axes, run).source +
         text(R"(struct Results : Epilogue {{
  static constexpr int run = {}, spare_registers = {}, column_bytes = {};
}};
)",
              run, spare_registers, problem.column_bytes);
}

double extras_clocks(const Step& step, int results, int warpgroups) {
  if (!step.extras) return 0;
  constexpr double load_clocks = 600;
  const EpilogueExtras& extras = *step.extras;
  double clocks = extras.norm ? load_clocks / 3 : 0;
  if (extras.row_moments || extras.group_moments) clocks += 4 * epilogue_clocks({}, results, warpgroups);
  for (const HeadLoop& heads : extras.head_loops) {
    const double share = static_cast<double>(heads.heads * extras.head_size) /
                         static_cast<double>(step.fused.shape.back().sample());
    // A thread waits for its tables about once in 64 results. Three warpgroups leave it too few registers.
    const double waits = results / (128.0 * warpgroups) / 64 * (warpgroups > 2 ? 3 : 1);
    clocks += share * (epilogue_clocks(heads.loop, results, warpgroups) / 2 + waits * load_clocks);
  }
  return clocks;
}

bool reads_weights_in_place(const GemmProblem& problem) {
  // A second copy of a smaller one costs little.
  constexpr std::int64_t large_weight_bytes = 1 << 20;
  const View& weights = problem.weights;
  return weights.rank() == 2 && problem.n % (4 * usual_run) == 0 && is_mappable(weights) &&
         problem.n * problem.channels * static_cast<std::int64_t>(size_of(weights.dtype)) >=
             large_weight_bytes;
}

View weights_in_place(const GemmProblem& problem, int run) {
  View view = problem.weights;
  split_columns(view.shape, view.strides, problem.n, run);
  return view;
}

PackedWeights::PackedWeights(Schedule& schedule, const GemmProblem& problem)
    : shared_(std::make_shared<Shared>(Shared{schedule, problem})) {}

View PackedWeights::in_runs_of(int run) const {
  auto& [schedule, problem, by_run] = *shared_;
  if (!by_run.contains(run)) by_run[run] = add_packed_weights(schedule, problem, run);
  return by_run[run];
}

}  // namespace ingot::cuda
