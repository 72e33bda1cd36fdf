#include "modules/module.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "data/argument.h"
#include "data/text.h"

namespace ingot::mgx {
namespace {

/// Operands that die with an instruction wait their turn, or a long chain would be freed by recursion.
void destroy(const Instruction* instruction) {
  thread_local std::vector<const Instruction*>* waiting = nullptr;
  if (waiting != nullptr) return waiting->push_back(instruction);
  std::vector<const Instruction*> dead = {instruction};
  waiting = &dead;
  while (!dead.empty()) {
    const Instruction* last = dead.back();
    dead.pop_back();
    delete last;
  }
  waiting = nullptr;
}

}  // namespace

bool Instruction::is_tuple() const {
  if (op.attributes.contains("onnx")) return std::max(shapes.size(), values.size()) > 1;
  return is("if") || is("loop") || is("topk");
}

const Shape& Instruction::shape() const {
  if (is_tuple()) fail<ModelError>("{} gives a tuple: take one of its values with get_tuple_elem", op.name);
  if (shapes.empty()) fail<ModelError>("the shape of this {} is not known before it runs", op.name);
  return shapes[0];
}

InstructionRef linked(Instruction instruction) {
  InstructionRef shared(new Instruction(std::move(instruction)), destroy);
  shared->self = shared;
  for (const InstructionRef& operand : shared->inputs) {
    if (operand->users.empty() || operand->users.back().lock() != shared) operand->users.push_back(shared);
  }
  return shared;
}

Module::Module(Model source, Parameters parameters)
    : name_("main"),
      parameters_(std::move(parameters)),
      source_(std::make_shared<const Model>(std::move(source))) {}

const Instructions& Module::body() const {
  // Threads that trace one program may all be the first to ask. Listing may log, so it holds no lock.
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  if (!source_ || return_) return body_;
  lock.unlock();
  Instructions listed = list_model(*source_, parameters_);
  lock.lock();
  if (return_) return body_;
  body_ = std::move(listed);
  return_ = body_.back();
  body_.pop_back();
  return body_;
}

const InstructionRef& Module::returned() const {
  body();
  return return_;
}

Instructions Module::instructions() const {
  Instructions all = body();
  if (return_) all.push_back(return_);
  return all;
}

Instructions Module::results() const {
  if (returned()) return return_->inputs;
  return body_.empty() ? Instructions() : Instructions{body_.back()};
}

void Module::begin_edit() {
  if (is_sealed_) fail<UnsupportedError>("a program that was compiled cannot be edited");
  body();
}

InstructionRef Module::insert(Instruction instruction, const InstructionRef& position) {
  const auto place = position && position != return_ ? std::ranges::find(body_, position) : body_.end();
  if (place == body_.end() && position && position != return_)
    fail<ModelError>("the position to insert at is not in module '{}'", name_);
  is_edited_ = true;
  return *body_.insert(place, linked(std::move(instruction)));
}

InstructionRef Module::add_parameter(const std::string& name, const Shape& shape) {
  begin_edit();
  if (name.empty() || find_shape(parameters_, name) != nullptr)
    fail<ModelError>("parameter '{}' needs a name, and may be in a module only once", name);
  parameters_.emplace_back(name, shape);
  return insert({.op = {"@param", {{"parameter", name}}}, .shapes = {shape}});
}

InstructionRef Module::add_literal(const Tensor& tensor) {
  begin_edit();
  const Tensor value = host_copy(shape_of(tensor).is_rankless() ? without_rank(tensor) : tensor);
  return insert({.op = {"@literal"}, .shapes = {shape_of(value)}, .constant = value});
}

InstructionRef Module::add_instruction(const Operation& op, const Instructions& inputs,
                                       const std::vector<const Module*>& branches,
                                       const InstructionRef& position) {
  begin_edit();
  require_known(op);
  Instruction instruction = {op, inputs};
  for (const Module* branch : branches)
    instruction.branches.push_back(std::make_shared<const Module>(*branch));
  infer(instruction);
  return insert(std::move(instruction), position);
}

InstructionRef Module::add_return(const Instructions& inputs) {
  if (returned()) fail<ModelError>("module '{}' already returns: use replace_return", name_);
  return replace_return(inputs);
}

InstructionRef Module::replace_return(const Instructions& inputs) {
  begin_edit();
  for (const InstructionRef& operand : return_ ? return_->inputs : Instructions())
    std::erase_if(operand->users, [&](const auto& user) { return user.lock() == return_; });
  is_edited_ = true;
  return return_ = linked({{"@return"}, inputs});
}

}  // namespace ingot::mgx
