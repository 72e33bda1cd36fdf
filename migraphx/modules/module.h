#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/shape.h"
#include "ingot/model.h"
#include "modules/operators.h"

namespace ingot::mgx {

class Module;
struct Instruction;
using InstructionRef = std::shared_ptr<Instruction>;
using Instructions = std::vector<InstructionRef>;

struct Instruction {
  Operation op;
  Instructions inputs;
  /// One for each result. Empty where only a run can tell.
  std::vector<Shape> shapes;
  /// The modules of `if` and `loop`, as they were when it was added.
  std::vector<std::shared_ptr<const Module>> branches;
  /// A literal's value, or a small result that is known without a run.
  Tensor constant;
  /// For an instruction that stands for part of a model: the names of its results there.
  Names values;
  std::vector<std::weak_ptr<Instruction>> users;
  /// For a binding, which has only the address.
  std::weak_ptr<Instruction> self;

  bool is(const char* name) const {
    return op.name == name && !op.is_macro && !op.attributes.contains("onnx");
  }
  bool is_tuple() const;
  /// Throws for a tuple, or if it is not known.
  const Shape& shape() const;
};

/// A list of instructions. A parsed program's is a view of its Model, made when first asked for, to which
/// more may be added.
class Module {
 public:
  explicit Module(std::string name) : name_(std::move(name)) {}
  Module(Model source, Parameters parameters);

  const std::string& name() const { return name_; }
  const Parameters& parameters() const { return parameters_; }
  /// Null unless it began as a model.
  const std::shared_ptr<const Model>& source() const { return source_; }
  /// Whether it is that model and no more.
  bool is_source() const { return source_ && !is_edited_; }
  /// Without the return.
  const Instructions& body() const;
  /// Null if there is none.
  const InstructionRef& returned() const;
  Instructions instructions() const;
  /// The operands of the return, or else the last instruction.
  Instructions results() const;

  InstructionRef add_parameter(const std::string& name, const Shape& shape);
  /// Copies the tensor.
  InstructionRef add_literal(const Tensor& tensor);
  /// Checks the operands and infers the shape at once. It goes last, or else before `position`.
  InstructionRef add_instruction(const Operation& op, const Instructions& inputs,
                                 const std::vector<const Module*>& branches = {},
                                 const InstructionRef& position = nullptr);
  InstructionRef add_return(const Instructions& inputs);
  InstructionRef replace_return(const Instructions& inputs);
  /// Refuses all later edits.
  void seal() { is_sealed_ = true; }

 private:
  void begin_edit();
  InstructionRef insert(Instruction instruction, const InstructionRef& position = nullptr);

  std::string name_;
  Parameters parameters_;
  std::shared_ptr<const Model> source_;
  mutable Instructions body_;
  mutable InstructionRef return_;
  bool is_edited_ = false;
  bool is_sealed_ = false;
};

/// Makes the instruction known to its operands.
InstructionRef linked(Instruction instruction);

/// An instruction for each input, weight and node of the model, and then its return.
Instructions list_model(const Model& model, const Parameters& parameters);

struct Emitted {
  Model model;
  /// The names of the results of each instruction of the module's body.
  std::vector<Names> values;
};
Emitted emit_module(const Module& main);
Model to_model(const Module& main);
/// Sets the instruction's shapes, and its constant if that can be known.
void infer(Instruction& instruction);

}  // namespace ingot::mgx
