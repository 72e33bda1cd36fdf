// Prepares a fused loop for the tile interpreter: binds each instruction to its routine, sorts reductions
// into levels, and allocates registers by a linear scan over liveness. A register is a whole tile, so reusing
// them keeps the loop in cache.
#include "targets/cpu/loops/tile_program.h"

#include <algorithm>

#include "targets/cpu/loops/maps.h"
#include "targets/cpu/loops/shortcuts.h"

namespace ingot::cpu {
namespace {

using Kind = Instruction::Kind;

/// Makes the readers of a cast that changes no held value read its operand instead.
void skip_widening_casts(Fused& fused) {
  const auto skip = [&](int& number) {
    if (number < 0) return;
    const Instruction& cast = fused.instructions[number];
    if (cast.kind != Kind::cast || cast.saturate) return;
    if (held_type(fused.instructions[cast.operands[0]].dtype) == cast.dtype) number = cast.operands[0];
  };
  for (Instruction& instruction : fused.instructions) {
    // A bitcast depends on its operand's own type.
    if (instruction.kind != Kind::bitcast) std::ranges::for_each(instruction.operands, skip);
    skip(instruction.index);
  }
}

/// Gives each operation a register that no operand of its own has. Returns how many there are.
int assign_registers(std::vector<TileProgram::Operation>& operations, const std::vector<int>& last_reader) {
  std::vector<int> busy_until;
  for (int i = 0; i < std::ssize(operations); ++i) {
    auto free = std::ranges::find_if(busy_until, [&](int reader) { return reader < i; });
    if (free == busy_until.end()) free = busy_until.insert(free, 0);
    *free = std::max(i, last_reader[i]);
    operations[i].register_number = static_cast<int>(free - busy_until.begin());
  }
  return static_cast<int>(busy_until.size());
}

}  // namespace

TileProgram::TileProgram(Fused fused, const Routines& routines, bool whole_rows)
    : routines(routines), shape(fused.shape), reduced_rank(fused.reduced_rank) {
  const Shortcuts shortcuts = take_shortcuts(fused, routines, whole_rows);
  skip_widening_casts(fused);
  const auto add_view = [&](const View& view, bool per_row) {
    views.push_back(view);
    stored_per_row.push_back(per_row);
    return static_cast<int>(views.size()) - 1;
  };
  std::vector<int> last_reader(fused.instructions.size(), -1);
  for (const Instruction& instruction : fused.instructions) {
    Operation operation{.instruction = instruction, .type = held_type(instruction.dtype)};
    for (const int read : reads_of(instruction)) {
      last_reader[read] = static_cast<int>(operations.size());
      operation.level = std::max(operation.level, operations[read].level);
    }
    const int number = static_cast<int>(operations.size());
    if (std::ranges::count(shortcuts.in_bytes, number) > 0) operation.type = instruction.dtype;
    if (const auto shortcut = shortcuts.chains.find(number); shortcut != shortcuts.chains.end()) {
      operation.map = shortcut->second.map;
      operation.encoding = shortcut->second.encoding;
      operation.epsilon = shortcut->second.epsilon;
      operation.takes_whole_rows = shortcut->second.takes_whole_rows;
    } else if (instruction.kind == Kind::load || instruction.kind == Kind::position) {
      operation.view = add_view(instruction.view, false);
    } else if (instruction.kind == Kind::literal) {
      convert(instruction.dtype, instruction.value.data(), operation.type, &operation.bits, 1);
    } else if (instruction.kind == Kind::map) {
      operation.map = find_map(routines, instruction.fn, operations[instruction.operands.back()].type);
    } else if (instruction.kind == Kind::reduce) {
      operation.map = find_map(routines, function_of(instruction.combine), operation.type);
      levels = std::max(levels, ++operation.level);
    }
    operations.push_back(std::move(operation));
  }
  for (const Store& store : fused.stores) {
    Operation& operation = operations[store.value];
    operation.stores.push_back(add_view(store.view, store.per_row));
    if (last_reader[store.value] >= 0) continue;
    // What is only stored need not be held.
    operation.is_copy = operation.instruction.kind == Kind::load;
    if (operation.is_copy || operation.instruction.kind == Kind::cast) operation.type = store.view.dtype;
  }
  register_count = assign_registers(operations, last_reader);
}

std::vector<int> TileProgram::pass(int level) const {
  std::vector<bool> needed(operations.size());
  std::vector<int> numbers;
  for (int i = static_cast<int>(operations.size()) - 1; i >= 0; --i) {
    const Operation& operation = operations[i];
    const bool reduces = operation.instruction.kind == Kind::reduce;
    const bool is_goal = level <= 0 ? !operation.stores.empty() : reduces && operation.level == level;
    if (!is_goal && !needed[i]) continue;
    numbers.push_back(i);
    if (reduces && level >= 0 && operation.level != level) continue;
    for (const int read : reads_of(operation.instruction)) needed[read] = true;
  }
  std::ranges::reverse(numbers);
  return numbers;
}

Placement::Placement(const TileProgram& program, const Frame& frame)
    : program(program), frame(frame), shape(evaluate(program.shape, frame.bindings)) {
  shape.push_back(1);
  offsets.reserve(program.views.size());
  strides.reserve(program.views.size() * shape.size());
  for (const View& view : program.views) {
    offsets.push_back(frame(view.offset));
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      strides.push_back(shape[axis] == 1 ? 0 : frame(view.strides[axis]));
    }
  }
}

}  // namespace ingot::cpu
