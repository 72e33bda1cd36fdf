#include "opt/fixture.h"

namespace ingot::testing {
namespace {

using enum DType;

class Products : public ::testing::Test, public Sample {
 protected:
  Value biased(Value x) { return b.add(x, weights({x.dim(1).sample(), 1, 1})); }
  Value linear(Value x, std::int64_t width) {
    return b.add(b.matmul(x, weights({x.dim(-1).sample(), width})), weights({width}));
  }
};

TEST_F(Products, BatchNormFoldsIntoAGroupedConvolution) {
  const Value y = biased(conv(input({size(2), 4, 5, 5}), 6, 3, 1, 1, 2));
  const Value normed = b.div(b.sub(y, weights({6, 1, 1})), b.map(Fn::exp, weights({6, 1, 1})));
  EXPECT_EQ(optimised({biased(b.mul(weights({6, 1, 1}), normed))}), "add conv");
}

TEST_F(Products, AScaleFoldsIntoTransposedWeightsBehindGemmsReshapes) {
  const Dim batch = size(2);
  const Value rows = b.reshape(input({batch, 3, 6}), {batch * 3, 6});
  const Value gemm = b.add(b.matmul(rows, b.transpose(weights({5, 6}), {1, 0})), weights({5}));
  EXPECT_EQ(optimised({b.mul(b.reshape(gemm, {batch, 3, 5}), weights({5}))}), "add matmul");
}

TEST_F(Products, ScalesThatCannotFoldStay) {
  const auto fresh = [&] { return conv(input({1, 2, 3, 3}), 3, 1); };
  const Value shared = fresh();
  optimised({shared, b.mul(shared, weights({3, 1, 1})), b.mul(fresh(), weights({3})), b.mul(fresh(), 1e-6),
             b.mul(fresh(), constant(f32, {3, 1, 1}, {1, infinity, 2}))});
  EXPECT_EQ(count("mul"), 4);
}

TEST_F(Products, AScaleThatWouldOverflowHalfWeightsStays) {
  const Value product = b.matmul(input({2, 4}, f16, 1e-3), weights({4, 3}, f16, 100));
  EXPECT_EQ(optimised({b.mul(product, 4096.0)}), "matmul mul");
}

TEST_F(Products, ABoxFilterKeepsItsDivision) {
  tolerance = 0;
  const std::vector<double> ones(41, 1);
  const Value sum = b.matmul(input(Tensor::from_doubles(f32, {1, 41}, ones)), constant(f32, {41, 1}, ones));
  EXPECT_EQ(optimised({b.div(sum, 41.0)}), "div matmul");
}

TEST_F(Products, ACastBecomesTheResultType) {
  tolerance = 1e-3;
  const Value x = input({3, 4}, f16);
  const Value shared = b.matmul(x, input({4, 2}, f16));
  EXPECT_EQ(optimised({b.cast(b.matmul(x, input({4, 5}, f16)), f32), shared, b.cast(shared, f32)}),
            "cast matmul matmul");
  EXPECT_TRUE(graph.outputs()[0].as<op::MatMul>());
}

TEST_F(Products, AProjectedShortcutJoinsTheConvolutionThatItIsAddedTo) {
  const Dim batch = size(2);
  const Value shortcut = biased(conv(input({batch, 16, 7, 6}), 32, 1, 2));
  EXPECT_EQ(optimised({b.add(conv(input({batch, 8, 4, 3}), 32, 1), shortcut)}), "add concat conv slice");
}

TEST_F(Products, SummandsStayApartIfTheyAreNarrowOrWindowedOrShared) {
  const auto pointwise = [&](int filters) { return conv(input({1, 8, 3, 3}), filters, 1); };
  const Value shared = pointwise(16);
  optimised({b.add(pointwise(8), pointwise(8)), b.add(pointwise(16), conv(input({1, 8, 3, 3}), 16, 3, 1, 1)),
             b.add(pointwise(16), conv(input({1, 8, 1, 1}), 16, 1, 1, 1)), b.add(pointwise(16), shared),
             shared});
  EXPECT_EQ(count("conv"), 8);
}

TEST_F(Products, SiblingMatmulsAndTheirBiasesJoin) {
  const Value x = input({size(3), 6});
  EXPECT_EQ(optimised({linear(x, 8), b.matmul(x, weights({6, 16})), b.mul(linear(x, 8), 0.5)}),
            "add matmul slice slice slice");
  EXPECT_TRUE(graph.outputs()[1].input(0).is(Fn::add));
}

TEST_F(Products, LayersThatShareWeightsShareTheJoinedOnes) {
  const Value first = weights({32, 32});
  const Value second = weights({32, 32});
  Value x = input({2, 32});
  for (int layer = 0; layer < 3; ++layer) x = b.add(b.matmul(x, first), b.matmul(x, second));
  optimised({x});
  EXPECT_EQ(count("matmul"), 3);
  EXPECT_EQ(count("constant"), 1);
}

TEST_F(Products, SiblingConvolutionsJoinWithTheirActivation) {
  const Value x = input({1, 3, size(5), 4});
  const auto head = [&](std::int64_t filters) {
    return b.min(b.map(Fn::silu, biased(conv(x, filters, 3, 1, 1))), 1.0);
  };
  EXPECT_EQ(optimised({head(8), head(16)}), "add conv min silu slice slice");
}

TEST_F(Products, UnlikeSiblingsStayApart) {
  const Value x = input({1, 2, 5, 5});
  optimised({b.max(conv(x, 8, 3), 0.0), b.max(conv(x, 8, 3), 1.0), conv(x, 8, 3), conv(x, 3, 3),
             conv(x, 8, 3, 2), conv(x, 8, 3, 1, 0, 2), conv(x, 8, 3, 1, 0, 2)});
  EXPECT_EQ(count("conv"), 7);
}

TEST_F(Products, AStemRunsOnBlocksOfPixels) {
  options.precision = Precision::fp16;
  goals.matrix_alignment = 16;
  tolerance = 1e-3;
  const Dim batch = size(2);
  EXPECT_EQ(optimised({conv(input({batch, 3, 12, 10}), 5, 8, 2, 3)}),
            "cast conv pad reshape reshape transpose");
  EXPECT_EQ(find("conv").input(0).shape(), (Shape{batch, 16, 9, 8}));
  EXPECT_EQ(find("conv").as<op::Conv>()->window[0], (WindowAxis{4, 1, 1, 0, 6}));
  EXPECT_EQ(find("transpose").as<op::Transpose>()->permutation, (std::vector{0, 3, 5, 1, 2, 4}));
  EXPECT_TRUE(find("pad").input(0).as<op::Input>());
}

TEST_F(Products, ASignalRunsOnBlocksOfSamples) {
  goals.matrix_alignment = 16;
  tolerance = 1e-3;
  optimised({conv(input({2, 1, size(53)}, f16), 4, 10, 5), conv(input({1, 3, 41}, f16), 4, 8, 4),
             conv(input({1, 1, 40}, f16), 4, 7, 5), conv(input({1, 1, 40}, f16), 4, 10, 5, 2)});
  EXPECT_EQ(graph.outputs()[0].input(1).shape(), (Shape{4, 8, 2}));
  EXPECT_EQ(graph.outputs()[1].input(1).shape(), (Shape{4, 16, 2}));
  // A window that ends inside a block, or starts in the padding, stays as it is.
  EXPECT_EQ(graph.outputs()[2].input(1).dim(2), 7);
  EXPECT_EQ(graph.outputs()[3].input(1).dim(2), 10);
}

TEST_F(Products, EveryNarrowConvolutionIsAlignedAndReadsOnlyItsWindow) {
  for (const auto [window, stride, pad] :
       {std::array{3, 2, 1}, {3, 2, 0}, {7, 2, 3}, {4, 4, 0}, {7, 4, 3}, {5, 3, 2}, {1, 2, 0}, {3, 1, 1}}) {
    for (const bool is_symbolic : {false, true}) {
      Sample s;
      s.goals.matrix_alignment = 16;
      s.tolerance = 1e-3;
      s.optimised({s.conv(s.input({1, 3, is_symbolic ? s.size(10) : 10, 9}, f16), 2, window, stride, pad)});
      EXPECT_EQ(s.find("conv").input(0).dim(1).sample() % (stride == 2 ? 4 : 8), 0);
    }
  }
}

TEST_F(Products, OnlyIntegersTakeBlocksThatOverhangTheWindow) {
  goals.matrix_alignment = 16;
  tolerance = 1e-3;
  optimised({conv(input({1, 3, 12, 10}, f16), 5, 7, 2, 3), conv(input({1, 3, 12, 10}, i8), 5, 7, 2, 3)});
  EXPECT_EQ(graph.outputs()[0].input(1).shape(), (Shape{5, 4, 7, 7}));
  EXPECT_EQ(graph.outputs()[1].input(1).shape(), (Shape{5, 16, 4, 4}));
}

TEST_F(Products, APatchEmbeddingNeedsNoPadding) {
  goals.matrix_alignment = 16;
  EXPECT_EQ(optimised({conv(input({2, 3, 8, 12}), 5, 4, 4)}), "conv reshape reshape transpose");
  EXPECT_EQ(find("conv").input(1).shape(), (Shape{5, 48, 1, 1}));
}

TEST_F(Products, GroupedAndAlignedConvolutionsAreNotPadded) {
  goals.matrix_alignment = 16;
  EXPECT_EQ(optimised({conv(input({1, 3, 6, 6}), 3, 3, 2, 1, 3), conv(input({1, 4, 6, 6}), 3, 3, 2, 1)}),
            "conv conv");
}

}  // namespace
}  // namespace ingot::testing
