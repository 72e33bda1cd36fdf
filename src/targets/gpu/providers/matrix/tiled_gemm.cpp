// Offers kernels/matrix/tiled_gemm.cuh: every tile that fits the chip, whole and with its best few split-K
// factors. Split-K fills the SMs when M and N give too few tiles. Sizes, strides and the split are arguments,
// so layers with the same tile and epilogue share one compiled kernel.
#include <algorithm>
#include <optional>

#include "base/check.h"
#include "schedule/epilogue_extras.h"
#include "targets/gpu/providers/matrix/cost_model.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/routing.h"
#include "targets/gpu/providers/matrix/tiles.h"
#include "targets/gpu/providers/norms/extras.h"

namespace ingot::gpu {
namespace {

/// A thread's share of the epilogue: 16 bytes of a 16-bit result.
constexpr int epilogue_width = 8;
/// How much of N runs together, so that the blocks on the chip at once cover about a square.
constexpr int band_n = 2048;
constexpr std::int64_t short_grid_limit = 1 << 16;
constexpr int split_choices[] = {2, 3, 4, 6, 8, 12, 16, 32, 64};
/// Each tile is offered whole, and with this many of its best split-K factors.
constexpr std::size_t splits_offered = 3;

/// The grid of kernels/matrix/tiled_gemm.cuh. A request with more tiles than the sample has less need of a
/// split, so it splits no further than the sample's scratch allows.
struct TileGrid {
  Dim m_tiles;
  Dim band;
  Dim bands;
  Dim blocks_per_band;
  Dim k;
  int tile_k = 0;
  int most_splits = 1;

  TileGrid(const Gemm& gemm, const GemmTile& tile, int splits)
      : m_tiles(ceil_div(gemm.m, tile.m)), k(gemm.k), tile_k(tile.k), most_splits(splits) {
    const Dim n_tiles = ceil_div(gemm.n, tile.n);
    band = divide_up(n_tiles.sample(), divide_up(n_tiles.sample(), band_n / tile.n));
    if (!decide_less(ceil_div(n_tiles, band), short_grid_limit)) band = n_tiles;
    bands = ceil_div(n_tiles, band);
    blocks_per_band = gemm.batches * m_tiles * band;
  }

  std::int64_t most_blocks() const { return blocks_per_band.sample() * bands.sample() * most_splits; }

  std::int64_t k_per_split(Bindings bindings) const {
    const std::int64_t tiles = blocks_per_band.evaluate(bindings) * bands.evaluate(bindings);
    const std::int64_t splits = std::clamp<std::int64_t>(most_blocks() / tiles, 1, most_splits);
    return round_up(divide_up(k.evaluate(bindings), splits), tile_k);
  }

  Grid operator()(Bindings bindings) const {
    return {blocks_per_band.evaluate(bindings), bands.evaluate(bindings),
            divide_up(k.evaluate(bindings), k_per_split(bindings))};
  }
};

double epilogue_bytes(const Fused& epilogue) {
  double bytes = 0;
  const auto add = [&](const View& view) {
    bytes += static_cast<double>(distinct_elements(view).sample()) * static_cast<double>(size_of(view.dtype));
  };
  for (const Instruction& instruction : epilogue.instructions) {
    if (instruction.kind == Instruction::Kind::load) add(instruction.view);
  }
  for (const Store& store : epilogue.stores) add(store.view);
  return bytes / static_cast<double>(product(epilogue.shape).sample());
}

const char* source_type(const Operand& operand) {
  constexpr const char* by_kind[] = {"StridedMatrix", "Im2colInput", "EncodedWeights", "GatheredRows"};
  return by_kind[static_cast<int>(operand.kind)];
}

std::string source_includes(const Gemm& gemm) {
  constexpr const char* by_kind[] = {"strided_matrix", "conv_window", "encoded_weights", "routing"};
  const auto include = [&](const Operand& operand) {
    return text("#include \"kernels/matrix/{}.cuh\"\n", by_kind[static_cast<int>(operand.kind)]);
  };
  return include(gemm.a) + (gemm.b.encoding ? include(gemm.b) : "");
}

std::string config_text(const StepRequest& request, const Gemm& gemm, const Mma& mma, const GemmTile& tile,
                        const IndexWriter& sizes) {
  // The epilogue's first loads wait in registers, which the largest waves' accumulators leave none of.
  const int threads = tile.waves() * request.chip.wave_size;
  const int lane_accumulators = tile.m * tile.n * tile.waves_k / threads;
  const bool early_epilogue = mma.kind != TensorCores::none && !mma.tf32x3 && !tile.in_rounds &&
                              lane_accumulators * threads * tile.blocks <= 24 * 1024;
  std::vector<Setting> settings = {
      Setting(sizes.definition()),
      tile.direct ? Mma::direct_setting(/*chained=*/false) : mma.setting(),
      {"tile_m", tile.m},
      {"tile_n", tile.n},
      {"tile_k", tile.k},
      {"stages", tile.stages},
      {"waves_m", tile.waves_m},
      {"waves_n", tile.waves_n},
      {"waves_k", tile.waves_k},
      {"constant_b", gemm.b.constant},
      {"prefetch_b", gemm.b.constant && gemm.b.kind == Operand::Kind::strided && tile.may_split()},
      {"grouped", gemm.grouped},
      {"may_split", tile.may_split()},
      {"early_epilogue", early_epilogue},
      {"packed_accumulators", tile.packed_accumulators}};
  if (tile.in_rounds) settings.emplace_back("in_rounds", true);
  if (tile.ping_pong) settings.emplace_back("ping_pong", true);
  return struct_text("Config", settings);
}

Kernel tiled_kernel(const StepRequest& request, const Gemm& gemm, const Mma& mma, const GemmTiling& tiling,
                    const std::optional<Routing>& routing) {
  const Step& step = request.step;
  const GemmTile& tile = tiling.tile;
  const int splits = tiling.splits;
  const TileGrid grid(gemm, tile, splits);
  const int threads = tile.waves() * request.chip.wave_size;
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, gemm.wide);

