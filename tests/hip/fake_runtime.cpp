// HIP's entry points over the simulator. Work is done at once unless a test has stalled its stream. What real
// HIP would refuse or leave undefined is an error here: a dead handle, one of another device, a graph changed
// before its launch was waited for, or a call that a capture forbids.
//
// FAKE_HIP_CHIPS lists the devices' architectures, and FAKE_HIP_VERSION is the runtime's. See also
// failures.h.
#include <elf.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <set>
#include <sstream>
#include <utility>

#include "base/check.h"
#include "failures.h"
#include "lanes.h"
#include "targets/hip/abi.h"
#include "targets/sim/sm.h"

using namespace ingot;
using namespace ingot::hip;
using testing::environment;
using testing::Lane;

struct ihipStream_t {
  std::shared_ptr<Lane> lane;
};

namespace {

constexpr Status no_device{100};
constexpr Status invalid_device{101};
constexpr Status invalid_handle{400};
constexpr Status illegal_state{401};
constexpr Status launch_failure{719};
constexpr Status capture_unsupported{900};

thread_local int current_device = 0;
thread_local CaptureMode capture_mode = CaptureMode::global;
thread_local Status last_error = Status::success;

struct Allocation {
  int device;
  MemoryType type;
  std::size_t bytes;
};

/// Never destroyed, since Ingot's statics may outlive this library's.
struct State {
  std::recursive_mutex mutex;
  std::vector<std::string> architectures;
  /// The device of each live handle.
  std::map<const void*, int> handles;
  std::map<const char*, Allocation> allocations;
  /// The streams of the launches that nothing has waited for.
  std::set<std::pair<const hipGraphExec*, const ihipStream_t*>> queued;
  std::uint64_t launches = 0;
  std::vector<std::shared_ptr<Lane>> lanes;
  /// The one capture that may be in progress, and the number of those begun.
  ihipGraph* capture = nullptr;
  unsigned long long captures = 0;
  /// The most kernels that have been updated in one instance of a graph.
  int most_updates = 0;
};

State& state() {
  static State* const one = [] {
    auto* made = new State;
    std::istringstream list(environment("FAKE_HIP_CHIPS", "gfx942:sramecc+:xnack-,gfx942:sramecc+:xnack-"));
    for (std::string name; std::getline(list, name, ',');) made->architectures.push_back(name);
    return made;
  }();
  return *one;
}

void require(bool condition, Status otherwise = Status::invalid_value) {
  if (!condition) throw otherwise;
}

/// The body of an entry point, which throws its errors.
Status enter(const char* function, const std::function<void()>& body) try {
  const std::lock_guard lock(state().mutex);
  const unsigned injected = testing::injected_failure(function);
  require(injected == 0, Status{injected});
  body();
  return Status::success;
} catch (Status status) {
  return last_error = status;
} catch (const Error& error) {
  std::fprintf(stderr, "%s: %s\n", function, error.what());
  return last_error = launch_failure;
}

template <class T>
void create(T** handle, T value = {}) {
  *handle = new T(std::move(value));
  state().handles[*handle] = current_device;
}

template <class T>
T& live(T* handle) {
  require(state().handles.contains(handle) && state().handles[handle] == current_device, invalid_handle);
  return *handle;
}

template <class T>
void destroy(T* handle) {
  state().handles.erase(&live(handle));
  delete handle;
}

std::shared_ptr<Lane> make_lane() { return state().lanes.emplace_back(std::make_shared<Lane>()); }

const std::shared_ptr<Lane>& lane_of(ihipStream_t* stream) {
  static const std::shared_ptr<Lane> of_default = make_lane();
  thread_local const std::shared_ptr<Lane> of_thread = make_lane();
  if (stream == nullptr) return of_default;
  return reinterpret_cast<std::uintptr_t>(stream) == stream_per_thread ? of_thread : live(stream).lane;
}

/// For a call that a capture allows only in the relaxed mode.
void require_safe() {
  require(state().capture == nullptr || capture_mode == CaptureMode::relaxed, capture_unsupported);
}

void require_idle(const hipGraphExec* graph) {
  require(std::ranges::none_of(state().queued, [&](const auto& launch) { return launch.first == graph; }),
          illegal_state);
}

void require_device(int device) {
  require(device >= 0 && device < std::ssize(state().architectures), invalid_device);
}

const Allocation* allocation_at(const void* address) {
  const auto* byte = static_cast<const char*>(address);
  auto found = state().allocations.upper_bound(byte);
  if (found == state().allocations.begin()) return nullptr;
  --found;
  return byte < found->first + found->second.bytes ? &found->second : nullptr;
}

constexpr MemoryType device_type{2};

bool is_on_device(const void* address) {
  const Allocation* allocation = allocation_at(address);
  return allocation != nullptr && allocation->type == device_type;
}

void allocate(void** data, std::size_t bytes, MemoryType type) {
  require_safe();
  *data = sim::device_memory().allocate(static_cast<std::int64_t>(bytes), 256);
  require(*data != nullptr, Status::out_of_memory);
  state().allocations[static_cast<char*>(*data)] = {current_device, type, bytes};
}

void release(void* data, MemoryType type) {
  if (state().capture != nullptr) std::abort();
  require(allocation_at(data) != nullptr && allocation_at(data)->type == type);
  require(state().allocations.erase(static_cast<char*>(data)) == 1);
  sim::device_memory().release(data);
}

gpu::Chip chip_of(int device) { return sim::simulated_chip(state().architectures[device]); }

void run(const gpu::KernelStart& kernel) {
  sim::run_grid(kernel, chip_of(current_device).wave_size, ++state().launches);
}

}  // namespace

