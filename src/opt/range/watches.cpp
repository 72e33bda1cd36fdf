// Places the run-time checks for overflow. A forward pass tracks how an overflow upstream would show in each
// value: in every wrong element, or somewhere in every wrong line along an axis. A check goes in only before
// a node that would erase that evidence, so a few cover a whole network.
#include "opt/range/watches.h"

#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/range/ranges.h"
#include "weights/statistics.h"

namespace ingot::opt {
namespace {

/// The margin covers the rounding of everything that the bound was proven from.
bool fits(const Bounds& bounds) { return bounds.magnitude() <= largest_half / 2; }

bool only_moves(Value value) {
  return is_view(value.node->op) || value.as<op::Concat>() || value.as<op::Pad>() || value.as<op::Gather>();
}

/// Whether a narrowed node can overflow although its operands have not.
bool may_overflow(Value value, const ValueBounds& bounds) {
  if (value.dtype() != DType::f32 || fits(bounds(value))) return false;
  const auto least_operand = [&] {
    return std::min(bounds(value.input(0)).magnitude(), bounds(value.input(1)).magnitude());
  };
  // This much is lost in rounding at the top of the range.
  constexpr double unseen_term = 8;
  if (is_any(value, {Fn::add, Fn::sub})) return least_operand() > unseen_term;
  if (value.is(Fn::mul)) return least_operand() > 1;
  if (value.is(Fn::div)) return bounds(value.input(1)).least_magnitude() < 1;
  if (const std::optional<Reduction> reduction = reduction_of(*value.node))
    return reduction->combine == Combine::sum || reduction->combine == Combine::product;
  return !only_moves(value) && !value.as<op::Attention>() && !value.as<op::Normalize>() &&
         !is_any(value, {Fn::neg, Fn::abs, Fn::min, Fn::max, Fn::select, Fn::sqrt, Fn::silu, Fn::gelu,
                         Fn::gelu_tanh});
}

/// Whether the value is rounded to 16 bits for a narrowed reader, and may not fit.
bool may_overflow_when_cast(Value value, const ValueBounds& bounds, std::span<const Narrowing> narrowing) {
  return value.dtype() == DType::f32 && narrowing[value.node->id] != Narrowing::whole &&
         constant_of(view_chain(value).source) == nullptr && !fits(bounds(value));
}

/// How an overflow upstream would show in a value.
struct Trail {
  /// Watching this value is enough to catch it. Null if no overflow can reach here. Where it is not the value
  /// itself, the value is a function of it alone, element by element.
  Value root;
  /// Every wrong element is infinite or NaN.
  bool in_elements = false;
  /// If not -1: every wrong line along this axis holds NaN or plus infinity, which a ReLU lets through. An
  /// element that has itself fallen to minus infinity is aside, since a ReLU rightly makes it zero.
  int in_lines = -1;
};

class Trails {
 public:
  Trails(const Graph& graph, const ValueBounds& bounds, std::span<const Narrowing> narrowing)
      : bounds_(bounds), narrowing_(narrowing), trails_(graph.nodes().size()) {
    for (const auto& node : graph.nodes()) {
      if (narrowing[node->id] == Narrowing::whole) {
        trails_[node->id] = follow(node->result());
        continue;
      }
      for (int i = 0; i < std::ssize(node->inputs); ++i) watch(trail_of(*node, i));
    }
    for (const Value& output : graph.outputs()) watch(live(trails_[output.node->id]));
  }

  Watches watches;

 private:
  void watch(const Trail& trail) {
    if (trail.root) watches.insert(trail.root);
  }

  Trail live(const Trail& trail) const {
    return watches.contains(trail.root) || covered_.contains(trail.root) ? Trail() : trail;
  }

  Trail trail_of(const Node& reader, int i) const {
    const Value operand = reader.inputs[i];
    const bool is_cast =
        narrows_operand(reader, i, narrowing_) && may_overflow_when_cast(operand, bounds_, narrowing_);
    return live(is_cast ? Trail{operand, true} : trails_[operand.node->id]);
  }

  /// The operands that an overflow can reach.
  std::vector<int> suspects(const Node& node) const {
    std::vector<int> numbers;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (trail_of(node, i).root) numbers.push_back(i);
    }
    return numbers;
  }

  Trail follow(Value value) {
    const Node& node = *value.node;
    if (value.as<op::Normalize>()) return follow_norm(value);
    if (const std::optional<Trail> trail = as_function_of_root(value)) return *trail;
    int line_axis = lines_after(value);
    if (line_axis < 0 || sums_products(*value.node)) {
      for (const int i : suspects(node)) {
        if (!marks_elements(value, i)) watch(trail_of(node, i));
      }
      line_axis = lines_after(value);
    }
    const std::vector<int> left = suspects(node);
    if (left.empty() && !may_overflow(value, bounds_)) return {};
    return {value, std::ranges::all_of(left, [&](int i) { return marks_elements(value, i); }), line_axis};
  }

  /// A norm turns any infinity into NaN, and a check costs less in its kernel than in a product's epilogue.
  Trail follow_norm(Value value) {
    const Trail operand = trail_of(*value.node, 0);
    if (operand.in_elements || (operand.in_lines >= 0 && operand.root == value.input(0))) {
      watches.insert(value);
      covered_.insert(operand.root);
    } else {
      watch(operand);
    }
    return {};
  }

