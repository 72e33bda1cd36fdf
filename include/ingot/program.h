#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"
#include "ingot/tensor.h"

namespace ingot {

/// An input or an output: an empty optional, a tensor or a sequence.
using Datum = std::variant<std::monostate, Tensor, std::vector<Tensor>>;
using Inputs = std::map<std::string, Datum>;
/// In the model's order.
using Outputs = std::vector<std::pair<std::string, Datum>>;

struct RunOptions {
  /// Buffers to write outputs into, by output name.
  std::map<std::string, Tensor> out;
  /// A driver's stream handle. With one, `run` returns once the work is queued on it.
  std::optional<std::uintptr_t> stream;
  /// Called now and then during a long request, on the calling thread. An exception from it stops the request
  /// and passes through.
  std::function<void()> check_interrupt;
};

/// One step of a plan, timed alone.
struct StepProfile {
  /// The model's nodes that the step computes.
  std::string name;
  /// The kernel or library call that computes them.
  std::string kernel;
  double milliseconds = 0;
  /// The least arithmetic and memory traffic that the step needs.
  std::int64_t flops = 0;
  std::int64_t bytes = 0;
  /// The time that those take at the device's peak rates, or 0 where the rates are unknown.
  double floor_milliseconds = 0;
  /// The positions in the profile of the steps whose results it reads.
  std::vector<int> sources;
  /// The scratch memory that holds live values while it runs.
  std::int64_t live_bytes = 0;
};

/// A compiled model. Copies share one program, and many threads may run it at once.
class Program {
 public:
  struct Impl;
  explicit Program(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// The target in use, such as "cpu" or "cuda".
  std::string target() const;
  const std::vector<ValueInfo>& inputs() const;
  const std::vector<ValueInfo>& outputs() const;

  /// Inputs may have any strides and live anywhere. Outputs are dense, belong to the caller, and are on the
  /// device if any input was.
  Outputs run(const Inputs& inputs, const RunOptions& options = {}) const;
  /// Prepares the plan for inputs of these shapes. Inputs with fixed shapes may be left out.
  void warmup(const std::map<std::string, Extents>& shapes) const;
  std::vector<StepProfile> profile(const Inputs& inputs) const;
  std::map<std::string, std::int64_t> stats() const;

  /// Writes the file by rename, so that a reader sees the old one or the new one, whole.
  void save(const std::filesystem::path& file) const;
  /// What `save` writes.
  std::string serialize() const;

 private:
  std::shared_ptr<Impl> impl_;
};

Program compile(Model model, const Options& options = {});
Program compile(const std::filesystem::path& onnx_file, const Options& options = {});

/// A saved program, compiled again with the options that it was saved with. `target` and `device` replace
/// theirs.
Program load(const std::filesystem::path& file, const std::optional<std::string>& target = {},
             std::optional<int> device = {});
Program deserialize(std::string_view bytes, const std::optional<std::string>& target = {},
                    std::optional<int> device = {});

/// The name of the device that `target` would run on. Throws a DeviceError if there is none.
std::string describe_target(const std::string& target, int device = 0);

/// A choice that depends on the platform, as a program compiled with some options would make it.
struct Setting {
  std::string name;
  std::string value;
  std::string reason;
};
/// Needs no device if the target names a chip. Empty for the host's targets.
std::vector<Setting> describe_settings(const Options& options);

/// The allocator of a GPU, for wrapping its memory in a Tensor. Null for the host's targets.
std::shared_ptr<Device> open_device(const std::string& target, int device = 0);

}  // namespace ingot
