#include "opt/range/input_scale.h"

#include <algorithm>
#include <array>

#include "ir/builder.h"

namespace ingot::opt {

bool watch_input_scale(Graph& graph, const Ranges& ranges) {
  if (ranges.least_input == 0) return false;
  Builder b(graph);
  b.set_origin(std::make_shared<const std::string>(small_inputs_alarm));
  // The limit follows from the weights. A constant of one element would be written into the kernel, which
  // would then have to be compiled again when they are updated.
  const std::array limits = {ranges.least_input, ranges.least_input};
  const Value limit = b.slice(b.constant(Tensor::from_doubles(DType::f32, {2}, limits)), 0, 0, 1);
  Value shortfall;
  for (const int number : ranges.scaled_inputs) {
    const Value input = graph.inputs()[number];
    // What an input held cannot be read once it has been updated.
    const auto updates_it = [&](Value output) {
      return output.as<op::Update>() && updated_input(output) == input;
    };
    if (is_empty(input) || std::ranges::any_of(graph.outputs(), updates_it)) continue;
    const Value flat = b.cast(b.reshape(input, {input.type().elements()}), DType::f32);
    const Value largest = b.reduce(Combine::max, b.map(Fn::abs, flat), {0});
    const Value ratio = b.select(b.less(0.0, largest), b.div(limit, largest), b.scalar(DType::f32, 0));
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
