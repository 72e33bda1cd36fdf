// MIGraphX's operators and macros, each as a function that writes ONNX nodes.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "data/shape.h"
#include "dialect/rewriter.h"
#include "ingot/model_builder.h"

namespace ingot::mgx {

/// An operator with its attributes. A nested attribute is flattened: "shape.lens". With the attribute `onnx`,
/// it is that ONNX operator, of version `opset` and with `outputs` results, and the others are ONNX's.
struct Operation {
  std::string name;
  Attributes attributes;
  bool is_macro = false;
};

/// Throws unless there is such an operator, with such attributes.
void require_known(const Operation& op);
/// For an operator of a parsed model, MIGraphX's counterpart, or else its own name in lower case.
std::string name_for_onnx(const std::string& op_type);
/// The ONNX operators that the `ins_names` of a quantize function select.
std::set<std::string> onnx_operators_of(const std::set<std::string>& names);

struct Operand {
  /// Empty for the operator `undefined`. Its value has rank 0 if the shape stands for that.
  std::string name;
  Shape shape;
};

/// One instruction being written.
class Call {
 public:
  Call(ModelBuilder& builder, const Operation& operation, std::vector<Operand> given)
      : b(builder), op(operation), operands(std::move(given)) {}

  ModelBuilder& b;
  const Operation& op;
  const std::vector<Operand> operands;
  /// Set where the result is padded to a size that lowering cannot tell.
  std::optional<Extents> padded_sizes;

  bool has(std::size_t number) const { return number < operands.size() && !operands[number].name.empty(); }
  /// The operand, with at least one axis. Empty if it is left out.
  std::string x(std::size_t number = 0);
  Names all();
  const Shape& shape(std::size_t number = 0) const { return operands.at(number).shape; }
  DType type(std::size_t number = 0) const { return shape(number).type(); }
  /// Throws if the operand is dynamic.
  const Extents& fixed_lens(std::size_t number = 0) const;

  // Attributes. Those without a fallback are required, but a list is empty when absent.
  bool is_set(const char* name) const { return op.attributes.contains(name); }
  std::int64_t integer(const char* name, std::optional<std::int64_t> fallback = std::nullopt) const;
  float real(const char* name, float fallback) const;
  std::string text(const char* name, const char* fallback = nullptr) const;
  Extents integers(const char* name) const;
  std::vector<float> reals(const char* name) const;
  /// A position in `names`, given as that or by name. The first is the default.
  std::size_t choice(const char* name, std::initializer_list<std::string_view> names) const;
  DType dtype(const char* name, std::optional<DType> fallback = std::nullopt) const;
  /// An axis of a tensor of this rank, counted from the front.
  std::int64_t axis(const char* name, std::int64_t fallback, int rank) const;

  std::string node(std::string_view op_type, Names inputs, ModelBuilder::Attributes attributes = {}) {
    return b.node(op_type, std::move(inputs), std::move(attributes));
  }
  std::string cast(const std::string& value, DType to) { return node("Cast", {value}, {{"to", to}}); }
  /// The attribute as a constant vector.
  std::string list(const char* name) { return b.integers(integers(name)); }
};

struct Results : Names {
  Results(std::string one) : Names{std::move(one)} {}
  Results(Names several) : Names(std::move(several)) {}
};

struct Operator {
  /// Separated by spaces, as are `onnx_names`.
  std::string attributes;
  std::size_t fewest_operands = 1;
  std::size_t most_operands = 1;
  /// Null for those that handle modules or tuples, which the emitter knows itself.
  std::function<Results(Call&)> write;
  /// The nodes of a parsed model that go by this operator's name.
  std::string onnx_names;
};
using OperatorTable = std::map<std::string, Operator>;
constexpr std::size_t any_number = SIZE_MAX;

const OperatorTable& operator_table();
const OperatorTable& macro_table();
/// Writes an operation that has a `write`, or the attribute `onnx`.
Names write_operation(Call& call);

/// An operator whose operands and attributes are those of `op_type`, with these defaults.
Operator direct(const std::string& op_type, std::size_t fewest, std::size_t most,
                const Attributes& defaults = {});
/// ONNX's attributes for a window whose own have these names. The padding has one size for each axis, or all
/// the leading ones and then all the trailing ones.
ModelBuilder::Attributes window(const Call& c, const char* padding, const char* strides,
                                const char* dilations);

}  // namespace ingot::mgx
