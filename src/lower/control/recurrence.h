#pragma once

#include <functional>
#include <vector>

#include "ir/builder.h"

namespace ingot::lowering {

/// The values of one step of a recurrence. In each list, a null Value stays null.
struct Recurrence {
  /// Carried from step to step.
  std::vector<Value> state;
  /// A row for each step: [steps, ...] outside a step, and without that axis inside.
  std::vector<Value> rows;
  /// The same in every step.
  std::vector<Value> weights;
};

/// Returns the next state and any rows to collect, built from its argument alone.
using Step = std::function<Recurrence(Builder&, const Recurrence&)>;

/// Runs `step` on each row in turn. Returns the last state and the collected rows.
Recurrence recur(Builder& b, const Recurrence& start, const Step& step);

}  // namespace ingot::lowering
