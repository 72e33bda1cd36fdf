#include "targets/hip/hip_toolchain.h"

#include <algorithm>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/codegen/compile_command.h"
#include "targets/gpu/codegen/disk_cache.h"
#include "targets/gpu/codegen/kernel_cache.h"
#include "targets/hip/api.h"

namespace ingot::hip {
namespace {

/// The namespace keeps the kernels' names apart from the many that hiprtc declares.
std::string wrapped(const std::string& source) {
  return text(R"(#if defined(__HIP__)
#include "kernels/amd_math.cuh"
#pragma clang force_cuda_host_device begin
namespace ingot_kernels {{
#endif
#line 1
{}
#if defined(__HIP__)
}}
#pragma clang force_cuda_host_device end
#endif
)",
              source);
}

/// Needs the chip, its matrix builtins, the device library and the linker.
constexpr const char* trial_kernel = R"(#include "kernels/matrix/amd_instructions.cuh"
struct Arguments { amd::OperandOf<f16>* operands; float* results; };
INGOT_KERNEL(wave_size, 1) {
  float acc[amd::lane_accumulators] = {};
#if INGOT_RDNA != 2
  amd::multiply<f16, f16>(acc, args.operands[thread_id()], args.operands[0]);
#endif
  args.results[thread_id()] = erff(acc[0] + args.results[0]);
}
)";

/// Why a compiler cannot build for the chip, or nothing if it can. Only a success is kept on disk, since
/// installing a missing part changes none of the compiler's own files.
std::string try_compiler(const Compiler& compiler, const KnownChip& chip, const std::string& identity) {
  const std::string key = digest(identity + gpu::digest_of_all_headers());
  if (gpu::read_cache("compilers", key)) return "";
  try {
    gpu::compile_by_command(compiler.command(chip), wrapped(trial_kernel), gpu::headers_of(trial_kernel));
  } catch (const InternalError& error) {
    std::string reason = std::string(error.what()).substr(0, 300);
    std::ranges::replace(reason, '\n', ' ');
    return reason;
  }
  gpu::write_cache("compilers", key, identity);
  return "";
}

}  // namespace

const HipToolchain::Search& HipToolchain::search() const {
  std::call_once(searched_, [&] {
    for (const Compiler& compiler : installed_compilers()) {
      const std::string identity = compiler.identity(known_);
      const std::string refusal = try_compiler(compiler, known_, identity);
      if (refusal.empty()) {
        log_at(LogLevel::info, "{} compiles for {}{}", join(compiler.files, " with "), chip_.architecture,
               search_.refusals);
        search_ = {compiler, identity};
        return;
      }
      search_.refusals += text("\n  {} cannot: {}", join(compiler.files, " with "), refusal);
    }
  });
  return search_;
}

const Compiler& HipToolchain::compiler() const {
  if (can_compile()) return *search_.compiler;
  fail<DeviceError>(
      "nothing here compiles for {}: install ROCm {} or later (ROCM_PATH is taken to be '{}'), or a recent "
      "clang "
      "and lld with the package rocm-device-libs{}",
      chip_.architecture, version_text(known_.first_rocm), rocm_folder(), search_.refusals);
}

std::string HipToolchain::compiler_name() const { return join(compiler().files, " with "); }

std::string HipToolchain::compile(const std::string& source,
                                  std::span<const gpu::EmbeddedHeader> headers) const {
  return gpu::compile_by_command(compiler().command(known_), wrapped(source), headers);
}

}  // namespace ingot::hip
