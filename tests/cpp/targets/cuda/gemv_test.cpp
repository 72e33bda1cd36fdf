// Hopper's kernel for few rows, with each kind of weights.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "ir/builder.h"
#include "ir/matmul.h"
#include "schedule/epilogue_extras.h"
#include "support/encoded_weights.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {
namespace {

using enum DType;

constexpr WeightEncoding int4 = {.code = u4, .scale = bf16, .group_k = 128, .has_zeros = true};

struct Product {
  DType type = f16;
  std::optional<WeightEncoding> encoding;
  std::int64_t m = 1;
  std::int64_t n = 64;
  std::int64_t k = 64;
  /// For a GroupedMatMul, whose rows have two slots.
  std::int64_t matrices = 0;
  bool is_gated = false;
  bool has_nan = false;
};

struct Built {
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  std::vector<Tensor> inputs;
};

Built build(const Product& p) {
  Built built;
  Builder b(*built.graph);
  const auto input = [&](const Tensor& value) {
    built.inputs.push_back(value);
    return built.graph->add_input({value.dtype(), to_shape(value.shape())}, "x");
  };
  const auto noise = [&](const Extents& shape) { return random_tensor(p.type, shape, built.inputs.size()); };
  const bool is_grouped = p.matrices > 0;
  const Extents shape = is_grouped ? Extents{p.matrices, p.k, p.n} : Extents{p.k, p.n};
  std::vector<Value> operands = {
      is_grouped ? b.broadcast(input(noise({p.m, p.is_gated ? 1 : 2, p.k})), {p.m, 2, p.k})
                 : input(noise({p.m, p.k}))};
  const std::vector<Tensor> weights =
      p.encoding ? random_encoded_weights(*p.encoding, shape, 1) : std::vector{noise(shape)};
  if (p.has_nan) weights[0].data_as<std::uint8_t>()[3 * p.k + 77] = 0xff;
  for (const Tensor& tensor : weights) operands.push_back(b.constant(tensor));
  if (is_grouped) operands.push_back(input(random_indices({p.m, 2}, p.matrices, 2)));
  Value y =
      b.emit(is_grouped ? Op(op::GroupedMatMul{f32, p.encoding}) : Op(op::MatMul{f32, p.encoding}), operands);
  const auto lane = [&](int which) { return b.slice(y, y.rank() - 1, which, p.n / 2, 2); };
  if (p.is_gated) y = b.mul(b.map(Fn::abs, lane(0)), lane(1));
  built.graph->set_outputs({b.add(b.cast(y, p.type), input(noise(samples(y.shape()))))});
  built.graph->tidy();
  return built;
}

std::vector<Product> products() {
  constexpr WeightEncoding rounding = {.code = f8e4m3fn, .group_k = 1040, .rounds_activations = true};
  const auto by_column = [](DType code, std::int64_t k) {
    return WeightEncoding{.code = code, .group_k = k};
  };
  std::vector<Product> all = {
      {bf16, int4, 1, 300, 2304},
      {bf16, int4, 31, 520, 1056, 0, true},
      {bf16, std::nullopt, 5, 130, 1000, 6, true},
      {bf16, by_column(f8e4m3fn, 1040), 7, 201, 1040, 0, false, true},
      {f16, WeightEncoding{.code = f8e4m3fn, .group_k = 128, .group_n = 128}, 40, 260, 640},
      {bf16, by_column(i8, 528), 300, 262, 528},
      {f16, std::nullopt, 3, 77, 1096},
      {bf16, rounding, 21, 334, 1040, 0, true, true},
      {bf16, rounding, 32, 201, 1040},
      {bf16, std::nullopt, 30, 520, 520, 0, true},
      {f16, by_column(f8e4m3fn, 256), 12, 64, 256, 0, false, true},
      {bf16, WeightEncoding{.code = f4e2m1, .scale = f8e8m0}, 150, 140, 576, 3},
      {bf16, int4, 9, 200, 768, 20},
      {bf16, WeightEncoding{.code = u4, .scale = f16, .group_k = 64, .zero = 8}, 2, 90, 576},
      {f16, WeightEncoding{.code = i4, .scale = f32, .group_k = 512}, 20, 90, 1536},
      {bf16, WeightEncoding{.code = u8, .scale = f32, .group_k = 512, .zero = 128}, 4, 70, 512},
      {bf16, WeightEncoding{.code = i8, .scale = f32, .group_k = 512, .has_zeros = true}, 4, 70, 512}};
  std::int64_t turn = 0;
  for (const DType type : {f16, bf16}) {
    for (const DType code : {u4, i4, f4e2m1, u8, i8, f8e4m3fn}) {
      const WeightEncoding encoding = {
          .code = code, .scale = type, .group_k = 32 << turn % 4, .has_zeros = turn % 5 < 3};
      all.push_back({type, encoding, 1 + turn * 7 % 37, 150, 1184});
      ++turn;
    }
  }
  return all;
}

bool is_gemv(const gpu::Candidate& candidate) { return candidate.name.starts_with("hopper GEMV"); }

TEST(HopperGemv, AgreesWithRef) {
  if (!has_hopper()) GTEST_SKIP();
  const std::vector<Product> all = products();
  parallel_for(std::ssize(all), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const auto [graph, inputs] = build(all[i]);
      std::vector<std::string> tried;
      EXPECT_TRUE(check_against_ref(graph, options_for("cuda"), inputs, {}, all[i].type == bf16 ? 8e-3 : 1e-3,
                                    {.every_candidate = true, .filter = is_gemv, .tried = &tried}))
          << "product " << i;
      EXPECT_FALSE(tried.empty()) << "product " << i;
    }
  });
}

