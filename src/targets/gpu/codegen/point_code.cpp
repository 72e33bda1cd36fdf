// Generates the scalar code for one point of a fused loop. It first follows each value to its uses, to learn
// where a fast approximation is safe and where stored bits can be moved unconverted.
#include "targets/gpu/codegen/point_code.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "schedule/instruction_builder.h"
#include "targets/gpu/codegen/arithmetic.h"

namespace ingot::gpu {
namespace {

using Kind = Instruction::Kind;

/// Whether the slightest change in an operand can change the result by much.
bool has_jumps(const Fused& fused, const Instruction& instruction) {
  if (instruction.kind == Kind::cast) {
    return !is_float(instruction.dtype) && is_float(fused.instructions[instruction.operands[0]].dtype);
  }
  return instruction.kind == Kind::map && ingot::has_jumps(instruction.fn);
}

std::vector<bool> feeding_jumps(const Fused& fused) {
  std::vector<bool> feeds(fused.instructions.size());
  for (int number = static_cast<int>(feeds.size()) - 1; number >= 0; --number) {
    const Instruction& instruction = fused.instructions[number];
    if (!feeds[number] && !has_jumps(fused, instruction)) continue;
    for (const int operand : instruction.operands) feeds[operand] = true;
  }
  return feeds;
}

/// Whether each value reaches, point for point, a function that gives NaN just past the edge of its domain.
std::vector<bool> feeding_edges(const Fused& fused) {
  std::vector<bool> feeds(fused.instructions.size());
  for (int number = static_cast<int>(feeds.size()) - 1; number >= 0; --number) {
    const Instruction& instruction = fused.instructions[number];
    const bool is_bounded = instruction.kind == Kind::map && has_edge(instruction.fn);
    if (instruction.kind == Kind::reduce || (!feeds[number] && !is_bounded)) continue;
    for (const int operand : instruction.operands) feeds[operand] = true;
  }
  return feeds;
}

/// Whether each value is rounded to a 16-bit float on every way to memory.
std::vector<bool> bound_for_16_bits(const Fused& fused) {
  const auto is_half = [](DType type) { return is_float(type) && bits_of(type) == 16; };
  std::vector<bool> bound(fused.instructions.size(), true);
  for (const Store& store : fused.stores) bound[store.value] = false;
  for (int number = static_cast<int>(bound.size()) - 1; number >= 0; --number) {
    const Instruction& instruction = fused.instructions[number];
    if (is_half(instruction.dtype)) bound[number] = true;
    for (const int operand : instruction.operands) bound[operand] = bound[operand] && bound[number];
  }
  return bound;
}

/// Whether each value is rounded to 8 bits on every way to memory, and not by an exact division.
std::vector<bool> bound_for_codes(const Fused& fused) {
  std::vector<bool> bound(fused.instructions.size(), true);
  for (const Store& store : fused.stores) bound[store.value] = false;
  for (int number = static_cast<int>(bound.size()) - 1; number >= 0; --number) {
    const Instruction& instruction = fused.instructions[number];
    const bool is_fp8 =
        instruction.kind == Kind::cast && instruction.saturate && bits_of(instruction.dtype) == 8;
    const bool divides = instruction.kind == Kind::map && instruction.fn == Fn::div;
    const bool passes = is_fp8 || as_rounded_byte(fused, number) || (bound[number] && !divides);
    for (const int operand : instruction.operands) bound[operand] = bound[operand] && passes;
  }
  return bound;
}

/// Whether the instruction is a float literal whose reciprocal is a normal float32.
bool has_plain_reciprocal(const Instruction& instruction) {
  if (instruction.kind != Kind::literal || !is_float(instruction.dtype)) return false;
  const double magnitude = std::abs(instruction.value.to_doubles()[0]);
  return magnitude > 0x1p-126 && magnitude < 0x1p126;
}

/// Values that are only moved keep their stored bits, which spares conversions and keeps NaNs as they are.
std::vector<bool> stored_forms(const Fused& fused) {
  std::vector<bool> stored;
  for (const Instruction& instruction : fused.instructions) {
    const Kind kind = instruction.kind;
    const bool selects_stored = kind == Kind::map && instruction.fn == Fn::select &&
                                stored[instruction.operands[1]] && stored[instruction.operands[2]];
    stored.push_back(selects_stored || kind == Kind::load || kind == Kind::literal || kind == Kind::cast ||
                     kind == Kind::bitcast);
  }
  return stored;
}

}  // namespace

bool is_scaling(const Fused& fused, const Instruction& instruction) {
  if (instruction.kind != Kind::map || instruction.dtype != DType::f32 || instruction.operands.size() != 2 ||
      fused.instructions[instruction.operands[1]].kind != Kind::literal)
    return false;
  const Instruction& first = fused.instructions[instruction.operands[0]];
  const bool is_code = first.kind == Kind::cast && is_integer(fused.instructions[first.operands[0]].dtype);
  return instruction.fn == Fn::mul || (instruction.fn == Fn::sub && is_code) ||
         (instruction.fn == Fn::add && first.fn == Fn::mul && is_scaling(fused, first));
}

std::string variable(int instruction) { return text("v{}", instruction); }

std::vector<bool> needed_by(const Fused& fused, const std::vector<int>& targets, bool through_loads) {
  std::vector<bool> needed(fused.instructions.size());
  for (const int target : targets) needed[target] = true;
  for (int number = static_cast<int>(needed.size()) - 1; number >= 0; --number) {
    const Instruction& instruction = fused.instructions[number];
    if (!needed[number] || instruction.kind == Kind::reduce) continue;
    if (instruction.kind == Kind::load && !through_loads) continue;
    for (const int read : reads_of(instruction)) needed[read] = true;
  }
  return needed;
}

PointCode::PointCode(const Fused& fused, const Indexing& indexing, int row_points)
    : fused_(fused),
      writer_(indexing.writer()),
      scales_are_arguments_(indexing.sizes() == Indexing::Sizes::argument),
      row_points_(row_points),
      stored_form_(stored_forms(fused)),
      must_be_accurate_(feeding_jumps(fused)),
      feeds_edge_(feeding_edges(fused)),
      bound_for_16_bits_(bound_for_16_bits(fused)),
      bound_for_codes_(bound_for_codes(fused)) {}

std::string PointCode::statements(const std::vector<int>& targets) {
  const std::vector<bool> needed = needed_by(fused_, targets, /*through_loads=*/false);
  std::string code;
  for (int number = 0; number < std::ssize(needed); ++number) {
    if (!needed[number] || fused_.instructions[number].kind == Kind::literal) continue;
    // A definition may add arguments and faults to the kernel, so each is written once.
    if (!definitions_.contains(number)) definitions_[number] = definition(number);
    code += definitions_[number];
  }
  return code;
}

std::string PointCode::with_alarms(const std::vector<int>& targets, const std::string& loop) {
  const std::vector<bool> needed = needed_by(fused_, targets, /*through_loads=*/false);
  std::string before;
  std::string after;
  for (const auto& [number, statement] : alarms_) {
    if (!needed[number]) continue;
    before += text("    bool alarm{} = false;\n", number);
    after += text("    if (alarm{}) {}\n", number, statement);
  }
  return before.empty() ? loop : text("    {{\n{}{}{}    }}\n", before, loop, after);
}

std::string PointCode::value(int number) const {
  const Instruction& instruction = fused_.instructions[number];
  if (instruction.kind == Kind::literal) return literal_value(instruction.value);
  return stored_form_[number] ? text("decode({})", variable(number)) : variable(number);
}

std::string PointCode::element(int number) const {
  const Instruction& instruction = fused_.instructions[number];
  if (instruction.kind == Kind::literal) return literal_element(instruction.value);
  if (stored_form_[number]) return variable(number);
  return text("encode<{}>({})", storage_type(instruction.dtype), variable(number));
}

std::string PointCode::definition(int number) {
  const Instruction& instruction = fused_.instructions[number];
  const std::string stored = storage_type(instruction.dtype);
  const auto define = [&](const std::string& expression) {
    return text("      const {} {} = {};\n", stored_form_[number] ? stored : value_type(instruction.dtype),
                variable(number), expression);
  };
  const int first = instruction.operands.empty() ? -1 : instruction.operands[0];
  switch (instruction.kind) {
    case Kind::load:
    case Kind::position: return define(sources_.at(number));
    case Kind::result:
      return define(fused_.is_paired ? text("results[2 * e + {}]", instruction.lane) : "results[e]");
    case Kind::reduce: return define(text("totals.{}.values[e / {}]", variable(number), row_points_));
    case Kind::bitcast: return define(text("bit_cast<{}>({})", stored, element(first)));
    case Kind::random:
      return define(text("fn::random_unit({}, {}, {})",
                         writer_.argument(Dim(static_cast<std::int64_t>(instruction.seed))),
                         writer_.run_count(), value(first)));
    case Kind::cast: {
      // Truncation would magnify the digits that a 16-bit float carries beyond its type.
      const std::string operand =
          has_jumps(fused_, instruction) ? text("decode({})", element(first)) : value(first);
      return define(text("encode<{}>({})", stored,
                         cast_expression(fused_.instructions[first].dtype, instruction.dtype,
                                         instruction.saturate, operand)));
    }
    case Kind::check_index: {
      const std::string index = value(first);
      const std::string limit = value(instruction.operands[1]);
      const std::string outside = text("({0} < -{1} || {0} >= {1})", index, limit);
      return fault_if(number, outside, "an index is out of range") +
             define(text("{0} ? 0 : {1} < 0 ? {1} + {2} : {1}", outside, index, limit));
    }
    case Kind::watch: {
      alarms_[number] = writer_.alarm(*instruction.origin);
      const std::string limit = value(instruction.operands[1]);
      const std::string is_past = instruction.nan_counts
                                      ? text("!(::fabsf({}) <= {})", variable(number), limit)
                                      : text("::fabsf({}) > {}", variable(number), limit);
      return define(value(first)) + text("      alarm{} |= {};\n", number, is_past);
    }
    case Kind::map: {
      const bool can_fault =
          (instruction.fn == Fn::div || instruction.fn == Fn::rem) && !is_float(instruction.dtype);
      const std::string check =
          can_fault ? fault_if(number, value(instruction.operands[1]) + " == 0", "integer division by zero")
                    : "";
      return check + define(map_definition(number));
    }
    default: INGOT_UNREACHABLE();
  }
}

std::string PointCode::map_definition(int number) {
  const Instruction& instruction = fused_.instructions[number];
  std::vector<std::string> operands;
  for (const int operand : instruction.operands) {
    operands.push_back(stored_form_[number] && !operands.empty() ? element(operand) : value(operand));
  }
  const Instruction& last = fused_.instructions[instruction.operands.back()];
  if (scales_are_arguments_ && is_scaling(fused_, instruction))
    operands[1] =
        text("bit_cast<float>(int({}))", writer_.argument(Dim(*last.value.data_as<std::int32_t>())));
  // By a reciprocal, c / c may miss 1.
  const bool quick = !must_be_accurate_[number] && !(instruction.fn == Fn::div && feeds_edge_[number]);
  if (quick && bound_for_16_bits_[number] && instruction.fn == Fn::div && has_plain_reciprocal(last)) {
    return text("{} * (1 / {})", operands[0], operands[1]);
  }
  if (quick && bound_for_codes_[number] && last.dtype == DType::f32) {
    if (instruction.fn == Fn::silu) return text("fn::rough_silu({})", operands[0]);
    if (instruction.fn >= Fn::erf && instruction.fn <= Fn::gelu_tanh)
      return map_expression(instruction.fn, DType::f16, operands, true);
  }
  return map_expression(instruction.fn, last.dtype, operands, quick);
}

std::string PointCode::fault_if(int number, const std::string& condition, const std::string& cause) {
  const Origin& origin = fused_.instructions[number].origin;
  return text("      if ({}) {}\n", condition,
              writer_.fault(origin ? text("node '{}': {}", *origin, cause) : cause));
}

}  // namespace ingot::gpu
