// AMD's matrix instructions, as the simulator models them. INGOT_TEST_TARGETS=sim:gfx942 runs every other
// test on one of these chips too.
#include "gpu_matrix/cases.h"
#include "targets/gpu/kernel_writer.h"
#include "targets/gpu/self_test.h"

namespace ingot::testing {
namespace {

class OnAmd : public ::testing::TestWithParam<const char*> {
 protected:
  void expect_self_test_passes(gpu::Coverage coverage) {
    const Options options = options_for(GetParam());
    Counters counters;
    const auto device =
        std::static_pointer_cast<gpu::GpuDevice>(open_gpu_target(options, counters)->device());
    const std::vector<gpu::Check> checks = gpu::run_self_test(device, coverage);
    EXPECT_GE(checks.size(), 5);
    for (const gpu::Check& check : checks) EXPECT_EQ(check.failure, "") << check.name;
  }
};

TEST_P(OnAmd, EveryInstructionAgreesWithRefInWideKernels) {
  gpu::force_wide_indices = true;
  expect_self_test_passes(gpu::Coverage::instructions);
  gpu::force_wide_indices = false;
}

TEST_P(OnAmd, TheWholeSelfTestPasses) {
  if (std::getenv("INGOT_TEST_SLOW") == nullptr) GTEST_SKIP() << "slow: set INGOT_TEST_SLOW to run it";
  expect_self_test_passes(gpu::Coverage::everything);
}

INSTANTIATE_TEST_SUITE_P(Simulated, OnAmd,
                         ::testing::Values("sim:gfx90a", "sim:gfx942", "sim:gfx950", "sim:gfx1102",
                                           "sim:gfx1201"));

TEST(Fnuz, TheInstructionsReadEveryCodeAsRefDoes) {
  for (const DType type : {DType::f8e4m3fnuz, DType::f8e5m2fnuz}) {
    // One code to a row, so that each result is one exact product.
    const Tensor codes = Tensor::zeros(type, {256, 16});
    for (int code = 0; code < 256; ++code) codes.data_as<std::uint8_t>()[code * 16 + code % 16] = code;
    Case c(0);
    c.finish(c.b.matmul(c.input(codes, {256, 16}), c.b.constant(codes.transposed(std::array{1, 0}).dense()),
                        DType::f32));
    EXPECT_TRUE(check_against_ref(c.graph, options_for("sim:gfx942"), c.inputs, {}, 0));
  }
}

}  // namespace
}  // namespace ingot::testing
