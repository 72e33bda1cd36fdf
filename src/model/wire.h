#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <vector>

/// Protobuf's wire format. Fields are matched by number and wire type together, so a field of the wrong type
/// is skipped like an unknown one.
namespace ingot::wire {

using Reader = protozero::pbf_reader;

constexpr std::uint32_t varint(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::varint);
}
constexpr std::uint32_t bytes(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::length_delimited);
}
constexpr std::uint32_t fixed32(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::fixed32);
}
constexpr std::uint32_t fixed64(std::uint32_t field) {
  return protozero::tag_and_type(field, protozero::pbf_wire_type::fixed64);
}

inline Reader open(std::string_view message) { return {message.data(), message.size()}; }

inline std::string_view view(Reader& reader) {
  const protozero::data_view data = reader.get_view();
  return {data.data(), data.size()};
}

inline bool is_packed(const Reader& reader) {
  return reader.wire_type() == protozero::pbf_wire_type::length_delimited;
}

// Each appends one occurrence of a repeated field, packed or not.
inline void append(Reader& reader, std::vector<std::int64_t>& values) {
  if (!is_packed(reader)) return values.push_back(reader.get_int64());
  for (const std::int64_t value : reader.get_packed_int64()) values.push_back(value);
}

inline void append(Reader& reader, std::vector<float>& values) {
  if (!is_packed(reader)) return values.push_back(reader.get_float());
  const auto packed = reader.get_packed_float();
  values.insert(values.end(), packed.begin(), packed.end());
}

inline void append(Reader& reader, std::vector<double>& values) {
  if (!is_packed(reader)) return values.push_back(reader.get_double());
  const auto packed = reader.get_packed_double();
  values.insert(values.end(), packed.begin(), packed.end());
}

}  // namespace ingot::wire
