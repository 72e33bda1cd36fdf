#include "api/doctor.h"

#include "base/check.h"
#include "ingot/program.h"
#include "targets/hip/hip_driver.h"

namespace ingot {
namespace {

std::shared_ptr<gpu::GpuDevice> open_untested(const Options& options) {
  if (options.target == "hip") {
    return std::make_shared<gpu::GpuDevice>(
        std::make_shared<hip::HipDriver>(options.device, hip::MatrixInstructions::used));
  }
  auto device = std::dynamic_pointer_cast<gpu::GpuDevice>(open_device(options.target, options.device));
  if (!device) fail<OptionError>("the target '{}' has no GPU to examine", options.target);
  return device;
}

}  // namespace

std::vector<std::string> describe_gpu(const Options& options) {
  const std::shared_ptr<gpu::GpuDevice> device = open_untested(options);
  gpu::Driver& driver = device->driver();
  const gpu::Chip& chip = driver.chip();
  std::vector<std::string> lines = {
      text("device: {}", driver.device_name()),
      text("chip: {}, {} SMs, waves of {}, {} KiB of shared memory for a block", chip.architecture, chip.sms,
           chip.wave_size, chip.shared_bytes_per_block >> 10)};
  if (const auto* amd = dynamic_cast<const hip::HipDriver*>(&driver)) {
    lines.push_back(text("runtime: ROCm {}, {}", hip::version_text(hip::api().version), hip::runtime_file()));
    lines.push_back(text("compiler: {}", amd->compiler_name()));
  } else {
    lines.push_back(text("compiler: {}", driver.toolchain()->identity()));
  }
  return lines;
}

std::vector<gpu::Check> check_gpu(const Options& options) {
  return gpu::run_self_test(open_untested(options), gpu::Coverage::everything);
}

}  // namespace ingot