  const std::int64_t partial_tiles = splits > 1 ? grid.most_blocks() : 0;
  const SplitBuffers buffers =
      add_split_buffers(request.schedule, writer, accumulator_type(gemm.a.dtype),
                        partial_tiles * tile.m * tile.n, partial_tiles, gemm.a.view.buffer);
  const std::string shape = text(
      "{{\n      .m = {}, .n = {}, .k = {},\n      .band = {}, .m_tiles = {},\n"
      "      .k_per_split = {}, .partials = {}, .counters = {}, .backwards = {}{}}}",
      sizes.index(gemm.m), sizes.index(gemm.n), sizes.index(gemm.k), writer.divisor(grid.band),
      writer.divisor(grid.m_tiles),
      sizes.index([grid](Bindings bindings) { return grid.k_per_split(bindings); }), buffers.partials,
      buffers.counters, writer.backwards(),
      // The spare blocks of a routed GEMM come last, and would leave whole dies idle.
      mma.kind == TensorCores::mfma && !routing ? ", .by_die = true" : "");
  const std::string a = source_text(gemm.a, step, sizes);
  const std::string b = source_text(gemm.b, step, sizes);
  const EpilogueCode epilogue =
      write_epilogue_and_extras(writer, step, gemm.axes, power_of_two_factor(gemm.n, epilogue_width));

  const bool im2col = gemm.a.kind == Operand::Kind::im2col;
  const std::string routed_epilogue = routing ? routing->epilogue_text(writer) : "";
  const std::string routed_tile = routing ? routing->tile_text(writer) : "";
  Kernel kernel = writer.finish(
      text("{}_{}x{}", im2col ? "conv" : "matmul", tile.m, tile.n),
      text(R"({}{}{}#include "kernels/matrix/tiled_gemm.cuh"

{}{}
{}{}{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  {}GemmShape<Index> shape{};
  [[maybe_unused]] const int batch = shape.batch();{}
  const {}<AccessA, Index> a{};
  const {}<AccessB, Index> b{};
  tiled_gemm<Config, {}Epilogue>(args, shape, a, b);
}}
)",
           includes_for(gemm.a.dtype), mma.include(), source_includes(gemm), epilogue.source, routed_epilogue,
           config_text(request, gemm, mma, tile, sizes), access_text("AccessA", gemm.a, step),
           access_text("AccessB", gemm.b, step), threads, tile.blocks, routing ? "" : "const ", shape,
           routed_tile, source_type(gemm.a), a, source_type(gemm.b), b, routing ? "Routed" : ""));
  kernel.grid = grid;
  kernel.threads = threads;
  const bool fixed_split = is_static(Shape{grid.blocks_per_band, grid.bands});
  const std::int64_t k = fixed_split ? divide_up(gemm.k.sample(), splits) : gemm.k.sample();
  kernel.shared_bytes = shared_bytes(tile, gemm, gemm.k.is_constant() ? divide_up(k, tile.k) : tile.stages);
  if (tiling.most_resident > 0) {
    kernel.shared_bytes = request.chip.shared_bytes_per_sm / (tiling.most_resident + 1);
  }
  return kernel;
}

