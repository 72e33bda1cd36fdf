// Hopper's attention on odd shapes, in each type and over many tiles, against `ref`.
#include "targets/cuda/hopper_case.h"

namespace ingot::testing::hopper {
namespace {

class HopperAttentionShapes : public Hopper {};

/// The seed picks the masks.
Value attention(Case& c, int seed, DType type, std::int64_t size) {
  const Dim keys =
      seed % 2 == 0 ? Dim(2 * c.between(100, 200)) : c.graph->symbols()->add_size("keys", c.between(50, 400));
  const Dim queries = c.between(30, 300);
  const auto heads = [&](const Dim& length, int count, double spread) {
    return c.b.transpose(c.input(type, {2, length, count, size}, spread), {0, 2, 1, 3});
  };
  // The logits have a deviation of 3.
  std::vector<Value> operands = {heads(queries, 4, 3), heads(keys, 2, 1), heads(keys, 2, 1)};
  op::Attention attention{1 / std::sqrt(size), std::nullopt, seed % 4 == 1};
  if (seed % 3 == 1) attention.causal_offset = keys - queries;
  if (seed == 2 || seed == 7)
    operands.push_back(c.input(seed == 2 && size_of(type) == 2 ? type : DType::f32, {2, 1, 1, keys}));
  if (seed == 4 || seed == 5)
    operands.push_back(c.input(DType::boolean, {2, 1, queries, seed == 5 ? 1 : keys}));
  if (operands.size() == 4) operands[3] = c.b.broadcast(operands[3], {2, 4, queries, keys});
  return c.b.emit(attention, operands);
}

TEST_P(HopperAttentionShapes, AttentionWithMasksAndTails) {
  const int seed = GetParam();
  Case c(200 + seed);
  const DType type = seed == 3 ? DType::bf16 : DType::f16;
  EXPECT_TRUE(c.check(attention(c, seed, type, std::array{128, 64, 80, 64, 128, 32, 256, 64}[seed]), type));
}

TEST_P(HopperAttentionShapes, AttentionOverNonFiniteKeys) {
  Case c(800 + GetParam());
  const Shape shape = {2, 3, 150, 64};
  const Shape scores = {2, 3, 150, 150};
  std::vector<Value> operands = {c.input(DType::f16, shape, 3), c.input(DType::f16, shape),
                                 c.input(DType::f16, shape), c.input(DType::boolean, scores)};
  for (int i = 0; i < 2; ++i) c.inputs[1] = with_non_finite_values(c.inputs[1], c.random());
  op::Attention attention{.scale = 0.125, .zero_nan_rows = (GetParam() & 1) != 0};
  if ((GetParam() & 2) != 0) attention.replacing_limit = -5e3;
  if ((GetParam() & 4) != 0)
    operands[3] = c.b.select(operands[3], c.input(DType::f32, scores), c.b.scalar(DType::f32, -1e4));
  c.only = "hopper 128x128";
  EXPECT_TRUE(c.check(c.b.emit(attention, operands), DType::f16));
}

/// Rounding the weights to three bits moves a result by up to 2.7% in the mean square.
constexpr double fp8_weights_tolerance = 0.03;

TEST_P(HopperAttentionShapes, AttentionInFp8) {
  const int seed = GetParam();
  Case c(300 + seed);
  const Value result =
      attention(c, seed, DType::f8e4m3fn, std::array{128, 64, 80, 48, 128, 32, 96, 64}[seed]);
  EXPECT_TRUE(c.check(c.epilogue(result), DType::f8e4m3fn, 1, fp8_weights_tolerance));
}

INSTANTIATE_TEST_SUITE_P(Seeds, HopperAttentionShapes, ::testing::Range(0, 8));

TEST_F(HopperAttentionShapes, AttentionWhoseLastRoundIsInHalves) {
  Case c(8);
  c.only = "hopper 128x";
  const Shape shape = {3, 12, 520, 64};
  const std::vector<Value> operands = {c.input(DType::f16, shape, 3), c.input(DType::f16, shape),
                                       c.input(DType::f16, shape)};
  EXPECT_TRUE(c.check(c.b.emit(op::Attention{0.125}, operands), DType::f16));
}

TEST_F(HopperAttentionShapes, AttentionOverManyTiles) {
  Case c(4);
  const Shape shape = {5, 16, 520, 64};
  const std::vector<Value> operands = {c.input(DType::f16, shape, 3), c.input(DType::f16, shape),
                                       c.input(DType::f16, shape)};
  EXPECT_TRUE(c.check(c.b.emit(op::Attention{0.125}, operands), DType::f16));
}

TEST_F(HopperAttentionShapes, AttentionInFp8KeepsTheMeanOfALongRow) {
  Case c(6);
  const Shape queries = {1, 140, 130, 16};
  const Shape keys = {1, 1, 4000, 16};
  const Value values = c.b.cast(c.b.add(c.input(DType::f32, keys, 0.3), 1.5), DType::f8e4m3fn);
  const std::vector<Value> operands = {c.input(DType::f8e4m3fn, queries), c.input(DType::f8e4m3fn, keys),
                                       values};
  EXPECT_TRUE(c.check(c.b.emit(op::Attention{0.02}, operands), DType::f8e4m3fn, 1, 5e-3));
}

TEST(HopperWithoutADevice, AttentionCompiles) {
  Case c(5);
  const Value x = c.input(DType::f16, {2, 4, 300, 64});
  expect_compiles(c, {c.b.emit(op::Attention{0.125, 0}, {x, x, x}), attention(c, 1, DType::f8e4m3fn, 128)},
                  {"hopper_attention", "hopper_values"});
}

TEST(HopperWithoutADevice, MaskedAttentionCompiles) {
  Case c(12);
  c.only = "hopper 128x128";
  expect_compiles(c,
                  {attention(c, 2, DType::f16, 64), attention(c, 5, DType::bf16, 64),
                   attention(c, 7, DType::f8e4m3fn, 64)},
                  {"hopper_attention", "hopper_values"});
}

}  // namespace
}  // namespace ingot::testing::hopper
