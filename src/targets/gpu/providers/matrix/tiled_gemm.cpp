#include <algorithm>

#include "base/check.h"
#include "targets/gpu/providers/matrix/cost_model.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/tiles.h"

namespace ingot::gpu {
namespace {

/// A thread's share of the epilogue: 16 bytes of a 16-bit result.
constexpr int epilogue_width = 8;
/// The columns that run together, so that the blocks on the chip at once cover about a square.
constexpr int band_columns = 2048;
constexpr std::int64_t short_grid_limit = 1 << 16;
constexpr int split_choices[] = {2, 3, 4, 6, 8, 12, 16, 32, 64};
/// Each tile is offered whole, and with this many of its best splits.
constexpr std::size_t splits_offered = 3;

/// The grid of kernels/matrix/tiled_gemm.cuh. A request with more tiles than the sample has less need of a
/// split, so it splits no further than the sample's scratch allows.
struct TileGrid {
  Dim row_tiles;
  Dim band;
  Dim bands;
  Dim blocks_per_band;
  Dim depth;
  int tile_depth = 0;
  int most_splits = 1;

  TileGrid(const Gemm& product, const Tile& tile, int splits)
      : row_tiles(ceil_div(product.rows, tile.rows)),
        depth(product.depth),
        tile_depth(tile.depth),
        most_splits(splits) {
    const Dim column_tiles = ceil_div(product.columns, tile.columns);
    band = divide_up(column_tiles.sample(), divide_up(column_tiles.sample(), band_columns / tile.columns));
    if (!decide_less(ceil_div(column_tiles, band), short_grid_limit)) band = column_tiles;
    bands = ceil_div(column_tiles, band);
    blocks_per_band = product.batches * row_tiles * band;
  }

  std::int64_t most_blocks() const { return blocks_per_band.sample() * bands.sample() * most_splits; }

  std::int64_t split_depth(Bindings bindings) const {
    const std::int64_t tiles = blocks_per_band.evaluate(bindings) * bands.evaluate(bindings);
    const std::int64_t splits = std::clamp<std::int64_t>(most_blocks() / tiles, 1, most_splits);
    return round_up(divide_up(depth.evaluate(bindings), splits), tile_depth);
  }

  Grid operator()(Bindings bindings) const {
    return {blocks_per_band.evaluate(bindings), bands.evaluate(bindings),
            divide_up(depth.evaluate(bindings), split_depth(bindings))};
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
  constexpr const char* by_kind[] = {"StridedMatrix", "WindowedInput", "FourBitWeights"};
  return by_kind[static_cast<int>(operand.kind)];
}

std::string config_text(const StepRequest& request, const Gemm& product, const Unit& unit, const Tile& tile,
                        const IndexWriter& sizes) {
  // The epilogue's first loads wait in registers, which the largest waves' sums leave none of.
  const int threads = tile.waves() * request.chip.wave_size;
  const int lane_sums = tile.rows * tile.columns * tile.waves_k / threads;
  const bool early_epilogue =
      unit.kind != TensorCores::none && lane_sums * threads * tile.blocks <= 24 * 1024;
  return struct_text(
      "Config",
      {Setting(sizes.definition()),
       unit.setting(),
       {"rows", tile.rows},
       {"columns", tile.columns},
       {"depth", tile.depth},
       {"stages", tile.stages},
       {"waves_m", tile.waves_m},
       {"waves_n", tile.waves_n},
       {"waves_k", tile.waves_k},
       {"constant_b", product.b.constant},
       {"prefetch_b", product.b.constant && product.b.kind == Operand::Kind::strided && tile.may_split()},
       {"grouped", product.grouped},
       {"may_split", tile.may_split()},
       {"early_epilogue", early_epilogue},
       {"packed_sums", tile.packed_sums}});
}

Kernel tiled_kernel(const StepRequest& request, const Gemm& product, const Unit& unit, const Tiling& tiling) {
  const Step& step = request.step;
  const Tile& tile = tiling.tile;
  const int splits = tiling.splits;
  const TileGrid grid(product, tile, splits);
  const int threads = tile.waves() * request.chip.wave_size;
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, product.wide);

  const std::int64_t partial_tiles = splits > 1 ? grid.most_blocks() : 0;
  const SplitBuffers buffers =
      add_split_buffers(request.schedule, writer, sum_type(product.a.dtype),
                        partial_tiles * tile.rows * tile.columns, partial_tiles, product.a.view.buffer);
  const std::string shape = text(
      "{{\n      .rows = {}, .columns = {}, .depth = {},\n      .band = {}, .row_tiles = {},\n"
      "      .split_depth = {}, .partials = {}, .counters = {}, .backwards = {}}}",
      sizes.index(product.rows), sizes.index(product.columns), sizes.index(product.depth),
      writer.divisor(grid.band), writer.divisor(grid.row_tiles),
      sizes.index([grid](Bindings bindings) { return grid.split_depth(bindings); }), buffers.partials,
      buffers.counters, writer.backwards());
  const std::string a = source_text(product.a, step, sizes);
  const std::string b = source_text(product.b, step, sizes);
  const EpilogueCode epilogue =
      write_epilogue(writer, step.fused, product.axes, power_of_two_factor(product.columns, epilogue_width));

