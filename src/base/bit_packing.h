#pragma once

#include <cstdint>

/// Elements of fewer than 8 bits, as a Tensor holds them, in the low bits of a byte each, and as files do, in
/// one stream with the low bits first. A stream takes `count * bits / 8` bytes, rounded up.
namespace ingot {

void pack_bits(const void* elements, std::int64_t count, int bits, void* stream);
/// Both may start at the same address.
void unpack_bits(const void* stream, std::int64_t count, int bits, void* elements);

}  // namespace ingot
