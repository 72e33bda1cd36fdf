#include "schedule/fused.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace ingot {
namespace {

using Kind = Instruction::Kind;

bool has_view(const Instruction& instruction) {
  return instruction.kind == Kind::load || instruction.kind == Kind::position;
}

/// The view whose order the loop should follow: a store's if it has a full one, and otherwise the largest
/// load's.
const View& leading_view(const Fused& fused) {
  for (const Store& store : fused.stores) {
    if (!store.per_row) return store.view;
  }
  const View* largest = &fused.stores.at(0).view;
  for (const Instruction& instruction : fused.instructions) {
    if (instruction.kind == Kind::load &&
        distinct_elements(instruction.view).sample() > distinct_elements(*largest).sample()) {
      largest = &instruction.view;
    }
  }
  return *largest;
}

void mark_row_values(Fused& fused) {
  for (Instruction& instruction : fused.instructions) {
    const auto is_per_row = [&](int read) { return fused.instructions[read].per_row; };
    const bool stays = !has_view(instruction) ||
                       std::ranges::all_of(std::span(instruction.view.strides).last(fused.reduced_rank),
                                           [](const Dim& stride) { return stride == 0; });
    instruction.per_row =
        fused.reduced_rank > 0 && (instruction.kind == Kind::reduce ||
                                   (stays && std::ranges::all_of(reads_of(instruction), is_per_row)));
  }
  for (Store& store : fused.stores) store.per_row = store.per_row && fused.reduced_rank > 0;
}

std::string instruction_text(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::load:
      return text(
          "load {}{}{}", instruction.view,
          instruction.index >= 0 ? text(" + v{} * {}", instruction.index, instruction.index_stride) : "",
          instruction.guard >= 0 ? text(" if v{}", instruction.guard) : "");
    case Kind::position: return text("position {} + {}", instruction.view.offset, instruction.view.strides);
    case Kind::literal: return text("literal {}", instruction.value.to_doubles()[0]);
    case Kind::result: return instruction.lane == 0 ? "result" : "odd result";
    case Kind::random: return text("random {}", instruction.seed);
    case Kind::map: return to_string(instruction.fn);
    case Kind::cast: return instruction.saturate ? "cast saturating" : "cast";
    case Kind::bitcast: return "bitcast";
    case Kind::check_index: return "check_index";
    case Kind::watch: return instruction.nan_counts ? "watch, also for NaN," : "watch";
    case Kind::reduce: return text("reduce {}", instruction.combine);
  }
  INGOT_UNREACHABLE();
}

}  // namespace

std::vector<View*> Fused::views() {
  std::vector<View*> all;
  for (Instruction& instruction : instructions) {
    if (has_view(instruction)) all.push_back(&instruction.view);
  }
  for (Store& store : stores) all.push_back(&store.view);
  return all;
}

std::vector<int> reads_of(const Instruction& instruction) {
  std::vector<int> reads = instruction.operands;
  if (instruction.index >= 0) reads.push_back(instruction.index);
  if (instruction.guard >= 0) reads.push_back(instruction.guard);
  return reads;
}

void permute_axes(Fused& fused, const AxisOrder& order) {
  for (View* view : fused.views()) *view = transposed(*view, order);
  fused.shape = fused.stores.at(0).view.shape;
}

void drop_unused(Fused& fused) {
  const auto count = fused.instructions.size();
  std::vector<bool> needed(count);
  for (const Store& store : fused.stores) needed[store.value] = true;
  for (auto i = count; i-- > 0;) {
    if (!needed[i]) continue;
    for (const int read : reads_of(fused.instructions[i])) needed[read] = true;
  }
  std::vector<Instruction> kept;
  std::vector<int> renumbered(count);
  for (std::size_t i = 0; i < count; ++i) {
    Instruction& instruction = fused.instructions[i];
    if (!needed[i]) continue;
    for (int& operand : instruction.operands) operand = renumbered[operand];
    if (instruction.index >= 0) instruction.index = renumbered[instruction.index];
    if (instruction.guard >= 0) instruction.guard = renumbered[instruction.guard];
    if (instruction.kind == Kind::reduce && fused.reduced_rank == 0) {
      renumbered[i] = instruction.operands[0];
    } else {
      renumbered[i] = static_cast<int>(kept.size());
      kept.push_back(std::move(instruction));
    }
  }
  for (Store& store : fused.stores) store.value = renumbered[store.value];
  fused.instructions = std::move(kept);
}

void canonicalize(Fused& fused) {
  drop_unused(fused);
  const int kept_rank = static_cast<int>(fused.shape.size()) - fused.reduced_rank;
  AxisOrder order = order_of(leading_view(fused));
  std::ranges::stable_partition(order, [&](int axis) { return axis < kept_rank; });
  permute_axes(fused, order);
  fused.reduced_rank = merge_axes(fused.shape, fused.views(), {kept_rank, fused.reduced_rank})[1];
  drop_unused(fused);
  mark_row_values(fused);
}

Fused copy_loop(const View& from, const View& to) {
  Fused loop{.shape = to.shape,
             .instructions = {{.kind = Kind::load, .dtype = from.dtype, .view = from}},
             .stores = {{.value = 0, .view = to}}};
  if (to.dtype != from.dtype) {
    loop.instructions.push_back({.kind = Kind::cast, .dtype = to.dtype, .operands = {0}});
    loop.stores[0].value = 1;
  }
  canonicalize(loop);
  return loop;
}

Shape result_shape(const Fused& epilogue) {
  Shape shape = epilogue.shape;
  if (epilogue.is_paired) shape.back() *= 2;
  return shape;
}

Fused standalone_epilogue(Fused epilogue, const View& results) {
  std::vector<Instruction> loads = {{.kind = Kind::load, .dtype = results.dtype, .view = results}};
  if (std::exchange(epilogue.is_paired, false)) {
    loads[0].view.shape = epilogue.shape;
    loads[0].view.strides.back() *= 2;
    loads.push_back(loads[0]);
    loads[1].view.offset += results.strides.back();
  }
  const int added = static_cast<int>(loads.size());
  for (Instruction& instruction : epilogue.instructions) {
    for (int& operand : instruction.operands) operand += added;
    if (instruction.index >= 0) instruction.index += added;
    if (instruction.guard >= 0) instruction.guard += added;
    if (instruction.kind != Kind::result) continue;
    const DType dtype = instruction.dtype;
    instruction = dtype == results.dtype
                      ? loads[instruction.lane]
                      : Instruction{.kind = Kind::cast, .dtype = dtype, .operands = {instruction.lane}};
  }
  epilogue.instructions.insert(epilogue.instructions.begin(), loads.begin(), loads.end());
  for (Store& store : epilogue.stores) store.value += added;
  canonicalize(epilogue);
  return epilogue;
}

bool only_stores_result(const Fused& epilogue) {
  return !epilogue.is_paired && epilogue.stores.size() == 1 &&
         epilogue.instructions[epilogue.stores[0].value].kind == Kind::result;
}

std::string to_string(const Fused& fused) {
  std::string out = text("  over {}{}\n", fused.shape,
                         fused.reduced_rank > 0 ? text(", reducing {}", fused.reduced_rank) : "");
  for (std::size_t i = 0; i < fused.instructions.size(); ++i) {
    const Instruction& instruction = fused.instructions[i];
    out += text("    v{}: {} = {}", i, instruction.dtype, instruction_text(instruction));
    for (const int operand : instruction.operands) out += text(" v{}", operand);
    out += "\n";
  }
  for (const Store& store : fused.stores) out += text("    store v{} to {}\n", store.value, store.view);
  return out;
}

}  // namespace ingot
