#pragma once

#include <cstdint>

namespace ingot {

/// A seed that has none of these bits stands for a node that was given none.
constexpr std::uint64_t given_seed_bits = 0xffff;

/// A forked child's runs are numbered by this bit, then bits that tell it from other children, then the
/// count of requests. Given seeds read only the count. No GPU works in such a child.
constexpr std::uint64_t forked_run_bit = 1ULL << 63;
constexpr std::uint64_t forked_count_bits = 0xffffffff;

/// The value of op::Random: 24 bits of two rounds of SplitMix64's finaliser. Every target computes the same.
constexpr float random_unit(std::uint64_t seed, std::uint64_t run, std::uint64_t index) {
  if ((run & forked_run_bit) != 0 && (seed & given_seed_bits) != 0) run &= forked_count_bits;
  const auto mix = [](std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  };
  constexpr std::uint64_t golden = 0x9e3779b97f4a7c15ULL;
  return static_cast<float>(mix(mix(seed + golden * (run + 1)) + golden * (index + 1)) >> 40) * 0x1p-24F;
}

}  // namespace ingot
