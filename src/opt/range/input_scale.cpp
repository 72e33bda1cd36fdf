#include "opt/range/input_scale.h"

#include <algorithm>
#include <array>
#include <span>
#include <variant>
#include <vector>

#include "ir/builder.h"

namespace ingot::opt {
namespace {

/// As a matrix whose rows lead to results of their own: the samples of a convolutional model's batch, and
/// otherwise the vectors along the last axis.
Value as_rows(Builder& b, Value input, bool has_convolution) {
  const Shape& shape = input.shape();
  const std::size_t leading = shape.size() < 2 ? 0 : has_convolution ? 1 : shape.size() - 1;
  return b.reshape(input,
                   {product(std::span(shape).first(leading)), product(std::span(shape).subspan(leading))});
}

}  // namespace

bool watch_input_scale(Graph& graph, const Ranges& ranges) {
  if (ranges.least_input == 0) return false;
  Builder b(graph);
  b.set_origin(std::make_shared<const std::string>(small_inputs_alarm));
  // The limit follows from the weights. A constant of one element would be written into the kernel, which
  // would then have to be compiled again when they are updated.
  const std::array limits = {ranges.least_input, ranges.least_input};
  const Value limit = b.slice(b.constant(Tensor::from_doubles(DType::f32, {2}, limits)), 0, 0, 1);
  const bool has_convolution = std::ranges::any_of(
      graph.nodes(), [](const auto& node) { return std::holds_alternative<op::Conv>(node->op); });
  std::vector<Value> outputs = graph.outputs();
  for (const int number : ranges.scaled_inputs) {
    const Value input = graph.inputs()[number];
    // What an input held cannot be read once it has been updated.
    const auto updates_it = [&](Value output) {
      return output.as<op::Update>() && updated_input(output) == input;
    };
    if (is_empty(input) || std::ranges::any_of(graph.outputs(), updates_it)) continue;
    const Value rows = b.cast(as_rows(b, input, has_convolution), DType::f32);
    const Value largest = b.reduce(Combine::max, b.map(Fn::abs, rows), {1});
    const Value shortfall = b.select(b.less(0.0, largest), b.div(limit, largest), b.scalar(DType::f32, 0));
    outputs.push_back(b.emit(op::Watch{.limit = 1}, {shortfall}));
  }
  if (outputs.size() == graph.outputs().size()) return false;
  graph.set_outputs(std::move(outputs));
  graph.tidy();
  return true;
}

}  // namespace ingot::opt
