// JIT compilation through a cache that is keyed by content: the source, the headers that it includes and the
// chip, and on disk the compiler too. So an entry never goes stale.
#include "targets/gpu/codegen/kernel_cache.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <cstring>
#include <functional>
#include <set>

#include "base/check.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/parallel.h"
#include "targets/gpu/codegen/disk_cache.h"

namespace ingot::gpu {
namespace {

const EmbeddedHeader* find_header(std::string_view name) {
  for (const EmbeddedHeader* header = embedded_headers; header->name != nullptr; ++header) {
    if (header->name == name) return header;
  }
  return nullptr;
}

void add_headers_of(std::string_view source, std::vector<EmbeddedHeader>& found) {
  constexpr std::string_view directive = "#include \"";
  for (std::size_t at = source.find(directive); at != std::string_view::npos;
       at = source.find(directive, at)) {
    at += directive.size();
    const EmbeddedHeader* header = find_header(source.substr(at, source.find('"', at) - at));
    const auto is_it = [&](const EmbeddedHeader& other) { return other.name == header->name; };
    if (header == nullptr || std::any_of(found.begin(), found.end(), is_it)) continue;
    found.push_back(*header);
    add_headers_of(header->text, found);
  }
}

std::size_t text_bytes_of(const Kernel& kernel) {
  std::size_t bytes = kernel.source.size();
  for (const EmbeddedHeader& header : headers_of(kernel.source)) bytes += std::strlen(header.text);
  return bytes;
}

/// The prefix keeps the symbol apart from the functions and types of the headers.
std::string symbol_of(const Kernel& kernel) {
  std::string symbol = "ingot_" + kernel.name;
  std::replace_if(symbol.begin(), symbol.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return symbol;
}

}  // namespace

std::vector<EmbeddedHeader> headers_of(std::string_view source) {
  std::vector<EmbeddedHeader> found;
  add_headers_of(source, found);
  return found;
}

const std::string& digest_of_all_headers() {
  static const std::string all = [] {
    std::string digests;
    for (const EmbeddedHeader* header = embedded_headers; header->name != nullptr; ++header) {
      digests += digest(header->text);
    }
    return digest(digests);
  }();
  return all;
}

KernelCache::KernelCache(std::shared_ptr<const Toolchain> toolchain, Driver* driver,
                         std::atomic<std::int64_t>& compiled, std::filesystem::path dump)
    : toolchain_(std::move(toolchain)), driver_(driver), compiled_(compiled), dump_(std::move(dump)) {}

void KernelCache::prepare(std::span<const Kernel* const> kernels) {
  struct Job {
    const Kernel* kernel;
    Entry* entry;
    std::size_t text_bytes;
  };
  std::vector<Job> distinct;
  std::set<const Entry*> seen;
  for (const Kernel* kernel : kernels) {
    Entry& its_entry = entry(*kernel);
    if (seen.insert(&its_entry).second) distinct.push_back({kernel, &its_entry, text_bytes_of(*kernel)});
  }
  // Those with the most text take longest. They go first, so that the threads end together.
  std::ranges::stable_sort(distinct, std::greater(), &Job::text_bytes);
  parallel_for(std::ssize(distinct), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      poll_interrupt();
      build_once(*distinct[i].kernel, *distinct[i].entry);
    }
  });
}

const Function* KernelCache::function(const Kernel& kernel) {
  Entry& its_entry = entry(kernel);
  build_once(kernel, its_entry);
  if (!its_entry.failure.empty()) throw InternalError(its_entry.failure);
  return its_entry.function.get();
}

void KernelCache::choose(std::span<const Kernel* const> kernels) {
  for (const Kernel* kernel : kernels) {
    const Entry& built = entry(*kernel);
    const std::lock_guard lock(mutex_);
    if (built.failure.empty()) codes_.try_emplace(built.key, built.code);
  }
}

std::map<std::string, std::string> KernelCache::codes() {
  const std::lock_guard lock(mutex_);
  return codes_;
}

void KernelCache::keep_code(const std::string& key, std::string code) {
  const std::lock_guard lock(mutex_);
  codes_[key] = std::move(code);
}

std::optional<std::string> KernelCache::kept_code(const std::string& key) {
  const std::lock_guard lock(mutex_);
  const auto found = codes_.find(key);
  return found != codes_.end() ? std::optional(found->second) : std::nullopt;
}

KernelCache::Entry& KernelCache::entry(const Kernel& kernel) {
  const std::string key = kernel.name + digest(kernel.source);
  const std::lock_guard lock(mutex_);
  return entries_[key];
}

void KernelCache::build_once(const Kernel& kernel, Entry& entry) {
  std::call_once(entry.once, [&] {
    try {
      build(kernel, entry);
    } catch (const InternalError& error) {
      entry.failure = text("the kernel {} did not build: {}", kernel.name, error.what());
    }
  });
}

void KernelCache::build(const Kernel& kernel, Entry& entry) {
  const std::string symbol = symbol_of(kernel);
  const std::string source = text("#define ingot_kernel {}\n{}", symbol, kernel.source);
  const std::vector<EmbeddedHeader> headers = headers_of(source);
  std::string ingredients = toolchain_->chip().architecture + digest(source);
  for (const EmbeddedHeader& header : headers) ingredients += digest(header.text);
  const std::string key = digest(ingredients);

  const std::string dumped = (dump_ / text("{}-{}", symbol, key.substr(0, 8))).string();
  if (!dump_.empty()) {
    write_file(dumped + ".cu", source);
    write_file(dumped + ".json",
               text(R"({{"threads": {}, "shared_bytes": {}}})", kernel.threads, kernel.shared_bytes));
    for (const EmbeddedHeader& header : headers) write_file(dump_ / header.name, header.text);
  }
  std::optional<std::string> code = kept_code(key);
  const std::string disk_key = code ? "" : digest(toolchain_->identity() + key);
  if (!code) code = read_cache("kernels", disk_key);
  if (!code) {
    const auto start = std::chrono::steady_clock::now();
    code = toolchain_->compile(source, headers);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    log_at(LogLevel::debug, "compiled {}-{} in {:.2f} s", symbol, key.substr(0, 8), taken.count());
    ++compiled_;
    write_cache("kernels", disk_key, *code);
  }
  if (!dump_.empty()) write_file(dumped + toolchain_->code_extension(), *code);
  if (driver_ != nullptr) entry.function = driver_->load(*code, symbol);
  entry.key = key;
  entry.code = *std::move(code);
}

}  // namespace ingot::gpu
