#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "case.h"

namespace ingot::testing {
namespace {

/// A norm for each head, RoPE, and then a softmax over the joined halves.
Value through_heads(Case& c, const Dim& tokens, std::int64_t heads, std::int64_t size) {
  Builder& b = c.b;
  const Value x = b.emit(op::Normalize{{2}, false, 1e-6}, {c.input(DType::f32, {tokens, heads, size})});
  const Value angles = c.input(DType::f32, {tokens, 1, size / 2});
  const Value cosine = b.map(Fn::cos, angles);
  const Value sine = b.map(Fn::sin, angles);
  const Value low = b.slice(x, 2, 0, size / 2);
  const Value high = b.slice(x, 2, size / 2, size / 2);
  const Value rotated = b.concat(
      {b.sub(b.mul(low, cosine), b.mul(high, sine)), b.add(b.mul(low, sine), b.mul(high, cosine))}, 2);
  return b.emit(op::Softmax{2}, {rotated});
}

TEST(Chains, TakeEachTokenThroughSeveralSteps) {
  Case c;
  c.output(through_heads(c, c.symbol(2, 45), 3, 24));
  EXPECT_TRUE(c.agrees(float_tolerance));
  EXPECT_TRUE(c.tried("chain"));
}

TEST(Chains, ThatAreIndependentShareALaunch) {
  Case c;
  c.output(through_heads(c, 1, 5, 264));
  c.output(c.b.map(Fn::exp, c.input(DType::f32, {77})));
  EXPECT_TRUE(c.agrees(float_tolerance));
  EXPECT_TRUE(c.tried("chain"));
}

TEST(Chains, EndWhereARowReadsAnother) {
  for (int way = 0; way < 3; ++way) {
    Case c;
    const Dim tokens = c.symbol(9, 40);
    const Value x = c.b.emit(op::Softmax{1}, {c.input(DType::f32, {tokens, 16})});
    const Value moved = way == 0   ? c.b.slice(x, 0, tokens - 1, tokens, -1)
                        : way == 1 ? c.b.gather(x, c.indices({tokens}, 40), 0)
                                   : c.b.broadcast(c.b.slice(x, 0, 1, 1), x.shape());
    c.output(c.b.add(x, moved));
    EXPECT_TRUE(c.agrees_on_one_target(float_tolerance));
    EXPECT_FALSE(c.tried("chain"));
  }
}

}  // namespace
}  // namespace ingot::testing
