// Operator fusion, in two greedy passes. The forward one is epilogue fusion: a pointwise node joins the
// latest group that it depends on, which can never close a cycle, and layouts propagate along with it. The
// backward one is producer fusion: a pointwise node that is left is inlined into the loop that reads it, if
// that computes no element twice or the node is cheap.
#include "schedule/fusion.h"

#include <algorithm>
#include <map>

#include "base/check.h"
#include "ir/builder.h"
#include "ir/matmul.h"

namespace ingot {
namespace {

using Kind = Role::Kind;

// Bounds one kernel's compile time and its count of arguments.
constexpr int most_nodes_per_step = 48;

bool is_generator(const Node& node) {
  return node.as<op::Iota>() || node.as<op::Sizes>() || node.as<op::Random>();
}
bool is_windowed(const Node& node) { return node.as<op::Conv>() || node.as<op::Pool>(); }

bool same_points(const View& a, const View& b) {
  if (a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

/// The operand of a function of one value, such as its square; nothing for any other node.
std::optional<Value> sole_operand(const Node& node) {
  if (!node.as<op::Elementwise>() && !node.as<op::Cast>()) return std::nullopt;
  const bool is_one = std::ranges::count(node.inputs, node.inputs[0]) == std::ssize(node.inputs);
  return is_one ? std::optional(node.inputs[0]) : std::nullopt;
}

/// Whether the node gathers from a gather along an earlier axis, so that one indexed load can do both.
bool extends_gather(const Node& node) {
  const auto* outer = node.as<op::Gather>();
  const auto* inner = outer != nullptr ? node.inputs[0].as<op::Gather>() : nullptr;
  return inner != nullptr && inner->axis < outer->axis && node.inputs[1].rank() == 1 &&
         node.inputs[0].input(1).rank() == 1;
}

/// The values that make this one, if they are a little integer arithmetic on its coordinates. Else none.
std::vector<Value> place_arithmetic(Value value) {
  constexpr std::size_t most_values = 128;
  std::vector<Value> values = {value};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Node& node = *values[i].node;
    const bool is_number = node.as<op::Constant>() && node.types[0].elements() == 1;
    if (values.size() > most_values || !is_integer(node.types[0].dtype) ||
        !(is_number || is_generator(node) || is_view(node.op) || node.as<op::Elementwise>() ||
          node.as<op::Cast>()))
      return {};
    values.insert(values.end(), node.inputs.begin(), node.inputs.end());
  }
  return values;
}

/// The node and the result that a reduction reads, itself or through a few functions of it alone.
std::pair<int, int> subject_of(const Node& reduction) {
  constexpr int deepest = 3;
  Value value = reduction.inputs[0];
  for (int depth = 0; depth < deepest; ++depth) value = sole_operand(*value.node).value_or(value);
  return {value.node->id, value.index};
}

/// The forward pass: forms the groups, and gives every value a layout. Pointwise nodes that join no group are
/// roots.
class Grouping {
 public:
  Grouping(const Graph& graph, Fusion& fusion, bool pairs_columns)
      : fusion_(fusion),
        lanes_read_(graph.nodes().size()),
        feeds_window_(graph.nodes().size()),
        is_mirrored_(graph.nodes().size()),
        last_user_(graph.nodes().size()),
        last_anchor_(graph.nodes().size(), -1) {
    for (const auto& node : graph.nodes()) {
      int& anchor = last_anchor_[node->id];
      for (const Value& input : node->inputs) anchor = std::max(anchor, last_anchor_[input.node->id]);
      if (!node->inputs.empty() && !is_view(node->op) && !is_pointwise(*node)) anchor = node->id;
    }
    for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
      const Node& node = **entry;
      if (const auto lane = lane_of(node); lane && pairs_columns)
        lanes_read_[node.inputs[0].node->id] |= 1 << *lane;
      if (const auto* slice = node.as<op::Slice>(); slice && std::ranges::count(slice->steps, -1) > 0)
        is_mirrored_[node.inputs[0].node->id] = true;
      const bool passes_wish = feeds_window_[node.id] && (node.as<op::Slice>() || node.as<op::Concat>());
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        if (passes_wish || (i == 0 && is_windowed(node))) feeds_window_[node.inputs[i].node->id] = true;
        last_user_[node.inputs[i].node->id] = &node;
      }
    }
    for (const auto& node : graph.nodes()) visit(*node);
  }

