#pragma once

#include <cstdint>

#include "base/format.h"
#include "ingot/error.h"

namespace ingot {

/// Throws an `E` with a formatted message.
template <class E, class... Args>
[[noreturn]] void fail(Pattern<Args...> pattern, const Args&... arguments) {
  throw E(text<Args...>(pattern, arguments...));
}

[[noreturn]] void internal_failure(const char* condition, const char* file, int line);
[[noreturn]] void size_overflow(std::int64_t a, char operation, std::int64_t b);

/// Arithmetic on sizes, which throws a ModelError rather than overflow.
inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) size_overflow(a, '+', b);
  return sum;
}

inline std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) size_overflow(a, '*', b);
  return product;
}

/// For a non-negative `a` and a positive `b`.
constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return divide_up(a, b) * b; }

/// For std::visit with one lambda for each alternative.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace ingot

/// States something that only a bug in Ingot can make false.
#define INGOT_CHECK(condition) \
  ((condition) ? void() : ::ingot::internal_failure(#condition, __FILE__, __LINE__))
#define INGOT_UNREACHABLE() ::ingot::internal_failure("unreachable", __FILE__, __LINE__)
