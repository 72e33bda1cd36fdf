#include <numeric>

#include "fixtures.h"
#include "targets/gpu/device/weight_upload.h"

namespace ingot::testing {
namespace {

class GpuMemory : public ::testing::Test {
 protected:
  Tensor uploaded(const Tensor& tensor) {
    Tensor there = device_.allocate(tensor.dtype(), tensor.shape(), Memory::device, 0);
    copy(tensor, there);
    return there;
  }

  Counters counters_;
  std::unique_ptr<Target> target_ = open_gpu_target(options_for(first_gpu_target()), counters_);
  gpu::GpuDevice& device_ = static_cast<gpu::GpuDevice&>(*target_->device());
};

TEST_F(GpuMemory, CopiesTakeAnyStridesOnEitherSide) {
  struct Window {
    Extents shape;
    Extents strides;
    std::int64_t offset;
  };
  const std::vector<Window> windows = {{{7, 5}, {1, 9}, 3}, {{4, 6}, {-12, 2}, 41}, {{3, 8}, {16, 1}, 8}};
  for (const DType dtype : {DType::u8, DType::f32}) {
    for (const auto& [shape, strides, offset] : windows) {
      const Tensor whole = random_tensor(dtype, {64}, 1, 20);
      const Tensor there = uploaded(whole);
      const Tensor window = there.strided(shape, strides, offset);
      EXPECT_TRUE(same_bits({window.to_host()}, {whole.strided(shape, strides, offset).dense()}))
          << to_string(strides);

      const Tensor replacement =
          random_tensor(dtype, {shape[1], shape[0]}, 2, 20).transposed(std::array{1, 0});
      copy(replacement, window);
      copy(replacement, whole.strided(shape, strides, offset));
      EXPECT_TRUE(same_bits({there.to_host()}, {whole})) << to_string(strides);
    }
  }
}

TEST_F(GpuMemory, ARepeatedAxisIsCopiedOut) {
  const Tensor row = random_tensor(DType::f32, {5}, 1);
  EXPECT_TRUE(
      same_bits({uploaded(row).strided({3, 5}, {0, 1}).to_host()}, {row.strided({3, 5}, {0, 1}).dense()}));
}

TEST_F(GpuMemory, LargeTransfersGoThroughSeveralWindows) {
  const Tensor large = Tensor::empty(DType::i32, {1201, 2003});
  std::iota(large.data_as<int>(), large.data_as<int>() + large.elements(), 0);
  for (const Tensor& tensor : {large, large.transposed(std::array{1, 0})}) {
    EXPECT_TRUE(same_bits({uploaded(tensor).to_host()}, {tensor}));
  }
}

TEST_F(GpuMemory, RunningOutIsAnErrorThatLeavesTheDeviceUsable) {
  EXPECT_CONTAINS(message_of<OutOfMemoryError>(
                      [&] { device_.allocate(DType::u8, {std::int64_t{1} << 42}, Memory::device, 0); }),
                  "4398046511104 bytes");
  const Tensor values = random_tensor(DType::f32, {100}, 1);
  EXPECT_TRUE(same_bits({uploaded(values).to_host()}, {values}));
}

TEST_F(GpuMemory, FreedBlocksAreReusedOnlyOnTheirOwnStream) {
  gpu::GpuDevice& device = device_;
  if (device.platform() == "sim")
    GTEST_SKIP() << "the simulator recycles nothing, so that stale pointers show";
  const gpu::OwnedStream other(device.driver());
  const void* first = device.allocate(DType::f32, {70001}, Memory::device, 0).data();
  EXPECT_NE(device.allocate(DType::f32, {70001}, Memory::device, other).data(), first);
  EXPECT_EQ(device.allocate(DType::f32, {70003}, Memory::device, 0).data(), first);
}

TEST_F(GpuMemory, WeightsArriveDenseAndAreSharedByContent) {
  // Large enough to be cut into pieces, and to fill more than one window of staging.
  const Tensor large = random_tensor(DType::u8, {3, 1001, 3001}, 1, 50).transposed(std::array{0, 2, 1});
  const std::vector<Tensor> tensors = {random_tensor(DType::f16, {7}, 2), large,
                                       random_tensor(DType::f16, {7}, 2), random_tensor(DType::f16, {7}, 3)};
  const std::vector<Weight> weights(tensors.begin(), tensors.end());
  const std::vector<gpu::Allocation> copies = gpu::resident_weights(device_, weights, false);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor there(tensors[i].dtype(), tensors[i].shape(), {}, copies[i].get(), copies[i], Memory::device,
                       target_->device());
    EXPECT_TRUE(same_bits({there.to_host()}, {tensors[i].dense()})) << "tensor " << i;
  }
  EXPECT_EQ(copies[0], copies[2]);
  const Weight again = random_tensor(DType::f16, {7}, 3);
  EXPECT_EQ(gpu::resident_weights(device_, {&again, 1}, false).at(0), copies[3]);
}

}  // namespace
}  // namespace ingot::testing
