// ONNX has no embedding bag, so PyTorch's exporters write a Loop with an iteration for each bag, whose sizes
// are data. Run as it stands, that asks the host about every bag. The whole body is matched here, and then
// stands for the layer that it came from: bad offsets are faults, and an empty bag gives zeros.
#include "lower/control/bag_loops.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/model_node.h"
#include "lower/control/body_pattern.h"
#include "lower/control/control_flow.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

using Bag = op::EmbeddingBag;
using Pattern = BodyPatterns::Pattern;

constexpr std::pair<Bag::Mode, const char*> reductions[] = {
    {Bag::Mode::sum, "ReduceSum"}, {Bag::Mode::mean, "ReduceMean"}, {Bag::Mode::max, "ReduceMax"}};

bool is_known_size(Value value, const Dim& size) { return ref::known_sizes(value) == std::vector{size}; }

class BagLoop {
 public:
  BagLoop(Context& c, const ModelGraph& body) : c_(c), b_(c.b), body_(body), p_(c, body) {}

  /// The TorchScript exporter's loop slices the indices, gathers, and has the bags as its scanned output.
  bool lower_scanning() {
    if (!p_.can_match() || !c_.has_input(0)) return false;
    Value ends;
    const auto bound_of = [&](Value& all) {
      return p_.along("Unsqueeze", p_.node("Gather", {p_.bound(all), p_.named(body_.inputs[0].name)}), 0);
    };
    const auto bag_of = [&](Value& all) {
      return p_.node("Slice", {p_.bound(all), bound_of(bounds_), bound_of(ends), p_.size(0)});
    };
    const Pattern rows = p_.node("Gather", {p_.bound(table_), bag_of(indices_)});
    const Pattern weighted = p_.node("Mul", {rows, p_.along("Unsqueeze", bag_of(weights_), 1)});
    if (!find_mode(body_.outputs[1].name, BodyPatterns::either(rows, weighted), /*keeps_axis=*/false) ||
        !has_bag_operands())
      return false;
    const Value goes_on = p_.invariant(body_.outputs[0].name);
    if (!goes_on || known_condition(goes_on) != true || !is_known_size(c_.input(0), bags()) ||
        !is_same_value(ends, b_.slice(bounds_, 0, 1, bags())))
      return false;
    c_.set_output(0, pooled());
    return true;
  }

  /// The loop of torch.export's exporter has its rows gathered beforehand, counts for itself, and collects
  /// the bags in a sequence. State number `list` is that sequence, and the other is the counter.
  bool lower_collecting(int list) {
    const int counter = 1 - list;
    const auto* first_list = std::get_if<Sequence>(&c_.operand(2 + list));
    const auto* first_count = std::get_if<Value>(&c_.operand(2 + counter));
    if (!p_.can_match() || c_.has_input(0) || first_list == nullptr || !first_list->items.empty() ||
        first_count == nullptr || !is_known_size(*first_count, 0) || !is_only_joined(list))
      return false;
    bag_number_ = p_.named(body_.inputs[2 + counter].name);
    const Pattern next = plus(bag_number_, 1);
    const Pattern pooled_bag = [&](const std::string& name) {
      return is_sliced_bag(name) || is_filtered_bag(name);
    };
    if (!next(body_.outputs[1 + counter].name) ||
        !p_.node("SequenceInsert",
                 {p_.named(body_.inputs[2 + list].name), pooled_bag})(body_.outputs[1 + list].name) ||
        !p_.node("Less", {next, p_.size(bags())})(body_.outputs[0].name))
      return false;
    c_.set_output(list, Sequence{{b_.cast(pooled(), rows_.dtype())}});
    c_.set_output(counter,
                  b_.broadcast(b_.cast(b_.size(bags()), first_count->dtype()), first_count->shape()));
    return true;
  }

 private:
  Dim bags() const { return bounds_.type().elements() - 1; }
  Pattern plus(Pattern x, std::int64_t number) { return p_.node("Add", {std::move(x), p_.size(number)}); }

  bool find_mode(const std::string& name, const Pattern& rows, bool keeps_axis) {
    return std::ranges::any_of(reductions, [&](const auto& reduction) {
      bag_.mode = reduction.first;
      return p_.along(reduction.second, rows, 0, keeps_axis)(name);
    });
  }

