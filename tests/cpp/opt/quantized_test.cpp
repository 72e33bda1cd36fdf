#include <numeric>
#include <random>

#include "opt/fixture.h"

namespace ingot::testing {
namespace {

class Quantized : public ::testing::Test, protected Sample {
 protected:
  Value coded(Op op, Value x, DType type, double scale, double zero) {
    return b.emit(std::move(op), {x, b.full(DType::f32, x.shape(), scale), b.full(type, x.shape(), zero)});
  }

  Value round_trip(Value x, DType type, double scale, double zero = 0) {
    return coded(op::Dequantize{}, coded(op::Quantize{}, x, type, scale, zero), type, scale, zero);
  }

  /// With a scale for each position on axis 0.
  Value quantized_weights(const Extents& shape, DType type, double zero = 0) {
    Extents line(shape.size(), 1);
    line[0] = shape[0];
    const Value codes = weights(shape, type, type == DType::u8 ? 63 : 30);
    const Value scales = b.broadcast(weights(line, DType::f32, 0.01), codes.shape());
    return b.emit(op::Dequantize{}, {codes, scales, b.full(type, codes.shape(), zero)});
  }

  Value convolved(Value x, Value filters, std::int64_t groups = 1) {
    return b.emit(op::Conv{{{3, 2, 1, 1, 3}, {3, 1, 1, 1, x.dim(3)}}, groups}, {x, filters});
  }

