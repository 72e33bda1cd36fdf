#include "base/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/check.h"

namespace ingot {
namespace {

using Special = FloatFormat::Special;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr int e8m0_bias = 127;
constexpr std::uint32_t e8m0_nan = 0xff;

template <class T>
T read(const void* base, std::int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(base) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write(void* base, std::int64_t index, T value) {
  std::memcpy(static_cast<char*>(base) + index * sizeof(T), &value, sizeof(T));
}

std::uint32_t sign_bit(const FloatFormat& format) {
  return 1U << (format.exponent_bits + format.mantissa_bits);
}

std::uint32_t largest_code(const FloatFormat& format) {
  const std::uint32_t all_ones = sign_bit(format) - 1;
  if (format.special == Special::ieee) return all_ones - (1U << format.mantissa_bits);
  return format.special == Special::nan_all_ones ? all_ones - 1 : all_ones;
}

double decode(const FloatFormat& format, std::uint32_t code) {
  const std::uint32_t magnitude = code & (sign_bit(format) - 1);
  const bool negative = (code & sign_bit(format)) != 0;
  if (format.special == Special::nan_sign_only && negative && magnitude == 0) return not_a_number;
  double value = not_a_number;
  if (magnitude <= largest_code(format)) {
    const int exponent = static_cast<int>(magnitude >> format.mantissa_bits);
    const std::uint32_t hidden = 1U << format.mantissa_bits;
    const std::uint32_t mantissa = (magnitude & (hidden - 1)) | (exponent != 0 ? hidden : 0);
    value = std::ldexp(mantissa, std::max(exponent, 1) - format.bias - format.mantissa_bits);
  } else if (format.special == Special::ieee && magnitude == largest_code(format) + 1) {
    value = infinity;
  }
  return negative ? -value : value;
}

std::uint32_t encode(const FloatFormat& format, double value, bool saturate) {
  const std::uint32_t sign = std::signbit(value) ? sign_bit(format) : 0;
  const std::uint32_t largest = largest_code(format);
  const bool has_nan_magnitude = format.special == Special::ieee || format.special == Special::nan_all_ones;
  if (std::isnan(value)) return has_nan_magnitude ? sign | (sign_bit(format) - 1) : sign_bit(format);

  std::int64_t magnitude = largest + 1;
  if (std::isfinite(value)) {
    const int lowest_exponent = 1 - format.bias;
    const int exponent = value == 0 ? lowest_exponent : std::max(std::ilogb(value), lowest_exponent);
    // The rounded mantissa keeps its leading one, so that a carry moves into the exponent by itself.
    const double mantissa = std::nearbyint(std::ldexp(std::fabs(value), format.mantissa_bits - exponent));
    magnitude = (std::int64_t{exponent - lowest_exponent} << format.mantissa_bits) + std::llround(mantissa);
  }
  if (magnitude > largest) {
    if (saturate || format.special == Special::finite) return sign | largest;
    return has_nan_magnitude ? sign | (largest + 1) : sign_bit(format);
  }
  if (magnitude == 0 && format.special == Special::nan_sign_only) return 0;
  return sign | static_cast<std::uint32_t>(magnitude);
}

std::uint32_t encode_e8m0(double value, bool saturate) {
  if (std::isnan(value)) return e8m0_nan;
  value = std::fabs(value);
  if (value > std::ldexp(1.0, e8m0_bias)) return saturate ? e8m0_nan - 1 : e8m0_nan;
  if (value < std::ldexp(1.0, -e8m0_bias)) return saturate ? 0 : e8m0_nan;
  const int exponent = std::ilogb(value);
  return exponent + e8m0_bias + (value > std::ldexp(1.0, exponent) ? 1 : 0);
}

// The conversions between float32 and the 16-bit types have no branches, so that they vectorise: narrowing
// a model passes every weight through them.
std::uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Adding 0.5 leaves a subnormal half's bits, correctly rounded, at the low end of the mantissa.
  const std::uint32_t subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  const std::uint32_t is_subnormal = -static_cast<std::uint32_t>(magnitude < (113U << 23));
  const std::uint32_t code = std::min((subnormal & is_subnormal) | (normal & ~is_subnormal), 0x7c00U);
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000U) | code |
                                    (magnitude > 0x7f800000U ? 0x200U : 0U));
}

float half_to_float(std::uint16_t code) {
  const std::uint32_t shifted = (code & 0x7fffU) << 13;
  const auto finite = std::bit_cast<std::uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(finite | (shifted >= (0x7c00U << 13) ? 0x7f800000U : 0U) |
                              ((code & 0x8000U) << 16));
}

std::uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<std::uint16_t>((is_nan ? bits | 0x400000U : bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float bfloat_to_float(std::uint16_t code) { return std::bit_cast<float>(std::uint32_t{code} << 16); }

template <class From, class To, class Convert>
void convert_each(const void* source, void* destination, std::int64_t count, Convert convert) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) write<To>(destination, i, convert(read<From>(source, i)));
}

