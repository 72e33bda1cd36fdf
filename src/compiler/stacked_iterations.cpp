#include "compiler/stacked_iterations.h"

#include <algorithm>

#include "compiler/inlining.h"

namespace ingot::compiler {
namespace {

// Larger iterations are bound by memory rather than by the number of their kernels.
constexpr std::int64_t most_kept_bytes = 64 << 20;

template <class T>
std::vector<T> after(T first, std::vector<T> rest) {
  rest.insert(rest.begin(), std::move(first));
  return rest;
}

std::vector<int> shifted(std::vector<int> axes) {
  for (int& axis : axes) ++axis;
  return axes;
}

/// The operator on operands that have a further leading axis, of size `rows`.
std::optional<Op> with_leading_axis(const Node& node, const Dim& rows) {
  const Shape shape = after(rows, node.types[0].shape);
  if (node.as<op::Elementwise>() || node.as<op::Cast>()) return node.op;
  if (node.as<op::Reshape>()) return op::Reshape{shape};
  if (node.as<op::Broadcast>()) return op::Broadcast{shape};
  if (const auto* reduce = node.as<op::Reduce>()) return op::Reduce{reduce->combine, shifted(reduce->axes)};
  if (const auto* transpose = node.as<op::Transpose>())
    return op::Transpose{after(0, shifted(transpose->permutation))};
  if (const auto* slice = node.as<op::Slice>())
    return op::Slice{after<Dim>(0, slice->starts), after<std::int64_t>(1, slice->steps), shape};
  return std::nullopt;
}

/// Gives any value of a loop's body with a row for each iteration.
class Stacker {
 public:
  Stacker(Builder& b, const Node& loop, std::vector<Value> arguments, int iterations)
      : b_(b),
        body_(*loop.as<op::Loop>()->body),
        state_count_(loop.as<op::Loop>()->state_count),
        iterations_(iterations),
        varies_(body_.nodes().size()),
        is_carried_(body_.nodes().size()) {
    classify_nodes();
    const Value first_iteration = arguments[0];
    for (int iteration = 0; iteration < iterations; ++iteration) {
      b.set_origin(loop.origin);
      if (iteration > 0) arguments[0] = b.add(first_iteration, static_cast<double>(iteration));
      const InlinedGraph& copy = copies_.emplace_back(b, body_, arguments, Value());
      for (int i = 1; i <= state_count_; ++i) arguments[i] = copy.copy_of(body_.outputs()[i]);
    }
    b.set_origin(loop.origin);
    stacks_[body_.inputs()[0]] = b.add(b.iota({iterations}, 0), first_iteration);
    for (int i = 1; i <= state_count_; ++i) {
      if (is_read(i)) stack_state(body_.inputs()[i], body_.outputs()[i]);
    }
  }

  Value stack_of(Value value) {
    if (const auto known = stacks_.find(value); known != stacks_.end()) return known->second;
    const Value stack = make_stack(value);
    return stacks_[value] = stack;
  }

  bool saves_a_reduction() const { return saves_a_reduction_; }
  const Dim& kept_bytes() const { return kept_bytes_; }

 private:
  bool is_read(int state) const { return body_.inputs()[state].node->uses > 0; }

  void classify_nodes() {
    for (const auto& node : body_.nodes()) {
      const auto* input = node->as<op::Input>();
      varies_[node->id] =
          input != nullptr ? input->index <= state_count_
                           : std::ranges::any_of(node->inputs, [&](Value x) { return varies_[x.node->id]; });
    }
    for (int i = 1; i <= state_count_; ++i) {
      if (is_read(i)) is_carried_[body_.outputs()[i].node->id] = true;
    }
    for (auto node = body_.nodes().rbegin(); node != body_.nodes().rend(); ++node) {
      if (!is_carried_[(*node)->id]) continue;
      for (const Value& input : (*node)->inputs) is_carried_[input.node->id] = true;
    }
  }

  /// What a counter adds in each iteration. Null for any other state.
  Value increment_of(Value before, Value next) const {
    if (!next.is(Fn::add) || next.dtype() == DType::boolean || !is_integer(next.dtype())) return {};
    for (const int side : {0, 1}) {
      const Value other = next.input(1 - side);
      if (next.input(side) == before && !varies_[other.node->id]) return copies_[0].copy_of(other);
    }
    return {};
  }