struct ihipEvent_t {
  bool has_timing;
  std::optional<std::chrono::steady_clock::time_point> time;
  decltype(State::queued) follows;
  /// It comes after this much of a lane's work. Null if it was recorded in a capture.
  std::shared_ptr<Lane> lane;
  std::size_t position;
};
struct ihipModuleSymbol_t {
  std::unique_ptr<sim::HostFunction> function;
};
struct ihipModule_t {
  std::string code;
  ihipModuleSymbol_t* symbol;
};
struct hipGraphNode {
  gpu::KernelStart kernel;
  /// The length of the longest chain of nodes that it waits for.
  int level;
  /// In place of the kernel, what a child graph had captured.
  std::vector<testing::Work> work;
};
struct ihipGraph {
  std::vector<std::unique_ptr<hipGraphNode>> nodes;
  testing::Captured captured;
};
struct hipUserObject {
  std::shared_ptr<void> life;
};
struct hipGraphExec {
  testing::Captured captured;
  int updates = 0;
  std::vector<std::pair<const hipGraphNode*, hipGraphNode>> nodes;
};

namespace {

/// Copies as many bytes of arguments as the kernel declares.
gpu::KernelStart start_of(const KernelNode& node) {
  const sim::HostFunction& function = *live(static_cast<ihipModuleSymbol_t*>(node.func)).function;
  require(node.blockDim.y == 1 && node.blockDim.z == 1 && node.extra == nullptr);
  require(node.sharedMemBytes <= chip_of(current_device).shared_bytes_per_block);
  gpu::KernelStart kernel = {&function,
                             {node.gridDim.x, node.gridDim.y, node.gridDim.z},
                             static_cast<int>(node.blockDim.x),
                             static_cast<int>(node.sharedMemBytes)};
  kernel.arguments.resize(divide_up(function.limits.argument_bytes, sizeof(gpu::KernelStart::Line)));
  std::memcpy(kernel.arguments.data(), node.kernelParams[0], function.limits.argument_bytes);
  return kernel;
}

hipGraphNode* add_node(ihipGraph* graph, std::span<hipGraphNode* const> earlier, hipGraphNode node) {
  require(std::set(earlier.begin(), earlier.end()).size() == earlier.size());
  for (const hipGraphNode* before : earlier) node.level = std::max(node.level, before->level + 1);
  return live(graph).nodes.emplace_back(std::make_unique<hipGraphNode>(std::move(node))).get();
}

}  // namespace

void testing::submit(ihipStream_t* stream, Work work) {
  const std::lock_guard lock(state().mutex);
  lane_of(stream)->submit(std::move(work));
}

