#include "fingerprint.h"

#include <fmt/core.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace ingot::ort {

std::string fingerprint(std::string_view bytes) {
  const auto [low, high] = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", high, low);
}

}  // namespace ingot::ort