  bool has_bag_operands() const {
    const auto holds_indices = [](Value x) {
      return x.rank() == 1 && (x.dtype() == DType::i32 || x.dtype() == DType::i64);
    };
    return table_.rank() == 2 && is_float(table_.dtype()) && is_arithmetic(table_.dtype()) &&
           !is_empty(table_) && holds_indices(indices_) && holds_indices(bounds_) && !is_empty(bounds_) &&
           (!weights_ || (weights_.dtype() == table_.dtype() && weights_.rank() == 1 &&
                          decide_equal(weights_.dim(0), indices_.dim(0))));
  }

  /// One item can stand for the whole sequence only if all that reads it is a concatenation of its rows.
  bool is_only_joined(int output) const {
    const Session& session = c_.scope.session();
    const std::vector<ModelNode>& nodes = session.model.graph.nodes;
    const auto loop = std::ranges::find(nodes, &c_.node, [](const ModelNode& node) { return &node; });
    if (loop == nodes.end() || !c_.wants(output)) return false;
    const std::string& name = c_.node.outputs[output];
    if (std::ranges::count(output_names(session.model.graph), name) +
            std::ranges::count(session.options.outputs, name) >
        0)
      return false;
    return std::all_of(loop + 1, nodes.end(), [&](const ModelNode& node) {
      const bool joins = node.op_type == "ConcatFromSequence" &&
                         attribute_or<std::int64_t>(node, "axis", 1) == 0 &&
                         attribute_or<std::int64_t>(node, "new_axis", 0) == 0;
      return joins || std::ranges::count(names_read(node), name) == 0;
    });
  }

  /// Binds the gathered rows, and finds the table, the indices and the weights behind them.
  bool is_gathered(const std::string& name) {
    if (!p_.bound(rows_)(name)) return false;
    Value rows = rows_.as<op::Cast>() && rows_.dtype() == DType::f32 ? rows_.input(0) : rows_;
    if (rows.rank() != 2) return false;
    if (rows.is(Fn::mul)) {
      const Value factors = rows.input(1);
      if ((factors.as<op::Broadcast>() ? factors.input(0) : factors).dim(1) != 1) return false;
      weights_ = b_.reshape(b_.slice(factors, 1, 0, 1), {rows.dim(0)});
      rows = rows.input(0);
    }
    if (!rows.as<op::Gather>() || rows.as<op::Gather>()->axis != 0) return false;
    table_ = rows.input(0);
    indices_ = rows.input(1).as<op::CheckIndex>() ? rows.input(1).input(0) : rows.input(1);
    return has_bag_operands();
  }
  Pattern gathered() {
    return [this](const std::string& name) { return is_gathered(name); };
  }

  /// Without a padding index, a bag is a slice of the rows. A mean and a maximum take the last bag apart.
  bool is_sliced_bag(const std::string& name) {
    const Pattern place = p_.node("Reshape", {bag_number_, p_.size(-1)});
    const Pattern start = p_.node("Slice", {p_.bound(bounds_), place, plus(place, 1)});
    const Pattern end = p_.node("Slice", {p_.bound(bounds_), plus(place, 1), plus(place, 2)});
    const Pattern rows = p_.node("Slice", {gathered(), start, end});
    const Pattern is_last =
        p_.node("Equal", {bag_number_, [&](const std::string& x) { return p_.size(bags() - 1)(x); }});
    const Pattern count = [&](const std::string& x) { return p_.size(indices_ ? indices_.dim(0) : -1)(x); };
    const Pattern sum = p_.along("ReduceSum", rows, 0);
    const Pattern left = p_.node("Sub", {count, start});
    const Pattern divisor =
        BodyPatterns::either(p_.node("Cast", {left}), p_.node("CastLike", {left, gathered()}));
    const Pattern last_mean =
        p_.branch(p_.node("Greater", {left, p_.size(0)}), p_.node("Div", {sum, divisor}), sum);
    const Pattern max =
        p_.along("ReduceMax", p_.branch(is_last, p_.node("Slice", {gathered(), start, count}), rows), 0);
    const auto pools_by = [&](Bag::Mode mode, const Pattern& pooling) {
      bag_.mode = mode;
      return p_.branch(p_.node("Equal", {start, end}), p_.zeros(), pooling)(name);
    };
    // The mean's other branch comes first, as it binds the indices that `count` needs.
    const Pattern mean = p_.along("ReduceMean", rows, 0);
    const Pattern anything = [](const std::string&) { return true; };
    return pools_by(Bag::Mode::sum, sum) || pools_by(Bag::Mode::max, max) ||
           (pools_by(Bag::Mode::mean, p_.branch(is_last, anything, mean)) &&
            pools_by(Bag::Mode::mean, p_.branch(is_last, last_mean, mean)));
  }

