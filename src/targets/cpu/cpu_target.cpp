#include "targets/cpu/cpu_target.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <utility>

#include "base/check.h"
#include "base/files.h"
#include "base/interrupt.h"
#include "base/lru_cache.h"
#include "base/team.h"
#include "ir/matmul.h"
#include "schedule/blocked.h"
#include "schedule/packing.h"
#include "targets/cpu/kernel.h"
#include "targets/cpu/loops/embedding_bag.h"
#include "targets/cpu/matrix/recurrent.h"
#include "targets/cpu/peaks.h"
#include "targets/cpu/vendor/onednn_api.h"

namespace ingot::cpu {
namespace {

/// Scratch memory, with one arena for each run in progress.
class Arenas {
 public:
  /// The arena returns here when the pointer is dropped.
  std::shared_ptr<Tensor> borrow(std::int64_t bytes) {
    std::unique_lock lock(mutex_);
    if (idle_.empty()) idle_.emplace_back();
    std::shared_ptr<Tensor> arena(new Tensor(std::move(idle_.back())), [this](Tensor* used) {
      const std::lock_guard guard(mutex_);
      idle_.push_back(std::move(*std::unique_ptr<Tensor>(used)));
    });
    idle_.pop_back();
    lock.unlock();
    if (arena->elements() < bytes) {
      *arena = {};
      *arena = Tensor::empty(DType::u8, {bytes});
    }
    return arena;
  }

 private:
  std::mutex mutex_;
  std::vector<Tensor> idle_;
};

/// What the executables of one target share.
struct Resources {
  const Options& options;
  Counters& counters;
  const Routines& routines;
  Arenas arenas;
};

bool allows(const Options& options, KernelFamily family) {
  return options.kernels.empty() || std::ranges::count(options.kernels, family) > 0;
}

bool allows_only_vendor(const Options& options) {
  return !allows(options, KernelFamily::portable) && !allows(options, KernelFamily::native);
}

std::unique_ptr<Kernel> make_kernel(Workshop& shop, Step& step, const Options& options, bool& calls_vendor) {
  if (!step.op) return make_loop(shop, step.fused);
  if (blocked::takes(*step.op)) return make_triangles(shop, step);
  if (allows(options, KernelFamily::vendor)) {
    if (auto kernel = make_onednn(shop, step, allows_only_vendor(options))) {
      calls_vendor = true;
      return kernel;
    }
  }
  if (allows(options, KernelFamily::native)) {
    if (auto kernel = make_winograd(shop, step)) return kernel;
  }
  if (is_matmul(*step.op)) return make_matmul(shop, step);
  if (std::holds_alternative<op::Conv>(*step.op))
    return make_conv(shop, step, allows(options, KernelFamily::native));
  if (std::holds_alternative<op::Pool>(*step.op)) return make_channelwise(shop, step);
  if (std::holds_alternative<op::Attention>(*step.op)) return make_attention(shop, step);
  if (std::holds_alternative<op::PagedAttention>(*step.op)) return make_paged_attention(shop, step);
  if (std::holds_alternative<op::EmbeddingBag>(*step.op)) return make_embedding_bag(shop, step);
  if (std::holds_alternative<op::Recurrent>(*step.op)) return make_recurrent(shop, step);
  return make_ordered(shop, step);
}

void raise_to(std::atomic<std::int64_t>& counter, std::int64_t value) {
  for (std::int64_t seen = counter; seen < value && !counter.compare_exchange_weak(seen, value);) {
  }
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(Schedule schedule, std::shared_ptr<Resources> resources)
      : schedule_(std::move(schedule)), resources_(std::move(resources)) {
    std::vector<int> readers(schedule_.buffers.size());
    for (const Step& step : schedule_.steps) {
      for (const View* view : reads_of(step)) ++readers[view->buffer];
    }
    Workshop shop{schedule_, resources_->routines};
    for (Step& step : schedule_.steps) {
      kernels_.push_back(make_kernel(shop, step, resources_->options, calls_vendor_));
      for (const int buffer : std::exchange(shop.taken, {})) {
        if (--readers[buffer] == 0) schedule_.buffers[buffer].value = {};
      }
    }
    constants_.resize(readers.size());
    for (std::size_t i = 0; i < readers.size(); ++i) {
      const Weight value = std::exchange(schedule_.buffers[i].value, {});
      if (value.defined() && readers[i] > 0) constants_[i] = resident(value);
    }
  }

  void run(const Call& call) override {
    std::shared_ptr<Tensor> arena;
    const Frame frame = start(call, arena);
    const auto run_step = [&](std::size_t number) {
      poll_interrupt();
      kernels_[number]->run(frame);
    };
    if (!calls_vendor_) return run_with_team(kernels_.size(), run_step);
    for (std::size_t number = 0; number < kernels_.size(); ++number) run_step(number);
  }

  std::vector<StepProfile> profile(const Call& call) override {
    std::shared_ptr<Tensor> arena;
    const Frame frame = start(call, arena);
    const std::vector<std::vector<int>> sources = step_sources(schedule_);
    const auto packing = packing_for(call.bindings);
    std::vector<StepProfile> profiles;
    for (std::size_t i = 0; i < kernels_.size(); ++i) {
      const Work work = work_of(schedule_.steps[i], call.bindings);
      profiles.push_back({schedule_.steps[i].name,
                          text("{}: {}", kernels_[i]->name(), describe(schedule_.steps[i])),
                          std::numeric_limits<double>::infinity(), work.flops, work.bytes,
                          roofline_milliseconds(schedule_.steps[i], work, resources_->routines), sources[i],
                          packing->live_by_step[i]});
    }
    // The steps run in order, so that each finds the caches as it would in a real run.
    constexpr int rounds = 3;
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t i = 0; i < kernels_.size(); ++i) {
        const auto begin = std::chrono::steady_clock::now();
        kernels_[i]->run(frame);
        const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - begin;
        profiles[i].milliseconds = std::min(profiles[i].milliseconds, taken.count());
      }
    }
    return profiles;
  }

