#pragma once

#include <gtest/gtest.h>

#include "base/check.h"
#include "compiler/target.h"
#include "ir/builder.h"

namespace ingot::testing {

/// Runs an executable on copies of `inputs`. Each input and output ends at a page that cannot be touched.
std::vector<Tensor> run_fenced(Executable& executable, const Graph& graph, const std::vector<Tensor>& inputs,
                               Bindings bindings);

/// Checks that a tidy graph agrees with ref under each instruction set, and that threads change no bit of
/// what Ingot's own kernels give. Outputs that are not floats must be equal.
::testing::AssertionResult agrees_on_cpu(const std::shared_ptr<const Graph>& graph,
                                         const std::vector<Tensor>& inputs, Bindings bindings,
                                         double tolerance, const Options& options = {});

/// The relative error that one step's rounding explains.
double tolerance_for(DType dtype);

/// A graph under construction, with seeded inputs.
struct Case {
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  Builder b{*graph};
  std::vector<Tensor> inputs;
  Options options;

  /// A symbolic size. It is compiled for another sample than the `value` that it is run with.
  Dim size(std::int64_t value);
  Value input(DType dtype, const Shape& shape, double spread = 1);
  Value input(Tensor value);
  Value weights(DType dtype, const Extents& shape, double spread = 1);

  /// By default, the tolerance is that of the first output's type.
  ::testing::AssertionResult agrees(std::vector<Value> outputs,
                                    std::optional<double> tolerance = std::nullopt);
  std::vector<Tensor> run(std::vector<Value> outputs);
  /// The names of the kernels that compute the outputs, one to a line.
  std::string kernels(std::vector<Value> outputs);

  std::vector<std::int64_t> bindings;
  std::uint64_t seed = 1;
};

}  // namespace ingot::testing
