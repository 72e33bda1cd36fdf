#include "opt/fixture.h"

#include <algorithm>

#include "base/check.h"
#include "ref/evaluate.h"
#include "support/tensors.h"

namespace ingot::testing {

Dim Sample::size(std::int64_t sample) {
  return graph.symbols()->add_size(text("n{}", graph.symbols()->count()), sample);
}

Value Sample::input(const Shape& shape, DType dtype, double spread) {
  inputs_.push_back(random_tensor(dtype, samples(shape), ++seed_, spread));
  return graph.add_input({dtype, shape}, "x");
}

Value Sample::input(const Tensor& values) {
  inputs_.push_back(values);
  return graph.add_input({values.dtype(), to_shape(values.shape())}, "x");
}

Value Sample::weights(const Extents& shape, DType dtype, double spread) {
  return b.constant(random_tensor(dtype, shape, ++seed_, spread));
}

Value Sample::constant(DType dtype, const Extents& shape, const std::vector<double>& values) {
  return b.constant(Tensor::from_doubles(dtype, shape, values));
}

Value Sample::finite(Value input) {
  finite_inputs_.insert(input.as<op::Input>()->index);
  return input;
}

void Sample::name(const std::string& origin) { b.set_origin(std::make_shared<const std::string>(origin)); }

Value Sample::mean(Value x, const std::vector<int>& axes) {
  Dim count = 1;
  for (const int axis : axes) count *= x.dim(axis);
  return b.div(b.reduce(Combine::sum, x, axes), b.cast(b.size(count), x.dtype()));
}

Value Sample::conv(Value x, std::int64_t filters, std::int64_t window, std::int64_t stride, std::int64_t pad,
                   std::int64_t groups) {
  op::Conv conv{.groups = groups, .result = x.dtype()};
  Extents shape = {filters, x.dim(1).sample() / groups};
  for (int axis = 2; axis < x.rank(); ++axis) {
    conv.window.push_back({window, stride, 1, pad, floor_div(x.dim(axis) + 2 * pad - window, stride) + 1});
    shape.push_back(window);
  }
  return b.emit(conv, {x, weights(shape, x.dtype())});
}

std::string Sample::optimised(const std::vector<Value>& outputs) {
  graph.set_outputs(outputs);
  graph.tidy();
  const Symbols& symbols = *graph.symbols();
  constexpr int non_finite_requests = 4;
  std::vector<std::vector<Tensor>> requests = {inputs_};
  while (options.precision == Precision::fp32 && requests.size() <= non_finite_requests) {
    std::vector<Tensor>& request = requests.emplace_back(inputs_);
    for (std::size_t i = 0; i < request.size(); ++i) {
      if (!finite_inputs_.contains(i)) request[i] = with_non_finite_values(request[i], ++seed_);
    }
  }
  std::vector<std::vector<Tensor>> expected;
  for (const std::vector<Tensor>& request : requests)
    expected.push_back(ref::evaluate(graph, request, symbols.samples()));
  const std::vector<Guard> earlier_guards = symbols.guards();
  optimize(graph, options, goals);

  for (std::size_t request = 0; request < requests.size(); ++request) {
    const std::vector<Tensor> actual = ref::evaluate(graph, requests[request], symbols.samples());
    for (std::size_t i = 0; i < expected[request].size(); ++i) {
      EXPECT_LE(relative_error(actual.at(i), expected[request][i]), tolerance)
          << "request " << request << ", output " << i << " of\n"
          << to_string(graph);
    }
  }
  for (int symbol = 0; symbol < symbols.count(); ++symbol) {
    std::vector<std::int64_t> bindings(symbols.samples().begin(), symbols.samples().end());
    const auto holds = [&](const Guard& guard) { return guard.holds(bindings); };
    for (const std::int64_t size : {1, 2, 9, 1000}) {
      bindings[symbol] = size;
      EXPECT_EQ(std::ranges::all_of(symbols.guards(), holds), std::ranges::all_of(earlier_guards, holds))
          << "guards " << to_string(symbols.guards());
    }
  }

  std::vector<std::string> names;
  for (const auto& node : graph.nodes()) {
    if (!node->as<op::Input>() && !node->as<op::Constant>() && !node->as<op::Broadcast>())
      names.push_back(name_of(node->op));
  }
  std::ranges::sort(names);
  return join(names, " ");
}

Value Sample::find(const std::string& name) const {
  for (const auto& node : graph.nodes()) {
    if (name_of(node->op) == name) return node->result();
  }
  fail<InternalError>("there is no {} in\n{}", name, graph);
}

int Sample::count(const std::string& name) const {
  return static_cast<int>(
      std::ranges::count(graph.nodes(), name, [](const auto& node) { return name_of(node->op); }));
}

}  // namespace ingot::testing
