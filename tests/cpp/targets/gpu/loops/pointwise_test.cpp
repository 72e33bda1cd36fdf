#include "base/check.h"
#include "support/tensors.h"
#include "targets/gpu/loops/case.h"

namespace ingot::testing {
namespace {

std::string message_of_fault(Case& c) {
  try {
    c.run();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no fault";
}

/// A bias, a residual of another type and a ReLU.
void add_mixed_arithmetic(Case& c, const Dim& rows, const Dim& columns) {
  const Value x = c.b.mul(c.input(DType::f16, {rows, columns}), c.input(DType::f16, {rows, 1}));
  const Value sum = c.b.add(c.b.cast(x, DType::f32), c.input(DType::f32, {columns}));
  c.output(c.b.max(c.b.cast(sum, DType::f16), 0.0));
}

TEST(Pointwise, MixesTypesAndBroadcasts) {
  Case c;
  for (const std::int64_t columns : {3, 6, 37, 64}) add_mixed_arithmetic(c, 40, columns);
  c.output(c.b.add(c.input(DType::f32, {}), 1.0));
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Pointwise, TakesSeveralTilesToAThread) {
  Case c;
  const Value x = c.input(DType::i8, {c.symbol(1 << 24, 4099)});
  c.output(c.b.add(x, c.b.cast(c.b.iota(x.shape(), 0), DType::i8)));
  EXPECT_TRUE(c.agrees_on_one_target(0));
  EXPECT_TRUE(c.tried("x8"));
}

TEST(Pointwise, ServesOtherSizesThanItsSamples) {
  Case c;
  const Dim rows = c.symbol(16, 45);
  const Dim columns = c.symbol(8, 13);
  add_mixed_arithmetic(c, rows, columns);
  add_mixed_arithmetic(c, rows, columns * 8);
  c.output(c.b.transpose(c.input(DType::f16, {3, rows, columns}), {0, 2, 1}));
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Pointwise, ReadsMisalignedAndSteppedSlices) {
  Case c;
  const Value x = c.input(DType::f16, {6, 72});
  const Value shifted = c.b.add(c.b.slice(x, 1, 1, 32), c.b.slice(x, 1, 4, 32));
  c.output(c.b.sub(shifted, c.b.mul(c.b.slice(x, 1, 71, 32, -1), c.b.slice(x, 1, 0, 32, 2))));
  c.output(c.b.concat({c.input(DType::f16, {6, 3}), c.b.slice(x, 1, 8, 16), c.b.slice(x, 1, 2, 13)}, 1));
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Pointwise, TransposesThroughRegisters) {
  Case c;
  for (const Shape& shape : {Shape{2, 200, 136}, {2, 49, 85}, {3, 64, 3}, {2, 3, 64}, {1, 34, 16}}) {
    c.output(c.b.cast(c.b.transpose(c.input(DType::f16, shape), {0, 2, 1}), DType::f32));
  }
  c.output(c.b.transpose(c.input(DType::u8, {5, 16, 6, 40}), {3, 2, 0, 1}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

/// An image's planes become 16 channels of half as many rows and columns.
void add_space_to_depth(Case& c, std::int64_t border) {
  const Value image = c.b.cast(c.input(DType::f32, {2, 3, 12, 20}), DType::f16);
  const op::Pad pad{{0, 0, border, border}, {0, 1, border, border}};
  const Value padded = c.b.emit(pad, {image, c.b.scalar(DType::f16, 0)});
  c.output(c.b.transpose(c.b.reshape(padded, {2, 4, 6 + border, 2, 10 + border, 2}), {0, 2, 4, 3, 5, 1}));
}

TEST(Pointwise, GuardsTheLoadsOfPadding) {
  Case c;
  add_space_to_depth(c, 0);
  add_space_to_depth(c, 3);
  c.output(c.b.emit(op::Pad{{2, 0}, {1, 0}}, {c.input(DType::f16, {5, 16}), c.b.scalar(DType::f16, -2)}));
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

void add_gathers(Case& c) {
  const Value table = c.b.constant(random_tensor(DType::f16, {9, 24}, 1));
  c.output(c.b.gather(table, c.b.checked_index(c.input(DType::i32, {5, 7}, 2), 9), 0));
  c.output(c.b.gather(c.input(DType::f32, {6, 10}), c.indices({12}, 10), 1));
  c.output(c.b.gather(c.b.slice(c.input(DType::f16, {9, 20}), 1, 0, 16), c.indices({11}, 9), 0));
}

TEST(Pointwise, Gathers) {
  Case c;
  add_gathers(c);
  EXPECT_TRUE(c.agrees_on_one_target(0));
}

TEST(Pointwise, IndexesWith64Bits) {
  const WideIndices wide;
  Case c;
  add_mixed_arithmetic(c, c.symbol(8, 21), 24);
  add_space_to_depth(c, 3);
  c.output(c.b.transpose(c.input(DType::f16, {2, 49, 85}), {0, 2, 1}));
  EXPECT_TRUE(c.agrees_on_one_target(half_tolerance));
}

TEST(Pointwise, ABadIndexIsAFaultThatNamesItsNode) {
  for (const std::int64_t bad : {std::int64_t{4}, std::int64_t{-5}, std::int64_t{1} << 40}) {
    Case c;
    c.b.set_origin(std::make_shared<std::string>("lookup"));
    const std::vector<std::int64_t> indices = {0, -4, bad};
    const Value checked = c.b.checked_index(c.input(Tensor::from_integers(DType::i64, {3}, indices)), 4);
    c.output(c.b.gather(c.input(DType::f32, {4, 8}), checked, 0));
    EXPECT_NE(message_of_fault(c).find("node 'lookup': an index is out of range"), std::string::npos) << bad;
  }
}

TEST(Pointwise, DividingAnIntegerByZeroIsAFault) {
  for (const Fn fn : {Fn::div, Fn::rem}) {
    Case c;
    c.b.set_origin(std::make_shared<std::string>("share"));
    c.output(c.b.map(fn, c.input(DType::i32, {6}), c.input(Tensor::zeros(DType::i32, {6}))));
    EXPECT_NE(message_of_fault(c).find("node 'share': integer division by zero"), std::string::npos);
  }
}

}  // namespace
}  // namespace ingot::testing
