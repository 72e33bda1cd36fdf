#include "targets/gpu/providers/matrix/attention_tiles.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "base/check.h"
#include "targets/gpu/providers/matrix/attention_rules.h"

namespace ingot::gpu {
namespace {

constexpr int shortest_chunk = 16;
constexpr std::int64_t few_keys = 64;

int line_length(int elements) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(elements))); }

bool passes_weights_in_registers(const AttentionProblem& problem, const Mma& mma) {
  return mma.kind != TensorCores::none && problem.element_bytes() == 2;
}

bool has_long_head(const AttentionTile& tile, const AttentionProblem& problem) {
  return !problem.head_dim().is_constant() || problem.head_dim().sample() > tile.qk_dim;
}

/// An estimate of a thread's registers.
int registers(const AttentionTile& tile, const AttentionProblem& problem, const Mma& mma, const Chip& chip) {
  const int threads = tile.waves * chip.wave_size;
  const int accumulators = tile.rows * (tile.keys + tile.v_dim) * problem.real_bytes() / 4 / threads;
  const AttentionExtras<View>& extras = problem.rules.extras();
  const int matrix = tile.rows * tile.keys / 2 / threads;
  const int mask = !extras.mask               ? 0
                   : problem.rules.has_bits() ? tile.rows * tile.keys / 8 / threads
                   : problem.mask_per_key     ? tile.keys / 8
                                              : matrix;
  const int bias = extras.bias || extras.row_bias ? matrix : 0;
  const int in_transit = chip.async_copies ? 0
                                           : tile.keys * std::max(tile.qk_dim, tile.v_dim) / threads *
                                                 problem.element_bytes() / 4;
  // A WMMA fragment takes up to eight registers.
  const int operands = mma.kind == TensorCores::none || mma.tf32x3 ? 120
                       : mma.kind == TensorCores::wmma             ? 130
                                                                   : 60;
  const int queries = tile.in_registers ? tile.rows * tile.qk_dim / 2 / threads : 0;
  return accumulators + mask + bias + in_transit + operands + queries;
}

}  // namespace

AttentionProblem::AttentionProblem(const op::Attention& its_op, View queries, View keys, View values,
                                   View results)
    : op(its_op),
      q(std::move(queries)),
      k(std::move(keys)),
      v(std::move(values)),
      out(std::move(results)),
      rules(its_op),
      group(static_cast<int>(q.shape[1].fix() / k.shape[1].fix())),
      width(full_width(q.dtype)) {
  for (const View* view : {&q, &k, &v}) width = vector_width(*view, 3, width);
}

AttentionProblem::AttentionProblem(const Step& step)
    : AttentionProblem(std::get<op::Attention>(*step.op), step.inputs[0], step.inputs[1], step.inputs[2],
                       step.outputs[0]) {
  rules = ScoreRules(step);
  const std::optional<View>& mask = rules.extras().mask;
  mask_per_key = mask && repeats_along(*mask, 2) && (group == 1 || repeats_along(*mask, 1));
}

int shared_bytes(const AttentionTile& tile, const AttentionProblem& problem, const Mma& mma) {
  if (tile.in_registers) {
    const int keys_and_values = tile.keys * (line_length(tile.qk_dim) + line_length(tile.v_dim));
    return std::max(tile.rows * line_length(tile.qk_dim), keys_and_values) * problem.element_bytes();
  }
  const int weights = passes_weights_in_registers(problem, mma) ? 0 : tile.rows * tile.keys;
  const int operands =
      (tile.rows + tile.keys) * line_length(tile.qk_dim) + tile.keys * line_length(tile.v_dim) + weights;
  return std::max(operands * problem.element_bytes(), tile.rows * (tile.v_dim + 8) * problem.real_bytes());
}

std::optional<AttentionTile> fitted(AttentionTile tile, const AttentionProblem& problem, const Mma& mma,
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
    if (tile.in_registers && has_long_head(tile, problem)) return std::nullopt;
    if (shared_bytes(tile, problem, mma) <= chip.shared_bytes_per_block &&
        registers(tile, problem, mma, chip) <= 255)
      return tile;
  }
  return std::nullopt;
}

int blocks_per_sm(const AttentionTile& tile, const AttentionProblem& problem, const Mma& mma,
                  const Chip& chip) {
  // AMD's register files are twice as large as NVIDIA's.
  const int register_file = (mma.has_mainloop() ? 128 : 64) * 1024;
  const int by_registers =
      register_file / (tile.waves * chip.wave_size * registers(tile, problem, mma, chip));
  return resident_blocks(chip, shared_bytes(tile, problem, mma), std::clamp(by_registers, 1, 4));
}

std::string heads_text(const View& view, const IndexWriter& sizes) {
  KernelWriter& writer = sizes.writer();
  return text("{{{}, {}, {}, {}}}", writer.pointer(view), writer.argument(view.strides[0]),
              writer.argument(view.strides[1]), sizes.index(view.strides[2]));
}

std::vector<Setting> attention_settings(const AttentionProblem& problem, const Mma& mma,
                                        const AttentionTile& tile, bool may_split, const IndexWriter& sizes) {
  const DType type = problem.q.dtype;
  std::vector<Setting> settings = {
      Setting(sizes.definition()),
      {"Type", type},
      mma.setting(),
      {"rows", tile.rows},
      {"keys", tile.keys},
      {"waves", tile.waves},
      {"qk_dim", tile.qk_dim},
      {"v_dim", tile.v_dim},
      {"long_head", has_long_head(tile, problem)},
      {"width", problem.width},
      {"out_width", vector_width(problem.out, 3, full_width(type))},
      {"mask_per_key", problem.mask_per_key},
      {"few_keys", problem.element_bytes() == 2 && problem.keys().sample() <= few_keys},
      {"group", problem.group},
      exact_setting("scale", problem.op.scale),
      {"may_split", may_split}};
  std::ranges::copy(problem.rules.settings(), std::back_inserter(settings));
  if (tile.in_registers) settings.emplace_back("in_registers", true);
  return settings;
}

}  // namespace ingot::gpu
