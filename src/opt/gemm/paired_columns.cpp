// Gated activations, such as SwiGLU and GEGLU, multiply a function of one projection by another. With the two
// projections' weights interleaved, one GEMM leaves each pair in adjacent columns, and its epilogue stores
// only their product. The choice depends on no size, so plans for few rows and for many share the weights.
#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/passes.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

constexpr int longest_activation = 16;

bool is_function(Value value) {
  return value.as<op::Elementwise>() || value.as<op::Cast>() || value.as<op::Watch>() ||
         value.as<op::Quantize>() || value.as<op::Dequantize>();
}

/// The one value, other than constants and broadcasts, that `value` is a function of. Nothing if there are
/// several.
Value sole_source(Value value) {
  Value source;
  std::vector<Value> open = {value};
  for (int visited = 0; !open.empty(); ++visited) {
    const Value next = open.back();
    open.pop_back();
    if (next.node->is_constant || next.as<op::Broadcast>()) continue;
    if (visited > 4 * longest_activation || (!is_function(next) && source && source != next)) return {};
    if (is_function(next)) {
      open.insert(open.end(), next.node->inputs.begin(), next.node->inputs.end());
    } else {
      source = next;
    }
  }
  return source;
}

/// The columns of its weights as rows, for each of the operands that hold them. Empty unless they are
/// constants that nothing else reads, with a scale for each column.
std::vector<Weight> rows_of_weights(Value product) {
  const Op& op = product.node->op;
  if (!is_matmul(op)) return {};
  const WeightEncoding* encoding = weight_encoding(op);
  const int rank = product.as<op::MatMul>() ? 2 : 3;
  if (product.input(1).rank() != rank || !has_one_use(product.input(1)) ||
      (encoding != nullptr && encoding->group_n != 1))
    return {};
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (encoding == nullptr) std::swap(order.back(), order.end()[-2]);
  std::vector<Weight> rows;
  for (int i = 1; i <= weight_operands(op); ++i) {
    const Weight* weight = constant_of(product.input(i));
    if (weight == nullptr) return {};
    rows.push_back(weight->transposed(order));
  }
  return rows;
}

class Pairing {
 public:
  explicit Pairing(Graph& graph) : graph_(graph), b_(graph) {}

  bool run() {
    std::vector<std::array<Value, 2>> pairs;
    std::unordered_set<Value> taken;
    for (const auto& node : graph_.nodes()) {
      if (!node->as<op::Elementwise>() || !node->result().is(Fn::mul)) continue;
      const std::array pair = {sole_source(node->inputs[0]), sole_source(node->inputs[1])};
      if (!pair[0] || !pair[1] || pair[0] == pair[1] || taken.contains(pair[0]) || taken.contains(pair[1]))
        continue;
      taken.insert(pair.begin(), pair.end());
      pairs.push_back(pair);
    }
    std::vector<std::pair<Value, Value>> replacements;
    for (const std::array<Value, 2>& pair : pairs) {
      const auto lanes = pair[0].as<op::Slice>() ? from_slices(pair) : from_siblings(pair);
      for (int i = 0; lanes && i < 2; ++i) replacements.emplace_back(pair[i], (*lanes)[i]);
    }
    for (const auto& [old, value] : replacements) graph_.replace(*old.node, {value});
    graph_.tidy();
    return !replacements.empty();
  }

 private:
  using Lanes = std::optional<std::array<Value, 2>>;

  /// The same product by other weights.
  Value multiplied(Value product, const std::vector<Weight>& even, const std::vector<Weight>& odd) {
    b_.set_origin(product.node->origin);
    std::vector<Value> operands = product.node->inputs;
    for (std::size_t i = 0; i < even.size(); ++i) {
      Weight rows = interleaved_rows(even[i], odd[i]);
      std::vector<int> order(rows.rank());
      std::iota(order.begin(), order.end(), 0);
      if (weight_encoding(product.node->op) == nullptr) std::swap(order.back(), order.end()[-2]);
      operands[1 + i] = b_.constant(rows.transposed(order));
    }
    return b_.emit(product.node->op, std::move(operands));
  }

