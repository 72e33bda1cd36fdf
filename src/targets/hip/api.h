#pragma once

#include "base/shared_library.h"
#include "targets/hip/abi.h"

namespace ingot::hip {

/// The functions of HIP's runtime.
struct Api {
  SharedLibrary library;
  /// As 100 * major + minor.
  int version = 0;
#define INGOT_IMPORT_HIP(name, Result, parameters) \
  Result(*name) parameters = reinterpret_cast<Result(*) parameters>(library.symbol(#name));
  INGOT_HIP_FUNCTIONS(INGOT_IMPORT_HIP)
#undef INGOT_IMPORT_HIP
};

/// Loads and starts the runtime on first use. Throws a DeviceError if there is none, or no GPU.
const Api& api();

/// ROCM_PATH, or else /opt/rocm.
std::filesystem::path rocm_folder();
/// The file of the runtime that `api` uses, or an empty path. It starts no GPU.
std::filesystem::path runtime_file();
/// "6.4", for Api::version 604.
std::string version_text(int version);

/// Returns `status`. A failure is also kept by HIP as the thread's last error, which PyTorch would take for
/// its own, so this clears that.
Status handled(Status status) noexcept;
/// Throws a DeviceError that names `action` unless the runtime reports success.
void check(Status status, const char* action);

}  // namespace ingot::hip
