// Offers kernels/matrix/paged_attention.cuh. Its time depends on lengths that only the device knows, so the
// tuner cannot time it, and the tile follows from whether the batch can hold a prompt.
#include <algorithm>
#include <bit>

#include "base/check.h"
#include "targets/gpu/providers/matrix/attention_tiles.h"
#include "targets/gpu/providers/matrix/families.h"

namespace ingot::gpu {
namespace {

/// The first that fits is taken. In decoding only one wave has rows, and the others help it to load.
constexpr AttentionTile decoding_tiles[] = {{64, 128, 4}, {64, 64, 4}, {64, 32, 4}};
constexpr AttentionTile prompt_tiles[] = {{128, 64, 4}, {64, 64, 4}, {64, 32, 4}};
constexpr AttentionTile simt_tiles[] = {{32, 32, 4}};

/// [tokens, heads, d] as [1, heads, tokens, d].
View by_heads(const View& tokens) {
  View view = transposed(tokens, AxisOrder{1, 0, 2});
  view.shape.insert(view.shape.begin(), 1);
  view.strides.insert(view.strides.begin(), 0);
  return view;
}

struct Paged {
  explicit Paged(const Step& step)
      : op(std::get<op::PagedAttention>(*step.op)),
        problem({.scale = op.scale, .causal_offset = 0}, by_heads(step.inputs[0]), step.inputs[1],
                step.inputs[2], by_heads(step.outputs[0])),
        table(op.has_table ? &step.inputs[5] : nullptr),
        sinks(op.has_sinks ? &step.inputs.back() : nullptr),
        tokens(step.inputs[0].shape[0]),
        capacity(problem.keys() * (table != nullptr ? table->shape[1] : 1)) {}

  const op::PagedAttention& op;
  AttentionProblem problem;
  const View* table;
  const View* sinks;
  Dim tokens;
  /// The most keys that a sequence can have.
  Dim capacity;
};

AttentionTile choose_tile(const Paged& paged, bool has_prompts, const Mma& mma, const Chip& chip) {
  const std::span<const AttentionTile> shapes = mma.kind == TensorCores::none
                                                    ? std::span<const AttentionTile>(simt_tiles)
                                                : has_prompts ? prompt_tiles
                                                              : decoding_tiles;
  for (const bool last_resort : {false, true}) {
    for (const AttentionTile& shape : shapes) {
      if (const auto tile = fitted(shape, paged.problem, mma, chip, last_resort)) return *tile;
    }
  }
  INGOT_UNREACHABLE();
}

Kernel paged_kernel(const StepRequest& request, const Mma& mma, bool has_prompts) {
  Paged paged(request.step);
  AttentionProblem& problem = paged.problem;
  const Chip& chip = request.chip;
  const AttentionTile tile = choose_tile(paged, has_prompts, mma, chip);
  const int heads_per_key_head = problem.group;
  while (problem.group > tile.rows || heads_per_key_head % problem.group != 0) --problem.group;
  const Dim groups = problem.q.shape[1].fix() / problem.group;

  const std::int64_t most_blocks =
      std::int64_t{chip.sms} * std::min(2, blocks_per_sm(tile, problem, mma, chip));
  const auto grid = [blocks = paged.tokens * groups, chunks = ceil_div(problem.value_dim(), tile.v_dim),
                     keys = paged.capacity, tile, most_blocks](Bindings bindings) {
    Grid sizes = {blocks.evaluate(bindings), chunks.evaluate(bindings), 1};
    const std::int64_t room = most_blocks / (sizes[0] * sizes[1]);
    sizes[2] = std::clamp<std::int64_t>(std::min(room, divide_up(keys.evaluate(bindings), tile.keys)), 1,
                                        most_kv_splits);
    return sizes;
  };

  // A page's own offset is always 64 bits.
  const bool narrow = fits_32_bits(paged.capacity) && fits_32_bits(problem.q) && fits_32_bits(problem.out);
  KernelWriter writer(request.schedule);
  const IndexWriter sizes(writer, !narrow);
  const SplitBuffers buffers =
      add_split_buffers(request.schedule, writer, accumulator_type(problem.q.dtype),
                        most_blocks * tile.rows * (tile.v_dim + 4), most_blocks, problem.q.buffer);
  std::vector<Setting> settings = attention_settings(problem, mma, tile, /*may_split=*/true, sizes);
  settings.insert(
      settings.end(),
      {{"tokens_per_tile", has_prompts ? tile.rows / problem.group : 1},
       {"groups_per_head", heads_per_key_head / problem.group},
       {"page_size", paged.table != nullptr ? static_cast<int>(problem.keys().fix()) : 0},
       Setting(text("static constexpr Index window = {};",
                    narrow && paged.op.sliding_window >= INT32_MAX ? 0 : paged.op.sliding_window)),
       {"has_sinks", paged.op.has_sinks}});
  if (paged.op.softcap != 0) settings.push_back(exact_setting("softcap", paged.op.softcap));

  const int threads = tile.waves * chip.wave_size;
  const auto pointer = [&](const View* view) { return view != nullptr ? writer.pointer(*view) : "nullptr"; };
  const std::string body = text(
      R"({}#include "kernels/matrix/paged_attention.cuh"

{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  const Attention<Config> operands{{
      .q = {},
      .k = {},
      .v = {},
      .out = {},
      .head_dim = {}, .value_dim = {}, .key_heads = {}, .partials = {}, .counters = {}}};
  paged_attention(PagedAttention<Config>{{operands, {}, {}, {}, {}, {}, {}}});
}}
)",
      mma.include(), struct_text("Config", settings), threads, blocks_per_sm(tile, problem, mma, chip),
      heads_text(problem.q, sizes), heads_text(problem.k, sizes), heads_text(problem.v, sizes),
      heads_text(problem.out, sizes), sizes.index(problem.head_dim()), sizes.index(problem.value_dim()),
      writer.divisor(groups), buffers.partials, buffers.counters, writer.pointer(request.step.inputs[3]),
      writer.pointer(request.step.inputs[4]), pointer(paged.table),
      writer.argument(paged.table != nullptr ? paged.table->shape[1] : 0), pointer(paged.sinks),
      writer.narrow_argument(paged.tokens));
  Kernel kernel = writer.finish("paged_attention", body);
  kernel.grid = grid;
  kernel.threads = threads;
  kernel.shared_bytes = shared_bytes(tile, problem, mma);
  return kernel;
}

}  // namespace

void add_paged_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const Paged paged(request.step);
  const Mma mma = mma_for(request, paged.problem.q.dtype);
  const bool has_prompts =
      decide_less((paged.table != nullptr ? *paged.table : paged.problem.k).shape[0], paged.tokens);
  const auto bytes = static_cast<double>(work_of(request.step, request.schedule.symbols->samples()).bytes);
  candidates.push_back(
      {.name = text("portable paged attention, {}", has_prompts ? "with prompts" : "decoding"),
       .microseconds = launch_microseconds + bytes / (request.chip.bytes_per_second * 1e-6),
       .build = [request, mma, has_prompts] {
         return std::vector<Launch>{paged_kernel(request, mma, has_prompts)};
       }});
}

}  // namespace ingot::gpu
