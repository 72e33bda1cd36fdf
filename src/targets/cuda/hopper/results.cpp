// Packs the weights K-major for TMA, and permutes them along N so that wgmma's accumulator layout leaves each
// thread adjacent columns. That is done once, at compile time, and spares the epilogue a transposition.
#include "targets/cuda/hopper/results.h"

#include "base/check.h"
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

View add_packed_weights(Schedule& schedule, const GemmProblem& problem, int run) {
  Weight weights = schedule.weight(problem.weights);
  const std::int64_t columns = round_up(problem.n, 4 * run);
  const std::int64_t channels = problem.chunks() * problem.tile_k();
  if (columns != problem.n || channels != problem.channels) {
    weights = zero_padded(weights.reshaped({problem.n, problem.taps, problem.channels}),
                          {columns, problem.taps, channels});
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
  return gpu::write_epilogue(writer, step.fused, problem.axes, run).source +
         text(R"(struct Results : Epilogue {{
  static constexpr int run = {}, spare_registers = {}, column_bytes = {};
}};
)",
              run, spare_registers, problem.column_bytes);
}

PackedWeights::PackedWeights(Schedule& schedule, const GemmProblem& problem)
    : shared_(std::make_shared<Shared>(Shared{schedule, problem})) {}

View PackedWeights::in_runs_of(int run) const {
  auto& [schedule, problem, by_run] = *shared_;
  if (!by_run.contains(run)) by_run[run] = add_packed_weights(schedule, problem, run);
  return by_run[run];
}

}  // namespace ingot::cuda
