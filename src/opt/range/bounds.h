#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "ir/graph.h"

namespace ingot::opt {

/// What is known of a value's elements before any request.
struct Bounds {
  /// Proven for every element but NaN.
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  /// A generous estimate: small inputs of magnitude m give elements of about scale * m^power. A bias, a table
  /// or a norm makes the power 0.
  double scale = 1;
  double power = 0;
  /// Whether all the elements can be tiny at once: they scale with an input, or with an exponential.
  bool fades = false;

  double magnitude() const { return std::max(-low, high); }
  double least_magnitude() const { return std::max({low, -high, 0.0}); }
};

/// Interval arithmetic over a tidy graph, with a product bounded by the L1 norms of its weights. Norms,
/// clamps and 8-bit codes bound their results whatever they read, so the layers after them are proven safe.
class ValueBounds {
 public:
  explicit ValueBounds(const Graph& graph);

  Bounds operator()(Value value) const;

 private:
  Bounds of_node(const Node& node) const;
  Bounds of_function(const Node& node, Fn fn) const;
  Bounds of_product(const Node& node) const;
  Bounds of_reduction(const Node& node) const;

  /// Of each node's first result.
  std::vector<Bounds> bounds_;
};

/// How a Reduce, a Pool or a Scan joins elements, and how many.
struct Reduction {
  Combine combine = Combine::max;
  Dim terms = 1;
};
std::optional<Reduction> reduction_of(const Node& node);

/// A sum of more terms may leave float16's range, and one of them hardly shows in it.
constexpr std::int64_t longest_short_sum = 32;

/// The axis of a product's second operand that its output channels lie along.
int output_axis_of_weights(const Node& product);

}  // namespace ingot::opt
