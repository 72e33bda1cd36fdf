#pragma once

#include "targets/cpu/simd/math.h"

namespace ingot::cpu {
namespace {

INGOT_INLINE float* row_of(const Block& block, std::int64_t row) {
  return static_cast<float*>(block.data) + row * block.stride;
}

/// Runs a routine for at least a vector's elements on fewer.
[[gnu::noinline]] void map_short_rows(Map map, const MapCall& call) {
  float in[lanes] = {};
  float out[lanes];
  for (std::int64_t row = 0; row < call.rows; ++row) {
    __builtin_memcpy(in, row_of(call.in[0], row), call.columns * sizeof(float));
    map({.in = {{in}}, .out = {out}, .columns = lanes});
    __builtin_memcpy(row_of(call.out, row), out, call.columns * sizeof(float));
  }
}

/// The operand must not repeat.
template <class F>
void map_one(const MapCall& call) {
  const std::int64_t last = call.columns - lanes;
  if (last < 0) return map_short_rows(map_one<F>, call);
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const float* in = row_of(call.in[0], row);
    float* out = row_of(call.out, row);
    // The last vector overlaps the one before it.
    for (std::int64_t next = 0; next < last + lanes; next += lanes) {
      const std::int64_t i = next < last ? next : last;
      store(out + i, F{}(load(in + i)));
    }
  }
}

/// One row of an operand. A repeated element is read from `copies`, so that one loop serves both kinds.
struct RowReader {
  INGOT_INLINE RowReader(const Block& block, std::int64_t row, Floats& copies)
      : data(row_of(block, row)), mask(block.repeats ? 0 : -1) {
    if (!block.repeats) return;
    copies = reinterpret<Floats>(load<std::int32_t>(data) + Ints{});
    data = reinterpret_cast<const float*>(&copies);
  }

  template <class V>
  INGOT_INLINE V at(std::int64_t i) const {
    return load<V>(data + (i & mask));
  }

  const float* data;
  std::int64_t mask;
};

/// `F` takes vectors and single floats alike.
template <class F, int... Operand>
void map_many(const MapCall& call) {
  const std::int64_t columns = call.columns;
  Floats copies[sizeof...(Operand)];
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const RowReader in[] = {{call.in[Operand], row, copies[Operand]}...};
    float* out = row_of(call.out, row);
    std::int64_t i = 0;
    if (!(call.in[Operand].repeats || ...)) {
#pragma GCC unroll 2
      for (; i + lanes <= columns; i += lanes) store(out + i, F{}(load(in[Operand].data + i)...));
    } else if constexpr (sizeof...(Operand) == 2) {
      if (!call.in[0].repeats) {
        const Floats second = copies[1];
#pragma GCC unroll 2
        for (; i + lanes <= columns; i += lanes) store(out + i, F{}(load(in[0].data + i), second));
      }
    }
    for (; i + lanes <= columns; i += lanes) store(out + i, F{}(in[Operand].template at<Floats>(i)...));
    for (; i < columns; ++i) store(out + i, F{}(in[Operand].template at<float>(i)...));
  }
}

template <class F>
constexpr Map unary(F) {
  return map_one<F>;
}
template <class F>
constexpr Map binary(F) {
  return map_many<F, 0, 1>;
}
template <class F>
constexpr Map ternary(F) {
  return map_many<F, 0, 1, 2>;
}

INGOT_INLINE Ints bits(Floats x) { return reinterpret<Ints>(x); }
INGOT_INLINE std::int32_t bits(float x) { return reinterpret<std::int32_t>(x); }

Map float_map(Fn fn) {
  switch (fn) {
    case Fn::neg: return unary([](Floats x) { return -x; });
    case Fn::abs: return unary([](Floats x) { return magnitude(x); });
    case Fn::sign: return unary([](Floats x) { return magnitude(x) > 0.0F ? with_sign(splat(1.0F), x) : x; });
    case Fn::floor: return unary([](Floats x) { return floor(x); });
    case Fn::ceil: return unary([](Floats x) { return -floor(-x); });
    case Fn::round: return unary([](Floats x) { return round(x); });
    case Fn::sqrt: return unary([](Floats x) { return sqrt(x); });
    case Fn::rsqrt: return unary([](Floats x) { return 1.0F / sqrt(x); });
    case Fn::exp: return unary([](Floats x) { return exp(x); });
    case Fn::log: return unary([](Floats x) { return log(x); });
    case Fn::expm1: return unary([](Floats x) { return expm1(x); });
    case Fn::log1p: return unary([](Floats x) { return log1p(x); });
    case Fn::sin: return unary([](Floats x) { return sine<0>(x); });
    case Fn::cos: return unary([](Floats x) { return sine<1>(x); });
    case Fn::tanh: return unary([](Floats x) { return tanh(x); });
    case Fn::erf: return unary([](Floats x) { return erf(x); });
    case Fn::sigmoid: return unary([](Floats x) { return sigmoid(x); });
    case Fn::silu: return unary([](Floats x) { return x * sigmoid(x); });
    case Fn::gelu: return unary([](Floats x) { return gelu(x); });
    case Fn::gelu_tanh: return unary([](Floats x) { return gelu_tanh(x); });
    case Fn::is_nan:
      return unary([](Floats x) { return (x != x) & 1; });  // NOLINT(misc-redundant-expression)
    case Fn::add: return binary([](auto a, auto b) { return a + b; });
    case Fn::sub: return binary([](auto a, auto b) { return a - b; });
    case Fn::mul: return binary([](auto a, auto b) { return a * b; });
    case Fn::div: return binary([](auto a, auto b) { return a / b; });
    case Fn::min: return binary([](auto a, auto b) { return smaller(a, b); });
    case Fn::max: return binary([](auto a, auto b) { return larger(a, b); });
    case Fn::equal: return binary([](auto a, auto b) { return (a == b) & 1; });
    case Fn::less: return binary([](auto a, auto b) { return (a < b) & 1; });
    case Fn::less_equal: return binary([](auto a, auto b) { return (a <= b) & 1; });
    case Fn::select:
      return ternary([](auto condition, auto a, auto b) { return bits(condition) != 0 ? a : b; });
    default: return nullptr;
  }
}

