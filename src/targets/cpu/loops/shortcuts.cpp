// Superinstructions for the tile interpreter. Quantizing and dequantizing are chains of cheap instructions,
// each of which would be a pass over a tile of 32-bit values, so each chain is matched and run as one routine
// on bytes. So are a softmax and a normalisation, on rows.
#include "targets/cpu/loops/shortcuts.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <optional>
#include <span>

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

  Shortcuts find(bool whole_rows) && {
    // From the end, so that no chain takes an instruction out of the middle of a later one.
    for (int number = static_cast<int>(readers_.size()) - 1; number >= 0; --number) {
      if (whole_rows && (softmax(number) || normalization(number))) continue;
      if (!round_to_bytes(number) && !divide_to_bytes(number) && !scale_sums(number)) dequantize(number);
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

  // These four give -1, or false, for -1.

  int operand(int number, Fn fn, int side) const {
    return number >= 0 && is_float_map(number, fn) ? at(number).operands[side] : -1;
  }

  int reduced(int number, Combine combine) const {
    const bool matches = number >= 0 && at(number).kind == Kind::reduce && at(number).combine == combine;
    return matches ? at(number).operands[0] : -1;
  }

  bool is_literal(int number, float value) const {
    return number >= 0 && at(number).kind == Kind::literal && *at(number).value.data_as<float>() == value;
  }

  bool is_row_length(int number) const {
    const Dim length = product(std::span(fused_.shape).last(fused_.reduced_rank));
    if (length.is_constant()) return is_literal(number, static_cast<float>(length.sample()));
    if (number < 0 || cast_from(number) < 0) return false;
    const Instruction& size = at(cast_from(number));
    return size.kind == Kind::position && size.view.offset == length &&
           std::ranges::count(size.view.strides, Dim(0)) == size.view.rank();
  }

  /// e * (1 / sum(e)), where e is exp(x - max(x)).
  bool softmax(int number) {
    const int weights = operand(number, Fn::mul, 0);
    const int reciprocal = operand(number, Fn::mul, 1);
    const int shifted = operand(weights, Fn::exp, 0);
    const int x = operand(shifted, Fn::sub, 0);
    if (x < 0 || reduced(operand(shifted, Fn::sub, 1), Combine::max) != x ||
        !is_literal(operand(reciprocal, Fn::div, 0), 1) ||
        reduced(operand(reciprocal, Fn::div, 1), Combine::sum) != weights) {
      return false;
    }
    replace(number, {x}, {.map = routines_.softmax_rows, .takes_whole_rows = true});
    return true;
  }

  /// c * rsqrt(mean(c * c) + epsilon) * gain + bias, where c is x - mean(x).
  bool normalization(int number) {
    const auto averaged = [&](int mean) {
      return is_row_length(operand(mean, Fn::div, 1)) ? reduced(operand(mean, Fn::div, 0), Combine::sum) : -1;
    };
    const int scaled = operand(number, Fn::add, 0);
    const int standard = operand(scaled, Fn::mul, 0);
    const int centred = operand(standard, Fn::mul, 0);
    const int x = operand(centred, Fn::sub, 0);
    int variance = operand(operand(standard, Fn::mul, 1), Fn::rsqrt, 0);
    if (x < 0 || variance < 0 || averaged(operand(centred, Fn::sub, 1)) != x) return false;
    const std::optional<float> epsilon = peel_literal(variance, Fn::add);
    const int squares = averaged(variance);
    if (!epsilon || operand(squares, Fn::mul, 0) != centred || operand(squares, Fn::mul, 1) != centred)
      return false;
    replace(number, {x, operand(scaled, Fn::mul, 1), operand(number, Fn::add, 1)},
            {.map = routines_.normalize_rows, .epsilon = *epsilon, .takes_whole_rows = true});
    return true;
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

  /// Whether the instruction is a literal or one element of memory, or a cast of either.
  bool is_uniform(int number) const {
    const Instruction& value = at(number);
    if (value.kind == Kind::cast) return is_uniform(value.operands[0]);
    return value.kind == Kind::literal ||
           (value.kind == Kind::load && value.index < 0 && value.guard < 0 &&
            std::ranges::count(value.view.strides, Dim(0)) == std::ssize(value.view.strides));
  }

  /// Quantize with one scale and one zero point, which dynamic quantization has only at run time.
  bool divide_to_bytes(int number) {
    const DType type = at(number).dtype;
    if (at(number).kind != Kind::cast || (type != DType::u8 && type != DType::i8)) return false;
    const float lowest = type == DType::u8 ? 0 : -128;
    int sum = at(number).operands[0];
    if (peel_literal(sum, Fn::min) != lowest + 255 || peel_literal(sum, Fn::max) != lowest ||
        !is_float_map(sum, Fn::add) || !is_float_map(at(sum).operands[0], Fn::round) || readers_[number] > 0)
      return false;
    const int zero = at(sum).operands[1];
    const int quotient = at(at(sum).operands[0]).operands[0];
    if (cast_from(zero) < 0 || at(cast_from(zero)).dtype != type || !is_uniform(zero) ||
        !is_float_map(quotient, Fn::div) || !is_uniform(at(quotient).operands[1]))
      return false;
    replace(number, {at(quotient).operands[0], at(quotient).operands[1], zero},
            {routines_.quantize_by_dividing, {.is_signed = is_signed(type)}});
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

Shortcuts take_shortcuts(Fused& fused, const Routines& routines, bool whole_rows) {
  return Matcher(fused, routines).find(whole_rows);
}

}  // namespace ingot::cpu
