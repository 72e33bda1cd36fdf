#include "targets/sim/host_toolchain.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "base/check.h"
#include "base/files.h"

namespace ingot::sim {
namespace {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "ingot-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail<FileError>("cannot make '{}': {}", name, std::strerror(errno));
    path = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path;
};

/// Returns whether the program succeeded.
bool run_program(std::vector<std::string> words, const std::filesystem::path& error_log) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, error_log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail<DeviceError>("the simulator cannot start '{}': {}", words[0], std::strerror(error));
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

class HostToolchain final : public gpu::Toolchain {
 public:
  explicit HostToolchain(gpu::Chip chip) : chip_(std::move(chip)) {}

  const gpu::Chip& chip() const override { return chip_; }
  std::string identity() const override { return text("{} {}", join(command(), " "), INGOT_HOST_VERSION); }
  std::string code_extension() const override { return ".so"; }

  std::string compile(const std::string& source,
                      std::span<const gpu::EmbeddedHeader> headers) const override {
    const TemporaryFolder folder;
    for (const gpu::EmbeddedHeader& header : headers) write_file(folder.path / header.name, header.text);
    write_file(folder.path / "kernel.cpp", source);
    std::vector<std::string> words = command();
    words.insert(words.end(),
                 {"-I", folder.path, folder.path / "kernel.cpp", "-o", folder.path / "kernel.so"});
    if (!run_program(words, folder.path / "errors"))
      throw InternalError(read_file(folder.path / "errors").substr(0, 4000));
    return read_file(folder.path / "kernel.so");
  }

 private:
  std::vector<std::string> command() const {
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
            text("-DINGOT_WAVE_SIZE={}", chip_.wave_size)};
  }

  gpu::Chip chip_;
};

}  // namespace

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
