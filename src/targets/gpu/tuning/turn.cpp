#include "targets/gpu/tuning/turn.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <system_error>
#include <thread>

#include "base/files.h"
#include "base/interrupt.h"

namespace ingot::gpu {

// Delegating makes the destructor run if an interrupt ends the wait.
TuningTurn::TuningTurn() : TuningTurn(cache_folder()) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2min;
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
         std::chrono::steady_clock::now() < deadline) {
    poll_interrupt();
    std::this_thread::sleep_for(5ms);
  }
}

TuningTurn::TuningTurn(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  descriptor_ = open((folder / "tuning.lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
}

TuningTurn::~TuningTurn() {
  // A forked child shares the lock, which closing alone would leave with it.
  flock(descriptor_, LOCK_UN);
  close(descriptor_);
}

}  // namespace ingot::gpu
