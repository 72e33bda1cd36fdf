#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace ingot {

/// 128 bits that identify `bytes`, as 32 hexadecimal digits. Not proof against a deliberate collision.
std::string digest(std::string_view bytes);

constexpr std::uint64_t hash_combine(std::uint64_t seed, std::uint64_t value) {
  const std::uint64_t mixed = (seed ^ value) * 0x9e3779b97f4a7c15ULL;
  return mixed ^ (mixed >> 29);
}

}  // namespace ingot
