#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "support/tensors.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

/// A padded convolution with a bias, whose results have a deviation near 1.
Value layer(Case& c, Value x, std::int64_t outputs, std::int64_t size = 1, std::int64_t stride = 1,
            std::int64_t groups = 1) {
  const bool has_bytes = size_of(x.dtype()) == 1;
  op::Conv conv{.groups = groups, .result = has_bytes ? DType::i32 : x.dtype()};
  for (const int axis : {2, 3})
    conv.window.push_back({size, stride, 1, size / 2, ceil_div(x.dim(axis), stride)});
  const std::int64_t channels = x.dim(1).sample() / groups;
  const Value weights = c.constant(has_bytes ? DType::i8 : x.dtype(), {outputs, channels, size, size},
                                   1 / std::sqrt(channels * size * size));
  const Value sums = c.b.emit(conv, {x, weights});
  return c.b.add(sums, c.constant(sums.dtype(), {outputs, 1, 1}));
}

Value relu(Case& c, Value x) { return c.b.max(x, 0.0); }

Value depthwise(Case& c, Value x, std::int64_t size, std::int64_t stride) {
  return relu(c, layer(c, x, x.dim(1).sample(), size, stride, x.dim(1).sample()));
}

Value means(Case& c, Value x) {
  const Value sums = c.b.reduce(Combine::sum, c.b.cast(x, DType::f32), {2, 3});
  return c.b.cast(c.b.mul(sums, 0.125), x.dtype());
}

void finish(Case& c, std::vector<Value> outputs) {
  for (Value& output : outputs) output = c.b.move_axis(output, 1, -1);
  c.graph->set_outputs(outputs);
  c.graph->tidy();
}

void inverted_residual(Case& c) {
  const Value x = c.channels_last(DType::f16, {c.size(64, 2), 24, 13, 17}, 8);
  finish(c, {c.b.add(layer(c, depthwise(c, relu(c, layer(c, x, 88)), 3, 1), 24), x)});
}

/// As the quantizer leaves it, with the depthwise convolution in float16. Its sums are small whole numbers.
void quantized_inverted_residual(Case& c) {
  const Value x = c.channels_last(DType::u8, {c.size(64, 2), 48, 13, 11}, 16);
  const Value expanded = c.b.cast(c.b.map(Fn::bit_and, layer(c, x, 112), 15.0), DType::f16);
  const Value filters = c.b.constant(random_tensor(DType::i8, {112, 1, 3, 3}, 1, 2).cast(DType::f16));
  const op::Conv conv{.window = {{3, 1, 1, 1, 13}, {3, 1, 1, 1, 11}}, .groups = 112, .result = DType::f16};
  const Value wide = c.b.cast(c.b.emit(conv, {expanded, filters}), DType::f32);
  const Value codes = c.b.emit(
      op::Quantize{}, {wide, c.b.full(DType::f32, wide.shape(), 1), c.b.full(DType::u8, wide.shape(), 100)});
  finish(c, {layer(c, codes, 40)});
}

/// Integer sums wrap to bytes, so that any wrong term shows.
void inverted_residual_of_bytes(Case& c) {
  const Value x = c.channels_last(DType::i8, {1, 16, c.size(200, 21), c.size(200, 18)});
  const Value wide = c.b.cast(layer(c, c.b.cast(layer(c, x, 80), DType::u8), 80, 5, 2, 80), DType::i8);
  finish(c, {layer(c, wide, 22), wide});
}

void bottleneck(Case& c) {
  const Dim height = c.size(200, 13);
  const Value x = c.channels_last(DType::f16, {1, 40, height, 11}, 8);
  const Value wide = relu(c, c.b.add(layer(c, x, 168), c.channels_last(DType::f16, {1, 168, height, 11})));
  finish(c, {relu(c, layer(c, wide, 44)), wide});
}

void bottleneck_of_bytes(Case& c) {
  const Value x = c.channels_last(DType::u8, {c.size(100, 3), 48, 5, 7});
  finish(c, {layer(c, c.b.cast(layer(c, x, 208), DType::i8), 72)});
}

