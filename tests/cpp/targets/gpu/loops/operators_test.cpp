// Pool, Scan, Compact, Sort, Scatter and Nms.
#include <limits>
#include <numeric>
#include <random>

#include "support/tensors.h"
#include "targets/gpu/loops/case.h"

namespace ingot::testing {
namespace {

Value pool(Case& c, Combine combine, Value x, std::int64_t size, std::int64_t stride, std::int64_t pad,
           std::int64_t dilation = 1) {
  op::Pool pool{combine};
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Dim output = floor_div(x.dim(axis) + (2 * pad - (size - 1) * dilation - 1), stride) + 1;
    pool.window.push_back({size, stride, dilation, pad, output});
  }
  return c.b.emit(pool, {x});
}

/// An input that is channels-last already, and so needs no copy.
Value image(Case& c, DType dtype, const Shape& channels_last) {
  return c.b.move_axis(c.input(dtype, channels_last), -1, 1);
}

void add_pooled(Case& c, Value pooled) { c.output(c.b.move_axis(pooled, 1, -1)); }

TEST(Pool, CoversRanksTypesAndWindows) {
  Case c;
  add_pooled(c, pool(c, Combine::max, image(c, DType::f16, {2, 9, 11, 16}), 3, 2, 1));
  add_pooled(c, pool(c, Combine::max, image(c, DType::i8, {2, 20, 3}), 3, 1, 2, /*dilation=*/2));
  add_pooled(c, pool(c, Combine::sum, image(c, DType::f32, {1, 5, 6, 7, 4}), 4, 2, 1));
  add_pooled(c, pool(c, Combine::min, image(c, DType::bf16, {1, 3, 3, 4, 3, 2}), 2, 1, 0));
  EXPECT_TRUE(c.agrees_on_one_target(float_tolerance));
}

TEST(Pool, TakesTheMaximaOfBytesInWholeWords) {
  Case c;
  for (const DType type : {DType::i8, DType::u8}) {
    const Value x = c.b.move_axis(c.input(random_tensor(type, {2, 9, 11, 24}, 1, 31)), -1, 1);
    add_pooled(c, pool(c, Combine::max, c.b.add(x, x), 3, 2, 1));
  }
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

void add_pool_with_epilogue(Case& c) {
  const Value x = image(c, DType::f16, {c.symbol(2, 3), c.symbol(8, 13), 6, 24});
  const Value sums = pool(c, Combine::sum, x, 2, 2, 0);
  const Value biased = c.b.add(sums, c.input(DType::f16, {24, 1, 1}));
  const Value scaled = c.b.mul(biased, c.input(DType::f16, {sums.dim(2), sums.dim(3)}));
  add_pooled(c, c.b.max(c.b.add(scaled, c.input(DType::f16, sums.shape())), 0.0));
  add_pooled(c, c.b.cast(biased, DType::f32));
}

TEST(Pool, AppliesItsEpilogueAtOtherSizes) {
  Case c;
  add_pool_with_epilogue(c);
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

void add_scan(Case& c, Combine combine, DType dtype, const Shape& shape) {
  c.output(c.b.emit(op::Scan{combine}, {c.input(dtype, shape)}));
}

TEST(Scan, RunsAlongShortLongAndSplitRows) {
  Case c;
  add_scan(c, Combine::product, DType::f32, {70, 5});
  add_scan(c, Combine::max, DType::f16, {3, 300});
  add_scan(c, Combine::sum, DType::i32, {2, c.symbol(20000, 9001)});
  add_scan(c, Combine::sum, DType::i32, {2, c.symbol(20000, 3)});
  EXPECT_TRUE(c.agrees(float_tolerance));
}

void add_all(Case& c, const Op& op, std::vector<Value> inputs) {
  for (const Value& result : c.b.emit_all(op, std::move(inputs))) c.output(result);
}

TEST(Compact, ListsTheTruePositions) {
  Case c;
  add_all(c, op::Compact{}, {c.input(DType::boolean, {13001})});
  add_all(c, op::Compact{}, {c.input(DType::boolean, {7})});
  add_all(c, op::Compact{}, {c.input(Tensor::zeros(DType::boolean, {6}))});
  EXPECT_TRUE(c.agrees(0));
}

TEST(Sort, IsStableAndPutsNanLast) {
  constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const std::vector<double> values = {0.0, nan, -0.0, infinity, -nan, 0.0, -infinity, -1, 1, -1};
  Case c;
  const Value x = c.input(Tensor::from_doubles(DType::f32, {10}, values));
  add_all(c, op::Sort{false, 10}, {x});
  add_all(c, op::Sort{true, 10}, {x});
  add_all(c, op::Sort{true, 37}, {c.input(DType::i8, {70, 37})});
  add_all(c, op::Sort{false, 1}, {c.input(DType::f32, {5, 1})});
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Sort, KeepsTheFirstFew) {
  Case c;
  for (const std::int64_t keep : {1, 5, 64})
    add_all(c, op::Sort{true, keep}, {c.input(DType::f16, {3, 300})});
  add_all(c, op::Sort{true, 7}, {c.input(DType::f16, {2, 4099})});
  add_all(c, op::Sort{true, 100}, {c.input(DType::f16, {2, 4099})});
  add_all(c, op::Sort{true, 3}, {c.input(DType::f16, {9, 20})});
  add_all(c, op::Sort{false, 32}, {c.input(DType::i64, {c.symbol(3000, 11000)}, 100)});
  EXPECT_TRUE(c.agrees(0));
}

TEST(Sort, MergesLongRows) {
  Case c;
  const Dim length = c.symbol(3000, 10300);
  add_all(c, op::Sort{false, length}, {c.input(DType::i64, {length}, 100)});
  add_all(c, op::Sort{false, 2500}, {c.input(DType::i64, {2, 4200}, 100)});
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

void add_scatter(Case& c, std::optional<Combine> combine, DType dtype, const Dim& updates,
                 std::int64_t width) {
  c.output(c.b.emit(op::Scatter{combine}, {c.input(dtype, {12, width}), c.indices({updates}, 10),
                                           c.input(dtype, {updates, width})}));
}

TEST(Scatter, AppliesRepeatedIndicesInOrder) {
  Case c;
  const Dim many = c.symbol(1000, 300);
  add_scatter(c, std::nullopt, DType::f16, 20, 24);
  add_scatter(c, std::nullopt, DType::f8e4m3fn, many, 3);
  add_scatter(c, Combine::sum, DType::f32, many, 8);
  add_scatter(c, Combine::product, DType::i32, 20, 1);
  add_scatter(c, Combine::max, DType::f16, c.symbol(8, 200), 24);
  add_scatter(c, Combine::min, DType::i32, 20, 1);
  EXPECT_TRUE(c.agrees_on_one_target(float_tolerance));
}

void add_nms(Case& c, std::int64_t boxes, std::int64_t limit, double threshold) {
  Tensor order = Tensor::empty(DType::i64, {2, 2, boxes});
  std::mt19937 generator(1);
  for (int row = 0; row < 4; ++row) {
    const std::span<std::int64_t> numbers(order.data_as<std::int64_t>() + row * boxes, boxes);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::shuffle(numbers.begin(), numbers.end(), generator);
  }
  const std::vector<std::int64_t> counts = {boxes, 0, boxes / 2, boxes - 1};
  c.output(c.b.emit(op::Nms{}, {c.input(DType::f32, {2, boxes, 4}), c.input(order),
                                c.input(Tensor::from_integers(DType::i64, {2, 2}, counts)),
                                c.input(Tensor::from_integers(DType::i64, {}, {&limit, 1})),
                                c.input(Tensor::from_doubles(DType::f32, {}, {&threshold, 1}))}));
}

TEST(Nms, KeepsWhatTheGreedyRuleKeeps) {
  Case c;
  add_nms(c, 600, 1000, 0.3);
  add_nms(c, 600, 270, 0.7);
  add_nms(c, 9, 2, 0);
  add_nms(c, 9, 0, 0.5);
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Operators, IndexWith64Bits) {
  const WideIndices wide;
  Case c;
  add_pool_with_epilogue(c);
  add_all(c, op::Sort{false, 9}, {c.input(DType::f32, {2, 2100})});
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Operators, EveryFamilyCompilesForHopper) {
  Case c;
  add_pool_with_epilogue(c);
  add_scan(c, Combine::sum, DType::f16, {2, 20000});
  add_all(c, op::Compact{}, {c.input(DType::boolean, {70})});
  add_scatter(c, Combine::sum, DType::f32, 3000, 8);
  add_all(c, op::Sort{true, 5}, {c.input(DType::f16, {3, 300})});
  add_nms(c, 9, 2, 0.5);
  c.output(c.b.cast(c.b.emit(op::Softmax{1}, {c.input(DType::f16, {8, 768})}), DType::f8e4m3fn));
  c.output(c.b.reduce(Combine::max, c.input(DType::i64, {c.symbol(1 << 20, 9), 8}), {0}));
  EXPECT_NO_THROW(c.compile_for("cuda:sm_90"));
}

}  // namespace
}  // namespace ingot::testing
