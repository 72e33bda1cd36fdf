#include "opt/range/input_scale.h"

#include "ir/builder.h"

namespace ingot::opt {
namespace {

/// The largest magnitude among evenly spaced elements.
Value sampled_magnitude(Builder& b, Value input) {
  // A prime, so that the samples do not all fall in one column.
  constexpr std::int64_t count = 251;
  const Dim length = input.type().elements();
  const Value steps = b.add(b.mul(b.iota({count}, 0), 2.0), 1.0);
  const Value places = b.div(b.mul(steps, b.size(length)), 2.0 * count);
  const Value samples = b.cast(b.gather(b.reshape(input, {length}), places, 0), DType::f32);
  return b.reduce(Combine::max, b.map(Fn::abs, samples), {0});
}

}  // namespace

bool watch_input_scale(Graph& graph, const Ranges& ranges) {
  Builder b(graph);
  b.set_origin(std::make_shared<const std::string>(small_inputs_alarm));
  Value shortfall;
  for (const int number : ranges.scaled_inputs) {
    const Value input = graph.inputs()[number];
    if (is_empty(input)) continue;
    const Value largest = sampled_magnitude(b, input);
    const Value ratio =
        b.select(b.less(0.0, largest), b.div(ranges.least_input, largest), b.scalar(DType::f32, 0));
    shortfall = shortfall ? b.max(shortfall, ratio) : ratio;
  }
  if (!shortfall) return false;
  std::vector<Value> outputs = graph.outputs();
  outputs.push_back(b.emit(op::Watch{.limit = 1}, {shortfall}));
  graph.set_outputs(std::move(outputs));
  graph.tidy();
  return true;
}

}  // namespace ingot::opt
