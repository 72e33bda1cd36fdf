// Offers kernels/matrix/attention.cuh, the portable flash attention: each tile of queries by keys that fits
// the chip's registers and shared memory, with split-KV where the queries alone would leave SMs idle.
#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "targets/gpu/providers/matrix/attention_rules.h"
#include "targets/gpu/providers/matrix/families.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// A configuration of kernels/matrix/attention.cuh.
struct AttentionTile {
  int rows = 0;
  int keys = 0;
  int waves = 0;
  /// How much of a key and of a value it holds.
  int qk_dim = 0;
  int v_dim = 0;
};

constexpr AttentionTile mma_tiles[] = {{128, 64, 4}, {128, 32, 4}, {128, 128, 8}, {128, 64, 8}, {256, 64, 8},
                                       {64, 128, 4}, {64, 64, 4},  {64, 32, 4},   {32, 128, 2}};
constexpr AttentionTile simt_tiles[] = {{128, 32, 4}, {64, 64, 4}, {64, 32, 4}, {32, 32, 4}};
constexpr int shortest_chunk = 16;
constexpr std::int64_t few_keys = 64;
/// A block's share of the keys must be worth the cost of combining it.
constexpr std::int64_t fewest_keys_per_split = 128;
constexpr std::int64_t most_splits = 64;

/// What the kernel needs to know of a step.
struct Problem {
  op::Attention op;
  View q, k, v, out;
  std::optional<View> mask;
  int group = 1;
  int width = 1;
  bool mask_per_key = false;

  explicit Problem(const Step& step)
      : op(std::get<op::Attention>(*step.op)),
        q(step.inputs[0]),
        k(step.inputs[1]),
        v(step.inputs[2]),
        out(step.outputs[0]),
        group(static_cast<int>(q.shape[1].fix() / k.shape[1].fix())),
        width(full_width(q.dtype)) {
    for (const View* view : {&q, &k, &v}) width = vector_width(*view, 3, width);
    if (step.inputs.size() == 4) {
      mask = step.inputs[3];
      const auto repeats = [&](int axis) { return mask->shape[axis] == 1 || mask->strides[axis] == 0; };
      mask_per_key = repeats(2) && (group == 1 || repeats(1));
    }
  }

  Dim rows() const { return q.shape[2] * group; }
  const Dim& keys() const { return k.shape[2]; }
  const Dim& head_dim() const { return q.shape[3]; }
  const Dim& value_dim() const { return v.shape[3]; }
  int element_bytes() const { return static_cast<int>(size_of(q.dtype)); }
  int real_bytes() const { return std::max(element_bytes(), 4); }
};

/// Split-KV is decided for each request, as far as it takes to fill the chip, since a KV cache grows.
struct AttentionGrid {
  Dim row_tiles;
  Dim tiles;
  Dim value_chunks;
  Dim keys;
  int tile_keys = 0;
  /// 0 for no splitting.
  std::int64_t most_blocks = 0;

  AttentionGrid(const Problem& problem, const AttentionTile& tile, std::int64_t blocks)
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
        std::clamp<std::int64_t>(std::min(room, count / fewest_keys_per_split), 1, most_splits);
    return round_up(divide_up(count, splits), tile_keys);
  }

  Grid operator()(Bindings bindings) const {
    return {tiles.evaluate(bindings), value_chunks.evaluate(bindings),
            divide_up(keys.evaluate(bindings), keys_per_split(bindings))};
  }
};

int line_length(int elements) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(elements))); }

bool passes_weights_in_registers(const Problem& problem, const Mma& mma) {
  return mma.kind != TensorCores::none && problem.element_bytes() == 2;
}

int shared_bytes(const AttentionTile& tile, const Problem& problem, const Mma& mma) {
  const int weights = passes_weights_in_registers(problem, mma) ? 0 : tile.rows * tile.keys;
  const int operands =
      (tile.rows + tile.keys) * line_length(tile.qk_dim) + tile.keys * line_length(tile.v_dim) + weights;
  return std::max(operands * problem.element_bytes(), tile.rows * (tile.v_dim + 8) * problem.real_bytes());
}

