#include "targets/gpu/codegen/compile_command.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/check.h"
#include "base/files.h"
#include "base/process.h"

namespace ingot::gpu {

std::string compile_by_command(std::vector<std::string> command, const std::string& source,
                               std::span<const EmbeddedHeader> headers) {
  const TemporaryFolder folder;
  for (const EmbeddedHeader& header : headers) write_file(folder.path / header.name, header.text);
  write_file(folder.path / "kernel.cpp", source);
  command.insert(command.end(),
                 {"-I", folder.path, folder.path / "kernel.cpp", "-o", folder.path / "kernel"});
  const ProgramResult result = run_program(std::move(command));
  if (!result.failure.empty())
    fail<InternalError>("the compiler {}\n{}", result.failure, result.output.substr(0, 4000));
  return read_file(folder.path / "kernel");
}

const std::string& rtc_child_path() {
  static const std::string path = [] {
    const int file = memfd_create("ingot-rtc", MFD_CLOEXEC);
    if (file < 0 || write(file, rtc_child.data(), rtc_child.size()) != std::ssize(rtc_child))
      fail<DeviceError>("cannot prepare a process for the compiler: {}", std::strerror(errno));
    return text("/proc/self/fd/{}", file);
  }();
  return path;
}

}  // namespace ingot::gpu