extern "C" {

#define INGOT_EXPORT(name, Result, parameters) __attribute__((visibility("default"))) Result name parameters;
INGOT_HIP_FUNCTIONS(INGOT_EXPORT)

/// For tests of leaks: the handles that have not been destroyed.
__attribute__((visibility("default"))) int fake_hip_live_handles() {
  return static_cast<int>(state().handles.size());
}

__attribute__((visibility("default"))) int fake_hip_allocations() {
  return static_cast<int>(state().allocations.size());
}
__attribute__((visibility("default"))) int fake_hip_most_updates() { return state().most_updates; }
/// For tests of races. See Lane.
__attribute__((visibility("default"))) Status fake_hip_stall(ihipStream_t* stream) {
  return enter(__func__, [&] { lane_of(stream)->is_stalled = true; });
}
__attribute__((visibility("default"))) int fake_hip_pending(ihipStream_t* stream) {
  return static_cast<int>(lane_of(stream)->pending.size());
}

Status hipStreamBeginCapture(ihipStream_t* stream, CaptureMode) {
  return enter(__func__, [&] {
    require(state().capture == nullptr);
    create(&state().capture);
    ++state().captures;
    lane_of(stream)->capture = &state().capture->captured;
  });
}
Status hipStreamEndCapture(ihipStream_t* stream, ihipGraph** graph) {
  return enter(__func__, [&] {
    require(std::exchange(lane_of(stream)->capture, nullptr) != nullptr);
    *graph = std::exchange(state().capture, nullptr);
  });
}

Status hipRuntimeGetVersion(int* version) {
  return enter(__func__, [&] { *version = std::stoi(environment("FAKE_HIP_VERSION", "70125424")); });
}
Status hipInit(unsigned flags) {
  return enter(__func__, [&] {
    require(flags == 0);
    require(!state().architectures.empty(), no_device);
  });
}

const char* hipGetErrorName(Status status) {
  thread_local std::string name;
  return (name = text("hipError{}", static_cast<unsigned>(status))).c_str();
}
const char* hipGetErrorString(Status) { return "the test library refused"; }
Status hipGetLastError() { return std::exchange(last_error, Status::success); }

Status hipGetDeviceCount(int* count) {
  return enter(__func__, [&] { *count = static_cast<int>(state().architectures.size()); });
}
Status hipGetDevicePropertiesR0600(DeviceProperties* properties, int device) {
  return enter(__func__, [&] {
    require_device(device);
    const std::size_t shared_bytes = (state().architectures[device].starts_with("gfx950") ? 160 : 64) << 10;
    *properties = {.name = "Simulated Instinct", .sharedMemPerBlock = shared_bytes, .multiProcessorCount = 4};
    state().architectures[device].copy(properties->gcnArchName, sizeof(properties->gcnArchName) - 1);
  });
}
Status hipGetDevice(int* device) {
  return enter(__func__, [&] { *device = current_device; });
}
Status hipSetDevice(int device) {
  return enter(__func__, [&] {
    require_device(device);
    current_device = device;
  });
}
Status hipDeviceSynchronize() {
  return enter(__func__, [&] {
    require(state().capture == nullptr, capture_unsupported);
    for (const auto& lane : state().lanes) lane->finish();
    state().queued.clear();
  });
}

Status hipMalloc(void** data, std::size_t bytes) {
  return enter(__func__, [&] { allocate(data, bytes, device_type); });
}
Status hipMemGetInfo(std::size_t* free, std::size_t* total) {
  return enter(__func__, [&] { *free = *total = std::size_t{1} << 30; });
}
Status hipFree(void* data) {
  return enter(__func__, [&] { release(data, device_type); });
}
Status hipHostMalloc(void** data, std::size_t bytes, unsigned) {
  return enter(__func__, [&] { allocate(data, bytes, MemoryType::host); });
}
Status hipHostFree(void* data) {
  return enter(__func__, [&] { release(data, MemoryType::host); });
}
Status hipMemcpyAsync(void* to, const void* from, std::size_t bytes, CopyKind kind, ihipStream_t* stream) {
  return enter(__func__, [&] {
    Lane& lane = *lane_of(stream);
    require(is_on_device(from) == (kind != CopyKind::to_device) &&
            is_on_device(to) == (kind != CopyKind::to_host));
    for (const void* side : {from, static_cast<const void*>(to)}) {
      if (is_on_device(side)) sim::device_memory().check_range(side, static_cast<std::int64_t>(bytes));
    }
    if (allocation_at(from) != nullptr && allocation_at(to) != nullptr)
      return lane.submit([=] { std::memcpy(to, from, bytes); });
    // One side is pageable, and is done with on return.
    require(lane.capture == nullptr, capture_unsupported);
    if (kind == CopyKind::to_device)
      return lane.submit([to, copy = std::string(static_cast<const char*>(from), bytes)] {
        copy.copy(static_cast<char*>(to), copy.size());
      });
    lane.finish();
    std::memcpy(to, from, bytes);
  });
}
Status hipMemsetAsync(void* data, int value, std::size_t bytes, ihipStream_t* stream) {
  return enter(__func__, [&] {
    sim::device_memory().check_range(data, static_cast<std::int64_t>(bytes));
    lane_of(stream)->submit([=] { std::memset(data, value, bytes); });
  });
}
Status hipPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  return enter(__func__, [&] {
    const Allocation* allocation = allocation_at(address);
    *attributes =
        allocation != nullptr ? PointerAttributes{allocation->type, allocation->device} : PointerAttributes{};
  });
}

