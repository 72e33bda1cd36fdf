#include "ingot/dtype.h"

#include <array>

#include "base/check.h"

namespace ingot {
namespace {

enum class Kind : std::uint8_t { none, boolean, unsigned_integer, signed_integer, floating };

struct Traits {
  std::string_view name;
  int bits = 0;
  Kind kind = Kind::none;
};

// Indexed by ONNX's number for the type.
constexpr std::array<Traits, 29> traits = {{
    {},
    {"float32", 32, Kind::floating},
    {"uint8", 8, Kind::unsigned_integer},
    {"int8", 8, Kind::signed_integer},
    {"uint16", 16, Kind::unsigned_integer},
    {"int16", 16, Kind::signed_integer},
    {"int32", 32, Kind::signed_integer},
    {"int64", 64, Kind::signed_integer},
    {},
    {"bool", 8, Kind::boolean},
    {"float16", 16, Kind::floating},
    {"float64", 64, Kind::floating},
    {"uint32", 32, Kind::unsigned_integer},
    {"uint64", 64, Kind::unsigned_integer},
    {},
    {},
    {"bfloat16", 16, Kind::floating},
    {"float8_e4m3fn", 8, Kind::floating},
    {"float8_e4m3fnuz", 8, Kind::floating},
    {"float8_e5m2", 8, Kind::floating},
    {"float8_e5m2fnuz", 8, Kind::floating},
    {"uint4", 4, Kind::unsigned_integer},
    {"int4", 4, Kind::signed_integer},
    {"float4_e2m1fn", 4, Kind::floating},
    {"float8_e8m0fnu", 8, Kind::floating},
    {"uint2", 2, Kind::unsigned_integer},
    {"int2", 2, Kind::signed_integer},
    {"float6_e2m3fn", 6, Kind::floating},
    {"float6_e3m2fn", 6, Kind::floating},
}};

const Traits& traits_of(DType type) { return traits[static_cast<std::size_t>(type)]; }

}  // namespace

std::size_t size_of(DType type) { return (traits_of(type).bits + 7) / 8; }
int bits_of(DType type) { return traits_of(type).bits; }
bool is_float(DType type) { return traits_of(type).kind == Kind::floating; }
bool is_integer(DType type) { return !is_float(type) && type != DType::boolean; }

bool is_signed(DType type) {
  return traits_of(type).kind == Kind::signed_integer || (is_float(type) && type != DType::f8e8m0);
}

std::string to_string(DType type) { return std::string(traits_of(type).name); }

std::optional<DType> dtype_from_name(std::string_view name) {
  for (std::size_t code = 0; code < traits.size(); ++code) {
    if (traits[code].kind != Kind::none && traits[code].name == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

std::optional<DType> dtype_from_onnx(std::int64_t code) {
  if (code < 0 || code >= std::ssize(traits) || traits[code].kind == Kind::none) return std::nullopt;
  return static_cast<DType>(code);
}

}  // namespace ingot
