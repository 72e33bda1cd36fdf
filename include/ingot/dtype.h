#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ingot {

/// Element types, numbered as in ONNX. A type narrower than a byte takes a whole byte, with its bits at the
/// low end and the rest zero, as in ml_dtypes.
enum class DType : std::uint8_t {
  f32 = 1,
  u8 = 2,
  i8 = 3,
  u16 = 4,
  i16 = 5,
  i32 = 6,
  i64 = 7,
  boolean = 9,
  f16 = 10,
  f64 = 11,
  u32 = 12,
  u64 = 13,
  bf16 = 16,
  f8e4m3fn = 17,
  f8e4m3fnuz = 18,
  f8e5m2 = 19,
  f8e5m2fnuz = 20,
  u4 = 21,
  i4 = 22,
  f4e2m1 = 23,
  f8e8m0 = 24,
  u2 = 25,
  i2 = 26,
  f6e2m3 = 27,
  f6e3m2 = 28,
};

/// Bytes that one element takes in memory.
std::size_t size_of(DType type);
/// Bits that carry the value.
int bits_of(DType type);
bool is_float(DType type);
/// False for `boolean`.
bool is_integer(DType type);
/// True for the types that hold negative values.
bool is_signed(DType type);

/// NumPy's name for the type, or ml_dtypes': "float32", "bool", "float8_e4m3fn".
std::string to_string(DType type);
std::optional<DType> dtype_from_name(std::string_view name);
std::optional<DType> dtype_from_onnx(std::int64_t code);

}  // namespace ingot
