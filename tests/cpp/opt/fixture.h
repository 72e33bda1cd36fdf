#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <set>

#include "ir/builder.h"
#include "opt/optimize.h"

namespace ingot::testing {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// A graph that a test builds with `b`, and then optimises and compares with what it computed before.
class Sample {
 public:
  /// A symbolic size.
  Dim size(std::int64_t sample);
  /// An input that takes random values, or these.
  Value input(const Shape& shape, DType dtype = DType::f32, double spread = 1);
  Value input(const Tensor& values);
  Value weights(const Extents& shape, DType dtype = DType::f32, double spread = 0.5);
  Value constant(DType dtype, const Extents& shape, const std::vector<double>& values);
  /// Spares an input the NaN and the infinities that `optimised` tries.
  Value finite(Value input);
  /// Names the nodes added from now on.
  void name(const std::string& origin);

  Value mean(Value x, const std::vector<int>& axes);
  Value softmax(Value x) { return b.emit(op::Softmax{x.rank() - 1}, {x}); }
  /// With random filters and the same window on every spatial axis.
  Value conv(Value x, std::int64_t filters, std::int64_t window, std::int64_t stride = 1,
             std::int64_t pad = 0, std::int64_t groups = 1);

  /// Optimises, and expects the same values within `tolerance` and no request lost to a new guard. In fp32 it
  /// compares them for NaN and infinite inputs too. Returns the names of the
  /// nodes, sorted, without inputs, constants and broadcasts: "add conv".
  std::string optimised(const std::vector<Value>& outputs);

  /// The first node of this name, once optimised.
  Value find(const std::string& name) const;
  int count(const std::string& name) const;

  Graph graph;
  Builder b{graph};
  Options options;
  OptimizeGoals goals;
  double tolerance = 2e-6;

 private:
  std::vector<Tensor> inputs_;
  std::set<std::size_t> finite_inputs_;
  std::uint64_t seed_ = 0;
};

}  // namespace ingot::testing
