#include "targets/hip/hip_target.h"

#include <map>
#include <mutex>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/codegen/disk_cache.h"
#include "targets/gpu/gpu_target.h"
#include "targets/gpu/self_test.h"
#include "targets/hip/hip_driver.h"

namespace ingot {
namespace {

using hip::MatrixInstructions;

std::shared_ptr<gpu::GpuDevice> make_device(int ordinal, MatrixInstructions instructions) {
  return std::make_shared<gpu::GpuDevice>(std::make_shared<hip::HipDriver>(ordinal, instructions));
}

/// The first check that fails, or nothing.
std::string first_failure(const std::shared_ptr<gpu::GpuDevice>& device) {
  for (const gpu::Check& check : gpu::run_self_test(device, gpu::Coverage::instructions)) {
    if (!check.failure.empty()) return text("{}: {}", check.name, check.failure);
  }
  return "";
}

std::shared_ptr<gpu::GpuDevice> open_tested(int ordinal) {
  const auto device = make_device(ordinal, MatrixInstructions::all);
  const std::string name = device->driver().device_name();
  const auto toolchain = device->driver().toolchain();
  if (!toolchain->can_compile()) {
    log_at(LogLevel::warning,
           "there is no compiler for {}, so its self-test is left out, and only saved programs run", name);
    return device;
  }
  const gpu::Chip& chip = toolchain->chip();
  const std::string setup = text("{} {} {} {} {}", name, hip::api().version, hip::runtime_file(),
                                 toolchain->identity(), gpu::digest_of_all_headers());
  std::string refusal;
  for (const auto instructions :
       {MatrixInstructions::all, MatrixInstructions::basic, MatrixInstructions::none}) {
    if (instructions == MatrixInstructions::basic && !chip.direct_loads && !chip.converts_codes) continue;
    const auto chosen = instructions == MatrixInstructions::all ? device : make_device(ordinal, instructions);
    const bool is_plain = instructions == MatrixInstructions::none;
    const std::string key = digest(text("{} {}", setup, static_cast<int>(instructions)));
    const std::optional<std::string> known = gpu::read_cache("self-tests", key);
    const std::string failure = known ? *known : first_failure(chosen);
    if (is_plain && !failure.empty()) {
      fail<DeviceError>(
          "{} fails Ingot's self-test even with plain kernels ({}); `ingot doctor` prints a report", name,
          failure);
    }
    // A compiler that was interrupted says nothing of the chip.
    if (!known && !failure.starts_with(gpu::building_check)) gpu::write_cache("self-tests", key, failure);
    if (failure.empty() && !refusal.empty()) {
      log_at(LogLevel::warning,
             "the {} instructions of {} fail Ingot's self-test ({}), so {} are used; `ingot doctor` prints a "
             "report",
             is_plain ? "matrix" : "newest", name, refusal,
             is_plain ? "slower plain kernels" : "kernels without them");
    }
    if (failure.empty()) return chosen;
    refusal = failure;
  }
  INGOT_UNREACHABLE();
}

std::shared_ptr<gpu::GpuDevice> open_gpu(int ordinal) {
  static std::mutex mutex;
  // Never destroyed, since the runtime may shut down before statics are.
  static auto& devices = *new std::map<int, std::shared_ptr<gpu::GpuDevice>>;
  const std::lock_guard lock(mutex);
  if (!devices.contains(ordinal)) devices.emplace(ordinal, open_tested(ordinal));
  return devices.at(ordinal);
}

}  // namespace

int count_hip_devices() { return hip::count_devices(); }

void require_hip_device(int ordinal) {
  const hip::HipDriver driver(ordinal, MatrixInstructions::all);
  // The integrated RDNA 2 chips, which often sit beside a real GPU, are no faster than their own CPUs.
  const gpu::Chip& chip = driver.chip();
  if (chip.tensor_cores == gpu::TensorCores::none && hip::find_chip(chip.architecture)->teraflops < 10) {
    fail<DeviceError>("GPU {} is a {}, which is so slow that only the target 'hip' takes it", ordinal,
                      chip.architecture);
  }
  driver.compiler_name();
}

std::unique_ptr<Target> make_hip_target(const Options& options, Counters& counters) {
  const std::size_t colon = options.target.find(':');
  if (colon == std::string::npos)
    return std::make_unique<gpu::GpuTarget>(open_gpu(options.device), options, counters);
  const hip::KnownChip* known = hip::find_chip(std::string_view(options.target).substr(colon + 1));
  if (known == nullptr) {
    fail<OptionError>("the chip of target '{}' is unknown: it must be one of {}", options.target,
                      join(hip::known_architectures()));
  }
  return std::make_unique<gpu::GpuTarget>("hip", std::make_shared<hip::HipToolchain>(*known, known->chip()),
                                          options, counters);
}

}  // namespace ingot