TEST(Separable, ExpandsConvolvesAndProjects) { check_tensor_core_candidates("separable", inverted_residual); }

TEST(Separable, TakesBytesAroundAFloatConvolution) {
  check_tensor_core_candidates("separable", quantized_inverted_residual);
}

TEST(Separable, TakesBytesThroughout) {
  check_tensor_core_candidates("separable", inverted_residual_of_bytes);
}

TEST(Separable, LoadsTheBytesThatItConvolves) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::i8, {c.size(64, 2), 80, 14, 15}, 16);
    finish(c, {layer(c, c.b.cast(layer(c, x, 80, 3, 1, 80), DType::u8), 16)});
  });
}

TEST(Separable, ProjectsAndAlsoStoresWhatOthersRead) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::bf16, {1, 56, c.size(200, 21), c.size(200, 38)});
    const Value wide = depthwise(c, x, 4, 2);
    finish(c, {layer(c, wide, 35), wide});
  });
}

TEST(Separable, SumsTheChannelsOfAWholeImage) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {c.size(256, 3), 40, 6, 7});
    const Value wide = depthwise(c, relu(c, layer(c, x, 104)), 5, 1);
    finish(c, {means(c, wide), wide});
  });
}

TEST(Separable, SumsTheChannelsOfSeveralTiles) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {1, 8, c.size(300, 45), c.size(300, 67)});
    finish(c, {means(c, depthwise(c, relu(c, layer(c, x, 40)), 5, 2))});
  });
}

TEST(Separable, KeepsNonFiniteValuesToTheirWindows) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {2, 16, 15, 19});
    c.inputs[0] = with_non_finite_values(c.inputs[0], 1);
    finish(c, {depthwise(c, layer(c, x, 72), 3, 2)});
  });
}

TEST(RowGemm, FeedsABottlenecksTailToTheNextHead) {
  check_tensor_core_candidates("in registers", bottleneck);
}

TEST(RowGemm, PassesBytesBetweenItsGemms) {
  check_tensor_core_candidates("in registers", bottleneck_of_bytes);
}

TEST(RowGemm, RunsANormAndAGateAsItsPrologue) {
  check_tensor_core_candidates("in registers", [](Case& c) {
    const Dim batch = c.size(100, 3);
    const Value x = c.channels_last(DType::bf16, {batch, 200, 5, 7}, 8);
    const Value normed = relu(c, c.b.add(x, c.constant(DType::bf16, {200, 1, 1})));
    const Value y = layer(c, c.b.mul(normed, c.input(DType::bf16, {batch, 200, 1, 1})), 150);
    finish(c, {c.b.add(y, c.channels_last(DType::bf16, y.shape()))});
  });
}

TEST(RowGemm, TakesANarrowGemmOfManyRowsAlone) {
  check_tensor_core_candidates("in registers", [](Case& c) {
    const Value x = c.input(DType::f16, {has_real_gpu() ? 150001 : 2501, 24});
    c.finish(c.b.matmul(x, c.constant(DType::f16, {24, 10})));
  });
}

/// A layer of bytes, whose sums wrap.
Value byte_layer(Case& c, Value x, std::int64_t outputs, std::int64_t size = 1, std::int64_t stride = 1) {
  return c.b.cast(layer(c, x, outputs, size, stride), DType::u8);
}

Value plus_residual(Case& c, Value x, std::int64_t margin = 0) {
  return c.b.add(x, c.channels_last(x.dtype(), x.shape(), margin));
}

TEST(StagedGemm, TakesResidualsOverSeveralRoundsOfTiles) {
  check_hopper_candidates("staged", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {c.size(3, 3), 8, 79, 73}, 8);
    finish(c, {relu(c, plus_residual(c, layer(c, x, 40), 8))});
  });
}

TEST(StagedGemm, SharesWideRowsOfBytesAmongBlocks) {
  check_hopper_candidates("staged", [](Case& c) {
    const Value x = c.channels_last(DType::u8, {c.size(80, 2), 144, 17, 13});
    finish(c, {plus_residual(c, byte_layer(c, x, 528, 1, 2))});
  });
}

