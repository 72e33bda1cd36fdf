// Finds the steps that kernels/conv/staged_gemm.cuh can run, and writes that kernel.
#include "targets/cuda/hopper/conv/staged_gemm.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.h"
#include "targets/cuda/hopper/conv/slab_results.h"
#include "targets/cuda/hopper/conv/staged_tiles.h"
#include "targets/cuda/hopper/results.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/codegen/kernel_text.h"
#include "targets/gpu/providers/conv/channel_mixing.h"
#include "targets/gpu/providers/conv/regions.h"
#include "weights/transforms.h"

namespace ingot::cuda {
namespace {

using Kind = Instruction::Kind;

/// Registers hold all of the second GEMM's sums.
constexpr std::int64_t widest_last = 256;
/// Shared memory holds a tile's inputs while its chunks are computed. A longer K needs all the columns at
/// once.
constexpr std::int64_t most_held_bytes = 1024;
constexpr std::int64_t widest_chunk = 128;

std::int64_t bytes_of(const View& view) {
  return product(view.shape).sample() * static_cast<std::int64_t>(size_of(view.dtype));
}

bool has_short_k(const GemmProblem& gemm) { return gemm.k_tiles() * gemm.row_bytes <= most_held_bytes; }

std::optional<View> as_staged(const View& view, const gpu::MatrixAxes& axes) {
  const std::optional<View> rows = size_of(view.dtype) <= 2 ? gpu::as_rows(view, axes) : std::nullopt;
  return rows && is_mappable(*rows) ? rows : std::nullopt;
}

/// `next` is the second GEMM, or null.
std::optional<StagedProblem> problem_of(const Step& step, const Step* next, const Schedule& schedule) {
  const std::optional<GemmProblem> gemm = as_plain_gemm(step, schedule);
  if (!gemm || step.fused.stores.empty()) return std::nullopt;
  StagedProblem problem = {.epilogue = &step.fused, .gemm = *gemm, .keeping = {.store = 0}};
  if (next != nullptr) {
    problem.last_epilogue = &next->fused;
    problem.last = as_plain_gemm(*next, schedule);
    if (!problem.last || problem.last->window || problem.last->n > widest_last ||
        gpu::loads_from(next->fused, step) || (!has_short_k(*gemm) && gemm->n > widest_chunk)) {
      return std::nullopt;
    }
    problem.keeping.store = gpu::store_of(step.fused, gemm->axes, problem.last->inputs).value_or(-1);
    if (problem.keeping.store < 0) return std::nullopt;
  } else if (!has_short_k(*gemm) && !std::holds_alternative<op::Conv>(*step.op)) {
    return std::nullopt;
  }
  const std::optional<View> results = as_staged(step.fused.stores[problem.keeping.store].view, gemm->axes);
  if (!results) return std::nullopt;
  problem.results = *results;
  const std::vector<View> inputs = gpu::row_inputs(step.fused, gemm->axes);
  if (inputs.size() == 1 && !gpu::has_lookups(step.fused) &&
      size_of(inputs[0].dtype) == size_of(results->dtype))
    problem.residuals = as_staged(inputs[0], gemm->axes);
  return next != nullptr || inputs.empty() || problem.residuals ? std::optional(problem) : std::nullopt;
}

/// Whether the first epilogue must be kept from rows and columns that do not exist.
bool needs_guards(const StagedProblem& problem, const StagedTiling& tiling) {
  const auto is_pure = [](const Instruction& instruction) {
    const bool divides =
        instruction.kind == Kind::map && (instruction.fn == Fn::div || instruction.fn == Fn::rem);
    return instruction.kind != Kind::watch && instruction.kind != Kind::check_index &&
           !(divides && !is_float(instruction.dtype)) &&
           (instruction.kind != Kind::load || reads_of(instruction).empty());
  };
  return problem.gemm.n % tiling.tile_n != 0 || problem.epilogue->stores.size() > 1 ||
         !std::ranges::all_of(problem.epilogue->instructions, is_pure);
}

/// The second GEMM with its K in the order of the fragments that a panel makes: word w of thread q's run is
/// word q of four.
GemmProblem with_fragment_order(GemmProblem last, int panel_bytes, Schedule& schedule) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(last.weights.dtype));
  const std::int64_t word = 4 / element_bytes;
  const std::int64_t panel = panel_bytes / element_bytes;
  const std::int64_t k = round_up(last.channels, panel);
  const Weight padded =
      zero_padded(schedule.weight(last.weights).reshaped({last.n, last.channels}), {last.n, k});
  const Weight ordered =
      padded.strided({last.n, k / panel, panel / 4 / word, 4, word}, {k, panel, word, panel / 4, 1});
  last.weights = reshaped(schedule.add_constant(ordered), {last.n, k}).value();
  last.channels = k;
  last.row_bytes = panel_bytes;
  return last;
}

