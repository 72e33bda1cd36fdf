#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "ir/builder.h"
#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

/// Optimises for a batch of `sample`, expects the same values for a batch of 2, and returns the convolution.
op::Conv optimised_conv(std::int64_t sample, DType type) {
  Graph graph;
  Builder b(graph);
  const Dim batch = graph.symbols()->add_size("batch", sample);
  const Value x = graph.add_input({type, {batch, 8, 5, 4}}, "x");
  const Value spread = b.broadcast(b.reshape(x, {batch, 8, 5, 1, 4, 1}), {batch, 8, 5, 2, 4, 3});
  const op::Conv conv{.window = {{3, 1, 1, 1, 10}, {2, 1, 1, 2, 15}}, .result = type};
  graph.set_outputs({b.emit(
      conv, {b.reshape(spread, {batch, 8, 10, 12}), b.constant(random_tensor(type, {70, 8, 3, 2}, 1))})});
  graph.tidy();
  const std::vector<Tensor> inputs = {random_tensor(type, {2, 8, 5, 4}, 2)};
  const std::vector<std::int64_t> bindings = {2};
  const Tensor expected = ref::evaluate(graph, inputs, bindings)[0];
  optimize(graph, {}, {.matrix_alignment = 16});
  EXPECT_LT(relative_error(ref::evaluate(graph, inputs, bindings)[0], expected), 1e-3);
  return *graph.outputs()[0].as<op::Conv>();
}

TEST(Upsampling, BecomesATransposedConvolutionOfLargeImagesIn16Bits) {
  EXPECT_TRUE(optimised_conv(100'000, DType::f16).transposed);
  EXPECT_FALSE(optimised_conv(100'000, DType::f32).transposed);
  EXPECT_FALSE(optimised_conv(2, DType::f16).transposed);
}

}  // namespace
}  // namespace ingot::testing
