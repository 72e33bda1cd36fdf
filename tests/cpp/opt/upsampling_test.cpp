#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "ir/builder.h"
#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

Tensor spoilt_at(const Tensor& image, const std::vector<int>& places) {
  std::vector<double> pixels = image.to_doubles();
  for (const int place : places) pixels[place] = std::numeric_limits<double>::infinity();
  return Tensor::from_doubles(image.dtype(), image.shape(), pixels);
}

/// What was finite stays so, an infinity stays the same, and a NaN may become an infinity.
void expect_only_nans_to_differ(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> got = actual.to_doubles();
  const std::vector<double> wanted = expected.to_doubles();
  for (std::size_t i = 0; i < got.size(); ++i) {
    ASSERT_EQ(std::isfinite(got[i]), std::isfinite(wanted[i])) << i;
    ASSERT_TRUE(!std::isinf(wanted[i]) || got[i] == wanted[i]) << i;
  }
}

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
  // The second image has an infinity inside, and one in a corner.
  const std::vector<Tensor> spoilt = {spoilt_at(inputs[0], {160 + 5, 319})};
  const std::vector<std::int64_t> bindings = {2};
  const Tensor expected = ref::evaluate(graph, inputs, bindings)[0];
  const Tensor expected_if_spoilt = ref::evaluate(graph, spoilt, bindings)[0];
  optimize(graph, {}, {.matrix_alignment = 16});
  EXPECT_LT(relative_error(ref::evaluate(graph, inputs, bindings)[0], expected), 1e-3);
  expect_only_nans_to_differ(ref::evaluate(graph, spoilt, bindings)[0], expected_if_spoilt);
  return *graph.outputs()[0].as<op::Conv>();
}

TEST(Upsampling, BecomesATransposedConvolutionOfLargeImagesIn16Bits) {
  EXPECT_TRUE(optimised_conv(100'000, DType::f16).transposed);
  EXPECT_FALSE(optimised_conv(100'000, DType::f32).transposed);
  EXPECT_FALSE(optimised_conv(2, DType::f16).transposed);
}

}  // namespace
}  // namespace ingot::testing