// A float32 result shows what bfloat16 would hide. Rounding the rows to one fp8 would miss by 3%.
TEST(HopperGemv, PlanesKeepTheBitsOfRowsOfAnyScale) {
  if (!has_hopper()) GTEST_SKIP();
  constexpr WeightEncoding fp8 = {.code = f8e4m3fn, .group_k = 1024, .rounds_activations = true};
  for (const double scale : {1e-30, 1.0, 1e30}) {
    const auto graph = std::make_shared<Graph>();
    Builder b(*graph);
    std::vector<Value> operands = {graph->add_input({bf16, {27, 1024}}, "x")};
    for (const Tensor& tensor : random_encoded_weights(fp8, {1024, 130}, 1))
      operands.push_back(b.constant(tensor));
    graph->set_outputs({b.emit(op::MatMul{f32, fp8}, operands)});
    graph->tidy();
    std::vector<std::string> tried;
    const auto is_in_planes = [](const gpu::Candidate& one) {
      return one.name.find("planes") != std::string::npos;
    };
    EXPECT_TRUE(check_against_ref(graph, options_for("cuda"), {random_tensor(bf16, {27, 1024}, 2, scale)}, {},
                                  1e-3, {.every_candidate = true, .filter = is_in_planes, .tried = &tried}));
    EXPECT_FALSE(tried.empty());
  }
}

/// A decoder's residual stream and its RMSNorm, between two products.
Built norm_between(DType stream, DType type, const std::optional<WeightEncoding>& encoding, std::int64_t rows,
                   bool has_gain) {
  constexpr std::int64_t size = 2048;
  Built built = {
      .inputs = {random_tensor(type, {rows, size}, 1), random_tensor(stream, {rows, size}, 2, 50)}};
  Builder b(*built.graph);
  const auto times_weights = [&](Value x, std::uint64_t seed) {
    std::vector<Value> operands = {x};
    for (const Tensor& tensor : encoding ? random_encoded_weights(*encoding, {size, size}, seed)
                                         : std::vector{random_tensor(type, {size, size}, seed)})
      operands.push_back(b.constant(tensor));
    return b.emit(op::MatMul{f32, encoding}, operands);
  };
  const Value first = times_weights(built.graph->add_input({type, {rows, size}}, "x"), 3);
  const Value x = b.add(b.cast(first, stream), built.graph->add_input({stream, {rows, size}}, "stream"));
  Value normal = b.emit(op::Normalize{{1}, false, 1e-6}, {x});
  if (has_gain) normal = b.mul(normal, b.constant(random_tensor(stream, {size}, 4, 3)));
  built.graph->set_outputs({x, times_weights(b.cast(normal, type), 5)});
  built.graph->tidy();
  return built;
}

