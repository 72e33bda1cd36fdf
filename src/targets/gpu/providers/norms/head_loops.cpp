// The loops after a QKV projection, such as RoPE, a norm of each head, or a copy into a joined sequence, each
// read a head at a time. Four threads of a GEMM's epilogue hold a whole head, so they can run those loops on
// their registers. The weights' columns and the results keep their order.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "schedule/region.h"
#include "targets/gpu/codegen/tile.h"
#include "targets/gpu/codegen/tile_code.h"
#include "targets/gpu/providers/norms/fusion.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

constexpr std::int64_t shortest_head = 32;
constexpr std::int64_t longest_head = 128;

std::vector<int> loads_from(const Fused& loop, int buffer) {
  std::vector<int> loads = instructions_of(loop, Kind::load);
  std::erase_if(loads, [&](int load) { return loop.instructions[load].view.buffer != buffer; });
  return loads;
}

/// The axis along which a view runs backwards, or -1.
int mirrored_axis(const View& view) {
  const auto found =
      std::ranges::find_if(view.strides, [](const Dim& stride) { return stride.sample() < 0; });
  return found == view.strides.end() ? -1 : static_cast<int>(found - view.strides.begin());
}

/// How many last axes make a head: those that are reduced, or the two of a rotation. 0 if neither tells.
int head_rank(const Fused& loop, int buffer) {
  if (loop.reduced_rank > 0) return loop.reduced_rank;
  const auto is_mirrored = [&](int load) { return mirrored_axis(loop.instructions[load].view) >= 0; };
  return loop.shape.size() > 2 && std::ranges::any_of(loads_from(loop, buffer), is_mirrored) ? 2 : 0;
}

/// Cuts the last axis into heads. A transposition is refused, since an epilogue would scatter its stores.
bool split_last_axis(Fused& loop, std::int64_t size) {
  if (loop.shape.empty() || loop.shape.back().known_divisor() % size != 0 ||
      std::ranges::any_of(loop.stores, [](const Store& store) { return store.view.strides.back() != 1; }))
    return false;
  loop.shape.back() = floor_div(loop.shape.back(), size);
  loop.shape.emplace_back(size);
  for (View* view : loop.views()) {
    view->shape = loop.shape;
    view->strides.push_back(view->strides.back());
    view->strides.end()[-2] *= size;
  }
  return true;
}

/// Nothing unless the loop reads whole heads of every row of `results`.
std::optional<HeadLoop> as_head_loop(Fused loop, const View& results, std::int64_t size) {
  const auto is_indexed = [](const Instruction& instruction) { return instruction.index >= 0; };
  if (std::ranges::any_of(loop.instructions, is_indexed) || std::ranges::any_of(loop.stores, &Store::per_row))
    return std::nullopt;
  loop.reduced_rank = head_rank(loop, results.buffer);
  if (loop.reduced_rank == 0 && !split_last_axis(loop, size)) return std::nullopt;
  loop.reduced_rank = std::max(loop.reduced_rank, 1);
  const int kept_rank = static_cast<int>(loop.shape.size()) - loop.reduced_rank;
  const std::span head = std::span(loop.shape).subspan(kept_rank);
  const bool has_pairs = head.size() == 2 && head[1] == 2;
  const bool has_halves = head.size() == 2 && head[0] == 2 && size >= 2 * shortest_head;
  if (product(head) != size || (head.size() > 1 && !has_pairs && !has_halves)) return std::nullopt;

  const std::vector<int> loads = loads_from(loop, results.buffer);
  const auto forwards = [&](int load) {
    View view = loop.instructions[load].view;
    if (const int axis = mirrored_axis(view); axis >= kept_rank && view.shape[axis] == 2) {
      view.offset += view.strides[axis];
      view.strides[axis] = -view.strides[axis];
    }
    return view;
  };
  AxisOrder order = order_of(forwards(loads.at(0)));
  if (!std::ranges::equal(std::span(order).subspan(kept_rank),
                          std::span<const int>(row_major_order(std::ssize(order))).subspan(kept_rank)))
    return std::nullopt;
  permute_axes(loop, order);

  const View read = forwards(loads[0]);
  const Dim& rows = results.shape[0];
  const Dim first = read.offset - results.offset;
  const std::int64_t heads = product(read.shape).sample() / rows.sample() / size;
  if (!first.is_constant() || first.sample() % size != 0 || product(read.shape) != rows * (heads * size) ||
      first.sample() + heads * size > results.shape[1].sample())
    return std::nullopt;
  const std::optional<View> matrix = reshaped(read, {rows, heads * size});
  if (!matrix || matrix->strides != results.strides || matrix->dtype != results.dtype) return std::nullopt;

  // The heads of a row must share all else that the loop loads, and the guards of those loads.
  const std::vector<AxisFlags> varying = varying_axes(loop);
  for (const int load : instructions_of(loop, Kind::load)) {
    for (int axis = 0; loop.instructions[load].view.buffer != results.buffer && axis < kept_rank; ++axis) {
      const bool moves_in_row =
          read.shape[axis] != 1 && read.strides[axis].known_divisor() % results.shape[1].sample() != 0;
      if (moves_in_row && varying[load][axis]) return std::nullopt;
    }
  }

  HeadLoop found = {.first_column = first.sample(), .heads = heads};
  for (const int load : loads) {
    const Instruction& instruction = loop.instructions[load];
    if (instruction.guard >= 0 || forwards(load) != read) return std::nullopt;
    (has_halves && instruction.view != read ? found.opposite : found.own).push_back(load);
  }
  found.loop = std::move(loop);
  return found;
}

