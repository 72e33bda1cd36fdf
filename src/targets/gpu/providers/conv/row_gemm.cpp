// Offers kernels/conv/row_gemm.cuh. A prologue is written as an epilogue that reads no result, and a GEMM
// alone gets a prologue that only loads.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "schedule/prologues.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/conv/channel_mixing.h"
#include "targets/gpu/providers/conv/fragments.h"
#include "targets/gpu/providers/conv/regions.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// Registers hold a tile's inputs to the first GEMM, and its accumulators for the last.
constexpr std::int64_t most_input_bytes = 256;
constexpr std::int64_t widest_tile = 128;
/// Each N tile runs the prologue again.
constexpr std::int64_t most_columns = 256;
/// With fewer rows, loading the weights takes longer than using them.
constexpr std::int64_t fewest_rows = 1024;
constexpr int most_threads = 512;

struct Problem {
  std::optional<ChannelMixing> first;
  /// What makes the last GEMM's input, in its store `keeping.store`.
  Fused middle;
  MatrixAxes middle_axes;
  Keeping keeping;
  ChannelMixing last;
  RowGemmMma mma;
  SlabMma slab;
};

std::int64_t row_bytes_of(const ChannelMixing& mixing) {
  return mixing.k * static_cast<std::int64_t>(size_of(mixing.rows.dtype));
}

std::optional<ChannelMixing> as_narrow(const Step& step, const Schedule& schedule) {
  const std::optional<ChannelMixing> mixing = ChannelMixing::of(step, schedule);
  return mixing && mixing->n <= most_columns && mixing->rows.shape[0].sample() >= fewest_rows ? mixing
                                                                                              : std::nullopt;
}

/// Whether the loop has the channels as its last axis, and reads along them.
bool runs_along_channels(const Fused& loop, std::int64_t channels) {
  return loop.shape.size() > 1 && loop.shape.back() == channels &&
         std::ranges::all_of(loop.instructions, [](const Instruction& instruction) {
           return instruction.kind != Instruction::Kind::load ||
                  (instruction.guard < 0 &&
                   (instruction.view.strides.back() == 0 || instruction.view.strides.back() == 1));
         });
}

/// `source` is the step that makes the input of `step`, or null if that is to be loaded.
std::optional<Problem> problem_of(const Step* source, const Step& step, const Schedule& schedule) {
  const std::optional<ChannelMixing> last = as_narrow(step, schedule);
  if (!last || (source != nullptr && loads_from(step.fused, *source))) return std::nullopt;
  Problem problem{.keeping = {.store = 0}, .last = *last};
  if (source == nullptr) {
    problem.middle = {
        .shape = last->rows.shape,
        .instructions = {{.kind = Instruction::Kind::load, .dtype = last->rows.dtype, .view = last->rows}},
        .stores = {{.value = 0, .view = last->rows}}};
  } else {
    problem.middle = source->fused;
  }
  if (source == nullptr || !source->op) {
    if (!runs_along_channels(problem.middle, last->k)) return std::nullopt;
    const int column = static_cast<int>(problem.middle.shape.size()) - 1;
    problem.middle_axes = {.rows = row_major_order(column), .column = column};
  } else {
    problem.first = ChannelMixing::of(*source, schedule);
    if (!problem.first || row_bytes_of(*problem.first) > most_input_bytes || last->n > widest_tile ||
        last->k <= last->n) {
      return std::nullopt;
    }
    problem.middle_axes = problem.first->axes;
  }
  const std::optional<int> store = store_of(problem.middle, problem.middle_axes, last->rows);
  if (!store) return std::nullopt;
  problem.keeping.store = *store;
  return problem;
}

struct RowTiling {
  int n = 0;
  int slabs = 1;
  int waves = 8;
  int ahead = 2;
};

class RowGemm {
 public:
  RowGemm(const StepRequest& request, std::shared_ptr<const Problem> problem, const RowTiling& tiling)
      : request_(request),
        problem_(std::move(problem)),
        epilogue_(main_part(request.step).fused),
        tiling_(tiling),
        group_bytes_(problem_->slab.held_bytes()),
        groups_(divide_up(row_bytes_of(problem_->last), group_bytes_)),
        input_groups_(problem_->first ? divide_up(row_bytes_of(*problem_->first), group_bytes_) : 0),
        group_channels_(group_bytes_ / static_cast<std::int64_t>(size_of(problem_->last.rows.dtype))),
        n_tiles_(divide_up(problem_->last.n, tiling.n)),
        // Twice the values' size leaves room for any padding between them.
        column_bytes_(2 * std::max({1, bytes_per_column(problem_->middle, problem_->middle_axes),
                                    bytes_per_column(epilogue_, problem_->last.axes)})) {}

  bool fits() const {
    return shared_bytes() <= request_.chip.shared_bytes_per_block && blocks_by_registers() >= 1 &&
           tiling_.waves * request_.chip.wave_size <= most_threads;
  }

