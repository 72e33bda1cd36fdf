#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "support/random_graph.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

std::uint64_t seed_count() { return std::getenv("INGOT_TEST_SLOW") != nullptr ? 5000 : 150; }

bool is_near(double got, double wanted, double tolerance) {
  if (std::isfinite(wanted)) return std::abs(got - wanted) <= tolerance * (1 + std::abs(wanted));
  return std::isnan(wanted) ? std::isnan(got) : got == wanted;
}

void expect_same_outputs(const Graph& optimised, const RandomCase& request, double tolerance) {
  const std::vector<Tensor> expected = ref::evaluate(*request.graph, request.inputs, request.bindings);
  const std::vector<Tensor> actual = ref::evaluate(optimised, request.inputs, request.bindings);
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(to_string(actual[i]), to_string(expected[i]));
    // Values are of order 1, and some outputs are a single sum that cancels.
    const std::vector<double> got = actual[i].to_doubles();
    const std::vector<double> wanted = expected[i].to_doubles();
    for (std::size_t j = 0; j < got.size(); ++j) {
      ASSERT_TRUE(is_near(got[j], wanted[j], tolerance))
          << got[j] << " is not " << wanted[j] << " in output " << i << " of\n"
          << to_string(*request.graph) << "became\n"
          << to_string(optimised);
    }
  }
}

void check_random_graphs(Precision precision, std::uint64_t first_seed, double tolerance) {
  int resized = 0;
  for (std::uint64_t seed = first_seed; seed < first_seed + seed_count() && !::testing::Test::HasFailure();
       ++seed) {
    SCOPED_TRACE(seed);
    const RandomCase original = random_graph(seed);
    const std::shared_ptr<Graph> graph = random_graph(seed).graph;
    optimize(*graph, {.precision = precision}, {.matrix_alignment = seed % 2 == 0 ? 16 : 0});
    expect_same_outputs(*graph, original, tolerance);
    if (precision == Precision::fp32)
      expect_same_outputs(*graph, with_non_finite_inputs(original, seed), tolerance);
    if (const std::optional<RandomCase> other = with_other_sizes(original, seed)) {
      ++resized;
      for (const Guard& guard : graph->symbols()->guards()) {
        ASSERT_TRUE(guard.holds(other->bindings)) << "a needless guard: " << to_string(guard);
      }
      expect_same_outputs(*graph, *other, tolerance);
    }
  }
  EXPECT_GT(resized, seed_count() / 10);
}

TEST(RandomGraphs, KeepTheirValuesAndTheirFreeSizes) { check_random_graphs(Precision::fp32, 0, 1e-5); }

TEST(RandomGraphs, StayCloseInHalfPrecision) { check_random_graphs(Precision::fp16, 100'000, 3e-2); }

}  // namespace
}  // namespace ingot::testing
