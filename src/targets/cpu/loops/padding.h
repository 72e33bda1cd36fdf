#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "schedule/fused.h"
#include "targets/cpu/kernel.h"

namespace ingot::cpu {

/// A loop that only copies a box of elements and fills what surrounds it, which needs no guard for each.
class Padding {
 public:
  static std::optional<Padding> match(const Fused& fused);

  /// Returns false, and does nothing, if the rows are too short or too few for this to pay.
  bool run(const Frame& frame) const;

 private:
  /// The box starts or ends at this position of an axis.
  struct Edge {
    int axis = 0;
    Dim position;
    bool is_end = false;
  };

  /// Returns false unless the condition is a conjunction of edges.
  bool add_edges(const Fused& fused, int condition);

  View from_;
  View to_;
  std::uint64_t fill_ = 0;
  std::vector<Edge> edges_;
};

}  // namespace ingot::cpu
