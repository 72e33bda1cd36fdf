#pragma once

#include <string>
#include <string_view>

namespace ingot::ort {

/// XXH128, as 32 hexadecimal digits.
std::string fingerprint(std::string_view bytes);

}  // namespace ingot::ort
