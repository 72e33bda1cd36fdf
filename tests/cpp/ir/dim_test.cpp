#include "ir/dim.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "ingot/error.h"

namespace ingot {
namespace {

bool passes(const Symbols& symbols, const std::vector<std::int64_t>& bindings) {
  return std::ranges::all_of(symbols.guards(), [&](const Guard& guard) { return guard.holds(bindings); });
}

TEST(Dim, ArithmeticStaysSymbolicAndCanonical) {
  Symbols symbols;
  const Dim past = symbols.add_size("past", 5);
  const Dim fresh = symbols.add_size("fresh", 3);
  EXPECT_EQ(floor_div((past + fresh) * 768, past + fresh), Dim(768));
  EXPECT_EQ(floor_div(past * 4 + 7, 2), past * 2 + 3);
  EXPECT_EQ(to_string(past * fresh * 2 - past + 1), "2*fresh*past - past + 1");
  EXPECT_EQ((past * 12 + fresh * 8).known_divisor(), 4);
  EXPECT_TRUE(passes(symbols, {1, 900}));
}

TEST(Dim, DecisionsRecordGuardsAndMergeSymbols) {
  Symbols symbols;
  const Dim a = symbols.add_size("a", 7);
  const Dim b = symbols.add_size("b", 7);
  EXPECT_NE(a, b);
  EXPECT_TRUE(decide_equal(a, b));
  EXPECT_EQ(floor_div(a + 1, 2), floor_div(b + 1, 2));
  EXPECT_EQ(decide_min(512, a), a);
  EXPECT_EQ(decide_min(a, INT64_MAX), a);
  EXPECT_TRUE(passes(symbols, {512, 512}));
  EXPECT_FALSE(passes(symbols, {513, 513}));
  EXPECT_FALSE(passes(symbols, {8, 9}));
  EXPECT_FALSE(passes(symbols, {0, 0}));
}

TEST(Dim, OverflowIsAnError) { EXPECT_THROW(Dim(INT64_MAX / 2) * 3, ModelError); }

TEST(Dim, RandomExpressionsAgreeWithIntegerArithmetic) {
  std::mt19937 random(1);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 200; ++trial) {
    Symbols symbols;
    const std::vector<std::int64_t> bindings = {between(1, 40), between(1, 40)};
    std::vector<std::pair<Dim, double>> pool = {{symbols.add_size("a", 6), bindings[0]},
                                                {symbols.add_size("b", 9), bindings[1]}};
    for (int step = 0; step < 6; ++step) {
      const auto [x, x_value] = pool[random() % pool.size()];
      const auto [y, y_value] = pool[random() % 2];
      const int c = between(1, 6) * (between(0, 3) == 0 ? -1 : 1);
      const std::pair<Dim, double> choices[] = {{x * c + y - c, x_value * c + y_value - c},
                                                {x * y, x_value * y_value},
                                                {floor_div(x, c), std::floor(x_value / c)},
                                                {ceil_div(x, c), std::ceil(x_value / c)},
                                                {floor_div(x, y), std::floor(x_value / y_value)}};
      pool.push_back(choices[random() % std::size(choices)]);
      ASSERT_EQ(pool.back().first.evaluate(bindings), pool.back().second) << to_string(pool.back().first);
    }
  }
}

}  // namespace
}  // namespace ingot
