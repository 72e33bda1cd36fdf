#pragma once

#include <vector>

#include "ir/builder.h"

namespace ingot::compiler {

/// A copy of a plain graph's nodes within another graph.
class InlinedGraph {
 public:
  /// Where the boolean `is_wanted` is false, the copy meets no fault. It is null if it would always be true.
  InlinedGraph(Builder& b, const Graph& graph, const std::vector<Value>& arguments, Value is_wanted);

  Value copy_of(Value original) const { return results_[original.node->id][original.index]; }
  std::vector<Value> copies_of(std::vector<Value> originals) const;

 private:
  std::vector<std::vector<Value>> results_;
};

/// Whether the graph can be inlined, and then run when its results are not wanted.
bool is_plain(const Graph& graph);
bool may_fault(const Graph& graph);

/// An estimate of the memory traffic at the samples, in which a GEMM's arithmetic counts as bytes too.
std::int64_t estimated_bytes(const Graph& graph);

/// Replaces each Branch, at any depth, that costs a device less to compute both sides of than to ask the host
/// about.
void merge_small_branches(Graph& graph);

}  // namespace ingot::compiler
