// Loop and Scan. The body is lowered once, as a subgraph, if its loop-carried state keeps its shapes and its
// scan outputs can be preallocated. Any other loop becomes a HostCall, whose body is a model that the runtime
// compiles for the shapes of each iteration.
#include <algorithm>
#include <limits>

#include "lower/control/bag_loops.h"
#include "lower/control/control_flow.h"
#include "lower/control/host_task.h"
#include "model/graph_order.h"
#include "ref/fold.h"

namespace ingot::lowering {
namespace {

// A loop that may stop early gets room for every iteration up front only if that much is cheap to clear.
constexpr std::int64_t most_speculative_scan_bytes = 16 << 20;

/// An ONNX Loop, whose body is (iteration, go, state...) -> (go, state..., scanned...), or a Scan, whose body
/// is (state..., a row of each of `sliced`) -> (state..., scanned...).
struct Repetition {
  const ModelGraph& body;
  Value trips;
  Value go;
  std::vector<Operand> state;
  /// Empty for a Loop.
  std::vector<Value> sliced;

  bool is_scan() const { return !sliced.empty(); }
  /// The body's inputs and outputs that come before the state.
  int leading_inputs() const { return is_scan() ? 0 : 2; }
  int leading_outputs() const { return is_scan() ? 0 : 1; }
  int result_count() const { return static_cast<int>(body.outputs.size()) - leading_outputs(); }
};

/// Bodies declare the iteration and the condition with rank 0 or 1.
Extents counter_shape(const ValueInfo& declared) {
  return declared.shape && declared.shape->size() == 1 ? Extents{1} : Extents();
}

bool surely_runs(const Repetition& loop) {
  const auto trips = ref::known_sizes(loop.trips);
  return trips && (*trips)[0].sample() > 0 && known_condition(loop.go).value_or(false);
}

/// The body's outputs, led by the condition for the next iteration.
std::vector<Operand> lower_body(const Repetition& loop, Subgraphs& graphs) {
  Builder& b = graphs.builder(0);
  const Value iteration = b.graph().add_input({DType::i64, {}}, "iteration");
  const Value yes = b.scalar(DType::boolean, 1);
  Flattened state(loop.state);
  for (Value& value : state.values) value = b.graph().add_input(value.type(), "state");
  std::vector<Operand> inputs = unflatten_all(state.ports, state.values);
  if (!loop.is_scan()) {
    inputs.insert(inputs.begin(), {b.reshape(iteration, to_shape(counter_shape(loop.body.inputs[0]))),
                                   b.reshape(yes, to_shape(counter_shape(loop.body.inputs[1])))});
  }
  for (const Value& rows : loop.sliced) inputs.emplace_back(b.gather(graphs.capture(0, rows), iteration, 0));
  std::vector<Operand> outputs = graphs.lower(0, loop.body, std::move(inputs), output_names(loop.body));
  if (loop.is_scan()) outputs.insert(outputs.begin(), yes);
  outputs[0] = as_condition(b, outputs[0], "the body's first output");
  return outputs;
}

/// The rows to make room for, or nothing if only the host can tell as it goes.
std::optional<Dim> scan_capacity(Context& c, const Repetition& loop, bool is_counted,
                                 const std::vector<Value>& rows) {
  if (rows.empty()) return 0;
  if (is_counted) return decide_max(c.size_of(loop.trips), 0);
  const auto trips = ref::known_sizes(loop.trips);
  std::int64_t row_bytes = 1;
  for (const Value& row : rows) {
    row_bytes += row.type().elements().sample() * static_cast<std::int64_t>(size_of(row.dtype()));
  }
  if (!trips || decide_less(most_speculative_scan_bytes / row_bytes, (*trips)[0])) return std::nullopt;
  return decide_max((*trips)[0], 0);
}

/// The final state and the scanned outputs, if one graph serves every iteration.
std::optional<std::vector<Operand>> emit_loop(Context& c, const Repetition& loop) {
  Subgraphs graphs(c, 1);
  std::vector<Operand> outputs;
  try {
    outputs = lower_body(loop, graphs);
  } catch (const NeedsHost&) {
    return std::nullopt;
  } catch (const ModelError&) {
    if (surely_runs(loop)) throw;
    return std::nullopt;
  }
  const Flattened before(loop.state);
  const Flattened after({outputs.data() + 1, loop.state.size()});
  if (!before.matches(after)) return std::nullopt;

  const Value go = std::get<Value>(outputs[0]);
  std::vector<Value> rows;
  for (std::size_t i = 1 + loop.state.size(); i < outputs.size(); ++i) {
    INGOT_REQUIRE(std::holds_alternative<Value>(outputs[i]), "the scan output '{}' is not a tensor",
                  loop.body.outputs[i - 1 + loop.leading_outputs()].name);
    rows.push_back(std::get<Value>(outputs[i]));
  }
  const bool is_counted = known_condition(loop.go).value_or(false) && known_condition(go).value_or(false);
  const std::optional<Dim> capacity = scan_capacity(c, loop, is_counted, rows);
  if (!capacity) return std::nullopt;

  std::vector<Value> results = {is_counted ? graphs.builder(0).scalar(DType::boolean, 1) : go};
  results.insert(results.end(), after.values.begin(), after.values.end());
  results.insert(results.end(), rows.begin(), rows.end());
  std::vector<Value> operands = {loop.trips, loop.go};
  operands.insert(operands.end(), before.values.begin(), before.values.end());
  operands.insert(operands.end(), graphs.captured().begin(), graphs.captured().end());
  const auto state_count = static_cast<int>(before.values.size());
  results = c.b.emit_all(op::Loop{graphs.finish(0, std::move(results)), state_count, *capacity}, operands);

  std::vector<Operand> finals = unflatten_all(before.ports, results);
  const Dim iterations = is_counted || *capacity == 0 ? *capacity : c.count_of(results.back(), *capacity);
  for (std::size_t i = 0; i < rows.size(); ++i)
    finals.emplace_back(c.b.slice(results[state_count + i], 0, 0, iterations));
  return finals;
}

/// Makes the loop's body into a model of its own, in HostTask's form.
class BodyModel {
 public:
  BodyModel(Context& c, const Repetition& loop) : graph_(loop.body), arguments_(loop.state) {
    const std::vector<ValueInfo>& own = loop.body.inputs;
    graph_.inputs = {{.name = iteration}};
    for (std::size_t i = 0; i < loop.state.size(); ++i) {
      graph_.inputs.push_back({.name = own[loop.leading_inputs() + i].name});
    }
    const std::int64_t one = 1;
    if (loop.is_scan()) {
      graph_.outputs.insert(graph_.outputs.begin(), {.name = "ingot:go"});
      graph_.initializers["ingot:go"] = Tensor::from_integers(DType::boolean, {}, {&one, 1});
    } else {
      const Extents shape = counter_shape(own[0]);
      graph_.initializers["ingot:shape"] = Tensor::from_integers(DType::i64, {std::ssize(shape)}, shape);
      prepend("Reshape", {iteration, "ingot:shape"}, own[0].name);
      graph_.initializers[own[1].name] =
          Tensor::from_integers(DType::boolean, counter_shape(own[1]), {&one, 1});
    }
    for (std::size_t i = 0; i < loop.sliced.size(); ++i) {
      const std::string rows = text("ingot:rows{}", i);
      capture(rows, loop.sliced[i]);
      prepend("Gather", {rows, iteration}, own[loop.state.size() + i].name);
    }
    for (const std::string& name : outer_names(loop.body)) capture(name, c.scope.find(name));
  }

