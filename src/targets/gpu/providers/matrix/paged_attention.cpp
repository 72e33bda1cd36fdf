// Offers kernels/matrix/paged_attention.cuh, and paged_decoding.cuh for the tokens that are alone. Their time
// depends on lengths that only the device knows, so the tuner cannot time them, and the tile follows from
// whether the batch can hold a prompt.
#include "targets/gpu/providers/matrix/paged_attention.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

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

AttentionTile choose_tile(const PagedProblem& paged, bool has_prompts, const Mma& mma, const Chip& chip) {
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

bool has_narrow_indices(const PagedProblem& paged) {
  // A page's own offset is always 64 bits.
  return fits_32_bits(paged.capacity) && fits_32_bits(paged.problem.q) && fits_32_bits(paged.problem.out);
}

/// `tokens_per_tile` is set to how many a run may have.
Kernel paged_kernel(const StepRequest& request, const Mma& mma, bool has_prompts, bool skips_alone,
                    int& tokens_per_tile) {
  PagedProblem paged(request.step);
  AttentionProblem& problem = paged.problem;
  const Chip& chip = request.chip;
  const AttentionTile tile = choose_tile(paged, has_prompts, mma, chip);
  const Dim groups = paged.split_groups(tile.rows);
  tokens_per_tile = has_prompts ? tile.rows / problem.group : 1;

  const int resident = blocks_per_sm(tile, problem, mma, chip);
  const std::int64_t most_blocks = std::int64_t{chip.sms} * std::min(2, resident);
  const auto grid = [blocks = ceil_div(paged.tokens, skips_alone ? tokens_per_tile : 1) * groups,
                     chunks = ceil_div(problem.value_dim(), tile.v_dim), keys = paged.capacity, tile,
                     most_blocks](Bindings bindings) {
    Grid sizes = {blocks.evaluate(bindings), chunks.evaluate(bindings), 1};
    const std::int64_t room = most_blocks / (sizes[0] * sizes[1]);
    sizes[2] = std::clamp<std::int64_t>(std::min(room, divide_up(keys.evaluate(bindings), tile.keys)), 1,
                                        most_kv_splits);
    return sizes;
  };

  KernelWriter writer(request.schedule);
  const SplitBuffers buffers =
      add_split_buffers(request.schedule, writer, accumulator_type(problem.q.dtype),
                        most_blocks * tile.rows * (tile.v_dim + 4), most_blocks, problem.q.buffer);
  const std::string start = paged_kernel_text(
      request, paged, mma, tile, {{"tokens_per_tile", tokens_per_tile}, {"skips_alone", skips_alone}},
      resident, buffers, writer);
  Kernel kernel = writer.finish(
      "paged_attention",
      text("{}#include \"kernels/matrix/paged_attention.cuh\"\n{}  paged_attention(problem);\n}}\n",
           mma.include(), start));
  kernel.grid = grid;
  kernel.threads = tile.waves * chip.wave_size;
  kernel.shared_bytes = shared_bytes(tile, problem, mma);
  return kernel;
}

/// The decoding kernel keeps a number for each token in shared memory.
int most_tokens(const PagedProblem& paged) {
  if (!paged.has_prompts() && !decide_less(1024, paged.tokens)) return 1024;
  return decide_less(2048, paged.tokens) ? 8192 : 2048;
}

int padded_dim(const AttentionProblem& problem) {
  return static_cast<int>(round_up(std::max(problem.head_dim().sample(), problem.value_dim().sample()), 64));
}

/// How many query heads of a KV head a block takes.
int most_heads(const Chip& chip) { return chip.async_copies ? 8 : 16; }

/// An fp8 cache has twice the stages in the same room. Without asynchronous copies the pipeline is in
/// registers, and a wave keeps only its results here.
int decoding_bytes(const PagedProblem& paged, int waves, int stages, const Chip& chip) {
  const AttentionProblem& problem = paged.problem;
  const int dim = padded_dim(problem);
  const int own =
      chip.async_copies ? stages * 64 * dim : 4 * std::min(problem.group, most_heads(chip)) * (dim + 4);
  return waves * (own + 8) + 4 * (most_tokens(paged) + 1);
}

/// Whether the step depends on an earlier one of the same kind that read the same indices.
bool follows_a_layer(const StepRequest& request) {
  constexpr std::ptrdiff_t farthest = 128;
  const Step& step = request.step;
  const std::vector<Step>& steps = request.schedule.steps;
  const auto own = std::ranges::find_if(steps, [&](const Step& other) { return &other == &step; });
  if (own == steps.end()) return false;
  const auto is_alike = [&](const Step& other) {
    if (!other.op || other.op->index() != step.op->index() || other.inputs.size() != step.inputs.size())
      return false;
    for (std::size_t i = 0; i < std::min<std::size_t>(step.inputs.size(), 6); ++i) {
      View view = other.inputs[i];
      if (i < 3 || view.dtype != DType::i64) view.buffer = step.inputs[i].buffer;
      if (view != step.inputs[i]) return false;
    }
    return true;
  };
  std::set<int> needed = {step.inputs[0].buffer};
  for (auto earlier = own; earlier != steps.begin() && own - earlier < farthest;) {
    --earlier;
    if (std::ranges::none_of(writes_of(*earlier),
                             [&](const View* view) { return needed.contains(view->buffer); }))
      continue;
    if (is_alike(*earlier)) return true;
    for (const View* view : reads_of(*earlier)) needed.insert(view->buffer);
  }
  return false;
}

}  // namespace

