// Picks the routine for each function and type: a SIMD one where the instruction set has it, and otherwise a
// scalar loop from here.
#include "targets/cpu/loops/maps.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/elements.h"

namespace ingot::cpu {
namespace {

template <class T>
struct Row {
  Row(const Block& block, std::int64_t row)
      : data(static_cast<T*>(block.data) + row * block.stride), step(block.repeats ? 0 : 1) {}
  T& operator[](std::int64_t i) const { return data[i * step]; }
  T* data;
  std::int64_t step;
};

/// Applies `F` to operands of these types, one element at a time.
template <class F, class Out, class... In>
void map_each(const MapCall& call) {
  for (std::int64_t row = 0; row < call.rows; ++row) {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      const Row<Out> out(call.out, row);
      [&](const Row<In>... in) {
        for (std::int64_t i = 0; i < call.columns; ++i) out.data[i] = static_cast<Out>(F{}(in[i]...));
      }(Row<In>(call.in[I], row)...);
    }(std::index_sequence_for<In...>());
  }
}

template <class T, class F>
Map unary(F) {
  return map_each<F, T, T>;
}
template <class T, class Out = T, class F>
Map binary(F) {
  return map_each<F, Out, T, T>;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The functions that only the C library has. float32 goes through float64, which rounds it correctly.
template <class T>
Map library_map(Fn fn) {
  switch (fn) {
    case Fn::sin: return unary<T>([](T x) { return std::sin(x); });
    case Fn::cos: return unary<T>([](T x) { return std::cos(x); });
    case Fn::tan: return unary<T>([](double x) { return std::tan(x); });
    case Fn::asin: return unary<T>([](double x) { return std::asin(x); });
    case Fn::acos: return unary<T>([](double x) { return std::acos(x); });
    case Fn::atan: return unary<T>([](double x) { return std::atan(x); });
    case Fn::sinh: return unary<T>([](double x) { return std::sinh(x); });
    case Fn::cosh: return unary<T>([](double x) { return std::cosh(x); });
    case Fn::asinh: return unary<T>([](double x) { return std::asinh(x); });
    case Fn::acosh: return unary<T>([](double x) { return std::acosh(x); });
    case Fn::atanh: return unary<T>([](double x) { return std::atanh(x); });
    case Fn::rem: return binary<T>([](T a, T b) { return std::fmod(a, b); });
    case Fn::pow: return binary<T>([](T a, T b) { return std::pow(a, b); });
    default: INGOT_UNREACHABLE();
  }
}

Map double_map(Fn fn) {
  using T = double;
  switch (fn) {
    case Fn::neg: return unary<T>([](T x) { return -x; });
    case Fn::abs: return unary<T>([](T x) { return std::fabs(x); });
    case Fn::sign: return unary<T>([](T x) { return std::fabs(x) > 0 ? std::copysign(1.0, x) : x; });
    case Fn::floor: return unary<T>([](T x) { return std::floor(x); });
    case Fn::ceil: return unary<T>([](T x) { return std::ceil(x); });
    case Fn::round: return unary<T>([](T x) { return std::nearbyint(x); });
    case Fn::sqrt: return unary<T>([](T x) { return std::sqrt(x); });
    case Fn::rsqrt: return unary<T>([](T x) { return 1 / std::sqrt(x); });
    case Fn::exp: return unary<T>([](T x) { return std::exp(x); });
    case Fn::log: return unary<T>([](T x) { return std::log(x); });
    case Fn::expm1: return unary<T>([](T x) { return std::expm1(x); });
    case Fn::log1p: return unary<T>([](T x) { return std::log1p(x); });
    case Fn::tanh: return unary<T>([](T x) { return std::tanh(x); });
    case Fn::erf: return unary<T>([](T x) { return std::erf(x); });
    case Fn::sigmoid: return unary<T>([](T x) { return sigmoid(x); });
    case Fn::silu: return unary<T>([](T x) { return x * sigmoid(x); });
    case Fn::gelu: return unary<T>([](T x) { return 0.5 * x * std::erfc(x / -std::numbers::sqrt2); });
    case Fn::gelu_tanh:
      return unary<T>(
          [](T x) { return x * sigmoid(std::sqrt(8 / std::numbers::pi) * x * (1 + 0.044715 * x * x)); });
    case Fn::is_nan: return map_each<decltype([](T x) { return std::isnan(x); }), std::int32_t, T>;
    case Fn::add: return binary<T>([](T a, T b) { return a + b; });
    case Fn::sub: return binary<T>([](T a, T b) { return a - b; });
    case Fn::mul: return binary<T>([](T a, T b) { return a * b; });
    case Fn::div: return binary<T>([](T a, T b) { return a / b; });
    case Fn::min: return binary<T>([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    case Fn::max: return binary<T>([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
    default: return library_map<T>(fn);
  }
}

/// The functions that give the same bits for signed integers as for unsigned ones, whose arithmetic wraps.
template <class U>
Map unsigned_map(Fn fn) {
  switch (fn) {
    case Fn::neg: return unary<U>([](U x) { return -x; });
    case Fn::bit_not: return unary<U>([](U x) { return ~x; });
    case Fn::add: return binary<U>([](U a, U b) { return a + b; });
    case Fn::sub: return binary<U>([](U a, U b) { return a - b; });
    case Fn::mul: return binary<U>([](U a, U b) { return a * b; });
    case Fn::bit_and: return binary<U>([](U a, U b) { return a & b; });
    case Fn::bit_or: return binary<U>([](U a, U b) { return a | b; });
    case Fn::bit_xor: return binary<U>([](U a, U b) { return a ^ b; });
    case Fn::shift_left: return binary<U>([](U a, U b) { return b < 8 * sizeof(U) ? a << b : 0; });
    default: INGOT_UNREACHABLE();
  }
}

template <class T>
T integer_power(T base, T exponent) {
  if (std::cmp_less(exponent, 0) && base != 1 && std::cmp_not_equal(base, -1)) return 0;
  std::make_unsigned_t<T> power = 1;
  std::make_unsigned_t<T> square = base;
  for (std::make_unsigned_t<T> bits = exponent; bits != 0; bits /= 2, square *= square) {
    if (bits % 2 != 0) power *= square;
  }
  return static_cast<T>(power);
}

template <class T>
Map integer_map(Fn fn) {
  using U = std::make_unsigned_t<T>;
  switch (fn) {
    case Fn::abs: return unary<T>([](T x) { return std::cmp_less(x, 0) ? -U(x) : U(x); });
    case Fn::sign: return unary<T>([](T x) { return int{x > 0} - int{std::cmp_less(x, 0)}; });
    // Dividing the lowest value by -1 traps.
    case Fn::div: return binary<T>([](T a, T b) { return std::cmp_equal(b, -1) ? -U(a) : U(a / b); });
    case Fn::rem: return binary<T>([](T a, T b) { return std::cmp_equal(b, -1) ? 0 : a % b; });
    case Fn::pow: return binary<T>([](T a, T b) { return integer_power(a, b); });
    case Fn::min: return binary<T>([](T a, T b) { return std::min(a, b); });
    case Fn::max: return binary<T>([](T a, T b) { return std::max(a, b); });
    case Fn::shift_right:
      return binary<T>(
          [](T a, T b) { return U(b) < 8 * sizeof(T) ? a >> b : T(std::cmp_less(a, 0) ? -1 : 0); });
    default: return unsigned_map<U>(fn);
  }
}

template <class T>
Map general_map(Fn fn) {
  using Boolean = std::int32_t;
  if constexpr (std::is_same_v<T, float>) {
    return library_map<T>(fn);
  } else {
    switch (fn) {
      case Fn::equal: return binary<T, Boolean>([](T a, T b) { return a == b; });
      case Fn::less: return binary<T, Boolean>([](T a, T b) { return a < b; });
      case Fn::less_equal: return binary<T, Boolean>([](T a, T b) { return a <= b; });
      case Fn::select:
        return map_each<decltype([](Boolean c, T a, T b) { return c != 0 ? a : b; }), T, Boolean, T, T>;
      default: break;
    }
    if constexpr (std::is_integral_v<T>) return integer_map<T>(fn);
    return double_map(fn);
  }
}

/// Calls `body` with a number of the type to combine in, and the function that does it.
template <class T>
void with_step(Combine combine, auto body) {
  using Wrapping =
      typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;
  switch (combine) {
    case Combine::sum: return body(Wrapping{}, std::plus());
    case Combine::product: return body(Wrapping{}, std::multiplies());
    case Combine::min: return body(T{}, [](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    case Combine::max: return body(T{}, [](T a, T b) { return b > a || std::isnan(b) ? b : a; });
  }
}

}  // namespace

void reduce_run(const Routines& routines, Combine combine, DType held, const void* x, std::int64_t count,
                void* total) {
  const auto fold = [&]<class T>(T, auto step) {
    const auto* first = static_cast<const T*>(x);
    *static_cast<T*>(total) = std::accumulate(first + 1, first + count, *first, step);
  };
  switch (held) {
    case DType::f32:
      *static_cast<float*>(total) = routines.reduce(combine, static_cast<const float*>(x), count);
      return;
    case DType::i64:
      *static_cast<std::int64_t*>(total) =
          routines.reduce_longs(combine, static_cast<const std::int64_t*>(x), count);
      return;
    case DType::f64: return with_step<double>(combine, fold);
    case DType::i32: return with_step<std::int32_t>(combine, fold);
    default: return with_step<std::uint64_t>(combine, fold);
  }
}

void scan_run(Combine combine, DType wide, void* x, std::int64_t count) {
  const auto scan = [&]<class T>(T, auto step) {
    auto* first = static_cast<T*>(x);
    std::partial_sum(first, first + count, first, step);
  };
  switch (wide) {
    case DType::f64: return with_step<double>(combine, scan);
    case DType::i64: return with_step<std::int64_t>(combine, scan);
    default: return with_step<std::uint64_t>(combine, scan);
  }
}

Map find_map(const Routines& routines, Fn fn, DType held) {
  const auto either = [fn](Map in_vectors, Map (*general)(Fn)) {
    return in_vectors != nullptr ? in_vectors : general(fn);
  };
  switch (held) {
    case DType::f32: return either(routines.map(fn), general_map<float>);
    case DType::f64: return general_map<double>(fn);
    case DType::i32: return either(routines.integer_map(fn), general_map<std::int32_t>);
    case DType::i64: return either(routines.long_map(fn), general_map<std::int64_t>);
    default: return general_map<std::uint64_t>(fn);
  }
}

Map find_multiply_add(const Routines& routines, DType held) {
  using F = decltype([](auto sum, auto a, auto b) { return sum + a * b; });
  using std::uint32_t, std::uint64_t;
  switch (held) {
    case DType::f32: return routines.multiply_add;
    case DType::f64: return map_each<F, double, double, double, double>;
    case DType::i32: return map_each<F, uint32_t, uint32_t, uint32_t, uint32_t>;
    default: return map_each<F, uint64_t, uint64_t, uint64_t, uint64_t>;
  }
}

void wrap(DType type, void* held, std::int64_t count) {
  if (is_float(type) || type == held_type(type)) return;
  if (type == DType::u32) {
    for (std::int64_t i = 0; i < count; ++i) static_cast<std::int64_t*>(held)[i] &= 0xffffffff;
    return;
  }
  const int bits = type == DType::boolean ? 1 : bits_of(type);
  const std::int32_t mask = (1 << bits) - 1;
  const std::int32_t sign = is_signed(type) ? 1 << (bits - 1) : 0;
  auto* values = static_cast<std::int32_t*>(held);
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) values[i] = ((values[i] & mask) ^ sign) - sign;
}

void fill_with_identity(Combine combine, DType type, void* held, std::int64_t count) {
  double identity = identity_of(combine);
  if (!is_float(type)) identity = std::clamp(identity, lowest_value(type), largest_value(type));
  std::uint64_t bits = 0;
  convert_elements(DType::f64, &identity, held_type(type), &bits, 1);
  fill(held_type(type), held, count, &bits);
}

}  // namespace ingot::cpu