/// An estimate of a thread's registers.
int registers(const AttentionTile& tile, const Problem& problem, const Mma& mma, const Chip& chip) {
  const int threads = tile.waves * chip.wave_size;
  const int accumulators = tile.rows * (tile.keys + tile.v_dim) * problem.real_bytes() / 4 / threads;
  const int mask = !problem.mask          ? 0
                   : problem.mask_per_key ? tile.keys / 8
                                          : tile.rows * tile.keys / 2 / threads;
  const int in_transit = chip.async_copies ? 0
                                           : tile.keys * std::max(tile.qk_dim, tile.v_dim) / threads *
                                                 problem.element_bytes() / 4;
  // A WMMA fragment takes up to eight registers.
  const int operands = mma.kind == TensorCores::none ? 120 : mma.kind == TensorCores::wmma ? 130 : 60;
  return accumulators + mask + in_transit + operands;
}

/// Gives the tile as much of each key and value as the chip has room for.
std::optional<AttentionTile> fitted(AttentionTile tile, const Problem& problem, const Mma& mma,
                                    const Chip& chip, bool last_resort) {
  // One pass of a wave must cover a line.
  const int longest = 32 * problem.width;
  const int shortest = std::max(shortest_chunk, mma.step_bytes() / problem.element_bytes());
  const auto chunk = [&](const Dim& size, int limit) {
    const auto whole = static_cast<int>(round_up(std::min<std::int64_t>(size.sample(), limit), shortest));
    return mma.kind == TensorCores::none ? line_length(whole) : whole;
  };
  for (int limit = longest; limit >= (last_resort ? shortest : longest); limit /= 2) {
    tile.qk_dim = chunk(problem.head_dim(), limit);
    tile.v_dim = chunk(problem.value_dim(), limit);
    if (shared_bytes(tile, problem, mma) <= chip.shared_bytes_per_block &&
        registers(tile, problem, mma, chip) <= 255)
      return tile;
  }
  return std::nullopt;
}

int blocks_per_sm(const AttentionTile& tile, const Problem& problem, const Mma& mma, const Chip& chip) {
  const int by_registers = 64 * 1024 / (tile.waves * chip.wave_size * registers(tile, problem, mma, chip));
  return resident_blocks(chip, shared_bytes(tile, problem, mma), std::clamp(by_registers, 1, 4));
}

std::string heads_text(const View& view, const IndexWriter& sizes) {
  KernelWriter& writer = sizes.writer();
  return text("{{{}, {}, {}, {}}}", writer.pointer(view), writer.argument(view.strides[0]),
              writer.argument(view.strides[1]), sizes.index(view.strides[2]));
}

std::string config_text(const Problem& problem, const Mma& mma, const AttentionTile& tile, bool may_split,
                        const IndexWriter& sizes) {
  const DType type = problem.q.dtype;
  const Setting scale(text("static constexpr double scale = __builtin_bit_cast(double, {:#x}ULL);  // {}",
                           std::bit_cast<std::uint64_t>(problem.op.scale), problem.op.scale));
  return struct_text(
      "Config",
      {Setting(sizes.definition()),
       {"Type", type},
       {"Mask", problem.mask ? problem.mask->dtype : type},
       mma.setting(),
       {"rows", tile.rows},
       {"keys", tile.keys},
       {"waves", tile.waves},
       {"qk_dim", tile.qk_dim},
       {"v_dim", tile.v_dim},
       {"long_head", !problem.head_dim().is_constant() || problem.head_dim().sample() > tile.qk_dim},
       {"width", problem.width},
       {"out_width", vector_width(problem.out, 3, full_width(type))},
       {"mask_width", problem.mask ? vector_width(*problem.mask, 3, 2) : 1},
       {"masked", problem.mask.has_value()},
       {"mask_per_key", problem.mask_per_key},
       {"few_keys", problem.element_bytes() == 2 && problem.keys().sample() <= few_keys},
       {"group", problem.group},
       scale,
       {"causal", problem.op.causal_offset.has_value()},
       Setting(attention_rules_text(problem.op)),
       {"may_split", may_split}});
}