PagedProblem::PagedProblem(const Step& step)
    : op(std::get<op::PagedAttention>(step.op.value())),
      problem({.scale = op.scale, .causal_offset = 0, .softcap = op.softcap, .has_sinks = op.has_sinks},
              by_heads(step.inputs[0]), step.inputs[1], step.inputs[2], by_heads(step.outputs[0])),
      table(op.has_table ? &step.inputs[5] : nullptr),
      sinks(op.has_sinks ? &step.inputs.back() : nullptr),
      tokens(step.inputs[0].shape[0]),
      capacity(problem.keys() * (table != nullptr ? table->shape[1] : 1)) {}

bool PagedProblem::has_prompts() const {
  return decide_less((table != nullptr ? *table : problem.k).shape[0], tokens);
}

Dim PagedProblem::split_groups(int rows) {
  const int heads_per_key_head = problem.group;
  while (problem.group > rows || heads_per_key_head % problem.group != 0) --problem.group;
  return problem.q.shape[1].fix() / problem.group;
}

std::string paged_kernel_text(const StepRequest& request, const PagedProblem& paged, const Mma& mma,
                              const AttentionTile& tile, std::vector<Setting> settings, int resident,
                              const SplitBuffers& buffers, KernelWriter& writer) {
  const AttentionProblem& problem = paged.problem;
  const bool narrow = has_narrow_indices(paged);
  const IndexWriter sizes(writer, !narrow);
  const std::int64_t groups = problem.q.shape[1].fix() / problem.group;
  const std::vector<Setting> common = attention_settings(problem, mma, tile, /*may_split=*/true, sizes);
  settings.insert(settings.begin(), common.begin(), common.end());
  settings.insert(
      settings.end(),
      {{"Cache", problem.k.dtype},
       {"groups_per_head", static_cast<int>(groups / problem.k.shape[1].fix())},
       {"page_size", paged.table != nullptr ? static_cast<int>(problem.keys().fix()) : 0},
       Setting(text("static constexpr Index window = {};",
                    narrow && paged.op.sliding_window >= INT32_MAX ? 0 : paged.op.sliding_window))});

  const auto pointer = [&](const View* view) { return view != nullptr ? writer.pointer(*view) : "nullptr"; };
  const std::vector<std::string> operands = {".q = " + heads_text(problem.q, sizes),
                                             ".out = " + heads_text(problem.out, sizes),
                                             ".keys = " + sizes.index(problem.keys()),
                                             text(".head_dim = Index({})", writer.size(problem.head_dim())),
                                             text(".value_dim = Index({})", writer.size(problem.value_dim())),
                                             ".key_heads = " + writer.divisor(groups),
                                             ".partials = " + buffers.partials,
                                             ".counters = " + buffers.counters};
  const std::vector<std::string> rest = {heads_text(problem.k, sizes),
                                         heads_text(problem.v, sizes),
                                         pointer(&request.step.inputs[3]),
                                         pointer(&request.step.inputs[4]),
                                         pointer(paged.table),
                                         writer.argument(paged.table != nullptr ? paged.table->shape[1] : 0),
                                         pointer(paged.sinks),
                                         writer.narrow_argument(paged.tokens)};
  return text(R"(
{}
INGOT_KERNEL({}, {}) {{
  using Index = Config::Index;
  const Attention<Config> operands{{
      {}}};
  const PagedAttention<Config> problem{{operands, {}}};
)",
              struct_text("Config", settings), tile.waves * request.chip.wave_size, resident,
              join(operands, ",\n      "), join(rest));
}

bool suits_paged_decoding(const PagedProblem& paged, const Mma& mma, const Chip& chip) {
  const AttentionProblem& problem = paged.problem;
  const int longest = chip.async_copies ? 256 : 4 * chip.wave_size;
  const auto is_short = [&](const Dim& size) { return size.is_constant() && size.sample() <= longest; };
  const auto is_in_whole_pieces = [](const View& pages) { return vector_width(pages, 3, 16) == 16; };
  if (paged.has_fp8_pages() &&
      !(chip.async_copies && is_in_whole_pieces(problem.k) && is_in_whole_pieces(problem.v)))
    return false;
  return mma.kind != TensorCores::none && problem.element_bytes() == 2 && problem.width == 8 &&
         is_short(problem.head_dim()) && is_short(problem.value_dim()) &&
         decoding_bytes(paged, 4, 2, chip) <= chip.shared_bytes_per_block &&
         vector_width(problem.out, 3, 4) == 4 && (paged.table == nullptr || problem.keys().fix() >= 16) &&
         has_narrow_indices(paged) && !decide_less(most_tokens(paged), paged.tokens) &&
         fits_32_bits(problem.k.shape[0]);
}

Kernel paged_decoding_kernel(const StepRequest& request, const Mma& mma, int tokens_per_tile) {
  PagedProblem paged(request.step);
  AttentionProblem& problem = paged.problem;
  const Dim groups = paged.split_groups(most_heads(request.chip));
  const int dim = padded_dim(problem);
  // With few heads latency counts, and a block does better with one long tile than with two.
  const Chip& chip = request.chip;
  const bool has_few_heads = (paged.tokens * groups).sample() <= chip.sms / 2 &&
                             decoding_bytes(paged, 8, 2, chip) <= chip.shared_bytes_per_block;
  // With many heads the pipeline drains often, so a third block gains more than a third stage. Nor are
  // registers worth saving for the next kernel to start early.
  const bool has_many_heads = most_tokens(paged) > 1024 && (paged.tokens * groups).sample() > 4 * chip.sms;
  const int waves = has_few_heads ? 8 : 4;
  const AttentionTile tile = {.rows = 16, .keys = 16 * waves, .waves = waves, .qk_dim = dim, .v_dim = dim};
  const bool is_deep = !has_few_heads && !has_many_heads &&
                       resident_blocks(chip, decoding_bytes(paged, waves, 3, chip), 2) == 2;
  const int stages = is_deep ? 3 : 2;
  const int bytes = decoding_bytes(paged, waves, stages, chip);
  const int resident = resident_blocks(chip, bytes, 16 / waves);
  const std::int64_t sms = request.chip.sms;
  const std::int64_t most_blocks = sms * resident;
  const int part_floats = problem.group * (dim + 4);

  KernelWriter writer(request.schedule);
  const SplitBuffers buffers = add_split_buffers(
      request.schedule, writer, DType::f32, 2 * most_blocks * part_floats, most_blocks, problem.q.buffer);
  const std::string start =
      paged_kernel_text(request, paged, mma, tile,
                        {{"tokens_per_tile", tokens_per_tile},
                         {"dim", dim},
                         {"key_heads", static_cast<int>(problem.k.shape[1].fix())},
                         {"stages", paged.has_fp8_pages() ? 2 * stages : stages},
                         {"follows", follows_a_layer(request)}},
                        std::max(resident, dim <= 128 && !has_many_heads ? 16 / waves : 1), buffers, writer);
  // The kernel counts spans in 32 bits, and must serve any length that the table has room for.
  const Dim tiles = paged.tokens * groups * ceil_div(paged.capacity, tile.keys);
  const std::string span = writer.divisor(floor_div(tiles, std::int64_t{1} << 30) + 1);
  Kernel kernel = writer.finish("paged_decoding", text(R"({}#include "kernels/matrix/paged_decoding.cuh"
{}  PagedDecoding<Config>(problem, {}).run();
}}
)",
                                                       mma.include(), start, span));
  // Blocks that turn out idle would keep the next kernel from starting early.
  kernel.grid = [tiles, sms, most_blocks](Bindings bindings) {
    const std::int64_t most_tiles = tiles.evaluate(bindings);
    return Grid{std::min({most_tiles, round_up(divide_up(most_tiles, 2), sms), most_blocks}), 1, 1};
  };
  kernel.threads = waves * chip.wave_size;
  kernel.shared_bytes = bytes;
  return kernel;
}

void add_paged_attention_candidates(const StepRequest& request, std::vector<Candidate>& candidates) {
  const PagedProblem paged(request.step);
  const Mma mma = mma_for(request, paged.problem.q.dtype);
  const bool has_prompts = paged.has_prompts();
  const bool decodes_apart = suits_paged_decoding(paged, mma, request.chip);
  const auto bytes = static_cast<double>(work_of(request.step, request.schedule.symbols->samples()).bytes);
  const auto build = [request, mma, has_prompts, decodes_apart] {
    std::vector<Launch> launches;
    int tokens_per_tile = 1;
    if (has_prompts || !decodes_apart)
      launches.emplace_back(paged_kernel(request, mma, has_prompts, decodes_apart, tokens_per_tile));
    if (decodes_apart) launches.emplace_back(paged_decoding_kernel(request, mma, tokens_per_tile));
    return launches;
  };
  candidates.push_back(
      {.name = text("portable paged attention, {}", has_prompts ? "with prompts" : "decoding"),
       .microseconds = launch_microseconds + bytes / (request.chip.bytes_per_second * 1e-6),
       .build = build});
}

}  // namespace ingot::gpu
