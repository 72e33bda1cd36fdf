// Chooses the nodes for mixed precision. Backward passes mark what is sensitive to rounding. One forward pass
// then starts 16 bits at GEMMs, convolutions, attention and embedding tables, and spreads them to their
// readers until it meets a sensitive node or a value that may be out of range. Casts so fall at the ends of
// chains, where they fuse.
#include "opt/precision.h"

#include <algorithm>
#include <cmath>

#include "base/elements.h"
#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/range/bounds.h"
#include "opt/rules.h"
#include "weights/statistics.h"

namespace ingot::opt {
namespace {

bool applies_any(const Node& node, std::initializer_list<Fn> functions) {
  const auto* elementwise = node.as<op::Elementwise>();
  return elementwise != nullptr && std::ranges::find(functions, elementwise->fn) != functions.end();
}

/// The work that 16 bits make faster.
bool is_product(const Node& node) {
  return is_matmul(node.op) || node.as<op::Conv>() || node.as<op::Attention>();
}

/// An 8-bit product, perhaps less what its zero points add.
bool is_product_of_bytes(Value value) {
  for (int terms = 0; terms < 2 && value.is(Fn::sub); ++terms) value = value.input(0);
  return is_product(*value.node) && size_of(value.input(0).dtype()) == 1;
}

/// Whether precision asked of the node's result is not asked of its operands.
bool absorbs_error(const Node& node) {
  if (node.as<op::MatMul>()) return !is_at_most(node.inputs[0].dim(-1), longest_transform);
  return is_product(node) || node.as<op::Recurrent>() || node.as<op::Normalize>() || node.as<op::Quantize>();
}

bool solves_system(const Node& node) {
  return node.as<op::Cholesky>() || node.as<op::CholeskyInverse>() || node.as<op::TriangularSolve>();
}

bool magnifies_error(const Node& node) {
  const auto is_discrete = [](const TensorType& type) { return is_integer(type.dtype); };
  return node.as<op::Nms>() || node.as<op::Quantize>() || node.as<op::Bitcast>() || solves_system(node) ||
         applies_any(node, {Fn::floor, Fn::ceil, Fn::round, Fn::rem, Fn::sin, Fn::cos, Fn::tan}) ||
         (subgraphs(node.op).empty() && !node.as<op::Update>() &&
          std::ranges::any_of(node.types, is_discrete));
}

/// Whether the node's types are tied to something outside it.
bool has_fixed_types(const Node& node) {
  return node.as<op::Cast>() || node.as<op::Quantize>() || node.as<op::Dequantize>() ||
         node.as<op::Update>() || node.as<op::PagedAttention>() || binds_symbols(node.op) ||
         !subgraphs(node.op).empty();
}

/// A sum or a product of so many elements that it may leave float16's range.
bool is_long_reduction(const Node& node) {
  constexpr std::int64_t most_terms = 32;
  const auto [combine, terms] = reduction_of(node).value_or(Reduction());
  return combine == Combine::product || (combine == Combine::sum && !is_at_most(terms, most_terms));
}

bool is_power(const Node& node) {
  return applies_any(node, {Fn::pow, Fn::exp}) ||
         (applies_any(node, {Fn::mul}) && node.inputs[0] == node.inputs[1]);
}

/// Whether the node turns the accumulators of an 8-bit product into real values.
bool scales_accumulators(const Node& node) {
  if (!applies_any(node, {Fn::mul})) return false;
  const Value sums = node.inputs[0];
  return sums.as<op::Cast>() ? sums.input(0).dtype() == DType::i32 && is_product_of_bytes(sums.input(0))
                             : is_product_of_bytes(sums);
}

/// What a float32 value becomes.
enum class Width : std::uint8_t {
  /// Not float32.
  other,
  /// A constant or a view of one, which takes whichever type its user has.
  either,
  narrow,
  /// Stays float32 because nothing is gained by casting it yet.
  wide,
  /// Stays float32 while it is in an 8-bit product's epilogue, and is narrow once it has to be stored.
  pending,
  /// Stays float32, and may not fit the narrow type's range or digits, so the work that reads it stays too.
  extreme,
};

class Analysis {
 public:
  Analysis(const Graph& graph, DType type, std::span<const std::string> keep_float, const Misfits& misfits)
      : graph_(graph),
        type_(type),
        keep_float_(keep_float),
        misfits_(misfits),
        exact_(needs_every_bit(graph)),
        coded_(graph.nodes().size(), true),
        summed_(graph.nodes().size()),
        narrowing_(graph.nodes().size()),
        widths_(graph.nodes().size(), Width::other) {}

