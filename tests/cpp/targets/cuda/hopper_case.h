#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "base/format.h"
#include "ir/builder.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cuda/has_hopper.h"
#include "targets/gpu/settings.h"

namespace ingot::testing::hopper {

/// A graph under construction, with random values for its inputs.
struct Case {
  explicit Case(int seed) : random(seed) {}

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random); }
  template <class T>
  T any_of(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  }

  Value input(DType dtype, const Shape& shape, double spread = 1) {
    inputs.push_back(random_tensor(dtype, samples(shape), random(), is_integer(dtype) ? 30 : spread));
    return graph->add_input({dtype, shape}, "x");
  }

  Value weights(DType dtype, const Extents& shape, std::int64_t k) {
    const double spread = is_integer(dtype) ? 30 : size_of(dtype) == 1 ? 1 : 1 / std::sqrt(k);
    return b.constant(random_tensor(dtype, shape, random(), spread));
  }

  /// Bias, an activation and a residual, in any mix. Integer sums stay exact.
  Value epilogue(Value sums) {
    const bool is_exact = is_integer(sums.dtype());
    if (between(0, 3) > 0) sums = b.add(sums, weights(sums.dtype(), {sums.dim(-1).sample()}, 1));
    if (!is_exact && between(0, 1) == 1) sums = b.map(any_of({Fn::gelu, Fn::silu, Fn::abs}), sums);
    return between(0, 1) == 1 ? b.add(sums, input(sums.dtype(), sums.shape())) : sums;
  }

  /// With `every` above 1, a seeded part of the candidates is tried.
  ::testing::AssertionResult check(Value output, DType operands, int every = 1, double tolerance = 1.5e-3) {
    graph->set_outputs({output});
    graph->tidy();
    Options options = options_for("cuda");
    options.precision = precision;
    std::vector<std::string> tried;
    const std::size_t salt = random();
    const auto is_chosen = [&](const gpu::Candidate& candidate) {
      const bool is_drawn = (std::hash<std::string>()(candidate.name) + salt) % every == 0;
      const bool always_fits =
          candidate.name.starts_with("hopper 64x32") || candidate.name == "hopper patches by 32 w2b1";
      return candidate.family == KernelFamily::native && candidate.name.find(only) != std::string::npos &&
             (is_drawn || always_fits);
    };
    if (operands == DType::bf16) tolerance = 1e-2;
    auto result = check_against_ref(graph, options, inputs, {}, tolerance,
                                    {.every_candidate = true, .filter = is_chosen, .tried = &tried});
    const auto is_hopper = [](const std::string& name) { return name.starts_with("hopper"); };
    if (result && std::ranges::none_of(tried, is_hopper))
      return ::testing::AssertionFailure() << "no Hopper candidate ran";
    return result;
  }

  /// A part of the names of the candidates to try.
  std::string only;
  Precision precision = Precision::tf32;
  std::mt19937 random;
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Builder b{*graph};
  std::vector<Tensor> inputs;
};

class Hopper : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (!has_hopper()) GTEST_SKIP() << "these kernels run only on an H100 or H200";
  }

  DType type_for_seed() const {
    constexpr DType types[] = {DType::f16, DType::f16,      DType::bf16, DType::f32,
                               DType::i8,  DType::f8e4m3fn, DType::f16,  DType::i8};
    return types[GetParam() % std::size(types)];
  }
};

/// Compiles for sm_90, taking for each step the first candidate whose name has `c.only` in it, and expects a
/// code object for each of `kernels`.
inline void expect_compiles(Case& c, const std::vector<Value>& outputs,
                            const std::vector<std::string>& kernels) {
  c.graph->set_outputs(outputs);
  c.graph->tidy();
  // A chosen candidate that does not compile is an error, where it would otherwise be dropped.
  const gpu::SettingsOverride choose_or_fail([&](gpu::Settings& settings) {
    settings.choose = [&](const Step& step, std::span<const gpu::Candidate> candidates) {
      for (int i = 0; i < std::ssize(candidates); ++i) {
        if (!step.op || candidates[i].name.find(c.only) != std::string::npos) return i;
      }
      ADD_FAILURE() << "no candidate has " << c.only << " in its name";
      return 0;
    };
  });
  Options options = options_for("cuda:sm_90");
  options.precision = c.precision;
  options.kernels = {KernelFamily::native};
  options.dump = std::filesystem::path(::testing::TempDir()) / text("ingot-hopper-{}", getpid());
  Counters counters;
  EXPECT_NO_THROW(open_gpu_target(options, counters)->compile(c.graph));
  std::string files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(options.dump)) {
    if (entry.path().extension() == ".cubin") files += entry.path().filename().string() + " ";
  }
  std::filesystem::remove_all(options.dump);
  for (const std::string& kernel : kernels) EXPECT_NE(files.find(kernel), std::string::npos) << files;
}

}  // namespace ingot::testing::hopper
