#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "case.h"
#include "ingot/error.h"

namespace ingot::testing {
namespace {

using Cell = op::Recurrent::Cell;
using Bag = op::EmbeddingBag;

bool has_gpu() { return available_gpu_targets().front() == "cuda"; }

/// A layer whose inputs and results lie with the batch first. Its weights keep the state from growing.
void add_layer(Case& c, op::Recurrent layer, DType dtype, const Dim& steps, const Dim& batch, int directions,
               std::int64_t hidden) {
  const std::int64_t width = layer.gates() * hidden;
  const Value x = c.b.move_axis(c.input(dtype, {batch, steps, directions, width}), 0, 1);
  std::vector<Value> operands = {x, c.input(dtype, {directions, width, hidden}, 0.8 / std::sqrt(hidden)),
                                 c.input(dtype, {directions, batch, hidden})};
  if (layer.cell == Cell::lstm)
    operands.push_back(c.b.broadcast(c.input(dtype, {directions, 1, hidden}), operands[2].shape()));
  if (layer.cell == Cell::gru) operands.push_back(c.input(dtype, {directions, hidden}));
  if (layer.has_lengths) operands.push_back(c.indices({batch}, steps.sample() + 1));
  const std::vector<Value> results = c.b.emit_all(layer, operands);
  c.output(c.b.move_axis(results[0], 1, 0));
  for (const Value& last : std::span(results).subspan(1)) c.output(last);
}

double tolerance_of(DType dtype) {
  return dtype == DType::f32 ? float_tolerance : dtype == DType::f16 ? half_tolerance : 8 * half_tolerance;
}

TEST(RecurrentKernel, TakesEachCellInOneBlock) {
  Case c;
  add_layer(c, {.cell = Cell::lstm, .has_lengths = true, .result = DType::f16}, DType::f16, 4, 3, 2, 21);
  add_layer(c, {.cell = Cell::gru, .is_reversed = true}, DType::f32, c.symbol(3, 5), 2, 1, 13);
  add_layer(c, {.cell = Cell::tanh}, DType::f16, 3, 1, 1, 40);
  add_layer(c, {.cell = Cell::relu}, DType::f32, c.symbol(2, 1), 1, 2, 5);
  EXPECT_TRUE(c.agrees(half_tolerance));
  EXPECT_TRUE(c.tried("persistent block"));
}

void check_teams(Cell cell, DType dtype, std::int64_t batch, int directions, std::int64_t hidden) {
  if (!has_gpu()) GTEST_SKIP() << "clusters and cooperative launches need a GPU";
  Case c;
  add_layer(c, {.cell = cell, .has_lengths = directions == 2, .result = dtype}, dtype, 9, batch, directions,
            hidden);
  EXPECT_TRUE(c.agrees(tolerance_of(dtype)));
  EXPECT_TRUE(c.tried("persistent grid"));
}

TEST(RecurrentTeams, TakeAnLstmInFloat16) { check_teams(Cell::lstm, DType::f16, 19, 2, 250); }
TEST(RecurrentTeams, TakeAnLstmInFloat32) { check_teams(Cell::lstm, DType::f32, 70, 1, 100); }
TEST(RecurrentTeams, TakeAGruInFloat32) { check_teams(Cell::gru, DType::f32, 5, 2, 147); }
TEST(RecurrentTeams, TakeAnRnnInBfloat16) { check_teams(Cell::tanh, DType::bf16, 3, 1, 601); }

TEST(RecurrentKernel, TakesMoreRowsThanItsTeamsHoldAtOnce) {
  if (!has_gpu()) GTEST_SKIP() << "cooperative launches need a GPU";
  Case c;
  add_layer(c, {.result = DType::f16}, DType::f16, c.symbol(20, 3), c.symbol(33, 101), 2, 1000);
  EXPECT_TRUE(c.agrees(half_tolerance));
}

TEST(RecurrentKernel, CompilesForEachVendor) {
  for (const char* chip : {"cuda:sm_90", "cuda:sm_80", "hip:gfx942"}) {
    // A machine with an NVIDIA GPU need not have AMD's compiler.
    if (chip[0] == 'h' && available_gpu_targets().front() == "cuda") continue;
    Case c;
    add_layer(c, {.result = DType::f16}, DType::f16, 50, 4, 1, chip[0] == 'c' ? 300 : 30);
    c.compile_for(chip);
  }
}

Value integers(Case& c, DType dtype, const Extents& values) {
  return c.input(Tensor::from_integers(dtype, {std::ssize(values)}, values));
}

TEST(EmbeddingBags, OfManyTablesShareALaunch) {
  Case c;
  const Dim bags = c.symbol(5, 37);
  const Value indices = c.indices({bags, 4, 11}, 9);
  std::vector<Value> parts = {c.input(DType::f16, {bags, 3})};
  for (int i = 0; i < 4; ++i) {
    const Value own = c.b.reshape(c.b.slice(c.b.slice(indices, 1, i, 1), 2, 0, 2 + 3 * i), {bags, 2 + 3 * i});
    const Value bag = c.b.emit(Bag{.mode = Bag::Mode::mean, .padding = i - 1},
                               {c.input(DType::f16, {9 + i, 8 + 16 * i}), own});
    parts.push_back(i == 1 ? c.b.map(Fn::tanh, bag) : bag);
  }
  c.output(c.b.concat(parts, 1));
  EXPECT_TRUE(c.agrees(half_tolerance));
  EXPECT_TRUE(c.tried("embedding bags"));
}

TEST(EmbeddingBags, MayBeEmptyOrLong) {
  for (const Bag::Mode mode : {Bag::Mode::sum, Bag::Mode::mean, Bag::Mode::max}) {
    Case c;
    const bool has_bounds = mode == Bag::Mode::mean;
    const Bag bag = {mode, has_bounds ? Bag::Offsets::bounds : Bag::Offsets::starts, mode == Bag::Mode::sum,
                     true, 2};
    const DType dtype = has_bounds ? DType::f64 : DType::f32;
    std::vector<Value> operands = {c.input(dtype, {7, mode == Bag::Mode::max ? 259 : 6}),
                                   c.b.sub(c.indices({300}, 14), 7.0),
                                   integers(c, DType::i32, {0, 0, 1, 280, 280, 297})};
    if (bag.has_weights) operands.push_back(c.input(dtype, {300}));
    c.output(c.b.emit(bag, operands));
    EXPECT_TRUE(c.agrees(float_tolerance));
  }
}

TEST(EmbeddingBags, ReportBadIndicesAndOffsets) {
  const std::vector<std::pair<Extents, Extents>> cases = {{{0, 4, 1}, {0, 2}},
                                                          {{0, -1, 1}, {0, 2}},
                                                          {{0, 1, 2}, {0, 4}},
                                                          {{0, 1, 2}, {2, 1}},
                                                          {{0, 1, 2}, {-1, 1}}};
  for (const auto& [indices, offsets] : cases) {
    Case c;
    c.output(c.b.emit(
        Bag{.offsets = Bag::Offsets::starts},
        {c.input(DType::f32, {4, 4}), integers(c, DType::i64, indices), integers(c, DType::i64, offsets)}));
    EXPECT_THROW(c.run(), InputError);
    EXPECT_THROW(c.expected(), InputError);
  }
}

}  // namespace
}  // namespace ingot::testing
