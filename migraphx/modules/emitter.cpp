// Turns instructions into a Model. An instruction's shapes come from lowering a model of it alone.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "data/text.h"
#include "dialect/dialect.h"
#include "ingot/program.h"
#include "modules/module.h"
#include "modules/printing.h"

namespace ingot::mgx {
namespace {

/// Enough for shapes, axes and pads.
constexpr std::int64_t most_folded_elements = 128;

/// Which of its operand's results the instruction takes, if that is all it does.
std::optional<std::size_t> selection(const Instruction& instruction) {
  if (instruction.is("rnn_last_hs_output")) return 1;
  if (instruction.is("rnn_last_cell_output")) return 2;
  if (!instruction.is("get_tuple_elem")) return std::nullopt;
  ModelBuilder unused;
  return Call(unused, instruction.op, {}).integer("index", 0);
}

std::int64_t bound_of(const Instruction& loop) {
  ModelBuilder unused;
  return Call(unused, loop.op, {}).integer("max_iterations", 10);
}

/// What a module's results are outside it, where each has at least one axis and no strides of its own.
std::vector<Shape> result_shapes(const Module& module) {
  std::vector<Shape> shapes;
  for (const InstructionRef& result : module.results()) {
    const Shape& shape = result->shape();
    shapes.push_back(shape.is_dynamic() ? shape : Shape(shape.type(), shape.lens()));
  }
  return shapes;
}

class Emitter {
 public:
  explicit Emitter(Model start) : b(std::move(start), written_opset) {}

  ModelBuilder b;
  std::optional<Extents> padded_sizes;

  void know(const Instruction& instruction, Names values) { values_[&instruction] = std::move(values); }

  const Names& read(const Instruction& instruction) const {
    const auto found = values_.find(&instruction);
    if (found == values_.end())
      fail<ModelError>("an operand, {}, comes later or belongs to another module or program",
                       instruction.op.name);
    return found->second;
  }

  const Names& add(const Instruction& instruction) { return values_[&instruction] = write(instruction); }

  Model finish() {
    Model model = b.build();
    bound_loops(model, {});
    widen_fp8_arithmetic(model);
    return model;
  }

 private:
  Names write(const Instruction& instruction) {
    if (instruction.is("@literal")) return {b.constant(instruction.constant, "literal")};
    if (instruction.is("undefined")) return {""};
    if (const auto index = selection(instruction)) return {read(*instruction.inputs[0])[*index]};
    std::vector<Operand> operands;
    for (const InstructionRef& operand : instruction.inputs)
      operands.push_back({read(*operand)[0], operand->shape()});
    Call call(b, instruction.op, std::move(operands));
    if (instruction.is("if")) {
      const std::string condition = call.cast(call.x(), DType::boolean);
      const auto then = subgraph(*instruction.branches[0], Names());
      const auto otherwise = subgraph(*instruction.branches[1], Names());
      return b.node(instruction.shapes.size(), "If", {condition},
                    {{"then_branch", then}, {"else_branch", otherwise}});
    }
    if (instruction.is("loop")) {
      Names inputs = call.all();
      if (call.has(1)) inputs[1] = call.cast(inputs[1], DType::boolean);
      return b.node(
          instruction.shapes.size(), "Loop", inputs,
          {{"body", subgraph(*instruction.branches[0], inputs)}, {"max_iterations", bound_of(instruction)}});
    }
    Names results = write_operation(call);
    padded_sizes = call.padded_sizes;
    return results;
  }

  std::shared_ptr<const ModelGraph> subgraph(const Module& module, const Names& given) {
    if (module.source() || module.parameters().size() != given.size()) {
      fail<ModelError>("module '{}' must come from create_module, and have {} parameters", module.name(),
                       given.size());
    }
    return b.subgraph([&] {
      for (const InstructionRef& each : module.body()) {
        if (!each->is("@param")) {
          add(*each);
          continue;
        }
        const Shape& shape = each->shape();
        const std::string input =
            b.input(declaration(b.fresh("carried"), shape.is_rankless() ? Shape(shape.type(), {1}) : shape));
        know(*each, {shape.is_rankless() ? b.node("Squeeze", {input}) : input});
      }
      // A loop's body first gives its condition, which a comparison leaves in its operands' type.
      bool is_condition = !given.empty();
      for (const InstructionRef& result : module.results()) {
        const DType type = std::exchange(is_condition, false) ? DType::boolean : result->shape().type();
        Call call(b, result->op, {{read(*result)[0], result->shape()}});
        const std::string value = call.cast(call.x(), type);
        b.output(ValueInfo{value, type}, value);
      }
    });
  }