 private:
  /// How a value stands to the space of its group.
  struct Link {
    std::vector<const Node*> path;
    bool per_row = false;
    View layout;
  };

  void visit(const Node& node) {
    Role& role = fusion_.roles[node.id];
    for (const Value& input : node.inputs) role.group = std::max(role.group, fusion_.role(input).group);
    if (node.as<op::Input>() || node.as<op::Constant>()) {
      role.layout = dense_view(-1, node.types[0]);
    } else if (is_paired(node)) {
      Shape points = node.types[0].shape;
      points.back() = last_user_[node.id]->types[0].shape.back();
      role.layout = dense_view(-1, {node.types[0].dtype, points});
      start_group(node, role);
      fusion_.groups.back().is_paired = true;
    } else if (node.as<op::Slice>() && is_paired(*node.inputs[0].node)) {
      role.kind = Kind::member;
      role.layout = fusion_.groups[role.group].space;
      fusion_.groups[role.group].members.push_back(&node);
    } else if (is_view(node.op)) {
      visit_view(node, role);
    } else if (!join_group(node, role) && !join_sibling(node, role)) {
      role.layout = dense_view(-1, node.types[0], order_for(node));
      role.kind = Kind::root;
      if (!is_pointwise(node)) start_group(node, role);
    }
  }

  bool is_paired(const Node& node) const {
    return is_matmul(node.op) && node.uses == 2 && lanes_read_[node.id] == 3;
  }

  View layout_of(Value value) const {
    return value.index == 0 ? fusion_.role(value).layout : dense_view(-1, value.type());
  }

  void visit_view(const Node& node, Role& role) const {
    const bool is_empty = node.types[0].elements() == 0;
    const std::optional<View> view =
        is_empty ? dense_view(-1, node.types[0]) : apply_view(layout_of(node.inputs[0]), node.op);
    role.kind = view ? Kind::alias : Kind::root;
    if (view) role.source = fusion_.source(node.inputs[0]);
    role.layout = view ? *view : dense_view(-1, node.types[0]);
    if (view || !feeds_window_[node.id]) return;
    const View wished = dense_view(-1, node.types[0], channels_last_order(node.types[0].rank()));
    if (reshaped(wished, node.inputs[0].shape())) role.layout = wished;
  }

  AxisOrder order_for(const Node& node) const {
    const int rank = node.types[0].rank();
    if (is_windowed(node)) return channels_last_order(rank);
    if (node.as<op::Attention>() || node.as<op::MatMul>()) return order_that_reshapes_freely(node);
    if (!is_pointwise(node) && !reduced_axes_of(node) && !node.as<op::Concat>()) return row_major_order(rank);
    if (feeds_window_[node.id]) return channels_last_order(rank);
    if (node.as<op::Gather>()) {
      // Picking lines of an image, as a resize does, keeps its layout.
      const bool picks_lines = rank > 2 && node.inputs[1].rank() == 1;
      return picks_lines ? order_of(layout_of(node.inputs[0])) : row_major_order(rank);
    }

    // Follow the largest operand. A computed one outweighs a given one, whose order nobody chose.
    std::optional<View> leader;
    std::pair<std::int64_t, bool> best;
    for (const Value& input : node.inputs) {
      if (input.rank() != rank) continue;
      const View layout = layout_of(input);
      const std::pair weight(distinct_elements(layout).sample(),
                             fusion_.role(fusion_.source(input)).kind != Kind::given);
      if (leader && weight <= best) continue;
      leader = layout;
      best = weight;
    }
    return leader ? order_of(*leader) : row_major_order(rank);
  }

  /// Heads are usually transposed and then merged; storing them that way makes both free.
  AxisOrder order_that_reshapes_freely(const Node& node) const {
    const int rank = node.types[0].rank();
    const auto only_user = [&](const Node& used) { return used.uses == 1 ? last_user_[used.id] : nullptr; };
    const Node* user = only_user(node);
    // Attention's epilogue comes before that.
    const bool has_epilogue = node.as<op::Attention>() && takes_epilogue(node);
    while (has_epilogue && user != nullptr && is_pointwise(*user)) user = only_user(*user);
    const auto* transpose = user != nullptr ? user->as<op::Transpose>() : nullptr;
    return transpose != nullptr && transpose->permutation.back() == rank - 1 ? transpose->permutation
                                                                             : row_major_order(rank);
  }

