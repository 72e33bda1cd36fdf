#include "base/team.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/parallel.h"

namespace ingot {
namespace {

class Team : public ::testing::Test {
 protected:
  void SetUp() override { omp_set_num_threads(3); }
  void TearDown() override { omp_set_num_threads(threads_); }

 private:
  int threads_ = omp_get_max_threads();
};

TEST_F(Team, EachLoopIsWholeBeforeTheNext) {
  constexpr int steps = 2000;
  std::vector<int> counts(50);
  const auto caller = std::this_thread::get_id();
  run_with_team(steps, [&](std::size_t step) {
    ASSERT_EQ(std::this_thread::get_id(), caller);
    ASSERT_EQ(std::ranges::count(counts, step), counts.size());
    parallel_for(10, 1, [&](std::int64_t begin, std::int64_t end) {
      // Now and then, long enough for the other threads to fall asleep.
      if (step % 200 == static_cast<std::size_t>(begin))
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      parallel_for(5 * (end - begin), 1, [&](std::int64_t first, std::int64_t last) {
        for (std::int64_t i = first; i < last; ++i) ++counts[5 * begin + i];
      });
    });
  });
  EXPECT_EQ(std::ranges::count(counts, steps), counts.size());
}

TEST_F(Team, AnExceptionEndsTheSteps) {
  std::size_t last = 0;
  const auto step = [&](std::size_t number) {
    last = number;
    parallel_for(10, 1, [&](std::int64_t begin, std::int64_t /*end*/) {
      if (number == 4 && begin == 7) throw std::runtime_error("a fault");
    });
  };
  EXPECT_THROW(run_with_team(9, step), std::runtime_error);
  EXPECT_EQ(last, 4);
  run_with_team(3, step);
  EXPECT_EQ(last, 2);
}

}  // namespace
}  // namespace ingot
