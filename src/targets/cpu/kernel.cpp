#include "targets/cpu/kernel.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "base/check.h"
#include "weights/recipe.h"
#include "weights/spool.h"
#include "weights/weight_store.h"

namespace ingot::cpu {
namespace {

template <class Make>
Tensor found_or_made(const Weight& weight, Make make) {
  const std::string key = weight.key();
  std::shared_ptr<void> memory = WeightStore::of_host().find(key);
  if (!memory) {
    const Tensor made = make();
    memory = WeightStore::of_host().add(key, {made.owner(), made.data()});
  }
  return {weight.dtype(), weight.shape(), {}, memory.get(), memory};
}

}  // namespace

Tensor resident(const Weight& weight) {
  const Tensor& source = weight.recipe()->source;
  if (weight.is_dense() && spool_ticket(source) != 0) return weight.make();
  return found_or_made(weight, [&] {
    Tensor elements = weight.make();
    if (weight.is_dense() && !source.defined()) return elements;
    // Any other source may be the caller's memory, and lie at any address.
    Tensor own = Tensor::empty(weight.dtype(), weight.shape());
    copy(elements, own);
    return own;
  });
}

Tensor resident(const Tensor& made) {
  return found_or_made(made, [&] { return made; });
}

Tensor room_for_weight(DType dtype, const Extents& shape) {
  constexpr std::int64_t chunk_bytes = 64 << 20;
  static const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t bytes =
      round_up(product(to_shape(shape)).sample() * static_cast<std::int64_t>(size_of(dtype)), page);
  if (bytes < 16 * page || bytes > chunk_bytes / 8) return Tensor::empty(dtype, shape);

  static std::mutex mutex;
  static std::weak_ptr<void> newest;
  static std::int64_t used = 0;
  const std::lock_guard lock(mutex);
  std::shared_ptr<void> chunk = newest.lock();
  if (!chunk || used + bytes > chunk_bytes) {
    newest = chunk = Tensor::empty(DType::u8, {chunk_bytes}).owner();
    used = 0;
  }
  void* data = static_cast<std::byte*>(chunk.get()) + used;
  used += bytes;
  // A piece's memory returns to the system at once, though its neighbours keep the addresses.
  return {
      dtype, shape, {}, data, {data, [chunk, bytes](void* piece) { madvise(piece, bytes, MADV_DONTNEED); }}};
}

bool Workshop::is_known(const View& view) const {
  return schedule.is_constant(view) && is_static(view.shape) && is_static(view.strides) &&
         view.offset.is_constant();
}

Weight Workshop::take(const View& view) {
  taken.push_back(view.buffer);
  return schedule.weight(view);
}

View Workshop::add_temporary(Step& step, const TensorType& type) {
  View view = schedule.add_scratch(type, row_major_order(type.rank()));
  step.temporaries.push_back(view.buffer);
  return view;
}

}  // namespace ingot::cpu
