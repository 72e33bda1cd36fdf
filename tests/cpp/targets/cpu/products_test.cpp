#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <tuple>

#include "ir/matmul.h"
#include "support/encoded_weights.h"
#include "support/tensors.h"
#include "targets/cpu/case.h"
#include "targets/cpu/cpu_target.h"
#include "weights/transforms.h"

namespace ingot::testing {
namespace {

using enum DType;

struct Types {
  DType left;
  DType right;
  DType result;
};
constexpr Types product_types[] = {{f32, f32, f32}, {f16, f16, f16}, {bf16, bf16, f32},
                                   {f64, f64, f64}, {u8, i8, i32},   {i8, u8, i32},
                                   {i8, i8, i32},   {i8, i8, i8},    {i32, i32, i32},
                                   {u32, u32, u32}, {i64, i64, i64}, {f8e4m3fn, f8e4m3fn, f32}};

double spread_for(DType dtype) { return is_float(dtype) ? 1 : 30; }

TEST(CpuMatMul, EveryTypeWithConstantAndVaryingOperands) {
  for (const auto& [left, right, result] : product_types) {
    Case c;
    const Value a = c.input(left, {2, c.size(13), 531}, spread_for(left));
    const Value turned = c.b.transpose(c.input(right, {2, 19, 531}, spread_for(right)), {0, 2, 1});
    EXPECT_TRUE(
        c.agrees({c.b.matmul(a, c.weights(right, {531, 21}, spread_for(right)), result),
                  c.b.matmul(a, c.weights(right, {2, 531, 5}), result), c.b.matmul(a, turned, result)}))
        << to_string(left);
  }
}

TEST(CpuMatMul, EverySizeOfBlock) {
  for (const std::int64_t m : {1, 2, 3, 4, 5, 7, 8, 9, 10, 140}) {
    for (const std::int64_t n : {1, 24, 275}) {
      Case c;
      const Value a = c.b.transpose(c.input(f32, {c.size(33), c.size(m)}), {1, 0});
      const Value b = c.input(f32, {a.dim(1), c.size(n)});
      // Small integers, whose sums are exact.
      for (Tensor& input : c.inputs) input = random_tensor(i8, input.shape(), m + n, 5).cast(f32);
      EXPECT_TRUE(c.agrees({c.b.matmul(a, b)}, 0)) << m << " by " << n;
    }
  }
}

TEST(CpuMatMul, BroadcastBatches) {
  Case c;
  const Value a = c.input(f32, {c.size(3), 2, 5, 17});
  EXPECT_TRUE(c.agrees({c.b.matmul(a, c.weights(f32, {2, 17, 9})), c.b.matmul(c.weights(f32, {4, 5}), a),
                        c.b.matmul(c.b.transpose(a, {1, 0, 2, 3}), c.weights(f32, {17, 16}))}));
}

TEST(CpuMatMul, EightBitSumsDoNotSaturate) {
  Case c;
  const Value a = c.input(Tensor::from_doubles(u8, {8, 64}, std::vector<double>(512, 255)));
  const Value b = c.b.constant(Tensor::from_doubles(i8, {64, 32}, std::vector<double>(2048, -128)));
  EXPECT_EQ(c.run({c.b.matmul(a, b, i32)})[0].to_integers(), std::vector<std::int64_t>(256, 64 * 255 * -128));
}

TEST(CpuMatMul, Epilogues) {
  for (const std::int64_t n : {48, 50}) {
    for (const std::int64_t k : {20, 300}) {
      Case c;
      const Value a = c.input(f32, {2, c.size(15), k});
      c.inputs[0].data_as<float>()[3] = std::numeric_limits<float>::quiet_NaN();
      const auto layer = [&] { return c.b.add(c.b.matmul(a, c.weights(f32, {k, n})), c.weights(f32, {n})); };
      const Value residual = c.input(f32, {2, a.dim(1), n});
      const Value both = layer();
      EXPECT_TRUE(
          c.agrees({c.b.max(c.b.add(residual, layer()), 0.0), c.b.min(c.b.max(layer(), -1.0), 6.0),
                    c.b.map(Fn::gelu, layer()), c.b.transpose(layer(), {2, 1, 0}),
                    c.b.concat({layer(), layer()}, 2), both, c.b.mul(both, c.input(f32, {a.dim(1), 1}))}));
    }
  }
}

/// `a`, and the operands for weights of this shape, of which the one numbered `varying` is an input.
std::vector<Value> with_encoded_weights(Case& c, Value a, const WeightEncoding& encoding,
                                        const Extents& shape, std::size_t varying = 0) {
  std::vector<Value> operands = {a};
  for (const Tensor& tensor : random_encoded_weights(encoding, shape, ++c.seed))
    operands.push_back(operands.size() == varying ? c.input(tensor) : c.b.constant(tensor));
  return operands;
}

TEST(CpuMatMul, EncodedWeights) {
  for (const DType code : weight_codes) {
    for (const WeightEncoding encoding :
         {WeightEncoding{code, f16, 6, 1, true}, WeightEncoding{code, f32, 32, 5},
          WeightEncoding{code, f8e8m0, 512, 1, false, 3}}) {
      Case c;
      const Value a = c.input(encoding.has_zeros ? f16 : f32, {2, c.size(4), 301});
      const Value few = c.b.slice(c.b.slice(a, 0, 0, 1), 1, 0, 1 + encoding.group_k % 3);
      const auto product = [&](Value rows, std::size_t varying) {
        return c.b.emit(op::MatMul{a.dtype(), encoding},
                        with_encoded_weights(c, rows, encoding, {301, 70}, varying));
      };
      EXPECT_TRUE(c.agrees({product(a, 0), product(a, 1), product(a, 2), product(few, 0)}))
          << to_string(encoding);
    }
  }
}

/// Activations that rounding leaves as they are: each block of 32 has a power of two as its scale.
Tensor whole_blocks(DType dtype, const Extents& shape) {
  std::mt19937 random(shape.back());
  std::vector<double> values(product(to_shape(shape)).sample());
  double scale = 0;
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const bool starts = i % shape.back() % 32 == 0;
    if (starts) scale = std::ldexp(random() % 8 == 0 ? 0 : 1, -static_cast<int>(random() % 6));
    values[i] = scale * (starts ? -127 : static_cast<int>(random() % 255) - 127);
  }
  return Tensor::from_doubles(dtype, shape, values);
}

TEST(CpuMatMul, RoundedActivations) {
  for (const DType code : {u4, i4, u8, i8, f4e2m1}) {
    const int zero = is_signed(code) ? 1 : 7;
    for (WeightEncoding encoding :
         {WeightEncoding{code, bf16, 96, 1, true}, WeightEncoding{code, f8e8m0, 32, 5},
          WeightEncoding{code, f16, 64}, WeightEncoding{code, f32, 1102, 1, false, zero}}) {
      encoding.rounds_activations = true;
      Case c;
      const auto product = [&](Value rows, std::size_t varying = 0) {
        return c.b.emit(op::MatMul{f32, encoding},
                        with_encoded_weights(c, rows, encoding, {1101, 37}, varying));
      };
      const Value batches = c.b.transpose(c.input(whole_blocks(f16, {3, 2, 1101})), {1, 0, 2});
      std::vector<Value> grouped =
          with_encoded_weights(c, c.input(whole_blocks(f32, {5, 2, 1101})), encoding, {3, 1101, 37});
      grouped.push_back(c.input(random_indices({5, 2}, 3, 1)));
      const std::vector<Value> outputs = {product(c.input(whole_blocks(f32, {29, 1101}))),
                                          product(batches, 1),
                                          c.b.emit(op::GroupedMatMul{f32, encoding}, grouped)};
      EXPECT_TRUE(c.agrees(outputs, 2e-6)) << to_string(encoding);
    }
  }
}

TEST(CpuMatMul, RoundsActivationsOnlyIfItMay) {
  for (const auto& [code, group, may, does] : {std::tuple{u4, 32, true, true},
                                               {u4, 32, false, false},
                                               {u4, 16, true, false},
                                               {f8e4m3fn, 32, true, false}}) {
    Case c;
    const WeightEncoding encoding{
        .code = code, .group_k = group, .has_zeros = true, .rounds_activations = may};
    const Value a = c.input(f32, {c.size(140), 128});
    const Value y = c.b.emit(op::MatMul{f32, encoding}, with_encoded_weights(c, a, encoding, {128, 64}));
    EXPECT_TRUE(c.agrees({y}, does ? 1e-2 : 1e-6)) << to_string(encoding);
    EXPECT_EQ(c.kernels(c.graph->outputs()).find("int8 activations:") != std::string::npos, does);
  }
}

TEST(CpuMatMul, RoundingKeepsWhatIsNotFiniteToItsRow) {
  Case c;
  const WeightEncoding encoding{.rounds_activations = true};
  std::vector<double> values(128, 1e-42);
  values[3] = std::nan("");
  values[40] = HUGE_VAL;
  values[70] = 1e30;
  const Value a = c.input(Tensor::from_doubles(f32, {4, 32}, values));
  const Value y = c.b.emit(op::MatMul{f32, encoding}, with_encoded_weights(c, a, encoding, {32, 1}));
  const std::vector<double> results = c.run({y})[0].to_doubles();
  for (int row = 0; row < 4; ++row) EXPECT_EQ(std::isfinite(results[row]), row >= 2) << row;
}

TEST(CpuMatMul, WidenedWeights) {
  for (const DType type : {f16, bf16}) {
    Case c;
    const auto widened = [&](DType from, int seed) {
      return converted(Weight(random_tensor(from, {35, 301}, seed)).transposed(std::array{1, 0}), f32);
    };
    const Weight joined = concatenated(std::array{widened(type, 1), widened(type, 2)}, 1);
    const Weight mixed = concatenated(std::array{widened(f16, 1), widened(bf16, 2)}, 1);
    EXPECT_EQ(as_halves(joined.dense()).value().to_doubles(), joined.to_doubles());
    EXPECT_FALSE(as_halves(mixed));
    std::vector<Value> outputs;
    for (const std::int64_t m : {1, 2, 3, 4, 9})
      outputs.push_back(c.b.matmul(c.input(f32, {m, 301}), c.b.constant(m == 2 ? widened(type, 3) : joined)));
    EXPECT_TRUE(c.agrees(outputs)) << to_string(type);
  }
}

TEST(CpuPagedAttention, FewRowsAndMany) {
  for (const auto& [type, sharing, width] :
       {std::tuple{f32, 1, 80}, {f32, 7, 16}, {bf16, 2, 64}, {f16, 3, 20}}) {
    Case c;
    std::vector<std::int64_t> sequences = {0, 1, 1, 2};
    std::vector<std::int64_t> positions = {300, 15, 16, 0};
    for (int position = 250; position < 270; ++position) {
      sequences.push_back(3);
      positions.push_back(position);
    }
    const auto integers = [&](const auto& values) {
      return c.input(Tensor::from_integers(i64, {24}, values));
    };
    const std::vector<Value> operands = {c.input(type, {24, 2 * sharing, width}),
                                         c.input(type, {30, 2, 16, width}),
                                         c.input(type, {30, 2, 16, width + 16}),
                                         integers(sequences),
                                         integers(positions),
                                         c.input(random_indices({4, 19}, 30, 1))};
    EXPECT_TRUE(c.agrees(
        {c.b.emit(op::PagedAttention{.scale = 0.2, .has_table = true}, operands),
         c.b.emit(op::PagedAttention{.scale = 0.2, .sliding_window = 37, .softcap = 2, .has_table = true},
                  operands)}))
        << to_string(type);
  }
}

TEST(CpuMatMul, EveryCodeOfAFloatType) {
  for (const DType code : {f4e2m1, f8e4m3fn, f8e5m2}) {
    Case c;
    std::vector<std::int64_t> bytes(1 << bits_of(code));
    std::iota(bytes.begin(), bytes.end(), 0);
    const Value codes = c.b.constant(Tensor::from_integers(u8, {std::ssize(bytes), 1}, bytes));
    const Value one = c.input(Tensor::from_doubles(f32, {1, 1}, std::vector{1.0}));
    const op::MatMul op{f32, WeightEncoding{.code = code, .group_k = 2, .group_n = 256}};
    EXPECT_TRUE(c.agrees({c.b.emit(op, {one, codes, one})}, 0)) << to_string(code);
  }
}

TEST(CpuMatMul, AMatrixForEachRow) {
  const WeightEncoding encoding{.code = i4, .group_k = 32, .has_zeros = true};
  for (const std::int64_t m : {1, 7, 200}) {
    Case c;
    const Value indices = c.input(random_indices({m, 2}, 5, m));
    const Value a = c.b.broadcast(c.input(f32, {m, 1, 300}), {m, 2, 300});
    std::vector<Value> operands = with_encoded_weights(c, a, encoding, {5, 300, 70}, m % 3);
    operands.push_back(indices);
    const Value bias = c.b.gather(c.weights(f32, {5, 70}), indices, 0);
    EXPECT_TRUE(c.agrees(
        {c.b.add(c.b.emit(op::GroupedMatMul{f32, encoding}, operands), bias),
         c.b.emit(op::GroupedMatMul{f32}, {c.input(f16, {m, 2, 33}), c.weights(f16, {5, 33, 64}), indices}),
         c.b.emit(op::GroupedMatMul{i32},
                  {c.input(u8, {m, 2, 33}, 30), c.input(i8, {5, 33, 9}, 30), indices})}))
        << m;
  }
}

/// The same window on each spatial axis.
struct Geometry {
  Extents x;
  std::int64_t outputs;
  std::int64_t size;
  std::int64_t stride = 1;
  std::int64_t pad = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;

