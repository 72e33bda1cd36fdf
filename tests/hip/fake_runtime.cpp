// HIP's entry points over the simulator. Work is done at once, but what real HIP would refuse or leave
// undefined is an error here: a dead handle, one of another device, or a graph changed before its launch was
// waited for.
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
#include "targets/hip/abi.h"
#include "targets/sim/processor.h"

using namespace ingot;
using namespace ingot::hip;
using testing::environment;

namespace {

constexpr Status no_device{100};
constexpr Status invalid_device{101};
constexpr Status invalid_handle{400};
constexpr Status illegal_state{401};
constexpr Status launch_failure{719};

thread_local int current_device = 0;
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

void require_stream(ihipStream_t* stream) {
  if (stream != nullptr) live(stream);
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
  *data = sim::device_memory().allocate(static_cast<std::int64_t>(bytes), 256);
  require(*data != nullptr, Status::out_of_memory);
  state().allocations[static_cast<char*>(*data)] = {current_device, type, bytes};
}

void release(void* data, MemoryType type) {
  require(allocation_at(data) != nullptr && allocation_at(data)->type == type);
  require(state().allocations.erase(static_cast<char*>(data)) == 1);
  sim::device_memory().release(data);
}

gpu::Chip chip_of(int device) { return sim::simulated_chip(state().architectures[device]); }

void run(const gpu::KernelStart& kernel) {
  sim::run_grid(kernel, chip_of(current_device).wave_size, ++state().launches);
}

}  // namespace

struct ihipStream_t {};
struct ihipEvent_t {
  bool has_timing;
  std::optional<std::chrono::steady_clock::time_point> time;
  decltype(State::queued) follows;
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
};
struct ihipGraph {
  std::vector<std::unique_ptr<hipGraphNode>> nodes;
};
struct hipGraphExec {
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

}  // namespace

extern "C" {

#define INGOT_EXPORT(name, Result, parameters) __attribute__((visibility("default"))) Result name parameters;
INGOT_HIP_FUNCTIONS(INGOT_EXPORT)

/// For tests of leaks: the handles that have not been destroyed.
__attribute__((visibility("default"))) int fake_hip_live_handles() {
  return static_cast<int>(state().handles.size());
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
    *properties = {.name = "Simulated Instinct", .sharedMemPerBlock = 64 << 10, .multiProcessorCount = 4};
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
  return enter(__func__, [&] { state().queued.clear(); });
}

Status hipMalloc(void** data, std::size_t bytes) {
  return enter(__func__, [&] { allocate(data, bytes, device_type); });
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
    require_stream(stream);
    require(is_on_device(from) == (kind != CopyKind::to_device) &&
            is_on_device(to) == (kind != CopyKind::to_host));
    for (const void* side : {from, static_cast<const void*>(to)}) {
      if (is_on_device(side)) sim::device_memory().check_range(side, static_cast<std::int64_t>(bytes));
    }
    std::memcpy(to, from, bytes);
  });
}
Status hipMemsetAsync(void* data, int value, std::size_t bytes, ihipStream_t* stream) {
  return enter(__func__, [&] {
    require_stream(stream);
    sim::device_memory().check_range(data, static_cast<std::int64_t>(bytes));
    std::memset(data, value, bytes);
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
  return enter(__func__, [&] { create(stream); });
}
Status hipStreamDestroy(ihipStream_t* stream) {
  return enter(__func__, [&] { destroy(stream); });
}
Status hipStreamSynchronize(ihipStream_t* stream) {
  return enter(__func__, [&] {
    require_stream(stream);
    std::erase_if(state().queued, [&](const auto& launch) { return launch.second == stream; });
  });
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
    require_stream(stream);
    live(event).time = std::chrono::steady_clock::now();
    event->follows = state().queued;
    std::erase_if(event->follows, [&](const auto& launch) { return launch.second != stream; });
  });
}
Status hipEventSynchronize(ihipEvent_t* event) {
  return enter(__func__, [&] {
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
    require_stream(stream);
    run(start_of(
        {{block_x, block_y, block_z}, extra, symbol, {grid_x, grid_y, grid_z}, parameters, shared_bytes}));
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
  return enter(__func__, [&] {
    require(std::set(earlier, earlier + count).size() == count);
    int level = 0;
    for (const hipGraphNode* before : std::span(earlier, count)) level = std::max(level, before->level + 1);
    *node = live(graph).nodes.emplace_back(new hipGraphNode{start_of(*parameters), level}).get();
  });
}
Status hipGraphInstantiate(hipGraphExec** executable, ihipGraph* graph, hipGraphNode**, char*, std::size_t) {
  return enter(__func__, [&] {
    // The latest node that may run goes first, so that a missing edge shows.
    hipGraphExec made;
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
  });
}
Status hipGraphLaunch(hipGraphExec* executable, ihipStream_t* stream) {
  return enter(__func__, [&] {
    require_stream(stream);
    for (const auto& [original, node] : live(executable).nodes) run(node.kernel);
    state().queued.emplace(executable, stream);
  });
}
}