/// Sums of these wrap.
INGOT_INLINE Bits unsigned_bits(Floats x) { return reinterpret<Bits>(x); }
INGOT_INLINE std::uint32_t unsigned_bits(float x) { return reinterpret<std::uint32_t>(x); }

Map integer_map(Fn fn) {
  switch (fn) {
    case Fn::add: return binary([](auto a, auto b) { return unsigned_bits(a) + unsigned_bits(b); });
    case Fn::sub: return binary([](auto a, auto b) { return unsigned_bits(a) - unsigned_bits(b); });
    case Fn::min: return binary([](auto a, auto b) { return bits(b) < bits(a) ? bits(b) : bits(a); });
    case Fn::max: return binary([](auto a, auto b) { return bits(b) > bits(a) ? bits(b) : bits(a); });
    case Fn::mul: return binary([](auto a, auto b) { return unsigned_bits(a) * unsigned_bits(b); });
    case Fn::equal: return binary([](auto a, auto b) { return (bits(a) == bits(b)) & 1; });
    case Fn::less: return binary([](auto a, auto b) { return (bits(a) < bits(b)) & 1; });
    case Fn::less_equal: return binary([](auto a, auto b) { return (bits(a) <= bits(b)) & 1; });
    case Fn::bit_not: return unary([](Floats x) { return ~bits(x); });
    case Fn::bit_xor: return binary([](auto a, auto b) { return bits(a) ^ bits(b); });
    case Fn::bit_and: return binary([](auto a, auto b) { return bits(a) & bits(b); });
    case Fn::bit_or: return binary([](auto a, auto b) { return bits(a) | bits(b); });
    case Fn::select: return float_map(fn);
    default: return nullptr;
  }
}

struct Itself {
  INGOT_INLINE auto operator()(auto x) const { return x; }
};

/// Combines `term` of each element.
template <class F, class Term = Itself>
INGOT_INLINE float fold(const float* x, std::int64_t count, float identity, F combine, Term term = {}) {
  Floats a = splat(identity);
  Floats b = a;
  Floats c = a;
  Floats d = a;
  const float* end = x + count;
  for (; end - x >= 4 * lanes; x += 4 * lanes) {
    a = combine(a, term(load(x)));
    b = combine(b, term(load(x + lanes)));
    c = combine(c, term(load(x + 2 * lanes)));
    d = combine(d, term(load(x + 3 * lanes)));
  }
  for (; end - x >= lanes; x += lanes) a = combine(a, term(load(x)));
  float total = fold_lanes(combine(combine(a, b), combine(c, d)), combine);
  for (; x < end; ++x) total = combine(total, term(*x));
  return total;
}

/// `better` need not mind NaN, which makes it a single instruction.
template <class F>
INGOT_INLINE float extreme(const float* x, std::int64_t count, F better) {
  constexpr int infinite_bits = 0x7f800000;
  if (count < lanes) {
    float best = x[0];
    for (std::int64_t i = 1; i < count; ++i)
      best = x[i] == x[i] ? better(x[i], best) : x[i];  // NOLINT(misc-redundant-expression)
    return best;
  }
  Floats even = load(x);
  Floats odd = load(x + count - lanes);
  const auto larger_bits = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints top = larger_bits(bits(magnitude(even)), bits(magnitude(odd)));
  for (std::int64_t i = lanes; i + lanes < count; i += 2 * lanes) {
    const Floats a = load(x + i);
    const Floats b = load(x + (i + 2 * lanes < count ? i + lanes : i));
    even = better(a, even);
    odd = better(b, odd);
    top = larger_bits(top, larger_bits(bits(magnitude(a)), bits(magnitude(b))));
  }
  return any(top > infinite_bits) ? __builtin_nanf("") : fold_lanes(better(even, odd), better);
}

float reduce(Combine combine, const float* x, std::int64_t count) {
  switch (combine) {
    case Combine::sum: return fold(x, count, 0, [](auto a, auto b) { return a + b; });
    case Combine::product: return fold(x, count, 1, [](auto a, auto b) { return a * b; });
    case Combine::min: return extreme(x, count, [](auto a, auto b) { return a < b ? a : b; });
    default: return extreme(x, count, [](auto a, auto b) { return a > b ? a : b; });
  }
}

float exponentiate(float* x, std::int64_t count, float largest) {
  Floats sum = {};
  for (std::int64_t i = 0; i < count; i += lanes) {
    const Floats weight = exp_of_negative(load(x + i) - largest);
    store(x + i, weight);
    sum += weight;
  }
  return fold_lanes(sum, [](auto a, auto b) { return a + b; });
}

}  // namespace
}  // namespace ingot::cpu
