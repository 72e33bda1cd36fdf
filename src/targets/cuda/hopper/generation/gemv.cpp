// Offers kernels/generation/hopper_gemv.cuh for large constant weights: for few rows if they are 16-bit
// floats, and for any number if they are codes. The candidates differ in a block's columns, which share each
// load of the activations; in its share of an SM, which decides how many of the next kernel's blocks can
// start early; and in split-K.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ir/matmul.h"
#include "schedule/epilogue_extras.h"
#include "targets/cuda/hopper/costs.h"
#include "targets/cuda/hopper/generation/packed_groups.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/cuda/hopper/tma.h"
#include "targets/cuda/hopper/wgmma.h"
#include "targets/gpu/providers/matrix/gemm.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::cuda {
namespace {

constexpr int panel = 64;
/// Beyond these, the rows of a GroupedMatMul are better sorted first.
constexpr std::int64_t most_routed_rows = 2048;

struct GemvProblem {
  gpu::Gemm gemm;
  /// [rows, K], and [matrices * N, K or its bytes].
  View inputs;
  View weights;
  Dim rows;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// How many adjacent rows read the same activations.
  Dim repeats = 1;
  int bits = 16;
  bool one_group = false;
  /// Whether the epilogue ends a norm, which takes another warp.
  bool has_norm = false;
  /// Whether the activations' type holds a scale exactly, so that a scaled code is rounded once.
  bool has_narrow_scales = false;

  bool is_grouped() const { return gemm.b.indexed; }
  /// Whether each code is scaled, for tiles of so many rows. Few rows have fewer sums than a group has codes.
  bool scales_codes(int m) const {
    return has_narrow_scales && !one_group && (m > 32 || gemm.b.encoding.value().group_k % 128 != 0);
  }
  bool scales_spans(int m) const { return bits < 16 && !one_group && !scales_codes(m); }
  /// What each stage brings for one group of 64 columns.
  int group_bytes() const {
    const std::optional<WeightEncoding>& encoding = gemm.b.encoding;
    return !encoding || one_group
               ? 0
               : 64 * static_cast<int>(size_of(encoding->scale)) * (encoding->has_zeros ? 2 : 1);
  }
};

struct GemvTiling {
  int m = 8;
  int warpgroups = 1;
  int slabs = 1;
  /// On one SM.
  int blocks = 2;
  int panels = 1;
  int splits = 1;
  int stages = 0;
  /// How much of K shares a scale within a stage, and the scales' bytes in a stage.
  int span = 0;
  int scale_bytes = 0;
  /// Columns of the tile that a block leaves to the next one.
  int unused = 0;
  /// Whether the rows are converted to fp8, and the weights are not decoded.
  bool in_planes = false;
  /// Beside the consumers.
  int warps = 1;

