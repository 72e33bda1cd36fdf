#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "support/masked_attention.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

/// Checks one in `every` of the tilings.
void check(const MaskedAttention& made, int every) {
  if (!has_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  const auto is_chosen = [every](const gpu::Candidate& candidate) {
    return candidate.family == KernelFamily::native &&
           (std::hash<std::string>()(candidate.name) % every == 0 ||
            candidate.name.starts_with("hopper 128x1"));
  };
  std::vector<std::string> tried;
  const double tolerance = made.inputs[0].dtype() == DType::bf16 ? 1e-2 : 1.5e-3;
  EXPECT_TRUE(check_against(made.expected, made.graph, options_for("cuda"), made.inputs, {}, tolerance,
                            {.every_candidate = true, .filter = is_chosen, .tried = &tried}));
  EXPECT_FALSE(tried.empty());
}

class HopperMasks : public ::testing::TestWithParam<Masking> {};

TEST_P(HopperMasks, EveryTiling) {
  constexpr std::array head_dims = {64, 40, 32, 80, 24};
  check(MaskedAttention(GetParam(), LastKey::ordinary, head_dims[static_cast<std::size_t>(GetParam()) % 5]),
        1);
}

TEST_P(HopperMasks, AHiddenKeyThatCountsIsNotSkipped) {
  check(MaskedAttention(GetParam(), LastKey::nan, 64, DType::bf16), 1000);
  check(MaskedAttention(GetParam(), LastKey::outweighs_fill, 64), 1000);
}

INSTANTIATE_TEST_SUITE_P(Each, HopperMasks, ::testing::ValuesIn(all_maskings()),
                         ::testing::PrintToStringParamName());

TEST(HopperHeads, OfUpTo512Elements) {
  for (const std::int64_t head_dim : {160, 328, 512})
    check(MaskedAttention(Masking::window, LastKey::ordinary, head_dim), 1);
}

TEST(HopperSoftmax, FollowsScoresThatRiseSlowlySteeplyOrAtOnce) {
  if (!has_hopper()) GTEST_SKIP() << "needs a Hopper GPU";
  // Enough tiles that some blocks take several. A key's first element sets its score.
  const Extents shape = {7, 8, 700, 16};
  std::vector<double> queries = random_tensor(DType::f16, shape, 1).to_doubles();
  std::vector<double> keys = random_tensor(DType::f16, shape, 2).to_doubles();
  for (std::size_t row = 0; row < keys.size() / 16; ++row) {
    const auto key = static_cast<double>(row % 700);
    const std::array scores = {0.02 * key,
                               0.07 * key,
                               0.5 * key,
                               key == 300 ? 9.5 : 0,
                               key > 450 ? 200.0 : 0,
                               key < 200 ? -2000.0 : 0,
                               -0.3 * key};
    keys[16 * row] = scores[row / 700 % scores.size()];
    queries[16 * row] = row % 5 == 0 ? 0 : 4;
  }
  const std::vector<Tensor> inputs = {Tensor::from_doubles(DType::f16, shape, queries),
                                      Tensor::from_doubles(DType::f16, shape, keys),
                                      random_tensor(DType::f16, shape, 3)};
  const auto graph = std::make_shared<Graph>();
  std::vector<Value> operands;
  for (const Tensor& input : inputs)
    operands.push_back(graph->add_input({input.dtype(), to_shape(shape)}, "x"));
  Builder b(*graph);
  graph->set_outputs(
      {b.emit(op::Attention{.scale = 0.25}, operands),
       b.emit(op::Attention{.scale = 0.25, .causal_offset = -70, .zero_masked_rows = true}, operands)});
  graph->tidy();
  const auto is_native = [](const gpu::Candidate& candidate) {
    return candidate.family == KernelFamily::native;
  };
  EXPECT_TRUE(check_against_ref(graph, options_for("cuda"), inputs, {}, 1e-3,
                                {.every_candidate = true, .filter = is_native}));
}

TEST(HopperWithoutADevice, SplitMasksCompile) {
  // A chosen candidate that does not compile is an error, where it would otherwise be dropped.
  const gpu::SettingsOverride choose_or_fail([](gpu::Settings& settings) {
    settings.choose = [](const Step& step, std::span<const gpu::Candidate> candidates) {
      EXPECT_TRUE(!step.op || candidates[0].family == KernelFamily::native);
      return 0;
    };
  });
  Options options = options_for("cuda:sm_90");
  options.kernels = {KernelFamily::native};
  for (const Masking masking : {Masking::chosen_bias, Masking::small_grid, Masking::capped_with_sinks,
                                Masking::causal_table, Masking::score_function}) {
    Counters counters;
    EXPECT_NO_THROW(open_gpu_target(options, counters)->compile(MaskedAttention(masking).graph));
  }
}

}  // namespace
}  // namespace ingot::testing
