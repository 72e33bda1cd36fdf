#include "api/targets.h"

#include "base/check.h"
#include "runtime/ref_target.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cuda/cuda_target.h"
#include "targets/gpu/settings.h"
#include "targets/hip/hip_target.h"
#include "targets/sim/sim_target.h"

namespace ingot {

std::string resolved_target(const std::string& name) {
  return name != "auto" ? name : has_cuda_device() ? "cuda" : has_hip_device() ? "hip" : "cpu";
}

std::unique_ptr<Target> open_target(const Options& options, Counters& counters) {
  const std::string name = resolved_target(options.target);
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