  std::vector<Narrowing> run() {
    find_coded_nodes();
    find_summed_nodes();
    for (const auto& node : graph_.nodes()) {
      Width& width = widths_[node->id] = choose_width(*node);
      if (width == Width::pending && misfits_.results[node->id]) width = Width::wide;
      if (multiplies_narrowly(*node)) narrowing_[node->id] = Narrowing::operands;
      if (width != Width::narrow) continue;
      if (!misfits_.results[node->id] && !misfits_.operands[node->id]) {
        narrowing_[node->id] = Narrowing::whole;
        continue;
      }
      width = Width::wide;
      if (!misfits_.operands[node->id] && sums_products(*node)) narrowing_[node->id] = Narrowing::operands;
    }
    for (const Value& output : graph_.outputs()) widen_ending(output);
    return std::move(narrowing_);
  }

 private:
  Width width_of(Value value) const {
    return value.dtype() == DType::f32 ? widths_[value.node->id] : Width::other;
  }

  bool reads(const Node& node, Width width) const {
    return std::ranges::any_of(node.inputs, [&](Value input) { return width_of(input) == width; });
  }

  /// A recurrent layer keeps its state and its results in float32. A rectified state may grow without bound,
  /// where no watch would see it.
  bool multiplies_narrowly(const Node& node) const {
    const auto* layer = node.as<op::Recurrent>();
    return layer != nullptr && layer->cell != op::Recurrent::Cell::relu &&
           node.inputs[0].dtype() == DType::f32 && widths_[node.id] == Width::wide &&
           !misfits_.operands[node.id];
  }

  /// Finds the values that are only quantized, after work that fuses with whatever makes them.
  void find_coded_nodes() {
    for (const Value& output : graph_.outputs()) coded_[output.node->id] = false;
    for (auto entry = graph_.nodes().rbegin(); entry != graph_.nodes().rend(); ++entry) {
      const Node& node = **entry;
      const bool fuses = node.as<op::Elementwise>() || node.as<op::Reshape>() || node.as<op::Transpose>();
      if (node.as<op::Quantize>() || (fuses && coded_[node.id])) continue;
      for (const Value& input : node.inputs) coded_[input.node->id] = false;
    }
  }

  void find_summed_nodes() {
    for (const auto& node : graph_.nodes()) {
      const auto* reduce = node->as<op::Reduce>();
      const auto* pool = node->as<op::Pool>();
      if ((reduce && reduce->combine == Combine::sum) || (pool && pool->combine == Combine::sum)) {
        summed_[view_chain(node->inputs[0]).source.node->id] = true;
      }
    }
  }

  Width choose_width(const Node& node) const {
    if (node.as<op::Constant>()) return Width::either;
    if (is_view(node.op)) {
      const Width width = width_of(node.inputs[0]);
      if (width == Width::pending && coded_[node.id]) return width;
      if (width == Width::pending) return exact_[node.id] ? Width::wide : Width::narrow;
      // With the cast before the view, a product can give its result unrounded.
      if (width == Width::narrow && exact_[node.id] && node.uses == 1) return Width::wide;
      return width == Width::either && !constant_of(view_chain(node.inputs[0]).source) ? Width::wide : width;
    }
    if (node.as<op::Random>() || (node.as<op::Cast>() && as_ramp(node.inputs[0]))) return Width::extreme;
    if (node.inputs.empty() || has_fixed_types(node)) return Width::wide;
    if (matches_any(keep_float_, node.origin) || solves_system(node)) return Width::extreme;
    if (node.as<op::Recurrent>()) return Width::wide;
    if (is_product(node)) {
      const bool stays = node.inputs[0].dtype() != DType::f32 || (exact_[node.id] && !absorbs_error(node));
      return stays ? Width::wide : Width::narrow;
    }
    if (scales_accumulators(node)) return Width::pending;
    if (is_long_reduction(node) || (summed_[node.id] && is_power(node)) || reads_extreme_constant(node)) {
      return Width::extreme;
    }
    if (reads(node, Width::extreme)) return restores_range(node) ? Width::wide : Width::extreme;
    if (exact_[node.id] && !absorbs_error(node)) return Width::wide;
    if (reads(node, Width::pending)) {
      // Of two products' results, one has to be stored.
      const auto is_pending = [&](Value input) { return width_of(input) == Width::pending; };
      if (std::ranges::count_if(node.inputs, is_pending) > 1) return Width::narrow;
      const bool is_simple =
          node.uses == 1 && applies_any(node, {Fn::add, Fn::sub, Fn::mul, Fn::min, Fn::max});
      return is_simple || (coded_[node.id] && node.as<op::Elementwise>()) ? Width::pending : Width::narrow;
    }
    const bool reads_table =
        (node.as<op::Gather>() || node.as<op::EmbeddingBag>()) && width_of(node.inputs[0]) == Width::either;
    return reads_table || reads(node, Width::narrow) ? Width::narrow : Width::wide;
  }