  void start_group(const Node& node, Role& role) {
    Group group{.members = {&node}, .space = role.layout, .reduced_axes = reduced_axes_of(node)};
    if (node.as<op::Reduce>()) {
      group.space = dense_view(-1, node.inputs[0].type(), order_for(node));
      role.per_row = true;
      reductions_[{subject_of(node), *group.reduced_axes}] = static_cast<int>(fusion_.groups.size());
    }
    role.kind = Kind::member;
    role.group = static_cast<int>(fusion_.groups.size());
    fusion_.groups.push_back(std::move(group));
  }

  /// Nothing unless each point of the value is one point, or one row, of a member of `group`.
  std::optional<Link> link_to(int group, Value value) const {
    std::vector<const Node*> views;
    for (; fusion_.role(value).kind == Kind::alias; value = value.input(0)) views.push_back(value.node);
    const Role& member = fusion_.role(value);
    if (member.kind != Kind::member) return std::nullopt;
    const View& space = fusion_.groups[group].space;
    Link link{member.path, member.per_row, member.layout};
    for (auto view = views.rbegin(); view != views.rend(); ++view) {
      const Node& node = **view;
      if (is_reversible(node)) {
        link.path.push_back(&node);
        const std::optional<View> layout = apply_view(link.layout, node.op);
        if (!layout) return std::nullopt;
        link.layout = *layout;
      } else if (node.as<op::Broadcast>() && link.per_row && link.path.empty() &&
                 node.types[0].shape == space.shape) {
        link = {{}, false, space};
      } else {
        return std::nullopt;
      }
    }
    return link;
  }

  /// Whether the node has one user, in a later step, and would leave fewer bytes to move if inlined there: it
  /// widens its operand, or feeds a reduction from an operand that others need too.
  bool belongs_with_its_user(const Node& node) const {
    const Node* user = last_user_[node.id];
    if (node.uses != 1 || user == nullptr) return false;
    const bool widens = (node.as<op::Cast>() || node.as<op::Dequantize>()) &&
                        size_of(node.types[0].dtype) > size_of(node.inputs[0].dtype());
    if (reduced_axes_of(*user)) {
      const bool shares = sole_operand(node) && node.inputs[0].node->uses > std::ssize(node.inputs) &&
                          size_of(node.types[0].dtype) >= size_of(node.inputs[0].dtype());
      return (widens || shares) && !fusion_.groups[fusion_.roles[node.id].group].reduced_axes;
    }
    return widens && is_pointwise(*user) && !reads_at_other_points(*user, 0) &&
           last_anchor_[user->id] > last_anchor_[node.id];
  }

  /// Whether the node's last user also reads something that has yet to be computed.
  bool waits_for_later_work(const Node& node) const {
    const Node* user = last_user_[node.id];
    return user != nullptr && is_pointwise(*user) && std::ranges::any_of(user->inputs, [&](Value input) {
             return input.node->id > node.id && !input.node->is_constant;
           });
  }

  bool join_group(const Node& node, Role& role) {
    const std::optional<std::vector<int>> axes = reduced_axes_of(node);
    if (role.group < 0 || reads_at_other_points(node, 0) || (!is_pointwise(node) && !axes)) return false;
    // Codes that are stored in any case are cheaper to read again than their values are to store.
    if (node.as<op::Dequantize>() && (node.inputs[0].node->uses > 1 || waits_for_later_work(node)))
      return false;
    if (belongs_with_its_user(node)) return false;
    Group& group = fusion_.groups[role.group];
    const bool is_open = group.reduced_axes || takes_epilogue(*group.members[0]);
    if (!is_open || std::ssize(group.members) >= most_nodes_per_step) return false;

    std::optional<Link> link;
    for (const Value& input : node.inputs) {
      if (fusion_.role(input).group != role.group) continue;
      // A later loop reads that value beside its mirror image, and can do this work with no further store.
      if (is_mirrored_[input.node->id] && fusion_.role(input).kind == Kind::alias) return false;
      std::optional<Link> next = link_to(role.group, input);
      if (!next || (link && (link->per_row != next->per_row || !same_points(link->layout, next->layout))))
        return false;
      link = std::move(next);
    }
    if (axes && (axes != group.reduced_axes || link->per_row || !link->path.empty())) return false;

    role.kind = Kind::member;
    role.path = std::move(link->path);
    role.per_row = link->per_row || node.as<op::Reduce>();
    role.layout = node.as<op::Reduce>() ? row_layout(group) : link->layout;
    role.layout.dtype = node.types[0].dtype;
    group.members.push_back(&node);
    return true;
  }

