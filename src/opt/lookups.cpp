// Lookups in embedding tables. An EmbeddingBag reads its indices where they lie and checks them itself, so
// these rewrites take away the steps that would prepare them.
#include "opt/lookups.h"

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "opt/match.h"

namespace ingot::opt {
namespace {

using Bag = op::EmbeddingBag;

// Bags whose offsets are 0, n, 2n, ... are the rows of a matrix of indices.
Replacement bags_of_one_length(Builder& b, Value value) {
  const auto* given = value.as<Bag>();
  const std::optional<Ramp> ramp =
      given && given->offsets != Bag::Offsets::none ? as_ramp(value.input(2)) : std::nullopt;
  if (!ramp || ramp->offset != 0) return std::nullopt;
  const Dim& count = value.input(1).dim(0);
  const Shape shape = {value.dim(0), value.input(2).dim(0) == 1 ? count : ramp->steps[0]};
  if (product(shape) != count) return std::nullopt;
  Bag bag = *given;
  bag.offsets = Bag::Offsets::none;
  std::vector<Value> operands = {value.input(0), b.reshape(value.input(1), shape)};
  if (bag.has_weights) operands.push_back(b.reshape(value.input(3), shape));
  return b.emit(bag, std::move(operands));
}

// bag(cast(int32)) == bag(int32), and weights of one are none.
Replacement plain_bag_operands(Builder& b, Value value) {
  if (!value.as<Bag>()) return std::nullopt;
  Bag bag = *value.as<Bag>();
  std::vector<Value> operands = value.node->inputs;
  for (Value& operand : operands) {
    const ViewChain chain = view_chain(operand);
    if (operand.dtype() == DType::i64 && chain.source.as<op::Cast>() &&
        chain.source.input(0).dtype() == DType::i32)
      operand = chain.applied_to(b, chain.source.input(0));
  }
  if (bag.has_weights && uniform_value(operands.back()) == 1.0) {
    bag.has_weights = false;
    operands.pop_back();
  }
  return operands == value.node->inputs ? std::nullopt : Replacement(b.emit(bag, std::move(operands)));
}

/// What the gathered rows go through, found from the last of it back.
class Lookup {
 public:
  explicit Lookup(Value part) : part_(part), rows_(part) {}

  bool is_found() {
    skip_conversions(/*and_reshapes=*/true);
    const std::optional<Scaled> scaled = has_one_use(rows_) ? as_scaled(rows_) : std::nullopt;
    const DType scaled_type = rows_.dtype();
    if (scaled) rows_ = scaled->x;
    skip_conversions(/*and_reshapes=*/true);
    if (const auto* reduce = rows_.as<op::Reduce>(); reduce != nullptr && has_one_use(rows_)) {
      if (reduce->axes != std::vector{rows_.rank() - 2}) return false;
      if (reduce->combine != Combine::sum && reduce->combine != Combine::max) return false;
      if (reduce->combine == Combine::max) bag_.mode = Bag::Mode::max;
      rows_ = rows_.input(0);
      length_ = rows_.dim(-2);
      skip_conversions(/*and_reshapes=*/false);
      take_weights();
    }
    if (scaled) {
      if (bag_.mode == Bag::Mode::max || !length_.is_constant() || length_ == 1 ||
          !is_close(scaled->factor, 1 / static_cast<double>(length_.sample()), scaled_type))
        return false;
      bag_.mode = Bag::Mode::mean;
    }
    // Unlike a sum, the maximum of one row keeps the sign of a zero.
    if (length_ == 1) bag_.mode = Bag::Mode::max;
    const auto* gather = rows_.as<op::Gather>();
    return gather != nullptr && gather->axis == 0 && has_one_use(rows_) && rows_.input(0).rank() == 2 &&
           rows_.dtype() == part_.dtype() && is_float(rows_.dtype()) && is_arithmetic(rows_.dtype()) &&
           exact_div(rows_.input(1).type().elements(), length_);
  }

  Value as_bag(Builder& b) {
    b.set_origin(rows_.node->origin);
    const Value table = rows_.input(0);
    const Shape shape = {exact_div(rows_.input(1).type().elements(), length_).value(), length_};
    std::vector<Value> operands = {table, b.reshape(unchecked(b, rows_.input(1), table.dim(0)), shape)};
    if (weights_) operands.push_back(b.reshape(b.slice(weights_, weights_.rank() - 1, 0, 1), shape));
    return b.reshape(b.emit(bag_, std::move(operands)), part_.shape());
  }

 private:
  /// Only casts between the result's type and a wider one, in which sums are taken.
  void skip_conversions(bool and_reshapes) {
    const auto keeps = [&](DType type) {
      return type == part_.dtype() || (is_float(type) && size_of(type) > size_of(part_.dtype()));
    };
    while (has_one_use(rows_) && ((and_reshapes && rows_.as<op::Reshape>()) ||
                                  (rows_.as<op::Cast>() && keeps(rows_.input(0).dtype()))))
      rows_ = rows_.input(0);
  }

  void take_weights() {
    if (!rows_.is(Fn::mul) || !has_one_use(rows_)) return;
    for (const auto& [rows, weights] : either_order(rows_)) {
      if (!rows.as<op::Gather>() || unbroadcast(weights).dim(-1) != 1) continue;
      bag_.has_weights = true;
      weights_ = weights;
      rows_ = rows;
      return;
    }
  }

  /// The indices before their check, and before PyTorch's way of refusing a negative one.
  Value unchecked(Builder& b, Value indices, const Dim& rows) {
    const ViewChain chain = view_chain(indices);
    const auto* check = chain.source.as<op::CheckIndex>();
    if (check == nullptr || check->limit != rows) return indices;
    const Value given = chain.source.input(0);
    const bool refuses_negatives = given.is(Fn::select) && given.input(0).is(Fn::less_equal) &&
                                   scalar_of(given.input(0).input(0)) == 0.0 &&
                                   given.input(0).input(1) == given.input(1) && rows.is_constant() &&
                                   scalar_of(given.input(2)) == static_cast<double>(rows.sample());
    bag_.wraps = !refuses_negatives;
    return chain.applied_to(b, refuses_negatives ? given.input(1) : given);
  }

  Value part_;
  Value rows_;
  Value weights_;
  Dim length_ = 1;
  Bag bag_;
};

}  // namespace

Rules bag_rules() { return {bags_of_one_length, plain_bag_operands}; }

bool lookups_as_bags(Graph& graph) {
  // A lookup or two do better to fuse with their neighbours.
  constexpr std::size_t fewest = 4;
  std::vector<std::pair<Node*, Lookup>> found;
  for (const auto& node : graph.nodes()) {
    if (!node->as<op::Concat>()) continue;
    const std::size_t earlier = found.size();
    for (const Value& part : node->inputs) {
      if (Lookup lookup(part); lookup.is_found()) found.emplace_back(part.node, lookup);
    }
    if (found.size() - earlier < fewest)
      found.erase(found.begin() + static_cast<std::ptrdiff_t>(earlier), found.end());
  }
  Builder b(graph);
  for (auto& [node, lookup] : found) graph.replace(*node, {lookup.as_bag(b)});
  if (!found.empty()) graph.tidy();
  return !found.empty();
}

}  // namespace ingot::opt
