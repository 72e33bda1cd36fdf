#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace ingot::cli {

/// What a command prints under --json. It spares the commands a library's heavy header.
struct Json {
  using List = std::vector<Json>;
  using Fields = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  Json(bool truth) : value(truth) {}
  Json(std::integral auto number) : value(static_cast<std::int64_t>(number)) {}
  Json(double number) : value(number) {}
  Json(std::string words) : value(std::move(words)) {}
  Json(const char* words) : value(std::string(words)) {}
  Json(Fields fields) : value(std::move(fields)) {}
  template <class T>
  Json(const std::vector<T>& items) : value(List(items.begin(), items.end())) {}

  std::variant<std::monostate, bool, std::int64_t, double, std::string, List, Fields> value;
};

/// Numbers that are not finite become null, and bytes that are not UTF-8 become U+FFFD.
std::string to_string(const Json& json);

}  // namespace ingot::cli
