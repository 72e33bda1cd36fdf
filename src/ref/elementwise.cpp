#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/parallel.h"
#include "ir/random.h"
#include "ref/numbers.h"
#include "ref/primitives.h"

namespace ingot::ref {
namespace {

using ChunkBody = std::function<void(std::int64_t begin, std::int64_t count)>;

/// Covers the result in pieces whose wide operands stay in the cache.
Tensor by_chunks(Tensor result, const ChunkBody& body) {
  constexpr std::int64_t chunk = 2048;
  parallel_for(result.elements(), 8 * chunk, [&](std::int64_t begin, std::int64_t end) {
    for (; begin < end; begin += chunk) body(begin, std::min(chunk, end - begin));
  });
  return result;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double apply(const Evaluation&, Fn fn, double a, double b) {
  switch (fn) {
    case Fn::neg: return -a;
    case Fn::abs: return std::fabs(a);
    case Fn::sign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case Fn::floor: return std::floor(a);
    case Fn::ceil: return std::ceil(a);
    case Fn::round: return std::nearbyint(a);
    case Fn::sqrt: return std::sqrt(a);
    case Fn::rsqrt: return 1 / std::sqrt(a);
    case Fn::exp: return std::exp(a);
    case Fn::expm1: return std::expm1(a);
    case Fn::log: return std::log(a);
    case Fn::log1p: return std::log1p(a);
    case Fn::sin: return std::sin(a);
    case Fn::cos: return std::cos(a);
    case Fn::tan: return std::tan(a);
    case Fn::asin: return std::asin(a);
    case Fn::acos: return std::acos(a);
    case Fn::atan: return std::atan(a);
    case Fn::sinh: return std::sinh(a);
    case Fn::cosh: return std::cosh(a);
    case Fn::tanh: return std::tanh(a);
    case Fn::asinh: return std::asinh(a);
    case Fn::acosh: return std::acosh(a);
    case Fn::atanh: return std::atanh(a);
    case Fn::erf: return std::erf(a);
    case Fn::sigmoid: return sigmoid(a);
    case Fn::silu: return a * sigmoid(a);
    case Fn::gelu: return a / 2 * std::erfc(-a / std::numbers::sqrt2);
    case Fn::gelu_tanh: return a * sigmoid(2 * std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a));
    case Fn::is_nan: return std::isnan(a) ? 1 : 0;
    case Fn::add: return a + b;
    case Fn::sub: return a - b;
    case Fn::mul: return a * b;
    case Fn::div: return a / b;
    case Fn::rem: return std::fmod(a, b);
    case Fn::pow: return std::pow(a, b);
    case Fn::min: return combined(Combine::min, a, b);
    case Fn::max: return combined(Combine::max, a, b);
    case Fn::equal: return a == b ? 1 : 0;
    case Fn::less: return a < b ? 1 : 0;
    case Fn::less_equal: return a <= b ? 1 : 0;
    default: INGOT_UNREACHABLE();
  }
}

std::uint64_t wrapping_power(std::uint64_t base, std::uint64_t exponent) {
  std::uint64_t power = 1;
  for (; exponent != 0; exponent >>= 1, base *= base) power *= (exponent & 1) != 0 ? base : 1;
  return power;
}

/// The result's bits, which wrap when they are stored.
template <std::integral T>
std::uint64_t apply(const Evaluation& e, Fn fn, T a, T b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  const bool a_negative = std::cmp_less(a, 0);
  const bool b_negative = std::cmp_less(b, 0);
  switch (fn) {
    case Fn::neg: return -x;
    case Fn::abs: return a_negative ? -x : x;
    case Fn::sign: return a_negative ? ~0ULL : x != 0 ? 1 : 0;
    case Fn::bit_not: return e.dtype == DType::boolean ? x ^ 1 : ~x;
    case Fn::add: return x + y;
    case Fn::sub: return x - y;
    case Fn::mul: return x * y;
    case Fn::div:
    case Fn::rem:
      if (b == 0) fail<InputError>("node '{}': integer division by zero", *e.node.origin);
      if (std::cmp_equal(b, -1)) return fn == Fn::div ? -x : 0;
      return fn == Fn::div ? a / b : a % b;
    case Fn::pow: return b_negative && a != 1 && !std::cmp_equal(a, -1) ? 0 : wrapping_power(x, y);
    case Fn::min: return std::min(a, b);
    case Fn::max: return std::max(a, b);
    case Fn::bit_and: return x & y;
    case Fn::bit_or: return x | y;
    case Fn::bit_xor: return x ^ y;
    case Fn::shift_left: return y < 64 ? x << y : 0;
    case Fn::shift_right: return y < 64 ? static_cast<std::uint64_t>(a >> y) : a_negative ? ~0ULL : 0;
    case Fn::equal: return a == b ? 1 : 0;
    case Fn::less: return a < b ? 1 : 0;
    case Fn::less_equal: return a <= b ? 1 : 0;
    default: INGOT_UNREACHABLE();
  }
}

/// Moves bits, so that it serves every type.
Tensor select(const Evaluation& e) {
  const Tensor result = e.blank();
  const std::size_t size = size_of(e.dtype);
  return by_chunks(result, [&](std::int64_t begin, std::int64_t count) {
    const auto condition = read<std::uint64_t>(e.in[0], begin, count);
    std::vector<char> if_true(count * size);
    char* out = result.data_as<char>() + begin * size;
    read_elements(e.in[1], begin, count, e.dtype, if_true.data());
    read_elements(e.in[2], begin, count, e.dtype, out);
    for (std::int64_t i = 0; i < count; ++i) {
      if (condition[i] != 0) std::copy_n(&if_true[i * size], size, out + i * size);
    }
  });
}

}  // namespace

Tensor compute(const op::Elementwise& op, const Evaluation& e) {
  if (op.fn == Fn::select) return select(e);
  const Tensor result = e.blank();
  return by_chunks(result, [&](std::int64_t begin, std::int64_t count) {
    with_wide_type(e.in[0].dtype(), [&]<class T>(T) {
      std::vector<T> a = read<T>(e.in[0], begin, count);
      const std::vector<T> b = e.in.size() > 1 ? read<T>(e.in[1], begin, count) : a;
      for (std::int64_t i = 0; i < count; ++i) a[i] = static_cast<T>(apply(e, op.fn, a[i], b[i]));
      write(result, begin, a);
    });
  });
}

Tensor compute(const op::Iota&, const Evaluation& e) {
  Tensor result = e.blank();
  std::iota(result.data_as<std::int64_t>(), result.data_as<std::int64_t>() + result.elements(),
            std::int64_t{0});
  return result;
}

Tensor compute(const op::Random& op, const Evaluation& e) {
  Tensor result = e.blank();
  for (std::int64_t i = 0; i < result.elements(); ++i) {
    result.data_as<float>()[i] = random_unit(op.seed, e.run, i);
  }
  return result;
}

Tensor compute(const op::Cast& op, const Evaluation& e) {
  if (!op.saturate) return e.in[0].cast(op.to);
  const Tensor x = e.in[0].dense();
  const Tensor result = e.blank();
  return by_chunks(result, [&](std::int64_t begin, std::int64_t count) {
    convert_elements(x.dtype(), x.data_as<char>() + begin * size_of(x.dtype()), op.to,
                     result.data_as<char>() + begin * size_of(op.to), count, /*saturate=*/true);
  });
}

Tensor compute(const op::Quantize& op, const Evaluation& e) {
  const Tensor result = e.blank();
  const bool to_integers = !is_float(e.dtype);
  const double lowest = lowest_value(e.dtype);
  const double largest = largest_value(e.dtype);
  return by_chunks(result, [&](std::int64_t begin, std::int64_t count) {
    std::vector<double> x = read<double>(e.in[0], begin, count);
    const std::vector<double> scale = read<double>(e.in[1], begin, count);
    const std::vector<double> zero = read<double>(e.in[2], begin, count);
    for (std::int64_t i = 0; i < count; ++i) {
      // The quotient has the operands' precision, which decides what counts as a tie.
      const double quotient = rounded_to(e.in[0].dtype(), x[i] / scale[i]);
      x[i] =
          to_integers ? std::clamp(std::nearbyint(quotient) + zero[i], lowest, largest) : quotient + zero[i];
    }
    write(result, begin, x, op.saturate);
  });
}

Tensor compute(const op::Dequantize&, const Evaluation& e) {
  const Tensor result = e.blank();
  return by_chunks(result, [&](std::int64_t begin, std::int64_t count) {
    std::vector<double> q = read<double>(e.in[0], begin, count);
    const std::vector<double> scale = read<double>(e.in[1], begin, count);
    const std::vector<double> zero = read<double>(e.in[2], begin, count);
    for (std::int64_t i = 0; i < count; ++i) q[i] = (q[i] - zero[i]) * scale[i];
    write(result, begin, q);
  });
}

Tensor compute(const op::CheckIndex& op, const Evaluation& e) {
  const std::int64_t limit = op.limit.evaluate(e.bindings);
  std::vector<std::int64_t> indices = e.in[0].to_integers();
  for (std::int64_t& index : indices) {
    if (index < -limit || index >= limit) {
      fail<InputError>("node '{}': the index {} is out of range for an axis of size {}", *e.node.origin,
                       index, limit);
    }
    if (index < 0) index += limit;
  }
  return Tensor::from_integers(DType::i64, e.shape, indices);
}

}  // namespace ingot::ref
