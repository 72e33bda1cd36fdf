#include "runtime/host_allocator.h"

#include <gtest/gtest.h>

#include <cstdint>

namespace ingot::runtime {
namespace {

// Blocks this large come from the system as zeros, so a mark in one shows that it was used before.
constexpr std::int64_t large = 8 << 20;

Tensor marked(const CachingHostAllocator& allocator, std::int64_t bytes) {
  Tensor tensor = allocator.allocate(DType::u8, {bytes});
  *tensor.data_as<std::uint8_t>() = 7;
  return tensor;
}

bool is_reused(const Tensor& tensor) { return *tensor.data_as<std::uint8_t>() == 7; }

TEST(CachingHostAllocator, ReusesABlockOnlyOnceEveryViewOfItIsGone) {
  const CachingHostAllocator allocator;
  Tensor view = marked(allocator, large).strided({1}, {1});
  const Tensor second = allocator.allocate(DType::u8, {large});
  EXPECT_FALSE(is_reused(second));
  view = {};
  const Tensor third = allocator.allocate(DType::f32, {4, large / 16});
  EXPECT_TRUE(is_reused(third));
  EXPECT_FALSE(is_reused(allocator.allocate(DType::u8, {large})));
}

TEST(CachingHostAllocator, FreesIdleBlocksBeforeItTakesMore) {
  const CachingHostAllocator allocator;
  marked(allocator, large);
  const Tensor other = allocator.allocate(DType::u8, {large + 1});
  EXPECT_FALSE(is_reused(allocator.allocate(DType::u8, {large})));
}

TEST(CachingHostAllocator, KeepsNoHugeBlock) {
  const CachingHostAllocator allocator;
  marked(allocator, 64 * large);
  EXPECT_FALSE(is_reused(allocator.allocate(DType::u8, {64 * large})));
}

TEST(CachingHostAllocator, TensorsOutliveIt) {
  const Tensor tensor = marked(CachingHostAllocator(), large);
  EXPECT_EQ(*tensor.data_as<std::uint8_t>(), 7);
}

}  // namespace
}  // namespace ingot::runtime
