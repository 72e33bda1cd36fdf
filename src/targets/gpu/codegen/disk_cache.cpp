#include "targets/gpu/codegen/disk_cache.h"

#include <algorithm>
#include <atomic>

#include "base/check.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/log.h"

namespace ingot::gpu {
namespace {

/// What an entry starts with. It covers the key too, so that a file under the wrong name counts as damaged.
std::string checksum(const std::string& key, std::string_view contents) {
  return digest(key + digest(contents));
}

}  // namespace

std::optional<std::string> read_cache(std::string_view section, const std::string& key) {
  const std::filesystem::path path = cache_folder() / section / key;
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) return std::nullopt;
  try {
    const std::string entry = read_file(path);
    std::string contents = entry.substr(std::min(entry.size(), digest("").size()));
    if (entry.starts_with(checksum(key, contents))) return contents;
    log_at(LogLevel::info, "the cache entry '{}' is damaged, and is made again", path);
  } catch (const FileError& error) {
    log_at(LogLevel::info, "a cache entry is made again: {}", error.what());
  }
  return std::nullopt;
}

void write_cache(std::string_view section, const std::string& key, std::string_view contents) {
  static std::atomic<bool> warned = false;
  try {
    write_file(cache_folder() / section / key, checksum(key, contents).append(contents));
  } catch (const FileError& error) {
    log_at(warned.exchange(true) ? LogLevel::debug : LogLevel::warning,
           "compiled kernels are not being kept (INGOT_CACHE_DIR moves the cache): {}", error.what());
  }
}

}  // namespace ingot::gpu
