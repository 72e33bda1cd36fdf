#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace ingot::sim {

/// The byte that memory holds until it is written: a NaN in the float types, and -1 as an index.
constexpr std::uint8_t poison = 0xff;

/// Memory in which a mistake shows. Each block is poisoned and ends, within its alignment, at pages that
/// cannot be touched; and a released block cannot be touched for long after. Safe from many threads.
class GuardedMemory {
 public:
  /// Null if there is too little.
  void* allocate(std::int64_t bytes, std::int64_t alignment);
  void release(void* data);

  /// Throws a DeviceError unless the range lies in one live block.
  void check_range(const void* data, std::int64_t bytes) const;
  /// Where something has been written just outside a block, where its pages still reach, since the last call.
  /// Empty if nowhere.
  std::string take_damage();
  /// Where an address lies: "4 bytes past the end of a buffer of 256 bytes".
  std::string locate(const void* address) const;

 private:
  struct Block {
    std::int64_t mapped_bytes;
    char* data;
    std::int64_t bytes;
    bool is_released = false;
  };
  using Blocks = std::map<const char*, Block>;

  Blocks::const_iterator find(const void* address) const;
  void inspect_margins(const char* mapping, const Block& block);

  mutable std::recursive_mutex mutex_;
  /// By the start of the mapping, guard pages included.
  Blocks blocks_;
  std::map<const char*, const Block*> live_;
  std::deque<const char*> released_;
  std::string damage_;
};

}  // namespace ingot::sim