/// The rows that pass through the epilogue together.
int epilogue_rows(const GemmTile& tile) { return tile.in_rounds ? tile.m / tile.waves_m : tile.m; }

bool does_extras(const StepRequest& request, const Gemm& gemm, const GemmTile& tile) {
  const Step& step = request.step;
  if (!gemm.axes.batch.empty() || gemm.grouped || !has_room_for_extras(step, tile.n)) return false;
  if (!step.extras || !step.extras->group_moments) return true;
  // A thread must keep its columns, and a tile its image.
  const GroupNorm& norm = step.extras->group_moments->norm;
  return request.chip.wave_size % (tile.n / epilogue_width) == 0 &&
         (norm.loop.shape[0] == 1 || norm.pixels().known_divisor() % epilogue_rows(tile) == 0);
}

std::vector<Launch> tiled_launches(const StepRequest& request, const Gemm& gemm, const Mma& mma,
                                   const GemmTiling& tiling) {
  if (!gemm.b.indexed) {
    const GemmTile& tile = tiling.tile;
    return launches_with_extras(
        request, blocks_in_an_image(request.step, epilogue_rows(tile)) * tile.waves(),
        [&](const StepRequest& own) { return tiled_kernel(own, gemm, mma, tiling, std::nullopt); });
  }
  const Routing routing(request, tiling.tile.m);
  return {routing.sorting_kernel(), tiled_kernel(request, routing.sorted(gemm), mma, tiling, routing)};
}

/// The ways of running a tile that are worth timing, with their costs.
std::vector<std::pair<double, GemmTiling>> choose_tilings(const GemmTile& tile, const Gemm& gemm,
                                                          const CostModel& model, const Chip& chip) {
  const Dim tiles = gemm.batches * ceil_div(gemm.m, tile.m) * ceil_div(gemm.n, tile.n);
  const std::int64_t k_tiles = divide_up(gemm.k.sample(), tile.k);
  std::vector<std::pair<double, GemmTiling>> choices;
  const auto add = [&](int splits) {
    GemmTiling tiling{tile, splits};
    choices.emplace_back(model.microseconds(tiling), tiling);
    const std::int64_t even_share = divide_up(tiles.sample() * splits, chip.sms);
    if (chip.pdl && tiles.is_constant() && gemm.k.is_constant() && even_share < model.resident(tiling)) {
      tiling.most_resident = static_cast<int>(even_share);
      choices.emplace_back(model.microseconds(tiling), tiling);
    }
  };
  for (const int splits : split_choices) {
    const bool all_have_work = divide_up(k_tiles, divide_up(k_tiles, splits)) == splits;
    if (tile.may_split() && all_have_work && tiles.sample() <= 4 * chip.sms / splits) add(splits);
  }
  std::ranges::stable_sort(choices, {}, &std::pair<double, GemmTiling>::first);
  choices.resize(std::min(choices.size(), splits_offered));
  add(1);
  return choices;
}

}  // namespace

void add_tiled_candidates(const StepRequest& request, const Gemm& whole, std::vector<Candidate>& candidates) {
  Gemm narrowed = whole;
  // Dequantized weights are stored a vector at a time.
  narrowed.b.width = std::min(whole.b.width, full_width(whole.b.dtype));
  const Mma mma = mma_for(request, whole.a.dtype, whole.k);
  for (Operand* operand : {&narrowed.a, &narrowed.b})
    operand->buffered = !whole.wide && !operand->encoding && mma.buffers(operand->view);
  const auto gemm = std::make_shared<const Gemm>(std::move(narrowed));
  const double result_bytes = epilogue_bytes(request.step.fused);
  const bool is_routed = gemm->b.indexed;
  for (const GemmTile& tile :
       tiles_for(is_routed ? typical_sorted_gemm(*gemm, 1) : *gemm, mma, request.chip)) {
    const Gemm typical = is_routed ? typical_sorted_gemm(*gemm, tile.m) : *gemm;
    const CostModel model(typical, mma, request.chip, result_bytes);
    for (const auto& [microseconds, tiling] : choose_tilings(tile, typical, model, request.chip)) {
      candidates.push_back(
          {.name = text("portable {}{}", tiling, is_routed ? ", rows sorted" : ""),
           .microseconds = microseconds + (is_routed ? sorting_microseconds : 0),
           .build = [request, gemm, mma,
                     tiling = tiling] { return tiled_launches(request, *gemm, mma, tiling); },
           .does_extras = does_extras(request, *gemm, tile)});
    }
  }
}

}  // namespace ingot::gpu
