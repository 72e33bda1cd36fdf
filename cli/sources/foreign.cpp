// The Python package starts the command with its interpreter in INGOT_PYTHON, and ingot/_sources.py does the
// work. That leaves a path, or else why there is none, in the file "answer" of a scratch folder.
#include "foreign.h"

#include <fmt/core.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <string>
#include <system_error>
#include <vector>

#include "ingot/error.h"
#include "ingot/files.h"

namespace ingot::cli {
namespace {

namespace fs = std::filesystem;

/// A path that starts with a folder that is there is a mistyped file, and is not sent anywhere.
bool is_on_hub(const fs::path& name) {
  std::error_code absent;
  return name.is_relative() && std::distance(name.begin(), name.end()) >= 3 && name.extension() == ".onnx" &&
         !fs::exists(*name.begin(), absent);
}

/// OWNER/REPOSITORY, as `ingot chat` takes it.
bool is_like_a_repository(const fs::path& name) {
  std::error_code absent;
  return name.is_relative() && std::distance(name.begin(), name.end()) == 2 && name.extension() != ".onnx" &&
         name.extension() != ".ingot" && !fs::exists(*name.begin(), absent);
}

/// Whether it exits with 0. What it prints goes to standard error.
bool succeeds(std::vector<std::string> words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  int status = 0;
  const bool has_started = posix_spawn(&child, pointers[0], &actions, nullptr, pointers.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  return has_started && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

ModelFile::ModelFile(const std::string& name) : path_(name) {
  const bool is_exported = path_.extension() == ".pt2";
  if (!is_exported && is_like_a_repository(path_)) {
    throw FileError(fmt::format(
        "there is no file '{0}'. If that is on the Hugging Face hub, name one of its files, such as "
        "{0}/onnx/model.onnx. For a language model, use `ingot chat` or `ingot generate`",
        name));
  }
  if (!is_exported && !is_on_hub(path_)) return;
  const char* python = std::getenv("INGOT_PYTHON");
  if (python == nullptr) {
    throw UnsupportedError(fmt::format(
        "{} '{}': use the command of the Python package, python -m ingot",
        is_exported ? "only PyTorch reads" : "there is no file, and only Python downloads", name));
  }
  std::string pattern = fs::temp_directory_path() / "ingot-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    throw FileError(fmt::format("cannot make the folder '{}'", pattern));
  scratch_ = pattern;
  const bool is_found = succeeds({python, "-m", "ingot._sources", name, scratch_});
  const std::string answer = fs::exists(scratch_ / "answer")
                                 ? read_file(scratch_ / "answer")
                                 : fmt::format("'{}' could not read '{}'", python, name);
  if (!is_found) {
    fs::remove_all(scratch_);
    throw FileError(answer);
  }
  path_ = answer;
}

ModelFile::~ModelFile() {
  std::error_code ignored;
  if (!scratch_.empty()) fs::remove_all(scratch_, ignored);
}

}  // namespace ingot::cli
