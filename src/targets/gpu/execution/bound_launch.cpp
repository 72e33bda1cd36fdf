#include "targets/gpu/execution/bound_launch.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/check.h"

namespace ingot::gpu {
namespace {

constexpr std::size_t word_bytes = 8;
constexpr std::size_t descriptor_words = 16;

/// Positions in `Arguments`, in words.
std::size_t state_position(const Kernel& kernel) { return kernel.descriptors.size() * descriptor_words; }
std::size_t pointers_position(const Kernel& kernel) { return state_position(kernel) + 1; }
std::size_t sizes_position(const Kernel& kernel) {
  return pointers_position(kernel) + kernel.pointers.size();
}

std::array<unsigned, 3> checked_grid(const Kernel& kernel, Bindings bindings) {
  constexpr Grid limits = {std::int64_t{1} << 31, 1 << 16, 1 << 16};
  const Grid grid = kernel.grid(bindings);
  std::array<unsigned, 3> checked = {};
  for (int axis = 0; axis < 3; ++axis) {
    if (grid[axis] < 1 || grid[axis] >= limits[axis]) {
      fail<UnsupportedError>("the kernel {} needs {} blocks on axis {} of its grid, but a launch has 1 to {}",
                             kernel.name, grid[axis], axis, limits[axis] - 1);
    }
    checked[axis] = static_cast<unsigned>(grid[axis]);
  }
  return checked;
}

std::unique_ptr<GraphCapture> capture_in_order(Driver& driver, std::span<const BoundLaunch> launches,
                                               bool pdl) {
  std::unique_ptr<GraphCapture> graph = driver.begin_graph_capture();
  launches.front().capture(*graph, {}, false);
  for (int previous = 0; previous + 1 < std::ssize(launches); ++previous) {
    const BoundLaunch& launch = launches[previous + 1];
    launch.capture(*graph, {&previous, 1}, pdl && may_overlap(launches[previous], launch));
  }
  graph->finish();
  return graph;
}

}  // namespace

std::vector<int> ReadyLaunch::buffers() const {
  if (kernel() == nullptr) return std::get<LibraryCall>(launch).buffers;
  std::vector<int> named;
  for (const Descriptor& descriptor : kernel()->descriptors) named.push_back(descriptor.buffer);
  for (const Kernel::Pointer& pointer : kernel()->pointers) named.push_back(pointer.buffer);
  return named;
}

void collect_kernels(const std::vector<Launch>& launches, std::vector<const Kernel*>& kernels) {
  for (const Launch& launch : launches) {
    if (const auto* kernel = std::get_if<Kernel>(&launch)) kernels.push_back(kernel);
  }
}

std::vector<ReadyLaunch> make_ready(std::vector<Launch> launches, KernelCache& cache) {
  std::vector<ReadyLaunch> all;
  for (Launch& launch : launches) {
    ReadyLaunch& ready = all.emplace_back(ReadyLaunch{std::move(launch)});
    if (auto* kernel = std::get_if<Kernel>(&ready.launch)) {
      INGOT_CHECK(kernel->shared_bytes <= cache.toolchain().chip().shared_bytes_per_block);
      ready.function = cache.function(*kernel);
      kernel->source = std::string();
    }
  }
  return all;
}

BoundLaunch::BoundLaunch(const ReadyLaunch& ready, const Placement& placement)
    : ready_(&ready), placement_(&placement) {
  const Kernel* kernel = ready.kernel();
  if (kernel == nullptr) return;
  start_ = {ready.function,  checked_grid(*kernel, placement.bindings),
            kernel->threads, kernel->shared_bytes,
            kernel->cluster, kernel->is_cooperative};
  const std::size_t sizes = sizes_position(*kernel);
  start_.arguments.resize(divide_up((sizes + kernel->sizes.size()) * word_bytes, sizeof(KernelStart::Line)));
  set_word(state_position(*kernel), placement.state);
  for (int i = 0; i < std::ssize(kernel->sizes); ++i) {
    set_word(sizes + i, i == kernel->fault_base ? ready.first_fault : kernel->sizes[i](placement.bindings));
  }
  write_addresses(-1);
}

void BoundLaunch::set_word(std::size_t position, std::uint64_t value) {
  std::memcpy(reinterpret_cast<std::byte*>(start_.arguments.data()) + position * word_bytes, &value,
              word_bytes);
}

void BoundLaunch::write_addresses(int buffer) {
  const Kernel& kernel = *ready_->kernel();
  auto* destination = reinterpret_cast<std::byte*>(start_.arguments.data());
  for (const Descriptor& descriptor : kernel.descriptors) {
    if (buffer < 0 || descriptor.buffer == buffer) {
      descriptor.encode(placement_->addresses[descriptor.buffer], placement_->bindings, destination);
    }
    destination += descriptor_words * word_bytes;
  }
  std::size_t position = pointers_position(kernel);
  for (const Kernel::Pointer& pointer : kernel.pointers) {
    if (buffer < 0 || pointer.buffer == buffer) {
      set_word(position,
               placement_->addresses[pointer.buffer] + pointer.byte_offset.evaluate(placement_->bindings));
    }
    ++position;
  }
}

void BoundLaunch::follow(int buffer) { write_addresses(buffer); }

bool BoundLaunch::resize() {
  BoundLaunch resized(*ready_, *placement_);
  if (resized.start_ == start_) return false;
  start_ = std::move(resized.start_);
  return true;
}

void BoundLaunch::launch(Driver& driver, Stream stream, bool dependent) const {
  if (is_kernel()) return driver.launch(start_, stream, dependent);
  std::get<LibraryCall>(ready_->launch).run(placement_->addresses, placement_->bindings, stream);
}

void BoundLaunch::capture(GraphCapture& graph, std::span<const int> after, bool dependent) const {
  if (is_kernel()) return graph.add_kernel(start_, after, dependent);
  const auto& call = std::get<LibraryCall>(ready_->launch);
  graph.add_call([&](Stream stream) { call.run(placement_->addresses, placement_->bindings, stream); },
                 after);
}

double time_in_order(Driver& driver, std::span<const BoundLaunch> launches, Stream stream, bool pdl,
                     const std::function<void()>& prepare) {
  // The first try also uploads the captured graph and the kernels' code. Other work on the device only
  // lengthens a try, and seldom two by the same amount.
  constexpr std::size_t fewest_tries = 3;
  constexpr std::size_t most_tries = 10;
  constexpr double agreement = 1.03;
  const std::unique_ptr<GraphCapture> graph =
      driver.times_by_replay() ? capture_in_order(driver, launches, pdl) : nullptr;
  const auto queue = [&] {
    if (graph) return graph->launch(stream);
    for (const BoundLaunch& launch : launches) launch.launch(driver, stream, false);
  };
  std::vector<double> times;
  while (times.size() < fewest_tries || (times.size() < most_tries && times[1] > agreement * times[0])) {
    prepare();
    times.push_back(driver.time(stream, queue));
    std::ranges::sort(times);
  }
  return times[0];
}

}  // namespace ingot::gpu
