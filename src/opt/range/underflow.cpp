// A backward dataflow analysis. Each reader passes its operands a Need, the smallest magnitude whose digits
// it depends on, and a value is too small for float16 if its Bounds let it fall that low. This cannot be left
// to a run-time check as overflow is: an element that has underflowed looks like any other zero.
#include "opt/range/underflow.h"

#include <cmath>

#include "opt/match.h"
#include "opt/range/ranges.h"

namespace ingot::opt {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// What a value's readers ask of it.
struct Need {
  /// The least magnitude at which its digits still count.
  double floor = infinity;
  /// Whether that holds for each element, as under a logarithm, or only for the largest, as under a norm.
  bool of_each = false;
  /// Whether a product sums it to an element that may be small by cancellation.
  bool is_summand = false;
  /// Whether it is more than a negligible term of the outputs.
  bool shows = false;
  /// A value upstream whose scale is below this is amplified so much that its underflow would show. It is
  /// infinite where a result shrinks with the value, whatever the gain.
  double exposure = 0;
  /// Whether it leads to a value that is so exposed, which shrinks with it.
  bool is_at_risk = false;
};

/// Whether operand `i` is an exponent, which counts beside 1.
bool is_exponent(Value value, int i) {
  return is_any(value, {Fn::exp, Fn::sigmoid}) || value.as<op::Softmax>() ||
         (value.as<op::Attention>() && i != 2);
}

/// Whether operand `i` must be small for the result to be.
bool shrinks_with(Value value, int i) {
  if (value.as<op::Gather>() || value.is(Fn::div) || value.is(Fn::pow)) return i == 0;
  return !value.as<op::Quantize>() &&
         !is_any(value, {Fn::rsqrt, Fn::log, Fn::cos, Fn::acos, Fn::cosh, Fn::acosh});
}

/// Whether the result draws on so many elements that only the largest count.
bool blends(Value value) {
  // A complex number's magnitude is as small as its two parts.
  constexpr std::int64_t most_parts = 2;
  const std::optional<Reduction> reduction = reduction_of(*value.node);
  return sums_products(*value.node) || value.as<op::Attention>() || value.as<op::Normalize>() ||
         (reduction && (reduction->combine == Combine::max || !is_at_most(reduction->terms, most_parts)));
}

class Search {
 public:
  Search(const ValueBounds& bounds, bool inputs_are_small)
      : bounds_(bounds), inputs_are_small_(inputs_are_small) {}

  void walk(const Graph& graph, const Need& of_outputs) {
    for (const Value& output : graph.outputs()) ask(output, of_outputs);
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) visit(**node);
  }

  Underflows found;

 private:
  /// Returns whether float16 may be too coarse for what is asked.
  bool ask(Value value, Need more) {
    const Bounds bounds = bounds_(value);
    Need& need = needs_[value.node];
    need.shows |= more.shows;
    if (!is_float(value.dtype())) return false;
    bool is_small = more.is_summand || (more.shows && bounds.scale > 0 && bounds.scale < least_normal_half);
    need.is_summand |= more.is_summand;

    const double floor = std::max(more.floor, bounds.least_magnitude());
    if (floor < least_normal_half && !value.node->is_constant) {
      if (more.of_each || bounds.fades) {
        is_small = true;
        need.floor = std::min(need.floor, floor);
        need.of_each |= more.of_each;
      }
      if (bounds.power > 0) more.exposure = infinity;
    }

    Underflow& underflow = found[value.node];
    if (more.exposure > 0 && (bounds.power > 0 || bounds.decays)) {
      need.exposure = std::max(need.exposure, more.exposure);
      const bool is_at_risk = bounds.scale > 0 && bounds.scale < more.exposure;
      underflow.is_exposed = need.is_at_risk |= is_at_risk || more.is_at_risk;
      is_small |= is_at_risk && (bounds.decays || inputs_are_small_);
      // The typical element lies a few times below the largest, which is what is watched.
      constexpr double margin = 2;
      if (is_at_risk && bounds.power > 0)
        underflow.least_input = std::pow(margin * least_normal_half / bounds.scale, 1 / bounds.power);
    }
    underflow.gives_small |= is_small;
    return is_small;
  }

