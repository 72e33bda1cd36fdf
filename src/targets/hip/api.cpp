#include "targets/hip/api.h"

#include <dlfcn.h>

#include "base/check.h"

namespace ingot::hip {
namespace {

constexpr int oldest_version = 600;

/// Two runtimes in one process would not know each other's memory, so a loaded one comes first.
std::optional<SharedLibrary> find_runtime() {
  std::vector<std::string> names = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"};
  for (const std::string& name : names) {
    if (dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) return SharedLibrary::find({name});
  }
  std::vector<std::string> installed;
  for (const std::string& name : names) installed.push_back(rocm_folder() / "lib" / name);
  if (std::getenv("ROCM_PATH") != nullptr) return SharedLibrary::find(installed);
  const std::optional<SharedLibrary> found = SharedLibrary::find(names);
  return found ? found : SharedLibrary::find(installed);
}

std::string explain(const Api& hip, Status status) {
  return text("{} ({})", hip.hipGetErrorString(status), hip.hipGetErrorName(status));
}

Api start_runtime() {
  const std::optional<SharedLibrary> library = find_runtime();
  if (!library) {
    fail<DeviceError>(
        "the target 'hip' needs an AMD GPU and ROCm 6 or 7, but libamdhip64.so was not found: install ROCm, "
        "or set ROCM_PATH to its folder (now taken to be '{}')",
        rocm_folder());
  }
  int number = 0;
  reinterpret_cast<decltype(Api::hipRuntimeGetVersion)>(library->symbol("hipRuntimeGetVersion"))(&number);
  const int version = number / 100'000;
  if (version < oldest_version)
    fail<DeviceError>("ROCm {} is installed, but Ingot needs ROCm 6 or 7", version_text(version));
  Api hip = {*library, version};
  int count = 0;
  Status status = hip.hipInit(0);
  if (status == Status::success) status = hip.hipGetDeviceCount(&count);
  if (status != Status::success) {
    hip.hipGetLastError();
    fail<DeviceError>(
        "the target 'hip' needs an AMD GPU, but ROCm {} finds none: {}. If there is one, this ROCm may be "
        "too old for it, or the user may not open /dev/kfd",
        version_text(version), explain(hip, status));
  }
  return hip;
}

}  // namespace

const Api& api() {
  static const Api hip = start_runtime();
  return hip;
}

std::filesystem::path rocm_folder() {
  const char* chosen = std::getenv("ROCM_PATH");
  return chosen != nullptr ? chosen : "/opt/rocm";
}

std::filesystem::path runtime_file() {
  const std::optional<SharedLibrary> library = find_runtime();
  return library ? library->file() : "";
}

std::string version_text(int version) { return text("{}.{}", version / 100, version % 100); }

Status handled(Status status) noexcept {
  if (status != Status::success) api().hipGetLastError();
  return status;
}

void check(Status status, const char* action) {
  if (handled(status) == Status::success) return;
  if (status == Status::out_of_memory) fail<OutOfMemoryError>("{} failed: the GPU is out of memory", action);
  fail<DeviceError>("{} failed: {}", action, explain(api(), status));
}

}  // namespace ingot::hip
