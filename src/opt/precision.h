#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "ir/matmul.h"

/// Which of a tidy graph's work can bear to lose precision. Answers are indexed by node number.
namespace ingot::opt {

/// The nodes that lead to an integer, a rounding, an angle or a quantization scale, where a small error
/// becomes a large one. It looks back as far as the nearest large product or norm.
std::vector<bool> needs_every_bit(const Graph& graph);

/// The nodes that lead, however far back, to a running sum that becomes an angle, as a vocoder's pitch does.
/// Over thousands of turns, the rounding of any of them would shift the phase by whole radians.
std::vector<bool> sets_a_phase(const Graph& graph);

/// Which of a node's float32 values take 16 bits.
enum class Narrowing : std::uint8_t {
  none,
  /// For a product that gives its float32 accumulators as they are.
  operands,
  whole,
};

/// What may not fit the narrow type, beyond the work that `choose_narrowing` always keeps wide.
struct Misfits {
  std::vector<bool> results;
  std::vector<bool> operands;
};

std::vector<Narrowing> choose_narrowing(const Graph& graph, DType type,
                                        std::span<const std::string> keep_float, const Misfits& misfits);

/// Attention takes a float32 mask, and sinks, as they are, with whatever huge numbers they hold.
inline bool is_mask(const Node& reader, int operand) { return reader.as<op::Attention>() && operand >= 3; }

/// The scales of 8-bit weights stay in float32. They are few, and many are too small for float16.
inline bool is_wide_scale(const Node& reader, int operand) {
  const WeightEncoding* encoding = weight_encoding(reader.op);
  return encoding != nullptr && bits_of(encoding->code) == 8 && operand >= 2;
}

inline bool narrows_operand(const Node& reader, int operand, std::span<const Narrowing> narrowing) {
  return narrowing[reader.id] != Narrowing::none && !is_mask(reader, operand) &&
         !is_wide_scale(reader, operand);
}

/// Whether a float32 constant is so large or so small that `type` would lose its meaning.
bool is_out_of_range(const Weight& constant, DType type);

}  // namespace ingot::opt
