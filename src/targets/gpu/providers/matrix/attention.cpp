// Offers kernels/matrix/attention.cuh, the portable flash attention: each tile of queries by keys that fits
// the chip's registers and shared memory, with split-KV where the queries alone would leave SMs idle.
#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "targets/gpu/providers/matrix/attention_tiles.h"
#include "targets/gpu/providers/matrix/families.h"

namespace ingot::gpu {
namespace {

constexpr AttentionTile mma_tiles[] = {{128, 64, 4}, {128, 32, 4}, {128, 128, 8}, {128, 64, 8}, {256, 64, 8},
                                       {64, 128, 4}, {64, 64, 4},  {64, 32, 4},   {32, 128, 2}};
constexpr AttentionTile simt_tiles[] = {{128, 32, 4}, {64, 64, 4}, {64, 32, 4}, {32, 32, 4}};
/// A block's share of the keys must be worth the cost of combining it.
constexpr std::int64_t fewest_keys_per_split = 128;

/// Whether kernels/matrix/direct_tile.cuh can fill the tile with these keys or values, of which it holds
/// `dim`.
bool loads_directly(const View& heads, int dim, const AttentionTile& tile, const Chip& chip) {
  const int lines_per_pass = tile.waves * chip.wave_size * 8 / (dim > 64 ? 128 : 64);
  return dim > 32 && dim <= 128 && lines_per_pass % 16 == 0 && tile.keys % lines_per_pass == 0 &&
         !decide_less(heads.strides[2], heads.shape[3]) && fits_32_bits(heads.strides[2] * 2 * tile.keys);
}

/// Split-KV is decided for each request, as far as it takes to fill the chip, since a KV cache grows.
struct AttentionGrid {
  Dim row_tiles;
  Dim tiles;
  Dim value_chunks;
  Dim keys;
  int tile_keys = 0;
  /// 0 for no splitting.
  std::int64_t most_blocks = 0;

  AttentionGrid(const AttentionProblem& problem, const AttentionTile& tile, std::int64_t blocks)
      : row_tiles(ceil_div(problem.rows(), tile.rows)),
        tiles(row_tiles * problem.k.shape[0] * problem.k.shape[1]),
        value_chunks(ceil_div(problem.value_dim(), tile.v_dim)),
        keys(problem.keys()),
        tile_keys(tile.keys),
        most_blocks(blocks) {}

  std::int64_t keys_per_split(Bindings bindings) const {
    const std::int64_t count = keys.evaluate(bindings);
    const std::int64_t room = most_blocks / (tiles.evaluate(bindings) * value_chunks.evaluate(bindings));
    const std::int64_t splits =
        std::clamp<std::int64_t>(std::min(room, count / fewest_keys_per_split), 1, most_kv_splits);
    return round_up(divide_up(count, splits), tile_keys);
  }

  Grid operator()(Bindings bindings) const {
    return {tiles.evaluate(bindings), value_chunks.evaluate(bindings),
            divide_up(keys.evaluate(bindings), keys_per_split(bindings))};
  }
};

std::vector<Launch> attention_launches(const StepRequest& request, const Mma& mma, const AttentionTile& tile,
                                       std::int64_t split_blocks) {
  const AttentionProblem problem(request.step);
  const AttentionGrid grid(problem, tile, split_blocks);
  const bool narrow =
      fits_32_bits(problem.rows() + problem.keys()) && fits_32_bits(problem.out) &&
      std::ranges::all_of(request.step.inputs, [](const View& view) { return fits_32_bits(view); });
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, !narrow);
  const SplitBuffers buffers =
      add_split_buffers(request.schedule, writer, accumulator_type(problem.q.dtype),
                        split_blocks * tile.rows * (tile.v_dim + 4), split_blocks, problem.q.buffer);
  const LateSize causal_offset = [offset = problem.op.causal_offset.value_or(0), queries = problem.q.shape[2],
                                  keys = problem.keys()](Bindings bindings) {
    return std::clamp(offset.evaluate(bindings), -queries.evaluate(bindings), keys.evaluate(bindings));
  };
  const Chip& chip = request.chip;
  const bool direct = chip.direct_loads && tile.in_registers && problem.width == 8 && narrow &&
                      mma.buffers(problem.k) && mma.buffers(problem.v) &&
                      loads_directly(problem.k, tile.qk_dim, tile, chip) &&
                      loads_directly(problem.v, tile.v_dim, tile, chip);
  const int threads = tile.waves * request.chip.wave_size;
  std::vector<Setting> settings = attention_settings(problem, mma, tile, split_blocks > 0, sizes);
  if (direct)
    *std::ranges::find(settings, mma.setting().line, &Setting::line) = Mma::direct_setting(/*chained=*/true);
  if (narrow && mma.buffers(problem.k) && mma.buffers(problem.v)) settings.emplace_back("buffered", true);
  std::vector<Launch> launches;
  const std::string scores = problem.rules.operands(request.schedule, writer, launches);
  const std::string body = text(
      R"({}#include "kernels/matrix/attention.cuh"

{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  const Attention<Config> problem{{
      .q = {},
      .k = {},
      .v = {},
      .out = {},
      .scores = {},
      .rows = {}, .keys = {}, .head_dim = {},
      .value_dim = {}, .causal_offset = {},
      .row_tiles = {}, .key_heads = {},
      .keys_per_split = {}, .partials = {}, .counters = {}}};
  attention(problem);
}}
)",
      mma.include(), struct_text("Config", settings), threads,
      blocks_per_sm(tile, problem, mma, request.chip), heads_text(problem.q, sizes),
      heads_text(problem.k, sizes), heads_text(problem.v, sizes), heads_text(problem.out, sizes), scores,
      sizes.index(problem.rows()), sizes.index(problem.keys()), sizes.index(problem.head_dim()),
      sizes.index(problem.value_dim()), sizes.index(causal_offset), writer.divisor(grid.row_tiles),
      writer.divisor(problem.k.shape[1]),
      sizes.index([grid](Bindings bindings) { return grid.keys_per_split(bindings); }), buffers.partials,
      buffers.counters);
  Kernel kernel = writer.finish("attention", body);
  kernel.grid = grid;
  kernel.threads = threads;
  kernel.shared_bytes = shared_bytes(tile, problem, mma);
  launches.emplace_back(std::move(kernel));
  return launches;
}

