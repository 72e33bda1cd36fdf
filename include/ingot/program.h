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

/// The tensors that one stream of requests hands on from each to the next, in the target's memory: see
/// `Options::state`. Copies share them. Requests that use one State take turns.
class State {
 public:
  struct Impl;
  explicit State(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Goes back to the first values.
  void reset() const;
  /// Host copies of the tensors, by input name, once the queued requests have finished.
  std::map<std::string, Tensor> values() const;

 private:
  friend class Program;
  std::shared_ptr<Impl> impl_;
};

/// The end of a submitted request. Safe from many threads.
class Event {
 public:
  struct Impl;
  explicit Event(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Whether the work has finished, with or without a fault.
  bool done() const;
  /// Waits for the work, and throws an InputError if it met a fault.
  void wait() const;

 private:
  std::shared_ptr<Impl> impl_;
};

/// Inputs, outputs and state that have been bound once, to be run many times. Copies share them.
class Request {
 public:
  struct Impl;
  explicit Request(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  /// Queues a run on what the inputs hold now: on a driver's stream, or else on the default one.
  Event submit(std::uintptr_t stream = 0) const;
  /// Each submit writes the same tensors, unless their shapes depend on data or on a State that grows. Then
  /// these are the latest submit's.
  Outputs outputs() const;

 private:
  std::shared_ptr<Impl> impl_;
};

struct RunOptions {
  /// Buffers to write outputs into, by output name.
  std::map<std::string, Tensor> out;
  /// A driver's stream handle. With one, `run` returns once the work is queued on it.
  std::optional<std::uintptr_t> stream;
  /// Called now and then during a long request, on the calling thread. An exception from it stops the request
  /// and passes through.
  std::function<void()> check_interrupt;
  /// By default, the Program's own.
  std::optional<State> state;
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
  /// Neither lists the state.
  const std::vector<ValueInfo>& inputs() const;
  const std::vector<ValueInfo>& outputs() const;

  /// Inputs may have any strides and live anywhere. Outputs are dense, belong to the caller, and are on the
  /// device if any input was.
  Outputs run(const Inputs& inputs, const RunOptions& options = {}) const;
  /// Compiles any plan that the request lacks, and runs nothing.
  Request prepare(const Inputs& inputs, const std::map<std::string, Tensor>& out = {},
                  const std::optional<State>& state = {}) const;

  /// The first values go by input name, and are copied. The others are the model's own, or else zeros.
  State new_state(const std::map<std::string, Tensor>& first_values = {}) const;
  /// Resets the Program's own State.
  void reset() const;

  /// Replaces weights, by the model's names. A request sees all the old ones or all the new.
  void update_weights(const std::map<std::string, Tensor>& weights) const;

  /// Prepares the plan for inputs of these shapes. Inputs with fixed shapes may be left out.
  void warmup(const std::map<std::string, Extents>& shapes) const;
  /// Works on a copy of the State.
  std::vector<StepProfile> profile(const Inputs& inputs, const std::optional<State>& state = {}) const;
  std::map<std::string, std::int64_t> stats() const;

  /// Writes the file by rename, so that a reader sees the old one or the new one, whole.
  void save(const std::filesystem::path& file) const;
  /// What `save` writes.
  std::string serialize() const;

 private:
  /// Null if the Program has no state.
  std::shared_ptr<State::Impl> state_for(const std::optional<State>& given) const;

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
