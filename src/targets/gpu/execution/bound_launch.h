#pragma once

#include "targets/gpu/codegen/kernel_cache.h"
#include "targets/gpu/device/driver.h"

namespace ingot::gpu {

/// The host's picture of RunState in kernels/platform.cuh.
struct RunState {
  std::uint64_t run = 0;
  int* fault = nullptr;
  int words_per_slot = 0;
  std::uint8_t slot = 0;
};

/// A launch whose kernel, if it is one, has been built.
struct ReadyLaunch {
  Launch launch;
  const Function* function = nullptr;
  /// The number that the kernel's first fault is reported by.
  int first_fault = 1;

  const Kernel* kernel() const { return std::get_if<Kernel>(&launch); }
  /// The buffers that it names, perhaps more than once.
  std::vector<int> buffers() const;
};

/// Appends the kernels among `launches`.
void collect_kernels(const std::vector<Launch>& launches, std::vector<const Kernel*>& kernels);

/// Throws if a kernel does not build.
std::vector<ReadyLaunch> make_ready(std::vector<Launch> launches, KernelCache& cache);

/// Where and at what sizes launches run.
struct Placement {
  std::vector<std::uintptr_t> addresses;
  std::vector<std::int64_t> bindings;
  /// The device address of a RunState.
  std::uintptr_t state = 0;
};

/// A launch with its arguments worked out. What it is made from must outlive it.
class BoundLaunch {
 public:
  BoundLaunch(const ReadyLaunch& ready, const Placement& placement);

  bool is_kernel() const { return ready_->kernel() != nullptr; }
  const KernelStart& kernel_start() const { return start_; }

  /// Takes up the placement's new address for one buffer.
  void follow(int buffer);
  /// Takes up the placement's new sizes and addresses. Returns whether the launch has changed.
  bool resize();
  void launch(Driver& driver, Stream stream, bool dependent) const;
  void capture(GraphCapture& graph, std::span<const int> after, bool dependent) const;

 private:
  void set_word(std::size_t position, std::uint64_t value);
  /// A negative number stands for every buffer.
  void write_addresses(int buffer);

  const ReadyLaunch* ready_;
  const Placement* placement_;
  KernelStart start_;
};

/// Whether `launch` may start while `previous` finishes, on a chip where that can be.
inline bool may_overlap(const BoundLaunch& previous, const BoundLaunch& launch) {
  return previous.is_kernel() && launch.is_kernel();
}

/// The microseconds that the device takes over the launches when they are replayed one after another: the
/// least of a few tries. `prepare` is queued before each try, and not timed.
double time_in_order(Driver& driver, std::span<const BoundLaunch> launches, Stream stream, bool pdl,
                     const std::function<void()>& prepare);

}  // namespace ingot::gpu
