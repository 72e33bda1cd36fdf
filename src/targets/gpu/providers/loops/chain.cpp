// Offers kernels/loops/chain.cuh for one of `chain_regions`. Each chain has blocks of its own, and each
// step's generated code a namespace.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "schedule/chains.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

/// With more, a block might not fit beside the GEMM that runs before it.
constexpr int most_threads = 512;

/// How one step shares out a row.
struct StepWork {
  const Step* step = nullptr;
  int depth = 0;
  Tiling tiling;
  /// The row's tiles or items, and the threads that each takes.
  int each = 0;
  int team = 1;
  /// The threads that the steps before it, at its depth, take for a row.
  int shift = 0;
};

struct ChainWork {
  Dim rows;
  /// By depth.
  std::vector<StepWork> steps;
  /// The most threads that a row can use at once.
  int threads = 0;
  /// The memory latencies that a thread waits through.
  int rounds = 0;

  /// Rows share a block only if they would leave it idle, and the chip is full.
  std::int64_t rows_per_block(Bindings bindings, int block_threads, int sms) const {
    return std::clamp<std::int64_t>(rows.evaluate(bindings) / sms, 1,
                                    std::max(2 * block_threads / threads, 1));
  }
};

StepWork share_out(const Step& step, const Dim& rows, const Chip& chip) {
  StepWork work = {.step = &step};
  const auto per_row = [&](const Dim& count) { return static_cast<int>(count.sample() / rows.sample()); };
  if (step.op) {
    work.each = per_row(product(points_of(step))) / update_width(step);
    return work;
  }
  // A tile must not straddle two rows.
  Fused one_row = step.fused;
  if (!one_row.shape.empty()) one_row.shape[0] = per_row(one_row.shape[0]);
  Tile tile = tile_along_stores(one_row);
  if (step.fused.reduced_rank > 0) std::fill(tile.extents.begin(), tile.extents.end() - 1, 1);
  work.tiling = plain_tiling(step.fused, tile);
  work.each = per_row(work.tiling.rows());
  work.team = static_cast<int>(
      std::min<std::uint64_t>(std::bit_ceil<std::uint64_t>(work.tiling.chunks().sample()), chip.wave_size));
  return work;
}

ChainWork plan_chain(const Step& region, const Chain& chain, const Chip& chip) {
  ChainWork work = {.rows = chain.rows};
  for (std::size_t i = 0; i < chain.steps.size(); ++i) {
    work.steps.push_back(share_out(region.parts[chain.steps[i]], chain.rows, chip));
    work.steps.back().depth = chain.depths[i];
  }
  std::ranges::stable_sort(work.steps, {}, &StepWork::depth);
  std::map<int, int> threads_by_depth;
  for (StepWork& step : work.steps) {
    int& taken = threads_by_depth[step.depth];
    step.shift = static_cast<int>(round_up(taken, chip.wave_size));
    taken = step.shift + step.each * step.team;
  }
  for (const auto& [depth, threads] : threads_by_depth) {
    work.threads = std::max(work.threads, threads);
    work.rounds += static_cast<int>(divide_up(threads, most_threads));
  }
  return work;
}

/// Defines the step's `Work`.
std::string step_source(KernelWriter& writer, const StepWork& work, int threads) {
  if (work.step->op) return update_source(writer, *work.step) + "using Work = Scatter;\n";
  const std::string settings =
      text(R"(  static constexpr int threads = {}, team = {}, unroll = {}, parts = 1;
  static constexpr bool team_is_adjacent = true, held = true;
{}{})",
           threads, work.team, divide_up(work.tiling.chunks().sample(), work.team), accessor("stage", "0"),
           accessor("partials", "static_cast<u64*>(nullptr)"));
  return loop_source(writer, work.step->fused, work.tiling,
                     work.step->fused.reduced_rank > 0 ? settings : "") +
         "using Work = Loop;\n";
}