  /// Reductions of one value over the same axes, such as its minimum and its maximum, read it together.
  bool join_sibling(const Node& node, Role& role) {
    const auto* reduce = node.as<op::Reduce>();
    if (reduce == nullptr) return false;
    const auto sibling = reductions_.find({subject_of(node), reduce->axes});
    if (sibling == reductions_.end() || sibling->second <= role.group) return false;
    Group& group = fusion_.groups[sibling->second];
    if (std::ssize(group.members) >= most_nodes_per_step) return false;
    role.kind = Kind::member;
    role.group = sibling->second;
    role.per_row = true;
    role.layout = row_layout(group);
    role.layout.dtype = node.types[0].dtype;
    group.members.push_back(&node);
    return true;
  }

  /// All the per-row members of a group start from one layout, so that `same_points` can compare them.
  View row_layout(const Group& group) const {
    const Role& anchor = fusion_.roles[group.members[0]->id];
    if (anchor.per_row) return anchor.layout;
    TensorType type{group.space.dtype, group.space.shape};
    for (const int axis : *group.reduced_axes) type.shape[axis] = 1;
    return dense_view(-1, type, order_of(group.space));
  }

  Fusion& fusion_;
  /// A bit for each lane that some Slice takes of the node.
  std::vector<int> lanes_read_;
  std::vector<bool> feeds_window_;
  /// Whether some Slice reads the node backwards.
  std::vector<bool> is_mirrored_;
  std::vector<const Node*> last_user_;
  /// The id of the last node, neither a view nor pointwise, that each depends on or is.
  std::vector<int> last_anchor_;
  /// The last group that a Reduce started, by its subject and its axes.
  std::map<std::pair<std::pair<int, int>, std::vector<int>>, int> reductions_;
};

/// The backward pass: moves each root into the loop that reads it, where that computes no element twice.
class Inlining {
 public:
  Inlining(const Graph& graph, Fusion& fusion)
      : fusion_(fusion), readers_(graph.nodes().size(), unread), is_recomputed_(graph.nodes().size()) {
    for (const Value& output : graph.outputs()) read_by(output, memory);
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) visit(**node);
  }

 private:
  // A reader is a number for one loop seen through one chain of views, or one of these.
  static constexpr int unread = -1;
  static constexpr int several = -2;
  static constexpr int memory = -3;

  void read_by(Value value, int reader) {
    int& known = readers_[value.node->id];
    known = known == unread || known == reader ? reader : std::min({known, reader, several});
  }

  /// `loop` is a node's id, or a group's anchor's.
  int reader_for(int loop, int parent, const Node* view) {
    const auto [entry, is_new] =
        numbers_.try_emplace({loop, parent, view != nullptr ? view->id : -1}, loops_.size());
    if (is_new) loops_.push_back(loop);
    return entry->second;
  }

  int reader_through(int reader, const Node& view) {
    return reader < 0 ? reader : reader_for(loops_[reader], reader, &view);
  }

  /// Whether computing the node again costs no more than reading it.
  bool is_cheap(const Node& node) const {
    if (node.as<op::Cast>() && size_of(node.types[0].dtype) > size_of(node.inputs[0].dtype())) return true;
    if (is_recomputed_[node.id]) return true;
    constexpr int deepest = 3;
    const Node* step = &node;
    for (int depth = 0; depth < deepest && (step->as<op::Cast>() || step->as<op::CheckIndex>()); ++depth) {
      step = fusion_.source(step->inputs[0]).node;
    }
    return is_generator(*step) || step->as<op::Input>() || step->as<op::Dequantize>();
  }

