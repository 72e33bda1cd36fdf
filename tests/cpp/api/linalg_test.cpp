#include "ingot/linalg.h"

#include <algorithm>
#include <cmath>

#include "ir/builder.h"
#include "ref/evaluate.h"
#include "support/targets.h"
#include "support/tensors.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cpu/simd/routines.h"
#include "targets/gpu/providers/library_step.h"

namespace ingot::testing {
namespace {

constexpr double float_tolerance = 5e-7;

/// Well-conditioned, but for a scale for each row and column that is up to `2^spread` either way.
Tensor definite(DType dtype, std::int64_t batch, std::int64_t n, int spread) {
  std::vector<double> a = random_tensor(DType::f64, {batch, n, n}, 1, 0.3 / std::sqrt(n)).to_doubles();
  const auto scale = [&](std::int64_t i) {
    return std::ldexp(1.0, static_cast<int>(i * 7 % (2 * spread + 1)) - spread);
  };
  for (std::int64_t i = 0; i < std::ssize(a); ++i) {
    const std::int64_t row = i / n % n;
    a[i] = (a[i] + (row == i % n ? 1 : 0)) * scale(row) * scale(i % n);
  }
  return Tensor::from_doubles(dtype, {batch, n, n}, a);
}

/// The factor and the inverse, each with the scales taken out again so that every element counts.
std::shared_ptr<const Graph> factor_and_invert(const Tensor& a) {
  const auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  const Dim batch = graph->symbols()->add_size("batch", a.shape()[0]);
  const std::int64_t n = a.shape()[1];
  const Value input = graph->add_input({a.dtype(), {batch, n, n}}, "a");
  const std::vector<Value> factor = b.emit_all(op::Cholesky{}, {input});
  const Value inverse = b.emit(op::CholeskyInverse{}, {factor[0]});
  const Value roots = b.map(Fn::sqrt, b.slice(b.reshape(input, {batch, n * n}), 1, 0, n, n + 1));
  const Value down = b.reshape(roots, {batch, n, 1});
  graph->set_outputs(
      {b.div(factor[0], down), b.mul(b.mul(inverse, down), b.reshape(roots, {batch, 1, n})), factor[1]});
  graph->tidy();
  return graph;
}

TEST(Linalg, SplitOperandsKeepFloatAccuracyAtAnyScale) {
  const std::string target = available_gpu_targets().front();
  const bool is_real = !target.starts_with("sim");
  for (const std::int64_t n : is_real ? Extents{200, 515, 640} : Extents{200}) {
    const Tensor a = definite(DType::f32, 2, n, 40);
    std::vector<std::string> tried;
    const auto is_split = [](const gpu::Candidate& candidate) { return candidate.name.ends_with("split"); };
    EXPECT_TRUE(check_against_ref(factor_and_invert(a), options_for(target), {a}, {}, float_tolerance,
                                  {.every_candidate = true, .filter = is_split, .tried = &tried}));
    EXPECT_GT(std::ranges::count(tried, "blocked, split"), 0);
  }
}

TEST(Linalg, RunsOnEveryWaveSize) {
  const Tensor a = definite(DType::f64, 2, 131, 100);
  EXPECT_TRUE(
      check_against_ref(factor_and_invert(a), options_for(available_gpu_targets().back()), {a}, {}, 1e-15));
}

TEST(Linalg, RunsWithEveryInstructionSet) {
  for (const cpu::Routines* routines : cpu::usable_routines()) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      const std::vector<Tensor> inputs = {definite(dtype, 1, 331, 40)};
      const auto graph = factor_and_invert(inputs[0]);
      const Bindings samples = graph->symbols()->samples();
      const std::vector<Tensor> expected = ref::evaluate(*graph, inputs, samples, 0);
      std::vector<Tensor> outputs;
      for (const Tensor& result : expected) outputs.push_back(Tensor::empty(result.dtype(), result.shape()));
      const Options options;
      Counters counters;
      cpu::make_target(options, counters, *routines)->compile(graph)->run({inputs, outputs, samples});
      for (int i = 0; i < 2; ++i) {
        EXPECT_LT(relative_error(outputs[i], expected[i]), dtype == DType::f32 ? float_tolerance : 2e-15)
            << routines->name;
      }
    }
  }
}

TEST(Linalg, PastFourBillionElementsTakesLittleScratchOnHopper) {
  constexpr std::int64_t n = 70000;
  const auto graph = std::make_shared<Graph>();
  graph->set_outputs(
      {Builder(*graph).emit(op::CholeskyInverse{}, {graph->add_input({DType::f32, {n, n}}, "a")})});
  graph->tidy();
  const Options options = options_for("cuda:sm_90");
  Counters counters;
  open_gpu_target(options, counters)->compile(graph);
  EXPECT_GT(counters.scratch_bytes, 0);
  EXPECT_LT(counters.scratch_bytes, n * n * sizeof(float) / 8);
}

TEST(Linalg, FactorsInPlaceAndNamesAFailingPivot) {
  const Tensor a = Tensor::from_doubles(DType::f64, {2, 2}, std::vector<double>{4, NAN, 2, 10});
  linalg::cholesky(a, {.out = a});
  EXPECT_EQ(a.to_doubles(), (std::vector<double>{2, 0, 1, 3}));
  try {
    linalg::cholesky(Tensor::from_doubles(DType::f32, {2, 2}, std::vector<double>{1, 2, 2, 1}));
    FAIL();
  } catch (const linalg::NotPositiveDefiniteError& error) {
    EXPECT_EQ(error.pivot, 2);
    EXPECT_STREQ(error.what(), "the matrix is not positive definite: pivot 2 of 2 is -3");
  }
}

TEST(LargeTensors, ALibraryGetsNoSmallViewThatReachesFar) {
  const auto with_stride = [](std::int64_t stride) {
    return Step{.op = op::MatMul{}, .inputs = {{0, DType::f32, {1024, 64}, {stride, 1}}}};
  };
  EXPECT_TRUE(gpu::suits_a_library(with_stride(1 << 20)));
  EXPECT_FALSE(gpu::suits_a_library(with_stride(1 << 22)));
}

}  // namespace
}  // namespace ingot::testing
