#include "targets/hip/compilers.h"

#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "base/check.h"
#include "targets/gpu/codegen/compile_command.h"
#include "targets/hip/api.h"

namespace ingot::hip {
namespace {

namespace fs = std::filesystem;

/// Adds the files that match, each once however many links lead to it. A higher version comes first.
void add_matches(const fs::path& pattern, std::vector<fs::path>& files) {
  glob_t found = {};
  glob(pattern.c_str(), GLOB_BRACE, nullptr, &found);
  for (std::size_t i = found.gl_pathc; i-- > 0;) {
    std::error_code error;
    const fs::path file = fs::canonical(found.gl_pathv[i], error);
    if (!error && std::ranges::find(files, file) == files.end()) files.push_back(file);
  }
  globfree(&found);
}

/// The mathematical functions, and then those of their settings that this release has. clang would refuse a
/// release that predates the chip, though the functions ask only whether the chip is a recent one.
std::vector<fs::path> device_library_parts(const fs::path& functions, const KnownChip& chip) {
  std::vector<fs::path> parts = {functions};
  const fs::path folder = functions.parent_path();
  add_matches(folder / "oclc_{finite_only_off,unsafe_math_off,daz_opt_off,correctly_rounded_sqrt_on}.bc",
              parts);
  const fs::path version = folder / text("oclc_isa_version_{}.bc", chip.architecture.substr(3));
  const char* older =
      chip.generation < Generation::rdna2 ? "oclc_isa_version_90a.bc" : "oclc_isa_version_1030.bc";
  parts.push_back(fs::exists(version) ? version : folder / older);
  return parts;
}

std::vector<std::string> flags_of(const Compiler& compiler, const KnownChip& chip) {
  // Every ROCm from 6.0 on loads version 5. Without a unit's identifier, equal text gives equal code.
  std::vector<std::string> flags = {text("--offload-arch={}", chip.architecture),
                                    chip.generation_flag(),
                                    "-std=c++20",
                                    "-O3",
                                    "-w",
                                    "-fwrapv",
                                    "-fno-strict-aliasing",
                                    "-mcode-object-version=5",
                                    "-fuse-cuid=none"};
  if (compiler.is_bare) flags.insert(flags.end(), {"--hiprtc-no-builtin-header", "-U__HIPCC_RTC__"});
  if (compiler.is_hiprtc()) return flags;
  flags.insert(flags.end(),
               {"-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"});
  for (const fs::path& part : device_library_parts(compiler.files[1], chip))
    flags.insert(flags.end(), {"-Xclang", "-mlink-builtin-bitcode", "-Xclang", part});
  return flags;
}

}  // namespace

std::vector<std::string> Compiler::command(const KnownChip& chip) const {
  std::vector<std::string> words = flags_of(*this, chip);
  words.insert(words.begin(), files[0]);
  // hiprtc compiles one kernel at a time in a process, and crashes it on a chip that it does not know.
  if (is_hiprtc()) words.insert(words.begin(), {gpu::rtc_child_path(), "hiprtc"});
  return words;
}

std::string Compiler::identity(const KnownChip& chip) const {
  std::string words;
  for (const fs::path& file : files) {
    words += text("{} ({} bytes of {}) ", file, fs::file_size(file),
                  fs::last_write_time(file).time_since_epoch().count());
  }
  return words + join(flags_of(*this, chip), " ");
}

std::vector<Compiler> installed_compilers() {
  const fs::path rocm = rocm_folder();
  const fs::path runtime = runtime_file();
  std::vector<fs::path> libraries;
  if (!runtime.empty()) add_matches(runtime.parent_path() / "libhiprtc.so*", libraries);
  add_matches(rocm / "lib/libhiprtc.so*", libraries);

  // pip's ROCm lies in no fixed place, but has its compiler in the runtime's folder.
  std::vector<fs::path> programs;
  if (!runtime.empty()) add_matches(runtime.parent_path() / "llvm/bin/clang", programs);
  add_matches(rocm / "{llvm,lib/llvm}/bin/clang", programs);
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (folder.starts_with('/')) add_matches(fs::path(folder) / "clang{,-1[7-9],-[2-9][0-9]}", programs);
  }
  std::vector<fs::path> device_libraries;
  if (!runtime.empty())
    add_matches(runtime.parent_path() / "llvm/{.,lib/clang/*/lib}/amdgcn/bitcode/ocml.bc", device_libraries);
  add_matches(rocm / "{.,lib,lib/llvm,lib/llvm/lib/clang/*/lib}/amdgcn/bitcode/ocml.bc", device_libraries);
  add_matches("/usr/lib/{*-linux-gnu,llvm-*/lib/clang/*}/amdgcn/bitcode/ocml.bc", device_libraries);

  std::vector<Compiler> compilers;
  for (const fs::path& library : libraries)
    compilers.insert(compilers.end(), {{{library}, true}, {{library}, false}});
  for (const fs::path& program : programs) {
    for (const fs::path& library : device_libraries) compilers.push_back({{program, library}});
  }
  return compilers;
}

}  // namespace ingot::hip
