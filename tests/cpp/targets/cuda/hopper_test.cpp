// Hopper's GEMM and convolution kernels, against `ref`.
#include "targets/cuda/hopper_case.h"

namespace ingot::testing::hopper {
namespace {

DType result_for(DType operands) {
  return is_integer(operands) ? DType::i32 : size_of(operands) == 1 ? DType::f32 : operands;
}

Value matmul(Case& c, DType type, const Dim& rows, int k, int columns) {
  const Value x = c.b.slice(c.input(type, {rows, k + 48 - k % 16}), 1, 16, k);
  const DType weight_type = type == DType::u8 ? DType::i8 : type;
  return c.epilogue(c.b.matmul(x, c.weights(weight_type, {k, columns}, k), result_for(type)));
}

Value convolved(Case& c, Value x, int columns, std::vector<WindowAxis> window) {
  std::int64_t k = x.dim(1).sample();
  Extents weight_shape = {columns, k};
  for (int i = 0; i < std::ssize(window); ++i) {
    WindowAxis& axis = window[i];
    axis.output =
        floor_div(x.dim(i + 2) + axis.pad + axis.output - (axis.size - 1) * axis.dilation - 1, axis.stride) +
        1;
    weight_shape.push_back(axis.size);
    k *= axis.size;
  }
  const Value weights = c.weights(x.dtype() == DType::u8 ? DType::i8 : x.dtype(), weight_shape, k);
  const Value sums = c.b.emit(op::Conv{window, 1, false, result_for(x.dtype())}, {x, weights});
  return c.epilogue(c.b.move_axis(sums, 1, -1));
}

/// `image` is [images, spatial...]. The input is `gap` channels short of its buffer's.
Value conv(Case& c, DType type, Shape image, int channels, int gap, int columns,
           std::vector<WindowAxis> window) {
  image.emplace_back(channels + gap);
  const Value x = c.b.slice(c.b.move_axis(c.input(type, image), -1, 1), 1, gap, channels);
  return convolved(c, x, columns, std::move(window));
}

/// Until `convolved` sets it, a window's `output` holds its padding at the far end.
WindowAxis window_of(int size, int stride = 1, int dilation = 1, int before = 0, int after = 0) {
  return {size, stride, dilation, before, after};
}

TEST_P(Hopper, MatmulReadsLargeWeightsInPlace) {
  Case c(GetParam());
  const DType type = type_for_seed();
  const int rows = c.between(1, 150);
  const int k = 16 * c.between(65, 70);
  EXPECT_TRUE(c.check(matmul(c, type, rows, k, 32 * c.between(32, 35)), type, 4));
}

TEST_P(Hopper, MatmulOfAPartOfEachSequence) {
  Case c(1300 + GetParam());
  const DType type = type_for_seed();
  const bool has_large_weights = GetParam() % 3 == 0;
  const int k = has_large_weights ? 1040 : 96;
  Shape shape = {c.graph->symbols()->add_size("batch", c.between(2, 3)), c.between(40, 90), k};
  if (GetParam() % 2 == 1) shape.insert(shape.begin() + 1, 2);
  const Value all = c.input(type, shape);
  const Value part = c.b.slice(all, all.rank() - 2, 7, all.dim(-2) - 12);
  const Value weights = c.weights(type, {k, has_large_weights ? 1024 : 72}, k);
  EXPECT_TRUE(c.check(c.epilogue(c.b.matmul(part, weights, result_for(type))), type, 6));
}

TEST_P(Hopper, MatmulOfOddSizes) {
  Case c(GetParam());
  const DType type = GetParam() == 7 ? DType::u8 : type_for_seed();
  const Dim rows = c.graph->symbols()->add_size("rows", c.between(1, 700));
  EXPECT_TRUE(c.check(matmul(c, type, rows, c.any_of({24, 100, 256, 520}), c.any_of({7, 36, 80, 250, 264})),
                      type, 6));
}

TEST_P(Hopper, ConvOfOddWindows) {
  Case c(100 + GetParam());
  const DType type = type_for_seed();
  Shape image = {c.graph->symbols()->add_size("batch", c.between(2, 3))};
  std::vector<WindowAxis> window;
  for (int axis = GetParam() == 6 ? 1 : 0; axis < 2; ++axis) {
    image.emplace_back(c.between(9, 24));
    window.push_back(
        window_of(c.between(1, 4), c.between(1, 3), c.between(1, 2), c.between(0, 2), c.between(0, 2)));
  }
  EXPECT_TRUE(c.check(
      conv(c, type, image, c.any_of({16, 32, 96, 128}), c.any_of({0, 16}), c.any_of({20, 64, 136}), window),
      type, 6));
}

/// A few roundings of float32.
constexpr double tf32x3_tolerance = 4e-7;

TEST_P(Hopper, Float32OfOddSizes) {
  Case c(900 + GetParam());
  c.precision = Precision::fp32;
  const Dim rows = c.graph->symbols()->add_size("rows", c.between(2, 700));
  const WindowAxis window = window_of(c.between(2, 3), c.between(1, 2), c.between(1, 2), c.between(0, 2), 1);
  const int columns = c.any_of({7, 36, 80, 250, 264});
  const int channels = std::array{36, 8, 100, 16, 520, 40, 1000, 128}[GetParam()];
  const Value y = GetParam() % 2 == 0 ? matmul(c, DType::f32, rows, channels, GetParam() == 6 ? 288 : columns)
                                      : conv(c, DType::f32, {2, c.between(9, 24), 17}, channels, 4, columns,
                                             {window, window});
  EXPECT_TRUE(c.check(y, DType::f32, 3, tf32x3_tolerance));
}

TEST_P(Hopper, StreamKAgreesWithWholeTilesAndRepeats) {
  Case c(1000 + GetParam());
  const DType type = type_for_seed();
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  // The first cases have whole waves of tiles too.
  const Dim rows = c.graph->symbols()->add_size("rows", GetParam() < 4 ? 7000 : 601);
  c.graph->set_outputs({GetParam() % 3 == 0
                            ? conv(c, type, {2, 19, 17}, 512, 0, 136, {three, three})
                            : matmul(c, type, rows, 8000 / static_cast<int>(size_of(type)), 520)});
  c.graph->tidy();
  // Returns three runs of the candidate with so many before it that have `part` in their names, if there is
  // one.
  const auto runs_of = [&](const std::string& part, int skipped) {
    const gpu::SettingsOverride choose([&](gpu::Settings& settings) {
      settings.choose = [&](const Step& /*step*/, std::span<const gpu::Candidate> candidates) {
        for (int i = 0; i < std::ssize(candidates); ++i) {
          if (candidates[i].name.find(part) != std::string::npos && skipped-- == 0) return i;
        }
        return 0;
      };
    });
    Counters counters;
    const auto target = open_gpu_target(options_for("cuda"), counters);
    const auto executable = target->compile(c.graph);
    std::vector<Tensor> runs;
    while (skipped < 0 && runs.size() < 3)
      runs.push_back(run_on_gpu(*target, *executable, *c.graph, c.inputs)[0]);
    return runs;
  };
  const Tensor expected = runs_of("portable", 0).at(0);
  const double tolerance = is_integer(type)     ? 0
                           : type == DType::f32 ? 1e-6
                           : type == DType::f16 ? 1e-3
                                                : 1e-2;
  for (int skipped = 0; skipped < 5; skipped += 2) {
    const std::vector<Tensor> runs = runs_of("stream-K", skipped);
    ASSERT_TRUE(skipped > 0 || !runs.empty());
    if (runs.empty()) break;
    EXPECT_LE(relative_error(runs[0], expected), tolerance) << skipped;
    for (const Tensor& run : runs)
      EXPECT_EQ(std::memcmp(run.data(), runs[0].data(), run.bytes()), 0) << skipped;
  }
}

TEST_P(Hopper, ConvByPatches) {
  Case c(400 + GetParam());
  c.only = "patches";
  const DType type = type_for_seed();
  Shape image = {c.graph->symbols()->add_size("batch", c.between(2, 3))};
  std::vector<WindowAxis> window;
  for (int axis = 0; axis < 2; ++axis) {
    image.emplace_back(c.between(9, 40));
    window.push_back(window_of(c.between(2, 3), 1, c.between(1, 2), c.between(0, 2), c.between(0, 2)));
  }
  const int channels = std::array{64, 16, 32, 48, 32, 64, 96, 128}[GetParam()];
  EXPECT_TRUE(
      c.check(conv(c, type, image, channels, c.any_of({0, 16}), c.any_of({20, 64, 136}), window), type, 2));
}

TEST_P(Hopper, ConvInThreeDimensions) {
  Case c(900 + GetParam());
  const DType type = type_for_seed();
  Shape image = {c.graph->symbols()->add_size("batch", 2)};
  std::vector<WindowAxis> window;
  for (int axis = 0; axis < 3; ++axis) {
    image.emplace_back(c.between(5, 11));
    window.push_back(
        window_of(c.between(1, 3), c.between(1, 2), c.between(1, 2), c.between(0, 2), c.between(0, 2)));
  }
  EXPECT_TRUE(c.check(conv(c, type, image, c.any_of({16, 96}), c.any_of({0, 16}), 72, window), type, 8));
}

TEST_P(Hopper, PatchesOfOneAndThreeDimensions) {
  Case c(1000 + GetParam());
  const DType type = type_for_seed();
  const bool is_line = GetParam() % 3 == 1;
  c.only = is_line ? "patches by 32 w4" : "patches";
  Shape image = {c.graph->symbols()->add_size("batch", is_line ? 11 : 2)};
  std::vector<WindowAxis> window;
  if (!is_line) {
    image.insert(image.end(), {c.between(3, 9), c.between(5, 20)});
    window = {window_of(3 - GetParam() / 3, 1, 1, c.between(0, 2), c.between(0, 2)),
              window_of(c.between(1, 3), 1, c.between(1, 2), c.between(0, 2), c.between(0, 2))};
  }
  image.emplace_back(is_line ? c.between(90, 300) : c.between(5, 20));
  window.push_back(window_of(is_line ? 7 : 2, 1, is_line ? 5 : 1, c.between(0, 9), c.between(0, 2)));
  EXPECT_TRUE(c.check(conv(c, type, image, c.any_of({16, 48}), 16, c.any_of({20, 40}), window), type,
                      is_line ? 1 : 2));
}

TEST_P(Hopper, TransposedConvInPhases) {
  Case c(1100 + GetParam());
  const DType type = type_for_seed();
  op::Conv conv{.transposed = true, .result = result_for(type)};
  Shape image = {2};
  Extents filters = {40, 32};
  for (int axis = 0; axis <= GetParam() % 3; ++axis) {
    const int stride = GetParam() == 4 ? 1 : 2;
    const int inputs = c.between(4, 9);
    image.emplace_back(inputs);
    filters.push_back(c.between(2, 4));
    conv.window.push_back(
        {filters.back(), stride, 3 - stride, c.between(0, 1), stride * inputs + c.between(0, 1)});
  }
  image.emplace_back(32);
  const Value x = c.b.move_axis(c.input(type, image), -1, 1);
  const Value sums = c.b.emit(conv, {x, c.weights(type, filters, 100)});
  EXPECT_TRUE(c.check(c.epilogue(c.b.move_axis(sums, 1, -1)), type, 12));
}

/// A convolution of a planar float32 image, which is converted to `type` and padded to pixels of
/// `pixel_bytes`.
Value stem(Case& c, DType type, const Shape& image, int pixel_bytes, int columns,
           std::vector<WindowAxis> window) {
  const int channels = pixel_bytes / static_cast<int>(size_of(type));
  Value floats = c.input(DType::f32, {image[0], channels - 3, image[1], image[2]}, is_integer(type) ? 20 : 1);
  if (c.between(0, 1) == 1) floats = c.b.sub(floats, c.weights(DType::f32, {channels - 3, 1, 1}, 1));
  const Value converted = c.b.cast(type == DType::u8 ? c.b.map(Fn::abs, floats) : floats, type);
  const Value x = c.b.emit(op::Pad{{0, 0, 0, 0}, {0, 3, 0, 0}}, {converted, c.b.scalar(type, 1)});
  return convolved(c, x, columns, std::move(window));
}

TEST_P(Hopper, StemOfOddWindows) {
  Case c(500 + GetParam());
  c.only = "stem";
  const DType type = GetParam() == 3 ? DType::u8 : type_for_seed();
  const Shape image = {c.graph->symbols()->add_size("batch", c.between(2, 3)), c.between(9, 40),
                       c.between(9, 40)};
  const auto [down, across] = std::array<std::array<int, 2>, 8>{
      {{3, 3}, {4, 4}, {2, 2}, {4, 4}, {3, 3}, {2, 3}, {1, 5}, {1, 1}}}[GetParam()];
  const std::vector<WindowAxis> window = {
      window_of(down, 1, down == 2 ? 2 : 1, c.between(0, 2), c.between(0, 2)),
      window_of(across, 1, 1, c.between(0, 2), c.between(0, 2))};
  const int pixel_bytes = std::array{16, 32, 32, 16, 16, 32, 32, 16}[GetParam()];
  EXPECT_TRUE(c.check(stem(c, type, image, pixel_bytes, c.any_of({20, 32, 64, 90, 128}), window), type));
}

TEST_P(Hopper, StemOfStrideTwoReadsOnlyItsWindows) {
  Case c(700 + GetParam());
  c.only = "stem";
  const DType type = std::array{DType::f16, DType::f16, DType::bf16, DType::f8e4m3fn}[GetParam() % 4];
  const auto [down, across] = std::array<std::array<int, 2>, 8>{
      {{7, 7}, {3, 3}, {5, 4}, {7, 7}, {1, 1}, {2, 7}, {3, 3}, {3, 2}}}[GetParam()];
  const Shape image = {c.graph->symbols()->add_size("batch", 2), c.between(19, 40), c.between(19, 40)};
  const std::vector<WindowAxis> window = {
      window_of(down, GetParam() == 6 ? 1 : 2, 1, down / 2, c.between(0, 2)),
      window_of(across, 2, 1, c.between(0, 3), c.between(0, 2))};
  const Value y = stem(c, type, image, 4 * static_cast<int>(size_of(type)), c.any_of({20, 32, 64}), window);
  for (int i = 0; i < 4; ++i) c.inputs[0] = with_non_finite_values(c.inputs[0], c.random());
  EXPECT_TRUE(c.check(y, type));
}

/// Scales integer sums by column, adds a bias and a residual of bytes, and rounds to bytes, all of it
/// exactly.
Value requantized(Case& c, Value sums) {
  const Extents columns = {sums.dim(-1).sample()};
  const Value scaled = c.b.mul(sums, c.weights(DType::i32, columns, 1));
  const Value residual = c.b.cast(c.input(DType::i8, sums.shape()), DType::i32);
  return c.b.cast(c.b.add(c.b.add(scaled, c.weights(DType::i32, columns, 1)), residual), DType::i8);
}

TEST_P(Hopper, ResultsOfOneByte) {
  Case c(600 + GetParam());
  const int columns = std::array{48, 64, 80, 128, 208, 272, 36, 1040}[GetParam()];
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  if (GetParam() % 3 == 0) c.only = "stem";
  const Value sums = GetParam() % 3 == 0   ? stem(c, DType::i8, {2, 21, 30}, 16, columns, {three, three})
                     : GetParam() % 3 == 1 ? matmul(c, DType::i8, 2500, 300, columns)
                                           : conv(c, DType::i8, {2, 21, 30}, 64, 0, columns, {three, three});
  EXPECT_TRUE(c.check(requantized(c, sums), DType::i8, GetParam() % 3 == 0 ? 1 : 3));
}

/// A wide layer with a residual and a narrow one after it, both of whose results are stored.
Value bottleneck(Case& c, DType type, const Dim& rows, int k, int wide, int narrow) {
  const DType weight_type = type == DType::u8 ? DType::i8 : type;
  const Value sums =
      c.b.matmul(c.input(type, {rows, k}), c.weights(weight_type, {k, wide}, k), result_for(type));
  const Value tail = c.b.cast(c.b.add(sums, c.input(sums.dtype(), sums.shape())), type);
  const Value head = c.b.matmul(tail, c.weights(weight_type, {wide, narrow}, wide), result_for(type));
  return c.b.concat({c.b.cast(tail, head.dtype()), head}, 1);
}

TEST_P(Hopper, TwoGemmsPassTheirRowsInRegisters) {
  Case c(1200 + GetParam());
  c.only = "in registers";
  const DType type = std::array{DType::f16, DType::i8, DType::bf16, DType::u8}[GetParam() % 4];
  const Dim rows = c.graph->symbols()->add_size("rows", GetParam() == 0 ? 40001 : c.between(1100, 3000));
  EXPECT_TRUE(c.check(
      bottleneck(c, type, rows, c.any_of({16, 48, 80}), 16 * c.between(9, 15), c.any_of({16, 48, 112})),
      type));
}

INSTANTIATE_TEST_SUITE_P(Seeds, Hopper, ::testing::Range(0, 8));

// In these, each persistent block takes several tiles, so that every pipeline wraps and every ping-pong group
// runs.

TEST_F(Hopper, EveryTilingOverManyTiles) {
  Case c(1);
  EXPECT_TRUE(c.check(matmul(c, DType::f16, 9001, 200, 712), DType::f16));
}

TEST_F(Hopper, EverySplitKOfAConvolution) {
  Case c(2);
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  EXPECT_TRUE(c.check(conv(c, DType::f16, {1, 9, 7}, 192, 0, 136, {three, three}), DType::f16));
}

TEST_F(Hopper, AFewPatchesShareTheirChannelsAmongAClusterEach) {
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  for (const auto& [type, channels] : {std::pair(DType::f16, 504), {DType::i8, 384}}) {
    Case c(17);
    c.only = "by 32 w1";
    EXPECT_TRUE(c.check(conv(c, type, {2, 13, 7}, channels, 16, 40, {three, three}), type));
  }
}

TEST_F(Hopper, EveryWayToRunAStemOfManyPatches) {
  Case c(9);
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  EXPECT_TRUE(c.check(stem(c, DType::f16, {3, 250, 301}, 16, 32, {three, three}), DType::f16));
}

TEST_F(Hopper, ShortPixelsAreReadARowOfTapsAtATime) {
  Case c(3);
  EXPECT_TRUE(
      c.check(conv(c, DType::f16, {7, 115, 115}, 16, 0, 64, {window_of(4), window_of(4)}), DType::f16));
}

TEST_F(Hopper, ShortPixelsOfBytesAreReadAStrideAtATime) {
  Case c(18);
  const WindowAxis three = window_of(3, 2, 1, 1, 1);
  EXPECT_TRUE(c.check(conv(c, DType::i8, {2, 21, 30}, 32, 0, 40, {three, three}), DType::i8, 4));
  Case line(19);
  EXPECT_TRUE(
      line.check(conv(line, DType::u8, {2, 400}, 16, 0, 40, {window_of(8, 4, 1, 2, 3)}), DType::u8, 4));
}

TEST_F(Hopper, ALineIsDilatedFurtherThanAnImageCanBe) {
  Case c(14);
  const WindowAxis causal = window_of(2, 1, 512, 512);
  EXPECT_TRUE(c.check(conv(c, DType::f16, {2, 1500}, 64, 0, 64, {causal}), DType::f16, 8));
}

TEST_F(Hopper, StackedTapsWalkBothWaysThroughManyLayers) {
  Case c(15);
  c.only = "patches by 32";
  const std::vector<WindowAxis> window = {window_of(3, 1, 1, 1, 1), window_of(1), window_of(2, 1, 1, 1)};
  const Value first = conv(c, DType::f16, {2, 37, 41, 50}, 16, 0, 16, window);
  EXPECT_TRUE(c.check(convolved(c, c.b.move_axis(first, -1, 1), 16, window), DType::f16));
}

TEST_F(Hopper, ASecondLayerRunsInTheOtherDirection) {
  Case c(10);
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  const Value first = conv(c, DType::f16, {3, 100, 90}, 32, 0, 32, {three, three});
  EXPECT_TRUE(c.check(convolved(c, c.b.move_axis(first, -1, 1), 32, {three, three}), DType::f16, 2));
}

TEST_F(Hopper, EveryTilingOfManyPatches) {
  Case c(7);
  c.only = "patches";
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  EXPECT_TRUE(c.check(conv(c, DType::i8, {9, 123, 101}, 96, 0, 72, {three, three}), DType::i8));
}

TEST(HopperWithoutADevice, EachKernelCompiles) {
  Case c(5);
  const WindowAxis strided = window_of(3, 2, 1, 1, 1);
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  expect_compiles(c,
                  {matmul(c, DType::i8, 4000, 512, 256),
                   conv(c, DType::bf16, {1, 14, 14}, 256, 0, 64, {strided, strided}),
                   conv(c, DType::f16, {8, 64, 64}, 32, 0, 32, {three, three}),
                   stem(c, DType::f16, {2, 64, 64}, 16, 64, {three, three})},
                  {"hopper_matmul", "hopper_conv", "hopper_patches", "hopper_stem"});
}

TEST(HopperWithoutADevice, EachGemmScheduleCompiles) {
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  for (const char* schedule : {"ping-pong 2", "multicast", "split-K"}) {
    Case c(11);
    c.only = schedule;
    const bool splits = c.only == "split-K";
    expect_compiles(c,
                    {matmul(c, DType::f32, splits ? 64 : 2000, 512, 256),
                     conv(c, DType::f16, {splits ? 1 : 40, 7, 7}, 128, 0, 128, {three, three})},
                    {"hopper_matmul", "hopper_conv"});
  }
}

TEST(HopperWithoutADevice, ConvolutionsOfEachRankCompile) {
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  for (const auto& [name, kernel] :
       {std::pair("hopper 64x64", "hopper_conv"), {"by 32 w4", "hopper_patches"}}) {
    Case c(16);
    c.only = name;
    expect_compiles(c,
                    {conv(c, DType::f16, {2, 300}, 64, 0, 64, {three}),
                     conv(c, DType::f16, {2, 9, 9, 9}, 32, 0, 64, {three, three, three})},
                    {kernel});
  }
}

TEST(HopperWithoutADevice, Float32WithStreamKCompiles) {
  Case c(13);
  c.only = "3xTF32 stream-K";
  c.precision = Precision::fp32;
  const WindowAxis three = window_of(3, 1, 1, 1, 1);
  expect_compiles(c, {conv(c, DType::f32, {8, 14, 14}, 256, 0, 256, {three, three})}, {"hopper_conv"});
}

TEST(HopperWithoutADevice, TheCholeskyUpdateCompiles) {
  Case c(13);
  c.only = "hopper blocked";
  expect_compiles(c, c.b.emit_all(op::Cholesky{}, {c.input(DType::f32, {1, 512, 512})}), {"hopper_update"});
}

}  // namespace
}  // namespace ingot::testing::hopper
