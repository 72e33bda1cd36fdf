#include "targets/cpu/kernel.h"

#include <cstring>

#include "base/hash.h"
#include "weights/spool.h"

namespace ingot::cpu {

Tensor WeightCache::share(const Tensor& weights) {
  if (spool_ticket(weights) != 0)
    return weights;  // It has one copy already, and reading it would take memory.
  const auto bytes = static_cast<std::size_t>(weights.bytes());
  const std::string key = digest({weights.data_as<char>(), bytes}) + to_string(weights);
  const std::lock_guard lock(mutex_);
  auto& [owner, data] = by_digest_[key];
  if (const std::shared_ptr<void> alive = owner.lock();
      alive && std::memcmp(data, weights.data(), bytes) == 0) {
    return {weights.dtype(), weights.shape(), {}, data, alive};
  }
  owner = weights.owner();
  data = weights.data();
  return weights;
}

bool Workshop::is_known(const View& view) const {
  return schedule.is_constant(view) && is_static(view.shape) && is_static(view.strides) &&
         view.offset.is_constant();
}

Tensor Workshop::take(const View& view) {
  taken.push_back(view.buffer);
  return schedule.constant(view);
}

View Workshop::add_temporary(Step& step, const TensorType& type) {
  View view = schedule.add_scratch(type, row_major_order(type.rank()));
  step.temporaries.push_back(view.buffer);
  return view;
}

}  // namespace ingot::cpu
