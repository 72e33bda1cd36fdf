#include "api/targets.h"

#include <map>
#include <mutex>

#include "base/check.h"
#include "base/log.h"
#include "ingot/device.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cuda/cuda_target.h"
#include "targets/gpu/settings.h"
#include "targets/hip/hip_target.h"
#include "targets/ref/ref_target.h"
#include "targets/sim/sim_target.h"

namespace ingot {
namespace {

struct GpuPlatform {
  const char* name;
  int (*count_devices)();
  void (*require_device)(int ordinal);
};

constexpr GpuPlatform gpu_platforms[] = {{"cuda", count_cuda_devices, require_cuda_device},
                                         {"hip", count_hip_devices, require_hip_device}};

/// GPU number `device` of the first platform that can use it. For 0, which is also what names none, any GPU
/// will do, and so will the CPU. Another number that fits none of the machine's GPUs is a DeviceError.
DeviceId search_for_place(int device) {
  std::vector<std::string> refusals;
  for (const GpuPlatform& platform : gpu_platforms) {
    int end = count_devices(platform.name);
    if (device != 0 && end > 0) end = device + 1;
    for (int ordinal = device; ordinal < end; ++ordinal) {
      try {
        platform.require_device(ordinal);
        if (!refusals.empty()) log_at(LogLevel::info, "other GPUs are passed over: {}", join(refusals, "; "));
        return {platform.name, ordinal};
      } catch (const DeviceError& error) {
        refusals.push_back(text("{}:{}: {}", platform.name, ordinal, error.what()));
      }
    }
  }
  if (refusals.empty()) return {"cpu"};
  if (device != 0) fail<DeviceError>("device {} cannot be used: {}", device, join(refusals, "; "));
  log_at(LogLevel::warning, "no GPU is used: {}", join(refusals, "; "));
  return {"cpu"};
}

DeviceId automatic_place(int device) {
  static std::mutex mutex;
  static std::map<int, DeviceId> found;
  const std::lock_guard lock(mutex);
  if (!found.contains(device)) found.emplace(device, search_for_place(device));
  return found.at(device);
}

}  // namespace

std::string resolved_target(const std::string& name) {
  return name != "auto" ? name : automatic_place(0).target;
}

DeviceId automatic_device() { return automatic_place(0); }

int count_devices(const std::string& target) {
  for (const GpuPlatform& platform : gpu_platforms) {
    if (platform.name != target) continue;
    try {
      return platform.count_devices();
    } catch (const DeviceError& error) {
      log_at(LogLevel::debug, "no GPU of '{}' is used: {}", target, error.what());
      return 0;
    }
  }
  fail<OptionError>("target is '{}', but only cuda and hip have GPUs to count", target);
}

std::unique_ptr<Target> open_target(const Options& options, Counters& counters) {
  if (options.target == "auto") {
    const DeviceId place = automatic_place(options.device);
    if (place.target == "cpu") return make_cpu_target(options, counters);
    Options placed = options;  // A GPU's target keeps a copy.
    placed.target = place.target;
    placed.device = place.ordinal;
    return open_target(placed, counters);
  }
  const std::string& name = options.target;
  if (name == "ref") return make_ref_target(counters);
  if (name == "cuda" || name.starts_with("cuda:")) return make_cuda_target(options, counters);
  if (name == "hip" || name.starts_with("hip:")) return make_hip_target(options, counters);
#ifdef INGOT_SIMULATOR
  if (name == "sim" || name.starts_with("sim:")) return make_sim_target(options, counters);
#endif
  if (name == "cpu") return make_cpu_target(options, counters);
  fail<OptionError>(
      "target is '{}', but must be one of auto, ref, cpu, cuda, hip, or a chip such as cuda:sm_90 or "
      "hip:gfx942",
      name);
}

std::string describe_target(const std::string& target, int device) {
  const Options options = {.target = target, .device = device};
  Counters counters;
  return open_target(options, counters)->description();
}

std::vector<Setting> describe_settings(const Options& options) {
  std::string platform = options.target;
  if (!gpu::is_platform(platform)) {
    Counters counters;
    platform = open_target(options, counters)->name();
  }
  return gpu::is_platform(platform) ? gpu::explain_settings(platform, options) : std::vector<Setting>();
}

std::shared_ptr<Device> open_device(const std::string& target, int device) {
  const Options options = {.target = target, .device = device};
  Counters counters;
  return open_target(options, counters)->device();
}

}  // namespace ingot
