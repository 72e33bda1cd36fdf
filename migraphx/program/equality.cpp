// Value numbering over both programs at once: two values get one number if they come from the same operator
// on operands of the same numbers.
#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "data/text.h"
#include "modules/printing.h"
#include "program/program.h"

namespace ingot::mgx {
namespace {

class Numbering {
 public:
  using Scope = std::map<std::string, std::size_t>;

  /// A subgraph's inputs go by position, and the main graph's by name.
  std::size_t graph(const Model& model, const ModelGraph& own, Scope scope, int depth) {
    for (std::size_t i = 0; i < own.inputs.size(); ++i)
      scope[own.inputs[i].name] =
          number(depth == 0 ? "input " + own.inputs[i].name : fmt::format("carried {} {}", depth, i));
    for (const auto& [name, value] : own.initializers) scope[name] = tensor(value);
    const auto value_of = [&](const std::string& name) {
      return scope.contains(name) ? scope[name] : number("");
    };
    for (const ModelNode& node : own.nodes) {
      const auto imported = model.opsets.find(node.domain);
      std::string key =
          fmt::format("{} {} {} ({})", node.domain, node.op_type,
                      node.opset.value_or(imported != model.opsets.end() ? imported->second : 1),
                      joined(node.inputs, " ", value_of));
      for (const auto& [name, value] : node.attributes) {
        const auto* nested = std::get_if<std::shared_ptr<const ModelGraph>>(&value);
        const auto* elements = std::get_if<Tensor>(&value);
        key += fmt::format(" {}={}", name,
                           nested != nullptr     ? graph(model, **nested, scope, depth + 1)
                           : elements != nullptr ? tensor(*elements)
                                                 : number(to_text(Operation{"", {{name, value}}})));
      }
      const bool is_copy = node.op_type == "Identity" && node.inputs.size() == 1;
      for (std::size_t i = 0; i < node.outputs.size(); ++i) {
        if (!node.outputs[i].empty())
          scope[node.outputs[i]] = is_copy ? value_of(node.inputs[0]) : number(fmt::format("{} {}", i, key));
      }
    }
    return number("graph " +
                  joined(own.outputs, " ", [&](const ValueInfo& output) { return value_of(output.name); }));
  }

 private:
  std::size_t number(const std::string& key) { return numbers_.emplace(key, numbers_.size()).first->second; }

  std::size_t tensor(const Tensor& value) {
    if (!value.defined()) return number("strings");
    const Tensor& dense = kept_.emplace_back(value.dense());
    const std::size_t bytes =
        contents_.emplace(std::string_view(dense.data_as<char>(), dense.bytes()), contents_.size())
            .first->second;
    return number(fmt::format("tensor {} {}", to_string(dense), bytes));
  }

  std::unordered_map<std::string, std::size_t> numbers_;
  std::unordered_map<std::string_view, std::size_t> contents_;
  std::vector<Tensor> kept_;
};

bool is_empty(const Program& program) { return !program.main.source() && program.main.results().empty(); }

}  // namespace

bool are_equal(const Program& a, const Program& b) {
  const auto target = [](const Program& each) { return each.executable ? each.executable->target.name : ""; };
  if (&a == &b) return true;
  if (a.precision != b.precision || a.keep_float != b.keep_float || target(a) != target(b) ||
      !std::ranges::is_permutation(a.parameters(), b.parameters()))
    return false;
  if (is_empty(a) || is_empty(b)) return is_empty(a) && is_empty(b);
  const Model first = to_model(a.main);
  const Model second = to_model(b.main);
  Numbering numbering;
  const std::size_t number = numbering.graph(first, first.graph, {}, 0);
  return number == numbering.graph(second, second.graph, {}, 0);
}

}  // namespace ingot::mgx
