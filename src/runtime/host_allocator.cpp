#include "runtime/host_allocator.h"

#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/check.h"

namespace ingot::runtime {
namespace {

/// The heap reuses anything smaller by itself.
constexpr std::int64_t smallest_block = 128 << 10;
constexpr std::int64_t most_idle_bytes = 256 << 20;

}  // namespace

/// The idle blocks.
class CachingHostAllocator::Shelf {
 public:
  /// A block of exactly this size. If there is none, frees the others and gives an undefined tensor.
  Tensor take(std::int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (auto found = blocks_.extract(bytes)) {
      bytes_ -= bytes;
      return std::move(found.mapped());
    }
    blocks_.clear();
    bytes_ = 0;
    return {};
  }

  void put(Tensor block) {
    const std::int64_t bytes = block.bytes();
    const std::lock_guard lock(mutex_);
    if (bytes_ + bytes > most_idle_bytes) return;
    bytes_ += bytes;
    blocks_.emplace(bytes, std::move(block));
  }

 private:
  std::mutex mutex_;
  std::unordered_multimap<std::int64_t, Tensor> blocks_;
  std::int64_t bytes_ = 0;
};

CachingHostAllocator::CachingHostAllocator() : shelf_(std::make_shared<Shelf>()) {}

Tensor CachingHostAllocator::allocate(DType dtype, Extents shape) const {
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t size : shape) bytes = checked_mul(bytes, size);
  if (bytes < smallest_block) return Tensor::empty(dtype, std::move(shape));
  Tensor block = shelf_->take(bytes);
  if (!block.defined()) block = Tensor::empty(DType::u8, {bytes});
  void* data = block.data();
  auto give_back = [block = std::move(block), home = std::weak_ptr(shelf_)](void*) mutable {
    Tensor idle = std::exchange(block, {});
    if (const auto shelf = home.lock()) shelf->put(std::move(idle));
  };
  return {dtype, std::move(shape), {}, data, {data, std::move(give_back)}};
}

}  // namespace ingot::runtime