 private:
  std::shared_ptr<const Packing> packing_for(Bindings bindings) {
    Extents sizes(bindings.begin(), bindings.end());
    const std::lock_guard lock(mutex_);
    if (const auto* known = packings_.find(sizes)) return *known;
    const auto packing = std::make_shared<const Packing>(pack_scratch(schedule_, bindings));
    raise_to(resources_->counters.scratch_bytes, packing->bytes);
    raise_to(resources_->counters.live_bytes, packing->live_bytes);
    return packings_.emplace(std::move(sizes), packing);
  }

  Frame start(const Call& call, std::shared_ptr<Tensor>& arena) {
    const auto packing = packing_for(call.bindings);
    arena = resources_->arenas.borrow(packing->bytes);
    resources_->counters.launches += std::ssize(kernels_);
    Frame frame{std::vector<void*>(schedule_.buffers.size()), call.bindings, call.run.value_or(runs_++),
                call.alarms};
    for (std::size_t i = 0; i < frame.buffers.size(); ++i) {
      const Buffer& buffer = schedule_.buffers[i];
      switch (buffer.kind) {
        case Buffer::Kind::input: frame.buffers[i] = call.inputs[buffer.port].data(); break;
        case Buffer::Kind::output: frame.buffers[i] = call.outputs[buffer.port].data(); break;
        case Buffer::Kind::constant: frame.buffers[i] = constants_[i].data(); break;
        default:
          if (packing->offsets[i] >= 0) frame.buffers[i] = arena->data_as<std::byte>() + packing->offsets[i];
      }
    }
    return frame;
  }

  Schedule schedule_;
  std::shared_ptr<Resources> resources_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  /// oneDNN opens parallel regions of its own.
  bool calls_vendor_ = false;
  /// By buffer number, for those that kernels read as they are.
  std::vector<Tensor> constants_;
  std::atomic<std::uint64_t> runs_ = 0;
  std::mutex mutex_;
  LruCache<Extents, std::shared_ptr<const Packing>> packings_{1024};
};

class CpuTarget final : public Target {
 public:
  CpuTarget(const Options& options, Counters& counters, const Routines& routines)
      : resources_(new Resources{options, counters, routines}) {}

  std::string name() const override { return "cpu"; }

  std::string description() const override {
    std::ifstream info("/proc/cpuinfo");
    std::string line;
    while (std::getline(info, line) && !line.starts_with("model name")) {
    }
    return text("{} ({})", info ? line.substr(line.find(':') + 2) : "CPU", resources_->routines.name);
  }

  std::optional<OptimizeGoals> goals() const override { return OptimizeGoals{}; }

  bool takes_recurrent(const op::Recurrent& /*layer*/, const TensorType& state) const override {
    return state.dtype == DType::f32 || state.dtype == DType::f16 || state.dtype == DType::bf16;
  }

  std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) override {
    Schedule schedule = make_schedule(*graph);
    // Each weight can then be freed as soon as it has been packed.
    graph.reset();
    const std::filesystem::path& dump = resources_->options.dump;
    if (!dump.empty()) write_file(dump / text("schedule-{}.txt", schedules_dumped_++), to_string(schedule));
    std::int64_t weight_bytes = 0;
    for (const Buffer& buffer : schedule.buffers)
      weight_bytes += buffer.value.defined() ? buffer.value.bytes() : 0;
    auto executable = std::make_unique<CpuExecutable>(std::move(schedule), resources_);
    // The heap would keep the room in which the weights were joined and cast on their way to being packed.
    constexpr std::int64_t worth_trimming = 16 << 20;
    if (weight_bytes >= worth_trimming) malloc_trim(0);
    return executable;
  }

 private:
  std::shared_ptr<Resources> resources_;
  std::atomic<int> schedules_dumped_ = 0;
};

}  // namespace

std::unique_ptr<Target> make_target(const Options& options, Counters& counters, const Routines& routines) {
  if (allows_only_vendor(options) && onednn::api() == nullptr) {
    fail<DeviceError>(
        "the vendor's kernels need oneDNN 3, but libdnnl.so.3 was not found: install it with "
        "'pip install onednn-cpu-gomp', or allow the portable kernels");
  }
  return std::make_unique<CpuTarget>(options, counters, routines);
}

}  // namespace ingot::cpu

std::unique_ptr<ingot::Target> ingot::make_cpu_target(const Options& options, Counters& counters) {
  return cpu::make_target(options, counters, cpu::fastest_routines());
}
