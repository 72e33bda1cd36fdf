#include <limits>

#include "targets/cpu/case.h"

namespace ingot::testing {
namespace {

using enum DType;

/// As the optimiser leaves a Quantize: a product, and a scale of 1.
Value quantized(Case& c, Value x, double factor, DType to, double zero) {
  return c.b.emit(op::Quantize{},
                  {c.b.mul(x, factor), c.b.full(f32, x.shape(), 1), c.b.full(to, x.shape(), zero)});
}

Value dequantized(Case& c, Value codes, double scale, double zero) {
  return c.b.emit(op::Dequantize{},
                  {codes, c.b.full(f32, codes.shape(), scale), c.b.full(codes.dtype(), codes.shape(), zero)});
}

TEST(CpuBytes, QuantizingSaturatesAndRoundsTiesToEven) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  std::vector<double> values{infinity, -infinity, 1e30, -1e30};
  for (int quarters = -1200; quarters <= 1200; ++quarters) values.push_back(quarters / 4.0);
  for (const DType to : {i8, u8}) {
    Case c;
    const Value x = c.input(Tensor::from_doubles(f32, {std::ssize(values)}, values));
    EXPECT_TRUE(c.agrees({quantized(c, x, 2, to, 0), quantized(c, x, 0.7, to, 101)})) << to_string(to);
  }
}

TEST(CpuBytes, LoopsOfEveryLayout) {
  for (const DType dtype : {i8, u8}) {
    for (const std::int64_t columns : {1, 3, 37}) {
      Case c;
      const auto codes = [&](const Shape& shape) { return c.input(dtype, shape, 60); };
      const Value x = c.input(f32, {21, columns});
      const Value shared = codes(x.shape());
      const Value rounded = quantized(c, x, 30, dtype, 9);
      EXPECT_TRUE(c.agrees(
          {dequantized(c, codes(x.shape()), 0.3, 0),
           c.b.add(x, dequantized(c, c.b.transpose(codes({columns, 21}), {1, 0}), 0.3, 17)),
           c.b.add(x, dequantized(c, codes({21, 1}), 0.3, 17)),
           c.b.add(dequantized(c, shared, 0.3, 5), c.b.cast(shared, f32)),
           quantized(c, dequantized(c, codes(x.shape()), 0.3, 0), 2, dtype, 3),
           c.b.transpose(quantized(c, x, 50, dtype, 0), {1, 0}), rounded, dequantized(c, rounded, 0.1, 9)},
          0))
          << to_string(dtype) << " by " << columns;
    }
  }
}

TEST(CpuBytes, ProductsBetweenBytesAreExact) {
  for (const DType dtype : {i8, u8}) {
    for (const auto& sizes : {std::pair{64, 128}, {1101, 275}, {7, 5}}) {
      const int depth = sizes.first;
      const int columns = sizes.second;
      Case c;
      const Value a = c.input(dtype, {c.size(15), depth}, 60);
      const auto layer = [&] {
        const Value sums = c.b.matmul(a, c.weights(i8, {depth, columns}, 60), i32);
        return c.b.add(c.b.mul(c.b.cast(sums, f32), c.weights(f32, {columns}, 0.01 / depth)),
                       c.weights(f32, {columns}));
      };
      const auto residual = [&](double zero) {
        return dequantized(c, c.input(dtype, {a.dim(0), columns}, 60), 0.02, zero);
      };
      EXPECT_TRUE(c.agrees({layer(), quantized(c, layer(), 20, dtype, 0),
                            quantized(c, c.b.add(layer(), residual(0)), 20, u8, 77),
                            quantized(c, c.b.add(residual(40), layer()), 20, i8, -5),
                            quantized(c, c.b.max(layer(), 0.5), 20, dtype, 0)},
                           0))
          << to_string(dtype) << " at depth " << depth;
    }
  }
}

}  // namespace
}  // namespace ingot::testing
