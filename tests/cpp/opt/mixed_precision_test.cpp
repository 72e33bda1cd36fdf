#include "opt/fixture.h"

namespace ingot::testing {
namespace {

using enum DType;

class Narrow : public ::testing::Test, public Sample {
 protected:
  Narrow() {
    options.precision = Precision::fp16;
    tolerance = 2e-3;
  }
  Value layer(Value x, double spread = 0.3) {
    return b.matmul(x, weights({x.dim(-1).sample(), 16}, f32, spread));
  }
  /// A value that is 16 bits wide once narrowed.
  Value hidden(const Dim& rows = 4, double spread = 0.3) { return layer(input({rows, 16}), spread); }
};

TEST_F(Narrow, OnlyTheInputIsCast) {
  const Value x = b.map(Fn::gelu, b.add(hidden(size(5)), weights({16})));
  EXPECT_EQ(optimised({b.map(Fn::sigmoid, b.add(layer(x), weights({16})))}),
            "add add cast gelu matmul matmul sigmoid");
  EXPECT_EQ(find("gelu").dtype(), f16);
  EXPECT_EQ(graph.outputs()[0].input(0).input(0).dtype(), f32);
}

TEST_F(Narrow, ToBrainFloat) {
  options.precision = Precision::bf16;
  tolerance = 1e-2;
  optimised({layer(b.map(Fn::tanh, hidden()))});
  EXPECT_EQ(find("tanh").dtype(), bf16);
}

TEST_F(Narrow, AResidualIsNotStoredInBothTypes) {
  const Value x = hidden();
  EXPECT_EQ(optimised({b.add(x, layer(x))}), "add cast cast matmul matmul");
  EXPECT_EQ(find("add").dtype(), f16);
}

TEST_F(Narrow, OtherTypesAreLeftAlone) {
  EXPECT_EQ(optimised({b.matmul(input({2, 3}, f64), weights({3, 2}, f64)),
                       b.matmul(input({2, 3}, i32), weights({3, 2}, i32))}),
            "matmul matmul");
}

TEST_F(Narrow, NamedNodesKeepTheirRange) {
  options.keep_float = {"/head/*"};
  const Value x = hidden();
  name("/head/MatMul");
  const Value large = layer(x, 1e6);
  name("/tail");
  optimised({layer(b.emit(op::Normalize{{1}}, {b.add(large, x)}))});
  EXPECT_EQ(find("add").input(0).input(1).dtype(), f32);
  EXPECT_EQ(graph.outputs()[0].input(1).dtype(), f16);
}

TEST_F(Narrow, ANameSurvivesRecognition) {
  options.keep_float = {"gate"};
  const Value x = hidden();
  name("gate");
  const Value gate = b.map(Fn::sigmoid, x);
  name("other");
  optimised({layer(b.mul(x, gate))});
  EXPECT_EQ(find("silu").dtype(), f32);
}

TEST_F(Narrow, AWeightPastTheRangeKeepsItsProductWide) {
  optimised(
      {layer(b.map(Fn::tanh, b.matmul(input({1, 2}, f32, 1e-9), constant(f32, {2, 2}, {1e9, -1e9, 2, 1}))))});
  EXPECT_EQ(find("tanh").input(0).input(1).dtype(), f32);
  EXPECT_EQ(graph.outputs()[0].input(1).dtype(), f16);
}

TEST_F(Narrow, AnOpenBoundIsClamped) {
  optimised({layer(b.min(b.max(hidden(), 0.0), std::numeric_limits<float>::max()))});
  EXPECT_EQ(find("min").dtype(), f16);
}

TEST_F(Narrow, AMaskedRowIsStillAveraged) {
  const Value hide = input(Tensor::from_integers(i64, {4, 1}, Extents{0, 1, 0, 0}));
  const Value mask = b.mul(b.cast(hide, f32), std::numeric_limits<float>::lowest());
  optimised({layer(softmax(b.add(hidden(), mask)))});
  EXPECT_EQ(graph.outputs()[0].input(0).dtype(), f16);
}

TEST_F(Narrow, AttentionKeepsAHugeMask) {
  const auto head = [&] { return b.reshape(hidden(2), {1, 1, 2, 16}); };
  const Value mask = constant(f32, {1, 1, 2, 2}, {0, -1e30, -1e30, -1e30});
  optimised({b.emit(op::Attention{}, {head(), head(), head(), mask})});
  EXPECT_EQ(find("attention").dtype(), f16);
  EXPECT_EQ(find("attention").input(3).dtype(), f32);
}

TEST_F(Narrow, AnEpsilonStillGuardsADivision) {
  const Value x = layer(input(Tensor::from_doubles(f32, {2, 2}, std::vector{0.0, 0.0, 1.0, 2.0})));
  optimised({layer(b.div(x, b.max(b.reduce(Combine::max, b.map(Fn::abs, x), {1}), 1e-12)))});
  EXPECT_EQ(find("div").dtype(), f32);
}

TEST_F(Narrow, SquaresAndLongSumsDoNotOverflow) {
  const Value x = b.add(hidden(64, 1000), weights({16}));
  const Value length = b.map(Fn::sqrt, b.reduce(Combine::sum, b.mul(x, x), {1}));
  optimised({layer(b.div(x, length)), layer(mean(b.map(Fn::abs, x), {0}))});
  EXPECT_EQ(find("abs").dtype(), f16);
}

TEST_F(Narrow, AnglesAndIndicesStayExact) {
  const Value positions = b.cast(b.add(b.iota({size(4), 1}, 0), 5001.0), f32);
  const Value angles = b.matmul(positions, weights({1, 16}));
  const Value turned = b.mul(layer(input({positions.dim(0), 16})), b.map(Fn::cos, angles));
  const Value offsets = b.map(Fn::floor, b.mul(b.map(Fn::tanh, hidden()), 0.5));
  optimised({layer(turned), b.cast(b.add(offsets, 4099.0), i64)});
  EXPECT_EQ(find("cos").dtype(), f32);
  EXPECT_EQ(find("tanh").dtype(), f32);
}

TEST_F(Narrow, RandomNumbersAndPositionsAreNotRounded) {
  const Value x = hidden(size(4));
  const Value draws = b.less(b.emit(op::Random{x.shape(), 1}, {}), b.map(Fn::sigmoid, x));
  optimised({draws, layer(b.sub(x, b.cast(b.iota(x.shape(), 0), f32)))});
  EXPECT_EQ(find("less").input(0).dtype(), f32);
  EXPECT_EQ(find("sub").dtype(), f32);
}

TEST_F(Narrow, AnEmbeddingIsNarrowedButNotAQuantizationScale) {
  const Value rows = b.gather(weights({10, 16}), b.checked_index(input({4}, i64), 10), 0);
  const Value codes = b.emit(
      op::Dequantize{}, {input({4, 16}, i8), b.broadcast(weights({16}), {4, 16}), b.full(i8, {4, 16}, 0)});
  optimised({layer(b.add(rows, codes))});
  EXPECT_EQ(find("gather").dtype(), f16);
  EXPECT_EQ(find("dequantize").dtype(), f32);
}

}  // namespace
}  // namespace ingot::testing
