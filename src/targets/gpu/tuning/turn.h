#pragma once

#include <filesystem>

namespace ingot::gpu {

/// The sole right to time kernels, among the threads and processes that share a cache folder. Two tuners on
/// one GPU would each time the other's work too.
///
/// It only steadies timings. So work goes on without it if the folder cannot be written, or if its holder
/// keeps it for minutes, as a stopped process does.
class TuningTurn {
 public:
  TuningTurn();
  TuningTurn(const TuningTurn&) = delete;
  TuningTurn& operator=(const TuningTurn&) = delete;
  ~TuningTurn();

 private:
  explicit TuningTurn(const std::filesystem::path& folder);

  int descriptor_ = -1;
};

}  // namespace ingot::gpu
