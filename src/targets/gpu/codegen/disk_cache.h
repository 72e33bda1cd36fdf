#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ingot::gpu {

/// The entry named `key` in one `section` of the user's cache folder. Nothing if it is absent or damaged.
std::optional<std::string> read_cache(std::string_view section, const std::string& key);

/// Publishes an entry whole. A cache that cannot be written costs only time, so that is logged, not thrown.
void write_cache(std::string_view section, const std::string& key, std::string_view contents);

}  // namespace ingot::gpu
