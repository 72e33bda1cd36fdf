#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ingot/error.h"
#include "ir/builder.h"
#include "ref/evaluate.h"

namespace ingot {
namespace {

using Doubles = std::vector<double>;
using Integers = std::vector<std::int64_t>;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t least = std::numeric_limits<std::int64_t>::min();

Tensor reals(const Extents& shape, const Doubles& values, DType dtype = DType::f32) {
  return Tensor::from_doubles(dtype, shape, values);
}
Tensor row(const Doubles& values, DType dtype = DType::f32) {
  return reals({std::ssize(values)}, values, dtype);
}
Tensor integers(const Integers& values, DType dtype = DType::i64) {
  return Tensor::from_integers(dtype, {std::ssize(values)}, values);
}

std::vector<Tensor> all_of(const Op& op, const std::vector<Tensor>& inputs) {
  Graph graph;
  std::vector<Value> operands;
  for (const Tensor& input : inputs)
    operands.push_back(graph.add_input({input.dtype(), to_shape(input.shape())}, ""));
  return ref::evaluate(graph.add(op, operands, std::make_shared<const std::string>("culprit")), inputs);
}
Doubles of(const Op& op, const std::vector<Tensor>& inputs) { return all_of(op, inputs)[0].to_doubles(); }
Integers exactly(Fn fn, const std::vector<Tensor>& inputs) {
  return all_of(op::Elementwise{fn}, inputs)[0].to_integers();
}

void expect_near(const Doubles& actual, const Doubles& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(expected[i])) {
      EXPECT_TRUE(std::isnan(actual[i])) << i;
    } else {
      EXPECT_NEAR(actual[i], expected[i], 1e-6) << i;
    }
  }
}

TEST(Elementwise, IntegersAreExactAndWrap) {
  EXPECT_EQ(exactly(Fn::add, {integers({most - 1, most}), integers({1, 1})}), (Integers{most, least}));
  EXPECT_EQ(exactly(Fn::mul, {integers({100}, DType::i8), integers({3}, DType::i8)}), (Integers{44}));
  EXPECT_EQ(exactly(Fn::div, {integers({-7, 7, least}), integers({2, -2, -1})}), (Integers{-3, -3, least}));
  EXPECT_EQ(exactly(Fn::rem, {integers({-7, 7, least}), integers({2, -2, -1})}), (Integers{-1, 1, 0}));
  EXPECT_EQ(exactly(Fn::pow, {integers({3, 2, -1, -1, 1}), integers({39, -1, -3, -2, -5})}),
            (Integers{4052555153018976267, 0, -1, 1, 1}));
  EXPECT_EQ(exactly(Fn::bit_not, {integers({0, 1}, DType::boolean)}), (Integers{1, 0}));
}

TEST(Elementwise, TheTopBitOfUint64IsNotASign) {
  const Tensor big = integers({-2}, DType::u64);
  EXPECT_EQ(exactly(Fn::less, {integers({1}, DType::u64), big}), (Integers{1}));
  EXPECT_EQ(exactly(Fn::div, {big, integers({2}, DType::u64)}), (Integers{most}));
  EXPECT_EQ(exactly(Fn::shift_right, {big, integers({63}, DType::u64)}), (Integers{1}));
}

TEST(Elementwise, ShiftsPastTheWidthLoseEveryBit) {
  const Tensor x = integers({-5, -5, 5, 5}, DType::i8);
  const Tensor counts = integers({1, 8, -1, 100}, DType::i8);
  EXPECT_EQ(exactly(Fn::shift_left, {x, counts}), (Integers{-10, 0, 0, 0}));
  EXPECT_EQ(exactly(Fn::shift_right, {x, counts}), (Integers{-3, -1, 0, 0}));
}

