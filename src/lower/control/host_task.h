#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ingot/model.h"
#include "lower/lower.h"

namespace ingot {

/// A loop that the runtime steers iteration by iteration, lowering its body for whatever shapes each
/// iteration brings. The HostCall takes (trips int64 [], go boolean [], the tensors of `ports`), and gives
/// the tensors of the final state and then the scanned outputs.
class op::HostTask {
 public:
  /// (iteration, state..., captured...) -> (go, state..., scanned...)
  Model body;
  int state_count = 0;
  /// Of the initial state, and then of the captured values.
  std::vector<Port> ports;
  /// The model's node: its name, and an address that is the same in every lowering.
  std::string name;
  const ModelNode* node = nullptr;
};

/// The form and sizes of a HostCall's results. They are the values of its symbols, as a record that starts
/// with its own length.
struct ResultLayout {
  std::vector<Port> ports;
  std::vector<TensorType> types;
};

std::vector<std::int64_t> encode_results(std::span<const Port> ports, std::span<const Tensor> tensors);
/// Adds a symbol for each field of the record at the front of `observed`: sizes stay free, and guards fix the
/// rest. Adds none, and gives nothing, if no whole record of `port_count` ports is there.
std::optional<ResultLayout> decode_results(std::span<const std::int64_t> observed, int port_count,
                                           const std::string& name, Symbols& symbols);

}  // namespace ingot
