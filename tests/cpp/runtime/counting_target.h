#pragma once

#include <atomic>
#include <functional>

#include "ingot/program.h"
#include "tensor/device.h"

namespace ingot::testing {

/// A device made of host memory, which counts what is asked of it. Its memory starts out poisoned.
class CountingDevice : public Device, public std::enable_shared_from_this<CountingDevice> {
 public:
  std::string platform() const override { return "counting"; }
  int ordinal() const override { return 0; }
  Tensor allocate(DType dtype, const Extents& shape, Memory memory, Stream stream) override;
  void copy(const Tensor& from, const Tensor& to, Stream stream) override;
  void synchronize(Stream /*stream*/) override { ++waits; }

  Tensor upload(const Tensor& tensor);

  std::atomic<int> waits = 0;
  std::atomic<int> downloads = 0;
  std::atomic<int> stages_run = 0;
  std::atomic<bool> is_full = false;
  /// Called at the start of each stage's run.
  std::function<void()> on_run;
};

/// Compiles for a target that computes as `ref` does, but in `device`'s memory, and that keeps faults until
/// it is asked for them, as a GPU does. Each of its stages claims 1000 bytes of scratch.
Program compile_counting(const std::shared_ptr<CountingDevice>& device, Model model,
                         const Options& options = {});

}  // namespace ingot::testing