TEST(Elementwise, Floats) {
  EXPECT_EQ(of(op::Elementwise{Fn::round}, {row({0.5, 1.5, -2.5})}), (Doubles{0, 2, -2}));
  expect_near(of(op::Elementwise{Fn::max}, {row({not_a_number, 1, 2}), row({1, not_a_number, 3})}),
              {not_a_number, not_a_number, 3});
  expect_near(of(op::Elementwise{Fn::gelu}, {row({1, -1})}), {0.8413447, -0.1586553});
  expect_near(of(op::Elementwise{Fn::gelu_tanh}, {row({1, -1})}), {0.8411920, -0.1588080});
  EXPECT_EQ(of(op::Elementwise{Fn::add}, {row({2048}, DType::f16), row({1}, DType::f16)}), (Doubles{2048}));
}

TEST(Elementwise, ReadsAnyStridesAcrossChunks) {
  constexpr std::int64_t rows = 70;
  constexpr std::int64_t columns = 90;
  const Tensor count = all_of(op::Iota{rows * columns}, {})[0];
  const Integers sum = exactly(Fn::add, {count.strided({rows, columns, 1}, {1, rows, 5}),
                                         count.strided({rows, columns, 1}, {-1, 0, 0}, rows)});
  for (std::int64_t i = 0; i < rows * columns; ++i) ASSERT_EQ(sum[i], i % columns * rows + rows) << i;
}

