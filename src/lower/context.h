#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/check.h"
#include "lower/scope.h"

namespace ingot::lowering {

/// What the lowering of one node works with. Anything missing or of the wrong kind throws a ModelError, to
/// which the driver adds the node's name and operator.
class Context {
 public:
  /// `wanted` says which of the node's outputs something reads.
  Context(Scope& scope, const ModelNode& node, std::vector<bool> wanted);

  /// Its origin is set to the node.
  Builder& b;
  Scope& scope;
  const ModelNode& node;
  /// The version of the node's domain.
  const int opset;

  // Inputs.
  int input_count() const { return static_cast<int>(node.inputs.size()); }
  /// False for an input that is left out, or is an empty optional.
  bool has_input(int number) const;
  /// Nothing for an input that is left out.
  const Operand& operand(int number) const;
  Value input(int number) const;
  /// A null Value for an input that is left out.
  Value optional_input(int number) const { return has_input(number) ? input(number) : Value(); }
  /// An input that must have this rank.
  Value input(int number, int rank) const;
  /// An input that must have one element, as rank 0.
  Value scalar_input(int number) const;
  /// All the inputs from `first` on.
  std::vector<Value> inputs(int first = 0) const;
  const Sequence& sequence(int number) const;

  // Outputs. Each that is wanted must be set; setting any other does nothing.
  int output_count() const { return static_cast<int>(node.outputs.size()); }
  bool wants(int number) const { return number < output_count() && wanted_[number]; }
  void set_output(int number, Operand operand);
  std::vector<std::optional<Operand>>& outputs() { return outputs_; }

  // Attributes. Those without a fallback are required.
  bool has(const char* name) const { return node.attributes.contains(name); }
  std::int64_t integer(const char* name, std::optional<std::int64_t> fallback = std::nullopt) const;
  /// A required integer, or a fallback, that must be above zero.
  std::int64_t positive(const char* name, std::optional<std::int64_t> fallback = std::nullopt) const;
  bool flag(const char* name, bool fallback = false) const { return integer(name, fallback) != 0; }
  double real(const char* name, std::optional<double> fallback = std::nullopt) const;
  std::string string(const char* name, const char* fallback = nullptr) const;
  /// A string that must be one of `choices`. The first is the default.
  std::string choice(const char* name, std::initializer_list<const char*> choices) const;
  DType dtype(const char* name, std::optional<DType> fallback = std::nullopt) const;
  /// An axis of a tensor of this rank, counted from the front.
  int axis(const char* name, std::optional<std::int64_t> fallback, int rank) const;
  const Tensor& tensor(const char* name) const;
  const ModelGraph& graph(const char* name) const;
  /// Lists are empty when absent.
  std::vector<std::int64_t> integers(const char* name) const;
  std::vector<double> reals(const char* name) const;
  std::vector<std::string> strings(const char* name) const;

  // The elements of small tensors, for operands that decide shapes. Those that come from data are read by a
  // ReadSizes, so these may throw NeedsRun or NeedsHost.
  /// Integers, kept symbolic.
  std::vector<Dim> sizes_of(Value value);
  /// A tensor of one element.
  Dim size_of(Value value);
  /// Integers or booleans, fixed by guards.
  std::vector<std::int64_t> integers_of(Value value);
  /// Numbers of any type, fixed by guards.
  std::vector<double> reals_of(Value value);
  /// An int64 of one element that counts something, from 0 to `most`. A guess serves until a run has seen it.
  Dim count_of(Value value, const Dim& most);
  /// Input `number` if it is there, and otherwise the attribute that older opsets had in its place.
  std::optional<std::vector<Dim>> sizes_from(int number, const char* attribute);

 private:
  template <class T>
  const T* find(const char* name, bool is_required) const;
  std::vector<Dim> read(Value value, std::optional<std::int64_t> guess);

  std::vector<bool> wanted_;
  std::vector<std::optional<Operand>> outputs_;
};

/// An axis in [-rank, rank), counted from the front.
int normalized_axis(std::int64_t axis, int rank);

}  // namespace ingot::lowering

/// Throws a ModelError with a formatted message unless the condition holds.
#define INGOT_REQUIRE(condition, ...) ((condition) ? void() : ::ingot::fail<::ingot::ModelError>(__VA_ARGS__))
