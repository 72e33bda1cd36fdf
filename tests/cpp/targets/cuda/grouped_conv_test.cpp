// Hopper's patch kernel on convolutions of several groups, against `ref`.
#include <limits>

#include "targets/cuda/hopper_case.h"

namespace ingot::testing::hopper {
namespace {

struct Groups {
  int count;
  /// These are each group's.
  int channels;
  int filters;
};

/// `image` is [images, spatial...]. Each axis has three taps, and the result has the image's size.
Value grouped_conv(Case& c, DType type, Shape image, const Groups& groups, int dilation = 1) {
  const DType result = is_integer(type) ? DType::i32 : size_of(type) == 1 ? DType::f32 : type;
  op::Conv conv{.groups = groups.count, .result = result};
  Extents filters = {std::int64_t{groups.count} * groups.filters, groups.channels};
  for (const Dim& size : std::span(image).subspan(1)) {
    conv.window.push_back({3, 1, dilation, dilation, size});
    filters.push_back(3);
  }
  image.emplace_back(groups.count * groups.channels);
  const Value x = c.b.move_axis(c.input(type, image), -1, 1);
  const Value sums = c.b.emit(conv, {x, c.weights(type, filters, std::int64_t{9} * groups.channels)});
  return c.epilogue(c.b.move_axis(sums, 1, -1));
}

TEST_P(Hopper, GroupsByPatches) {
  constexpr Groups all[] = {{3, 24, 24}, {32, 8, 8},  {2, 56, 112}, {5, 12, 40},
                            {4, 48, 24}, {3, 16, 72}, {70, 16, 16}, {2, 256, 32}};
  Case c(1200 + GetParam());
  c.only = "patches";
  const DType type = type_for_seed();
  Shape image = {c.graph->symbols()->add_size("batch", c.between(2, 3)), c.between(5, 19), c.between(5, 19)};
  if (GetParam() == 2) image = {image[0], 150};
  EXPECT_TRUE(c.check(grouped_conv(c, type, image, all[GetParam()], c.between(1, 2)), type, 3));
}

TEST_F(Hopper, ANaNStaysInItsGroup) {
  Case c(20);
  c.only = "patches by 32 w4";
  const Value y = grouped_conv(c, DType::f16, {9, 14, 14}, {3, 24, 24});
  // The second group's first channel, which shares a row of 64 bytes with the first group's.
  const double nan = std::numeric_limits<double>::quiet_NaN();
  copy(Tensor::from_doubles(DType::f16, {1}, {&nan, 1}), c.inputs[0].strided({1}, {1}, 24));
  EXPECT_TRUE(c.check(y, DType::f16));
}

TEST(HopperWithoutADevice, GroupsCompileInEachArrangement) {
  for (const char* name : {"by 32 w4b1", "in lines", "across images"}) {
    Case c(21);
    c.only = name;
    expect_compiles(c, {grouped_conv(c, DType::f16, {32, 14, 14}, {24, 24, 24})}, {"hopper_patches"});
  }
}

}  // namespace
}  // namespace ingot::testing::hopper
