#include "ref/fold.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace ingot {
namespace {

class Fold : public ::testing::Test {
 protected:
  Value vector(const std::vector<Dim>& values) { return b.sizes(values, {std::ssize(values)}); }

  bool serves(std::int64_t size) const {
    return std::ranges::all_of(graph.symbols()->guards(),
                               [&](const Guard& guard) { return guard.holds({&size, 1}); });
  }

  Graph graph;
  Builder b = Builder(graph, ref::fold_small);
  Dim n = graph.symbols()->add_size("n", 6);
};

TEST_F(Fold, ShapeArithmeticStaysSymbolic) {
  const Value shape = b.concat({vector({n}), vector({3, 4})}, 0);
  const Value picked = b.gather(shape, b.checked_index(vector({-1, 0}), 3), 0);
  const Value narrow = b.mul(b.cast(picked, DType::i32), 2.0);
  EXPECT_EQ(ref::known_sizes(narrow), (std::vector<Dim>{8, n * 2}));
  EXPECT_EQ(ref::known_sizes(b.reduce(Combine::product, shape, {0})), (std::vector<Dim>{n * 12}));
  EXPECT_TRUE(serves(1000));
  EXPECT_FALSE(serves(std::int64_t{1} << 30)) << "twice this does not fit int32";
}

TEST_F(Fold, DivisionTruncates) {
  const Dim quotient = ref::known_sizes(b.div(b.size(-n), 4.0))->at(0);
  for (const std::int64_t size : {1, 4, 7, 9}) {
    ASSERT_TRUE(serves(size));
    EXPECT_EQ(quotient.evaluate({&size, 1}), -size / 4);
  }
}

TEST_F(Fold, AComparisonIsGuarded) {
  EXPECT_EQ(ref::known_sizes(b.select(b.less(b.size(n), 10.0), b.size(n), b.size(10))), std::vector{n});
  EXPECT_TRUE(serves(9));
  EXPECT_FALSE(serves(10));
}

TEST_F(Fold, AFaultIsLeftForTheRun) {
  EXPECT_TRUE(b.div(b.size(1), b.size(0)).is(Fn::div));
  EXPECT_TRUE(b.div(b.size(n), b.size(0)).is(Fn::div));
  EXPECT_TRUE(b.checked_index(b.size(6), n).as<op::CheckIndex>());
}

TEST_F(Fold, KnownTensorFixesTheSymbolsThatItReads) {
  EXPECT_FALSE(ref::known_tensor(b.add(graph.add_input({DType::i64, {}}, "x"), b.size(n))));
  EXPECT_TRUE(serves(7));
  const Value halves = b.mul(b.cast(b.iota({n}, 0), DType::f32), 0.5);
  EXPECT_EQ(ref::known_tensor(halves)->to_doubles(), (std::vector{0.0, 0.5, 1.0, 1.5, 2.0, 2.5}));
  EXPECT_FALSE(serves(7));
}

}  // namespace
}  // namespace ingot
