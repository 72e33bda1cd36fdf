#include "opt/range/underflow.h"

#include <cmath>

#include "opt/match.h"
#include "opt/range/ranges.h"

namespace ingot::opt {
namespace {

constexpr double no_floor = std::numeric_limits<double>::infinity();

/// What a value's readers ask of it.
struct Need {
  /// The least magnitude at which its digits still count.
  double floor = no_floor;
  /// Whether that holds for each element, as under a logarithm, or only for the largest, as under a norm.
  bool of_each = false;
  /// Whether a product sums it to an element that may be small by cancellation.
  bool is_summand = false;
  /// Whether it is more than a negligible term of the outputs.
  bool shows = false;
  /// Whether some output shrinks as it does.
  bool scales_output = false;
};

bool is_product(const Node& node) {
  return node.as<op::MatMul>() || node.as<op::Conv>() || node.as<op::MatMul4Bit>();
}

bool is_sum(Value value) { return value.is(Fn::add) || value.is(Fn::sub); }

/// Whether a small result comes from an operand that is not small.
bool is_exponential(Value value) {
  return value.is(Fn::exp) || value.is(Fn::sigmoid) || value.as<op::Softmax>();
}

/// Whether operand `i` must be small for the result to be.
bool shrinks_with(Value value, int i) {
  if (value.as<op::Gather>() || value.is(Fn::div) || value.is(Fn::pow)) return i == 0;
  for (const Fn fn : {Fn::rsqrt, Fn::log, Fn::cos, Fn::acos, Fn::cosh, Fn::acosh}) {
    if (value.is(fn)) return false;
  }
  return !value.as<op::Quantize>() && subgraphs(value.node->op).empty();
}

class Search {
 public:
  Search(const Graph& graph, const ValueBounds& bounds, bool inputs_are_small)
      : bounds_(bounds), needs_(graph.nodes().size()) {
    const std::size_t count = needs_.size();
    found = {std::vector<bool>(count), std::vector<bool>(count), std::vector<double>(count)};
    for (const Value& output : graph.outputs())
      ask(output, {.floor = inputs_are_small ? 0 : no_floor, .shows = true, .scales_output = true});
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) visit(**node);
  }

  Underflows found;

 private:
  /// Returns whether float16 may be too coarse for what is asked.
  bool ask(Value value, const Need& more) {
    const Bounds bounds = bounds_(value);
    Need& need = needs_[value.node->id];
    need.shows |= more.shows;
    need.scales_output |= more.scales_output && bounds.power > 0;
    if (!is_float(value.dtype())) return false;
    const double floor = std::max(more.floor, bounds.least_magnitude());
    const bool has_floor =
        floor < least_normal_half && (more.of_each || bounds.fades) && !value.node->is_constant;
    if (has_floor) {
      need.floor = std::min(need.floor, floor);
      need.of_each |= more.of_each;
    }
    need.is_summand |= more.is_summand;
    const bool is_small =
        has_floor || more.is_summand || (more.shows && bounds.scale > 0 && bounds.scale < least_normal_half);
    if (is_small) found.gives_small[value.node->id] = true;
    return is_small;
  }

  void visit(Node& node) {
    if (node.types.empty()) return;
    const Value value = node.result();
    const Need need = needs_[node.id];
    if (const Bounds bounds = bounds_(value); need.scales_output && bounds.scale > 0) {
      // The typical element lies a few times below the largest, which is what a sample of an input finds.
      constexpr double margin = 2;
      found.least_input[node.id] = std::pow(margin * least_normal_half / bounds.scale, 1 / bounds.power);
    }
    bool reads_small = ask_as_magnifier(value);
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      reads_small |= ask(node.inputs[i], passed_on(value, i, need));
    found.reads_small[node.id] = reads_small;
  }

  bool ask_as_magnifier(Value value) {
    const Need of_each = {.floor = 0, .of_each = true};
    if (const auto* norm = value.as<op::Normalize>())
      return ask(value.input(0), {.floor = std::sqrt(norm->epsilon)});
    if (value.is(Fn::log) || value.is(Fn::sqrt) || value.is(Fn::rsqrt) ||
        (value.is(Fn::pow) && scalar_of(value.input(1)).value_or(0) < 1)) {
      return ask(value.input(0), of_each);
    }
    if (!value.is(Fn::div)) return false;
    const Value divisor = view_chain(value.input(1)).source;
    const bool is_count = divisor.as<op::Cast>() && !is_float(divisor.input(0).dtype());
    if (is_count || !ask(value.input(1), of_each)) return false;
    ask(value.input(0), {.floor = bounds_(divisor).least_magnitude()});
    return true;
  }

  Need passed_on(Value value, int i, Need need) const {
    const Node& node = *value.node;
    const Bounds operand = bounds_(node.inputs[i]);
    const Bounds result = bounds_(value);
    // Beside 1, a tiny exponent or score is as good as zero.
    if (is_exponential(value) || (value.as<op::Attention>() && i != 2))
      return {.shows = need.shows && operand.scale >= least_normal_half};
    if (!shrinks_with(value, i)) return {.shows = need.shows};
    if (is_sum(value)) {
      constexpr double negligible = 1.0 / 256;
      need.shows &= operand.scale >= negligible * result.scale;
      need.scales_output &= operand.power <= result.power;
    }
    if (is_product(node) || value.as<op::Attention>() || value.as<op::Normalize>())
      need.is_summand = is_product(node) && need.of_each;
    const std::optional<Reduction> reduction = reduction_of(node);
    if (is_product(node) || value.as<op::Attention>() || value.as<op::Normalize>() ||
        (reduction &&
         (reduction->combine == Combine::max || !is_at_most(reduction->terms, longest_short_sum)))) {
      need.of_each = false;
    }
    if (value.as<op::Normalize>() && result.power == 0) need.floor = no_floor;
    if (value.is(Fn::sqrt)) need.floor *= need.floor;
    if (value.is(Fn::mul) && node.inputs[0] == node.inputs[1]) need.floor = std::sqrt(need.floor);
    return need;
  }

  const ValueBounds& bounds_;
  std::vector<Need> needs_;
};

}  // namespace

Underflows find_underflows(const Graph& graph, const ValueBounds& bounds, bool inputs_are_small) {
  return Search(graph, bounds, inputs_are_small).found;
}

}  // namespace ingot::opt
