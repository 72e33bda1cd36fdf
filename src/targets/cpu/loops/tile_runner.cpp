// A vectorised interpreter. Each instruction is one call of a precompiled routine over a whole tile, which
// amortises the dispatch, and so the CPU needs no compiler at run time. Contiguous loads are read in place,
// and a result is computed straight into its store where it can be.
#include "targets/cpu/loops/tile_runner.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/check.h"
#include "compiler/alarms.h"
#include "ir/random.h"
#include "targets/cpu/loops/gathers.h"
#include "targets/cpu/loops/maps.h"

namespace ingot::cpu {
namespace {

using Kind = Instruction::Kind;

constexpr std::int64_t cache_line = 64;

Matrix as_matrix(DType type, const Block& block) {
  return {type, block.data, block.stride, block.repeats ? 0 : 1};
}

template <class T>
T element(const Block& block, std::int64_t row, std::int64_t column) {
  return static_cast<const T*>(block.data)[row * block.stride + (block.repeats ? 0 : column)];
}

bool is_reduction(const TileProgram::Operation& operation, int level) {
  return operation.instruction.kind == Kind::reduce && operation.level == level;
}

/// Makes a call on many short rows into one on a long row, if the operands allow.
void flatten(MapCall& call, int operand_count) {
  const auto blocks = std::span(call.in).first(operand_count);
  const auto is_flat = [&](const Block& block) {
    return block.stride == 0 ? block.repeats
                             : block.stride == call.columns && (!block.repeats || call.columns == 1);
  };
  if (call.out.stride != call.columns || !std::ranges::all_of(blocks, is_flat)) return;
  for (Block& block : blocks) block.repeats = block.stride == 0;
  call.columns *= std::exchange(call.rows, 1);
}

void require_no_zero(const Instruction& instruction, DType held, const Block& divisor, std::int64_t rows,
                     std::int64_t columns) {
  bool found = false;
  for (std::int64_t row = 0; row < (divisor.stride == 0 ? 1 : rows); ++row) {
    for (std::int64_t i = 0; i < (divisor.repeats ? 1 : columns); ++i) {
      found |= (held == DType::i32 ? element<std::int32_t>(divisor, row, i)
                                   : element<std::int64_t>(divisor, row, i)) == 0;
    }
  }
  if (found) fail<InputError>("node '{}': integer division by zero", *instruction.origin);
}

}  // namespace

TileRunner::TileRunner(const Placement& placement, const Tiling& tiling)
    : position(placement.shape.size()),
      placement_(placement),
      program_(placement.program),
      tiling_(tiling),
      // The extra lines keep the registers out of each other's cache sets.
      register_bytes_(round_up(tiling.rows * tiling.columns * 8, cache_line) + 5 * cache_line),
      registers_(working_memory(Purpose::registers, (program_.register_count + 1) * register_bytes_)),
      values_(program_.operations.size()) {}

void TileRunner::run(std::span<const int> pass, int level) {
  for (const int number : pass) {
    values_[number] = compute(number, level);
    if (level > 0) continue;
    const Operation& operation = program_.operations[number];
    for (const int view : operation.stores) store(operation, values_[number], view);
  }
}

Block TileRunner::compute(int number, int level) {
  const Operation& operation = program_.operations[number];
  const Instruction& instruction = operation.instruction;
  switch (instruction.kind) {
    case Kind::load:
      return instruction.index < 0 && instruction.guard < 0 ? load(operation) : gather(operation);
    case Kind::position: return positions(operation);
    case Kind::literal: return {const_cast<std::uint64_t*>(&operation.bits), 0, true};
    case Kind::result: return result(operation);
    case Kind::map: return map(operation);
    case Kind::check_index: return check_index(operation);
    case Kind::watch: return watch(operation);
    case Kind::reduce:
      return level == TileProgram::only_pass ? reduce(operation) : reduce_by_totals(number, level);
    default: return convert_operand(operation);
  }
}

Block TileRunner::result(const Operation& operation) {
  const DType type = operation.instruction.dtype;
  if (columns > 1 && (type == operation.type || is_float(type))) return results;
  const Block out = register_of(operation, {rows, columns});
  copy_matrix(as_matrix(operation.type, results), {operation.type, out.data, columns}, rows, columns);
  // The operator's sums may have outgrown a narrow integer type.
  wrap(type, out.data, rows * columns);
  return out;
}

Block TileRunner::reduce_by_totals(int number, int level) {
  const Operation& operation = program_.operations[number];
  const DType wide = wide_type(operation.type);
  std::uint64_t* total = totals + number * total_count();
  const std::int64_t count =
      (is_reduced(tiling_.row_axis) ? 1 : rows) * (is_reduced(tiling_.column_axis) ? 1 : columns);
  if (operation.level == level) {
    const Block part = reduce(operation);
    convert(operation.type, part.data, wide, spare_register(), count);
    add_to_total(operation, total, spare_register(), count);
    return part;
  }
  const Block out = reduced_block(operation);
  convert(wide, total, operation.type, out.data, count);
  wrap(operation.instruction.dtype, out.data, count);
  return out;
}

Block TileRunner::load(const Operation& operation) {
  const Matrix source = matrix_of(operation.view);
  const Extent extent = extent_of(source);
  if (source.dtype == operation.type) {
    if (extent.columns > 1 ? source.column_stride == 1 : extent.rows == 1 || source.row_stride == 1) {
      return {source.data, extent.rows > 1 ? source.row_stride : 0, extent.columns == 1};
    }
    // A copy needs no register: its store reads the source.
    if (operation.is_copy) return {};
  }
  const Block out = register_of(operation, extent);
  copy_matrix(source, {operation.type, out.data, extent.columns}, extent.rows, extent.columns);
  return out;
}

Block TileRunner::gather(const Operation& operation) {
  const Instruction& instruction = operation.instruction;
  const auto value = [&](int number) { return number >= 0 ? values_[number] : Block{.repeats = true}; };
  const Gather gather{matrix_of(operation.view), value(instruction.index), value(instruction.guard),
                      placement_.frame(instruction.index_stride)};
  const Extent of_view = extent_of(gather.source);
  const Extent of_values = extent_of({&gather.index, &gather.guard});
  const Extent extent{std::max(of_view.rows, of_values.rows), std::max(of_view.columns, of_values.columns)};
  const DType stored = gather.source.dtype;
  if (stored == operation.type) {
    const Block out = home_of(operation, extent);
    gather.write(program_.routines, {stored, out.data, out.stride}, extent.rows, extent.columns);
    return out;
  }
  const Block out = register_of(operation, extent);
  gather.write(program_.routines, {stored, spare_register(), extent.columns}, extent.rows, extent.columns);
  convert(stored, spare_register(), operation.type, out.data, extent.count());
  return out;
}

Block TileRunner::positions(const Operation& operation) {
  const std::int64_t first = offset_of(operation.view);
  const Matrix steps{.row_stride = placement_.stride(operation.view, tiling_.row_axis),
                     .column_stride = placement_.stride(operation.view, tiling_.column_axis)};
  const Extent extent = extent_of(steps);
  const Block out = register_of(operation, extent);
  auto* next = static_cast<std::int64_t*>(out.data);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    for (std::int64_t i = 0; i < extent.columns; ++i)
      *next++ = first + row * steps.row_stride + i * steps.column_stride;
  }
  return out;
}

