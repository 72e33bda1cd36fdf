#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "targets/gpu/codegen/embedded_headers.h"
#include "targets/gpu/device/stream_identity.h"
#include "targets/gpu/providers/provider.h"

namespace ingot::gpu {

/// What builds kernels for one chip. It needs no device, and is safe from many threads.
class Toolchain {
 public:
  virtual ~Toolchain() = default;

  virtual const Chip& chip() const = 0;
  /// All that decides a code object besides the source: the compiler, its version, the flags and the chip.
  virtual std::string identity() const = 0;
  /// For the names of dumped code objects: ".cubin".
  virtual std::string code_extension() const = 0;
  /// False where the machine has no compiler, so that only a saved program's kernels can run.
  virtual bool can_compile() const { return true; }
  /// The code object. Throws an InternalError that holds the compiler's messages.
  virtual std::string compile(const std::string& source, std::span<const EmbeddedHeader> headers) const = 0;
  /// Ingot's kernels for this architecture alone. Null if there are none.
  virtual std::shared_ptr<const KernelProvider> native_provider() const { return nullptr; }
};

/// A kernel that a driver has loaded.
class Function {
 public:
  virtual ~Function() = default;
};

/// All that one start of a kernel takes.
struct KernelStart {
  /// Storage for the kernel's `Arguments`, at their strictest alignment.
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
    bool operator==(const Line&) const = default;
  };

  const Function* function = nullptr;
  std::array<unsigned, 3> grid = {};
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  bool is_cooperative = false;
  std::vector<Line> arguments;

  bool operator==(const KernelStart&) const = default;
};

/// A CUDA graph or a HIP graph: launches that are replayed as one. Capturing it runs nothing and touches no
/// data.
class GraphCapture {
 public:
  virtual ~GraphCapture() = default;

  /// Nodes are numbered from 0 as they are added, and each waits for those in `after`. A kernel's arguments
  /// are copied. A `dependent` kernel uses PDL: it may start while those that it waits for finish.
  virtual void add_kernel(const KernelStart& kernel, std::span<const int> after, bool dependent) = 0;
  /// Adds whatever `call` queues on the stream that it is given.
  virtual void add_call(const std::function<void(Stream)>& call, std::span<const int> after) = 0;
  virtual void finish() = 0;

  /// Gives a finished graph's kernel a new grid and arguments. Queued launches keep the old ones.
  virtual void update(int node, const KernelStart& kernel) = 0;
  virtual void launch(Stream stream) = 0;
};

/// A point in a stream's work. It outlives the stream.
class Event {
 public:
  virtual ~Event() = default;

  /// Moves it to the end of what is on the stream now.
  virtual void record(Stream stream) = 0;
  /// These two are not for an event that was recorded in a capture.
  virtual bool is_passed() = 0;
  virtual void wait() = 0;
  /// Makes the stream's later work wait for it.
  virtual void precede(Stream stream) = 0;
};

enum class CopyDirection : std::uint8_t { to_device, to_host, on_device };

/// One GPU, as its vendor's driver presents it. Safe from any thread. Failures throw a DeviceError.
class Driver {
 public:
  virtual ~Driver() = default;

  /// The target's name, such as "cuda".
  virtual std::string platform() const = 0;
  virtual int ordinal() const = 0;
  virtual std::string device_name() const = 0;
  virtual const Chip& chip() const = 0;
  /// The size of the last level of cache.
  virtual std::int64_t cache_bytes() const = 0;
  /// Throws if the platform's compiler is absent.
  virtual std::shared_ptr<const Toolchain> toolchain() = 0;
  /// Calls into the vendor's libraries. Null if there are none.
  virtual std::shared_ptr<const KernelProvider> vendor_provider() const { return nullptr; }

  /// Makes this the thread's GPU. Returns whether `leave` must undo that. The functions below do it
  /// themselves; descriptors and library calls need it done.
  virtual bool enter() noexcept { return false; }
  virtual void leave() noexcept {}

  /// Device memory, or pinned memory that kernels reach at the same address. Null if there is too little.
  virtual void* allocate(std::int64_t bytes, Memory memory) = 0;
  /// First waits for queued work that may use the memory.
  virtual void release(void* data, Memory memory) noexcept = 0;
  /// Whether anyone has pinned the host's memory at this address.
  virtual bool is_pinned(const void* /*address*/) { return false; }
  /// Pageable host memory has been read, or written, when this returns. Pinned memory has not.
  virtual void copy(const void* from, void* to, std::int64_t bytes, CopyDirection direction,
                    Stream stream) = 0;
  virtual void fill(void* data, std::uint8_t value, std::int64_t bytes, Stream stream) = 0;

  /// A stream that does not wait for the default one.
  virtual Stream create_stream() = 0;
  /// A stream that waits for the default one and is waited for by it, but not for others of its kind. Where
  /// there are none such, the default stream.
  virtual Stream create_ordered_stream() { return 0; }
  virtual void destroy_stream(Stream stream) noexcept = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Waits for every stream, and returns whether it could. A failure is left for the next call to report.
  virtual bool drain() noexcept = 0;
  virtual StreamIdentity identify(Stream stream) { return {stream}; }
  virtual std::unique_ptr<Event> create_event() = 0;
  /// Queues a call of `function`, which must not use the driver.
  virtual void call_on_host(Stream stream, void (*function)(void*), void* argument) = 0;

  /// The graph that `stream` is being captured into drops `token` once it and its instances are gone and
  /// their launches have finished, on a thread where the driver must not be used.
  virtual void give_to_graph(Stream /*stream*/, std::shared_ptr<void> /*token*/) {}
  /// Lets `work` allocate, and wait for streams that are not captured, which a capture forbids by default.
  virtual void beside_capture(const std::function<void()>& work) { work(); }

  /// Waits for the work that `queue` puts on the stream, and returns the microseconds that the device took.
  virtual double time(Stream stream, const std::function<void()>& queue) = 0;
  /// Whether captured graphs are dependable enough to time kernels with, even where the user asked for no
  /// replay.
  virtual bool times_by_replay() const { return true; }

  virtual std::unique_ptr<Function> load(const std::string& code, const std::string& symbol) = 0;
  /// A `dependent` kernel uses PDL: it may start while the kernel before it finishes.
  virtual void launch(const KernelStart& kernel, Stream stream, bool dependent) = 0;
  virtual std::unique_ptr<GraphCapture> begin_graph_capture() = 0;

  /// Names what this thread queues until `end_range`, for the platform's profiler. Ranges nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() noexcept {}
};

/// A profiler's range for a scope.
class NamedRange {
 public:
  NamedRange(Driver& driver, const char* name) : driver_(driver) { driver.begin_range(name); }
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange() { driver_.end_range(); }

 private:
  Driver& driver_;
};

/// Makes a driver's GPU the thread's own for a scope.
class OnDevice {
 public:
  explicit OnDevice(Driver& driver) : entered_(driver.enter() ? &driver : nullptr) {}
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (entered_ != nullptr) entered_->leave();
  }

 private:
  Driver* entered_;
};

/// A stream for the length of one job.
class OwnedStream {
 public:
  explicit OwnedStream(Driver& driver) : driver_(driver), stream_(driver.create_stream()) {}
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream() { driver_.destroy_stream(stream_); }

  operator Stream() const { return stream_; }

 private:
  Driver& driver_;
  Stream stream_;
};

}  // namespace ingot::gpu