gpu::Kernel write_kernel(const gpu::StepRequest& request, const StagedProblem& problem,
                         const StagedTiling& tiling, const PackedWeights& packed) {
  Schedule& schedule = request.schedule;
  const GemmProblem& gemm = problem.gemm;
  gpu::KernelWriter writer(schedule);
  const int panel_columns = tiling.panel_bytes / problem.kept_bytes();
  std::string source =
      gpu::write_epilogue(writer, *problem.epilogue, gemm.axes, usual_run, "First", problem.keeping).source;
  source += define_wgmma("Wgmma", {gemm.inputs.dtype, gemm.weights.dtype, tiling.tile_n});

  const std::string inputs = writer.descriptor(input_map(gemm, tiling.tile_m()));
  const auto panel_map = [&](const View& rows) {
    return writer.descriptor(tiled_map(rows, {16, panel_columns}));
  };
  std::vector<std::string> maps = {
      inputs,
      writer.descriptor(tiled_map(packed.in_runs_of(panel_columns / 4), {tiling.tile_n, gemm.tile_k()})),
      inputs, problem.residuals ? panel_map(*problem.residuals) : inputs,
      problem.stages_result ? panel_map(problem.results) : inputs};
  bool has_constant_columns = gpu::has_constant_columns(*problem.epilogue, gemm.axes, schedule);
  int last_entry_bytes = 0;
  if (problem.last) {
    const GemmProblem last = with_fragment_order(*problem.last, tiling.panel_bytes, schedule);
    const gpu::EpilogueCode code =
        gpu::write_epilogue(writer, *problem.last_epilogue, last.axes, problem.last_run(), "Last");
    source +=
        code.source + define_wgmma("LastWgmma", {last.inputs.dtype, last.weights.dtype, problem.last_n(),
                                                 /*from_registers=*/true, /*k_major=*/true});
    maps[2] = writer.descriptor(tiled_map(PackedWeights(schedule, last).in_runs_of(problem.last_run()),
                                          {problem.last_n(), panel_columns}));
    has_constant_columns &= gpu::has_constant_columns(*problem.last_epilogue, last.axes, schedule);
    last_entry_bytes = column_entry_bytes(*problem.last_epilogue, last.axes, code.width);
  }
  const int entry_bytes = column_entry_bytes(*problem.epilogue, gemm.axes, usual_run);
  source += gpu::struct_text("Config", {{"warpgroups", tiling.warpgroups},
                                        {"tile_n", tiling.tile_n},
                                        {"is_one_chunk", problem.last && tiling.chunks_per_block == 1},
                                        {"row_bytes", gemm.row_bytes},
                                        {"element_bytes", static_cast<int>(size_of(gemm.inputs.dtype))},
                                        {"im2col", gemm.window.has_value()},
                                        {"Kept", problem.results.dtype},
                                        {"panel_bytes", tiling.panel_bytes},
                                        {"stages_input", problem.residuals.has_value()},
                                        {"stages_result", problem.stages_result},
                                        {"last_n", problem.last_n()},
                                        {"last_run", problem.last_run()},
                                        {"entry_bytes", entry_bytes},
                                        {"last_entry_bytes", problem.last ? last_entry_bytes : entry_bytes},
                                        {"has_constant_columns", has_constant_columns},
                                        {"is_guarded", needs_guards(problem, tiling)},
                                        {"producer_registers", tiling.registers.producer},
                                        {"consumer_registers", tiling.registers.consumer}});

  const Dim m_tiles = ceil_div(gemm.m, tiling.tile_m());
  Shape sizes = {gemm.m,         gemm.n,  problem.last ? problem.last->n : 0,
                 gemm.k_tiles(), m_tiles, tiling.chunks_per_block};
  int offset = 0;
  for (const StagedTiling::Buffers& buffers :
       {tiling.inputs, tiling.weights, tiling.last_weights, tiling.staging})
    sizes.insert(sizes.end(), {std::exchange(offset, offset + buffers.bytes * buffers.count), buffers.count});
  sizes.insert(sizes.end(), {offset, offset + tiling.column_bytes,
                             offset + tiling.column_bytes + tiling.last_column_bytes});
  std::vector<std::string> members;
  for (const Dim& size : sizes) members.push_back(writer.narrow_argument(size));
  members.push_back(writer.divisor(tiling.slices));
  members.push_back(writer.backwards());
  members.push_back(tiling.blocks == 1 ? writer.later_weights(packed.in_runs_of(panel_columns / 4)) : "{}");
  const std::string windows = windows_text(writer, gemm);

  // A second GEMM that is absent is never run, so the first can stand for it.
  gpu::Kernel kernel =
      writer.finish("hopper_staged", text(R"(#include "kernels/conv/staged_gemm.cuh"
{}
INGOT_KERNEL({}, {}) {{
  const auto windows = {};
  StagedGemm<Config, Wgmma, First, {}>(args, {{{}}},
      {{{}}}).run(windows);
}}
)",
                                          source, tiling.registers.threads, tiling.blocks, windows,
                                          problem.last ? "LastWgmma, Last" : "Wgmma, First",
                                          join(members, ",\n      "), join(maps)));
  kernel.grid = [m_tiles, slices = tiling.slices,
                 most = std::int64_t{request.chip.sms} * tiling.blocks / tiling.slices](Bindings bindings) {
    return gpu::Grid{std::min(m_tiles.evaluate(bindings), most) * slices, 1, 1};
  };
  kernel.threads = tiling.registers.threads;
  kernel.shared_bytes = tiling.shared_bytes();
  return kernel;
}

}  // namespace

