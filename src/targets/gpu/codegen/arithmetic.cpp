// Turns the IR's functions, casts and literals into C++ expressions over kernels/functions.cuh, which every
// platform compiles.
#include "targets/gpu/codegen/arithmetic.h"

#include <cmath>
#include <cstring>

#include "base/check.h"
#include "base/elements.h"
#include "targets/gpu/codegen/kernel_writer.h"

namespace ingot::gpu {
namespace {

std::uint64_t bits_in(const Tensor& scalar) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, scalar.data_as<char>(), size_of(scalar.dtype()));
  return bits;
}

std::string float_literal(double value, DType type) {
  const bool is_double = type == DType::f64;
  if (std::isfinite(value)) return text("{:a}{}", value, is_double ? "" : "F");
  const char* name = std::isnan(value) ? "not_a_number" : value > 0 ? "infinity" : "-infinity";
  return is_double ? text("double{{{}}}", name) : name;
}

bool has_quick_form(Fn fn, DType type) {
  // A reciprocal of bfloat16's largest values would be flushed to zero.
  if (fn == Fn::div) return type == DType::f16;
  const bool listed = fn == Fn::exp || fn == Fn::tanh || (fn >= Fn::erf && fn <= Fn::gelu_tanh);
  return listed && bits_of(type) == 16;
}

/// The C library's name for the function of doubles, or nothing if kernels/functions.cuh defines it.
std::string library_name(Fn fn) {
  switch (fn) {
    case Fn::abs: return "fabs";
    case Fn::round: return "rint";
    case Fn::rem: return "fmod";
    case Fn::pow: return "pow";
    case Fn::rsqrt: return "";
    default: return fn >= Fn::floor && fn <= Fn::erf ? to_string(fn) : "";
  }
}

std::string saturated(DType type, DType held, const std::string& value) {
  const std::string operand =
      type == DType::f8e8m0 ? map_expression(Fn::abs, held, std::span(&value, 1), false) : value;
  return text("fn::min(fn::max({}, {}), {})", operand, float_literal(lowest_value(type), held),
              float_literal(largest_value(type), held));
}

std::string cast_to_float(DType from, DType to, bool saturate, const std::string& operand) {
  if (to == DType::f64) return text("static_cast<double>({})", operand);
  if (from == DType::i8 || from == DType::u8) {
    const std::string value = text("fn::byte_to_float({})", operand);
    return saturate ? saturated(to, DType::f32, value) : value;
  }
  const bool exact_as_float = is_float(from) ? from != DType::f64 : bits_of(from) <= 16;
  // Integers that a float cannot hold overflow float16 in any case.
  const bool one_rounding = exact_as_float || to == DType::f32 || (to == DType::f16 && !is_float(from));
  const std::string value = one_rounding ? text("static_cast<float>({})", operand)
                                         : text("fn::rounded_to_odd(static_cast<double>({}))", operand);
  return saturate ? saturated(to, DType::f32, value) : value;
}

}  // namespace

std::string value_type(DType type) {
  if (type == DType::boolean) return "bool";
  if (is_float(type)) return type == DType::f64 ? "double" : "float";
  return bits_of(type) >= 8 ? storage_type(type) : is_signed(type) ? "i8" : "u8";
}

std::string include_for(DType type) {
  return is_arithmetic(type) || type == DType::boolean ? "" : "#include \"kernels/narrow.cuh\"\n";
}

std::string literal_value(const Tensor& scalar) {
  const DType type = scalar.dtype();
  if (is_float(type)) return float_literal(scalar.to_doubles()[0], type);
  if (bits_of(type) == 64) return text("static_cast<{}>({:#x}ULL)", value_type(type), bits_in(scalar));
  return text("static_cast<{}>({})", value_type(type), scalar.to_integers()[0]);
}

std::string literal_element(const Tensor& scalar) {
  return text("bit_cast<{}>(u{}{{{:#x}ULL}})", storage_type(scalar.dtype()), 8 * size_of(scalar.dtype()),
              bits_in(scalar));
}

std::string map_expression(Fn fn, DType type, std::span<const std::string> operands, bool quick) {
  const auto infix = [&](const char* symbol) { return text("({} {} {})", operands[0], symbol, operands[1]); };
  const auto bitwise = [&](const char* symbol) {
    return text("static_cast<{}>{}", value_type(type), infix(symbol));
  };
  if (quick && has_quick_form(fn, type)) return text("fn::quick_{}({})", fn, join(operands));
  switch (fn) {
    case Fn::select: return text("({} ? {} : {})", operands[0], operands[1], operands[2]);
    case Fn::is_nan: return text("({0} != {0})", operands[0]);
    case Fn::equal: return infix("==");
    case Fn::less: return infix("<");
    case Fn::less_equal: return infix("<=");
    case Fn::bit_and: return bitwise("&");
    case Fn::bit_or: return bitwise("|");
    case Fn::bit_xor: return bitwise("^");
    case Fn::bit_not:
      return text("static_cast<{}>({}{})", value_type(type), type == DType::boolean ? "!" : "~", operands[0]);
    default: break;
  }
  if (is_float(type) && fn == Fn::div) return infix("/");
  if (const std::string name = library_name(fn); is_float(type) && !name.empty()) {
    return text("::{}{}({})", name, type == DType::f64 ? "" : "f", join(operands));
  }
  return text("fn::{}({})", fn, join(operands));
}

std::string cast_expression(DType from, DType to, bool saturate, const std::string& operand) {
  if (is_float(to)) return cast_to_float(from, to, saturate, operand);
  if (to == DType::boolean) return text("({} != 0)", operand);
  return text("{}<{}>({})", is_float(from) ? "fn::to_integer" : "static_cast", value_type(to), operand);
}

std::string combine_type(Combine combine) {
  constexpr const char* names[] = {"fn::Sum", "fn::Product", "fn::Min", "fn::Max"};
  return names[static_cast<int>(combine)];
}

}  // namespace ingot::gpu
