#include "modules/printing.h"

#include <cstdint>
#include <map>
#include <span>
#include <variant>
#include <vector>

#include "data/text.h"

namespace ingot::mgx {
namespace {

using Labels = std::map<const Instruction*, std::string>;

constexpr std::int64_t most_shown_elements = 10;
constexpr std::int64_t most_written_elements = 1024;

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// A string literal of Python, JSON, Graphviz and C++, where two question marks would start a trigraph.
std::string literal_of(const std::string& text) {
  std::string literal = "\"";
  for (const char letter : text) {
    if ((letter >= 0 && letter < ' ') || (letter == '?' && literal.back() == '?')) {
      literal += fmt::format("\\u{:04x}", int{letter});
    } else {
      literal += letter == '"' || letter == '\\' ? std::string{'\\', letter} : std::string(1, letter);
    }
  }
  return literal + '"';
}

std::string elements_of(const Tensor& tensor) {
  if (tensor.dtype() == DType::f64) return joined(tensor.to_doubles());
  if (is_float(tensor.dtype()))
    return joined(tensor.to_doubles(), ", ", [](double x) { return static_cast<float>(x); });
  if (is_signed(tensor.dtype())) return joined(tensor.to_integers());
  return joined(tensor.to_integers(), ", ", [](std::int64_t x) { return static_cast<std::uint64_t>(x); });
}

std::string shown(const Tensor& tensor) {
  return tensor.defined() && tensor.elements() <= most_shown_elements ? "{" + elements_of(tensor) + "}"
                                                                      : "{ ... }";
}

std::string shown(const Attribute& value) {
  return std::visit(Overloaded{[](std::int64_t number) { return fmt::format("{}", number); },
                               [](float number) { return fmt::format("{}", number); },
                               [](const std::string& word) { return word; },
                               [](const Tensor& tensor) { return shown(tensor); },
                               [](const ValueInfo& type) { return to_text(declared_shape(type)); },
                               [](const std::shared_ptr<const ModelGraph>& graph) {
                                 const auto name = [](const ModelNode& node) { return node.op_type; };
                                 return "{" + joined(graph->nodes, ", ", name) + "}";
                               },
                               [](const auto& list) { return "{" + joined(list) + "}"; }},
                    value);
}

std::string shapes_of(const Instruction& instruction) {
  if (!instruction.is_tuple()) return instruction.shapes.empty() ? "" : to_text(instruction.shapes[0]);
  const std::string all = joined(instruction.shapes, ", ", [](const Shape& shape) { return to_text(shape); });
  return all.empty() ? all : "[" + all + "]";
}

std::string parameter_name(const Instruction& instruction) {
  return std::get<std::string>(instruction.op.attributes.at("parameter"));
}

std::string operands_of(const Instruction& instruction, const Labels& labels, const char* separator) {
  return joined(instruction.inputs, separator, [&](const InstructionRef& operand) {
    return labels.contains(operand.get()) ? labels.at(operand.get()) : "?";
  });
}

/// Calls `visit(module, instruction)` in order, with each branch's instructions before their owner.
void walk(const Module& module, const auto& visit) {
  for (const InstructionRef& each : module.instructions()) {
    for (const auto& branch : each->branches) walk(*branch, visit);
    visit(module, *each);
  }
}

Labels labels_of(const Module& main) {
  Labels labels;
  std::map<const Module*, int> counts;
  walk(main, [&](const Module& module, const Instruction& each) {
    const std::string own = each.is("@param") ? parameter_name(each) : fmt::format("@{}", counts[&module]);
    labels[&each] = &module == &main ? own : module.name() + ":" + own;
    ++counts[&module];
  });
  return labels;
}

void append_module(std::string& text, const Module& module, const Labels& labels, const Parameters& more) {
  text += fmt::format("module: \"{}\"\n", module.name());
  for (const auto& [name, shape] : more)
    text += fmt::format("{0} = @param:{0} -> {1}\n", name, to_text(shape));
  for (const InstructionRef& each : module.instructions()) {
    text += labels.at(each.get()) + " = " + to_text(each->op);
    if (each->is("@literal")) text += shown(each->constant);
    if (!each->inputs.empty()) text += "(" + operands_of(*each, labels, ",") + ")";
    if (!each->branches.empty())
      text += ", [" + joined(each->branches, ", ", [](const auto& branch) { return branch->name(); }) + "]";
    text += each->shapes.empty() ? "\n" : " -> " + shapes_of(*each) + "\n";
  }
  for (const InstructionRef& each : module.body()) {
    for (const auto& branch : each->branches) append_module(text += "\n", *branch, labels, {});
  }
}

/// It reads back as a float. Python's source imports the words nan and inf, and parse_attributes knows them.
std::string real_source(float number) {
  const std::string digits = fmt::format("{}", number);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

std::string source_of(const Attribute& value) {
  const auto tensor_source = [](const Tensor& tensor) {
    const std::vector<double> reals = tensor.to_doubles();
    return fmt::format(R"({{"type": "{}", "lens": [{}], "data": [{}]}})", name_of(tensor.dtype()),
                       joined(tensor.shape()),
                       is_float(tensor.dtype()) ? joined(reals, ", ", real_source) : elements_of(tensor));
  };
  return std::visit(
      Overloaded{[](std::int64_t number) { return fmt::format("{}", number); },
                 [](float number) { return real_source(number); },
                 [](const std::string& word) { return literal_of(word); },
                 [](const Extents& list) { return "[" + joined(list) + "]"; },
                 [](const std::vector<float>& list) { return "[" + joined(list, ", ", real_source) + "]"; },
                 [](const Names& list) { return "[" + joined(list, ", ", literal_of) + "]"; }, tensor_source,
                 [](const auto&) -> std::string {
                   fail<UnsupportedError>(
                       "a parsed model's subgraphs cannot be written as source: save the program");
                 }},
      value);
}

/// An object of JSON, and a dict of Python.
std::string source_of(const Attributes& attributes) {
  const auto show = [](const auto& entry) {
    return literal_of(entry.first) + ": " + source_of(entry.second);
  };
  return "{" + joined(attributes, ", ", show) + "}";
}

std::string python_shape(const Shape& shape) {
  if (!shape.is_dynamic()) {
    return fmt::format(R"(migraphx.shape(type="{}", lens=[{}], strides=[{}]))", name_of(shape.type()),
                       joined(shape.lens()), joined(shape.strides()));
  }
  const auto show = [](const Range& axis) {
    return fmt::format("migraphx.shape.dynamic_dimension({}, {}, [{}])", axis.min, axis.max,
                       joined(axis.optimals));
  };
  return fmt::format(R"(migraphx.shape(type="{}", dyn_dims=[{}]))", name_of(shape.type()),
                     joined(shape.ranges(), ", ", show));
}

std::string cpp_shape(const Shape& shape) {
  number_of(shape.type());
  if (!shape.is_dynamic()) {
    return fmt::format("migraphx::shape(migraphx_shape_{}, {{{}}}, {{{}}})", name_of(shape.type()),
                       joined(shape.lens()), joined(shape.strides()));
  }
  const auto show = [](const Range& axis) {
    return fmt::format("migraphx::dynamic_dimension({}, {})", axis.min, axis.max);
  };
  return fmt::format("migraphx::shape(migraphx_shape_{}, migraphx::dynamic_dimensions({}))",
                     name_of(shape.type()), joined(shape.ranges(), ", ", show));
}

bool is_generated(const Instruction& literal) {
  return !literal.values.empty() && literal.shape().elements() >= most_written_elements &&
         is_float(literal.shape().type());
}

/// What differs between the languages. Each takes the operands and the branches as lists without brackets.
struct Language {
  const char* start;
  const char* create_module;
  const char* statement;
  std::string (*call)(const Instruction& instruction, const std::string& operands,
                      const std::string& branches);
};

std::string python_call(const Instruction& each, const std::string& operands, const std::string& branches) {
  if (each.is("@param"))
    return fmt::format("add_parameter({}, {})", literal_of(parameter_name(each)), python_shape(each.shape()));
  if (each.is("@return")) return fmt::format("add_return([{}])", operands);
  if (each.is("@literal")) {
    if (is_generated(each))
      return fmt::format("add_literal(migraphx.generate_argument({}))", python_shape(each.shape()));
    return fmt::format("add_literal(migraphx.create_argument({}, [{}]))", python_shape(each.shape()),
                       elements_of(each.constant));
  }
  const std::string operation =
      literal_of(each.op.name) + (each.op.attributes.empty() ? "" : ", **" + source_of(each.op.attributes));
  if (each.op.is_macro) return fmt::format("add_macro(migraphx.macro({}), [{}])[-1]", operation, operands);
  return fmt::format("add_instruction(migraphx.op({}), [{}], [{}])", operation, operands, branches);
}

std::string cpp_call(const Instruction& each, const std::string& operands, const std::string& branches) {
  if (each.is("@param"))
    return fmt::format("add_parameter({}, {})", literal_of(parameter_name(each)), cpp_shape(each.shape()));
  if (each.is("@return")) return fmt::format("add_return(migraphx::instructions({}))", operands);
  if (each.is("@literal")) {
    const std::string shape = cpp_shape(each.shape());
    if (is_generated(each))
      return fmt::format("add_literal({0}, migraphx::argument::generate({0}).data())", shape);
    const Tensor dense = each.constant.dense();
    const auto escape = [](std::uint8_t byte) { return fmt::format("\\x{:02x}", byte); };
    const std::span<const std::uint8_t> bytes(dense.data_as<std::uint8_t>(), dense.bytes());
    return fmt::format(R"(add_literal({}, "{}" /* {} */))", shape, joined(bytes, "", escape), shown(dense));
  }
  if (each.op.is_macro) fail<UnsupportedError>("the C++ API has no macros");
  return fmt::format(R"(add_instruction(migraphx::operation({}, "%s", {}), migraphx::instructions({}){}))",
                     literal_of(each.op.name), literal_of(source_of(each.op.attributes)), operands,
                     branches.empty() ? "" : ", migraphx::modules(" + branches + ")");
}

std::string to_source(const Module& main, const Language& language) {
  std::string text = language.start;
  Labels labels;
  std::map<const Module*, std::string> modules = {{&main, "m"}};
  int count = 0;
  walk(main, [&](const Module& module, const Instruction& each) {
    if (modules.emplace(&module, fmt::format("m{}", modules.size())).second)
      text += fmt::format(fmt::runtime(language.create_module), modules[&module], literal_of(module.name()));
    const std::string branches =
        joined(each.branches, ", ", [&](const auto& branch) { return modules[branch.get()]; });
    const std::string call = language.call(each, operands_of(each, labels, ", "), branches);
    text += fmt::format(fmt::runtime(language.statement), labels[&each] = fmt::format("x{}", count++),
                        modules[&module], call);
  });
  return text;
}

}  // namespace

std::string to_text(const Operation& op) {
  if (op.name == "@param") return "@param:" + shown(op.attributes.at("parameter"));
  const auto show = [](const auto& entry) { return entry.first + "=" + shown(entry.second); };
  return op.attributes.empty() ? op.name : fmt::format("{}[{}]", op.name, joined(op.attributes, ",", show));
}

std::string to_text(const Module& module, const Parameters& more) {
  std::string text;
  append_module(text, module, labels_of(module), more);
  return text;
}

std::string to_graphviz(const Module& module, bool is_brief) {
  const Labels labels = labels_of(module);
  std::string text = "digraph {\n";
  walk(module, [&](const Module& /*owner*/, const Instruction& each) {
    const std::string node = literal_of(labels.at(&each));
    text += fmt::format("\t{}[label={}];\n", node, literal_of(is_brief ? each.op.name : to_text(each.op)));
    for (const InstructionRef& operand : each.inputs) {
      if (!labels.contains(operand.get())) continue;
      text += fmt::format("\t{} -> {}{};\n", literal_of(labels.at(operand.get())), node,
                          is_brief ? "" : "[label=" + literal_of(shapes_of(*operand)) + "]");
    }
    for (const auto& branch : each.branches)
      text += fmt::format("\t{} -> {}[style=dashed];\n",
                          literal_of(labels.at(branch->instructions().back().get())), node);
  });
  return text + "}\n";
}

std::string to_python(const Module& main) {
  return to_source(main, {"from math import inf, nan\np = migraphx.program()\nm = p.get_main_module()\n",
                          "{} = p.create_module({})\n", "{} = {}.{}\n", python_call});
}

std::string to_cpp(const Module& main) {
  return to_source(main, {"migraphx::program p;\nmigraphx::module m = p.get_main_module();\n",
                          "migraphx::module {} = p.create_module({});\n", "auto {} = {}.{};\n", cpp_call});
}

}  // namespace ingot::mgx
