// hiprtc's entry points, which build for the simulator. With FAKE_HIP_WRONG_LAYOUT, RDNA 3's float16
// instruction has its operands the other way round, and CDNA 4's transposing read does not transpose.
#include <cstring>

#include "base/check.h"
#include "failures.h"
#include "hiprtc_abi.h"
#include "targets/gpu/codegen/kernel_cache.h"
#include "targets/sim/host_toolchain.h"

using ingot::hip::CompileStatus;

struct _hiprtcProgram {
  std::string source;
  std::string log;
  std::string code;
};

namespace {

constexpr CompileStatus compilation_failed{6};

constexpr const char* wrong_layout = R"(#include "kernels/amd_models.cuh"
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(b, a, c)
#define __builtin_amdgcn_ds_read_tr16_b64_v4i16(address) (*(const amd_model::TwoWords*)(address))
)";

CompileStatus give_size(const std::string& bytes, std::size_t* size) {
  *size = bytes.size();
  return CompileStatus::success;
}

CompileStatus give(const std::string& bytes, char* destination) {
  bytes.copy(destination, bytes.size());
  return CompileStatus::success;
}

}  // namespace

extern "C" {

#define INGOT_EXPORT(name, Result, parameters) __attribute__((visibility("default"))) Result name parameters;
INGOT_HIPRTC_FUNCTIONS(INGOT_EXPORT)

CompileStatus hiprtcCreateProgram(_hiprtcProgram** program, const char* source, const char*, int,
                                  const char* const*, const char* const*) {
  const bool is_wrong = !ingot::testing::environment("FAKE_HIP_WRONG_LAYOUT").empty();
  *program = new _hiprtcProgram{std::string(is_wrong ? wrong_layout : "") + source};
  return CompileStatus::success;
}

CompileStatus hiprtcCompileProgram(_hiprtcProgram* program, int count, const char* const* flags) try {
  if (const unsigned code = ingot::testing::injected_failure(__func__)) return CompileStatus{code};
  constexpr std::string_view chip_flag = "--offload-arch=";
  for (const std::string_view flag : std::span(flags, count)) {
    if (!flag.starts_with(chip_flag)) continue;
    const auto toolchain =
        ingot::sim::make_host_toolchain(ingot::sim::simulated_chip(flag.substr(chip_flag.size())));
    program->code = toolchain->compile(program->source, ingot::gpu::headers_of(program->source));
    return CompileStatus::success;
  }
  return compilation_failed;
} catch (const ingot::Error& error) {
  program->log = error.what();
  return compilation_failed;
}

CompileStatus hiprtcGetProgramLogSize(_hiprtcProgram* program, std::size_t* size) {
  return give_size(program->log, size);
}
CompileStatus hiprtcGetProgramLog(_hiprtcProgram* program, char* log) { return give(program->log, log); }
CompileStatus hiprtcGetCodeSize(_hiprtcProgram* program, std::size_t* size) {
  return give_size(program->code, size);
}
CompileStatus hiprtcGetCode(_hiprtcProgram* program, char* code) { return give(program->code, code); }
}