  Value lane(Value x, int which) { return b_.slice(x, x.rank() - 1, which, floor_div(x.dim(-1), 2), 2); }

  Lanes from_siblings(const std::array<Value, 2>& pair) {
    const auto& [first, second] = pair;
    const std::vector<Weight> even = rows_of_weights(first);
    const std::vector<Weight> odd = rows_of_weights(second);
    if (even.empty() || odd.empty() || first.node->op != second.node->op ||
        first.input(0) != second.input(0) || first.input(1).type() != second.input(1).type() ||
        (first.as<op::GroupedMatMul>() && first.node->inputs.back() != second.node->inputs.back())) {
      return std::nullopt;
    }
    const Value both = multiplied(first, even, odd);
    return std::array{lane(both, 0), lane(both, 1)};
  }

  /// 0 or 1, for a Slice that takes that half of the last axis.
  static std::optional<int> half_of(Value slice) {
    const auto* op = slice.as<op::Slice>();
    if (op == nullptr || slice.rank() == 0) return std::nullopt;
    Shape whole = slice.shape();
    whole.back() *= 2;
    if (whole != slice.input(0).shape() || std::ranges::count(op->steps, 1) != slice.rank())
      return std::nullopt;
    if (op->starts.back() == 0) return 0;
    return op->starts.back() == slice.dim(-1) ? std::optional(1) : std::nullopt;
  }

  /// The slices move in front of the bias, and of anything else that lies between them and the product.
  Lanes from_slices(const std::array<Value, 2>& pair) {
    const bool are_halves = half_of(pair[0]).has_value();
    const auto which = [&](Value slice) { return are_halves ? half_of(slice) : lane_of(*slice.node); };
    if (!which(pair[0]) || !which(pair[1]) || which(pair[0]) == which(pair[1])) return std::nullopt;
    Value product = pair[0].input(0);
    if (pair[1].input(0) != product || product.node->uses != 2) return std::nullopt;
    std::vector<Value> steps;
    for (; is_function(product) && std::ssize(steps) < longest_activation; product = product.input(0)) {
      if (!has_one_use(product.input(0))) return std::nullopt;
      steps.insert(steps.begin(), product);
    }
    if (!is_matmul(product.node->op) || (!are_halves && steps.empty())) return std::nullopt;
    if (are_halves) {
      std::array<std::vector<Weight>, 2> halves;
      for (const Weight& rows : rows_of_weights(product)) {
        Extents shape = rows.shape();
        const std::int64_t count = shape.end()[-2] /= 2;
        for (const int half : {0, 1})
          halves[half].push_back(
              rows.strided(shape, rows.strides(), half * count * rows.strides().end()[-2]));
      }
      if (halves[0].empty()) return std::nullopt;
      product = multiplied(product, halves[0], halves[1]);
    }

    std::array<Value, 2> lanes;
    for (const int i : {0, 1}) {
      lanes[i] = lane(product, which(pair[i]).value_or(0));
      for (const Value& step : steps) {
        b_.set_origin(step.node->origin);
        std::vector<Value> operands = {lanes[i]};
        for (std::size_t j = 1; j < step.node->inputs.size(); ++j)
          operands.push_back(b_.emit(pair[i].node->op, {step.node->inputs[j]}));
        lanes[i] = b_.emit(step.node->op, std::move(operands));
      }
    }
    return lanes;
  }

  Graph& graph_;
  Builder b_;
};

}  // namespace

bool pair_columns(Graph& graph) {
  const auto multiplies = [](const auto& node) { return is_matmul(node->op); };
  return std::ranges::any_of(graph.nodes(), multiplies) && Pairing(graph).run();
}

}  // namespace ingot::opt