  /// One stack serves a state both as iterations find it and as they leave it, so that each is stored once.
  void stack_state(Value before, Value next) {
    const Value first = copies_[0].copy_of(before);
    const Shape shape = after<Dim>(iterations_ + 1, first.shape());
    Value all;
    if (next == before) {
      all = b_.broadcast(first, shape);
    } else if (const Value increment = increment_of(before, next)) {
      all = b_.add(first, b_.mul(b_.cast(b_.iota(shape, 0), first.dtype()), increment));
    } else {
      all = kept(after(first, copies_of(next)));
    }
    stacks_[before] = b_.slice(all, 0, 0, iterations_);
    stacks_.try_emplace(next, b_.slice(all, 0, 1, iterations_));
  }

  Value make_stack(Value value) {
    const Node& node = *value.node;
    if (!varies_[node.id])
      return b_.broadcast(copies_[0].copy_of(value), after<Dim>(iterations_, value.shape()));
    const std::optional<Op> op = with_leading_axis(node, iterations_);
    if (!op || (is_carried_[node.id] && !is_view(node.op))) return kept(copies_of(value));
    saves_a_reduction_ |= node.as<op::Reduce>() != nullptr;
    std::vector<Value> operands;
    for (const Value& input : node.inputs) operands.push_back(stack_of(input));
    b_.set_origin(node.origin);
    return b_.emit(*op, std::move(operands));
  }

  std::vector<Value> copies_of(Value value) const {
    std::vector<Value> values;
    for (const InlinedGraph& copy : copies_) values.push_back(copy.copy_of(value));
    return values;
  }

  Value kept(std::vector<Value> rows) {
    for (Value& row : rows) row = b_.reshape(row, after<Dim>(1, row.shape()));
    const Value stack = b_.concat(std::move(rows), 0);
    kept_bytes_ += stack.type().elements() * static_cast<std::int64_t>(size_of(stack.dtype()));
    return stack;
  }

  Builder& b_;
  const Graph& body_;
  const int state_count_;
  const int iterations_;
  /// By the body's nodes: whether it differs from iteration to iteration, and whether the next iteration
  /// needs it.
  std::vector<bool> varies_;
  std::vector<bool> is_carried_;
  std::vector<InlinedGraph> copies_;
  std::unordered_map<Value, Value> stacks_;
  Dim kept_bytes_;
  bool saves_a_reduction_ = false;
};

}  // namespace

std::optional<std::vector<Value>> stacked_iterations(Builder& b, const Node& loop,
                                                     const std::vector<Value>& arguments, int iterations) {
  const Graph& body = *loop.as<op::Loop>()->body;
  if (may_fault(body)) return std::nullopt;
  Stacker stacker(b, loop, arguments, iterations);
  std::vector<Value> results = {stacker.stack_of(body.outputs()[0])};
  if (!stacker.saves_a_reduction()) return std::nullopt;
  for (const Value& output : std::span(body.outputs()).subspan(1))
    results.push_back(stacker.stack_of(output));
  if (!decide_less(stacker.kept_bytes(), most_kept_bytes)) return std::nullopt;

  b.set_origin(loop.origin);
  const Value stops = b.select(results[0], b.size(iterations), b.iota({iterations}, 0));
  const Value first_stop = b.reshape(b.reduce(Combine::min, stops, {0}), {});
  const Value last = b.min(first_stop, static_cast<double>(iterations - 1));
  results[0] = b.equal(first_stop, static_cast<double>(iterations));
  for (int i = 1; i < std::ssize(results); ++i) {
    const Value stack = results[i];
    results[i] =
        i <= loop.as<op::Loop>()->state_count
            ? b.gather(stack, last, 0)
            : b.select(b.less_equal(b.iota(stack.shape(), 0), last), stack, b.scalar(stack.dtype(), 0));
  }
  results.push_back(b.add(last, 1.0));
  return results;
}

}  // namespace ingot::compiler