  /// Whether all that might be inlined with the value is arithmetic that cannot fault, whatever it is given.
  bool is_harmless_in_padding(Value value) const {
    constexpr std::size_t most_values = 32;
    std::vector<Value> values = {value};
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Value source = fusion_.source(values[i]);
      if (fusion_.role(source).kind != Kind::root) continue;
      const bool is_harmless = source.as<op::Cast>() || source.as<op::Quantize>() ||
                               source.as<op::Dequantize>() ||
                               (source.as<op::Elementwise>() && is_float(source.node->inputs.back().dtype()));
      if (!is_harmless || values.size() > most_values) return false;
      values.insert(values.end(), source.node->inputs.begin(), source.node->inputs.end());
    }
    return true;
  }

  void visit(const Node& node) {
    Role& role = fusion_.roles[node.id];
    int reader = readers_[node.id];
    if (role.kind == Kind::alias) {
      reader = node.as<op::Broadcast>() ? std::min(reader, several) : reader_through(reader, node);
    } else if (role.kind == Kind::member) {
      reader = member_reader(node, role);
    } else if (role.kind == Kind::root) {
      const bool fits = reader >= 0 && !is_view(node.op) && ++sizes_[loops_[reader]] < most_nodes_per_step;
      if (fits || is_generator(node) || (reader != memory && is_cheap(node))) {
        role.kind = Kind::inlined;
      } else {
        reader = reader_for(node.id, -1, nullptr);
      }
    }

    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Value input = node.inputs[i];
      const bool spreads = (node.as<op::Gather>() || node.as<op::Pad>()) && i == 1;
      if (i == 0 && extends_gather(node)) {
        is_recomputed_[input.node->id] = true;
        read_by(input, several);
      } else if (reads_at_other_points(node, i)) {
        const bool may_inline = node.as<op::Pad>() && is_harmless_in_padding(input);
        read_by(input, may_inline ? reader_through(reader, node) : memory);
      } else if (spreads) {
        read_by(input,
                input.type().elements() == node.types[0].elements() ? reader_through(reader, node) : several);
        if (node.inputs[0].as<op::Constant>()) {
          for (const Value& part : place_arithmetic(input)) is_recomputed_[part.node->id] = true;
        }
      } else {
        read_by(input, reader);
      }
      Role& source = fusion_.roles[fusion_.source(input).node->id];
      if (role.kind != Kind::alias && (role.kind != Kind::member || role.group != source.group))
        source.escapes = true;
    }
  }

  int member_reader(const Node& node, const Role& role) {
    if (!is_pointwise(node) && !reduced_axes_of(node)) return memory;
    const int loop = fusion_.groups[role.group].members[0]->id;
    const bool runs_per_row = role.per_row && !node.as<op::Reduce>();
    int reader = reader_for(loop, runs_per_row ? -2 : -1, nullptr);
    for (const Node* view : role.path) reader = reader_through(reader, *view);
    return reader;
  }

  Fusion& fusion_;
  std::vector<int> readers_;
  /// The Gathers that another one extends, and the arithmetic that picks a table's rows by their places.
  std::vector<bool> is_recomputed_;
  std::map<std::tuple<int, int, int>, int> numbers_;
  std::vector<int> loops_;
  std::map<int, int> sizes_;
};

}  // namespace

Fusion plan_fusion(const Graph& graph, bool pairs_columns) {
  Fusion fusion{.roles = std::vector<Role>(graph.nodes().size())};
  const Grouping grouping(graph, fusion, pairs_columns);
  const Inlining inlining(graph, fusion);
  for (const Value& output : graph.outputs()) fusion.roles[fusion.source(output).node->id].escapes = true;
  return fusion;
}

bool is_pointwise(const Node& node) {
  return node.as<op::Elementwise>() || node.as<op::Cast>() || node.as<op::Bitcast>() ||
         node.as<op::Quantize>() || node.as<op::Dequantize>() || node.as<op::CheckIndex>() ||
         node.as<op::Watch>() || node.as<op::Gather>() || node.as<op::Pad>() || is_generator(node);
}

bool reads_at_other_points(const Node& node, int operand) {
  return operand == 0 && (node.as<op::Gather>() || node.as<op::Pad>());
}

std::optional<std::vector<int>> reduced_axes_of(const Node& node) {
  if (const auto* reduce = node.as<op::Reduce>()) return reduce->axes;
  if (const auto* normalize = node.as<op::Normalize>()) return normalize->axes;
  if (const auto* softmax = node.as<op::Softmax>()) return std::vector{softmax->axis};
  return std::nullopt;
}

bool takes_epilogue(const Node& node) {
  // Attention in 8 bits has its result to scale, and nearly always to quantize.
  return is_matmul(node.op) || is_windowed(node) ||
         (node.as<op::Attention>() && size_of(node.inputs[0].dtype()) == 1);
}

bool is_reversible(const Node& node) { return node.as<op::Reshape>() || node.as<op::Transpose>(); }

Op inverse_of(const Node& node) {
  if (const auto* transpose = node.as<op::Transpose>())
    return op::Transpose{inverse_permutation(transpose->permutation)};
  return op::Reshape{node.inputs[0].shape()};
}

}  // namespace ingot
