#include "targets/gpu/tuning/prefetches.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <variant>

namespace ingot::gpu {

void prefetch_later_weights(const Schedule& schedule, std::span<StepPlan> plans) {
  // Smaller constants are biases and gains. Much more would push the activations out of the cache.
  constexpr std::int64_t fewest_bytes = 32 << 10;
  constexpr std::int64_t most_bytes = 8 << 20;
  Kernel* free = nullptr;
  for (StepPlan& plan : plans) {
    for (ReadyLaunch& launch : plan.launches) {
      int largest = -1;
      std::int64_t bytes = fewest_bytes;
      for (const int number : launch.buffers()) {
        const Buffer& buffer = schedule.buffers[number];
        if (buffer.kind != Buffer::Kind::constant || buffer.bytes.sample() < bytes) continue;
        largest = number;
        bytes = buffer.bytes.sample();
      }
      if (largest >= 0 && free != nullptr) {
        free->pointers[free->prefetch_pointer] = {largest, 0};
        free->sizes[free->prefetch_size] = [size = std::min(bytes, most_bytes)](Bindings) { return size; };
        free = nullptr;
      }
      if (auto* kernel = std::get_if<Kernel>(&launch.launch); kernel != nullptr && kernel->prefetch_size >= 0)
        free = kernel;
    }
  }
}

}  // namespace ingot::gpu
