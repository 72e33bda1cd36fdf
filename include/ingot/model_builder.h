#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <functional>
#include <initializer_list>

#include "ingot/model.h"

namespace ingot {

/// Makes a Model from ONNX operators, or appends to one. A value is its name, and "" leaves an input out.
///
/// A call that reads an unknown value, or defines one twice, throws a ModelError and adds nothing. Operators,
/// types and shapes are checked by `compile`.
class ModelBuilder {
 public:
  using Names = std::vector<std::string>;

  /// A size, or the name of a symbol: `{"batch", 3, 224, 224}`.
  struct Axis : DeclaredDim {
    Axis(std::integral auto fixed) : DeclaredDim{static_cast<std::int64_t>(fixed), ""} {}
    Axis(std::string symbol) : DeclaredDim{std::nullopt, std::move(symbol)} {}
    Axis(const char* symbol) : Axis(std::string(symbol)) {}
  };

  /// `{"axis", -1}`, `{"epsilon", 1e-5}`, `{"perm", {0, 2, 1}}`, `{"to", DType::f16}`, or any Attribute.
  struct NamedAttribute {
    NamedAttribute(std::string key, Attribute any) : name(std::move(key)), value(std::move(any)) {}
    NamedAttribute(std::string key, std::floating_point auto number)
        : name(std::move(key)), value(static_cast<float>(number)) {}
    NamedAttribute(std::string key, DType type)
        : name(std::move(key)), value(static_cast<std::int64_t>(type)) {}
    NamedAttribute(std::string key, std::initializer_list<std::int64_t> list)
        : name(std::move(key)), value(std::vector<std::int64_t>(list)) {}
    template <std::floating_point Real>
    NamedAttribute(std::string key, std::initializer_list<Real> list)
        : name(std::move(key)), value(std::vector<float>(list.begin(), list.end())) {}

    std::string name;
    Attribute value;
  };
  using Attributes = std::vector<NamedAttribute>;

  static constexpr int default_opset = 23;

  /// Starts an empty model.
  explicit ModelBuilder(int opset = default_opset);
  /// Appends to `model`. New nodes mean what they mean in `opset`, which is the model's unless it is given.
  explicit ModelBuilder(Model model, std::optional<int> opset = std::nullopt);
  ModelBuilder(ModelBuilder&&) noexcept;
  ModelBuilder& operator=(ModelBuilder&&) noexcept;
  ~ModelBuilder();

  /// Sets the version of a domain other than ONNX's own, which is otherwise 1.
  void import_domain(const std::string& domain, int version);
  /// Starts the name of each node that is made from now on: "layers.3/".
  void set_prefix(std::string prefix);
  /// Reserves a name that nothing in the model has: `hint`, or that with a number.
  std::string fresh(const std::string& hint);

  std::string input(std::string name, DType dtype, const std::vector<Axis>& shape);
  std::string input(ValueInfo info);

  /// Makes `value` an output under its own name.
  void output(const std::string& value);
  void output(std::string name, const std::string& value);
  void output(std::string name, const std::string& value, DType dtype, const std::vector<Axis>& shape);
  void output(ValueInfo info, const std::string& value);

  /// The model shares a dense host tensor's elements, which must not change from then on, and copies any
  /// other. Weights and constants belong to the outermost graph, wherever they are added.
  std::string weight(std::string name, const Tensor& tensor);
  /// A weight with a fresh name.
  std::string constant(const Tensor& tensor, const std::string& hint = "constant");
  std::string scalar(double number, DType dtype);
  /// A vector of int64, such as a shape or a list of axes.
  std::string integers(const std::vector<std::int64_t>& numbers);

  /// Adds a node with one output, which gets a fresh name. `op_type` starts with its domain, if that is not
  /// ONNX's: "com.microsoft.MatMulNBits". Nodes may share a `name`; one without is named after its output.
  std::string node(std::string_view op_type, Names inputs, Attributes attributes = {},
                   const std::string& name = "");
  /// The same with `count` outputs.
  Names node(std::size_t count, std::string_view op_type, Names inputs, Attributes attributes = {},
             const std::string& name = "");
  /// `const auto [values, indices] = builder.node<2>("TopK", {x, k})`.
  template <std::size_t Count>
  std::array<std::string, Count> node(std::string_view op_type, Names inputs, Attributes attributes = {},
                                      const std::string& name = "") {
    std::array<std::string, Count> outputs;
    std::ranges::move(node(Count, op_type, std::move(inputs), std::move(attributes), name), outputs.begin());
    return outputs;
  }
  /// The same with outputs of these very names, where "" leaves one out.
  void node_into(Names outputs, std::string_view op_type, Names inputs, Attributes attributes = {},
                 const std::string& name = "");

  /// The graph of the inputs, nodes and outputs that `body` adds, for an attribute of If, Loop or Scan. It
  /// may read any value that is defined so far, and its own are unknown outside it.
  std::shared_ptr<const ModelGraph> subgraph(const std::function<void()>& body);

  /// For rewriting: removes the outermost graph's nodes, whose names stay reserved for `append`.
  std::vector<ModelNode> take_nodes();
  /// Adds a node as it is. Unless it has an opset of its own, it has the model's.
  void append(ModelNode node);
  /// The outermost graph so far. Changes made through it are neither checked nor known to the builder.
  ModelGraph& graph();

  /// Hands the model over, which ends the builder's use.
  Model build();

 private:
  struct State;
  State& state();

  std::unique_ptr<State> state_;
};

}  // namespace ingot
