// Eight elements fill a whole number of bytes, so both directions work on a word of eight at a time.
#include "base/bit_packing.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace ingot {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Moves eight fields of `bits` from one spacing to another.
std::uint64_t respaced(std::uint64_t word, int bits, int from, int to) {
  const std::uint64_t mask = (1U << bits) - 1;
  std::uint64_t result = 0;
  for (int i = 0; i < 8; ++i) result |= (word >> (i * from) & mask) << (i * to);
  return result;
}

}  // namespace

void pack_bits(const void* elements, std::int64_t count, int bits, void* stream) {
  for (std::int64_t first = 0; first < count; first += 8) {
    const std::int64_t length = std::min<std::int64_t>(8, count - first);
    std::uint64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(elements) + first, length);
    word = respaced(word, bits, 8, bits);
    std::memcpy(static_cast<char*>(stream) + first / 8 * bits, &word, (length * bits + 7) / 8);
  }
}

void unpack_bits(const void* stream, std::int64_t count, int bits, void* elements) {
  // Going backwards, no byte is overwritten before it has been read.
  for (std::int64_t first = (count + 7) / 8 * 8 - 8; first >= 0; first -= 8) {
    const std::int64_t length = std::min<std::int64_t>(8, count - first);
    std::uint64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(stream) + first / 8 * bits, (length * bits + 7) / 8);
    word = respaced(word, bits, bits, 8);
    std::memcpy(static_cast<char*>(elements) + first, &word, length);
  }
}

}  // namespace ingot
