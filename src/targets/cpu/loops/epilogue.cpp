// Epilogue fusion on the CPU. An epilogue runs on each block of accumulators while that is in cache, through
// the tile interpreter. Two common forms are matched and bypass it: bias, residual and clamp, which the GEMM
// microkernel applies in registers, and int8 requantization, which is one routine.
#include "targets/cpu/loops/epilogue.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ingot::cpu {
namespace {

using Kind = Instruction::Kind;

/// Moves the columns to the last axis and merges the others, leaving at least one.
Fused as_rows_and_columns(Fused fused, int column_axis) {
  const int rank = static_cast<int>(fused.shape.size());
  const Dim columns = fused.shape[column_axis];
  const std::vector<View*> views = fused.views();
  std::vector<Dim> column_strides;
  fused.shape.erase(fused.shape.begin() + column_axis);
  for (View* view : views) {
    column_strides.push_back(view->strides[column_axis]);
    view->strides.erase(view->strides.begin() + column_axis);
    view->shape = fused.shape;
  }
  merge_axes(fused.shape, views, {rank - 1});
  if (fused.shape.empty()) fused.shape.emplace_back(1);
  fused.shape.push_back(columns);
  for (std::size_t i = 0; i < views.size(); ++i) {
    views[i]->strides.resize(fused.shape.size() - 1);
    views[i]->strides.push_back(column_strides[i]);
    views[i]->shape = fused.shape;
  }
  return fused;
}

/// Peels the operations of a plain epilogue off its stored value, outermost first.
std::optional<Epilogue::Plain> match_plain(const TileProgram& program) {
  const auto& operations = program.operations;
  const auto is_stored = [](const TileProgram::Operation& operation) { return !operation.stores.empty(); };
  const auto is_float32 = [](const TileProgram::Operation& operation) {
    return operation.instruction.dtype == DType::f32;
  };
  if (program.shape.size() != 2 || std::ranges::count_if(operations, is_stored) != 1 ||
      !std::ranges::all_of(operations, is_float32) ||
      !std::ranges::all_of(program.views, [](const View& view) { return view.strides[1] == 1; })) {
    return std::nullopt;
  }
  const auto stored = std::ranges::find_if(operations, is_stored);
  if (stored->stores.size() != 1) return std::nullopt;
  Epilogue::Plain plain{program.views[stored->stores[0]]};

  const Instruction* value = &stored->instruction;
  const auto peel = [&](Fn fn, Kind kind) -> const Instruction* {
    if (value->kind != Kind::map || value->fn != fn) return nullptr;
    for (const int side : {1, 0}) {
      const Instruction& operand = operations[value->operands[side]].instruction;
      if (operand.kind != kind || operand.index >= 0 || operand.guard >= 0) continue;
      value = &operations[value->operands[1 - side]].instruction;
      return &operand;
    }
    return nullptr;
  };
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const Instruction* high = peel(Fn::min, Kind::literal);
  const Instruction* low = peel(Fn::max, Kind::literal);
  if (low != nullptr || high != nullptr) {
    plain.bounds = {low != nullptr ? *low->value.data_as<float>() : -infinity,
                    high != nullptr ? *high->value.data_as<float>() : infinity};
    if (std::isnan((*plain.bounds)[0]) || std::isnan((*plain.bounds)[1])) return std::nullopt;
  }
  while (const Instruction* term = peel(Fn::add, Kind::load)) {
    const bool same_in_all_rows = term->view.strides[0] == 0 || program.shape[0] == 1;
    std::optional<View>& slot = same_in_all_rows && !plain.bias ? plain.bias : plain.residual;
    if (slot) return std::nullopt;
    slot = term->view;
  }
  return value->kind == Kind::result ? std::optional(plain) : std::nullopt;
}

std::optional<Epilogue::Requantizing> match_requantizing(const TileProgram& program) {
  using Operation = TileProgram::Operation;
  const Routines& routines = program.routines;
  const auto operand = [&](const Operation* operation, int i) {
    return &program.operations[operation->instruction.operands[i]];
  };
  const auto is_row = [&](const Operation* operation) {
    const Instruction& load = operation->instruction;
    return load.kind == Kind::load && load.dtype == DType::f32 && load.index < 0 && load.guard < 0 &&
           (load.view.strides[0] == 0 || program.shape[0] == 1);
  };
  const auto is_stored = [](const Operation& operation) { return !operation.stores.empty(); };
  if (program.shape.size() != 2 || std::ranges::count_if(program.operations, is_stored) != 1 ||
      !std::ranges::all_of(program.views, [](const View& view) { return view.strides[1] == 1; })) {
    return std::nullopt;
  }
  const Operation* stored = &*std::ranges::find_if(program.operations, is_stored);
  if (stored->stores.size() != 1 || stored->map != routines.quantize) return std::nullopt;
  Epilogue::Requantizing found{stored->stores[0], stored->encoding};

  const Operation* value = operand(stored, 0);
  if (value->map == routines.map(Fn::add)) {
    const int side = operand(value, 0)->map == routines.dequantize ? 0 : 1;
    const Operation* residual = operand(value, side);
    if (residual->map != routines.dequantize) return std::nullopt;
    found.residual = operand(residual, 0)->view;
    found.residual_encoding = residual->encoding;
    value = operand(value, 1 - side);
  }
  if (value->map != routines.scale_sums || operand(value, 0)->instruction.kind != Kind::result ||
      operand(value, 0)->instruction.dtype != DType::i32 || !is_row(operand(value, 1)) ||
      !is_row(operand(value, 2))) {
    return std::nullopt;
  }
  found.scales = operand(value, 1)->view;
  found.biases = operand(value, 2)->view;
  return found;
}

Tiling tiling_for(const Placement& placement, std::int64_t most_columns) {
  const std::int64_t columns = std::min(most_columns, tile_elements);
  return {placement.spare_axis() - 2, placement.spare_axis() - 1, tile_elements / columns, columns};
}

}  // namespace