  /// An epsilon, or the number that masks a score.
  bool reads_extreme_constant(const Node& node) const {
    if (node.as<op::Gather>()) return false;
    return std::ranges::any_of(node.inputs, [&](Value input) {
      const Weight* constant =
          width_of(input) == Width::either ? constant_of(view_chain(input).source) : nullptr;
      if (constant == nullptr || !is_out_of_range(*constant, type_)) return false;
      // A bound that the narrow type never reaches means the same when clamped.
      const double bound = scalar_of(input).value_or(0);
      return !(applies_any(node, {Fn::min}) && bound > 1) && !(applies_any(node, {Fn::max}) && bound < -1);
    });
  }

  /// Whether a node that reads an extreme value gives an ordinary one.
  bool restores_range(const Node& node) const {
    if (node.as<op::Softmax>() || node.as<op::Normalize>()) return true;
    if (applies_any(node, {Fn::div}))
      return width_of(node.inputs[0]) != Width::either && width_of(node.inputs[1]) == Width::extreme;
    if (applies_any(node, {Fn::mul})) return reads(node, Width::narrow) || reads(node, Width::wide);
    return applies_any(node,
                       {Fn::log, Fn::log1p, Fn::sigmoid, Fn::tanh, Fn::erf, Fn::sin, Fn::cos, Fn::sign});
  }

  /// Keeps in float32 the arithmetic that only a graph output reads. It is fused with the output's store, so
  /// that costs nothing.
  void widen_ending(Value output) {
    std::vector<std::pair<Value, bool>> stack = {{output, true}};
    while (!stack.empty()) {
      const auto [value, is_last] = stack.back();
      stack.pop_back();
      const bool reorders = value.as<op::Reshape>() || value.as<op::Transpose>();
      // Small probabilities underflow in float16.
      const bool fuses = reorders || value.as<op::Elementwise>() || (is_last && value.as<op::Softmax>());
      const bool is_chosen =
          narrowing_[value.node->id] == Narrowing::whole || misfits_.results[value.node->id];
      if (!fuses || value.dtype() != DType::f32 || !has_one_use(value) || !is_chosen) continue;
      // A value that others read too would be stored in both types.
      const auto is_shared = [&](Value input) {
        return width_of(input) == Width::narrow && !has_one_use(input);
      };
      if (std::ranges::any_of(value.node->inputs, is_shared)) continue;
      narrowing_[value.node->id] = Narrowing::none;
      for (const Value& input : value.node->inputs) stack.emplace_back(input, is_last && reorders);
    }
  }

  const Graph& graph_;
  DType type_;
  std::span<const std::string> keep_float_;
  const Misfits& misfits_;
  std::vector<bool> exact_;
  std::vector<bool> coded_;
  std::vector<bool> summed_;
  std::vector<Narrowing> narrowing_;
  std::vector<Width> widths_;
};

}  // namespace

std::vector<bool> needs_every_bit(const Graph& graph) {
  std::vector<bool> exact(graph.nodes().size());
  for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
    const Node& node = **entry;
    if (node.as<op::Quantize>() || node.as<op::Dequantize>()) exact[node.inputs[1].node->id] = true;
    if (magnifies_error(node)) exact[node.id] = true;
    if (!exact[node.id] || absorbs_error(node)) continue;
    for (const Value& input : node.inputs) exact[input.node->id] = true;
  }
  return exact;
}

std::vector<bool> sets_a_phase(const Graph& graph) {
  std::vector<bool> is_angle(graph.nodes().size());
  std::vector<bool> sets_phase(graph.nodes().size());
  for (auto entry = graph.nodes().rbegin(); entry != graph.nodes().rend(); ++entry) {
    const Node& node = **entry;
    const auto* scan = node.as<op::Scan>();
    if (is_angle[node.id] && scan != nullptr && scan->combine == Combine::sum) sets_phase[node.id] = true;
    const bool reads_angle =
        applies_any(node, {Fn::sin, Fn::cos}) || (is_angle[node.id] && !absorbs_error(node));
    for (const Value& input : node.inputs) {
      if (!is_float(input.dtype())) continue;
      if (reads_angle) is_angle[input.node->id] = true;
      if (sets_phase[node.id]) sets_phase[input.node->id] = true;
    }
  }
  return sets_phase;
}

std::vector<Narrowing> choose_narrowing(const Graph& graph, DType type,
                                        std::span<const std::string> keep_float, const Misfits& misfits) {
  return Analysis(graph, type, keep_float, misfits).run();
}

bool is_out_of_range(const Weight& constant, DType type) {
  const double magnitude = largest_magnitude(constant);
  const double smallest_normal = std::ldexp(1.0, 1 - float_format(type).bias);
  // Past half of the range, adding two such numbers overflows.
  return magnitude > largest_value(type) / 2 || (magnitude > 0 && magnitude < smallest_normal);
}

}  // namespace ingot::opt
