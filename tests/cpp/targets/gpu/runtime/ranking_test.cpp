#include "targets/gpu/tuning/ranking.h"

#include <gtest/gtest.h>

#include <cstddef>
#include <optional>
#include <random>
#include <vector>

namespace ingot::gpu {
namespace {

using Order = std::vector<std::size_t>;

TEST(Ranking, OrdersByTimeAndLeavesOutFailures) {
  const std::vector<std::optional<double>> times = {30, std::nullopt, 10, 50, 10.5};
  EXPECT_EQ(rank_by_timing(times.size(), [&](std::size_t i) { return times[i]; }), (Order{2, 4, 0, 3}));
  EXPECT_TRUE(rank_by_timing(2, [](std::size_t) { return std::nullopt; }).empty());
}

TEST(Ranking, ATieGoesToTheCostModelDespiteNoise) {
  const std::vector<double> times = {12, 10.02, 10, 10.01};
  std::mt19937 random(1);
  std::uniform_real_distribution noise(1.0, 1.005);
  for (int compile = 0; compile < 100; ++compile)
    EXPECT_EQ(rank_by_timing(times.size(), [&](std::size_t i) { return times[i] * noise(random); })[0], 1);
}

TEST(Ranking, OneOddTimingDecidesNothing) {
  const std::vector<double> times = {10, 10.5, 11};
  for (const double factor : {0.88, 3.0}) {
    for (int odd = 0; odd < 9; ++odd) {
      int timing = 0;
      const auto time = [&](std::size_t i) { return times[i] * (timing++ == odd ? factor : 1); };
      EXPECT_EQ(rank_by_timing(times.size(), time)[0], 0) << "timing " << odd << " by " << factor;
    }
  }
}

}  // namespace
}  // namespace ingot::gpu