Block TileRunner::map(const Operation& operation) {
  const Instruction& instruction = operation.instruction;
  const int count = static_cast<int>(instruction.operands.size());
  MapCall call{.encoding = operation.encoding, .epsilon = operation.epsilon};
  for (int i = 0; i < 3; ++i) call.in[i] = values_[instruction.operands[std::min(i, count - 1)]];
  if (operation.takes_whole_rows) call.in[0] = written_out(operation.type, call.in[0]);
  const Extent extent = extent_of({&call.in[0], &call.in[1], &call.in[2]});
  if ((instruction.fn == Fn::div || instruction.fn == Fn::rem) && !is_float(operation.type)) {
    require_no_zero(instruction, operation.type, call.in[1], rows, columns);
  }

  const Block out = call.out = home_of(operation, extent);
  call.rows = extent.rows;
  call.columns = extent.columns;
  if (!operation.takes_whole_rows) flatten(call, count);
  operation.map(call);
  if (operation.type != instruction.dtype && !gives_boolean(instruction.fn) && instruction.fn != Fn::select)
    wrap(instruction.dtype, out.data, extent.count());
  // Most tiles lie wholly on one side of a padding's or a mask's edge.
  if (instruction.dtype == DType::boolean && extent.columns == 1) {
    const std::span flags(static_cast<const std::int32_t*>(out.data), extent.rows);
    if (std::ranges::count(flags, flags[0]) == extent.rows) return {out.data, 0, true};
  }
  return out;
}

