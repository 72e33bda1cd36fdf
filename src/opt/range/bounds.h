#pragma once

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "ir/graph.h"
#include "ir/matmul.h"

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
  /// Whether all the elements can be tiny at once, for inputs that a user might give.
  bool fades = false;
  /// Whether they can be so for inputs of any size, as after an exponential or a division.
  bool decays = false;

  /// Whether a sum with this term is never tiny throughout. Even its square must be a normal float16.
  bool sets_scale() const { return power == 0 && !fades && scale >= 0x1p-7; }
  double magnitude() const { return std::max(-low, high); }
  double least_magnitude() const { return std::max({low, -high, 0.0}); }
};

/// Interval arithmetic over a tidy graph and its subgraphs, with a product bounded by the L1 norms of its
/// weights. Norms, clamps and 8-bit codes bound their results whatever they read, so the layers after them
/// are proven safe.
class ValueBounds {
 public:
  explicit ValueBounds(const Graph& graph);

  Bounds operator()(Value value) const;
  /// A product's second factor, decoded if it has an encoding.
  Bounds of_weights(const Node& product) const;

 private:
  void add_graph(const Graph& graph);
  void add_control_flow(Node& node);
  Bounds of_node(const Node& node) const;
  Bounds of_function(const Node& node, Fn fn) const;
  Bounds of_product(const Node& node) const;
  Bounds of_reduction(const Node& node) const;

  std::unordered_map<Value, Bounds> bounds_;
};

/// How a Reduce, a Pool or a Scan joins elements, and how many.
struct Reduction {
  Combine combine = Combine::max;
  Dim terms = 1;
};
std::optional<Reduction> reduction_of(const Node& node);

/// True for MatMul, GroupedMatMul and Conv.
inline bool sums_products(const Node& node) { return is_matmul(node.op) || node.as<op::Conv>(); }

inline bool is_any(Value value, std::initializer_list<Fn> functions) {
  return std::ranges::any_of(functions, [&](Fn fn) { return value.is(fn); });
}

/// Whether the value is an integer as a float, such as the number that a mean divides by.
bool is_count(Value value);

/// The axis of a product's second operand that its output channels lie along.
int output_axis_of_weights(const Node& product);

}  // namespace ingot::opt