  DType operand_type(const std::string& name) const { return find(name).input(0).dtype(); }
};

TEST_F(Quantized, AConvolutionMultipliesCodes) {
  const Value x = round_trip(input({size(2), 4, 5, 6}), DType::i8, 0.03);
  EXPECT_EQ(optimised({convolved(x, quantized_weights({8, 4, 3, 3}, DType::i8))}), "cast conv mul quantize");
  EXPECT_EQ(operand_type("conv"), DType::i8);
}

TEST_F(Quantized, ZeroPointsOnBothSidesSurvivePaddingAndGroups) {
  const Value x = round_trip(input({2, 4, 5, 6}), DType::u8, 0.02, 93);
  optimised({convolved(x, quantized_weights({6, 2, 3, 3}, DType::u8, 40), 2)});
  EXPECT_EQ(operand_type("conv"), DType::u8);
  EXPECT_EQ(count("dequantize"), 0);
}

TEST_F(Quantized, InEightBitsTheBiasTakesInAZeroPoint) {
  options.precision = Precision::int8;
  const Value x = round_trip(finite(input({2, 4, 5, 6})), DType::u8, 0.03125, 93);
  const Value y = convolved(x, quantized_weights({8, 4, 3, 3}, DType::i8));
  optimised({b.add(y, weights({8, 1, 1}))});
  EXPECT_EQ(operand_type("conv"), DType::u8);
  EXPECT_EQ(count("sub"), 0);
}

TEST(QuantizedBorders, ATableStandsInForPaddingWithTheZeroPoint) {
  std::mt19937 random(0);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 60; ++trial) {
    Sample sample;
    Builder& b = sample.b;
    sample.goals.border_tables = true;
    const int rank = between(1, 3);
    const std::int64_t groups = between(1, 2);
    Shape shape = {2, 4};
    Extents filters = {6, 4 / groups};
    std::vector<WindowAxis> window;
    for (int axis = 0; axis < rank; ++axis) {
      WindowAxis& along =
          window.emplace_back(between(1, 5 - rank), between(1, 3), between(1, 3), between(0, 4));
      along.output = between(1, 5);
      shape.emplace_back(between(1, 7));
      filters.push_back(along.size);
    }
    const auto real = [&](Value codes, double zero) {
      return b.emit(op::Dequantize{}, {codes, b.full(DType::f32, codes.shape(), 0.25),
                                       b.full(codes.dtype(), codes.shape(), zero)});
    };
    const Value x = real(sample.input(shape, trial % 2 == 0 ? DType::u8 : DType::i8, 30), between(1, 127));
    const Value y = b.emit(op::Conv{window, groups}, {x, real(sample.weights(filters, DType::i8, 30), 0)});
    sample.optimised({b.emit(op::Quantize{},
                             {y, b.full(DType::f32, y.shape(), 0.0625), b.full(DType::i32, y.shape(), 0)})});
    EXPECT_EQ(sample.count("pad"), 0) << trial;
  }
}

TEST_F(Quantized, TransposedWeightsAndAReshapedInputReachTheMatmul) {
  const Value x = b.reshape(round_trip(input({3, 2, 16}), DType::i8, 0.02, -20), {6, 16});
  optimised({b.matmul(x, b.transpose(quantized_weights({8, 16}, DType::u8, 200), {1, 0}))});
  EXPECT_EQ(operand_type("matmul"), DType::i8);
  EXPECT_EQ(count("dequantize"), 0);
}

TEST_F(Quantized, ScalesAlongTheDepthStayInFloats) {
  optimised({b.matmul(round_trip(input({3, 16}), DType::i8, 0.02), quantized_weights({16, 8}, DType::i8))});
  EXPECT_EQ(operand_type("matmul"), DType::f32);
}

TEST_F(Quantized, Fp8ProductsNeedATargetThatHasThem) {
  goals.fp8_products = true;
  const Value x = round_trip(input({3, 16}), DType::f8e4m3fn, 0.005);
  EXPECT_EQ(optimised({b.matmul(x, b.transpose(quantized_weights({8, 16}, DType::f8e4m3fn), {1, 0}))}),
            "matmul mul quantize");
}

TEST_F(Quantized, EveryFp8CodeKeepsItsValueAsFnuz) {
  goals.fp8_products = goals.fp8_is_fnuz = true;
  tolerance = 0;
  const Tensor codes = Tensor::empty(DType::f8e4m3fn, {256, 1});
  std::iota(codes.data_as<std::uint8_t>(), codes.data_as<std::uint8_t>() + 256, 0);
  const auto real = [&](Value x) {
    return b.emit(op::Dequantize{}, {x, b.full(DType::f32, x.shape(), 1), b.full(x.dtype(), x.shape(), 0)});
  };
  optimised({b.matmul(real(input(codes)), real(b.constant(codes.reshaped({1, 256}))))});
  EXPECT_EQ(operand_type("matmul"), DType::f8e4m3fnuz);
}

TEST_F(Quantized, PoolingAndConcatStayInEightBitsUnderOneScale) {
  const Value x = round_trip(input({1, 4, 5, 6}), DType::i8, 0.03);
  const Value pooled = b.emit(op::Pool{Combine::max, {{3, 1, 1, 1, 5}, {3, 1, 1, 1, 6}}}, {x});
  const Value joined = round_trip(b.concat({x, pooled}, 1), DType::i8, 0.03);
  EXPECT_EQ(optimised({joined}), "concat dequantize pool quantize");
  EXPECT_EQ(operand_type("pool"), DType::i8);
}

TEST_F(Quantized, SaturationAtZeroStandsInForARelu) {
  const Value x = input({40});
  optimised({round_trip(b.max(x, 0.0), DType::u8, 0.03),
             round_trip(b.max(b.map(Fn::neg, x), 0.0), DType::u8, 0.03, 9)});
  EXPECT_EQ(count("max"), 1);
}

TEST_F(Quantized, ADifferentScaleIsRequantized) {
  optimised({round_trip(round_trip(input({40}), DType::i8, 0.03), DType::i8, 0.05)});
  EXPECT_EQ(count("quantize"), 2);
}

TEST_F(Quantized, InHalfPrecisionTheTiesOfAnInputStillRoundToEven) {
  options.precision = Precision::fp16;
  tolerance = 0;
  std::vector<double> ties;
  for (int code = -100; code < 100; ++code) ties.push_back(41 * (code + 0.5));
  EXPECT_EQ(optimised({coded(op::Quantize{}, input(Tensor::from_doubles(DType::f32, {200}, ties)), DType::i8,
                             41, 0)}),
            "quantize");
}

TEST_F(Quantized, InEightBitsOnlyAQuotientThatIsQuantizedBecomesAProduct) {
  options.precision = Precision::int8;
  optimised({round_trip(b.sub(b.div(input({40}), 3.0), 0.5), DType::i8, 0.03), b.div(input({40}), 3.0)});
  EXPECT_EQ(count("div"), 1);
  EXPECT_TRUE(graph.outputs()[1].is(Fn::div));
}

TEST_F(Quantized, SiblingsJoinWithTheirScales) {
  const Value x = round_trip(input({3, 16}), DType::i8, 0.02);
  const auto linear = [&] {
    return b.add(b.matmul(x, b.transpose(quantized_weights({8, 16}, DType::i8), {1, 0})), weights({8}));
  };
  optimised({linear(), linear()});
  EXPECT_EQ(count("matmul"), 1);
}

TEST_F(Quantized, SumsAreScaledBeforeAnythingNarrows) {
  options.precision = Precision::fp16;
  tolerance = 2e-3;
  const Value x = round_trip(input({1, 64, 5, 6}), DType::i8, 1.0 / 32);
  optimised({b.emit(op::Normalize{{3}, true, 1e-5},
                    {b.map(Fn::silu, convolved(x, quantized_weights({8, 64, 3, 3}, DType::i8)))})});
  EXPECT_EQ(operand_type("silu"), DType::f16);
  EXPECT_EQ(operand_type("conv"), DType::i8);
}

}  // namespace
}  // namespace ingot::testing
