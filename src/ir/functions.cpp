#include "ir/functions.h"

#include <iterator>
#include <limits>

namespace ingot {

int arity(Fn fn) { return fn < Fn::add ? 1 : fn < Fn::select ? 2 : 3; }

bool gives_boolean(Fn fn) { return fn == Fn::is_nan || (fn >= Fn::equal && fn <= Fn::less_equal); }

bool accepts(Fn fn, DType type) {
  if (fn == Fn::select) return true;
  if (!is_arithmetic(type)) return false;
  if (fn >= Fn::floor && fn <= Fn::is_nan) return is_float(type);
  if (fn == Fn::bit_not || (fn >= Fn::bit_and && fn <= Fn::bit_xor)) return !is_float(type);
  if (fn == Fn::shift_left || fn == Fn::shift_right) return is_integer(type);
  return type != DType::boolean || fn == Fn::min || fn == Fn::max || gives_boolean(fn);
}

std::string to_string(Fn fn) {
  constexpr const char* names[] = {
      "neg",    "abs",     "sign",       "floor",       "ceil",      "round",  "sqrt",       "rsqrt",
      "exp",    "expm1",   "log",        "log1p",       "sin",       "cos",    "tan",        "asin",
      "acos",   "atan",    "sinh",       "cosh",        "tanh",      "asinh",  "acosh",      "atanh",
      "erf",    "sigmoid", "silu",       "gelu",        "gelu_tanh", "is_nan", "bit_not",    "add",
      "sub",    "mul",     "div",        "rem",         "pow",       "min",    "max",        "bit_and",
      "bit_or", "bit_xor", "shift_left", "shift_right", "equal",     "less",   "less_equal", "select"};
  static_assert(std::size(names) == function_count);
  return names[static_cast<int>(fn)];
}

Fn function_of(Combine combine) {
  constexpr Fn functions[] = {Fn::add, Fn::mul, Fn::min, Fn::max};
  return functions[static_cast<int>(combine)];
}

double identity_of(Combine combine) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr double identities[] = {0, 1, infinity, -infinity};
  return identities[static_cast<int>(combine)];
}

std::string to_string(Combine combine) {
  constexpr const char* names[] = {"sum", "product", "min", "max"};
  return names[static_cast<int>(combine)];
}

bool is_arithmetic(DType type) { return bits_of(type) >= (is_float(type) ? 16 : 8); }

}  // namespace ingot
