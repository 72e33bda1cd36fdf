// Superinstructions for the tile interpreter. Quantizing and dequantizing are chains of cheap instructions,
// each of which would be a pass over a tile of 32-bit values, so each chain is matched and run as one routine
// on bytes.
#include "targets/cpu/loops/shortcuts.h"

#include <cmath>

#include "schedule/instruction_builder.h"

namespace ingot::cpu {
namespace {

using Kind = Instruction::Kind;

class Matcher {
 public:
  Matcher(Fused& fused, const Routines& routines)
      : fused_(fused), routines_(routines), readers_(fused.instructions.size()) {
    for (const Instruction& instruction : fused.instructions) {
      for (const int read : reads_of(instruction)) ++readers_[read];
    }
    uses_ = readers_;
    for (const Store& store : fused.stores) ++uses_[store.value];
  }

  Shortcuts find() && {
    // From the end, so that no chain takes an instruction out of the middle of a later one.
    for (int number = static_cast<int>(readers_.size()) - 1; number >= 0; --number) {
      if (!round_to_bytes(number) && !scale_sums(number)) dequantize(number);
    }
    return std::move(found_);
  }

 private:
  const Instruction& at(int number) const { return fused_.instructions[number]; }

  bool is_float_map(int number, Fn fn) const {
    return at(number).kind == Kind::map && at(number).fn == fn && at(number).dtype == DType::f32;
  }

  /// If the instruction is `fn` of something and a literal, gives the literal and moves on to the something.
  std::optional<float> peel_literal(int& number, Fn fn) const {
    if (!is_float_map(number, fn) || at(at(number).operands[1]).kind != Kind::literal) return std::nullopt;
    const float literal = *at(at(number).operands[1]).value.data_as<float>();
    number = at(number).operands[0];
    return literal;
  }

  /// The operand of a cast to float32, or -1.
  int cast_from(int number) const {
    return at(number).kind == Kind::cast && at(number).dtype == DType::f32 ? at(number).operands[0] : -1;
  }

  bool round_to_bytes(int number) {
    const std::optional<RoundedByte> rounded = as_rounded_byte(fused_, number);
    if (!rounded || readers_[number] > 0) return false;
    int value = rounded->value;
    const float scale = peel_literal(value, Fn::mul).value_or(1);
    replace(number, {value},
            {routines_.quantize, {scale, static_cast<float>(rounded->zero), is_signed(at(number).dtype)}});
    found_.in_bytes.push_back(number);
    return true;
  }

  bool scale_sums(int number) {
    if (!is_float_map(number, Fn::add) || !is_float_map(at(number).operands[0], Fn::mul)) return false;
    const std::vector<int>& factors = at(at(number).operands[0]).operands;
    const int sums = cast_from(factors[0]);
    if (sums < 0 || at(sums).dtype != DType::i32) return false;
    replace(number, {sums, factors[1], at(number).operands[1]}, {routines_.scale_sums});
    return true;
  }

  void dequantize(int number) {
    int value = number;
    const std::optional<float> scale = peel_literal(value, Fn::mul);
    if (!scale || uses_[value] > 1) return;
    const float zero = peel_literal(value, Fn::sub).value_or(0);
    const int codes = cast_from(value);
    if (zero != std::floor(zero) || std::fabs(zero) > 255) return;
    if (codes < 0 || uses_[value] > 1 || uses_[codes] > 1) return;
    const Instruction& load = at(codes);
    if (load.kind != Kind::load || load.index >= 0 || load.guard >= 0) return;
    if (load.dtype != DType::i8 && load.dtype != DType::u8) return;
    replace(number, {codes}, {routines_.dequantize, {*scale, zero, is_signed(load.dtype)}});
    found_.in_bytes.push_back(codes);
  }

  void replace(int number, std::vector<int> operands, const Shortcut& shortcut) {
    Instruction& instruction = fused_.instructions[number];
    for (const int operand : operands) ++uses_[operand];
    instruction.kind = Kind::map;
    instruction.operands = std::move(operands);
    found_.chains[number] = shortcut;
  }

  Fused& fused_;
  const Routines& routines_;
  /// For each instruction, how many others read it, and how many read or store it.
  std::vector<int> readers_;
  std::vector<int> uses_;
  Shortcuts found_;
};

}  // namespace

Shortcuts take_shortcuts(Fused& fused, const Routines& routines) { return Matcher(fused, routines).find(); }

}  // namespace ingot::cpu