std::vector<Region> staged_gemm_regions(const Dataflow& flow) {
  const Schedule& schedule = flow.schedule();
  // The tensors around a depthwise convolution are the wide ones, so its region keeps more on the chip.
  std::set<int> separable;
  for (const Region& region : gpu::separable_regions(flow))
    separable.insert(region.steps.begin(), region.steps.end());
  std::vector<Region> regions;
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const Step& step = schedule.steps[i];
    if (!step.op || step.inputs.empty() || separable.contains(i)) continue;
    for (const int writer : flow.writers(step.inputs[0].buffer)) {
      if (writer < i && !separable.contains(writer) && problem_of(schedule.steps[writer], &step, schedule))
        regions.push_back({{writer, i}});
    }
  }
  std::ranges::stable_sort(regions, std::greater(), [&](const Region& region) {
    return bytes_of(schedule.steps[region.steps[1]].inputs[0]);
  });
  return regions;
}

std::vector<gpu::Candidate> staged_gemm_candidates(const gpu::StepRequest& request) {
  const std::vector<Step>& parts = request.step.parts;
  if (parts.size() > 2) return {};
  std::optional<StagedProblem> found = parts.empty() ? problem_of(request.step, nullptr, request.schedule)
                                                     : problem_of(parts[0], &parts[1], request.schedule);
  if (!found) return {};
  found->stages_result = !gpu::is_private(request.step, found->results.buffer);
  const auto problem = std::make_shared<const StagedProblem>(*std::move(found));
  const PackedWeights weights(request.schedule, problem->gemm);
  std::vector<gpu::Candidate> candidates;
  for (const StagedTiling& tiling : staged_tilings(*problem, request)) {
    candidates.push_back(
        {tiling.name(), KernelFamily::native, tiling.microseconds, [request, problem, tiling, weights] {
           return std::vector<gpu::Launch>{write_kernel(request, *problem, tiling, weights)};
         }});
  }
  return candidates;
}

}  // namespace ingot::cuda
