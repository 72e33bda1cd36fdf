#include "base/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "base/check.h"
#include "base/files.h"

namespace ingot {

TemporaryFolder::TemporaryFolder() {
  std::error_code error;
  std::string name = std::filesystem::temp_directory_path(error) / "ingot-XXXXXX";
  if (error) fail<FileError>("there is no folder for temporary files (see TMPDIR): {}", error.message());
  if (mkdtemp(name.data()) == nullptr) fail<FileError>("cannot make '{}': {}", name, std::strerror(errno));
  path = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

ProgramResult run_program(std::vector<std::string> words) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const TemporaryFolder folder;
  const std::filesystem::path log = folder.path / "output";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {text("could not start ({})", std::strerror(error))};
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return {text("could not be waited for ({})", std::strerror(errno))};
  }
  return {status == 0           ? ""
          : WIFSIGNALED(status) ? text("was killed ({})", strsignal(WTERMSIG(status)))
                                : text("ended with status {}", WEXITSTATUS(status)),
          read_file(log)};
}

}  // namespace ingot