/// Whether a view of the results may touch the loop's columns.
bool may_touch(const View& view, const View& results, const HeadLoop& heads, std::int64_t size) {
  const std::int64_t pitch = results.strides[0].sample();
  const Dim offset = view.offset - results.offset;
  if (!offset.is_constant() || offset.sample() < 0) return true;
  std::int64_t first = offset.sample() % pitch;
  std::int64_t last = first;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const Dim& stride = view.strides[axis];
    if (view.shape[axis] == 1 || stride.known_divisor() % pitch == 0) continue;
    if (!stride.is_constant() || !view.shape[axis].is_constant()) return true;
    (stride.sample() < 0 ? first : last) += (view.shape[axis].sample() - 1) * stride.sample();
  }
  return first < 0 || last >= pitch ||
         (first < heads.first_column + heads.heads * size && last >= heads.first_column);
}

/// The size of a head, as the first loop that tells it has it. If none tells one that fits, it is the
/// shortest, which suits any elementwise loop.
std::int64_t head_size(const Dataflow& flow, int buffer) {
  for (const int reader : flow.readers(buffer)) {
    const Step& step = flow.schedule().steps[reader];
    const int rank = step.op ? 0 : head_rank(step.fused, buffer);
    if (rank == 0) continue;
    const Dim size = product(std::span(step.fused.shape).last(rank));
    const bool fits = size.is_constant() && size.sample() >= shortest_head && size.sample() <= longest_head &&
                      std::has_single_bit(static_cast<std::uint64_t>(size.sample()));
    return fits ? size.sample() : shortest_head;
  }
  return shortest_head;
}

/// The GEMM with the loops that it can take, and the positions of them all.
std::optional<std::pair<Step, Region>> with_head_loops(int position, const Dataflow& flow,
                                                       const ReservedSteps& taken) {
  // With fewer rows the loops form a chain, which costs one short launch.
  constexpr std::int64_t fewest_rows = 128;
  const Schedule& schedule = flow.schedule();
  const Step& gemm = schedule.steps[position];
  if (!has_matrix_of_results(gemm) || !std::holds_alternative<op::MatMul>(gemm.op.value()) ||
      gemm.fused.stores.size() != 1 || extras_of(gemm).takes_results())
    return std::nullopt;
  const std::optional<View> results = as_matrix(gemm, gemm.fused.stores[0].view);
  if (!results || !store_of(gemm, *results) || results->shape[0].sample() < fewest_rows ||
      !is_dense(*results) || schedule.buffers[results->buffer].kind != Buffer::Kind::scratch ||
      flow.writers(results->buffer).size() > 1)
    return std::nullopt;
  const std::int64_t size = head_size(flow, results->buffer);
  if (results->shape[1].sample() % size != 0 || taken.contains(position)) return std::nullopt;

  EpilogueExtras extras = extras_of(gemm);
  extras.head_size = static_cast<int>(size);
  Region region = {{position}};
  const std::vector<int>& readers = flow.readers(results->buffer);
  for (const int reader : std::set(readers.begin(), readers.end())) {
    const Step& step = schedule.steps[reader];
    std::optional<HeadLoop> heads =
        step.op || taken.contains(reader) ? std::nullopt : as_head_loop(step.fused, *results, size);
    const auto needs_columns = [&](int other) {
      const bool has_index = std::ranges::any_of(
          schedule.steps[other].fused.instructions,
          [&](const auto& load) { return load.index >= 0 && load.view.buffer == results->buffer; });
      return other != reader &&
             (has_index || std::ranges::any_of(reads_of(schedule.steps[other]), [&](const View* view) {
                return view->buffer == results->buffer && may_touch(*view, *results, *heads, size);
              }));
    };
    // The loops run in no order, so none may read what another stores.
    const auto is_from_region = [&](const View* view) {
      return view->buffer != results->buffer &&
             std::ranges::find_first_of(flow.writers(view->buffer), region.steps) !=
                 flow.writers(view->buffer).end();
    };
    if (!heads || std::ranges::any_of(readers, needs_columns) ||
        std::ranges::any_of(reads_of(step), is_from_region))
      continue;
    region.steps.push_back(reader);
    if (flow.join(region)) {
      extras.head_loops.push_back(*std::move(heads));
    } else {
      region.steps.pop_back();
    }
  }
  if (extras.head_loops.empty()) return std::nullopt;
  Step joined = gemm;
  joined.name = flow.join(region).value().name;
  joined.extras = std::make_shared<const EpilogueExtras>(std::move(extras));
  return std::pair(std::move(joined), std::move(region));
}

}  // namespace

void fuse_head_loops(const NormFusion& fusion) {
  Schedule& schedule = fusion.schedule;
  const ReservedSteps reserved(fusion);
  std::set<int> gone;
  std::optional<Dataflow> flow(std::in_place, schedule);
  for (int i = 0; i < std::ssize(schedule.steps); ++i) {
    auto found = with_head_loops(i, *flow, reserved);
    if (!found) continue;
    std::vector<int>& positions = found->second.steps;
    double saved = 0;
    for (const int position : std::span(positions).subspan(1))
      saved += modelled_microseconds(fusion, schedule.steps[position]);
    const double limit = modelled_microseconds(fusion, schedule.steps[i]) + saved;
    if (!runs_within(fusion, found->first, limit)) continue;
    // It runs in the place of its last loop, as a region does. The others are left empty until the end.
    schedule.steps[positions.back()] = std::move(found->first);
    positions.pop_back();
    for (const int position : positions) schedule.steps[*gone.insert(position).first] = {};
    flow.emplace(schedule);
  }
  erase_steps(schedule, gone);
}

}  // namespace ingot::gpu