  /// An activation such as x * clamp(x) may lose the trail on the way, and pick it up again from x.
  std::optional<Trail> as_function_of_root(Value value) const {
    const Node& node = *value.node;
    const std::vector<int> numbers = suspects(node);
    if (!value.as<op::Elementwise>() || numbers.empty()) return std::nullopt;
    const Value root = trail_of(node, numbers[0]).root;
    if (!std::ranges::all_of(numbers, [&](int i) { return trail_of(node, i).root == root; }))
      return std::nullopt;
    const auto marks = [&](int i) { return marks_elements(value, i); };
    bool in_elements = std::ranges::any_of(numbers, marks);
    if (value.is(Fn::select)) {
      if (numbers[0] != 0) return std::nullopt;
      in_elements = marks(1) && marks(2);
    }
    if (!may_overflow(value, bounds_)) return Trail{root, in_elements, lines_after(value)};
    return in_elements ? std::optional(Trail{value, true, lines_after(value)}) : std::nullopt;
  }

  /// Whether every element that operand `i` makes wrong is infinite or NaN.
  bool marks_elements(Value value, int i) const {
    const Trail trail = trail_of(*value.node, i);
    if (sums_products(*value.node) && i == 0 && trail.in_lines >= 0) {
      const auto* conv = value.as<op::Conv>();
      if (conv != nullptr ? conv->groups == 1 && trail.in_lines == 1
                          : trail.in_lines == value.input(0).rank() - 1)
        return true;
    }
    if (!trail.in_elements) return false;
    if (value.as<op::Attention>()) return i == 2;
    if (value.is(Fn::div)) return i == 0;
    if (const std::optional<Reduction> reduction = reduction_of(*value.node))
      return reduction->combine == Combine::sum;
    return only_moves(value) || sums_products(*value.node) ||
           is_any(value, {Fn::add, Fn::sub, Fn::mul, Fn::neg, Fn::abs, Fn::select, Fn::sqrt, Fn::silu,
                          Fn::gelu, Fn::gelu_tanh});
  }

  /// The `in_lines` of the result.
  int lines_after(Value value) const {
    const Node& node = *value.node;
    const std::vector<int> numbers = suspects(node);
    if (sums_products(*value.node)) {
      const auto* conv = value.as<op::Conv>();
      const int axis = conv != nullptr ? 1 : value.rank() - 1;
      if (numbers.empty()) return axis;
      // An infinity times weights of both signs gives plus infinity in some channel.
      const Weight* weights = weight_encoding(node.op) != nullptr ? nullptr : constant_of(value.input(1));
      const bool fills = weights != nullptr && (conv != nullptr || weights->rank() == 2) &&
                         (conv == nullptr || conv->groups == 1) && marks_elements(value, 0) &&
                         has_both_signs(*weights, output_axis_of_weights(node));
      return fills ? axis : -1;
    }
    if (numbers.empty()) return -1;
    const int axis = trail_of(node, numbers[0]).in_lines;
    if (axis < 0 || !std::ranges::all_of(numbers, [&](int i) { return trail_of(node, i).in_lines == axis; }))
      return -1;
    if (value.is(Fn::add) || value.as<op::Concat>() || value.as<op::Pad>()) return axis;
    if (value.is(Fn::max)) return bounds_(value).low >= -largest_half / 2 ? axis : -1;
    if (is_view(node.op)) return viewed_axis(value, axis);
    const bool is_positive = bounds_(node.inputs[numbers[0]]).low >= 0;
    if (value.is(Fn::mul) || value.is(Fn::div))
      return is_positive && numbers == std::vector{0} && bounds_(value.input(1)).low >= 0 ? axis : -1;
    const auto* pool = value.as<op::Pool>();
    if (pool == nullptr || axis != 1) return -1;
    return pool->combine == Combine::max || (pool->combine == Combine::sum && is_positive) ? axis : -1;
  }

  /// Where a view puts whole lines along `axis`, or -1.
  static int viewed_axis(Value view, int axis) {
    if (const auto* transpose = view.as<op::Transpose>())
      return inverse_permutation(transpose->permutation)[axis];
    const Value operand = view.input(0);
    if (!view.as<op::Reshape>()) return view.dim(axis) == operand.dim(axis) ? axis : -1;
    for (const AxisGroup& group : reshape_groups(operand.shape(), view.shape())) {
      if (group.to.size() == 1 && std::ranges::count(group.from, axis) > 0) return group.to[0];
    }
    return -1;
  }

  const ValueBounds& bounds_;
  std::span<const Narrowing> narrowing_;
  /// By node, for those that are narrowed whole.
  std::vector<Trail> trails_;
  /// The values whose overflow a later watch is sure to see.
  Watches covered_;
};

}  // namespace

Watches watches_at_ends(const Graph& graph, const ValueBounds& bounds, std::span<const Narrowing> narrowing) {
  return Trails(graph, bounds, narrowing).watches;
}

Watches watches_at_sources(const Graph& graph, const ValueBounds& bounds,
                           std::span<const Narrowing> narrowing, bool carriers) {
  Watches watches;
  for (const auto& node : graph.nodes()) {
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      if (narrows_operand(*node, i, narrowing) && may_overflow_when_cast(node->inputs[i], bounds, narrowing))
        watches.insert(node->inputs[i]);
    }
    if (narrowing[node->id] != Narrowing::whole) continue;
    const Value value = node->result();
    const bool carries = value.dtype() == DType::f32 && !is_view(node->op) && !fits(bounds(value));
    if (carriers ? carries : may_overflow(value, bounds)) watches.insert(value);
  }
  return watches;
}

}  // namespace ingot::opt