Epilogue::Epilogue(const Fused& fused, int column_axis, const Routines& routines)
    : program_(as_rows_and_columns(fused, column_axis), routines),
      pass_(program_.pass(TileProgram::only_pass)),
      plain_(match_plain(program_)),
      requantizing_(match_requantizing(program_)) {}

Epilogue::Runner::Runner(const Epilogue& epilogue, const Placement& placement, std::int64_t most_columns)
    : epilogue_(epilogue),
      placement_(placement),
      tiling_(tiling_for(placement, most_columns)),
      runner_(placement, tiling_) {}

void Epilogue::Runner::run(const Matrix& results, std::int64_t row, std::int64_t rows, std::int64_t column,
                           std::int64_t columns) {
  if (epilogue_.requantizing_) return requantize(results, row, rows, column, columns);
  const Extents& shape = placement_.shape;
  const int row_axis = tiling_.row_axis;
  for (std::int64_t done = 0; done < rows; done += runner_.rows) {
    std::int64_t rest = row + done;
    for (int axis = row_axis; axis >= 0; --axis) {
      runner_.position[axis] = rest % shape[axis];
      rest /= shape[axis];
    }
    runner_.rows = std::min({tiling_.rows, rows - done, shape[row_axis] - runner_.position[row_axis]});
    for (std::int64_t first = 0; first < columns; first += tiling_.columns) {
      runner_.position[tiling_.column_axis] = column + first;
      runner_.columns = std::min(tiling_.columns, columns - first);
      runner_.results = {results.from(done, first).data, runner_.rows > 1 ? results.row_stride : 0};
      runner_.run(epilogue_.pass_, TileProgram::only_pass);
    }
  }
}

void Epilogue::Runner::requantize(const Matrix& results, std::int64_t row, std::int64_t rows,
                                  std::int64_t column, std::int64_t columns) const {
  const auto block = [&](int number) -> Block {
    const View& view = epilogue_.program_.views[number];
    const std::int64_t stride = placement_.stride(number, 0);
    return {advance(placement_.frame.buffers[view.buffer], view.dtype,
                    placement_.offsets[number] + row * stride + column),
            stride};
  };
  const Requantizing& form = *epilogue_.requantizing_;
  epilogue_.program_.routines.requantize({.sums = {results.data, results.row_stride},
                                          .scales = static_cast<const float*>(block(form.scales).data),
                                          .biases = static_cast<const float*>(block(form.biases).data),
                                          .residual = form.residual >= 0 ? block(form.residual) : Block{},
                                          .residual_encoding = form.residual_encoding,
                                          .out = block(form.out),
                                          .out_encoding = form.out_encoding,
                                          .rows = rows,
                                          .columns = columns});
}

}  // namespace ingot::cpu