  int n() const { return 64 * slabs * warpgroups; }
  int width() const { return n() - unused; }
  int k() const { return panel * panels; }
  int threads() const { return 128 * warpgroups + 32 * warps; }
  int stage_bytes(int bits) const { return k() * (n() * bits / 8 + 2 * m) + scale_bytes; }
  int pipeline_bytes(int bits) const { return std::max(stages * stage_bytes(bits), m * (n() + 4) * 4); }
  int shared_bytes(int bits) const { return pipeline_bytes(bits) + 16 * stages + 4 * (m + 2); }
  std::string name() const {
    return text("hopper GEMV {}x{}x{} w{}b{}{}{}", m, width(), k(), warpgroups, blocks,
                in_planes ? " in planes" : "", splits > 1 ? text(" split-K {}", splits) : "");
  }
};

bool describe_codes(GemvProblem& problem, const WeightEncoding& encoding, const Step& step) {
  const DType type = step.inputs[0].dtype;
  problem.bits = bits_of(encoding.code);
  problem.one_group = encoding.group_k >= problem.k;
  problem.has_narrow_scales = encoding.scale == type || encoding.scale == DType::f8e4m3fn ||
                              (encoding.scale == DType::f8e8m0 && type == DType::bf16);
  return (problem.bits == 4 ? step.has_interleaved_codes : encoding.code != DType::f8e5m2) &&
         gpu::fits_32_bits(16 * (problem.n + 256) * (step.inputs[2].shape.back() + 8));
}

std::optional<GemvProblem> gemv_problem(const gpu::StepRequest& request) {
  const Step& step = request.step;
  const auto is_fixed = [&](const View& view) {
    return request.schedule.is_constant(view) && is_static(view.shape) && is_static(view.strides);
  };
  const DType type = step.inputs[0].dtype;
  if ((type != DType::f16 && type != DType::bf16) ||
      !std::ranges::all_of(std::span(step.inputs).subspan(1, weight_operands(*step.op)), is_fixed))
    return std::nullopt;
  GemvProblem problem = {.gemm = gpu::as_gemm(request)};
  gpu::Gemm& gemm = problem.gemm;
  if (!gemm.k.is_constant() || !gemm.n.is_constant()) return std::nullopt;
  problem.n = gemm.n.sample();
  problem.k = gemm.k.sample();
  problem.rows = gemm.batches * gemm.m;
  problem.has_norm = step.extras && step.extras->norm;
  View inputs = gemm.a.view;
  if (problem.is_grouped()) {
    if (decide_less(most_routed_rows, problem.rows)) return std::nullopt;
    if (inputs.strides[1] == 0) problem.repeats = std::exchange(inputs.shape[1], 1);
    gemm.axes = {{}, {0, 1}, 2};
  } else if (gemm.batches != 1 || !gemm.axes.batch.empty()) {
    return std::nullopt;
  }
  const auto as_matrix = [](const View& view) {
    return reshaped(view, {product(std::span(view.shape).first(view.rank() - 1)), view.shape.back()});
  };
  const std::optional<View> rows = as_matrix(inputs);
  const std::optional<View> weights = as_matrix(gemm.b.view);
  if (!rows || !weights || !is_mappable(*rows) || !is_mappable(*weights) ||
      !gpu::fits_32_bits(problem.rows * divide_up(problem.n, 8)) ||
      (gemm.b.encoding && !describe_codes(problem, *gemm.b.encoding, step)))
    return std::nullopt;
  problem.inputs = *rows;
  problem.weights = *weights;
  return problem;
}

bool suits_planes(const GemvProblem& problem) {
  const std::optional<WeightEncoding>& encoding = problem.gemm.b.encoding;
  return encoding && encoding->rounds_activations && encoding->code == DType::f8e4m3fn && problem.one_group &&
         !encoding->has_zeros && encoding->zero == 0 && problem.inputs.dtype == DType::bf16 &&
         !problem.is_grouped();
}

/// The tiles' rows that are worth trying. Where the weights are large, they differ so much that the answer is
/// guarded.
std::vector<int> rows_of_tiles(const GemvProblem& problem) {
  if (problem.is_grouped()) {
    const Dim& matrices = problem.gemm.b.view.shape[0];
    return {decide_less(4 * matrices, problem.rows) ? 32 : 8};
  }
  constexpr std::int64_t large_weight_bytes = 4 << 20;
  const bool is_large = problem.n * problem.k * problem.bits / 8 >= large_weight_bytes;
  const auto is_at_most = [&](std::int64_t rows) {
    return is_large ? !decide_less(rows, problem.rows) : problem.rows.sample() <= rows;
  };
  if (is_at_most(8)) return {8};
  if (problem.rows.is_constant() && is_at_most(16)) return {16};
  if (is_at_most(32)) return {32};
  // Up to each of these, few of the tilings for more rows fill the chip.
  const bool is_short = is_at_most(128);
  is_at_most(512);
  // The other GEMM can be faster here, and these tilings would crowd it off the tuner's shortlist.
  if (problem.bits == 16) return {};
  if (problem.rows.is_constant() && is_at_most(64)) return {64};
  return is_short ? std::vector{64, 128} : std::vector{128, 256};
}

/// How much of K shares a scale within a stage, or 0 if the groups do not suit it.
int span_of(const GemvProblem& problem, const GemvTiling& tiling) {
  if (!problem.gemm.b.encoding || problem.one_group) return tiling.k();
  const std::int64_t group = problem.gemm.b.encoding->group_k;
  if (group % tiling.k() == 0) return tiling.k();
  return tiling.k() % group == 0 && group >= (problem.scales_codes(tiling.m) ? 32 : panel)
             ? static_cast<int>(group)
             : 0;
}

int needed_registers(const GemvProblem& problem, const GemvTiling& tiling) {
  const int sums = tiling.slabs * tiling.m / 2;
  if (problem.bits == 16) return sums + 40;
  if (tiling.in_planes) return 3 * sums + 64;
  return (problem.scales_spans(tiling.m) ? 2 : 1) * sums + 52 + tiling.slabs * (problem.one_group ? 4 : 8);
}

/// With any of a GroupedMatMul's matrices as likely as another.
double busy_tiles(const GemvProblem& problem, const GemvTiling& tiling) {
  const auto rows = static_cast<double>(problem.rows.sample());
  double m_tiles = std::ceil(rows / tiling.m);
  if (problem.is_grouped()) {
    const auto matrices = static_cast<double>(problem.gemm.b.view.shape[0].sample());
    m_tiles = std::max(m_tiles, matrices * (1 - std::pow(1 - 1 / matrices, rows)));
  }
  return m_tiles * static_cast<double>(divide_up(problem.n, tiling.width()));
}

/// For 1,024 weights. Decoding hardly overlaps the wgmmas, and a lone warpgroup also waits for its loads.
double decoding_clocks(const GemvProblem& problem, const GemvTiling& tiling, double warpgroups) {
  if (problem.bits == 16) return 16;
  const double instructions = tiling.in_planes                                      ? 12
                              : problem.bits == 4 && problem.scales_spans(tiling.m) ? 18
                                                                                    : 30;
  return instructions + (warpgroups < 2 ? 18 : 0) + tiling.m / 2.0;
}

double estimated_microseconds(const GemvProblem& problem, const GemvTiling& tiling, const gpu::Chip& chip) {
  constexpr double clocks_per_microsecond = 1700;
  // What must be on its way for memory to run at its full rate.
  constexpr double bytes_in_flight = 6e6;
  const double tiles = busy_tiles(problem, tiling);
  const double blocks = tiles * tiling.splits;
  const double queued = std::ceil(blocks / chip.sms);
  const double resident = std::min<double>(queued, tiling.blocks);
  const double k_tiles = std::ceil(static_cast<double>(divide_up(problem.k, tiling.k())) / tiling.splits);
  const double stage_weights = tiling.width() * tiling.k() * problem.bits / 8.0;

  const double decoding = decoding_clocks(problem, tiling, resident * tiling.warpgroups);
  const double multiplying = tiling.n() * tiling.k() / 1024.0 * std::max(tiling.m / 2.0, decoding);
  const double loaded_rows = std::min<double>(tiling.m, static_cast<double>(problem.rows.sample()));
  const double receiving =
      (stage_weights + 2.0 * tiling.k() * (problem.is_grouped() ? 2 : loaded_rows)) / sm_intake;
  const double busy = queued * k_tiles * std::max(multiplying, receiving) / clocks_per_microsecond;

  const double read =
      problem.is_grouped() ? tiles : static_cast<double>(divide_up(problem.n, tiling.width()));
  const double in_flight = std::min<double>(blocks, chip.sms * tiling.blocks) * tiling.stages * stage_weights;
  const double reading = read * tiling.splits * k_tiles * stage_weights / (chip.bytes_per_second * 1e-6) *
                         std::max(1.0, bytes_in_flight / in_flight);
  const double leaving = queued / resident * (0.3 + tiling.m * tiling.slabs / 96.0);
  // The next kernel can start early only in room that this one leaves.
  const double crowding = 0.6 * resident / tiling.blocks;
  // The portable kernels' models fall short of their times by about this much, and the two must rank fairly.
  constexpr double optimism = 0.88;
  return optimism * (0.8 + std::max(busy, reading) + 0.1 * std::min(busy, reading) + leaving + crowding +
                     (tiling.splits > 1 ? 0.3 + 0.02 * tiling.splits : 0));
}

/// Blocks go wherever there is room, so a grid that leaves much of it may crowd onto a few SMs, which the
/// tuner does not see. And large clusters cannot use all the room: any that are left over run late.
void add_splits(const GemvProblem& problem, GemvTiling tiling, const gpu::Chip& chip,
                std::vector<GemvTiling>& even, std::vector<GemvTiling>& sparse) {
  const double whole = busy_tiles(problem, tiling) / (chip.sms * tiling.blocks);
  bool is_sparse = false;
  for (const int splits : {1, 2, 3, 4, 5, 6, 7, 8}) {
    const double fill = whole * splits;
    if (splits > 1 && (fill > (splits > 2 ? 0.76 : 2) || divide_up(problem.k, tiling.k()) < 2 * splits))
      break;
    tiling.splits = splits;
    // Half of the room may do for small weights, which hardly outlast the pipeline's first loads.
    is_sparse =
        tiling.blocks > 1 && fill < (divide_up(problem.k, tiling.k()) <= splits * tiling.stages ? 0.45 : 0.7);
    if (is_sparse) continue;
    even.push_back(tiling);
    // One SM cannot load fast enough to make up for others that have finished, so narrower tiles may even
    // them out.
    GemvTiling narrower = tiling;
    narrower.unused = tiling.n() / 8;
    const auto queued = [&](const GemvTiling& one) {
      return std::ceil(busy_tiles(problem, one) * splits / chip.sms);
    };
    if ((problem.bits == 16 || tiling.in_planes) && splits <= 2 && queued(narrower) == queued(tiling))
      even.push_back(narrower);
  }
  if (is_sparse) sparse.push_back(tiling);
}

std::vector<GemvTiling> gemv_tilings(const GemvProblem& problem, const gpu::Chip& chip) {
  constexpr int most_stages = 16;
  // Warpgroups, slabs, blocks.
  constexpr std::array<int, 3> shapes[] = {{1, 1, 2}, {1, 1, 4}, {1, 2, 2}, {2, 1, 2},
                                           {2, 2, 2}, {2, 1, 1}, {2, 2, 1}};
  std::vector<GemvTiling> tilings;
  std::vector<GemvTiling> sparse;
  for (const int m : rows_of_tiles(problem)) {
    for (const auto& [warpgroups, slabs, blocks] : shapes) {
      for (const int panels : {1, 2, 4}) {
        GemvTiling tiling = {m, warpgroups, slabs, blocks, panels};
        tiling.in_planes = warpgroups < slabs;
        if (tiling.in_planes && !(m == 32 && suits_planes(problem))) continue;
        tiling.warps = problem.has_norm ? 2 : 1;
        tiling.span = span_of(problem, tiling);
        if (tiling.span == 0) continue;
        tiling.scale_bytes = tiling.n() / 64 * tiling.k() / tiling.span * problem.group_bytes();
        const int row_bytes = tiling.k() * problem.bits / 8;
        const int room = chip.shared_bytes_per_sm / blocks - block_overhead_bytes - 4 * m;
        tiling.stages = std::min(room / tiling.stage_bytes(problem.bits), most_stages);
        const int registers =
            std::min(512 / static_cast<int>(divide_up(blocks * tiling.threads() / 32, 4)) / 8 * 8, 255);
        if ((row_bytes != 128 && (problem.bits != 4 || row_bytes != 64)) || tiling.stages < 3 ||
            tiling.pipeline_bytes(problem.bits) > room || needed_registers(problem, tiling) > registers ||
            (blocks == 1 && m < 64) || (tiling.n() > 64 && problem.n * 2 <= tiling.n()))
          continue;
        add_splits(problem, tiling, chip, tilings, sparse);
      }
    }
  }
  return tilings.empty() ? sparse : tilings;
}

/// Of a step's extras, it does either half of an RMSNorm, for one tile of rows.
bool does_extras(const Step& step, const GemvProblem& problem, const GemvTiling& tiling) {
  if (!step.extras || problem.is_grouped() || tiling.m > 32) return false;
  const EpilogueExtras& extras = *step.extras;
  return !extras.group_moments && extras.head_loops.empty() &&
         (!extras.norm || (!extras.norm->is_centered && !extras.norm->statistics)) &&
         (!extras.row_moments || gpu::has_room_for_extras(step, tiling.width()));
}

/// Whether only loops lie between the step and a product by a far larger matrix. That one is bound by memory,
/// which this one leaves idle for much of its time.
bool precedes_a_larger_product(const gpu::StepRequest& request) {
  const std::vector<Step>& steps = request.schedule.steps;
  auto next = std::ranges::find_if(steps, [&](const Step& step) { return &step == &request.step; });
  if (next == steps.end()) return false;
  next = std::find_if(next + 1, steps.end(), [](const Step& step) { return step.op.has_value(); });
  return next != steps.end() && std::holds_alternative<op::MatMul>(next->op.value()) &&
         product(next->inputs[1].shape).sample() >= 4 * product(request.step.inputs[1].shape).sample();
}

/// `groups` is what `packed_groups` has made, for codes.
gpu::Kernel write_kernel(const gpu::StepRequest& request, const GemvProblem& problem,
                         const std::optional<View>& groups, const GemvTiling& tiling) {
  const std::optional<WeightEncoding>& encoding = problem.gemm.b.encoding;
  const Step& step = request.step;
  const bool is_grouped = problem.is_grouped();
  gpu::KernelWriter writer(request.schedule);
  const Dim m_tiles = is_grouped ? problem.rows : ceil_div(problem.rows, tiling.m);
  const std::int64_t n_tiles = divide_up(problem.n, tiling.width());
  const int row_bytes = tiling.k() * problem.bits / 8;
  const std::vector<std::string> members = {
      writer.narrow_argument(problem.rows),
      writer.narrow_argument(problem.n),
      writer.narrow_argument(divide_up(problem.k, tiling.k())),
      writer.divisor(m_tiles),
      writer.divisor(n_tiles),
      writer.divisor(problem.repeats),
      is_grouped ? writer.pointer(step.inputs.back()) : "nullptr",
      groups ? writer.pointer(*groups) : "nullptr",
      writer.narrow_argument(groups ? groups->shape[1] : 0),
      writer.narrow_argument(groups ? groups->shape[2] : 0),
      writer.divisor(encoding ? divide_up(std::min(encoding->group_k, problem.k), tiling.k()) : 1),
      tiling.m <= 32 && problem.bits >= 8 && precedes_a_larger_product(request)
          ? writer.later_weights(problem.weights)
          : "{}"};
  std::vector<gpu::Setting> config = {{"tile_m", tiling.m},
                                      {"warpgroups", tiling.warpgroups},
                                      {"slabs", tiling.slabs},
                                      {"stages", tiling.stages},
                                      {"panels", tiling.panels},
                                      {"bits", problem.bits},
                                      {"pipeline_bytes", tiling.pipeline_bytes(problem.bits)},
                                      {"span", tiling.span},
                                      {"group_bytes", problem.group_bytes()},
                                      {"width", tiling.width()},
                                      {"grouped", is_grouped},
                                      {"scales_spans", problem.scales_spans(tiling.m)},
                                      {"in_planes", tiling.in_planes}};
  const std::vector<std::string> arguments = {
      writer.descriptor(tiled_map(problem.inputs, {is_grouped ? 1 : tiling.m, panel})),
      writer.descriptor(
          tiled_map(problem.weights, {tiling.width(), problem.bits == 16 ? panel : row_bytes}))};
  if (encoding)
    config.insert(config.end(), {gpu::Setting("using Access = Codes;"),
                                 {"scales_codes", problem.scales_codes(tiling.m)},
                                 {"one_group", problem.one_group}});
  const DType type = problem.inputs.dtype;
  std::string source = "#include \"kernels/generation/hopper_gemv.cuh\"\n";
  const bool leaves_moments = step.extras && step.extras->row_moments;
  source += gpu::write_epilogue_and_extras(writer, step, problem.gemm.axes, leaves_moments ? 8 : 4).source;
  if (problem.bits < 16) source += gpu::access_text("Codes", problem.gemm.b, step);
  source += gpu::struct_text("Config", config);
  const Wgmma by_planes = {DType::f8e4m3fn, DType::f8e4m3fn, tiling.width(), /*from_registers=*/true};
  const Wgmma by_rows = {type, type, tiling.m, /*from_registers=*/problem.bits < 16, /*k_major=*/true};
  source += define_wgmma("Wgmma", tiling.in_planes ? by_planes : by_rows);
  source += text(R"(
INGOT_KERNEL({}, {}) {{
  HopperGemv<Config, Wgmma, Epilogue>(args, {{{}}}).run({});
}}
)",
                 tiling.threads(), tiling.blocks, join(members, ",\n      "), join(arguments));
  gpu::Kernel kernel = writer.finish("hopper_gemv", source);
  kernel.grid = [blocks = m_tiles * (n_tiles * tiling.splits)](Bindings bindings) {
    return gpu::Grid{blocks.evaluate(bindings), 1, 1};
  };
  kernel.threads = tiling.threads();
  kernel.cluster = tiling.splits;
  kernel.shared_bytes = tiling.shared_bytes(problem.bits);
  return kernel;
}

}  // namespace

std::vector<gpu::Candidate> hopper_gemv_candidates(const gpu::StepRequest& request) {
  const std::optional<GemvProblem> problem = gemv_problem(request);
  if (!problem) return {};
  const auto shared = std::make_shared<const GemvProblem>(*problem);
  std::optional<View> groups;
  if (problem->gemm.b.encoding)
    groups = request.schedule.add_constant(packed_groups(request.schedule, request.step));
  std::vector<gpu::Candidate> candidates;
  for (const GemvTiling& tiling : gemv_tilings(*problem, request.chip)) {
    const auto build = [request, shared, groups, tiling] {
      return std::vector<gpu::Launch>{write_kernel(request, *shared, groups, tiling)};
    };
    candidates.push_back({.name = tiling.name(),
                          .family = KernelFamily::native,
                          .microseconds = estimated_microseconds(*problem, tiling, request.chip),
                          .build = build,
                          .does_extras = does_extras(request.step, *problem, tiling)});
  }
  return candidates;
}

}  // namespace ingot::cuda