  void visit(Node& node) {
    if (node.types.empty()) return;
    const Need need = needs_[&node];
    if (const std::vector<Graph*> bodies = subgraphs(node.op); !bodies.empty()) {
      for (const Graph* body : bodies) {
        walk(*body, need);
        for (std::size_t i = 0; i < body->inputs().size(); ++i)
          ask(node.inputs[i + 1], needs_[body->inputs()[i].node]);
      }
      return;
    }
    const Value value = node.result();
    bool reads_small = ask_as_magnifier(value);
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      reads_small |= ask(node.inputs[i], passed_on(value, i, need));
    found[&node].reads_small |= reads_small;
  }

  bool ask_as_magnifier(Value value) {
    const Need of_each = {.floor = 0, .of_each = true};
    if (const auto* norm = value.as<op::Normalize>())
      return ask(value.input(0), {.floor = std::sqrt(norm->epsilon)});
    if (is_any(value, {Fn::log, Fn::sqrt, Fn::rsqrt}) ||
        (value.is(Fn::pow) && scalar_of(value.input(1)).value_or(0) < 1))
      return ask(value.input(0), of_each);
    if (!value.is(Fn::div) || is_count(value.input(1)) || !ask(value.input(1), of_each)) return false;
    ask(value.input(0), {.floor = bounds_(value.input(1)).least_magnitude()});
    return true;
  }

  /// The exposure of a term beside one of the scale `other`, whose own rounding hides smaller errors.
  static double beside(double other, const Bounds& term) { return term.scale * least_normal_half / other; }

  Need passed_on(Value value, int i, Need need) const {
    const Node& node = *value.node;
    const Bounds operand = bounds_(node.inputs[i]);
    const Bounds other = bounds_(i == 0 ? node.inputs.back() : node.inputs.front());
    if (is_exponent(value, i))
      return {.shows = need.shows && operand.scale >= least_normal_half, .exposure = beside(1, operand)};
    if (is_any(value, {Fn::less, Fn::less_equal, Fn::equal, Fn::sign}) || value.as<op::Sort>()) {
      const bool has_threshold = node.inputs.size() > 1 && other.sets_scale();
      return {.shows = need.shows, .exposure = has_threshold ? beside(other.scale, operand) : infinity};
    }
    if (!shrinks_with(value, i)) return {.shows = need.shows};
    if (is_any(value, {Fn::add, Fn::sub})) {
      constexpr double negligible = 1.0 / 256;
      need.shows &= operand.scale >= negligible * other.scale;
      // What follows a sum that does not shrink asks nothing of it, but a large gain may have come before.
      if (other.sets_scale()) {
        need.exposure = need.shows ? beside(other.scale, operand) : 0;
        need.is_at_risk = false;
      }
      if (other.power > 0 && other.power < operand.power) need.exposure = 0;
    }
    if (sums_products(*value.node) || value.as<op::Attention>() || value.as<op::Normalize>())
      need.is_summand = sums_products(*value.node) && need.of_each;
    if (blends(value)) need.of_each = false;
    if (value.as<op::Normalize>()) need.floor = infinity;
    if (value.is(Fn::sqrt)) need.floor *= need.floor;
    if (value.is(Fn::mul) && node.inputs[0] == node.inputs[1]) need.floor = std::sqrt(need.floor);
    return need;
  }

  const ValueBounds& bounds_;
  bool inputs_are_small_;
  std::unordered_map<const Node*, Need> needs_;
};

}  // namespace

Underflows find_underflows(const Graph& graph, const ValueBounds& bounds, bool inputs_are_small) {
  Search search(bounds, inputs_are_small);
  search.walk(graph, {.shows = true, .exposure = infinity});
  return std::move(search.found);
}

}  // namespace ingot::opt
