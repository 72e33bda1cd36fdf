#include <thread>

#include "ref/evaluate.h"
#include "support/random_graph.h"
#include "support/tensors.h"
#include "targets/cpu/case.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cpu/kernel.h"

namespace ingot::testing {
namespace {

using enum DType;

TEST(CpuTarget, RandomGraphsAgreeWithRef) {
  const int count = std::getenv("INGOT_TEST_SLOW") != nullptr ? 3000 : 150;
  for (int seed = 0; seed < count; ++seed) {
    const DType dtype = seed % 5 == 4 ? f64 : f32;
    const double tolerance = 30 * tolerance_for(dtype);
    const RandomCase c = random_graph(seed, dtype);
    ASSERT_TRUE(agrees_on_cpu(c.graph, c.inputs, c.bindings, tolerance)) << "seed " << seed;
    if (seed % 2 == 0) {
      const RandomCase spoilt = with_non_finite_inputs(c, seed);
      ASSERT_TRUE(agrees_on_cpu(c.graph, spoilt.inputs, c.bindings, tolerance)) << "seed " << seed;
    }
    if (const auto other = with_other_sizes(c, seed)) {
      ASSERT_TRUE(agrees_on_cpu(other->graph, other->inputs, other->bindings, tolerance)) << "seed " << seed;
    }
  }
}

TEST(CpuTarget, ManyThreadsRunOneExecutableAtTheirOwnSizes) {
  Case c;
  const Value hidden = c.b.matmul(c.input(f32, {c.size(5), 40}), c.weights(f32, {40, 64}));
  c.graph->set_outputs({c.b.matmul(c.b.emit(op::Softmax{1}, {hidden}), c.weights(f32, {64, 8}))});
  c.graph->tidy();
  Counters counters;
  const auto target = make_cpu_target(c.options, counters);
  const auto executable = target->compile(c.graph);
  std::vector<std::jthread> threads;
  for (int number = 0; number < 4; ++number) {
    threads.emplace_back([&, number] {
      for (int turn = 0; turn < 20; ++turn) {
        const Extents rows{1 + (7 * turn + number) % 30};
        const std::vector inputs{random_tensor(f32, {rows[0], 40}, turn)};
        EXPECT_LT(relative_error(run_fenced(*executable, *c.graph, inputs, rows)[0],
                                 ref::evaluate(*c.graph, inputs, rows)[0]),
                  3e-6);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(counters.launches, 4 * 20 * 3);
  EXPECT_GT(counters.scratch_bytes, 0);
}

TEST(CpuTarget, PackedWeightsReplaceTheOriginals) {
  Counters counters;
  const Options options;
  const auto target = make_cpu_target(options, counters);
  std::weak_ptr<void> original;
  std::unique_ptr<Executable> executable;
  {
    Case c;
    const Value w = c.weights(f32, {40, 64});
    original = w.as<op::Constant>()->value.read().owner();
    c.graph->set_outputs({c.b.matmul(c.input(f32, {5, 40}), w)});
    c.graph->tidy();
    executable = target->compile(c.graph);
  }
  EXPECT_TRUE(original.expired());
}

TEST(CpuTarget, EqualWeightsAreHeldOnce) {
  const Tensor first = cpu::resident(random_tensor(f32, {9, 9}, 1));
  EXPECT_EQ(cpu::resident(random_tensor(f32, {9, 9}, 1)).data(), first.data());
  EXPECT_NE(cpu::resident(random_tensor(f32, {9, 9}, 2)).data(), first.data());
}

TEST(CpuTarget, RandomNumbersChangeFromRunToRun) {
  Case c;
  c.graph->set_outputs({c.b.emit(op::Random{{50}, 3}, {})});
  c.graph->tidy();
  Counters counters;
  const auto target = make_cpu_target(c.options, counters);
  const auto executable = target->compile(c.graph);
  for (int run = 0; run < 3; ++run) {
    EXPECT_EQ(run_fenced(*executable, *c.graph, {}, {})[0].to_doubles(),
              ref::evaluate(*c.graph, {}, {}, run)[0].to_doubles());
  }
}

TEST(CpuTarget, ProfileNamesEachKernel) {
  Case c;
  const Value product = c.b.matmul(c.input(f32, {5, 40}), c.weights(f32, {40, 64}));
  const std::string kernels = c.kernels({c.b.emit(op::Softmax{1}, {product})});
  EXPECT_TRUE(kernels.starts_with("matmul: ")) << kernels;
  EXPECT_NE(kernels.find("\nreduction: "), std::string::npos) << kernels;
}

}  // namespace
}  // namespace ingot::testing
