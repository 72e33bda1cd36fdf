#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "ingot/options.h"
#include "ingot/program.h"
#include "ir/graph.h"
#include "opt/optimize.h"
#include "tensor/device.h"

namespace ingot {

class Alarms;
namespace gpu {
class GpuDevice;
}

/// What `Program::stats` reports.
struct Counters {
  std::atomic<std::int64_t> lowerings = 0;
  /// Kernels that the cache did not have.
  std::atomic<std::int64_t> kernels_compiled = 0;
  /// Kernels and library calls started one by one, and whole captured graphs started.
  std::atomic<std::int64_t> launches = 0;
  std::atomic<std::int64_t> replays = 0;
  /// Transfers of inputs to the device, and of results to the host.
  std::atomic<std::int64_t> uploads = 0;
  std::atomic<std::int64_t> downloads = 0;
  /// The most packed scratch that any one stage has needed, and the most bytes alive in it at once.
  std::atomic<std::int64_t> scratch_bytes = 0;
  std::atomic<std::int64_t> live_bytes = 0;
};

/// Where a device reports on one request's runs of an Executable, which must outlive it. It holds their
/// working memory, and so may be dropped only once they have finished.
class RunReport {
 public:
  virtual ~RunReport() = default;

  /// For runs that have finished. Moves their alarms to `alarms`, and gives the message of a fault, or "".
  virtual std::string take(Alarms& alarms) = 0;
};

/// One run of an Executable. The tensors are dense, in the graph's order, in the target's own memory, and
/// aligned to `TargetFeatures::alignment`. An output that an op::Update gives is the input that it updates.
/// No other output overlaps another tensor.
struct Call {
  std::span<const Tensor> inputs;
  std::span<const Tensor> outputs;
  Bindings bindings;
  Stream stream = 0;
  /// What op::Random reads. By default, the number of the executable's earlier runs.
  std::optional<std::uint64_t> run;
  /// The same for every call of one executable.
  bool is_in_loop = false;
  /// Where op::Watch reports on the host, if anywhere.
  Alarms* alarms = nullptr;
  /// For a device. A request's first run of an executable fills it, and its later runs pass it again.
  std::unique_ptr<RunReport>* report = nullptr;
  /// Unless 0, it names a prepared request: calls with one number have the same tensors and bindings.
  std::int64_t prepared = 0;
};

/// One stage, compiled. Many threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Computes the outputs, and throws an InputError for a fault. Given a `report`, a device only queues the
  /// work on the stream.
  virtual void run(const Call& call) = 0;
  /// Runs and times each step.
  virtual std::vector<StepProfile> profile(const Call& call) = 0;

  /// Another executable with the same kernels, for a graph that differs from this one's only in the elements
  /// of constants that have several. Null if the target has to compile that graph.
  virtual std::unique_ptr<Executable> with_weights(const Graph& /*graph*/) const { return nullptr; }
};

/// Compiled kernels and tuning choices, each under a key that names all that it depends on.
using CacheEntries = std::map<std::string, std::string>;

/// What the compiler and the runtime ask of a target, in place of its name.
struct TargetFeatures {
  /// Whether it computes apart from the host, so that each look at a result costs a round trip. Small
  /// branches then compute both sides, and loops run several iterations between looks.
  bool is_remote = false;
  /// Whether its kernels suit only sizes near those that they were chosen for.
  bool specialises_by_size = false;
  /// In bytes, for the tensors of a Call; never less than their elements' size.
  std::int64_t alignment = 1;
};

/// A place to run, opened for one Program with its Options and Counters, which outlive it. The executables of
/// one Target share kernels, and all those of a device share weights.
class Target {
 public:
  virtual ~Target() = default;

  /// "ref", "cpu", "cuda".
  virtual std::string name() const = 0;
  /// The processor's own name.
  virtual std::string description() const = 0;
  /// Null if the target computes in host memory, or compiles for a device that is absent.
  virtual std::shared_ptr<Device> device() const { return nullptr; }
  /// The same device, if it has a driver's streams and events.
  virtual gpu::GpuDevice* gpu_device() const { return nullptr; }
  virtual TargetFeatures features() const { return {}; }
  /// Nothing means that graphs run as they were lowered.
  virtual std::optional<OptimizeGoals> goals() const = 0;
  /// Whether it runs this layer, with a state of this type, faster whole than as a Loop. If so it must take
  /// the layer in 16 bits too. It may record guards.
  virtual bool takes_recurrent(const op::Recurrent& /*layer*/, const TensorType& /*state*/) const {
    return false;
  }

  /// Compiles a tidy graph that holds no Loop, Branch, ReadSizes or HostCall. It may record guards. The
  /// executable keeps the graph's symbols, and needs nothing else of it afterwards.
  virtual std::unique_ptr<Executable> compile(std::shared_ptr<const Graph> graph) = 0;

  /// What compiling has built or measured so far, for a saved program. Never called during `compile`.
  virtual CacheEntries cache_entries() const { return {}; }
  /// Offers `compile` the entries of a saved program, which may come from any target, chip or release.
  virtual void preload(const CacheEntries& /*entries*/) {}
};

}  // namespace ingot