  std::vector<WindowAxis> window(Value input, bool transposed) const {
    std::vector<WindowAxis> axes;
    const std::int64_t span = (size - 1) * dilation + 1 - 2 * pad;
    for (int axis = 2; axis < input.rank(); ++axis) {
      const Dim& length = input.dim(axis);
      axes.push_back({size, stride, dilation, pad,
                      transposed ? (length - 1) * stride + span + 1 : floor_div(length - span, stride) + 1});
    }
    return axes;
  }

  Value input(Case& c, DType dtype) const {
    Shape shape = to_shape(x);
    shape.back() = c.size(x.back());
    return c.input(dtype, shape, spread_for(dtype));
  }

  Value conv(Case& c, Value input, const Types& types, bool transposed = false, bool constant = true) const {
    Extents shape(x.size(), size);
    shape[0] = outputs;
    shape[1] = x[1] / groups;
    const double spread = spread_for(types.right);
    const Value w =
        constant ? c.weights(types.right, shape, spread) : c.input(types.right, to_shape(shape), spread);
    return c.b.emit(op::Conv{window(input, transposed), groups, transposed, types.result}, {input, w});
  }
};

const Geometry geometries[] = {{{2, 3, 17, 19}, 16, 7, 2, 3},
                               {{1, 40, 9, 8}, 24, 3, 1, 1},
                               {{2, 16, 6, 7}, 32, 1},
                               {{2, 8, 7, 7}, 5, 1, 2},
                               {{1, 12, 9, 9}, 9, 3, 2, 2, 2, 3},
                               {{2, 19, 8, 9}, 19, 3, 2, 1, 1, 19},
                               {{1, 4, 6, 6}, 8, 3, 1, 1, 1, 4},
                               {{2, 1, 200}, 6, 10, 5, 4},
                               {{1, 5, 4, 5, 6}, 7, 2, 1, 1},
                               {{1, 2, 3, 2}, 3, 5, 1, 2},
                               {{1, 300, 3, 20}, 300, 3, 1, 1, 1, 300},
                               {{1, 4, 5, 5}, 8, 1, 1, 1},
                               {{2, 24, 5, 6}, 32, 3, 1, 1, 1, 8},
                               {{1, 33, 4, 45}, 33, 5, 1, 4, 2, 33},
                               {{2, 16, 5, 23}, 16, 3, 1, 1, 1, 8},
                               {{1, 144, 4, 17}, 144, 3, 2, 4, 1, 36},
                               {{1, 48, 29}, 48, 4, 1, 2, 2, 6},
                               {{1, 20, 3, 3}, 20, 1, 1, 0, 1, 5}};

TEST(CpuConv, EveryGeometry) {
  for (const Geometry& geometry : geometries) {
    Case c;
    const Value x = geometry.input(c, f32);
    const Types types{f32, f32, f32};
    EXPECT_TRUE(c.agrees({geometry.conv(c, x, types), geometry.conv(c, x, types, false, false),
                          geometry.conv(c, x, types, true)}))
        << to_string(geometry.x);
  }
}

TEST(CpuConv, EveryType) {
  for (const Types& types : product_types) {
    Case c;
    std::vector<Value> outputs;
    for (const int number : {0, 4, 5}) {
      const Value x = geometries[number].input(c, types.left);
      for (const bool transposed : {false, true})
        outputs.push_back(geometries[number].conv(c, x, types, transposed));
    }
    EXPECT_TRUE(c.agrees(outputs)) << to_string(types.left);
  }
}

TEST(CpuConv, ChainsThroughSlicesOfAConcatenation) {
  Case c;
  const Types types{f32, f32, f32};
  const auto layer = [&](const Geometry& geometry, Value x) {
    return c.b.add(geometry.conv(c, x, types), c.weights(f32, {geometry.outputs, 1, 1}));
  };
  const Geometry enter{{2, 8, 9, 11}, 32, 1};
  const Value both = c.b.map(Fn::silu, layer(enter, enter.input(c, f32)));
  const Value half = c.b.slice(both, 1, 16, 16);
  const Value refined = c.b.max(c.b.add(layer({{2, 16, 9, 11}, 16, 3, 1, 1}, half), half), 0.0);
  EXPECT_TRUE(c.agrees({layer({{2, 48, 9, 11}, 16, 1}, c.b.concat({both, refined}, 1))}));
}

TEST(CpuConv, NarrowGroupsKeepANanToThemselves) {
  Case c;
  const Geometry geometry{{1, 32, 5, 9}, 32, 3, 1, 1, 1, 8};
  const std::vector outputs{geometry.conv(c, geometry.input(c, f32), {f32, f32, f32})};
  c.inputs[0].data_as<float>()[300] = std::numeric_limits<float>::quiet_NaN();
  EXPECT_TRUE(c.agrees(outputs));
  EXPECT_NE(c.kernels(outputs).find("narrow groups"), std::string::npos) << c.kernels(outputs);
}

TEST(CpuConv, ANonFinitePixelReachesOnlyItsWindowsAndItsGroup) {
  const std::pair<Geometry, std::string> cases[] = {{{{2, 35, 9, 38}, 41, 3, 1, 1}, "winograd 4x4"},
                                                    {{{1, 48, 7, 9}, 32, 3, 1, 2}, "winograd 2x2"},
                                                    {{{2, 48, 9, 11}, 48, 3, 1, 1, 1, 16}, "convolution"}};
  for (const auto& [geometry, kernel] : cases) {
    for (const int seed : {1, 2, 3}) {
      const DType dtype = seed == 3 ? f16 : f32;
      Case c;
      const std::vector outputs{geometry.conv(c, geometry.input(c, dtype), {dtype, dtype, dtype})};
      c.inputs[0] = with_non_finite_values(c.inputs[0], seed);
      EXPECT_TRUE(c.agrees(outputs)) << to_string(geometry.x);
      EXPECT_NE(c.kernels(outputs).find(kernel), std::string::npos) << c.kernels(outputs);
    }
  }
}

TEST(CpuConv, APixelThatOverflowsWinogradsTransformStaysInItsWindows) {
  Case c;
  const Geometry geometry{{1, 32, 29, 26}, 32, 3};
  const Value x = geometry.input(c, f32);
  const Value y = c.b.emit(op::Conv{geometry.window(x, false)}, {x, c.weights(f32, {32, 32, 3, 3}, 0.1)});
  c.inputs[0].data_as<float>()[2 * 26 + 2] = std::numeric_limits<float>::lowest();
  EXPECT_TRUE(c.agrees({y, c.b.slice(y, 2, 3, 20)}));
}

TEST(CpuConv, Winograd) {
  const std::pair<Geometry, std::string> cases[] = {{{{2, 35, 9, 38}, 41, 3, 1, 1}, "winograd 4x4"},
                                                    {{{1, 32, 29, 26}, 272, 3}, "winograd 4x4"},
                                                    {{{1, 48, 7, 9}, 32, 3, 1, 2}, "winograd 2x2"}};
  for (const auto& [geometry, kernel] : cases) {
    for (const DType dtype : {f32, f16}) {
      Case c;
      const Value y = geometry.conv(c, geometry.input(c, dtype), {dtype, dtype, dtype});
      const Value result = c.b.max(c.b.add(y, c.input(dtype, y.shape())), 0.0);
      // The transforms magnify rounding errors a few times.
      EXPECT_TRUE(c.agrees({result}, dtype == f32 ? 2e-6 : tolerance_for(dtype))) << to_string(geometry.x);
      EXPECT_TRUE(c.kernels({result}).find(kernel) != std::string::npos) << c.kernels({result});
      c.options.kernels = {KernelFamily::portable};
      EXPECT_EQ(c.kernels({result}).find("winograd"), std::string::npos);
    }
  }
}

class CpuOnednn : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      Counters counters;
      make_cpu_target(vendor_case().options, counters);
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static Case vendor_case() { return {.options = {.kernels = {KernelFamily::vendor}}}; }
};

