#include "opt/fixture.h"

namespace ingot::testing {
namespace {

using enum DType;

class Recognise : public ::testing::Test, public Sample {
 protected:
  Value erf_gate(Value x, double divisor = 1.4142135) {
    return b.add(b.map(Fn::erf, b.div(x, divisor)), 1.0);
  }
  Value inverse_deviation(Value d, const std::vector<int>& axes) {
    return b.div(1.0, b.map(Fn::sqrt, b.add(mean(b.map(Fn::pow, d, 2.0), axes), 0.01)));
  }
};

TEST_F(Recognise, GeluWithTheHalfAnywhere) {
  const Shape shape = {size(3), 7};
  const Value x = input(shape);
  const Value y = input(shape);
  const Value z = b.mul(input(shape), 3.0);
  const Value spread = b.add(0.5, b.mul(0.5, b.map(Fn::erf, b.mul(z, 0.70710678))));
  EXPECT_EQ(
      optimised({b.mul(b.mul(x, erf_gate(x)), 0.5), b.mul(erf_gate(y), b.div(y, 2.0)), b.mul(z, spread)}),
      "gelu gelu gelu mul");
}

TEST_F(Recognise, TanhGeluInEitherGrouping) {
  const auto gelu = [&](Value x, Value inner) {
    return b.mul(b.mul(0.5, x), b.add(1.0, b.map(Fn::tanh, inner)));
  };
  const Value x = input({20});
  const Value y = input({20});
  EXPECT_EQ(optimised({gelu(x, b.mul(0.7978845608, b.add(x, b.mul(0.044715, b.map(Fn::pow, x, 3.0))))),
                       gelu(y, b.mul(b.mul(y, 0.7978845608), b.add(1.0, b.mul(b.mul(0.044715, y), y))))}),
            "gelu_tanh gelu_tanh");
}

TEST_F(Recognise, NoGeluWithOtherNumbersOrOperands) {
  const Value x = input({20});
  const Value y = input({20});
  optimised({b.mul(b.mul(x, erf_gate(x, 1.41)), 0.5), b.mul(b.mul(y, erf_gate(y)), 0.6),
             b.mul(b.mul(y, erf_gate(x)), 0.5)});
  EXPECT_EQ(count("gelu"), 0);
}

TEST_F(Recognise, SiluAndSigmoid) {
  const Value x = input({20});
  const Value y = input({20});
  const Value denominator = b.add(1.0, b.map(Fn::exp, b.map(Fn::neg, y)));
  EXPECT_EQ(
      optimised({b.mul(b.map(Fn::sigmoid, x), x), b.div(y, denominator), b.mul(x, b.div(1.0, denominator))}),
      "mul sigmoid silu silu");
}

TEST_F(Recognise, SoftmaxAndItsLogarithm) {
  const Value x = input({3, size(5), 2});
  const Value d = b.sub(x, b.reduce(Combine::max, x, {1}));
  const Value sum = b.reduce(Combine::sum, b.map(Fn::exp, d), {1});
  EXPECT_EQ(optimised({b.div(b.map(Fn::exp, d), sum), b.sub(d, b.map(Fn::log, sum))}), "softmax softmax");
}

TEST_F(Recognise, NoSoftmaxWhenTheAxesDiffer) {
  const Value x = input({4, 4});
  const Value powers = b.map(Fn::exp, b.sub(x, b.reduce(Combine::max, x, {0})));
  EXPECT_EQ(optimised({b.div(powers, b.reduce(Combine::sum, powers, {1}))}), "div exp reduce reduce sub");
}

TEST_F(Recognise, LayerNormOverSymbolicAxes) {
  const Value x = input({2, size(3), 5});
  const Value d = b.sub(x, mean(x, {1, 2}));
  EXPECT_EQ(optimised({b.div(d, b.map(Fn::sqrt, b.add(mean(b.mul(d, d), {1, 2}), 0.01)))}), "normalize");
  EXPECT_TRUE(find("normalize").as<op::Normalize>()->centered);
}

TEST_F(Recognise, TensorFlowsLayerNorm) {
  const Value x = input({size(3), 6});
  const Value average = mean(x, {1});
  const Value scale = b.mul(inverse_deviation(b.sub(x, average), {1}), weights({6}));
  EXPECT_EQ(optimised({b.add(b.mul(x, scale), b.sub(weights({6}), b.mul(average, scale)))}),
            "add mul normalize");
}

TEST_F(Recognise, RmsNormBetweenCasts) {
  tolerance = 1e-3;
  const Value wide = b.cast(input({size(3), 8}, f16, 300), f32);
  EXPECT_EQ(optimised({b.cast(b.mul(wide, inverse_deviation(wide, {1})), f16)}), "normalize");
  EXPECT_FALSE(find("normalize").as<op::Normalize>()->centered);
}

TEST_F(Recognise, AMeanOverOtherAxesIsNotCentering) {
  const Value x = input({4, 4});
  const Value d = b.sub(x, mean(x, {0}));
  EXPECT_EQ(optimised({b.mul(d, inverse_deviation(d, {1}))}), "mul normalize reduce sub");
}

TEST_F(Recognise, NoNormWithAnUnbiasedVarianceOrAnOuterEpsilon) {
  const Value x = input({3, 8});
  const Value squares = b.reduce(Combine::sum, b.mul(x, x), {1});
  optimised({b.div(x, b.map(Fn::sqrt, b.div(squares, 7.0))),
             b.div(x, b.add(b.map(Fn::sqrt, b.div(squares, 8.0)), 0.1)),
             b.div(b.map(Fn::sqrt, b.div(squares, 8.0)), x)});
  EXPECT_EQ(count("normalize"), 0);
}

}  // namespace
}  // namespace ingot::testing
