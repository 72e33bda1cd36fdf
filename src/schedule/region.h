#pragma once

#include <optional>
#include <vector>

#include "schedule/schedule.h"

namespace ingot {

/// Steps that one kernel, or a few, could run as a unit.
struct Region {
  /// Positions in the schedule, in rising order. Others may lie between them.
  std::vector<int> steps;
};

/// Which steps touch each buffer of a schedule, whose steps must not change meanwhile.
class Dataflow {
 public:
  explicit Dataflow(const Schedule& schedule);

  const Schedule& schedule() const { return schedule_; }
  /// Positions in rising order, once for each view.
  const std::vector<int>& readers(int buffer) const { return readers_[buffer]; }
  const std::vector<int>& writers(int buffer) const { return writers_[buffer]; }

  /// The region as one step, which runs in the place of its last part. Nothing if a step before that place,
  /// but outside the region, reads what the region writes.
  std::optional<Step> join(const Region& region) const;

 private:
  const Schedule& schedule_;
  std::vector<std::vector<int>> readers_;
  std::vector<std::vector<int>> writers_;
};

}  // namespace ingot
