#pragma once

#include <fmt/core.h>

#include <string>

#include "ingot/log.h"

namespace ingot::ort {

template <class... Args>
void report(LogLevel level, fmt::format_string<Args...> pattern, Args&&... arguments) {
  if (is_logged(level)) write_log(level, fmt::format(pattern, std::forward<Args>(arguments)...));
}

/// "a, b, c"
std::string listed(const auto& words, std::string_view separator = ", ") {
  std::string list;
  for (const std::string_view word : words) (list += separator) += word;
  return list.erase(0, separator.size());
}

}  // namespace ingot::ort