TEST_F(CpuOnednn, Convolutions) {
  for (const Geometry& geometry : geometries) {
    Case c = vendor_case();
    const Value x = geometry.input(c, f32);
    const Value y = geometry.conv(c, x, {f32, f32, f32});
    Extents per_channel(y.rank() - 1, 1);
    per_channel[0] = geometry.outputs;
    const std::vector outputs{c.b.max(c.b.add(y, c.weights(f32, per_channel)), 0.0)};
    EXPECT_TRUE(c.agrees(outputs)) << to_string(geometry.x);
    if (geometry.groups == 1 && geometry.pad < geometry.size / 2 + 1) {
      EXPECT_NE(c.kernels(outputs).find("oneDNN"), std::string::npos) << to_string(geometry.x);
    }
  }
}

TEST_F(CpuOnednn, ProductsOfEveryTypeWithStridedOperands) {
  for (const Types& types : product_types) {
    for (const double spread : {15, 31}) {
      Case c = vendor_case();
      const Value a = c.input(types.left, {2, c.size(13), 140}, is_float(types.left) ? 1 : 63);
      const auto product = [&](Value x) {
        return c.b.matmul(x,
                          c.weights(types.right, {x.dim(2).sample(), 50}, is_float(types.left) ? 1 : spread),
                          types.result);
      };
      const Value x = geometries[1].input(c, types.left);
      const std::vector outputs{product(a), c.b.transpose(product(c.b.slice(a, 2, 5, 100)), {0, 2, 1}),
                                geometries[1].conv(c, x, types)};
      EXPECT_TRUE(c.agrees(outputs)) << to_string(types.left);
      if (types.left == f32 || (types.left == u8 && spread == 15)) {
        EXPECT_NE(c.kernels(outputs).find("oneDNN"), std::string::npos) << to_string(types.left);
      }
    }
  }
}

