#pragma once

#include <cstdlib>
#include <string>

namespace ingot::testing {

inline std::string environment(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

/// FAKE_HIP_FAIL="FUNCTION=CODE" makes a function return that error, and "FUNCTION=crash" abort the process.
/// Zero for a function that is to work.
inline unsigned injected_failure(const std::string& function) {
  const std::string order = environment("FAKE_HIP_FAIL");
  if (!order.starts_with(function + "=")) return 0;
  if (order.ends_with("=crash")) std::abort();
  return std::stoul(order.substr(function.size() + 1));
}

}  // namespace ingot::testing
