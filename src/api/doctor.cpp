#include "ingot/doctor.h"

#include "base/check.h"
#include "ingot/program.h"
#include "targets/gpu/self_test.h"
#include "targets/hip/hip_driver.h"

namespace ingot {
namespace {

std::shared_ptr<gpu::GpuDevice> open_untested(const std::string& target, int ordinal) {
  if (target == "hip") {
    return std::make_shared<gpu::GpuDevice>(
        std::make_shared<hip::HipDriver>(ordinal, hip::MatrixInstructions::all));
  }
  auto device = std::dynamic_pointer_cast<gpu::GpuDevice>(open_device(target, ordinal));
  if (!device) fail<OptionError>("the target '{}' has no GPU to examine", target);
  return device;
}

}  // namespace

std::vector<std::string> describe_gpu(const std::string& target, int device) {
  const std::shared_ptr<gpu::GpuDevice> opened = open_untested(target, device);
  gpu::Driver& driver = opened->driver();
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

std::vector<GpuCheck> check_gpu(const std::string& target, int device) {
  std::vector<GpuCheck> checks;
  for (const gpu::Check& check : gpu::run_self_test(open_untested(target, device), gpu::Coverage::everything))
    checks.push_back({check.name, check.failure});
  return checks;
}

}  // namespace ingot
