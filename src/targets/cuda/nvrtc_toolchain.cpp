#include "targets/cuda/nvrtc_toolchain.h"

#include <nvrtc.h>

#include <atomic>
#include <optional>

#include "base/check.h"
#include "base/log.h"
#include "targets/cuda/api.h"
#include "targets/cuda/hopper/hopper.h"
#include "targets/gpu/codegen/compile_command.h"

namespace ingot::cuda {
namespace {

struct Nvrtc {
  SharedLibrary library;
  INGOT_IMPORT(nvrtcVersion);
  INGOT_IMPORT(nvrtcGetErrorString);
  INGOT_IMPORT(nvrtcCreateProgram);
  INGOT_IMPORT(nvrtcDestroyProgram);
  INGOT_IMPORT(nvrtcCompileProgram);
  INGOT_IMPORT(nvrtcGetProgramLogSize);
  INGOT_IMPORT(nvrtcGetProgramLog);
  INGOT_IMPORT(nvrtcGetCUBINSize);
  INGOT_IMPORT(nvrtcGetCUBIN);
  /// The library of its built-in functions, and then itself.
  std::vector<std::string> files = {};
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded = [] {
    const std::string name = text("libnvrtc.so.{}", CUDA_VERSION / 1000);
    const std::optional<SharedLibrary> library = SharedLibrary::find({name});
    if (!library) {
      fail<DeviceError>(
          "the target 'cuda' compiles with NVRTC, but {} was not found: install the CUDA toolkit, or the "
          "Python package nvidia-cuda-nvrtc",
          name);
    }
    Nvrtc functions = {*library};
    // NVRTC opens this by its bare name, and pip's copy does not look in its own folder.
    int major = 0;
    int minor = 0;
    functions.nvrtcVersion(&major, &minor);
    const auto builtins = library->file().replace_filename(text("libnvrtc-builtins.so.{}.{}", major, minor));
    if (SharedLibrary::find({builtins})) functions.files.push_back(builtins);
    functions.files.push_back(library->file());
    return functions;
  }();
  return loaded;
}

void check_nvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail<DeviceError>("NVRTC failed: {}", nvrtc().nvrtcGetErrorString(result));
}

/// NVRTC's front end takes a fifth of its time, and only one thread of a process can be in it. So kernels
/// beyond this many at once go to child processes, which cost a few hundredths of a second each.
constexpr int most_in_process = 2;

/// Counts a compilation in this process for as long as it lives.
class Place {
 public:
  Place() = default;
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() { --taken_; }

  bool is_crowded() const { return number_ > most_in_process; }

 private:
  static inline std::atomic<int> taken_ = 0;
  int number_ = ++taken_;
};

class NvrtcToolchain final : public gpu::Toolchain {
 public:
  explicit NvrtcToolchain(gpu::Chip chip)
      : chip_(std::move(chip)),
        // NVRTC's own cache would only repeat Ingot's, and would start the driver.
        flags_{"--gpu-architecture=" + chip_.architecture,
               "--std=c++20",
               "--device-as-default-execution-space",
               "--minimal",
               "--no-cache",
               "--disable-warnings"} {
    int major = 0;
    int minor = 0;
    check_nvrtc(nvrtc().nvrtcVersion(&major, &minor));
    identity_ = text("nvrtc {}.{} {}", major, minor, join(flags_, " "));
  }

  const gpu::Chip& chip() const override { return chip_; }
  std::string identity() const override { return identity_; }
  std::string code_extension() const override { return ".cubin"; }

  std::string compile(const std::string& source,
                      std::span<const gpu::EmbeddedHeader> headers) const override {
    if (const Place place; !place.is_crowded()) return compile_in_process(source, headers);
    if (std::optional<std::string> code = compile_in_child(source, headers)) return *std::move(code);
    return compile_in_process(source, headers);
  }

  std::shared_ptr<const gpu::KernelProvider> native_provider() const override {
    return chip_.architecture == "sm_90a" ? hopper_provider() : nullptr;
  }

 private:
  /// Nothing after a failure: only NVRTC's own status tells a wrong kernel from a lack of the machine's.
  std::optional<std::string> compile_in_child(const std::string& source,
                                              std::span<const gpu::EmbeddedHeader> headers) const try {
    std::vector<std::string> command = {gpu::rtc_child_path(), "nvrtc"};
    command.insert(command.end(), nvrtc().files.begin(), nvrtc().files.end());
    command.insert(command.end(), flags_.begin(), flags_.end());
    // Or headers would first be looked for in the working directory.
    command.emplace_back("--no-source-include");
    return gpu::compile_by_command(std::move(command), source, headers);
  } catch (const Error& error) {
    log_at(LogLevel::info, "NVRTC failed in a child process: {}", error.what());
    return std::nullopt;
  }

  std::string compile_in_process(const std::string& source,
                                 std::span<const gpu::EmbeddedHeader> headers) const {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const gpu::EmbeddedHeader& header : headers) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    nvrtcProgram program = nullptr;
    check_nvrtc(nvrtc().nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                           static_cast<int>(names.size()), texts.data(), names.data()));
    const std::unique_ptr<nvrtcProgram, decltype(Nvrtc::nvrtcDestroyProgram)> owner(
        &program, nvrtc().nvrtcDestroyProgram);

    std::vector<const char*> flags;
    for (const std::string& flag : flags_) flags.push_back(flag.c_str());
    const nvrtcResult result =
        nvrtc().nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
    if (result != NVRTC_SUCCESS) {
      const std::string log = fetch(program, nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog);
      const std::string message =
          text("{}\n{}", nvrtc().nvrtcGetErrorString(result), log.substr(0, 4000).c_str());
      if (result == NVRTC_ERROR_COMPILATION) throw InternalError(message);
      throw DeviceError(message);
    }
    return fetch(program, nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN);
  }

  static std::string fetch(nvrtcProgram program, nvrtcResult (*get_size)(nvrtcProgram, std::size_t*),
                           nvrtcResult (*get)(nvrtcProgram, char*)) {
    std::size_t size = 0;
    check_nvrtc(get_size(program, &size));
    std::string bytes(size, '\0');
    check_nvrtc(get(program, bytes.data()));
    return bytes;
  }

  gpu::Chip chip_;
  std::vector<std::string> flags_;
  std::string identity_;
};

}  // namespace

std::shared_ptr<const gpu::Toolchain> make_nvrtc_toolchain(gpu::Chip chip) {
  return std::make_shared<NvrtcToolchain>(std::move(chip));
}

}  // namespace ingot::cuda