TEST(StagedGemm, FeedsABottlenecksTailToTheNextHead) {
  check_hopper_candidates("then", [](Case& c) {
    const Value x = c.channels_last(DType::bf16, {c.size(90, 2), 96, 9, 11});
    const Value wide = relu(c, plus_residual(c, layer(c, x, 648)));
    finish(c, {plus_residual(c, layer(c, wide, 91)), wide});
  });
}

TEST(StagedGemm, PassesBytesOverSeveralRoundsOfTiles) {
  check_hopper_candidates("then", [](Case& c) {
    const Value x = c.channels_last(DType::i8, {3, 16, 79, 73});
    const Value wide = plus_residual(c, byte_layer(c, x, 128));
    finish(c, {byte_layer(c, wide, 8), wide});
  });
}

TEST(StagedGemm, KeepsAConvolutionsResultsOnTheChip) {
  check_hopper_candidates("then", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {c.size(30, 2), 24, 45, 37});
    c.inputs[0] = with_non_finite_values(c.inputs[0], 1);
    const Value gated = c.b.mul(layer(c, x, 72, 3, 2), c.input(DType::f16, {x.dim(0), 72, 1, 1}));
    finish(c, {layer(c, gated, 200)});
  });
}

TEST(StagedGemm, TakesAResidualBesideATableThatItsRowsLookUp) {
  check_hopper_candidates("then", [](Case& c) {
    const Value x = c.channels_last(DType::u8, {2, 32, 19, 21});
    const Value rows = c.b.gather(c.constant(DType::i32, {21, 64}), c.b.iota({2, 19, 21}, 2), 0);
    const Value sums = c.b.add(layer(c, x, 64, 3), c.b.move_axis(rows, -1, 1));
    finish(c, {layer(c, plus_residual(c, c.b.cast(sums, DType::u8)), 32)});
  });
}

TEST(ConvPair, RunsAResidualBlock) {
  check_hopper_candidates("pair", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {2, 24, c.size(200, 37), c.size(200, 131)}, 8);
    finish(c, {c.b.add(layer(c, relu(c, layer(c, x, 56, 3)), 24, 3), x)});
  });
}

TEST(ConvPair, TakesSeveralWalksOfBytesInABlock) {
  check_hopper_candidates("pair", [](Case& c) {
    const Value x = c.channels_last(DType::i8, {c.size(9, 281), 16, 5, 9});
    finish(c, {byte_layer(c, byte_layer(c, x, 32, 3), 19, 3)});
  });
}

TEST(ConvPair, TakesOddWindowsAndKeepsNonFiniteValuesToThem) {
  check_hopper_candidates("pair", [](Case& c) {
    const Value x = c.channels_last(DType::bf16, {70, 8, 23, 70});
    c.inputs[0] = with_non_finite_values(c.inputs[0], 1);
    const auto convolved = [&](Value input, std::int64_t outputs, const WindowAxis& down,
                               const WindowAxis& across) {
      const Value weights = c.constant(DType::bf16, {outputs, input.dim(1), down.size, across.size}, 0.1);
      return c.b.emit(op::Conv{.window = {down, across}, .result = DType::bf16}, {input, weights});
    };
    const Value middle = plus_residual(c, convolved(x, 16, {2, 1, 2, 0, 21}, {4, 1, 1, 3, 71}));
    finish(c, {convolved(middle, 12, {2, 1, 1, 2, 24}, {3, 1, 2, 1, 69})});
  });
}

/// Each generation lays out its operands or its accumulators in another way.
TEST(ConvRegions, RunOnAmdsMatrixCores) {
  std::vector<std::string> chips = {"sim:gfx942", "sim:gfx1102"};
  if (std::getenv("INGOT_TEST_SLOW") != nullptr)
    chips.insert(chips.end(), {"sim:gfx908", "sim:gfx950", "sim:gfx1201"});
  check_candidates_on(chips, "separable", inverted_residual);
  check_candidates_on(chips, "separable", quantized_inverted_residual);
  check_candidates_on(chips, "in registers", bottleneck);
  check_candidates_on(chips, "in registers", bottleneck_of_bytes);
}

}  // namespace
}  // namespace ingot::testing