/// Handles the pairs of types that whole weight tensors take. Returns false for the rest.
bool convert_quickly(DType from, const void* source, DType to, void* destination, std::int64_t count) {
  using std::uint16_t;
  if (from == DType::f32 && to == DType::f16) {
    convert_each<float, uint16_t>(source, destination, count, [](float x) { return float_to_half(x); });
  } else if (from == DType::f32 && to == DType::bf16) {
    convert_each<float, uint16_t>(source, destination, count, [](float x) { return float_to_bfloat(x); });
  } else if (from == DType::f16 && to == DType::f32) {
    convert_each<uint16_t, float>(source, destination, count, [](uint16_t x) { return half_to_float(x); });
  } else if (from == DType::bf16 && to == DType::f32) {
    convert_each<uint16_t, float>(source, destination, count, [](uint16_t x) { return bfloat_to_float(x); });
  } else if (from == DType::f32 && to == DType::f64) {
    convert_each<float, double>(source, destination, count, [](float x) { return double{x}; });
  } else if (from == DType::f64 && to == DType::f32) {
    convert_each<double, float>(source, destination, count, [](double x) { return static_cast<float>(x); });
  } else {
    return false;
  }
  return true;
}

std::uint64_t read_bits(std::size_t size, const void* source, std::int64_t index) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(source) + index * size, size);
  return bits;
}

std::int64_t integer_from_bits(DType type, std::uint64_t bits) {
  if (type == DType::boolean) return bits != 0 ? 1 : 0;
  const int unused = 64 - bits_of(type);
  return is_signed(type) ? static_cast<std::int64_t>(bits << unused) >> unused
                         : static_cast<std::int64_t>(bits << unused >> unused);
}

double float_from_bits(DType type, std::uint64_t bits) {
  if (type == DType::f64) return std::bit_cast<double>(bits);
  if (type == DType::f32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (type == DType::f8e8m0)
    return bits == e8m0_nan ? not_a_number : std::ldexp(1.0, static_cast<int>(bits) - e8m0_bias);
  return decode(float_format(type), static_cast<std::uint32_t>(bits));
}

std::uint64_t integer_to_bits(DType type, std::int64_t value) {
  if (type == DType::boolean) return value != 0 ? 1 : 0;
  const int unused = 64 - bits_of(type);
  return static_cast<std::uint64_t>(value) << unused >> unused;
}

std::uint64_t double_to_bits(DType type, double value, bool saturate) {
  if (type == DType::f64) return std::bit_cast<std::uint64_t>(value);
  if (type == DType::f32) {
    if (saturate) value = std::clamp(value, lowest_value(type), largest_value(type));
    return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  }
  if (type == DType::f8e8m0) return encode_e8m0(value, saturate);
  if (is_float(type)) return encode(float_format(type), value, saturate);
  if (type == DType::boolean) return value != 0 ? 1 : 0;
  if (std::isnan(value)) return 0;
  if (type == DType::u64) return value >= 0x1p64 ? ~0ULL : static_cast<std::uint64_t>(std::max(value, 0.0));
  return integer_to_bits(type, value >= 0x1p63 ? std::numeric_limits<std::int64_t>::max()
                                               : static_cast<std::int64_t>(std::max(value, -0x1p63)));
}

}  // namespace

FloatFormat float_format(DType type) {
  switch (type) {
    case DType::f16: return {5, 10, 15, Special::ieee};
    case DType::bf16: return {8, 7, 127, Special::ieee};
    case DType::f8e4m3fn: return {4, 3, 7, Special::nan_all_ones};
    case DType::f8e4m3fnuz: return {4, 3, 8, Special::nan_sign_only};
    case DType::f8e5m2: return {5, 2, 15, Special::ieee};
    case DType::f8e5m2fnuz: return {5, 2, 16, Special::nan_sign_only};
    case DType::f6e2m3: return {2, 3, 1, Special::finite};
    case DType::f6e3m2: return {3, 2, 3, Special::finite};
    case DType::f4e2m1: return {2, 1, 1, Special::finite};
    default: INGOT_UNREACHABLE();
  }
}

double largest_value(DType type) {
  if (type == DType::f64) return std::numeric_limits<double>::max();
  if (type == DType::f32) return std::numeric_limits<float>::max();
  if (type == DType::f8e8m0) return std::ldexp(1.0, e8m0_bias);
  if (is_float(type)) return decode(float_format(type), largest_code(float_format(type)));
  return type == DType::boolean ? 1 : std::ldexp(1.0, bits_of(type) - (is_signed(type) ? 1 : 0)) - 1;
}

double lowest_value(DType type) {
  if (type == DType::f8e8m0) return std::ldexp(1.0, -e8m0_bias);
  if (is_float(type)) return -largest_value(type);
  return is_signed(type) ? -std::ldexp(1.0, bits_of(type) - 1) : 0;
}

void convert_elements(DType from, const void* source, DType to, void* destination, std::int64_t count,
                      bool saturate) {
  if (count == 0) return;
  if (from == to && !saturate) {
    std::memmove(destination, source, count * size_of(from));
    return;
  }
  if (!saturate && convert_quickly(from, source, to, destination, count)) return;
  const std::size_t from_size = size_of(from);
  const std::size_t to_size = size_of(to);
  for (std::int64_t i = 0; i < count; ++i) {
    std::uint64_t bits = read_bits(from_size, source, i);
    if (is_float(from)) {
      bits = double_to_bits(to, float_from_bits(from, bits), saturate);
    } else if (is_float(to)) {
      const double value =
          from == DType::u64 ? static_cast<double>(bits) : static_cast<double>(integer_from_bits(from, bits));
      bits = double_to_bits(to, value, saturate);
    } else {
      bits = integer_to_bits(to, integer_from_bits(from, bits));
    }
    std::memcpy(static_cast<char*>(destination) + i * to_size, &bits, to_size);
  }
}

double rounded_to(DType type, double value, bool saturate) {
  const std::uint64_t bits = double_to_bits(type, value, saturate);
  convert_elements(type, &bits, DType::f64, &value, 1);
  return value;
}

}  // namespace ingot
