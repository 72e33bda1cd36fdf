#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "ingot/error.h"

/// What MIGraphX's C API, its driver and its Python package share, over Ingot's public API alone.
namespace ingot::mgx {

template <class Kind, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Kind(fmt::format(pattern, std::forward<Args>(arguments)...));
}

/// What `show` makes of each item, with `separator` between them.
std::string joined(const auto& items, std::string_view separator, const auto& show) {
  std::string line;
  for (const auto& item : items) line += fmt::format("{}{}", separator, show(item));
  return line.erase(0, separator.size());
}

std::string joined(const auto& items, std::string_view separator = ", ") {
  return joined(items, separator, [](const auto& item) { return item; });
}

/// Whether `word` is among `words`, which single spaces separate.
inline bool is_among(std::string_view word, std::string_view words) {
  for (std::size_t start = 0; start < words.size();) {
    const std::size_t end = std::min(words.find(' ', start), words.size());
    if (words.substr(start, end - start) == word) return true;
    start = end + 1;
  }
  return false;
}

inline std::string lowercase(std::string word) {
  for (char& letter : word) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter;
  return word;
}

}  // namespace ingot::mgx
