#include "fixtures.h"
#include "support/random_graph.h"

namespace ingot::testing {
namespace {

/// Nearly all of the time goes to compiling kernels, so the simulator gets few graphs.
int graph_count() {
  if (std::getenv("INGOT_TEST_SLOW") != nullptr) return 60;
  return first_gpu_target() == "cuda" ? 16 : 4;
}

class RandomGraphs : public ::testing::TestWithParam<int> {};

TEST_P(RandomGraphs, AgreeWithRef) {
  const int seed = GetParam();
  const std::vector<std::string> targets = available_gpu_targets();
  const Options options = options_for(targets[seed % targets.size()]);
  const DType dtype = seed % 4 < 2 ? DType::f32 : DType::f16;
  const double tolerance = dtype == DType::f32 ? 1e-4 : 1e-2;
  const RandomCase sample = random_graph(seed, dtype);
  for (const bool isolate : {true, false}) {
    EXPECT_TRUE(check_against_ref(sample.graph, options, sample.inputs, sample.bindings, tolerance,
                                  {.isolate_buffers = isolate}));
  }
  if (const std::optional<RandomCase> other = with_other_sizes(sample, seed)) {
    EXPECT_TRUE(check_against_ref(other->graph, options, other->inputs, other->bindings, tolerance));
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraphs, ::testing::Range(0, graph_count()));

}  // namespace
}  // namespace ingot::testing
