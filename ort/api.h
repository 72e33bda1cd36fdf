// The edge between ONNX Runtime's C interface and Ingot's exceptions.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <string>
#include <vector>

#include "ingot/error.h"

namespace ingot::ort {

constexpr const char* provider_name = "IngotExecutionProvider";
constexpr const char* transfer_provider_name = "IngotTransferProvider";
/// That of ONNX Runtime 1.24, whichever headers the library is built with.
constexpr std::uint32_t api_version = 24;

/// Set once, when the library is registered.
inline const OrtApi* api = nullptr;
inline const OrtEpApi* ep_api = nullptr;

/// A failure of ONNX Runtime's, on its way back there.
struct HostError : std::runtime_error {
  HostError(OrtErrorCode kind, const char* message) : std::runtime_error(message), code(kind) {}
  OrtErrorCode code;
};

/// Takes the status, and throws a HostError unless it is success.
void check(OrtStatus* status);
/// The status for the exception that is being handled.
OrtStatus* current_failure() noexcept;

/// Every call from ONNX Runtime that can fail goes through this.
template <class Work>
OrtStatus* guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return current_failure();
  }
}

/// Calls a function whose last parameter receives its result.
template <class Result, class Function, class... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

/// Calls a pair of functions that count a list and then fill it.
template <class Owner, class Item>
std::vector<Item> get_list(OrtStatus* (*count)(const Owner*, std::size_t*) noexcept,
                           OrtStatus* (*fill)(const Owner*, Item*, std::size_t) noexcept,
                           const Owner* owner) {
  std::vector<Item> items(get<std::size_t>(count, owner));
  if (!items.empty()) check(fill(owner, items.data(), items.size()));
  return items;
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

}  // namespace ingot::ort