  std::string name() const {
    return text("{} rows in registers, {}x{} on {} waves", problem_->mma.name, 16 * tiling_.slabs, tiling_.n,
                tiling_.waves);
  }

  double microseconds() const {
    constexpr double latency_microseconds = 0.7;
    constexpr double instructions_per_microsecond = 4 * 1700 * 0.7;
    constexpr double intake_per_microsecond = 60e3;
    const Chip& chip = request_.chip;
    const auto tiles = static_cast<double>(divide_up(rows().sample(), 16 * tiling_.slabs) * n_tiles_);
    const double blocks = std::min<double>(std::ceil(tiles / tiling_.waves), chip.sms * resident());
    const double blocks_per_sm = std::ceil(blocks / chip.sms);
    const double rounds = std::ceil(tiles / (blocks * tiling_.waves));
    const double tiles_per_sm = std::max(tiles / chip.sms, blocks_per_sm * tiling_.waves * (rounds - 0.5));

    // An MMA takes as long as 6 instructions, or as reading its weights from shared memory.
    const auto mmas = static_cast<double>(weight_bytes()) / 256;
    const double instructions =
        mmas * std::max(8 / problem_->mma.team, (problem_->mma.team > 1 ? 3 : 6) * tiling_.slabs) +
        tiling_.slabs *
            (static_cast<double>(groups_ * group_channels_) *
                 (cost_of(problem_->middle).instructions_per_point + 2) +
             tiling_.n * (cost_of(epilogue_).instructions_per_point + 2)) /
            2;
    const double computing = tiles_per_sm * instructions / instructions_per_microsecond;
    const double waiting =
        rounds * (static_cast<double>(divide_up(groups_, tiling_.ahead)) * latency_microseconds +
                  4 * instructions / instructions_per_microsecond);
    const double moving =
        static_cast<double>(work_of(request_.step, request_.schedule.symbols->samples()).bytes) /
        (chip.bytes_per_second * 1e-6) * (0.8 + 0.2 * static_cast<double>(n_tiles_));
    const double longest = std::max({computing, waiting, moving});
    return 2 * launch_microseconds +
           blocks_per_sm * static_cast<double>(weight_bytes()) / intake_per_microsecond + longest +
           0.1 * (computing + waiting + moving - longest);
  }

  Kernel write() const {
    const auto& [first, middle, middle_axes, keeping, last, mma, slab] = *problem_;
    Schedule& schedule = request_.schedule;
    KernelWriter writer(schedule);
    const int middle_run = full_width(last.rows.dtype);
    std::string source = write_epilogue(writer, middle, middle_axes, middle_run, "Middle", keeping).source;
    source += write_epilogue(writer, epilogue_, last.axes, 8, "Last").source;
    const ChannelMixing& start = first ? *first : last;
    source +=
        mma.define("FirstMma", start.rows.dtype, start.weights.dtype, static_cast<int>(group_channels_));
    source += mma.define("LastMma", last.rows.dtype, last.weights.dtype, tiling_.n);
    source += struct_text("Config", {{"X", start.rows.dtype},
                                     {"Middle", last.rows.dtype},
                                     {"waves", tiling_.waves},
                                     {"slabs", tiling_.slabs},
                                     {"tile_n", tiling_.n},
                                     {"ahead", tiling_.ahead},
                                     {"column_bytes", column_bytes_},
                                     {"input_groups", static_cast<int>(input_groups_)}});

    const auto fragments = [&](const ChannelMixing& mixing, std::int64_t block_n, int run) {
      return writer.pointer(slab.add_fragments(schedule, in_blocks(schedule.weight(mixing.weights), block_n),
                                               run, SlabMma::RowsIn::registers));
    };
    std::vector<std::string> members = {first ? writer.pointer(first->rows) : "nullptr",
                                        first ? fragments(*first, group_channels_, middle_run) : "nullptr",
                                        fragments(last, tiling_.n, 8)};
    for (const Dim& size : Shape{start.rows.strides[0], start.k, rows(), last.k, last.n})
      members.push_back(writer.narrow_argument(size));
    members.push_back(writer.divisor(n_tiles_));
    members.push_back(writer.backwards());
    const int threads = tiling_.waves * request_.chip.wave_size;
    Kernel kernel =
        writer.finish("row_gemm", text(R"(#include "kernels/conv/row_gemm.cuh"
{}
INGOT_KERNEL({}, {}) {{
  RowGemm<Config, FirstMma, Middle, LastMma, Last>(args, {{{}}}).run();
}}
)",
                                       source, threads, blocks_by_registers(), join(members, ",\n      ")));
    kernel.grid =
        [needed = ceil_div(rows(), 16 * tiling_.slabs * tiling_.waves), n_tiles = n_tiles_,
         most = std::max<std::int64_t>(request_.chip.sms * resident() / n_tiles_, 1)](Bindings bindings) {
          return Grid{std::min(needed.evaluate(bindings), most) * n_tiles, 1, 1};
        };
    kernel.threads = threads;
    kernel.shared_bytes = static_cast<int>(shared_bytes());
    return kernel;
  }

 private:
  const Dim& rows() const { return problem_->last.rows.shape[0]; }
  std::int64_t weight_bytes() const {
    return groups_ * (input_groups_ * group_channels_ + tiling_.n) * group_bytes_;
  }
  std::int64_t shared_bytes() const {
    return weight_bytes() + (tiling_.n + groups_ * group_channels_) * column_bytes_;
  }

  int blocks_by_registers() const {
    const SlabMma& slab = problem_->slab;
    const std::int64_t sums = (tiling_.n + (input_groups_ > 0 ? group_channels_ : 0)) / slab.row_lanes;
    const std::int64_t registers =
        24 + tiling_.slabs * slab.lane_rows() * (sums + 4 * (input_groups_ + tiling_.ahead + 1));
    return registers > 255 ? 0
                           : static_cast<int>(std::min<std::int64_t>(2048 / registers, 32) / tiling_.waves);
  }
  int resident() const {
    return resident_blocks(request_.chip, static_cast<int>(shared_bytes()), blocks_by_registers());
  }

  StepRequest request_;
  std::shared_ptr<const Problem> problem_;
  const Fused& epilogue_;
  RowTiling tiling_;
  std::int64_t group_bytes_;
  std::int64_t groups_;
  std::int64_t input_groups_;
  std::int64_t group_channels_;
  std::int64_t n_tiles_;
  int column_bytes_;
};

}  // namespace

