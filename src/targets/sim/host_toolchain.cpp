#include "targets/sim/host_toolchain.h"

#include <dlfcn.h>

#include "base/check.h"
#include "base/files.h"
#include "base/process.h"
#include "targets/gpu/codegen/compile_command.h"
#include "targets/hip/chips.h"

namespace ingot::sim {
namespace {

class HostToolchain final : public gpu::Toolchain {
 public:
  explicit HostToolchain(gpu::Chip chip) : chip_(std::move(chip)) {}

  const gpu::Chip& chip() const override { return chip_; }
  std::string identity() const override { return text("{} {}", join(command(), " "), INGOT_HOST_VERSION); }
  std::string code_extension() const override { return ".so"; }

  std::string compile(const std::string& source,
                      std::span<const gpu::EmbeddedHeader> headers) const override {
    return gpu::compile_by_command(command(), source, headers);
  }

 private:
  std::vector<std::string> command() const {
    const hip::KnownChip* amd = hip::find_chip(chip_.architecture.substr(simulated_prefix.size()));
    // The sanitizer makes a misaligned access trap, as it does on a GPU.
    return {INGOT_HOST_COMPILER,
            "-std=c++20",
            "-O1",
            "-w",
            "-pipe",
            "-fPIC",
            "-shared",
            "-nostdlib",
            "-nostdinc",
            "-fvisibility=hidden",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-fno-rtti",
            "-fno-math-errno",
            "-fno-asynchronous-unwind-tables",
            "-fno-stack-protector",
            "-fwrapv",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
            "-DINGOT_SIMULATED",
            amd != nullptr ? amd->generation_flag() : "-UINGOT_CDNA",
            text("-DINGOT_WAVE_SIZE={}", chip_.wave_size)};
  }

  gpu::Chip chip_;
};

}  // namespace

gpu::Chip simulated_chip(std::string_view name) {
  constexpr int sms = 4;
  if (const hip::KnownChip* amd = hip::find_chip(name)) {
    gpu::Chip chip = amd->chip();
    chip.architecture.insert(0, simulated_prefix);
    chip.flops_per_second *= static_cast<double>(sms) / chip.sms;
    chip.sms = sms;
    return chip;
  }
  if (name != "32" && name != "64" && name != "3xtf32") {
    fail<OptionError>(
        "the simulator's targets are 'sim', 'sim:64', 'sim:3xtf32' and AMD's chips, such as 'sim:gfx942', "
        "not 'sim:{}'",
        name);
  }
  const bool has_tensor_cores = name != "64";
  return {.architecture = text("{}wave{}", simulated_prefix, name),
          .wave_size = has_tensor_cores ? 32 : 64,
          .sms = sms,
          .shared_bytes_per_block = (has_tensor_cores ? 163 : 64) << 10,
          .shared_bytes_per_sm = (has_tensor_cores ? 164 : 64) << 10,
          .tensor_cores = has_tensor_cores ? gpu::TensorCores::mma_sync : gpu::TensorCores::none,
          .fast_tf32 = name == "3xtf32",
          .fp8_tensor_cores = has_tensor_cores,
          .interleaves_codes = has_tensor_cores,
          .flops_per_second = has_tensor_cores ? 10e12 : 1e12,
          .bytes_per_second = 100e9};
}

std::shared_ptr<const gpu::Toolchain> make_host_toolchain(gpu::Chip chip) {
  return std::make_shared<HostToolchain>(std::move(chip));
}

HostFunction::HostFunction(const std::string& code, std::string symbol, SimulatedMachine& machine)
    : name(std::move(symbol)) {
  const TemporaryFolder folder;
  write_file(folder.path / "kernel.so", code);
  library_ = dlopen((folder.path / "kernel.so").c_str(), RTLD_NOW);
  if (library_ == nullptr) throw InternalError(dlerror());
  entry = reinterpret_cast<void (*)(const void*)>(dlsym(library_, name.c_str()));
  INGOT_CHECK(entry != nullptr);
  limits = *static_cast<const SimulatedKernelLimits*>(dlsym(library_, "ingot_limits"));
  *static_cast<SimulatedMachine**>(dlsym(library_, "ingot_machine")) = &machine;
}

HostFunction::~HostFunction() { dlclose(library_); }

}  // namespace ingot::sim
