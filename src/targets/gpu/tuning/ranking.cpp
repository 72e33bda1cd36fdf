#include "targets/gpu/tuning/ranking.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

namespace ingot::gpu {
namespace {

/// Clocks drift by about this factor while a GPU warms up, or meets its power limit.
constexpr double finalists_margin = 1.1;
constexpr std::size_t most_finalists = 4;
/// Closer times than this say nothing of which is faster in a plan.
constexpr double tie_margin = 1.01;

struct Record {
  std::size_t position = 0;
  /// In rising order.
  std::vector<double> times;

  double median() const { return times[times.size() / 2]; }
};

}  // namespace

std::vector<std::size_t> rank_by_timing(std::size_t count,
                                        const std::function<std::optional<double>(std::size_t)>& time) {
  const auto measure = [&](std::vector<Record>& records) {
    for (Record& record : records) {
      if (const std::optional<double> taken = time(record.position)) {
        record.times.insert(std::ranges::upper_bound(record.times, *taken), *taken);
      } else {
        record.times.clear();
      }
    }
    std::erase_if(records, [](const Record& record) { return record.times.empty(); });
  };

  std::vector<Record> all;
  for (std::size_t position = 0; position < count; ++position) all.push_back({position, {}});
  measure(all);
  std::ranges::stable_sort(all, {}, &Record::median);

  // The cost model's favourite gets a second chance in any case, since it may have met an idle GPU's clocks.
  std::vector<Record> finalists;
  std::vector<Record> others;
  for (const Record& record : all) {
    const bool is_close =
        finalists.size() < most_finalists && record.median() <= finalists_margin * all[0].median();
    (is_close || record.position == 0 ? finalists : others).push_back(record);
  }
  // Passes go there and back, so that a drift favours none.
  for (int pass = 0; pass < 2 && finalists.size() > 1; ++pass) {
    std::ranges::sort(finalists, [pass](const Record& a, const Record& b) {
      return pass == 0 ? a.position > b.position : a.position < b.position;
    });
    measure(finalists);
  }
  std::ranges::stable_sort(finalists, {}, &Record::median);
  if (!finalists.empty()) {
    const double tied = tie_margin * finalists[0].median();
    const auto end = std::ranges::upper_bound(finalists, tied, {}, &Record::median);
    std::ranges::sort(finalists.begin(), end, {}, &Record::position);
  }

  std::vector<std::size_t> order;
  for (const std::vector<Record>* records : {&finalists, &others}) {
    for (const Record& record : *records) order.push_back(record.position);
  }
  return order;
}

}  // namespace ingot::gpu