std::vector<Built> norms_between_products() {
  constexpr WeightEncoding fp8 = {.code = f8e4m3fn, .group_k = 2048, .rounds_activations = true};
  return {norm_between(f32, bf16, std::nullopt, 29, false), norm_between(f32, bf16, int4, 1, true),
          norm_between(f32, bf16, fp8, 32, true), norm_between(f16, f16, std::nullopt, 7, true)};
}

/// For each step, the half of a norm that this kernel does in it, or else the name of its best candidate.
std::vector<std::string> halves_of_norm(const Built& built, const std::string& target) {
  std::vector<std::string> halves;
  const gpu::SettingsOverride list_steps([&](gpu::Settings& settings) {
    settings.choose = [&](const Step& step, std::span<const gpu::Candidate> candidates) {
      const auto gemv = std::ranges::find_if(candidates, is_gemv);
      const EpilogueExtras extras = step.extras ? *step.extras : EpilogueExtras();
      const bool is_folded = gemv != candidates.end() && (extras.row_moments || extras.norm);
      halves.push_back(!is_folded ? candidates[0].name : extras.norm ? "scale" : "moments");
      return is_folded ? static_cast<int>(gemv - candidates.begin()) : 0;
    };
  });
  Counters counters;
  open_gpu_target(options_for(target), counters)->compile(built.graph);
  return halves;
}

const std::vector<std::string> both_halves = {"moments", "scale"};

TEST(HopperGemv, DoesBothHalvesOfAnRmsNorm) {
  if (!has_hopper()) GTEST_SKIP();
  const std::vector<Built> all = norms_between_products();
  parallel_for(std::ssize(all), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const auto& [graph, inputs] = all[i];
      EXPECT_EQ(halves_of_norm(all[i], "cuda"), both_halves) << "case " << i;
      EXPECT_TRUE(check_against_ref(graph, options_for("cuda"), inputs, {},
                                    inputs[0].dtype() == bf16 ? 8e-3 : 1e-3,
                                    {.every_candidate = true, .filter = is_gemv}))
          << "case " << i;
    }
  });
}

TEST(HopperGemv, TakesBothHalvesOfAnRmsNormWithoutADevice) {
  const std::vector<Built> all = norms_between_products();
  for (std::size_t i = 0; i < all.size(); ++i)
    EXPECT_EQ(halves_of_norm(all[i], "cuda:sm_90"), both_halves) << "case " << i;
}

TEST(HopperGemv, LeavesAnRmsNormNoKernelOfItsOwn) {
  std::vector<bool> are_gemvs;
  const gpu::SettingsOverride list_steps([&](gpu::Settings& settings) {
    settings.choose = [&](const Step&, std::span<const gpu::Candidate> candidates) {
      are_gemvs.push_back(is_gemv(candidates[0]));
      return 0;
    };
  });
  Counters counters;
  open_gpu_target(options_for("cuda:sm_90"), counters)
      ->compile(norm_between(f32, bf16, int4, 29, true).graph);
  EXPECT_EQ(are_gemvs, std::vector(2, true));
}

TEST(HopperGemv, CompilesWithoutADevice) {
  const gpu::SettingsOverride choose_or_fail([](gpu::Settings& settings) {
    settings.choose = [](const Step&, std::span<const gpu::Candidate> candidates) {
      const auto found = std::ranges::find_if(candidates, is_gemv);
      EXPECT_NE(found, candidates.end());
      return static_cast<int>((found - candidates.begin()) % std::ssize(candidates));
    };
  });
  const std::vector<Product> all = products();
  for (const Product& product :
       std::span(all).first(std::getenv("INGOT_TEST_SLOW") != nullptr ? all.size() : 8)) {
    Counters counters;
    const Options options = options_for("cuda:sm_90");
    EXPECT_NO_THROW(open_gpu_target(options, counters)->compile(build(product).graph));
  }
}

}  // namespace
}  // namespace ingot::testing
