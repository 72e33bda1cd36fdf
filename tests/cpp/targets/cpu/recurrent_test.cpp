#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "case.h"

namespace ingot::testing {
namespace {

using enum DType;
using Cell = op::Recurrent::Cell;

struct Sizes {
  std::int64_t steps;
  std::int64_t batch;
  std::int64_t directions;
  std::int64_t hidden;
};

::testing::AssertionResult agrees(op::Recurrent layer, DType dtype, const Sizes& sizes,
                                  bool has_constant_weights = true) {
  const auto [steps, rows, directions, hidden] = sizes;
  const std::int64_t width = layer.gates() * hidden;
  const double spread = 0.8 / std::sqrt(hidden);
  Case c;
  const Dim batch = c.size(rows);
  const Shape state = {directions, batch, hidden};
  std::vector<Value> operands = {
      c.b.move_axis(c.input(dtype, {batch, c.size(steps), directions, width}), 0, 1)};
  operands.push_back(has_constant_weights ? c.weights(dtype, {directions, width, hidden}, spread)
                                          : c.input(dtype, {directions, width, hidden}, spread));
  operands.push_back(c.b.broadcast(c.input(dtype, {1, 1, hidden}), state));
  if (layer.cell == Cell::lstm) operands.push_back(c.input(dtype, state));
  if (layer.cell == Cell::gru) operands.push_back(c.weights(dtype, {directions, hidden}));
  if (layer.has_lengths) {
    Extents lengths(rows);
    for (std::int64_t row = 0; row < rows; ++row) lengths[row] = (row + 2) % (steps + 1);
    operands.push_back(c.input(i64, {batch}));
    c.inputs.back() = Tensor::from_integers(i64, {rows}, lengths);
  }
  std::vector<Value> results = c.b.emit_all(layer, operands);
  results[0] = c.b.move_axis(results[0], 1, 0);
  return c.agrees(results);
}

TEST(CpuRecurrent, TakesEachCellAtOddSizes) {
  for (const Cell cell : {Cell::lstm, Cell::gru, Cell::tanh, Cell::relu}) {
    EXPECT_TRUE(agrees({.cell = cell, .has_lengths = true}, f32, {4, 7, 2, 21}));
    EXPECT_TRUE(agrees({.cell = cell, .is_reversed = true}, f32, {3, 1, 1, 64}));
    EXPECT_TRUE(agrees({.cell = cell}, f32, {2, 2, 1, 1}));
    EXPECT_TRUE(agrees({.cell = cell}, f32, {3, 2, 2, 70}, /*has_constant_weights=*/false));
  }
}

TEST(CpuRecurrent, ThreadsShareTheStepsOfFewSequences) {
  EXPECT_TRUE(agrees({.cell = Cell::lstm}, f32, {5, 1, 1, 300}));
  EXPECT_TRUE(agrees({.cell = Cell::gru, .has_lengths = true}, f32, {4, 5, 2, 135}));
}

TEST(CpuRecurrent, ThreadsShareManySequences) {
  EXPECT_TRUE(agrees({.cell = Cell::lstm, .has_lengths = true}, f32, {3, 19, 1, 80}));
  EXPECT_TRUE(agrees({.cell = Cell::gru}, f32, {3, 151, 2, 33}));
}

TEST(CpuRecurrent, TakesSixteenBits) {
  EXPECT_TRUE(agrees({.cell = Cell::lstm, .has_lengths = true, .result = f16}, f16, {3, 2, 2, 270}));
  EXPECT_TRUE(agrees({.cell = Cell::gru, .result = bf16}, bf16, {3, 20, 1, 70}));
  EXPECT_TRUE(agrees({.cell = Cell::tanh}, f16, {3, 5, 1, 19}, /*has_constant_weights=*/false));
}

}  // namespace
}  // namespace ingot::testing
