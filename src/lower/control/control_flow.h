#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "lower/context.h"

namespace ingot::lowering {

/// The graphs of one Loop or Branch while they are built. All take the same captured values, after any inputs
/// that were added first.
class Subgraphs {
 public:
  Subgraphs(Context& context, int count);
  Subgraphs(const Subgraphs&) = delete;
  Subgraphs& operator=(const Subgraphs&) = delete;

  Builder& builder(int number) { return builders_[number]; }
  /// What stands in graph `number` for a value of the graph around it.
  Value capture(int number, Value outer);
  /// Lowers the `wanted` values of `source` into graph `number`.
  std::vector<Operand> lower(int number, const ModelGraph& source, std::vector<Operand> inputs,
                             const std::vector<std::string>& wanted);
  /// Ends the use of the graph's builder.
  std::shared_ptr<Graph> finish(int number, std::vector<Value> outputs);
  const std::vector<Value>& captured() const { return captured_; }

 private:
  Context& context_;
  std::vector<std::shared_ptr<Graph>> graphs_;
  std::deque<Builder> builders_;
  std::vector<Value> captured_;
  /// For each captured value, the input that it is in each graph.
  std::unordered_map<Value, std::vector<Value>> inputs_;
};

/// Operands as consecutive tensors.
struct Flattened {
  explicit Flattened(std::span<const Operand> operands);

  /// Whether the other has the same ports and types. Sizes that agree are guarded to.
  bool matches(const Flattened& other) const;

  std::vector<Port> ports;
  std::vector<Value> values;
};

std::vector<Operand> unflatten_all(const std::vector<Port>& ports, std::span<const Value> values);

/// The value of a boolean of one element, if it follows from constants and sizes.
std::optional<bool> known_condition(Value condition);
/// An operand that must be one boolean, as rank 0.
Value as_condition(Builder& b, const Operand& operand, const char* role);

void lower_loop(Context& c);
void lower_scan(Context& c);

}  // namespace ingot::lowering