  std::map<const Instruction*, Names> values_;
};

std::vector<Shape> shapes_of_branches(const Instruction& instruction) {
  if (instruction.branches.size() != 2 || instruction.inputs.size() != 1)
    fail<ModelError>("it needs one operand and two modules");
  std::vector<Shape> then = result_shapes(*instruction.branches[0]);
  const std::vector<Shape> otherwise = result_shapes(*instruction.branches[1]);
  const auto show = [](const Shape& shape) { return to_text(shape); };
  if (then != otherwise || then.empty())
    fail<ModelError>("one branch gives [{}], but the other [{}]", joined(then, "; ", show),
                     joined(otherwise, "; ", show));
  return then;
}

/// The body gives the next condition, the carried values, and then a row of each scan output.
std::vector<Shape> shapes_of_loop(const Instruction& instruction) {
  if (instruction.branches.size() != 1 || instruction.inputs.size() < 2)
    fail<ModelError>("it needs a count, a condition and one module");
  std::vector<Shape> shapes = result_shapes(*instruction.branches[0]);
  const std::size_t carried = instruction.inputs.size() - 2;
  if (shapes.size() < std::max<std::size_t>(carried, 1) + 1)
    fail<ModelError>("its module must return a condition, and the {} carried values or a row", carried);
  shapes.erase(shapes.begin());
  for (std::size_t i = carried; i < shapes.size(); ++i) {
    Extents lens = shapes[i].lens();
    if (shapes[i].is_dynamic()) fail<UnsupportedError>("the rows of a scan output must not be dynamic");
    lens.insert(lens.begin(), bound_of(instruction));
    shapes[i] = Shape(shapes[i].type(), lens);
  }
  return shapes;
}

bool is_small_constant(const Instruction& instruction) {
  return instruction.constant.defined() && instruction.constant.elements() <= most_folded_elements;
}

/// A result that decides a later instruction's shape must be known by then.
void fold(Instruction& instruction, const Model& model, const Parameters& parameters) {
  const bool reads_only_sizes =
      is_among(model.graph.nodes.empty() ? "" : model.graph.nodes.back().op_type, "Shape Size");
  if (instruction.shapes.size() != 1 || instruction.shapes[0].is_dynamic() ||
      instruction.shapes[0].elements() > most_folded_elements)
    return;
  Inputs inputs;
  for (const auto& [name, shape] : parameters) {
    if (!reads_only_sizes || shape.is_dynamic() || shape.is_rankless()) return;
    inputs[name] = Tensor::zeros(shape.type(), {1}).strided(shape.lens(), Extents(shape.rank(), 0));
  }
  try {
    instruction.constant = std::get<Tensor>(compile(model, {.target = "ref"}).run(inputs)[0].second);
  } catch (const InputError&) {  // The run that needs the value reports its fault.
  }
}

void infer_by_lowering(Instruction& instruction) {
  Emitter emitter(Model{.opsets = {{"", written_opset}}});
  Parameters parameters;
  for (const InstructionRef& operand : instruction.inputs) {
    if (operand->is("undefined")) {
      emitter.add(*operand);
    } else if (is_small_constant(*operand)) {
      emitter.know(*operand, {emitter.b.constant(operand->constant)});
    } else {
      parameters.emplace_back(fmt::format("operand {}", parameters.size()), operand->shape());
      emitter.know(*operand, {emitter.b.input(declaration(parameters.back().first, operand->shape()))});
    }
  }
  for (const std::string& name : Names(emitter.add(instruction))) {
    emitter.b.output(
        emitter.padded_sizes ? declaration(name, Shape(DType::i64, *emitter.padded_sizes)) : ValueInfo{name},
        name);
  }
  const Model model = emitter.finish();
  for (const Output& output : infer_outputs(model, parameters)) instruction.shapes.push_back(output.shape);
  fold(instruction, model, parameters);
}

void infer_unexplained(Instruction& instruction) {
  if (instruction.is("if")) {
    instruction.shapes = shapes_of_branches(instruction);
  } else if (instruction.is("loop")) {
    instruction.shapes = shapes_of_loop(instruction);
  } else if (!instruction.branches.empty()) {
    fail<ModelError>("it takes no modules");
  } else if (instruction.is("undefined")) {
    instruction.shapes = {Shape(DType::f32, {0})};
  } else if (const auto index = selection(instruction)) {
    if (instruction.inputs.size() != 1 || *index >= instruction.inputs[0]->shapes.size())
      fail<ModelError>("it needs one operand, with a known result of that number");
    instruction.shapes = {instruction.inputs[0]->shapes[*index]};
  } else {
    infer_by_lowering(instruction);
  }
}

}  // namespace

void infer(Instruction& instruction) {
  const auto explained = [&](const Error& error) {
    const auto show = [](const InstructionRef& operand) {
      return joined(operand->shapes, "; ", [](const Shape& shape) { return to_text(shape); });
    };
    return fmt::format("{} of ({}): {}", to_text(instruction.op), joined(instruction.inputs, "; ", show),
                       error.what());
  };
  try {
    infer_unexplained(instruction);
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(explained(error));
  } catch (const ModelError& error) {
    throw ModelError(explained(error));
  }
}

Emitted emit_module(const Module& main) {
  const Instructions results = main.results();
  if (results.empty())
    fail<ModelError>("the program is empty: parse a model, or add instructions to its main module");
  const bool keeps_outputs = main.returned() && !main.returned()->values.empty();
  Model start = main.source() ? *main.source() : Model{.opsets = {{"", written_opset}}};
  if (!keeps_outputs) start.graph.outputs.clear();
  Emitter emitter(std::move(start));
  // Parameters go first, so that no other value takes one of their names.
  for (const InstructionRef& each : main.body()) {
    if (!each->values.empty()) {
      emitter.know(*each, each->values);
    } else if (each->is("@param")) {
      const auto& name = std::get<std::string>(each->op.attributes.at("parameter"));
      emitter.know(*each, {emitter.b.input(declaration(name, each->shape()))});
    }
  }
  std::vector<Names> values;
  for (const InstructionRef& each : main.body())
    values.push_back(each->values.empty() && !each->is("@param") ? emitter.add(*each) : emitter.read(*each));
  for (const InstructionRef& result : keeps_outputs ? Instructions() : results) {
    const Names& names = emitter.read(*result);
    for (std::size_t i = 0; i < (result->is_tuple() ? names.size() : 1); ++i) {
      const std::string name = emitter.b.fresh("output");
      const bool is_fixed = i < result->shapes.size() && !result->shapes[i].is_dynamic();
      emitter.b.output(is_fixed ? declaration(name, result->shapes[i]) : ValueInfo{name}, names[i]);
    }
  }
  return {emitter.finish(), std::move(values)};
}

Model to_model(const Module& main) { return main.is_source() ? *main.source() : emit_module(main).model; }

}  // namespace ingot::mgx
