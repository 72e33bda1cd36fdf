#pragma once

#include <vector>

#include "ir/graph.h"
#include "schedule/view.h"

namespace ingot {

/// Nodes that run as one step: an anchor, which is any node that is not a view or pointwise, and the
/// pointwise nodes that follow it point for point. A reducing anchor also takes later reductions over the
/// same axes, of its results or of the value that it reads.
struct Group {
  /// The anchor first.
  std::vector<const Node*> members;
  /// The shape that the step runs over, laid out as the anchor would like its result.
  View space;
  /// The reduced axes of `space`, for an anchor that reduces.
  std::optional<std::vector<int>> reduced_axes;
  /// Whether the anchor is a GEMM that only two Slices read, one for each `lane_of`. Those are then members,
  /// and `space` has their shape.
  bool is_paired = false;
};

/// What has been decided about one node.
struct Role {
  enum class Kind : std::uint8_t {
    given,    ///< An input or a constant.
    alias,    ///< A view that moves nothing.
    member,   ///< Computed by its group's step.
    inlined,  ///< Computed inside the loops that read it.
    root,     ///< Computed and stored by a loop of its own. A Reshape is one if no strides express it.
  };

  Kind kind = Kind::given;
  /// The last group that the node depends on, or -1. For a member, that is its own.
  int group = -1;
  /// For a member: its shape relates to the group's space through these reshapes and transposes, first to
  /// last.
  std::vector<const Node*> path;
  /// For a member: true if it has one element for each row, so that `path` starts from the reduced shape.
  bool per_row = false;
  /// For a member: whether anything outside its group reads it.
  bool escapes = false;
  /// For an alias: the value at the start of its chain of aliases.
  Value source;
  /// The layout expected for the node's first result, on no buffer.
  View layout;
};

struct Fusion {
  /// By node id.
  std::vector<Role> roles;
  /// Each depends only on those before it.
  std::vector<Group> groups;

  const Role& role(Value value) const { return roles[value.node->id]; }
  /// The value that `value` is a view of, or itself.
  Value source(Value value) const { return role(value).source ? role(value).source : value; }
};

/// Decides which nodes share a step, and how their results would best be laid out.
Fusion plan_fusion(const Graph& graph, bool pairs_columns = false);

/// Whether each element of the result can be computed alone, inside any loop.
bool is_pointwise(const Node& node);
/// Whether a pointwise node moves this operand's elements, as Gather and Pad do their data's.
bool reads_at_other_points(const Node& node, int operand);
/// The axes that a Reduce, Softmax or Normalize runs over; nothing for any other node.
std::optional<std::vector<int>> reduced_axes_of(const Node& node);
/// Whether the node's results pass through an epilogue.
bool takes_epilogue(const Node& node);
/// Whether the node is a Reshape or a Transpose, which `inverse_of` can undo.
bool is_reversible(const Node& node);
Op inverse_of(const Node& node);

}  // namespace ingot