Status hipStreamCreateWithFlags(ihipStream_t** stream, unsigned) {
  return enter(__func__, [&] { create(stream, {make_lane()}); });
}
Status hipStreamDestroy(ihipStream_t* stream) {
  return enter(__func__, [&] {
    live(stream).lane->finish();
    destroy(stream);
  });
}
Status hipStreamSynchronize(ihipStream_t* stream) {
  return enter(__func__, [&] {
    require_safe();
    require(lane_of(stream)->capture == nullptr, capture_unsupported);
    lane_of(stream)->finish();
    std::erase_if(state().queued, [&](const auto& launch) { return launch.second == stream; });
  });
}
Status hipStreamWaitEvent(ihipStream_t* stream, ihipEvent_t* event, unsigned) {
  return enter(__func__, [&] {
    require((live(event).lane == nullptr) == (lane_of(stream)->capture != nullptr), capture_unsupported);
    if (event->lane)
      lane_of(stream)->submit([lane = event->lane, end = event->position] { lane->finish(end); });
  });
}
Status hipLaunchHostFunc(ihipStream_t* stream, void (*function)(void*), void* argument) {
  return enter(__func__, [&] { lane_of(stream)->submit([=] { function(argument); }); });
}

Status hipStreamGetCaptureInfo_v2(ihipStream_t* stream, CaptureStatus* status, unsigned long long* number,
                                  ihipGraph** graph, hipGraphNode* const**, std::size_t*) {
  return enter(__func__, [&] {
    *status = lane_of(stream)->capture != nullptr ? CaptureStatus::active : CaptureStatus::none;
    *number = state().captures;
    *graph = state().capture;
  });
}
Status hipThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return enter(__func__, [&] { std::swap(*mode, capture_mode); });
}
Status hipUserObjectCreate(hipUserObject** object, void* data, void (*drop)(void*), unsigned count,
                           unsigned flags) {
  return enter(__func__, [&] {
    require(count == 1 && flags == user_object_no_destructor_sync);
    create(object, {std::shared_ptr<void>(data, drop)});
  });
}
Status hipUserObjectRelease(hipUserObject* object, unsigned) {
  return enter(__func__, [&] { destroy(object); });
}
Status hipGraphRetainUserObject(ihipGraph* graph, hipUserObject* object, unsigned, unsigned) {
  return enter(__func__, [&] { live(graph).captured.objects.push_back(live(object).life); });
}

