#pragma once

#include <gtest/gtest.h>

#include "ir/builder.h"
#include "support/targets.h"

namespace ingot::testing {

/// A graph that is built together with its inputs, and then checked against `ref` on the GPU targets.
class Case {
 public:
  /// A size that stays symbolic. Inputs are made for `actual`, and kernels are chosen for `sample`.
  Dim symbol(std::int64_t sample, std::int64_t actual);
  Value input(const Tensor& tensor);
  /// An input of seeded values.
  Value input(DType dtype, const Shape& shape, double spread = 1);
  /// An int64 input of seeded values in [0, limit).
  Value indices(const Shape& shape, std::int64_t limit);
  void output(Value value) { outputs_.push_back(value); }

  /// With every candidate, on each available target. Kernels whose threads never cooperate need only one.
  ::testing::AssertionResult agrees(double tolerance);
  ::testing::AssertionResult agrees_on_one_target(double tolerance);
  /// The outputs on the first available target, and those of `ref`.
  std::vector<Tensor> run();
  std::vector<Tensor> expected();
  /// Compiles for a chip that need not be present. Throws if a kernel does not compile.
  void compile_for(const std::string& chip);
  /// Whether a candidate whose name contains `part` has been tried.
  bool tried(std::string_view part) const;

 private:
  std::shared_ptr<Graph> finished();
  ::testing::AssertionResult agrees_on(const std::string& target, double tolerance);

  std::shared_ptr<Graph> graph_ = std::make_shared<Graph>();
  std::vector<Tensor> inputs_;
  std::vector<Value> outputs_;
  std::vector<std::int64_t> bindings_;
  std::vector<std::string> tried_;

 public:
  Builder b{*graph_};
};

/// While it lives, kernels index with 64 bits.
class WideIndices {
 public:
  WideIndices();
  WideIndices(const WideIndices&) = delete;
  WideIndices& operator=(const WideIndices&) = delete;
  ~WideIndices();
};

/// For results that are rounded to float16, and for float32.
constexpr double half_tolerance = 1e-3;
constexpr double float_tolerance = 2e-6;

}  // namespace ingot::testing
