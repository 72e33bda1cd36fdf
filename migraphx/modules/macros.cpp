// Unlike operators, macros broadcast their operands and promote their types.
#include <algorithm>

#include "data/text.h"
#include "dialect/dialect.h"
#include "modules/operators.h"

namespace ingot::mgx {
namespace {

/// The operands, in their common type.
std::vector<Operand> promoted(Call& c) {
  DType common = c.type();
  for (const Operand& operand : c.operands) {
    if (!operand.name.empty()) common = common_type(common, operand.shape.type());
  }
  std::vector<Operand> operands = c.operands;
  for (Operand& operand : operands) {
    if (!operand.name.empty() && operand.shape.type() != common)
      operand = {c.cast(operand.name, common), operand.shape.with_type(common)};
  }
  return operands;
}

Names through_operator(Call& c, const std::string& name, std::vector<Operand> operands) {
  const Operation plain = {name};
  Call inner(c.b, plain, std::move(operands));
  return write_operation(inner);
}

/// With `broadcasted_axis`, the operand of lower rank starts at that axis of the other.
Results pointwise(Call& c) {
  std::vector<Operand> operands = promoted(c);
  if (c.is_set("broadcasted_axis")) {
    const std::size_t shorter = c.shape(0).rank() < c.shape(1).rank() ? 0 : 1;
    const Operation align = {"broadcast", {{"axis", c.integer("broadcasted_axis")}}};
    Call inner(c.b, align, {operands[shorter], operands[1 - shorter]});
    const Shape shape = Shape(operands[0].shape.type(), c.shape(1 - shorter).lens());
    operands[shorter] = {write_operation(inner)[0], shape};
  }
  return through_operator(c, c.op.name, operands);
}

Results clip(Call& c) {
  Call common(c.b, c.op, promoted(c));
  const std::string raised = c.has(1) ? c.node("Max", {common.x(), common.x(1)}) : common.x();
  return c.has(2) ? c.node("Min", {raised, common.x(2)}) : raised;
}

Operator convolution(const char* op_type, std::size_t most_operands) {
  const auto write = [op_type](Call& c) {
    ModelBuilder::Attributes attributes = window(c, "paddings", "strides", "dilations");
    attributes.emplace_back("group", c.integer("group", 1));
    return c.node(op_type, c.all(), attributes);
  };
  return {"auto_pad paddings strides dilations group padding_mode", 2, most_operands, write};
}

Results quantize(Call& c) {
  ModelBuilder::Attributes attributes = {{"axis", c.integer("axis", 1)},
                                         {"block_size", c.integer("block_size", 0)}};
  if (c.is_set("output_type")) attributes.emplace_back("output_dtype", c.dtype("output_type"));
  return c.node("QuantizeLinear", c.all(), attributes);
}

Results split_gelu(Call& c) {
  const auto [values, gates] = c.b.node<2>("Split", {c.x()}, {{"axis", -1}, {"num_outputs", 2}});
  return c.node("Mul", {values, c.node("Gelu", {gates})});
}

Results normalize(Call& c) {
  return c.node("MeanVarianceNormalization", {c.x()},
                {{"axes", c.is_set("axes") ? c.integers("axes") : Extents{0, 2, 3}}});
}

}  // namespace

const OperatorTable& macro_table() {
  static const OperatorTable table = [] {
    constexpr std::int64_t zero = 0;
    OperatorTable t;
    for (const char* name : {"add", "bitwise_and", "div", "logical_and", "logical_or", "logical_xor", "mul",
                             "pow", "prelu", "sqdiff", "sub"})
      t[name] = {"broadcasted_axis", 2, 2, pointwise};
    t["clip"] = {"", 1, 3, clip};
    t["celu"] = direct("Celu", 1, 1, {{"alpha", 1.0F}});
    t["gelu_erf"] = direct("Gelu", 1, 1);
    t["gelu_quick"] = direct("com.microsoft.QuickGelu", 1, 1, {{"alpha", 1.0F}});
    t["gelu_tanh"] = {"fast", 1, 1,
                      [](Call& c) { return c.node("Gelu", {c.x()}, {{"approximate", "tanh"}}); }};
    t["gelu_split"] = {"", 1, 1, split_gelu};
    t["dot"] = direct("MatMul", 2, 2);
    t["quant_dot"] = direct("MatMulInteger", 2, 4);
    t["gemm"] = direct("Gemm", 2, 3, {{"alpha", 1.0F}, {"beta", 1.0F}, {"transA", zero}, {"transB", zero}});
    t["einsum"] = {"equation", 1, any_number,
                   [](Call& c) { return c.node("Einsum", c.all(), {{"equation", c.text("equation")}}); }};
    t["convolution"] = convolution("Conv", 3);
    t["quant_convolution"] = convolution("ConvInteger", 4);
    t["batchnorm"] = direct("BatchNormalization", 5, 5, {{"epsilon", 1e-5F}});
    t["mean_variance_normalization"] = {"axes", 1, 1, normalize};
    t["quantizelinear"] = {"axis block_size output_type", 2, 3, quantize};
    t["dequantizelinear"] =
        direct("DequantizeLinear", 2, 3, {{"axis", std::int64_t{1}}, {"block_size", zero}});
    t["rotary_embedding"] = direct("com.microsoft.RotaryEmbedding", 4, 4, {{"interleaved", zero}});
    t["tile"] = {"repeats", 1, 1, [](Call& c) { return c.node("Tile", {c.x(), c.list("repeats")}); }};
    return t;
  }();
  return table;
}

}  // namespace ingot::mgx
