// What all operators share: looking one up, reading its attributes, and ONNX's own operators.
#include <algorithm>
#include <variant>

#include "data/text.h"
#include "modules/operators.h"

namespace ingot::mgx {
namespace {

template <class T>
const T* find(const Operation& op, const std::string& name) {
  const auto found = op.attributes.find(name);
  return found != op.attributes.end() ? std::get_if<T>(&found->second) : nullptr;
}

[[noreturn]] void refuse(const Call& c, const char* name, std::string_view wanted) {
  fail<ModelError>("the attribute '{}' {} be {}", name, c.is_set(name) ? "must" : "is missing, and must",
                   wanted);
}

const Operator& entry_of(const Operation& op) {
  const OperatorTable& table = op.is_macro ? macro_table() : operator_table();
  const auto found = table.find(op.name);
  if (found == table.end()) {
    fail<UnsupportedError>("there is no {} '{}'; Ingot has {}", op.is_macro ? "macro" : "operator", op.name,
                           joined(table, ", ", [](const auto& entry) { return entry.first; }));
  }
  return found->second;
}

/// A tensor is given as NAME.type, NAME.lens and NAME.data.
Tensor tensor_attribute(const Call& c, const std::string& name) {
  const DType type = c.dtype((name + ".type").c_str());
  const Extents lens = c.integers((name + ".lens").c_str());
  const std::vector<float> reals = c.reals((name + ".data").c_str());
  if (std::ssize(reals) != Shape(type, lens).elements())
    fail<ModelError>("the attribute '{}' has {} elements for the lens [{}]", name, reals.size(),
                     joined(lens));
  if (const auto* whole = find<Extents>(c.op, name + ".data"))
    return Tensor::from_integers(type, lens, *whole);
  return Tensor::from_doubles(type, lens, std::vector<double>(reals.begin(), reals.end()));
}

Names write_onnx_node(Call& c) {
  const std::string qualified = c.text("onnx");
  const std::size_t dot = qualified.rfind('.');
  const std::int64_t count = c.integer("outputs", 1);
  const std::int64_t opset = c.integer("opset", dot == std::string::npos ? written_opset : 1);
  if (count < 1 || count > UINT16_MAX) refuse(c, "outputs", "from 1 to 65535");
  if (opset < 1 || opset > UINT16_MAX) refuse(c, "opset", "from 1 to 65535");
  ModelNode node = {.domain = dot == std::string::npos ? "" : qualified.substr(0, dot),
                    .op_type = qualified.substr(dot + 1),
                    .opset = static_cast<int>(opset)};
  for (const Operand& operand : c.operands) node.inputs.push_back(operand.name);
  for (std::int64_t i = 0; i < count; ++i) node.outputs.push_back(c.b.fresh(node.op_type));
  for (const auto& [name, value] : c.op.attributes) {
    const std::string stem = name.substr(0, name.find('.'));
    if (name.ends_with(".data")) node.attributes[stem] = tensor_attribute(c, stem);
    if (stem == name && !is_among(name, "onnx opset outputs")) node.attributes[name] = value;
  }
  c.b.append(node);
  return node.outputs;
}

}  // namespace

void require_known(const Operation& op) {
  if (!op.is_macro && op.attributes.contains("onnx")) return;
  const Operator& entry = entry_of(op);
  for (const auto& attribute : op.attributes) {
    if (is_among(attribute.first, entry.attributes)) continue;
    fail<UnsupportedError>("'{}' is given the attribute '{}', but takes {}", op.name, attribute.first,
                           entry.attributes.empty() ? "none" : "only: " + entry.attributes);
  }
}

std::string name_for_onnx(const std::string& op_type) {
  Names counterparts;
  for (const auto& [name, entry] : operator_table()) {
    if (is_among(op_type, entry.onnx_names)) counterparts.push_back(name);
  }
  return counterparts.size() == 1 ? counterparts[0] : lowercase(op_type);
}

std::set<std::string> onnx_operators_of(const std::set<std::string>& names) {
  std::set<std::string> op_types;
  for (const std::string& name : names) {
    if (!operator_table().contains(name)) {
      fail<OptionError>("ins_names has '{}', but must be 'all' or from {}", name,
                        joined(operator_table(), ", ", [](const auto& entry) { return entry.first; }));
    }
    const std::string& words = operator_table().at(name).onnx_names;
    for (std::size_t start = 0, end = 0; start < words.size(); start = end + 1) {
      end = std::min(words.find(' ', start), words.size());
      op_types.insert(words.substr(start, end - start));
    }
  }
  return op_types;
}

std::string Call::x(std::size_t number) {
  if (!has(number)) return "";
  const std::string& name = operands[number].name;
  return shape(number).is_rankless() ? node("Reshape", {name, b.integers({1})}) : name;
}

Names Call::all() {
  Names names;
  for (std::size_t i = 0; i < operands.size(); ++i) names.push_back(x(i));
  return names;
}

const Extents& Call::fixed_lens(std::size_t number) const {
  if (shape(number).is_dynamic()) fail<UnsupportedError>("operand {} must not be dynamic", number);
  return shape(number).lens();
}

std::int64_t Call::integer(const char* name, std::optional<std::int64_t> fallback) const {
  if (const auto* number = find<std::int64_t>(op, name)) return *number;
  if (is_set(name) || !fallback) refuse(*this, name, "an integer");
  return *fallback;
}

float Call::real(const char* name, float fallback) const {
  if (const auto* number = find<float>(op, name)) return *number;
  if (const auto* number = find<std::int64_t>(op, name)) return static_cast<float>(*number);
  if (is_set(name)) refuse(*this, name, "a number");
  return fallback;
}

std::string Call::text(const char* name, const char* fallback) const {
  if (const auto* word = find<std::string>(op, name)) return *word;
  if (is_set(name) || fallback == nullptr) refuse(*this, name, "a string");
  return fallback;
}

Extents Call::integers(const char* name) const {
  if (const auto* numbers = find<Extents>(op, name)) return *numbers;
  if (is_set(name)) refuse(*this, name, "a list of integers");
  return {};
}

std::vector<float> Call::reals(const char* name) const {
  if (const auto* numbers = find<std::vector<float>>(op, name)) return *numbers;
  const Extents whole = integers(name);
  return {whole.begin(), whole.end()};
}

std::size_t Call::choice(const char* name, std::initializer_list<std::string_view> names) const {
  const auto* word = find<std::string>(op, name);
  const std::int64_t position =
      word != nullptr ? std::ranges::find(names, *word) - names.begin() : integer(name, 0);
  if (position < 0 || position >= std::ssize(names)) refuse(*this, name, "one of " + joined(names));
  return position;
}

DType Call::dtype(const char* name, std::optional<DType> fallback) const {
  if (const auto* word = find<std::string>(op, name)) return type_named(*word);
  return is_set(name) || !fallback ? type_numbered(integer(name)) : *fallback;
}

std::int64_t Call::axis(const char* name, std::int64_t fallback, int rank) const {
  const std::int64_t given = integer(name, fallback);
  if (given < -rank || given >= rank) refuse(*this, name, fmt::format("from {} to {}", -rank, rank - 1));
  return given < 0 ? given + rank : given;
}

Names write_operation(Call& call) {
  if (!call.op.is_macro && call.is_set("onnx")) return write_onnx_node(call);
  const Operator& entry = entry_of(call.op);
  const std::size_t count = call.operands.size();
  if (count < entry.fewest_operands)
    fail<ModelError>("it needs {} operands, but has {}", entry.fewest_operands, count);
  if (count > entry.most_operands)
    fail<ModelError>("it takes at most {} operands, but has {}", entry.most_operands, count);
  for (std::size_t i = 0; i < entry.fewest_operands; ++i) {
    if (!call.has(i)) fail<ModelError>("operand {} cannot be undefined", i);
  }
  return entry.write(call);
}

Operator direct(const std::string& op_type, std::size_t fewest, std::size_t most,
                const Attributes& defaults) {
  const auto write = [op_type, defaults](Call& c) {
    ModelBuilder::Attributes attributes;
    for (const auto& [name, usual] : defaults) {
      if (const auto* real = std::get_if<float>(&usual))
        attributes.emplace_back(name, c.real(name.c_str(), *real));
      if (const auto* whole = std::get_if<std::int64_t>(&usual))
        attributes.emplace_back(name, c.integer(name.c_str(), *whole));
    }
    return c.node(op_type, c.all(), attributes);
  };
  return {joined(defaults, " ", [](const auto& entry) { return entry.first; }), fewest, most, write, op_type};
}

ModelBuilder::Attributes window(const Call& c, const char* padding, const char* strides,
                                const char* dilations) {
  const std::size_t rank = std::max(c.shape().rank() - 2, 0);
  const auto or_ones = [&](const char* name) {
    return c.integers(name).empty() ? Extents(rank, 1) : c.integers(name);
  };
  ModelBuilder::Attributes attributes = {{"strides", or_ones(strides)}, {"dilations", or_ones(dilations)}};
  std::size_t mode = c.choice("padding_mode", {"default_", "same_lower", "same_upper"});
  if (const std::string automatic = c.text("auto_pad", ""); automatic.starts_with("SAME"))
    mode = automatic == "SAME_UPPER" ? 2 : 1;
  const Extents given = c.integers(padding);
  Extents pads = given.empty() ? Extents(2 * rank, 0) : given;
  if (given.size() == rank) pads.insert(pads.end(), given.begin(), given.end());
  if (mode == 0) attributes.emplace_back("pads", pads);
  if (mode != 0) attributes.emplace_back("auto_pad", std::string(mode == 1 ? "SAME_LOWER" : "SAME_UPPER"));
  return attributes;
}

}  // namespace ingot::mgx