Kernel attention_kernel(const StepRequest& request, const Mma& mma, const AttentionTile& tile,
                        std::int64_t split_blocks) {
  const Problem problem(request.step);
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
  const int threads = tile.waves * request.chip.wave_size;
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
      .mask = {},
      .mask_key_stride = {}, .rows = {}, .keys = {}, .head_dim = {},
      .value_dim = {}, .causal_offset = {},
      .row_tiles = {}, .key_heads = {},
      .keys_per_split = {}, .partials = {}, .counters = {}}};
  attention(problem);
}}
)",
      mma.include(), config_text(problem, mma, tile, split_blocks > 0, sizes), threads,
      blocks_per_sm(tile, problem, mma, request.chip), heads_text(problem.q, sizes),
      heads_text(problem.k, sizes), heads_text(problem.v, sizes), heads_text(problem.out, sizes),
      problem.mask ? heads_text(*problem.mask, sizes) : "{}",
      sizes.index(problem.mask ? problem.mask->strides[3] : 0), sizes.index(problem.rows()),
      sizes.index(problem.keys()), sizes.index(problem.head_dim()), sizes.index(problem.value_dim()),
      sizes.index(causal_offset), writer.divisor(grid.row_tiles), writer.divisor(problem.k.shape[1]),
      sizes.index([grid](Bindings bindings) { return grid.keys_per_split(bindings); }), buffers.partials,
      buffers.counters);
  Kernel kernel = writer.finish("attention", body);
  kernel.grid = grid;
  kernel.threads = threads;
  kernel.shared_bytes = shared_bytes(tile, problem, mma);
  return kernel;
}

double attention_microseconds(const StepRequest& request, const Problem& problem, const Mma& mma,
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
  const double softmax = mma.kind == TensorCores::none ? 12 : 48;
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
  const Problem problem(request.step);
  const Chip& chip = request.chip;
  const Mma mma = mma_for(request, problem.q.dtype);
  const auto offer = [&](const AttentionTile& tile, std::int64_t split_blocks) {
    candidates.push_back({.name = text("portable attention {}x{} on {} waves{}", tile.rows, tile.keys,
                                       tile.waves, split_blocks > 0 ? ", split-KV" : ""),
                          .microseconds = attention_microseconds(request, problem, mma, tile, split_blocks),
                          .build = [request, mma, tile, split_blocks] {
                            return std::vector<Launch>{attention_kernel(request, mma, tile, split_blocks)};
                          }});
  };
  const auto shapes = mma.kind == TensorCores::none ? std::span<const AttentionTile>(simt_tiles)
                                                    : std::span<const AttentionTile>(mma_tiles);
  for (const bool last_resort : {false, true}) {
    if (!candidates.empty()) break;
    for (const AttentionTile& shape : shapes) {
      const std::optional<AttentionTile> tile = fitted(shape, problem, mma, chip, last_resort);
      if (!tile) continue;
      const std::int64_t split_blocks =
          std::int64_t{chip.sms} * std::min(2, blocks_per_sm(*tile, problem, mma, chip));
      const AttentionGrid grid(problem, *tile, split_blocks);
      const bool has_room = tile->rows <= 64 && 2 * (grid.tiles * grid.value_chunks).sample() <= split_blocks;
      // With a KV cache that can grow, a kernel that splits when it pays replaces the one that never does.
      const bool grows = !problem.keys().is_constant();
      if (has_room && (grows || problem.keys().sample() >= 2 * fewest_keys_per_split))
        offer(*tile, split_blocks);
      if (!has_room || !grows) offer(*tile, 0);
    }
  }
  INGOT_CHECK(!candidates.empty());
}

}  // namespace ingot::gpu
