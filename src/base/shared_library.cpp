#include "base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <mutex>
#include <sstream>

#include "base/check.h"
#include "ingot/device.h"

namespace ingot {
namespace {

std::mutex folders_mutex;
std::vector<std::filesystem::path> folders;

}  // namespace

std::optional<SharedLibrary> SharedLibrary::find(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return SharedLibrary(handle, name);
  }
  std::unique_lock lock(folders_mutex);
  std::vector<std::filesystem::path> places = folders;
  lock.unlock();
  const char* variable = std::getenv("INGOT_LIBRARY_PATH");
  std::istringstream listed(variable != nullptr ? variable : "");
  for (std::string folder; std::getline(listed, folder, ':');) places.emplace_back(folder);
  places.emplace_back();
  for (const auto& place : places) {
    for (const std::string& name : names) {
      if (void* handle = dlopen((place / name).c_str(), RTLD_LAZY)) return SharedLibrary(handle, name);
    }
  }
  return std::nullopt;
}

std::filesystem::path SharedLibrary::file() const {
  const link_map* loaded = nullptr;
  INGOT_CHECK(dlinfo(handle_, RTLD_DI_LINKMAP, &loaded) == 0);
  return loaded->l_name;
}

void* SharedLibrary::find_symbol(const char* name) const { return dlsym(handle_, name); }

void* SharedLibrary::symbol(const char* name) const {
  void* address = find_symbol(name);
  if (address == nullptr) fail<DeviceError>("{} is too old for Ingot: it lacks {}", name_, name);
  return address;
}

void add_library_folder(const std::filesystem::path& folder) {
  const std::lock_guard lock(folders_mutex);
  folders.push_back(folder);
}

}  // namespace ingot
