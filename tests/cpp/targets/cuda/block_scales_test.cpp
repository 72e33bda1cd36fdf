// fp8 GEMMs with a scale for each block of both operands.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "support/encoded_weights.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

constexpr std::int64_t n = 1120;
constexpr std::int64_t k = 1024;

/// Each block is fp8 codes, one of them the largest, times its own power of two. So rounding loses nothing.
Tensor rows_of_codes(DType type, std::int64_t m) {
  std::vector<double> values = random_tensor(DType::f8e4m3fn, {m, k}, 1, 60).to_doubles();
  for (std::int64_t i = 0; i < m * k; ++i) {
    const std::int64_t block = i / 128;
    const double code = block % 11 == 0 ? 0 : i % 128 == block % 128 ? -448 : values[i];
    values[i] = std::ldexp(code, -static_cast<int>(block * 5 % 7) - 6);
  }
  return Tensor::from_doubles(type, {m, k}, values);
}

std::shared_ptr<Graph> product(DType type, std::int64_t m, DType scale, bool rounds = true) {
  const auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  const WeightEncoding encoding = {
      .code = DType::f8e4m3fn, .scale = scale, .group_k = 128, .group_n = 128, .rounds_activations = rounds};
  std::vector<Value> operands = {graph->add_input({type, {m, k}}, "x")};
  for (const Tensor& tensor : random_encoded_weights(encoding, {k, n}, 2))
    operands.push_back(b.constant(tensor));
  const Value y = b.emit(op::MatMul{DType::f32, encoding}, operands);
  graph->set_outputs({b.add(y, b.constant(random_tensor(DType::f32, {n}, 3)))});
  graph->tidy();
  return graph;
}

bool is_block_scaled(const gpu::Candidate& candidate) { return candidate.name.ends_with("scaled by blocks"); }

TEST(HopperBlockScales, AgreeWithRefInEveryTiling) {
  if (!has_hopper()) GTEST_SKIP();
  for (const DType type : {DType::f16, DType::bf16}) {
    const std::int64_t m = type == DType::f16 ? 131 : 2100;
    std::vector<std::string> tried;
    EXPECT_TRUE(check_against_ref(product(type, m, type == DType::f16 ? DType::f32 : type),
                                  options_for("cuda"), {rows_of_codes(type, m)}, {}, 1e-3,
                                  {.every_candidate = true, .filter = is_block_scaled, .tried = &tried}));
    EXPECT_GE(tried.size(), 4U);
  }
}

TEST(HopperBlockScales, CompileOnlyWhereActivationsMayBeRounded) {
  bool is_offered = false;
  const gpu::SettingsOverride choose([&](gpu::Settings& settings) {
    settings.choose = [&](const Step&, std::span<const gpu::Candidate> candidates) {
      const auto found = std::ranges::find_if(candidates, is_block_scaled);
      is_offered = found != candidates.end();
      return static_cast<int>((found - candidates.begin()) % std::ssize(candidates));
    };
  });
  const auto offers = [&](std::int64_t m, bool rounds) {
    Counters counters;
    open_gpu_target(options_for("cuda:sm_90"), counters)
        ->compile(product(DType::bf16, m, DType::f32, rounds));
    return is_offered;
  };
  EXPECT_TRUE(offers(4096, true));
  EXPECT_FALSE(offers(4096, false));
  EXPECT_FALSE(offers(128, true));
}

}  // namespace
}  // namespace ingot::testing