TEST(Faults, NameTheNode) {
  const auto message = [](const Op& op, const std::vector<Tensor>& inputs) {
    try {
      all_of(op, inputs);
    } catch (const InputError& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  EXPECT_EQ(message(op::Elementwise{Fn::rem}, {integers({1}), integers({0})}),
            "node 'culprit': integer division by zero");
  EXPECT_EQ(message(op::CheckIndex{3}, {integers({-4})}),
            "node 'culprit': the index -4 is out of range for an axis of size 3");
  EXPECT_EQ(of(op::CheckIndex{3}, {integers({-3, 2})}), (Doubles{0, 2}));
}

TEST(Conversions, FollowOnnxCast) {
  EXPECT_EQ(of(op::Cast{DType::f16}, {row({65519, 65520, 0x1p-25, 0x1.8p-24})}),
            (Doubles{65504, infinity, 0, 0x1p-23}));
  EXPECT_EQ(of(op::Cast{DType::bf16}, {row({257, 259})}), (Doubles{256, 260}));
  expect_near(of(op::Cast{DType::f8e4m3fn}, {row({464, 465})}), {448, not_a_number});
  EXPECT_EQ(of(op::Cast{DType::f8e4m3fn, true}, {row({1e9, -infinity})}), (Doubles{448, -448}));
  EXPECT_EQ(of(op::Cast{DType::f4e2m1}, {row({2.5, 5, 7, 0.25})}), (Doubles{2, 4, 6, 0}));
  EXPECT_EQ(of(op::Cast{DType::i8}, {row({-1.9, 200, not_a_number})}), (Doubles{-1, -56, 0}));
  EXPECT_EQ(of(op::Cast{DType::i4}, {integers({7, 8, -9})}), (Doubles{7, -8, 7}));
  EXPECT_EQ(of(op::Bitcast{DType::i32}, {row({1})}), (Doubles{0x3f800000}));
}

TEST(Conversions, QuantizeRoundsBeforeAddingTheZeroPoint) {
  const Tensor scale = row({2, 2, 2, 2});
  const Tensor zero = integers({1, 1, 1, 1}, DType::u8);
  EXPECT_EQ(of(op::Quantize{}, {row({1, 3, -9, 1000}), scale, zero}), (Doubles{1, 3, 0, 255}));
  EXPECT_EQ(of(op::Dequantize{}, {integers({1, 3, 0, 255}, DType::u8), scale, zero}),
            (Doubles{0, 4, -2, 508}));
}

TEST(Movement, ViewsShareMemoryAndTheRestCopy) {
  const Tensor x = reals({2, 3}, {1, 2, 3, 4, 5, 6});
  const Tensor turned = all_of(op::Transpose{{1, 0}}, {x})[0];
  EXPECT_EQ(all_of(op::Reshape{{3, 1, 2}}, {turned})[0].data(), x.data());
  EXPECT_EQ(of(op::Reshape{{2, 3}}, {turned}), (Doubles{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(of(op::Slice{{1, 2}, {1, -2}, {1, 2}}, {x}), (Doubles{6, 4}));
  EXPECT_EQ(of(op::Concat{1}, {turned, reals({3, 1}, {7, 8, 9})}), (Doubles{1, 4, 7, 2, 5, 8, 3, 6, 9}));
  EXPECT_EQ(of(op::Pad{{0, 1}, {1, 0}}, {x, reals({}, {9})}), (Doubles{9, 1, 2, 3, 9, 4, 5, 6, 9, 9, 9, 9}));
  EXPECT_EQ(of(op::Gather{1}, {x, integers({2, 0})}), (Doubles{3, 1, 6, 4}));
  const std::vector<Tensor> scattered = {turned, integers({2, 2}), reals({2, 2}, {10, 20, 30, 40})};
  EXPECT_EQ(of(op::Scatter{}, scattered), (Doubles{1, 4, 2, 5, 30, 40}));
  EXPECT_EQ(of(op::Scatter{Combine::sum}, scattered), (Doubles{1, 4, 2, 5, 43, 66}));
}

TEST(Reductions, AccumulateWide) {
  EXPECT_EQ(of(op::Reduce{Combine::sum, {0}}, {row({2048, 1, 1}, DType::f16)}), (Doubles{2050}));
  EXPECT_EQ(
      of(op::Reduce{Combine::max, {0, 2}}, {reals({2, 2, 2}, {-1, -2, -7, -8, -5, -6, -3, -4}, DType::i8)}),
      (Doubles{-1, -3}));
  EXPECT_EQ(of(op::Scan{Combine::product}, {reals({2, 2}, {2, 3, 4, 5})}), (Doubles{2, 6, 4, 20}));
  expect_near(of(op::Softmax{0}, {reals({2, 2}, {1000, 0, 1000, std::log(3)})}), {0.5, 0.25, 0.5, 0.75});
  expect_near(of(op::Normalize{{0}, true, 0}, {row({1, 3})}), {-1, 1});
  expect_near(of(op::Normalize{{0}, false, 4}, {row({1, 3})}), {1 / 3.0, 1});
}

TEST(Selection, SortCompactAndSuppress) {
  const Tensor x = row({1, not_a_number, 3, 1});
  EXPECT_EQ(all_of(op::Sort{false, 4}, {x})[1].to_integers(), (Integers{0, 3, 2, 1}));
  EXPECT_EQ(all_of(op::Sort{true, 3}, {x})[1].to_integers(), (Integers{1, 2, 0}));
  const std::vector<Tensor> compact = all_of(op::Compact{}, {integers({0, 1, 0, 1}, DType::boolean)});
  EXPECT_EQ(compact[0].to_integers(), (Integers{1, 3, 0, 0}));
  EXPECT_EQ(compact[1].to_integers(), (Integers{2}));
  // The second box is the first with its corners swapped, and the third overlaps it by a third.
  const Tensor boxes = reals({1, 4, 4}, {0, 0, 2, 2, 2, 2, 0, 0, 1, 0, 3, 2, 9, 9, 10, 10});
  EXPECT_EQ(of(op::Nms{}, {boxes, integers({0, 1, 2, 3}).reshaped({1, 1, 4}), integers({4}).reshaped({1, 1}),
                           integers({2}).reshaped({}), reals({}, {0.5})}),
            (Doubles{1, 0, 1, 0}));
}

TEST(Windows, LeaveOutWhatIsOutside) {
  const Tensor x = reals({1, 1, 4}, {-1, -2, -3, -4});
  EXPECT_EQ(of(op::Pool{Combine::max, {{2, 2, 1, 1, 3}}}, {x}), (Doubles{-1, -2, -4}));
  const Tensor w = reals({1, 1, 2}, {1, 10});
  EXPECT_EQ(of(op::Conv{{{2, 1, 2, 1, 4}}}, {x, w}), (Doubles{-20, -31, -42, -3}));
  EXPECT_EQ(of(op::Conv{{{2, 2, 1, 1, 6}}, 1, true}, {x, w}), (Doubles{-10, -2, -20, -3, -30, -4}));
  EXPECT_EQ(of(op::Conv{{{1, 1, 1, 0, 1}, {2, 1, 1, 0, 1}}, 2},
               {reals({1, 2, 1, 2}, {1, 2, 3, 4}), reals({2, 1, 1, 2}, {1, 10, 100, 1000})}),
            (Doubles{21, 4300}));
}

TEST(Products, Matrices) {
  EXPECT_EQ(of(op::MatMul{}, {reals({2, 1, 2}, {1, 2, 3, 4}), reals({2, 2, 1}, {1, 10, 100, 1000})}),
            (Doubles{21, 4300}));
  EXPECT_EQ(of(op::MatMul{DType::i32},
               {reals({1, 2}, {255, 255}, DType::u8), reals({2, 1}, {-128, -128}, DType::i8)}),
            (Doubles{-65280}));
  // The codes are 1, 2 and 15, in groups of two.
  EXPECT_EQ(of(op::MatMul{DType::f32, WeightEncoding{.group_k = 2, .has_zeros = true}},
               {reals({1, 3}, {1, 10, 100}), reals({1, 2}, {0x21, 0x0f}, DType::u8), reals({1, 2}, {1, 2}),
                reals({1, 2}, {0, 8})}),
            (Doubles{1421}));
  // Two columns share a scale. Their codes are -6 and 0.5, and 1 and 3.
  EXPECT_EQ(of(op::MatMul{DType::f32, WeightEncoding{.code = DType::f4e2m1, .group_k = 2, .group_n = 2}},
               {reals({1, 2}, {1, 10}), reals({2, 1}, {0x1f, 0x52}, DType::u8), reals({1, 1}, {2})}),
            (Doubles{-2, 62}));
  EXPECT_EQ(
      of(op::GroupedMatMul{}, {reals({1, 2, 2}, {1, 2, 3, 4}), reals({3, 2, 1}, {1, 10, 0, 0, 100, 1000}),
                               reals({1, 2}, {2, 0}, DType::i64)}),
      (Doubles{2100, 43}));
}

TEST(Products, AttentionMasks) {
  const Tensor q = reals({1, 1, 2, 1}, {1, 1});
  const Tensor k = reals({1, 1, 2, 1}, {0, std::log(3) / 2});
  const Tensor v = reals({1, 1, 2, 1}, {4, 8});
  const Tensor mask = reals({1, 1, 2, 2}, {0, 0, 0, 1}, DType::boolean);
  expect_near(of(op::Attention{2, Dim(0)}, {q, k, v}), {4, 7});
  expect_near(of(op::Attention{2}, {q, k, v, mask}), {not_a_number, 8});
  expect_near(of(op::Attention{2, std::nullopt, true}, {q, k, v, mask}), {0, 8});
}

TEST(ControlFlow, ALoopZeroesTheRowsThatItDoesNotReach) {
  const auto body = std::make_shared<Graph>();
  {
    Builder b(*body);
    body->add_input({DType::i64, {}}, "turn");
    const Value doubled = b.mul(body->add_input({DType::f32, {}}, "state"), 2.0);
    body->set_outputs({b.less(doubled, 5.0), doubled, doubled});
  }
  body->tidy();
  const std::vector<Tensor> results = all_of(
      op::Loop{body, 1, 4}, {integers({4}).reshaped({}), reals({}, {1}, DType::boolean), reals({}, {1})});
  EXPECT_EQ(results[0].to_doubles(), (Doubles{8}));
  EXPECT_EQ(results[1].to_doubles(), (Doubles{2, 4, 8, 0}));
  EXPECT_EQ(results[2].to_integers(), (Integers{3}));
}

}  // namespace
}  // namespace ingot