RowGemmMma wave_mma() {
  return {.name = "portable", .define = [](const std::string& name, DType a, DType b, int /*n*/) {
            return text("using {} = WaveMma<{}, {}>;\n", name, storage_type(a), storage_type(b));
          }};
}

std::vector<Region> row_gemm_regions(const Dataflow& flow) {
  const Schedule& schedule = flow.schedule();
  std::vector<Region> regions = prologue_regions(flow);
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    const std::optional<ChannelMixing> last = as_narrow(schedule.steps[i], schedule);
    if (!last) continue;
    for (const int writer : flow.writers(last->rows.buffer)) {
      if (writer < i && schedule.steps[writer].op) regions.push_back({{writer, i}});
    }
  }
  std::erase_if(regions, [&](const Region& region) {
    return !problem_of(&schedule.steps[region.steps[0]], schedule.steps[region.steps[1]], schedule);
  });
  return regions;
}

std::vector<Candidate> row_gemm_candidates(const StepRequest& request, const RowGemmMma& mma) {
  const std::vector<Step>& parts = request.step.parts;
  const std::optional<SlabMma> slab = SlabMma::of(request.chip);
  if (!slab || parts.size() > 2) return {};
  std::optional<Problem> found = parts.empty() ? problem_of(nullptr, request.step, request.schedule)
                                               : problem_of(parts.data(), parts[1], request.schedule);
  // A wide GEMM alone has better kernels.
  constexpr std::int64_t most_lone_weights = 128 * 128;
  const auto is_taken = [&](const ChannelMixing& mixing) {
    return slab->takes_weights(mixing.weights.dtype) && fits_32_bits(mixing.rows);
  };
  if (!found || (parts.empty() && found->last.n * found->last.k > most_lone_weights) ||
      !is_taken(found->last) || (found->first && !is_taken(*found->first))) {
    return {};
  }
  found->keeping.is_stored = !parts.empty() && !is_private(request.step, found->last.rows.buffer);
  found->mma = mma;
  found->slab = *slab;
  const auto problem = std::make_shared<const Problem>(*std::move(found));

  const std::int64_t n = round_up(problem->last.n, 32);
  std::vector<int> widths = {static_cast<int>(round_up(divide_up(n, divide_up(n, widest_tile)), 32))};
  // Narrower tiles fill the chip where there are few rows, but each would store the first GEMM's results.
  for (const int width : {64, 32}) {
    if (!problem->first && width < widths[0]) widths.push_back(width);
  }
  const int ahead = row_bytes_of(problem->last) > 2 * slab->held_bytes() ? 4 : 2;
  std::vector<Candidate> candidates;
  for (const int width : widths) {
    for (const RowTiling& tiling :
         {RowTiling{width, 1, 4, ahead}, RowTiling{width, 1, 8, ahead}, RowTiling{width, 1, 12, ahead},
          RowTiling{width, 1, 16, width <= 64 ? ahead : 2}, RowTiling{width, 2, 8, 2}}) {
      const RowGemm kernel(request, problem, tiling);
      if (!kernel.fits() || (mma.team > 1 && tiling.slabs > 1)) continue;
      candidates.push_back({.name = kernel.name(),
                            .family = mma.family,
                            .microseconds = kernel.microseconds(),
                            .build = [kernel] { return std::vector<Launch>{kernel.write()}; }});
    }
  }
  return candidates;
}

}  // namespace ingot::gpu
