#include "targets/sim/guarded_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/check.h"

namespace ingot::sim {
namespace {

constexpr std::int64_t guard_bytes = 1 << 20;
/// The simulated device refuses more than this at once.
constexpr std::int64_t largest_block = std::int64_t{8} << 30;
/// How many released blocks stay out of use.
constexpr std::size_t quarantine_length = 4096;
constexpr std::int64_t checked_front_margin = 64;

void* map_untouchable(void* place, std::int64_t bytes) {
  return mmap(place, bytes, PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place != nullptr ? MAP_FIXED : 0), -1, 0);
}

}  // namespace

void* GuardedMemory::allocate(std::int64_t bytes, std::int64_t alignment) {
  if (bytes > largest_block) return nullptr;
  const std::int64_t padded = round_up(bytes, alignment);
  const std::int64_t open_bytes = round_up(padded, sysconf(_SC_PAGESIZE));
  const std::int64_t mapped_bytes = open_bytes + 2 * guard_bytes;
  void* mapping = map_untouchable(nullptr, mapped_bytes);
  if (mapping == MAP_FAILED) return nullptr;
  char* open = static_cast<char*>(mapping) + guard_bytes;
  if (mprotect(open, open_bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, mapped_bytes);
    return nullptr;
  }
  std::memset(open, poison, open_bytes);
  const std::lock_guard lock(mutex_);
  const auto block =
      blocks_.emplace(static_cast<char*>(mapping), Block{mapped_bytes, open + open_bytes - padded, bytes})
          .first;
  live_[block->first] = &block->second;
  return block->second.data;
}

void GuardedMemory::release(void* data) {
  const std::lock_guard lock(mutex_);
  const char* mapping = find(data)->first;
  Block& block = blocks_.at(mapping);
  inspect_margins(mapping, block);
  block.is_released = true;
  live_.erase(mapping);
  map_untouchable(const_cast<char*>(mapping), block.mapped_bytes);
  released_.push_back(mapping);
  if (released_.size() > quarantine_length) {
    const auto oldest = blocks_.extract(released_.front());
    munmap(const_cast<char*>(oldest.key()), oldest.mapped().mapped_bytes);
    released_.pop_front();
  }
}

GuardedMemory::Blocks::const_iterator GuardedMemory::find(const void* address) const {
  const auto* byte = static_cast<const char*>(address);
  auto found = blocks_.upper_bound(byte);
  if (found == blocks_.begin()) return blocks_.end();
  --found;
  return byte < found->first + found->second.mapped_bytes ? found : blocks_.end();
}

void GuardedMemory::check_range(const void* data, std::int64_t bytes) const {
  const std::lock_guard lock(mutex_);
  const auto* first = static_cast<const char*>(data);
  const auto found = find(first);
  if (found == blocks_.end() || found->second.is_released || first < found->second.data) {
    fail<DeviceError>("a transfer starts {}", locate(first));
  }
  if (first + bytes > found->second.data + found->second.bytes)
    fail<DeviceError>("a transfer ends {}", locate(first + bytes - 1));
}

void GuardedMemory::inspect_margins(const char* mapping, const Block& block) {
  const auto inspect = [&](char* begin, const char* end) {
    for (char* byte = begin; byte < end; ++byte) {
      if (static_cast<std::uint8_t>(*byte) == poison) continue;
      if (damage_.empty()) damage_ = locate(byte);
      *byte = static_cast<char>(poison);
    }
  };
  inspect(block.data - std::min(checked_front_margin, block.data - (mapping + guard_bytes)), block.data);
  inspect(block.data + block.bytes, mapping + block.mapped_bytes - guard_bytes);
}

std::string GuardedMemory::take_damage() {
  const std::lock_guard lock(mutex_);
  for (const auto& [mapping, block] : live_) inspect_margins(mapping, *block);
  return std::exchange(damage_, {});
}

std::string GuardedMemory::locate(const void* address) const {
  const std::lock_guard lock(mutex_);
  const auto found = find(address);
  if (found == blocks_.end())
    return text("at {:#x}, outside every buffer", reinterpret_cast<std::uintptr_t>(address));
  const Block& block = found->second;
  const std::int64_t offset = static_cast<const char*>(address) - block.data;
  const std::string buffer =
      text("a {}buffer of {} bytes", block.is_released ? "released " : "", block.bytes);
  if (offset < 0) return text("{} bytes before {}", -offset, buffer);
  if (offset >= block.bytes) return text("{} bytes past the end of {}", offset - block.bytes, buffer);
  return text("at byte {} of {}", offset, buffer);
}

}  // namespace ingot::sim
