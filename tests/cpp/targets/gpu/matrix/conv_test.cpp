#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/matrix/cases.h"

namespace ingot::testing {
namespace {

/// `channels` and `outputs` are those of one group.
void random_conv(Case& c, std::int64_t groups, std::int64_t channels, std::int64_t outputs) {
  const DType type = c.pick(
      {DType::f16, DType::f16, DType::f16, DType::bf16, DType::f32, DType::f32, DType::u8, DType::f64});
  if (type == DType::f32 && c.one_in(2)) c.precision = Precision::tf32;
  op::Conv conv{.groups = groups, .transposed = c.one_in(4), .result = type == DType::u8 ? DType::i32 : type};
  const int rank = c.pick({1, 2, 2, 3});
  const bool pointwise = c.one_in(6);
  Shape x = {c.between(1, 2), groups * channels};
  Shape w = {groups * outputs, channels};
  for (int i = 0; i < rank; ++i) {
    WindowAxis axis;
    if (!pointwise)
      axis = {c.between(1, rank == 1 ? 9 : 6 - rank), c.pick({1, 1, 2, 3}), c.pick({1, 1, 2}),
              c.between(0, 2)};
    const std::int64_t span = (axis.size - 1) * axis.dilation + 1;
    const std::int64_t positions = c.between(2, rank == 1 ? 90 : rank == 2 ? 11 : 4);
    const std::int64_t spread = (positions - 1) * axis.stride + span;
    const std::int64_t cropped = std::max<std::int64_t>(1, spread - axis.pad.sample() * c.between(1, 2));
    x.emplace_back(conv.transposed ? positions : cropped);
    axis.output = conv.transposed ? cropped : positions;
    w.emplace_back(axis.size);
    conv.window.push_back(axis);
  }
  const Value input = c.channels_last(type, x, c.pick({0, 0, 16, 2, 1}));
  const DType weight_type = type == DType::u8 ? DType::i8 : type;
  const Value weights = c.one_in(4) ? c.input(weight_type, w) : c.constant(weight_type, w);
  c.finish(c.random_epilogue(c.b.emit(conv, {input, weights}), 1), 1);
}

void random_dense_conv(Case& c) {
  const std::int64_t groups = c.pick({1, 1, 1, 2, 3});
  const std::int64_t channels = c.pick({3, 4, 16, 16, 32, 80});
  random_conv(c, groups, channels, c.pick({5, 12, 16, 72}));
}

void random_depthwise_conv(Case& c) {
  const std::int64_t groups = c.pick({3, 8, 20, 48});
  random_conv(c, groups, 1, c.pick({1, 1, 1, 2, 3}));
}

/// A padded 3 by 3 layer with a bias and a ReLU, whose input is a part of a wider buffer.
void layer(Case& c, const Shape& x, std::int64_t outputs, std::int64_t groups, std::int64_t stride) {
  op::Conv conv{.groups = groups, .result = DType::f16};
  for (const int axis : {2, 3}) conv.window.push_back({3, stride, 1, 1, ceil_div(x[axis], stride)});
  const Value input = c.channels_last(DType::f16, x, 8);
  const Value result =
      c.b.emit(conv, {input, c.constant(DType::f16, {outputs, floor_div(x[1], groups), 3, 3})});
  c.finish(c.b.max(c.b.add(result, c.along(result, 1)), 0.0), 1);
}

TEST(Conv, RandomWindowsGroupsTypesAndEpilogues) { check_random_cases(6, 56, random_dense_conv); }

TEST(Conv, EveryTile) {
  check_candidates(" stage", [](Case& c) { layer(c, {2, 80, 13, 11}, 136, 1, 1); });
}

TEST(Conv, TransposedInPhases) {
  check_candidates("in phases", [](Case& c) {
    const Dim height = c.size(5, 4);
    const op::Conv conv{
        .window = {{4, 2, 1, 1, 2 * height}, {4, 3, 1, -1, 17}}, .transposed = true, .result = DType::f16};
    const Value x = c.channels_last(DType::f16, {2, 16, height, 5});
    const Value y = c.b.emit(conv, {x, c.constant(DType::f16, {24, 16, 4, 4})});
    c.finish(c.b.add(y, c.channels_last(DType::f16, y.shape())), 1);
  });
}

TEST(Conv, OneKernelServesOtherSizes) {
  check_random_cases(2, 8, [](Case& c) {
    const Shape x = {c.size(2, c.between(1, 3)), 32, c.size(7, c.between(2, 20)),
                     c.size(9, c.between(2, 20))};
    const std::int64_t groups = c.pick({1, 32});
    layer(c, x, 32, groups, c.between(1, 2));
  });
}

TEST(Conv, WideIndices) {
  gpu::force_wide_indices = true;
  check_random_cases(1, 8, random_dense_conv);
  check_random_cases(1, 4, random_depthwise_conv);
  gpu::force_wide_indices = false;
}

TEST(Depthwise, RandomWindowsTypesAndEpilogues) { check_random_cases(4, 32, random_depthwise_conv); }

TEST(Depthwise, EveryRun) {
  check_candidates("depthwise", [](Case& c) { layer(c, {2, 40, 9, 13}, 40, 40, 2); });
}

}  // namespace
}  // namespace ingot::testing