Block TileRunner::check_index(const Operation& operation) {
  const Block indices = values_[operation.instruction.operands[0]];
  const Block limits = values_[operation.instruction.operands[1]];
  const Extent extent = extent_of({&indices, &limits});
  const Block out = register_of(operation, extent);
  auto* next = static_cast<std::int64_t*>(out.data);
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    for (std::int64_t i = 0; i < extent.columns; ++i) {
      const auto index = element<std::int64_t>(indices, row, i);
      const auto limit = element<std::int64_t>(limits, row, i);
      if (index < -limit || index >= limit) {
        fail<InputError>("node '{}': the index {} is out of range for an axis of size {}",
                         *operation.instruction.origin, index, limit);
      }
      *next++ = index < 0 ? index + limit : index;
    }
  }
  return out;
}

Block TileRunner::watch(const Operation& operation) {
  const Instruction& instruction = operation.instruction;
  const Block in = values_[instruction.operands[0]];
  const Extent extent = extent_of({&in});
  const Block out = home_of(operation, extent);
  const auto limit = element<float>(values_[instruction.operands[1]], 0, 0);
  int past = 0;
  int nans = 0;
  for (std::int64_t row = 0; row < extent.rows; ++row) {
    const float* from = static_cast<const float*>(in.data) + row * in.stride;
    float* to = static_cast<float*>(out.data) + row * out.stride;
#pragma omp simd reduction(| : past, nans)
    for (std::int64_t i = 0; i < extent.columns; ++i) {
      past |= std::abs(from[i]) > limit ? 1 : 0;
      nans |= std::isnan(from[i]) ? 1 : 0;
      to[i] = from[i];
    }
  }
  Alarms* alarms = placement_.frame.alarms;
  if (alarms != nullptr && (past != 0 || (nans != 0 && instruction.nan_counts)))
    alarms->raise(*instruction.origin);
  return out;
}

Block TileRunner::convert_operand(const Operation& operation) {
  const int operand = operation.instruction.operands[0];
  const Matrix in = as_matrix(program_.operations[operand].type, values_[operand]);
  const Extent extent = extent_of(in);
  const Block out = home_of(operation, extent);
  const bool is_flat = in.row_stride == extent.columns && out.stride == extent.columns;
  const std::int64_t runs = is_flat ? 1 : extent.rows;
  for (std::int64_t run = 0; run < runs; ++run) {
    convert_run(operation, in.from(run, 0).data, advance(out.data, operation.type, run * out.stride),
                extent.count() / runs);
  }
  return out;
}

void TileRunner::convert_run(const Operation& operation, void* in, void* out, std::int64_t count) {
  const Instruction& instruction = operation.instruction;
  if (instruction.kind == Kind::random) {
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<float*>(out)[i] =
          random_unit(instruction.seed, placement_.frame.run, static_cast<std::int64_t*>(in)[i]);
    }
    return;
  }
  const Operation& operand = program_.operations[instruction.operands[0]];
  const DType stored = instruction.kind == Kind::bitcast ? operand.instruction.dtype : instruction.dtype;
  const bool is_held = instruction.dtype == operation.type;
  convert(operand.type, in, stored, is_held ? out : spare_register(), count, instruction.saturate);
  if (!is_held) convert(instruction.dtype, spare_register(), operation.type, out, count);
}

Block TileRunner::reduced_block(const Operation& operation) const {
  return register_of(
      operation, {is_reduced(tiling_.row_axis) ? 1 : rows, is_reduced(tiling_.column_axis) ? 1 : columns});
}

Block TileRunner::written_out(DType type, const Block& value) const {
  if (!value.repeats) return value;
  copy_matrix(as_matrix(type, value), {type, spare_register(), columns}, rows, columns);
  return {spare_register(), columns};
}

Block TileRunner::reduce(const Operation& operation) {
  const Instruction& instruction = operation.instruction;
  const DType type = operation.type;
  const Block out = reduced_block(operation);
  const Block in = written_out(type, values_[instruction.operands[0]]);
  const auto reduce_adjacent = [&](const void* first, std::int64_t count, void* total) {
    reduce_run(program_.routines, instruction.combine, type, first, count, total);
  };

  const bool along_rows = is_reduced(tiling_.row_axis);
  if (!is_reduced(tiling_.column_axis)) {
    INGOT_CHECK(along_rows || rows == 1);
    std::memcpy(out.data, in.data, columns * size_of(type));
    operation.map(
        {{{out.data}, {advance(in.data, type, in.stride), in.stride}}, {out.data}, rows - 1, columns});
  } else if (along_rows && in.stride == columns) {
    reduce_adjacent(in.data, rows * columns, out.data);
  } else {
    const Matrix totals_by_row{type, out.data, 1};
    for (std::int64_t row = 0; row < rows; ++row) {
      reduce_adjacent(as_matrix(type, in).from(row, 0).data, columns, totals_by_row.from(row, 0).data);
    }
    if (along_rows) reduce_adjacent(out.data, rows, out.data);
  }
  wrap(instruction.dtype, out.data, extent_of({&out}).count());
  return out;
}

