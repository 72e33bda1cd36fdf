#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <mutex>

#include "targets/gpu/device/driver.h"

namespace ingot::gpu {

/// Turns kernels' text into loaded functions, through the cache on disk. Safe from many threads.
class KernelCache {
 public:
  /// Without a driver, kernels are compiled but not loaded. `compiled` counts those that the disk lacked, and
  /// `dump`, unless empty, is a folder for sources and code objects.
  KernelCache(std::shared_ptr<const Toolchain> toolchain, Driver* driver, std::atomic<std::int64_t>& compiled,
              std::filesystem::path dump);

  const Toolchain& toolchain() const { return *toolchain_; }

  /// Builds those that are new, many at once. Failures are kept for `function` to throw.
  void prepare(std::span<const Kernel* const> kernels);
  /// Null without a driver, and otherwise good for as long as this cache. Throws if the kernel did not build.
  const Function* function(const Kernel& kernel);

  /// Notes that a plan has these kernels, which were built, and that they are not merely candidates.
  void choose(std::span<const Kernel* const> kernels);
  /// The code objects that were chosen or given, by a key that covers their text and the chip.
  std::map<std::string, std::string> codes();
  void keep_code(const std::string& key, std::string code);

 private:
  struct Entry {
    std::once_flag once;
    std::unique_ptr<Function> function;
    std::string failure;
    std::string key;
    std::string code;
  };

  Entry& entry(const Kernel& kernel);
  std::optional<std::string> kept_code(const std::string& key);
  void build_once(const Kernel& kernel, Entry& entry);
  void build(const Kernel& kernel, Entry& entry);

  std::shared_ptr<const Toolchain> toolchain_;
  Driver* driver_;
  std::atomic<std::int64_t>& compiled_;
  std::filesystem::path dump_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> codes_;
};

/// The embedded headers that `source` includes, directly or not.
std::vector<EmbeddedHeader> headers_of(std::string_view source);

/// Identifies the text of all the embedded headers.
const std::string& digest_of_all_headers();

}  // namespace ingot::gpu