TEST(CpuPool, EveryGeometryAndCombination) {
  for (const Geometry& geometry : geometries) {
    for (const DType dtype : {f32, f16, i8, u8}) {
      Case c;
      const Value x = geometry.input(c, dtype);
      const auto pool = [&](Combine combine) {
        return c.b.emit(op::Pool{combine, geometry.window(x, false)}, {x});
      };
      EXPECT_TRUE(c.agrees({pool(Combine::max), pool(Combine::min), c.b.div(pool(Combine::sum), 2.0)}))
          << to_string(geometry.x);
    }
  }
}

TEST(CpuAttention, NonFiniteKeysAreReplacedAndCleared) {
  for (const DType dtype : {f32, f64}) {
    Case c;
    const Shape scores{1, 4, 9, 270};
    const Value q = c.input(dtype, {1, 4, 9, 8});
    const Value k = c.input(with_non_finite_values(random_tensor(dtype, {1, 4, 270, 8}, 1), 2));
    const Value v = c.input(dtype, {1, 4, 270, 8});
    const Value keep = c.input(boolean, scores);
    const Value filled = c.b.select(keep, c.input(f32, scores), c.b.scalar(f32, -1e4));
    constexpr double minus_infinity = -std::numeric_limits<double>::infinity();
    EXPECT_TRUE(c.agrees({c.b.emit(op::Attention{}, {q, k, v, keep}),
                          c.b.emit(op::Attention{.replacing_limit = minus_infinity}, {q, k, v, keep}),
                          c.b.emit(op::Attention{.replacing_limit = -5e3}, {q, k, v, filled}),
                          c.b.emit(op::Attention{.zero_nan_rows = true}, {q, k, v}),
                          c.b.emit(op::Attention{.causal_offset = 2, .adds_causal_mask = true}, {q, k, v}),
                          c.b.emit(op::Attention{.causal_offset = -2, .softcap = 2, .has_sinks = true},
                                   {q, k, v, keep, c.input(f32, {4})})}));
  }
}

