#include <limits>

#include "support/tensors.h"
#include "targets/gpu/loops/case.h"

namespace ingot::testing {
namespace {

/// With a residual before it, and constant weights after it.
void add_layer_norm(Case& c, DType dtype, const Dim& rows, std::int64_t columns) {
  const Value sum = c.b.add(c.input(dtype, {rows, columns}), c.input(dtype, {rows, columns}));
  const Value normal = c.b.emit(op::Normalize{{1}, true, 1e-5}, {sum});
  const auto weights = [&](int seed) { return c.b.constant(random_tensor(dtype, {columns}, seed)); };
  c.output(c.b.add(c.b.mul(normal, weights(1)), weights(2)));
}

Value softmax(Case& c, Value x, int axis, bool log = false) { return c.b.emit(op::Softmax{axis, log}, {x}); }

TEST(Rows, NormalizeInRegisters) {
  Case c;
  add_layer_norm(c, DType::f16, 5, 768);
  add_layer_norm(c, DType::f16, c.symbol(4096, 9), 2048);
  add_layer_norm(c, DType::f16, 7, 101);
  EXPECT_TRUE(c.agrees(half_tolerance));
  EXPECT_TRUE(c.tried("held"));
}

TEST(Rows, ShortRowsShareAWave) {
  Case c;
  c.output(softmax(c, c.input(DType::f32, {70, 16}), 1));
  c.output(softmax(c, c.input(DType::f32, {33, 3}), 1, /*log=*/true));
  EXPECT_TRUE(c.agrees(float_tolerance));
}

TEST(Rows, SymbolicLengthsAreWalkedInPasses) {
  for (const std::int64_t actual : {1, 1001}) {
    Case c;
    c.output(softmax(c, c.input(DType::f32, {6, c.symbol(100, actual)}, 3), 1));
    EXPECT_TRUE(c.agrees(float_tolerance));
  }
}

TEST(Rows, AFarLongerRowThanTheSampleAsksForANewPlan) {
  Case c;
  c.output(c.b.reduce(Combine::max, c.input(DType::u8, {c.symbol(3, 1 << 20)}), {0}));
  const std::string failure = c.agrees_on_one_target(0).message();
  EXPECT_NE(failure.find("fail the guard"), std::string::npos) << failure;
}

TEST(Rows, StridedRowsAreTakenSideBySide) {
  Case c;
  c.output(c.b.mul(c.b.reduce(Combine::sum, c.input(DType::f16, {2, 49, 72}), {1}), 1.0 / 49));
  const Value bins = softmax(c, c.input(DType::f16, {2, 16, 100}), 1);
  c.output(c.b.reduce(Combine::sum, c.b.mul(bins, c.input(DType::f16, {16, 1})), {1}));
  EXPECT_TRUE(c.agrees(half_tolerance));
  EXPECT_TRUE(c.tried("columns"));
}

TEST(Rows, HugeRowsAreSplitOverBlocks) {
  Case c;
  const Value x = c.input(DType::f32, {2, c.symbol(1 << 20, 30011)});
  c.output(c.b.emit(op::Normalize{{1}, true, 1e-5}, {x}));
  c.output(c.b.reduce(Combine::max, c.input(DType::f32, {c.symbol(1 << 20, 5003), 8}), {0}));
  EXPECT_TRUE(c.agrees(float_tolerance));
  EXPECT_TRUE(c.tried("parts"));
}

TEST(Rows, ReduceSeveralAxesAndTypes) {
  Case c;
  c.output(c.b.reduce(Combine::sum, c.input(DType::i8, {3, 5, 4, 24}, 20), {0, 3}));
  c.output(c.b.reduce(Combine::product, c.b.map(Fn::bit_or, c.input(DType::i64, {3, 70}), 1.0), {1}));
  c.output(c.b.reduce(Combine::min, c.input(DType::boolean, {50, 3}), {1}));
  c.output(c.b.reduce(Combine::max, c.b.sub(c.input(DType::i16, {9, 7}), 100.0), {0, 1}));
  c.output(c.b.reduce(Combine::min, c.input(DType::f64, {4, 130}), {1}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Rows, NanWinsInAMaximum) {
  Tensor x = random_tensor(DType::f32, {3, 200}, 1);
  x.data_as<float>()[277] = std::numeric_limits<float>::quiet_NaN();
  std::fill_n(x.data_as<float>() + 400, 200, -std::numeric_limits<float>::infinity());
  Case c;
  c.output(c.b.reduce(Combine::max, c.input(x), {1}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Rows, StorePointsAndRowsTogether) {
  Case c;
  const Value x = c.b.gather(c.input(DType::f32, {9, 40}), c.indices({6}, 9), 0);
  const Value largest = c.b.reduce(Combine::max, x, {1});
  const Value places = c.b.select(c.b.equal(x, largest), c.b.iota(x.shape(), 1), c.b.size(40));
  c.output(c.b.reduce(Combine::min, places, {1}));
  c.output(c.b.add(largest, c.input(DType::f32, {6, 1})));
  c.output(c.b.sub(x, largest));
  EXPECT_TRUE(c.agrees_on_one_target(float_tolerance));
}

/// GroupNorm of x [images, pixels, channels], with a gain for each channel.
Value group_norm(Case& c, Value x, std::int64_t groups) {
  const Value grouped = c.b.reshape(x, {x.dim(0), x.dim(1), groups, floor_div(x.dim(2), groups)});
  const Value normal = c.b.reshape(c.b.emit(op::Normalize{{1, 3}, true, 1e-5}, {grouped}), x.shape());
  return c.b.mul(normal, c.b.constant(random_tensor(x.dtype(), {x.dim(2).sample()}, 1)));
}

TEST(Rows, ChannelsLastNormsReadOnceForTheirMoments) {
  Case c;
  c.output(c.b.map(Fn::silu, group_norm(c, c.input(DType::f16, {2, c.symbol(4096, 601), 40}), 4)));
  c.output(group_norm(c, c.b.add(c.input(DType::f16, {1, 7, 16}), c.input(DType::f16, {16})), 4));
  c.output(group_norm(c, c.input(DType::f16, {3, 70, 9}), 9));
  EXPECT_TRUE(c.agrees(half_tolerance));
  EXPECT_TRUE(c.tried("moments"));
}

TEST(Rows, MomentsLoseOnlyTheLastDigitsOfALargeMean) {
  constexpr double mean = 1000;
  Case c;
  c.output(group_norm(c, c.b.add(c.input(DType::f32, {1, 900, 8}), mean), 4));
  // A difference of squares would be a thousand times as far off.
  EXPECT_TRUE(c.agrees(2 * mean * std::numeric_limits<float>::epsilon()));
  EXPECT_TRUE(c.tried("moments"));
}

TEST(Rows, MomentsSurviveAnOutlierAndInfinity) {
  const Tensor x = random_tensor(DType::f32, {1, 900, 8}, 1);
  x.data_as<float>()[0] = 1e6;
  x.data_as<float>()[2] = std::numeric_limits<float>::infinity();
  Case c;
  c.output(group_norm(c, c.input(x), 4));
  EXPECT_TRUE(c.agrees(float_tolerance));
  EXPECT_TRUE(c.tried("moments"));
}

TEST(Rows, ReadPairsBackwards) {
  Case c;
  for (const std::int64_t first : {0, 1}) {
    const Value pairs = c.b.reshape(c.b.slice(c.input(DType::f16, {5, 40}), 1, first, 32), {5, 16, 2});
    const Value swapped = c.b.slice(pairs, 2, 1, 2, -1);
    c.output(c.b.sub(pairs, swapped));
    c.output(c.b.mul(swapped, c.b.reduce(Combine::max, pairs, {1, 2})));
  }
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Rows, IndexWith64Bits) {
  const WideIndices wide;
  Case c;
  c.output(softmax(c, c.input(DType::f32, {3, c.symbol(50, 77), 4}), 1));
  EXPECT_TRUE(c.agrees_on_one_target(float_tolerance));
}

}  // namespace
}  // namespace ingot::testing
