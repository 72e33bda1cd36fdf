// AMD's matrix instructions, as the simulator models them. INGOT_TEST_TARGETS=sim:gfx942 runs every other
// test on one of these chips too.
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "ingot/error.h"
#include "support/encoded_weights.h"
#include "support/tensors.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/matrix/cases.h"
#include "targets/gpu/self_test.h"
#include "targets/hip/hip_driver.h"

namespace ingot::testing {
namespace {

constexpr const char* why_skipped = "slow: set INGOT_TEST_SLOW to run it";
bool is_slow() { return std::getenv("INGOT_TEST_SLOW") != nullptr; }

class OnAmd : public ::testing::TestWithParam<const char*> {
 protected:
  static bool is_left_out() {
    const std::set<std::string> in_every_run = {"sim:gfx942", "sim:gfx950", "sim:gfx1102"};
    return !is_slow() && !in_every_run.contains(GetParam());
  }

  static void expect_candidate_agrees(const Case& c, const std::string& part, double tolerance) {
    std::vector<std::string> tried;
    const auto has_part = [&](const gpu::Candidate& one) { return one.name.find(part) != std::string::npos; };
    EXPECT_TRUE(check_against_ref(c.graph, options_for(GetParam()), c.inputs, {}, tolerance,
                                  {.filter = has_part, .tried = &tried}));
    EXPECT_FALSE(tried.empty()) << part;
  }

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
  if (is_left_out()) GTEST_SKIP() << why_skipped;
  gpu::force_wide_indices = true;
  expect_self_test_passes(gpu::Coverage::instructions);
  gpu::force_wide_indices = false;
}

TEST_P(OnAmd, TheLargestTileLeavesInRounds) {
  if (is_left_out()) GTEST_SKIP() << why_skipped;
  Case c(0);
  const Value product = c.b.matmul(c.input(DType::f16, {330, 136}), c.constant(DType::f16, {136, 200}));
  c.finish(c.b.add(product, c.input(DType::f16, {330, 200})));
  expect_candidate_agrees(c, std::string(GetParam()).starts_with("sim:gfx9") ? "256x256x" : "128x128x", 1e-3);
}

TEST_P(OnAmd, LargeAttentionTilesAgreeWithRef) {
  if (is_left_out()) GTEST_SKIP() << why_skipped;
  Case c(0);
  const Value keys = c.input(DType::f16, {1, 1, 150, 64});
  c.finish(c.b.emit(op::Attention{.scale = 0.25, .causal_offset = 80},
                    {c.input(DType::f16, {1, 2, 70, 64}), keys, c.input(DType::f16, {1, 1, 150, 40})}));
  expect_candidate_agrees(c, "128x64", 1e-3);
}

TEST_P(OnAmd, AFewRowsByCodesAgreeWithRef) {
  if (is_left_out()) GTEST_SKIP() << why_skipped;
  // On CDNA a step has four groups of the first, and two of the second. K ends within a step.
  const std::pair<DType, WeightEncoding> kinds[] = {
      {DType::f16, {.code = DType::u4, .scale = DType::f16, .has_zeros = true}},
      {DType::bf16, {.code = DType::f4e2m1, .scale = DType::f8e8m0, .group_k = 64}}};
  for (const auto& [type, encoding] : kinds) {
    Case c(0);
    std::vector<Value> operands = {c.input(type, {11, 608})};
    for (const Tensor& part : random_encoded_weights(encoding, {608, 37}, 0))
      operands.push_back(c.b.constant(part));
    c.finish(c.b.emit(op::MatMul{DType::f32, encoding}, operands));
    expect_candidate_agrees(c, "MMA GEMV", 1e-4);
  }
}

TEST_P(OnAmd, WavesInPingPongTakeEveryLayout) {
  if (!std::string(GetParam()).starts_with("sim:gfx9")) GTEST_SKIP() << "only CDNA has them";
  if (!is_slow()) GTEST_SKIP() << why_skipped;
  for (const std::string tile : {"256x256x", "256x128x"}) {
    const auto check = [&](const Case& c, double tolerance) {
      const auto filter = [&](const gpu::Candidate& one) {
        return one.name.find(tile) != std::string::npos && one.name.ends_with("ping-pong");
      };
      std::vector<std::string> tried;
      EXPECT_TRUE(check_against_ref(c.graph, options_for(GetParam()), c.inputs, {}, tolerance,
                                    {.filter = filter, .tried = &tried}));
      EXPECT_FALSE(tried.empty()) << tile;
    };
    if (tile == "256x128x" && GetParam() != std::string("sim:gfx950")) continue;
    Case across(0);
    across.finish(across.b.matmul(across.laid_out(DType::bf16, {264, 200}, {1, 0}),
                                  across.laid_out(DType::bf16, {200, 72}, {1, 0}), DType::f32));
    check(across, 1e-5);
    Case bytes(0);
    bytes.finish(bytes.b.matmul(bytes.input(DType::i8, {40, 48}), bytes.laid_out(DType::i8, {48, 72}, {1, 0}),
                                DType::i32));
    check(bytes, 0);
    Case conv(0);
    const op::Conv padded{.window = {{3, 1, 1, 1, 9}, {3, 1, 1, 1, 9}}};
    conv.finish(conv.b.emit(padded, {conv.channels_last(DType::f16, {2, 24, 9, 9}),
                                     conv.constant(DType::f16, {40, 24, 3, 3})}),
                1);
    check(conv, 1e-3);
  }
}

TEST_P(OnAmd, TheWholeSelfTestPasses) {
  if (!is_slow()) GTEST_SKIP() << why_skipped;
  expect_self_test_passes(gpu::Coverage::everything);
}

TEST_P(OnAmd, ACholeskyInverseOnTheMatrixCoresAgreesWithRef) {
  if (!is_slow()) GTEST_SKIP() << why_skipped;
  constexpr std::int64_t order = 270;
  const Tensor matrix = random_tensor(DType::f32, {order, order}, 0);
  for (std::int64_t i = 0; i < order; ++i) matrix.data_as<float>()[i * (order + 1)] = 60;
  Case c(0);
  const Value factor =
      c.b.emit(op::Cholesky{}, {c.input(matrix.reshaped({1, order, order}), {1, order, order})});
  c.finish(c.b.emit(op::CholeskyInverse{}, {factor}));
  std::vector<std::string> tried;
  const auto splits = [](const gpu::Candidate& candidate) { return candidate.name == "blocked, split"; };
  EXPECT_TRUE(check_against_ref(c.graph, options_for(GetParam()), c.inputs, {}, 3e-6,
                                {.filter = splits, .tried = &tried}));
  EXPECT_EQ(tried.size(), 2);
}

INSTANTIATE_TEST_SUITE_P(Simulated, OnAmd,
                         ::testing::Values("sim:gfx908", "sim:gfx90a", "sim:gfx942", "sim:gfx950",
                                           "sim:gfx1102", "sim:gfx1201"));

TEST(Dies, EveryTileIsComputedWhateverTheNumberOfBlocks) {
  for (const std::int64_t batches : {3, 21, 256 + 13}) {
    Case c(0);
    c.finish(c.b.matmul(c.input(DType::f16, {batches, 8, 8}), c.input(DType::f16, {batches, 8, 8})));
    const auto is_small = [](const gpu::Candidate& one) { return one.name.starts_with("portable 32x32x"); };
    std::vector<std::string> tried;
    EXPECT_TRUE(check_against_ref(c.graph, options_for("sim:gfx950"), c.inputs, {}, 1e-3,
                                  {.filter = is_small, .tried = &tried}));
    EXPECT_FALSE(tried.empty());
  }
}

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

TEST(Hip, AGridOfTooManyThreadsIsRefused) {
  void* parameter = nullptr;
  EXPECT_THROW(hip::describe_start({.grid = {1U << 24, 1, 1}, .threads = 256}, parameter), UnsupportedError);
}

}  // namespace
}  // namespace ingot::testing