Kernel chain_kernel(const StepRequest& request, const std::vector<ChainWork>& chains) {
  const int wanted = std::ranges::max(chains, {}, &ChainWork::threads).threads;
  const int threads = std::clamp(static_cast<int>(std::bit_ceil<unsigned>(wanted)), 128, most_threads);
  KernelWriter writer(request.schedule);
  std::string definitions;
  std::string body;
  LateSize blocks = [](Bindings) { return 0; };
  int number = 0;
  for (const ChainWork& chain : chains) {
    const LateSize per_block = [sizes = ChainWork{.rows = chain.rows, .threads = chain.threads}, threads,
                                sms = request.chip.sms](Bindings bindings) {
      return sizes.rows_per_block(bindings, threads, sms);
    };
    const std::string first = writer.argument(blocks);
    blocks = [earlier = blocks, per_block, rows = chain.rows](Bindings bindings) {
      return earlier(bindings) + divide_up(rows.evaluate(bindings), per_block(bindings));
    };
    const std::vector<std::string> sizes = {writer.argument(blocks), writer.argument(per_block),
                                            writer.narrow_argument(chain.rows)};
    body += text(
        "  if (block_id() < {}) {{\n    const loops::ChainRows<{}> rows(block_id() - int({}), int({}), "
        "{});\n",
        sizes[0], threads, first, sizes[1], sizes[2]);
    for (int i = 0; i < std::ssize(chain.steps); ++i) {
      const StepWork& step = chain.steps[i];
      if (step.step->op)
        body +=
            text("    rows.prepare_update<step{}::Work, {}, {}>(args);\n", number + i, step.each, step.shift);
    }
    body += "    pdl_wait();\n";
    int depth = 0;
    for (const StepWork& step : chain.steps) {
      if (std::exchange(depth, step.depth) != step.depth) body += "    sync_block();\n";
      definitions += text("namespace step{} {{\n{}}}\n", number, step_source(writer, step, threads));
      const char* kind = step.step->op                       ? "update"
                         : step.step->fused.reduced_rank > 0 ? "reduction"
                                                             : "pointwise";
      body += text("    rows.{}<step{}::Work, {}, {}>(args);\n", kind, number++, step.each, step.shift);
    }
    body += "    return;\n  }\n";
  }
  // A header that a step names must not first be read inside its namespace.
  const bool has_narrow = definitions.find("kernels/narrow.cuh") != std::string::npos;
  Kernel kernel = writer.finish(
      "chain", text(R"({}#include "kernels/loops/chain.cuh"

{}
INGOT_KERNEL({}, 1) {{
  pdl_launch_dependents();
{}}}
)",
                    has_narrow ? "#include \"kernels/narrow.cuh\"\n" : "", definitions, threads, body));
  kernel.grid = [blocks](Bindings bindings) { return Grid{blocks(bindings), 1, 1}; };
  kernel.threads = threads;
  return kernel;
}

}  // namespace

std::vector<Candidate> chain_candidates(const StepRequest& request) {
  constexpr double round_microseconds = 0.35;
  // It has fewer loads in flight than a step's own kernel, and plainer tiles.
  constexpr double slowness = 1.25;
  const auto chains = std::make_shared<std::vector<ChainWork>>();
  int rounds = 0;
  for (const Chain& chain : chains_of(request.step.parts)) {
    const ChainWork& work = chains->emplace_back(plan_chain(request.step, chain, request.chip));
    if (!fits_32_bits(chain.rows * std::ranges::max(work.steps, {}, &StepWork::each).each)) return {};
    rounds = std::max(rounds, work.rounds);
  }
  if (chains->empty()) return {};
  const auto bytes = static_cast<double>(work_of(request.step, request.schedule.symbols->samples()).bytes);
  const double moving = bytes / request.chip.bytes_per_second * 1e6;
  // Large steps are not worth another kernel's compile.
  if (moving > 4 * launch_microseconds * static_cast<double>(request.step.parts.size() - 1)) return {};
  return {{.name = "chain",
           .microseconds = launch_microseconds + (rounds - 1) * round_microseconds + slowness * moving,
           .build = [request, chains] { return std::vector<Launch>{chain_kernel(request, *chains)}; }}};
}

}  // namespace ingot::gpu
