#include "targets/sim/sim_target.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/gpu_target.h"
#include "targets/sim/sm.h"

namespace ingot {
namespace sim {
namespace {

/// The stream that library calls are captured on, and what this thread has queued on it.
constexpr Stream captured_stream = ~Stream{0};
thread_local std::vector<std::function<void()>> captured;

/// Does the work at once, unless it is being captured.
void queue_on(Stream stream, std::function<void()> work) {
  if (stream == captured_stream) return captured.push_back(std::move(work));
  work();
}

/// Keeps its own copy of each kernel's arguments, as a real graph does, and runs its nodes in any order that
/// their dependencies allow.
class SimGraph final : public gpu::GraphCapture {
 public:
  explicit SimGraph(gpu::Driver& driver) : driver_(driver) {}

  void add_kernel(const gpu::KernelStart& kernel, std::span<const int> after, bool dependent) override {
    add_call([&](Stream stream) { driver_.launch(kernel, stream, dependent); }, after);
  }

  void add_call(const std::function<void(Stream)>& call, std::span<const int> after) override {
    for (const int earlier : after) nodes_.at(earlier).followers.push_back(static_cast<int>(nodes_.size()));
    nodes_.push_back({capture(call), static_cast<int>(after.size())});
  }

  void finish() override {}

  void update(int node, const gpu::KernelStart& kernel) override {
    nodes_.at(node).work = capture([&](Stream stream) { driver_.launch(kernel, stream, false); });
  }

  void launch(Stream /*stream*/) override {
    std::vector<int> waits;
    std::vector<int> ready;
    for (const Node& node : nodes_) {
      if (node.waits == 0) ready.push_back(static_cast<int>(waits.size()));
      waits.push_back(node.waits);
    }
    while (!ready.empty()) {
      random_ = hash_combine(random_, 0x5bd1e995);
      std::swap(ready[random_ % ready.size()], ready.back());
      const Node& node = nodes_[ready.back()];
      ready.pop_back();
      for (const auto& work : node.work) work();
      for (const int follower : node.followers) {
        if (--waits[follower] == 0) ready.push_back(follower);
      }
    }
  }

 private:
  struct Node {
    std::vector<std::function<void()>> work;
    int waits = 0;
    std::vector<int> followers;
  };

  static std::vector<std::function<void()>> capture(const std::function<void(Stream)>& call) {
    captured.clear();
    call(captured_stream);
    return std::move(captured);
  }

  gpu::Driver& driver_;
  std::vector<Node> nodes_;
  std::uint64_t random_ = 0;
};

/// Work is done as soon as it is queued.
class SimEvent final : public gpu::Event {
 public:
  void record(Stream /*stream*/) override {}
  bool is_passed() override { return true; }
  void wait() override {}
  void precede(Stream /*stream*/) override {}
};

class SimDriver final : public gpu::Driver {
 public:
  explicit SimDriver(const gpu::Chip& chip) : toolchain_(make_host_toolchain(chip)) {}

  std::string platform() const override { return "sim"; }
  int ordinal() const override { return 0; }
  std::string device_name() const override {
    return text("simulated GPU with waves of {}", chip().wave_size);
  }
  const gpu::Chip& chip() const override { return toolchain_->chip(); }
  std::int64_t cache_bytes() const override { return 64 << 10; }
  std::shared_ptr<const gpu::Toolchain> toolchain() override { return toolchain_; }

  /// Aligned only as far as kernels may assume, which leaves the least room between a buffer and its guard
  /// pages.
  void* allocate(std::int64_t bytes, Memory /*memory*/) override {
    return device_memory().allocate(bytes, 16);
  }
  void release(void* data, Memory /*memory*/) noexcept override { device_memory().release(data); }

  void copy(const void* from, void* to, std::int64_t bytes, gpu::CopyDirection direction,
            Stream stream) override {
    queue_on(stream, [=] {
      if (direction != gpu::CopyDirection::to_device) device_memory().check_range(from, bytes);
      if (direction != gpu::CopyDirection::to_host) device_memory().check_range(to, bytes);
      std::memcpy(to, from, bytes);
    });
  }

  void fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) override {
    queue_on(stream, [=] {
      device_memory().check_range(data, bytes);
      std::memset(data, value, bytes);
    });
  }

  Stream create_stream() override { return ++streams_; }
  Stream create_ordered_stream() override { return ++streams_; }
  void destroy_stream(Stream /*stream*/) noexcept override {}
  void synchronize(Stream /*stream*/) override {}
  bool drain() noexcept override { return true; }
  std::unique_ptr<gpu::Event> create_event() override { return std::make_unique<SimEvent>(); }
  void call_on_host(Stream stream, void (*function)(void*), void* argument) override {
    queue_on(stream, [=] { function(argument); });
  }

  double time(Stream /*stream*/, const std::function<void()>& queue) override {
    const auto start = std::chrono::steady_clock::now();
    queue();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  std::unique_ptr<gpu::Function> load(const std::string& code, const std::string& symbol) override {
    return std::make_unique<HostFunction>(code, symbol, machine());
  }

  /// Each launch gets another order of threads, so a result that depends on it does not repeat.
  void launch(const gpu::KernelStart& kernel, Stream stream, bool /*dependent*/) override {
    queue_on(stream, [this, kernel] { run_grid(kernel, chip().wave_size, ++launches_); });
  }

  std::unique_ptr<gpu::GraphCapture> begin_graph_capture() override {
    return std::make_unique<SimGraph>(*this);
  }

  void begin_range(const char* name) override {
    log_at(LogLevel::debug, "range: {}", std::string_view(name));
  }

 private:
  std::shared_ptr<const gpu::Toolchain> toolchain_;
  std::atomic<Stream> streams_ = 0;
  std::atomic<std::uint64_t> launches_ = 0;
};

}  // namespace
}  // namespace sim

std::unique_ptr<Target> make_sim_target(const Options& options, Counters& counters) {
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<gpu::GpuDevice>> devices;
  const gpu::Chip chip = sim::simulated_chip(options.target == "sim" ? "32" : options.target.substr(4));
  if (options.device != 0)
    fail<DeviceError>("there is no simulated device {}: the only one is 0", options.device);
  const std::lock_guard lock(mutex);
  std::shared_ptr<gpu::GpuDevice>& device = devices[chip.architecture];
  if (!device) device = std::make_shared<gpu::GpuDevice>(std::make_shared<sim::SimDriver>(chip));
  return std::make_unique<gpu::GpuTarget>(device, options, counters);
}

}  // namespace ingot
