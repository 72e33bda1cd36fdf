#pragma once

#include <cstdint>

/// The memory layouts that DLPack 1.3 fixes. Distributions package only the header of version 0.6.
namespace ingot::python::dlpack {

struct Version {
  std::uint32_t major = 1;
  std::uint32_t minor = 3;
};

enum PlaceKind : std::int32_t {
  cpu = 1,
  cuda = 2,
  cuda_host = 3,
  rocm = 10,
  rocm_host = 11,
  extension = 12,
  cuda_managed = 13,
};

struct Place {
  std::int32_t kind;
  std::int32_t ordinal;
};

struct ElementType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct View {
  void* data;
  Place place;
  std::int32_t rank;
  ElementType type;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct LegacyLoan {
  static constexpr const char* capsule_name = "dltensor";
  static constexpr const char* used_capsule_name = "used_dltensor";

  View view;
  void* context;
  void (*release)(LegacyLoan*);
};

struct Loan {
  static constexpr const char* capsule_name = "dltensor_versioned";
  static constexpr const char* used_capsule_name = "used_dltensor_versioned";
  static constexpr std::uint64_t read_only = 1;
  static constexpr std::uint64_t copied = 2;
  static constexpr std::uint64_t padded_to_bytes = 4;

  Version version;
  void* context;
  void (*release)(Loan*);
  std::uint64_t flags;
  View view;
};

/// The functions return zero, or else set a Python exception.
struct ExchangeTable {
  static constexpr const char* capsule_name = "dlpack_exchange_api";

  Version version;
  const ExchangeTable* older;
  void* allocate;
  int (*lend)(void* object, Loan** loan);
  void* adopt;
  void* lend_briefly;
  int (*current_stream)(std::int32_t place_kind, std::int32_t ordinal, void** stream);
};

}  // namespace ingot::python::dlpack