  const ModelGraph& graph() const { return graph_; }
  /// The state, and then what is captured.
  const std::vector<Operand>& arguments() const { return arguments_; }

 private:
  static constexpr const char* iteration = "ingot:iteration";

  void prepend(const char* op_type, std::vector<std::string> inputs, const std::string& output) {
    constexpr int opset = 13;
    graph_.nodes.insert(graph_.nodes.begin(), {output, "", op_type, std::move(inputs), {output}, {}, opset});
  }

  void capture(const std::string& name, const Operand& operand) {
    const Value* value = std::get_if<Value>(&operand);
    const bool is_constant = value != nullptr && value->node->is_constant;
    if (const auto known = is_constant ? ref::known_tensor(*value) : std::nullopt) {
      graph_.initializers[name] = *known;
      return;
    }
    ValueInfo& input = graph_.inputs.emplace_back(ValueInfo{.name = name});
    arguments_.push_back(operand);
    if (value == nullptr) return;
    input.shape.emplace();
    for (const Dim& size : value->shape()) {
      input.shape->push_back({size.is_constant() ? std::optional(size.sample()) : std::nullopt, ""});
    }
  }

  ModelGraph graph_;
  std::vector<Operand> arguments_;
};

std::vector<Operand> emit_host_loop(Context& c, const Repetition& loop) {
  if (!c.scope.can_bind_symbols()) throw NeedsHost();
  const Session& session = c.scope.session();
  const BodyModel body(c, loop);
  Flattened arguments(body.arguments());
  arguments.values.insert(arguments.values.begin(), {loop.trips, loop.go});
  const std::string& name = *c.b.origin();
  const auto task = std::make_shared<op::HostTask>(op::HostTask{
      {body.graph(), session.model.opsets, text("{}, in the body of '{}'", session.model.source, name)},
      static_cast<int>(loop.state.size()),
      arguments.ports,
      name,
      &c.node});

  Symbols& symbols = *c.b.graph().symbols();
  const int first = symbols.count();
  std::vector<std::int64_t> observed;
  while (const auto value = session.observed(first + static_cast<int>(observed.size())))
    observed.push_back(*value);
  const std::optional<ResultLayout> layout = decode_results(observed, loop.result_count(), name, symbols);
  const op::HostCall call = {task, layout ? layout->types : std::vector<TensorType>(), first,
                             symbols.count() - first};
  const std::vector<Value> results = c.b.emit_all(call, std::move(arguments.values));
  if (!layout) throw NeedsRun();
  return unflatten_all(layout->ports, results);
}

/// The final state, and then the scanned outputs.
std::vector<Operand> repeat(Context& c, const Repetition& loop) {
  const std::size_t inputs = loop.leading_inputs() + loop.state.size() + loop.sliced.size();
  INGOT_REQUIRE(loop.body.inputs.size() == inputs, "its body must have {} inputs, but has {}", inputs,
                loop.body.inputs.size());
  const auto results = std::max<std::int64_t>(std::ssize(loop.state), c.output_count());
  INGOT_REQUIRE(loop.result_count() >= results, "its body must have at least {} outputs, but has {}",
                results + loop.leading_outputs(), loop.body.outputs.size());
  std::optional<std::vector<Operand>> outputs = emit_loop(c, loop);
  return outputs ? std::move(*outputs) : emit_host_loop(c, loop);
}

/// An attribute with an entry for each of `count` tensors, which are 0 by default.
std::vector<std::int64_t> one_each(const Context& c, const char* name, std::size_t count) {
  std::vector<std::int64_t> values = c.has(name) ? c.integers(name) : std::vector<std::int64_t>(count);
  INGOT_REQUIRE(values.size() == count, "'{}' must have {} entries, but is {}", name, count, values);
  return values;
}

Value in_direction(Builder& b, Value rows, std::int64_t direction) {
  INGOT_REQUIRE(direction == 0 || direction == 1, "a direction must be 0 or 1, but is {}", direction);
  return direction == 0 ? rows : b.slice(rows, 0, rows.dim(0) - 1, rows.dim(0), -1);
}

/// Scans the first axis of each of `sliced`, in the directions that the attribute gives.
std::vector<Value> scan(Context& c, std::span<const Value> state, std::vector<Value> sliced,
                        const char* directions) {
  const std::vector<std::int64_t> direction = one_each(c, directions, sliced.size());
  for (std::size_t i = 0; i < sliced.size(); ++i) {
    INGOT_REQUIRE(decide_equal(sliced[i].dim(0), sliced[0].dim(0)), "the scanned inputs have {} and {} rows",
                  sliced[0].dim(0).sample(), sliced[i].dim(0).sample());
    sliced[i] = in_direction(c.b, sliced[i], direction[i]);
  }
  const Repetition loop = {c.graph("body"),
                           c.b.size(sliced[0].dim(0)),
                           c.b.scalar(DType::boolean, 1),
                           {state.begin(), state.end()},
                           sliced};
  const Flattened results(repeat(c, loop));
  INGOT_REQUIRE(std::ranges::count(results.ports, Port()) == std::ssize(results.ports),
                "its body's outputs must all be tensors");
  return results.values;
}

/// Opset 8's form, in which every tensor has a batch axis first, and each row of the batch its own length.
std::vector<Value> scan_each_of_batch(Context& c, const std::vector<Value>& inputs, std::size_t state_count) {
  Builder& b = c.b;
  const Value first = inputs[state_count];
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    INGOT_REQUIRE(inputs[i].rank() >= (i < state_count ? 1 : 2) && first.rank() >= 2 &&
                      decide_equal(inputs[i].dim(0), first.dim(0)) && first.dim(0).fix() > 0,
                  "{} and {} do not share a batch", inputs[i].type(), first.type());
  }
  const std::int64_t batch = first.dim(0).fix();
  const std::vector<Dim> lengths =
      c.has_input(0) ? c.sizes_of(c.input(0)) : std::vector<Dim>(batch, first.dim(1));
  INGOT_REQUIRE(std::ssize(lengths) == batch, "a batch of {} has {} sequence lengths", batch, lengths.size());
  std::vector<std::vector<Value>> parts;
  for (std::int64_t row = 0; row < batch; ++row) {
    INGOT_REQUIRE(decide_less(0, lengths[row]), "a sequence length is {}", lengths[row].sample());
    std::vector<Value> items;
    for (const Value& input : inputs) {
      const Value item =
          b.reshape(b.slice(input, 0, row, 1), {input.shape().begin() + 1, input.shape().end()});
      items.push_back(items.size() < state_count ? item : b.slice(item, 0, 0, lengths[row]));
    }
    const std::vector<Value> results = scan(c, std::span(items).first(state_count),
                                            {items.begin() + state_count, items.end()}, "directions");
    parts.resize(results.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      Value result = results[i];
      if (i >= state_count) {
        op::Pad pad = {std::vector<Dim>(result.rank()), std::vector<Dim>(result.rank())};
        pad.after[0] = first.dim(1) - lengths[row];
        result = b.emit(pad, {result, b.scalar(result.dtype(), 0)});
      }
      Shape shape = result.shape();
      shape.insert(shape.begin(), 1);
      parts[i].push_back(b.reshape(result, shape));
    }
  }
  std::vector<Value> results;
  for (const std::vector<Value>& rows : parts) results.push_back(b.concat(rows, 0));
  return results;
}

std::vector<Value> scan_along_axes(Context& c, const std::vector<Value>& inputs, std::size_t state_count) {
  std::vector<Value> sliced(inputs.begin() + state_count, inputs.end());
  const std::vector<std::int64_t> input_axes = one_each(c, "scan_input_axes", sliced.size());
  for (std::size_t i = 0; i < sliced.size(); ++i) {
    sliced[i] = c.b.move_axis(sliced[i], normalized_axis(input_axes[i], sliced[i].rank()), 0);
  }
  std::vector<Value> results = scan(c, std::span(inputs).first(state_count), sliced, "scan_input_directions");
  const std::span<Value> scanned = std::span(results).subspan(state_count);
  const std::vector<std::int64_t> axes = one_each(c, "scan_output_axes", scanned.size());
  const std::vector<std::int64_t> directions = one_each(c, "scan_output_directions", scanned.size());
  for (std::size_t i = 0; i < scanned.size(); ++i) {
    scanned[i] = c.b.move_axis(in_direction(c.b, scanned[i], directions[i]), 0,
                               normalized_axis(axes[i], scanned[i].rank()));
  }
  return results;
}

}  // namespace