  const bool windowed = product.a.kind == Operand::Kind::windowed;
  const bool four_bit = product.b.kind == Operand::Kind::four_bit;
  Kernel kernel =
      writer.finish(text("{}_{}x{}", windowed ? "conv" : "matmul", tile.rows, tile.columns),
                    text(R"({}{}#include "kernels/matrix/{}.cuh"
#include "kernels/matrix/tiled_gemm.cuh"

{}
{}{}{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  const GemmShape<Index> shape{};
  [[maybe_unused]] const int batch = shape.batch();
  const {}<AccessA, Index> a{};
  const {}<AccessB, Index> b{};
  tiled_gemm<Config, Epilogue>(args, shape, a, b);
}}
)",
                         includes_for(product.a.dtype), unit.include(),
                         windowed   ? "conv_window"
                         : four_bit ? "four_bit_weights"
                                    : "strided_matrix",
                         epilogue.source, config_text(request, product, unit, tile, sizes),
                         access_text("AccessA", product.a, step), access_text("AccessB", product.b, step),
                         threads, tile.blocks, shape, source_type(product.a), a, source_type(product.b), b));
  kernel.grid = grid;
  kernel.threads = threads;
  const bool fixed_split = is_static(Shape{grid.blocks_per_band, grid.bands});
  const std::int64_t depth = fixed_split ? divide_up(product.depth.sample(), splits) : product.depth.sample();
  kernel.shared_bytes =
      shared_bytes(tile, product, product.depth.is_constant() ? divide_up(depth, tile.depth) : tile.stages);
  if (tiling.most_resident > 0) {
    kernel.shared_bytes = request.chip.shared_bytes_per_sm / (tiling.most_resident + 1);
  }
  return kernel;
}

/// The ways of running a tile that are worth timing, with their costs.
std::vector<std::pair<double, Tiling>> choose_tilings(const Tile& tile, const Gemm& product,
                                                      const CostModel& model, const Chip& chip) {
  const Dim tiles =
      product.batches * ceil_div(product.rows, tile.rows) * ceil_div(product.columns, tile.columns);
  const std::int64_t depth_tiles = divide_up(product.depth.sample(), tile.depth);
  std::vector<std::pair<double, Tiling>> choices;
  const auto add = [&](int splits) {
    Tiling tiling{tile, splits};
    choices.emplace_back(model.microseconds(tiling), tiling);
    const std::int64_t even_share = divide_up(tiles.sample() * splits, chip.sms);
    if (chip.pdl && tiles.is_constant() && product.depth.is_constant() &&
        even_share < model.resident(tiling)) {
      tiling.most_resident = static_cast<int>(even_share);
      choices.emplace_back(model.microseconds(tiling), tiling);
    }
  };
  for (const int splits : split_choices) {
    const bool all_have_work = divide_up(depth_tiles, divide_up(depth_tiles, splits)) == splits;
    if (tile.may_split() && all_have_work && tiles.sample() <= 4 * chip.sms / splits) add(splits);
  }
  std::ranges::stable_sort(choices, {}, &std::pair<double, Tiling>::first);
  choices.resize(std::min(choices.size(), splits_offered));
  add(1);
  return choices;
}

}  // namespace

void add_tiled_candidates(const StepRequest& request, const Gemm& whole, std::vector<Candidate>& candidates) {
  Gemm narrowed = whole;

  // Expanded 4-bit weights are stored a vector at a time.
  narrowed.b.width = std::min(whole.b.width, full_width(whole.b.dtype));
  const auto product = std::make_shared<const Gemm>(std::move(narrowed));
  const Unit unit = unit_for(request, product->a.dtype);
  const CostModel model(*product, unit, request.chip, epilogue_bytes(request.step.fused));
  for (const Tile& tile : tiles_for(*product, unit, request.chip)) {
    for (const auto& [microseconds, tiling] : choose_tilings(tile, *product, model, request.chip)) {
      candidates.push_back({.name = text("portable {}", tiling),
                            .microseconds = microseconds,
                            .build = [request, product, unit, tiling = tiling] {
                              return std::vector<Launch>{tiled_kernel(request, *product, unit, tiling)};
                            }});
    }
  }
}

}  // namespace ingot::gpu