std::int64_t TileRunner::total_count() const {
  return (is_reduced(tiling_.row_axis) ? 1 : tiling_.rows) *
         (is_reduced(tiling_.column_axis) ? 1 : tiling_.columns);
}

void TileRunner::clear_totals(std::uint64_t* into, int level) const {
  for (const Operation& operation : program_.operations) {
    if (is_reduction(operation, level)) {
      fill_with_identity(operation.instruction.combine, wide_type(operation.type), into, total_count());
    }
    into += total_count();
  }
}

void TileRunner::merge_totals(std::uint64_t* more, int level) {
  std::uint64_t* total = totals;
  for (const Operation& operation : program_.operations) {
    if (is_reduction(operation, level)) add_to_total(operation, total, more, total_count());
    total += total_count();
    more += total_count();
  }
}

void TileRunner::add_to_total(const Operation& operation, void* total, void* more, std::int64_t count) const {
  const Map combine =
      find_map(program_.routines, function_of(operation.instruction.combine), wide_type(operation.type));
  combine({.in = {{total}, {more}}, .out = {total}, .columns = count});
}

void TileRunner::store(const Operation& operation, const Block& value, int view) {
  if (!stores_per_row && program_.stored_per_row[view]) return;
  const Matrix destination = matrix_of(view);
  if (value.data == destination.data) return;
  const Extent extent = extent_of(destination);
  Matrix source = value.data != nullptr ? as_matrix(operation.type, value) : matrix_of(operation.view);
  if (source.dtype != destination.dtype && source.column_stride != 1 && destination.column_stride != 1) {
    const Matrix adjacent{source.dtype, spare_register(), extent.columns};
    copy_matrix(std::exchange(source, adjacent), adjacent, extent.rows, extent.columns);
  }
  copy_matrix(source, destination, extent.rows, extent.columns);
}

std::int64_t TileRunner::offset_of(int view) const {
  std::int64_t offset = placement_.offsets[view];
  for (int axis = 0; axis < std::ssize(position); ++axis)
    offset += position[axis] * placement_.stride(view, axis);
  return offset;
}

Matrix TileRunner::matrix_of(int view) const {
  const View& symbolic = program_.views[view];
  return {symbolic.dtype, advance(placement_.frame.buffers[symbolic.buffer], symbolic.dtype, offset_of(view)),
          placement_.stride(view, tiling_.row_axis), placement_.stride(view, tiling_.column_axis)};
}

TileRunner::Extent TileRunner::extent_of(std::initializer_list<const Block*> values) const {
  Extent extent;
  for (const Block* value : values) {
    if (value->stride != 0) extent.rows = rows;
    if (!value->repeats) extent.columns = columns;
  }
  return extent;
}

TileRunner::Extent TileRunner::extent_of(const Matrix& matrix) const {
  return {matrix.row_stride != 0 ? rows : 1, matrix.column_stride != 0 ? columns : 1};
}

Block TileRunner::register_of(const Operation& operation, Extent extent) const {
  return {registers_ + operation.register_number * register_bytes_, extent.rows > 1 ? extent.columns : 0,
          extent.columns == 1};
}

Block TileRunner::home_of(const Operation& operation, Extent extent) const {
  if (!operation.stores.empty() && operation.type == operation.instruction.dtype && extent.columns > 1 &&
      totals == nullptr) {
    const Matrix home = matrix_of(operation.stores[0]);
    if (home.column_stride == 1 && extent_of(home).rows == extent.rows)
      return {home.data, extent.rows > 1 ? home.row_stride : 0};
  }
  return register_of(operation, extent);
}

bool TileRunner::is_reduced(int axis) const {
  return axis < placement_.spare_axis() && axis >= placement_.spare_axis() - program_.reduced_rank;
}

}  // namespace ingot::cpu
