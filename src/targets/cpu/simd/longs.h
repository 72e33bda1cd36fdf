#pragma once

#include "targets/cpu/simd/vector.h"

// Arithmetic on int64, which positions and indices have.
namespace ingot::cpu {
namespace {

constexpr int long_lanes = lanes / 2;
using Longs = Vector<std::int64_t, long_lanes>;

/// One row of an operand, which may be a boolean, read as int64.
template <class T>
class LongReader {
 public:
  INGOT_INLINE LongReader(const Block& block, std::int64_t row)
      : data_(static_cast<const T*>(block.data) + row * block.stride), repeats_(block.repeats) {}

  INGOT_INLINE std::int64_t element(std::int64_t i) const { return data_[repeats_ ? 0 : i]; }
  INGOT_INLINE Longs vector(std::int64_t i) const {
    return repeats_ ? *data_ + Longs{}
                    : __builtin_convertvector(load<Vector<T, long_lanes>>(data_ + i), Longs);
  }

 private:
  const T* data_;
  bool repeats_;
};

/// `F` takes three vectors or single numbers alike, and may ignore the last.
template <class F, class Out, class First, int Last>
void map_longs(const MapCall& call) {
  const std::int64_t columns = call.columns;
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const LongReader<First> a(call.in[0], row);
    const LongReader<std::int64_t> b(call.in[1], row);
    const LongReader<std::int64_t> c(call.in[Last], row);
    Out* out = static_cast<Out*>(call.out.data) + row * call.out.stride;
    std::int64_t i = 0;
    for (; i + long_lanes <= columns; i += long_lanes)
      store(out + i,
            __builtin_convertvector(F{}(a.vector(i), b.vector(i), c.vector(i)), Vector<Out, long_lanes>));
    for (; i < columns; ++i) out[i] = static_cast<Out>(F{}(a.element(i), b.element(i), c.element(i)));
  }
}

template <class Out = std::int64_t, class F>
constexpr Map of_two_longs(F) {
  return map_longs<decltype([](auto a, auto b, auto) { return F{}(a, b); }), Out, std::int64_t, 1>;
}

/// Sums of these wrap.
INGOT_INLINE auto wrapping(Longs x) { return reinterpret<Vector<std::uint64_t, long_lanes>>(x); }
INGOT_INLINE std::uint64_t wrapping(std::int64_t x) { return x; }

Map long_map(Fn fn) {
  using Boolean = std::int32_t;
  switch (fn) {
    case Fn::add: return of_two_longs([](auto a, auto b) { return wrapping(a) + wrapping(b); });
    case Fn::sub: return of_two_longs([](auto a, auto b) { return wrapping(a) - wrapping(b); });
    case Fn::mul: return of_two_longs([](auto a, auto b) { return wrapping(a) * wrapping(b); });
    case Fn::min: return of_two_longs([](auto a, auto b) { return b < a ? b : a; });
    case Fn::max: return of_two_longs([](auto a, auto b) { return b > a ? b : a; });
    case Fn::equal: return of_two_longs<Boolean>([](auto a, auto b) { return (a == b) & 1; });
    case Fn::less: return of_two_longs<Boolean>([](auto a, auto b) { return (a < b) & 1; });
    case Fn::less_equal: return of_two_longs<Boolean>([](auto a, auto b) { return (a <= b) & 1; });
    case Fn::select:
      return map_longs<decltype([](auto c, auto a, auto b) { return c != 0 ? a : b; }), std::int64_t, Boolean,
                       2>;
    default: return nullptr;
  }
}

template <class F>
INGOT_INLINE std::int64_t fold_longs(const std::int64_t* x, std::int64_t count, F combine) {
  std::int64_t total = x[0];
  std::int64_t i = 1;
  if (count >= 2 * long_lanes) {
    auto totals = load<Longs>(x);
    for (i = long_lanes; i + long_lanes <= count; i += long_lanes)
      totals = combine(totals, load<Longs>(x + i));
    total = totals[0];
    for (int lane = 1; lane < long_lanes; ++lane) total = combine(total, std::int64_t{totals[lane]});
  }
  for (; i < count; ++i) total = combine(total, x[i]);
  return total;
}

std::int64_t reduce_longs(Combine combine, const std::int64_t* x, std::int64_t count) {
  switch (combine) {
    case Combine::sum:
      return fold_longs(x, count,
                        []<class T>(T a, T b) { return reinterpret<T>(wrapping(a) + wrapping(b)); });
    case Combine::product:
      return fold_longs(x, count,
                        []<class T>(T a, T b) { return reinterpret<T>(wrapping(a) * wrapping(b)); });
    case Combine::min: return fold_longs(x, count, [](auto a, auto b) { return b < a ? b : a; });
    default: return fold_longs(x, count, [](auto a, auto b) { return b > a ? b : a; });
  }
}

}  // namespace
}  // namespace ingot::cpu
