#pragma once

#include <compare>
#include <cstdint>

namespace ingot::gpu {

/// What a stream's handle means at one moment. Handles cannot be compared: one names a different stream in
/// each thread, two name the default stream, and a destroyed stream's goes to a new one.
struct StreamIdentity {
  /// 0 for the default stream.
  std::uint64_t stream = 0;
  /// Unless 0, the work on the stream does not run, but is captured into the caller's graph of this number.
  std::uint64_t capture = 0;

  bool is_capturing() const { return capture != 0; }
  auto operator<=>(const StreamIdentity&) const = default;
};

/// Equal to that of no stream.
constexpr StreamIdentity no_stream = {.stream = ~std::uint64_t{0}};

}  // namespace ingot::gpu
