// Generates an attention's ScoreFunction as scalar code for one score. A kernel inlines it for each of a
// thread's scores, and the compiler then shares what depends on only the query or the key.
#include "targets/gpu/codegen/score_function.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "schedule/instruction_builder.h"
#include "targets/gpu/codegen/arithmetic.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {
namespace {

using Kind = ScoreValue::Kind;

std::string expression(const ScoreFunction& function, const ScoreValue& value, bool quick) {
  constexpr std::array axes = {"batch", "head", "query", "key"};
  std::vector<std::string> operands;
  for (const int operand : value.operands) operands.push_back(text("v{}", operand));
  const auto last = [&]() -> const ScoreValue& { return function.values[value.operands.back()]; };
  switch (value.kind) {
    case Kind::score: return "score";
    case Kind::position: return axes.at(static_cast<std::size_t>(value.number));
    case Kind::term: return text("term{}.at(batch, head, query, key)", static_cast<int>(value.number));
    case Kind::lookup: return text("term{}.look_up({})", static_cast<int>(value.number), operands[0]);
    case Kind::literal: return literal_value(Tensor::from_doubles(value.dtype, {}, std::array{value.number}));
    case Kind::cast:
      // A thread's keys then share one conversion.
      if (last().kind == Kind::position && last().number == 3 && value.dtype == DType::f32)
        return "static_cast<float>(first_key) + static_cast<float>(place)";
      return text("decode(encode<{}>({}))", storage_type(value.dtype),
                  cast_expression(last().dtype, value.dtype, /*saturate=*/false, operands[0]));
    case Kind::map: break;
  }
  const bool is_quick_float = quick && is_float(last().dtype);
  if (is_quick_float && value.fn == Fn::div && last().kind == Kind::literal &&
      std::isnormal(static_cast<float>(1 / last().number)))
    return text("{} * (1 / {})", operands[0], operands[1]);
  // bfloat16 has the range of float32.
  return map_expression(value.fn, is_quick_float ? DType::bf16 : last().dtype, operands, quick);
}

/// Whether the last digit of an operand can make the value jump, or take it out of its function's domain.
bool magnifies_errors(const ScoreValue& value) {
  if (value.kind != Kind::map) return value.kind == Kind::cast && !is_float(value.dtype);
  return has_jumps(value.fn) || has_edge(value.fn);
}

std::string method(const ScoreFunction& function, std::string_view name, std::string_view more_parameters,
                   int result, bool quick) {
  if (result < 0) return "";
  std::vector<bool> needed(result + 1);
  needed[result] = true;
  std::vector<bool> is_delicate(result + 1);
  std::string body = text("      return v{};\n", result);
  for (int number = result; number >= 0; --number) {
    if (!needed[number]) continue;
    const ScoreValue& value = function.values[number];
    for (const int operand : value.operands) {
      needed[operand] = true;
      if (is_delicate[number] || magnifies_errors(value)) is_delicate[operand] = true;
    }
    body.insert(0, text("      const auto v{} = static_cast<{}>({});\n", number, value_type(value.dtype),
                        expression(function, value, quick && !is_delicate[number])));
  }
  return text(
      "    template <class Index>\n"
      "    INGOT_DEVICE float {}(int batch, int head, Index query, Index first_key, int place{}) const {{\n"
      "      [[maybe_unused]] const Index key = first_key + place;\n{}    }}\n",
      name, more_parameters, body);
}

}  // namespace

std::string score_function_text(const ScoreFunction& function, std::span<const View> terms, bool quick) {
  std::string members = text("    static constexpr bool changes_scores = {}, computes_bias = {};\n",
                             function.score >= 0, function.bias >= 0);
  for (std::size_t i = 0; i < terms.size(); ++i)
    members += text("    ScoreTerm<{}> term{};\n", storage_type(terms[i].dtype), i);
  return text("struct Function {{\n{}{}{}  }};", members,
              method(function, "changed", ", float score", function.score, quick),
              method(function, "bias", "", function.bias, quick));
}

}  // namespace ingot::gpu
