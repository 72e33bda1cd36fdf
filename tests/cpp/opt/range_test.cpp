// Where the watches of a float16 graph stand. tests/python/precision/test_half_range.py checks what they
// catch.
#include "opt/fixture.h"
#include "opt/range/ranges.h"

namespace ingot::testing {
namespace {

class Range : public ::testing::Test, public Sample {
 protected:
  Range() { options.precision = Precision::fp16; }

  /// How many watches the narrowed graph has.
  int watches(Value output) {
    graph.set_outputs({output});
    optimize(graph, options, goals, &ranges);
    return count("watch");
  }

  Value biased(Value x) { return b.add(x, weights({x.dim(1).sample(), 1, 1})); }
  Value layer(Value x) { return b.add(b.matmul(x, weights({x.dim(-1).sample(), 32})), weights({32})); }
  Value norm(Value x) { return b.emit(op::Normalize{{1}, true, 1e-5}, {x}); }

  opt::Ranges ranges;
};

TEST_F(Range, ResidualBlocksAreWatchedOnlyAtTheirEnd) {
  Value x = b.max(biased(conv(input({1, 3, 8, 8}), 32, 3, 1, 1)), 0.0);
  for (int block = 0; block < 3; ++block) {
    const Value inner = b.max(biased(conv(x, 32, 3, 1, 1)), 0.0);
    x = b.max(b.add(biased(conv(inner, 32, 1)), x), 0.0);
  }
  EXPECT_EQ(watches(conv(x, 32, 1)), 1);
  EXPECT_TRUE(ranges.scaled_inputs.empty());
}

TEST_F(Range, WeightsOfOneSignLetAReluHideAnInfinity) {
  const Value x = b.matmul(input({4, 2}), constant(DType::f32, {2, 2}, {-1, -2, 3, -4}));
  EXPECT_EQ(watches(layer(b.max(x, 0.0))), 2);
}

TEST_F(Range, AGateKeepsTheTrailOfItsOperand) {
  const Value x = layer(input({4, 32}));
  const Value hard_swish = b.mul(x, b.min(b.max(b.add(b.mul(x, 1.0 / 6), 0.5), 0.0), 1.0));
  const Value y = layer(hard_swish);
  EXPECT_EQ(watches(layer(b.select(b.less(y, 0.0), b.mul(y, 0.1), y))), 1);
}

TEST_F(Range, ANormProvesTheLayersAfterIt) {
  EXPECT_EQ(watches(layer(b.map(Fn::tanh, layer(norm(input({4, 32})))))), 0);
  EXPECT_FALSE(ranges.is_watched);
}

TEST_F(Range, ANormIsWatchedInPlaceOfItsOperand) {
  EXPECT_EQ(watches(layer(norm(layer(input({4, 32}))))), 1);
  EXPECT_TRUE(find("watch").input(0).as<op::Normalize>());
}

TEST_F(Range, ANegligibleBranchMayUnderflow) {
  const Value x = layer(input({4, 32}));
  watches(layer(b.add(x, b.matmul(x, weights({32, 32}, DType::f32, 1e-7)))));
  for (const auto& node : graph.nodes()) {
    if (!node->as<op::MatMul>()) continue;
    EXPECT_EQ(node->inputs[1].dtype(), DType::f16);
  }
}

TEST_F(Range, OnlyInputsThatTheOutputScalesWithAreSampled) {
  const Value gate = b.map(Fn::sigmoid, b.matmul(input({4, 32}), weights({32, 32})));
  watches(b.mul(gate, b.matmul(input({4, 32}), weights({32, 32}))));
  EXPECT_EQ(ranges.scaled_inputs, std::vector{1});
}

}  // namespace
}  // namespace ingot::testing
