#pragma once

#include <map>
#include <string>

#include "lower/context.h"

namespace ingot::lowering {

/// The lowering of each operator, by "Op" or "domain.Op".
class OperatorTable {
 public:
  /// Returns the node's first output.
  using Single = Value (*)(Context&);
  /// Sets the node's outputs itself.
  using General = void (*)(Context&);
  using Lowering = std::variant<Single, General>;

  void add(const char* name, Lowering lowering);
  const std::map<std::string, Lowering>& entries() const { return entries_; }

 private:
  std::map<std::string, Lowering> entries_;
};

const OperatorTable& operator_table();
/// A node's key in the table.
std::string qualified_name(const ModelNode& node);
/// Why an operator is left out by design, or null.
const char* reason_for_refusing(const ModelNode& node);

// One for each family of operators, in the file of that name. `operator_table` calls them all.
void add_activations(OperatorTable& table);
void add_arithmetic(OperatorTable& table);
void add_attention(OperatorTable& table);
void add_block_quantization(OperatorTable& table);
void add_checks(OperatorTable& table);
void add_control_flow(OperatorTable& table);
void add_convolution(OperatorTable& table);
void add_creation(OperatorTable& table);
void add_detections(OperatorTable& table);
void add_einsum(OperatorTable& table);
void add_experts(OperatorTable& table);
void add_gguf(OperatorTable& table);
void add_indexing(OperatorTable& table);
void add_linalg(OperatorTable& table);
void add_matrix(OperatorTable& table);
void add_microsoft_attention(OperatorTable& table);
void add_n_grams(OperatorTable& table);
void add_normalization(OperatorTable& table);
void add_packing(OperatorTable& table);
void add_paged_attention(OperatorTable& table);
void add_pooling(OperatorTable& table);
void add_quantization(OperatorTable& table);
void add_recurrent(OperatorTable& table);
void add_reductions(OperatorTable& table);
void add_resize(OperatorTable& table);
void add_sampling(OperatorTable& table);
void add_selection(OperatorTable& table);
void add_sequences(OperatorTable& table);
void add_shapes(OperatorTable& table);
void add_signal(OperatorTable& table);
void add_slicing(OperatorTable& table);

}  // namespace ingot::lowering