double attention_microseconds(const StepRequest& request, const AttentionProblem& problem, const Mma& mma,
                              const AttentionTile& tile, std::int64_t split_blocks) {
  constexpr double load_latency = 0.6;
  constexpr double split_latency = 2;
  const Chip& chip = request.chip;
  const Bindings samples = request.schedule.symbols->samples();
  const AttentionGrid grid(problem, tile, split_blocks);
  const Grid blocks = grid(samples);
  const double queued = std::ceil(static_cast<double>(blocks[0] * blocks[1] * blocks[2]) / chip.sms);
  const double resident = std::min<double>(queued, blocks_per_sm(tile, problem, mma, chip));
  const bool triangular = problem.op.causal_offset && problem.q.shape[2].sample() > tile.rows;
  const double iterations =
      static_cast<double>(grid.keys_per_split(samples)) / tile.keys * (triangular ? 0.6 : 1);

  // The softmax costs about what 48 more elements of the head dimension would. Waves with few rows wait for
  // shared memory.
  const auto dims = static_cast<double>(round_up(problem.head_dim().sample(), tile.qk_dim) + tile.v_dim);
  const double softmax =
      (mma.kind == TensorCores::none ? 12 : 48) * (1 + 0.1 * problem.rules.function_size());
  const double wave_rows = static_cast<double>(tile.rows) / tile.waves;
  const double iteration = 2.0 * tile.rows * tile.keys * (dims + softmax) / mma.flops_per_microsecond *
                           (1.2 + 10 / wave_rows + 12.0 / tile.keys) *
                           std::max(1.0, 6 / (tile.waves * resident));
  const double stalls =
      std::ceil(queued / resident) *
      (2 * load_latency + iterations * std::max(0.0, load_latency - iteration * resident / 2));
  const double reading =
      static_cast<double>(work_of(request.step, samples).bytes) / (chip.bytes_per_second * 1e-6);
  return launch_microseconds + std::hypot(queued * iterations * iteration + stalls, reading) +
         (blocks[2] > 1 ? split_latency : 0);
}

}  // namespace

void add_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const AttentionProblem problem(request.step);
  const Chip& chip = request.chip;
  const Mma mma = mma_for(request, problem.q.dtype, problem.head_dim());
  const auto offer = [&](const AttentionTile& tile, std::int64_t split_blocks) {
    candidates.push_back({.name = text("portable attention {}x{} on {} waves{}", tile.rows, tile.keys,
                                       tile.waves, split_blocks > 0 ? ", split-KV" : ""),
                          .microseconds = attention_microseconds(request, problem, mma, tile, split_blocks),
                          .build = [request, mma, tile, split_blocks] {
                            return attention_launches(request, mma, tile, split_blocks);
                          }});
  };
  const auto shapes = mma.kind == TensorCores::none ? std::span<const AttentionTile>(simt_tiles)
                                                    : std::span<const AttentionTile>(mma_tiles);
  for (const bool last_resort : {false, true}) {
    if (!candidates.empty()) break;
    for (const AttentionTile& shape : shapes) {
      const std::optional<AttentionTile> tile = fitted(shape, problem, mma, chip, last_resort);
      // CDNA has far more room in its registers than in shared memory.
      AttentionTile in_registers = shape;
      in_registers.in_registers = mma.kind == TensorCores::mfma && problem.element_bytes() == 2;
      const std::optional<AttentionTile> unsplit = fitted(in_registers, problem, mma, chip, last_resort);
      if (!tile) {
        if (unsplit) offer(*unsplit, 0);
        continue;
      }
      const std::int64_t split_blocks =
          std::int64_t{chip.sms} * std::min(2, blocks_per_sm(*tile, problem, mma, chip));
      const AttentionGrid grid(problem, *tile, split_blocks);
      const bool has_room = tile->rows <= 64 && 2 * (grid.tiles * grid.value_chunks).sample() <= split_blocks;
      // With a KV cache that can grow, a kernel that splits when it pays replaces the one that never does.
      const bool grows = !problem.keys().is_constant();
      if (has_room && (grows || problem.keys().sample() >= 2 * fewest_keys_per_split))
        offer(*tile, split_blocks);
      if (!has_room || !grows) offer(unsplit.value_or(*tile), 0);
    }
  }
  INGOT_CHECK(!candidates.empty());
}

}  // namespace ingot::gpu
