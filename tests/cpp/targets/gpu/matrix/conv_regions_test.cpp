#include <cmath>
#include <cstdint>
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

TEST(Separable, ExpandsConvolvesAndProjects) {
  check_tensor_core_candidates("separable", [](Case& c) {
    const Value x = c.channels_last(DType::f16, {c.size(64, 2), 24, 13, 17}, 8);
    finish(c, {c.b.add(layer(c, depthwise(c, relu(c, layer(c, x, 88)), 3, 1), 24), x)});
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
  check_tensor_core_candidates("in registers", [](Case& c) {
    const Dim height = c.size(200, 13);
    const Value x = c.channels_last(DType::f16, {1, 40, height, 11}, 8);
    const Value wide = relu(c, c.b.add(layer(c, x, 168), c.channels_last(DType::f16, {1, 168, height, 11})));
    finish(c, {relu(c, layer(c, wide, 44)), wide});
  });
}

TEST(RowGemm, PassesBytesBetweenItsGemms) {
  check_tensor_core_candidates("in registers", [](Case& c) {
    const Value x = c.channels_last(DType::u8, {c.size(100, 3), 48, 5, 7});
    finish(c, {layer(c, c.b.cast(layer(c, x, 208), DType::i8), 72)});
  });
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

}  // namespace
}  // namespace ingot::testing
