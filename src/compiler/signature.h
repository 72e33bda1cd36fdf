#pragma once

#include <compare>
#include <vector>

#include "lower/lower.h"

namespace ingot {

/// All that lowering knows of a request before it reads any data.
struct Signature {
  /// (kind, count) for each input, each followed by (dtype, rank) for its tensors; then (input, output) for
  /// each Tie.
  std::vector<std::int64_t> form;
  /// The size of each free axis, which is the value of the symbol of that number.
  std::vector<std::int64_t> sizes;

  void add_port(const Port& port);
  /// The axes that `declared` does not fix are free.
  void add_tensor(const ValueInfo& declared, DType dtype, const Extents& shape);
  auto operator<=>(const Signature&) const = default;
};

/// Null where the declaration says nothing of the axis. A sequence's items may each have any shape.
const DeclaredDim* declared_axis(const ValueInfo& declared, std::size_t axis);

/// Gives each free axis a symbol. Axes of one name are merged, under a guard, only if their sizes agree.
LoweringRequest lowering_request(const std::vector<ValueInfo>& inputs, const Signature& signature,
                                 std::span<const std::int64_t> observed = {});

}  // namespace ingot
