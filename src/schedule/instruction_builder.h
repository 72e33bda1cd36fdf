#pragma once

#include <vector>

#include "schedule/fused.h"

namespace ingot {

/// Appends instructions to a loop, and spells compound primitives with the plain ones. Each function returns
/// the number of the instruction that holds its result.
class InstructionBuilder {
 public:
  explicit InstructionBuilder(Fused& fused) : fused_(fused) {}

  int append(Instruction instruction);
  int literal(DType dtype, double value);
  /// An int64 that is the same at every point.
  int size(const Dim& value);
  int map(Fn fn, std::vector<int> operands, Origin origin = nullptr);
  int cast(int value, DType to, bool saturate = false);

  /// The node's result at one point, from its operands at the same point, or along the same row. For every
  /// pointwise or reducing node that has operands, but Gather and Pad.
  int compute(const Node& node, const std::vector<int>& operands);

 private:
  DType type_of(int value) const { return fused_.instructions[value].dtype; }
  /// A 16-bit float without the further digits that it may carry.
  int settled(int value);
  bool is_literal(int value, double number) const;
  int rounded_to_byte(int quotient, int zero);
  int reduce(Combine combine, int value);
  int quantize(const op::Quantize& quantize, int x, int scale, int zero);
  int dequantize(int q, int scale, int zero);
  int softmax(const op::Softmax& softmax, int x);
  int normalize(const op::Normalize& normalize, const Shape& shape, int x);

  Fused& fused_;
};

/// Points an instruction at the new `numbers` of those that it reads.
void renumber_reads(Instruction& instruction, const std::vector<int>& numbers);

/// The nearest integer to a float32 `value`, plus `zero`, saturated to a byte.
struct RoundedByte {
  int value = 0;
  int zero = 0;
};

/// Recognises what the builder writes for a Quantize by a scale of 1, for chips that do it in one
/// instruction.
std::optional<RoundedByte> as_rounded_byte(const Fused& fused, int instruction);

/// Whether the last digit of an operand can change the result by much.
bool has_jumps(Fn fn);
/// Whether the function gives NaN just past the edge of its domain.
bool has_edge(Fn fn);

}  // namespace ingot
