#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace ingot {

template <class T>
  requires std::is_arithmetic_v<T>
std::string to_string(T value);

inline std::string to_string(const std::filesystem::path& path) { return path.string(); }

/// The items' text with `separator` between them.
template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    first = false;
    if constexpr (std::is_convertible_v<decltype(item), std::string_view>) {
      text += item;
    } else {
      text += to_string(item);
    }
  }
  return text;
}

template <class T>
std::string to_string(const std::vector<T>& items) {
  return "[" + join(items) + "]";
}

namespace detail {

template <class T>
constexpr bool prints_itself = std::is_arithmetic_v<T> || std::is_convertible_v<const T&, std::string_view>;

template <class T>
using Printed = std::conditional_t<prints_itself<T>, const T&, std::string>;

template <class T>
Printed<T> printed(const T& value) {
  if constexpr (prints_itself<T>) {
    return value;
  } else {
    return to_string(value);
  }
}

std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string format_printed(fmt::string_view pattern, const Args&... arguments) {
  return detail::vformat(pattern, fmt::make_format_args(arguments...));
}

}  // namespace detail

template <class... Args>
using Pattern = fmt::format_string<detail::Printed<Args>...>;

/// fmt::format, for numbers, strings, vectors and anything that has a `to_string`.
template <class... Args>
std::string text(Pattern<Args...> pattern, const Args&... arguments) {
  return detail::format_printed(fmt::string_view(pattern), detail::printed(arguments)...);
}

template <class T>
  requires std::is_arithmetic_v<T>
std::string to_string(T value) {
  return detail::format_printed("{}", value);
}

}  // namespace ingot