  /// With a padding index, an inner loop lists the positions of the bag's other rows.
  bool is_filtered_bag(const std::string& name) {
    std::string listed;
    const Pattern positions = [&](const std::string& x) {
      return p_.named(listed.empty() ? listed = x : listed)(x);
    };
    const Pattern start = p_.node("Gather", {p_.bound(bounds_), bag_number_});
    const Pattern end = p_.node("Gather", {p_.bound(bounds_), plus(bag_number_, 1)});
    const Pattern pooling = [&](const std::string& x) {
      const ModelNode* inner = p_.maker_of(listed);
      if (inner == nullptr || inner->op_type != "Loop" || inner->inputs.size() != 4 ||
          inner->outputs.size() != 2)
        return false;
      const int list = p_.named(listed)(inner->outputs[0]) ? 0 : 1;
      return p_.node("Less", {start, end})(inner->inputs[1]) && start(inner->inputs[3 - list]) &&
             find_mode(x, p_.node("Gather", {gathered(), positions}), /*keeps_axis=*/true) &&
             lists_positions(*inner, list, end);
    };
    return p_.branch(p_.node("Equal", {p_.node("Size", {positions}), p_.size(0)}), p_.zeros(), pooling)(name);
  }

  bool lists_positions(const ModelNode& loop, int list, const Pattern& end) {
    const auto body = attribute_or<std::shared_ptr<const ModelGraph>>(loop, "body", nullptr);
    const Value first = p_.invariant(loop.inputs[2 + list]);
    if (!body || body->inputs.size() != 4 || body->outputs.size() != 3 || !loop.inputs[0].empty() || !first ||
        !is_empty(first))
      return false;
    Value padding;
    const Pattern position = p_.named(body->inputs[3 - list].name);
    const Pattern so_far = p_.named(body->inputs[2 + list].name);
    const Pattern indices = [&](const std::string& x) {
      const Value given = p_.invariant(x);
      return given && is_same_value(b_.cast(given, DType::i64), indices_);
    };
    const Pattern index = p_.node("Gather", {indices, position});
    const Pattern row = p_.branch(p_.node("Less", {index, p_.size(0)}),
                                  p_.node("Add", {index, p_.size(table_.dim(0))}), index);
    const Pattern longer = p_.node("Concat", {so_far, p_.node("Reshape", {position, p_.size(-1)})});
    if (!p_.branch(p_.node("Not", {p_.node("Equal", {row, p_.bound(padding)})}), longer,
                   so_far)(body->outputs[1 + list].name) ||
        !plus(position, 1)(body->outputs[2 - list].name) ||
        !p_.node("Less", {plus(position, 1), end})(body->outputs[0].name))
      return false;
    const std::optional<std::vector<Dim>> known = ref::known_sizes(padding);
    if (!known || known->size() != 1) return false;
    bag_.padding = known->front().fix();
    return true;
  }

  Value pooled() {
    // The exporters append the number of indices to the offsets.
    const bool is_extended = bounds_.as<op::Concat>() && bounds_.node->inputs.size() == 2 &&
                             is_known_size(bounds_.input(1), indices_.dim(0));
    bag_.offsets = is_extended ? Bag::Offsets::starts : Bag::Offsets::bounds;
    bag_.has_weights = static_cast<bool>(weights_);
    bag_.wraps = true;
    std::vector<Value> operands = {table_, indices_, is_extended ? bounds_.input(0) : bounds_};
    if (weights_) operands.push_back(weights_);
    return b_.emit(bag_, std::move(operands));
  }

  Context& c_;
  Builder& b_;
  const ModelGraph& body_;
  BodyPatterns p_;
  Bag bag_;
  Pattern bag_number_;
  Value table_;
  Value indices_;
  Value bounds_;
  Value weights_;
  Value rows_;
};

}  // namespace

bool lower_as_embedding_bag(Context& c) {
  const ModelGraph& body = c.graph("body");
  const auto has_state = [&](std::size_t count, std::size_t results) {
    return c.node.inputs.size() == 2 + count && body.inputs.size() == 2 + count &&
           body.outputs.size() == 1 + results && c.node.outputs.size() == results;
  };
  if ((!has_state(0, 1) && !has_state(2, 2)) || !c.has_input(1) ||
      known_condition(as_condition(c.b, c.operand(1), "the condition")) != true)
    return false;
  if (has_state(0, 1)) return BagLoop(c, body).lower_scanning();
  const int list = std::holds_alternative<Sequence>(c.operand(2)) ? 0 : 1;
  return std::holds_alternative<Sequence>(c.operand(2 + list)) && BagLoop(c, body).lower_collecting(list);
}

}  // namespace ingot::lowering