Status hipEventCreateWithFlags(ihipEvent_t** event, unsigned flags) {
  return enter(__func__, [&] { create(event, {.has_timing = (flags & event_without_timing) == 0}); });
}
Status hipEventDestroy(ihipEvent_t* event) {
  // HIP takes this one on any device.
  return enter(__func__, [&] {
    require(state().handles.erase(event) == 1, invalid_handle);
    delete event;
  });
}
Status hipEventRecord(ihipEvent_t* event, ihipStream_t* stream) {
  return enter(__func__, [&] {
    live(event).time = std::chrono::steady_clock::now();
    event->lane = lane_of(stream)->capture == nullptr ? lane_of(stream) : nullptr;
    event->position = lane_of(stream)->submitted;
    event->follows = state().queued;
    std::erase_if(event->follows, [&](const auto& launch) { return launch.second != stream; });
  });
}
Status hipEventQuery(ihipEvent_t* event) {
  return enter(__func__, [&] {
    require_safe();
    require(live(event).lane != nullptr, capture_unsupported);
    require(event->lane->has_done(event->position), Status::not_ready);
  });
}
Status hipEventSynchronize(ihipEvent_t* event) {
  return enter(__func__, [&] {
    require_safe();
    require(live(event).lane != nullptr, capture_unsupported);
    event->lane->finish(event->position);
    for (const auto& launch : live(event).follows) state().queued.erase(launch);
  });
}
Status hipEventElapsedTime(float* milliseconds, ihipEvent_t* start, ihipEvent_t* end) {
  return enter(__func__, [&] {
    require(live(start).has_timing && live(end).has_timing && start->time && end->time, invalid_handle);
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

Status hipModuleLoadData(ihipModule_t** module, const void* image) {
  return enter(__func__, [&] {
    const auto* header = static_cast<const Elf64_Ehdr*>(image);
    require(std::memcmp(header->e_ident, ELFMAG, SELFMAG) == 0);
    create(module,
           {{static_cast<const char*>(image), header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr)}});
  });
}
Status hipModuleUnload(ihipModule_t* module) {
  return enter(__func__, [&] {
    if (live(module).symbol != nullptr) destroy(module->symbol);
    destroy(module);
  });
}
Status hipModuleGetFunction(ihipModuleSymbol_t** symbol, ihipModule_t* module, const char* name) {
  return enter(__func__, [&] {
    create(symbol, {std::make_unique<sim::HostFunction>(live(module).code, name, sim::machine())});
    module->symbol = *symbol;
  });
}
Status hipModuleLaunchKernel(ihipModuleSymbol_t* symbol, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                             ihipStream_t* stream, void** parameters, void** extra) {
  return enter(__func__, [&] {
    const gpu::KernelStart kernel = start_of(
        {{block_x, block_y, block_z}, extra, symbol, {grid_x, grid_y, grid_z}, parameters, shared_bytes});
    lane_of(stream)->submit([kernel] { run(kernel); });
  });
}

Status hipGraphCreate(ihipGraph** graph, unsigned) {
  return enter(__func__, [&] { create(graph); });
}
Status hipGraphDestroy(ihipGraph* graph) {
  return enter(__func__, [&] { destroy(graph); });
}
Status hipGraphAddKernelNode(hipGraphNode** node, ihipGraph* graph, hipGraphNode* const* earlier,
                             std::size_t count, const KernelNode* parameters) {
  return enter(__func__, [&] { *node = add_node(graph, {earlier, count}, {start_of(*parameters)}); });
}
Status hipGraphAddChildGraphNode(hipGraphNode** node, ihipGraph* graph, hipGraphNode* const* earlier,
                                 std::size_t count, ihipGraph* child) {
  return enter(__func__,
               [&] { *node = add_node(graph, {earlier, count}, {.work = live(child).captured.work}); });
}
Status hipGraphKernelNodeSetParams(hipGraphNode* node, const KernelNode* parameters) {
  return enter(__func__, [&] { node->kernel = start_of(*parameters); });
}
Status hipGraphInstantiate(hipGraphExec** executable, ihipGraph* graph, hipGraphNode**, char*, std::size_t) {
  return enter(__func__, [&] {
    // The latest node that may run goes first, so that a missing edge shows.
    hipGraphExec made = {live(graph).captured};
    for (const auto& node : live(graph).nodes) made.nodes.emplace(made.nodes.begin(), node.get(), *node);
    std::ranges::stable_sort(made.nodes, {}, [](const auto& node) { return node.second.level; });
    create(executable, std::move(made));
  });
}
Status hipGraphExecDestroy(hipGraphExec* executable) {
  return enter(__func__, [&] {
    require_idle(executable);
    destroy(executable);
  });
}
Status hipGraphExecKernelNodeSetParams(hipGraphExec* executable, hipGraphNode* node,
                                       const KernelNode* parameters) {
  return enter(__func__, [&] {
    require_idle(executable);
    auto& nodes = live(executable).nodes;
    const auto found = std::ranges::find(nodes, node, [](const auto& pair) { return pair.first; });
    require(found != nodes.end());
    found->second.kernel = start_of(*parameters);
    state().most_updates = std::max(state().most_updates, ++executable->updates);
  });
}
Status hipGraphLaunch(hipGraphExec* executable, ihipStream_t* stream) {
  return enter(__func__, [&] {
    Lane& lane = *lane_of(stream);
    require(lane.capture == nullptr, capture_unsupported);
    for (const auto& [original, node] : live(executable).nodes) {
      if (node.kernel.function != nullptr) lane.submit([kernel = node.kernel] { run(kernel); });
      for (const testing::Work& work : node.work) lane.submit(work);
    }
    for (const testing::Work& work : executable->captured.work) lane.submit(work);
    state().queued.emplace(executable, stream);
  });
}
}
