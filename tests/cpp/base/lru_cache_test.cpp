#include "base/lru_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <random>
#include <stdexcept>
#include <vector>

namespace ingot {
namespace {

TEST(LruCache, AgreesWithAListThatIsKeptInOrderOfUse) {
  constexpr std::size_t capacity = 5;
  LruCache<int, int> cache(capacity);
  std::vector<std::pair<int, int>> list;
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    const int key = static_cast<int>(random() % 9);
    const auto found = std::ranges::find(list, key, &std::pair<int, int>::first);
    const bool is_known = found != list.end();
    const auto action = random() % 8;
    if (action < 3) {
      const int* value = cache.find(key);
      ASSERT_EQ(value ? *value : -1, is_known ? found->second : -1);
      if (is_known) std::rotate(list.begin(), found, found + 1);
    } else if (action < 6) {
      cache.emplace(key, i);
      if (is_known) list.erase(found);
      list.insert(list.begin(), {key, i});
      list.resize(std::min(list.size(), capacity));
    } else if (action == 6 && !list.empty()) {
      ASSERT_EQ(cache.take_oldest(), list.back().second);
      list.pop_back();
    } else if (!is_known && !list.empty()) {
      cache.rekey_newest(key);
      list[0].first = key;
    }
    ASSERT_EQ(cache.size(), list.size());
    ASSERT_EQ(cache.newest() ? *cache.newest() : -1, list.empty() ? -1 : list[0].second);
  }
}

TEST(LruCache, ASearchGoesByKeyWhateverWasUsed) {
  LruCache<int, int> cache(3);
  for (const int key : {2, 1, 3}) cache.emplace(key, 10 * key);
  EXPECT_EQ(*cache.find_if([](int, int value) { return value > 10; }), 20);
  cache.emplace(4, 40);
  std::vector<int> values;
  cache.for_each([&](int value) { values.push_back(value); });
  EXPECT_EQ(values, (std::vector{20, 30, 40}));
}

TEST(LruCache, AValueThatFailsToBeMadeDropsNothing) {
  struct Fixed {
    explicit Fixed(int given) : number(given > 0 ? given : throw std::range_error("")) {}
    int number;
    std::mutex cannot_move;
  };
  LruCache<int, Fixed> cache(1);
  cache.emplace(1, 7);
  EXPECT_THROW(cache.emplace(1, 0), std::range_error);
  EXPECT_THROW(cache.emplace(2, 0), std::range_error);
  EXPECT_EQ(cache.find(1)->number, 7);
}

}  // namespace
}  // namespace ingot