TEST(CpuAttention, MasksHeadsAndTypes) {
  for (const DType dtype : {f32, f16, f64}) {
    for (const auto& [queries, keys] : {std::pair{1, 270}, {37, 9}, {140, 265}}) {
      if (queries > 100 && dtype != f32) continue;
      Case c;
      const Dim q_count = c.size(queries);
      const Dim k_count = c.size(keys);
      const Shape scores{2, 2, q_count, k_count};
      // The logits have a deviation of 3.
      const Value q = c.b.transpose(c.input(dtype, {2, q_count, 2, 9}, 3), {0, 2, 1, 3});
      const Value k = c.input(dtype, {2, 1, k_count, 9});
      const Value v = c.input(dtype, {2, 1, k_count, 19});
      const Value padding = c.b.broadcast(c.input(dtype, {2, 1, 1, k_count}), scores);
      const Value whole_rows = c.b.broadcast(c.input(boolean, {2, 2, q_count, 1}), scores);
      const double scale = 1.0 / 3;
      EXPECT_TRUE(c.agrees(
          {c.b.emit(op::Attention{scale}, {q, k, v}), c.b.emit(op::Attention{scale}, {q, k, v, padding}),
           c.b.emit(op::Attention{scale, k_count - q_count, true}, {q, k, v, c.input(boolean, scores)}),
           c.b.emit(op::Attention{scale, Dim(-1)}, {q, k, v}),
           c.b.emit(op::Attention{scale}, {q, k, v, whole_rows}),
           c.b.emit(op::Attention{scale, std::nullopt, true}, {q, k, v, whole_rows})}))
          << queries << " by " << keys;
    }
  }
}

}  // namespace
}  // namespace ingot::testing