void lower_loop(Context& c) {
  if (lower_as_embedding_bag(c)) return;
  Builder& b = c.b;
  Repetition loop = {
      c.graph("body"),
      c.has_input(0) ? b.cast(c.scalar_input(0), DType::i64)
                     : b.size(std::numeric_limits<std::int64_t>::max()),
      c.has_input(1) ? as_condition(b, c.operand(1), "the condition") : b.scalar(DType::boolean, 1)};
  for (int i = 2; i < c.input_count(); ++i) loop.state.push_back(c.operand(i));
  std::vector<Operand> results = repeat(c, loop);
  for (int i = 0; i < c.output_count(); ++i) c.set_output(i, std::move(results[i]));
}

void lower_scan(Context& c) {
  const bool has_batch = c.opset < 9;
  const std::vector<Value> inputs = c.inputs(has_batch ? 1 : 0);
  const std::int64_t scanned = c.positive("num_scan_inputs");
  INGOT_REQUIRE(scanned <= std::ssize(inputs), "it scans {} inputs, but has only {}", scanned, inputs.size());
  const std::size_t state_count = inputs.size() - scanned;
  const std::vector<Value> results =
      has_batch ? scan_each_of_batch(c, inputs, state_count) : scan_along_axes(c, inputs, state_count);
  for (int i = 0; i < c.output_count(); ++i) c.set_output(i, results[i]);
}

}  // namespace ingot::lowering
