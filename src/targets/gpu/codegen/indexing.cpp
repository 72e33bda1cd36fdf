// Generates index arithmetic. A compiled-in size is left to the compiler to divide by; one that is an
// argument has a multiply-and-shift divisor where indices have 32 bits, since GPUs have no integer division
// instruction.
#include "targets/gpu/codegen/indexing.h"

#include <algorithm>
#include <map>

#include "base/check.h"

namespace ingot::gpu {

std::string Indexing::wide(const Dim& value) {
  if (sizes_ == Sizes::argument) return writer_.argument(value);
  const auto known = std::ranges::find(written_, value, &Written::value);
  return known != written_.end() ? known->text
                                 : written_.emplace_back(Written{value, writer_.size(value)}).text;
}

std::string Indexing::index(const Dim& value) {
  if (sizes_ == Sizes::literal && narrow_ && value.is_constant()) return to_string(value.sample());
  return text("static_cast<Index>({})", wide(value));
}

std::string Indexing::times(const std::string& factor, const Dim& stride) {
  return stride == 1 ? factor : text("{} * {}", factor, index(stride));
}

std::string Indexing::split(const std::string& number, std::span<const Digit> digits) {
  std::string code;
  std::map<int, std::vector<std::string>> terms;
  for (int place = static_cast<int>(digits.size()) - 1; place >= 0; --place) {
    const Digit& digit = digits[place];
    std::string name = number;
    if (place > 0) {
      const bool is_literal = sizes_ == Sizes::literal && digit.count.is_constant();
      name = text("{}_{}", number, place);
      code += text("    const Index {} = loops::take_digit({}, {});\n", name, number,
                   narrow_ && !is_literal ? writer_.divisor(digit.count) : index(digit.count));
    }
    terms[digit.axis].push_back(times(name, digit.step));
  }
  for (const auto& [axis, parts] : terms)
    code += text("    [[maybe_unused]] Index {} = {};\n", coordinate(axis), sum_of(parts));
  return code;
}

std::string coordinate(int axis) { return text("c{}", axis); }

std::string sum_of(const std::vector<std::string>& terms) { return terms.empty() ? "0" : join(terms, " + "); }

bool fits_32_bits(const Fused& fused) {
  const auto instruction_fits = [](const Instruction& instruction) {
    using Kind = Instruction::Kind;
    return (instruction.kind != Kind::load && instruction.kind != Kind::position) ||
           fits_32_bits(instruction.view);
  };
  return std::ranges::all_of(fused.instructions, instruction_fits) &&
         std::ranges::all_of(fused.stores, [](const Store& store) { return fits_32_bits(store.view); });
}

int power_of_two_in(const Dim& value, int limit) {
  int power = 1;
  while (power * 2 <= limit && value.known_divisor() % (power * 2) == 0) power *= 2;
  return power;
}

}  // namespace ingot::gpu
