#include "runtime/host_allocator.h"

#include <gtest/gtest.h>

#include <cstdint>

namespace ingot::runtime {
namespace {

// Blocks this large come from the system as zeros, so a mark in one shows that it was used before.
constexpr std::int64_t large = 8 << 20;

Tensor marked(const Recycler& recycler, std::int64_t bytes) {
  Tensor tensor = recycler.allocate(DType::u8, {bytes});
  *tensor.data_as<std::uint8_t>() = 7;
  return tensor;
}

bool is_reused(const Tensor& tensor) { return *tensor.data_as<std::uint8_t>() == 7; }

TEST(Recycler, ReusesABlockOnlyOnceEveryViewOfItIsGone) {
  const Recycler recycler;
  Tensor view = marked(recycler, large).strided({1}, {1});
  const Tensor second = recycler.allocate(DType::u8, {large});
  EXPECT_FALSE(is_reused(second));
  view = {};
  const Tensor third = recycler.allocate(DType::f32, {4, large / 16});
  EXPECT_TRUE(is_reused(third));
  EXPECT_FALSE(is_reused(recycler.allocate(DType::u8, {large})));
}

TEST(Recycler, FreesIdleBlocksBeforeItTakesMore) {
  const Recycler recycler;
  marked(recycler, large);
  const Tensor other = recycler.allocate(DType::u8, {large + 1});
  EXPECT_FALSE(is_reused(recycler.allocate(DType::u8, {large})));
}

TEST(Recycler, KeepsNoHugeBlock) {
  const Recycler recycler;
  marked(recycler, 64 * large);
  EXPECT_FALSE(is_reused(recycler.allocate(DType::u8, {64 * large})));
}

TEST(Recycler, TensorsOutliveIt) {
  const Tensor tensor = marked(Recycler(), large);
  EXPECT_EQ(*tensor.data_as<std::uint8_t>(), 7);
}

}  // namespace
}  // namespace ingot::runtime
