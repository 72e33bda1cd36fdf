#include "runtime/queue.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "base/log.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot::runtime {
namespace {

// Up to here a transfer's fixed cost outweighs the extra copy into a shared block.
constexpr std::int64_t most_coalesced_bytes = 256 << 10;

constexpr std::string_view waits_for_host = "an output, a size or a condition has to reach the host";

Tensor part_of(const Tensor& block, std::int64_t offset, DType dtype, Extents shape) {
  return {dtype,          std::move(shape), {}, block.data_as<char>() + offset, block.owner(),
          block.memory(), block.device()};
}

void add_once(Executables& list, const std::shared_ptr<Executable>& executable) {
  if (std::ranges::find(list, executable) == list.end()) list.push_back(executable);
}

/// A stage that only a list of unchecked work holds belongs to a plan that has left the cache.
bool is_retired(const std::shared_ptr<Executable>& executable) { return executable.use_count() == 1; }

}  // namespace

Engine::Engine(Options chosen, const OpenTarget& open)
    : options(std::move(chosen)),
      target(open(options, counters)),
      device(target->device()),
      gpu(target->gpu_device()),
      features(target->features()) {}

Queue::Queue(Engine& engine, Stream stream, bool results_go_to_host)
    : engine_(engine),
      stream_(stream),
      identity_(engine.gpu != nullptr ? engine.gpu->driver().identify(stream) : gpu::StreamIdentity{stream}),
      results_go_to_host_(results_go_to_host),
      run_(engine.requests++) {
  if (engine.gpu == nullptr || is_capturing()) return;
  engine.gpu->blocks().release_dead_graphs();
  engine.gpu->order().release_finished();
}

Queue::~Queue() {
  try {
    if (!borrowed_.empty()) engine_.gpu->order().hold(std::move(borrowed_), stream_, identity_);
  } catch (const DeviceError& error) {
    log_at(LogLevel::warning, "a request's inputs cannot be kept until it has finished: {}", error.what());
  }
  if (unchecked_.empty()) return;
  const std::lock_guard lock(engine_.unchecked_mutex);
  auto& [stream, list] = engine_.unchecked[std::this_thread::get_id()][stream_];
  stream = list.empty() || stream == identity_ ? identity_ : gpu::no_stream;
  if (!engine_.is_watched) std::erase_if(list, is_retired);
  for (const auto& executable : unchecked_) add_once(list, executable);
}

void Queue::refuse_capture(std::string_view because) const {
  if (is_capturing()) fail<DeviceError>("this request cannot be captured into a graph, because {}", because);
}

void Queue::admit(const Tensor& tensor) {
  if (engine_.gpu == nullptr) return;
  if (!is_own(tensor)) {
    // A scalar on the host is captured by value, as a kernel's argument is.
    if (is_capturing() && tensor.elements() > 0 && (tensor.rank() > 0 || !tensor.on_host())) {
      refuse_capture(
          text("it is given {} outside the GPU's memory, where the graph's launches would not look", tensor));
    }
    return;
  }
  gpu::StreamOrder& order = engine_.gpu->order();
  order.follow_writer(tensor, stream_);
  if (!will_wait_ && !order.protect(tensor, stream_, identity_)) borrowed_.push_back(tensor);
}

void Queue::mark_queued(Tensor& result) {
  if (engine_.gpu == nullptr || !is_own(result)) return;
  if (!end_) end_ = engine_.gpu->order().make_fence(stream_, identity_);
  gpu::StreamOrder::mark_written(result, end_);
}

bool Queue::is_own(const Tensor& tensor) const {
  const Device* own = engine_.device.get();
  if (tensor.on_host() || own == nullptr) return tensor.on_host() && own == nullptr;
  const Device& other = *tensor.device();
  return &other == own || (other.ordinal() == own->ordinal() && other.platform() == own->platform());
}

bool Queue::is_usable(const Tensor& tensor) const {
  const auto alignment = std::max<std::uintptr_t>(engine_.features.alignment, size_of(tensor.dtype()));
  return is_own(tensor) && tensor.is_dense() &&
         reinterpret_cast<std::uintptr_t>(tensor.data()) % alignment == 0;
}

std::int64_t Queue::padded(std::int64_t bytes) const {
  constexpr std::int64_t widest_load = 16;
  return round_up(bytes, std::max(engine_.features.alignment, widest_load));
}

Tensor Queue::allocate(DType dtype, Extents shape) const {
  return engine_.device ? engine_.device->allocate(dtype, shape, Memory::device, stream_)
                        : engine_.host_memory.allocate(dtype, std::move(shape));
}

void Queue::allocate_results(std::span<const TensorType> types, Bindings bindings,
                             std::span<Tensor> results) {
  const bool together = results_go_to_host_ && coalesces() && results.size() > 1;
  std::vector<std::pair<std::size_t, std::int64_t>> offsets;
  std::int64_t total = 0;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) continue;
    Extents shape = evaluate(types[i].shape, bindings);
    auto bytes = static_cast<std::int64_t>(size_of(types[i].dtype));
    for (const std::int64_t size : shape) bytes = checked_mul(bytes, size);
    if (together && bytes > 0 && bytes <= most_coalesced_bytes) {
      offsets.emplace_back(i, total);
      total += padded(bytes);
    } else {
      results[i] = allocate(types[i].dtype, std::move(shape));
    }
  }
  if (offsets.empty()) return;
  result_block_ = allocate(DType::u8, {total});
  for (const auto& [i, offset] : offsets) {
    results[i] = part_of(result_block_, offset, types[i].dtype, evaluate(types[i].shape, bindings));
  }
}

void Queue::make_usable(std::span<Tensor> tensors) {
  std::vector<Tensor*> small;
  for (Tensor& tensor : tensors) {
    if (is_usable(tensor)) continue;
    if (coalesces() && tensor.on_host() && tensor.bytes() > 0 && tensor.bytes() <= most_coalesced_bytes) {
      small.push_back(&tensor);
    } else {
      Tensor staged = allocate(tensor.dtype(), tensor.shape());
      copy(tensor, staged);
      tensor = std::move(staged);
    }
  }
  if (!small.empty()) upload_together(small);
}

void Queue::upload_together(const std::vector<Tensor*>& tensors) {
  std::int64_t total = 0;
  for (const Tensor* tensor : tensors) total += padded(tensor->bytes());
  // Pinned memory is held until the next wait, so a request takes one block at most, and only if it will
  // wait.
  const bool pins = results_go_to_host_ && !is_capturing() && !std::exchange(has_pinned_, true);
  const Tensor source = pins ? engine_.device->allocate(DType::u8, {total}, Memory::pinned, stream_)
                             : Tensor::empty(DType::u8, {total});
  const Tensor block = allocate(DType::u8, {total});
  std::int64_t offset = 0;
  for (Tensor* tensor : tensors) {
    ingot::copy(*tensor, part_of(source, offset, tensor->dtype(), tensor->shape()));
    *tensor = part_of(block, offset, tensor->dtype(), tensor->shape());
    offset += padded(tensor->bytes());
  }
  copy(source, block);
}

void Queue::copy(const Tensor& from, const Tensor& to) {
  if (from.elements() == 0) return;
  if (from.on_host() && to.on_host()) return ingot::copy(from, to);
  if ((!from.on_host() && !is_own(from)) || (!to.on_host() && !is_own(to))) {
    // The stream means nothing to another device, so the copy goes through the host.
    wait();
    // A target that has no device was given the stream of the tensor's.
    if (!engine_.device && stream_ != 0) (from.on_host() ? to : from).device()->synchronize(stream_);
    return ingot::copy(from.to_host(), to);
  }
  if (to.on_host()) {
    refuse_capture(waits_for_host);
    ++engine_.counters.downloads;
  } else if (from.on_host()) {
    ++engine_.counters.uploads;
    // The device reads pinned memory only when it gets there, and by then the caller may have reused it.
    if (is_capturing() ||
        (!will_wait_ && engine_.gpu != nullptr && engine_.gpu->driver().is_pinned(from.data())))
      return engine_.gpu->send_snapshot(from, to, stream_, identity_);
  }
  engine_.device->copy(from, to, stream_);
}

void Queue::bring_to_host(std::span<Tensor> tensors) {
  if (std::ranges::all_of(tensors, &Tensor::on_host)) return;
  refuse_capture(waits_for_host);
  Tensor block;
  for (Tensor& tensor : tensors) {
    if (tensor.on_host()) continue;
    if (tensor.owner() == result_block_.owner()) {
      if (!block.defined()) {
        block = engine_.device->allocate(DType::u8, result_block_.shape(), Memory::pinned, stream_);
        copy(result_block_, block);
      }
      continue;
    }
    Tensor fetched = Tensor::empty(tensor.dtype(), tensor.shape());
    copy(tensor, fetched);
    tensor = std::move(fetched);
  }
  wait();
  for (Tensor& tensor : tensors) {
    if (tensor.on_host()) continue;
    Tensor fetched = Tensor::empty(tensor.dtype(), tensor.shape());
    const std::int64_t offset = tensor.data_as<char>() - result_block_.data_as<char>();
    ingot::copy(Tensor(tensor.dtype(), tensor.shape(), tensor.strides(), block.data_as<char>() + offset,
                       block.owner()),
                fetched);
    tensor = std::move(fetched);
  }
}

Tensor Queue::on_host(Tensor tensor) {
  bring_to_host({&tensor, 1});
  return tensor;
}

Queue::Iteration::Iteration(Queue& queue, std::uint64_t number) : queue_(queue), outer_run_(queue.run_) {
  queue.run_ = hash_combine(hash_combine(1, outer_run_), number);
  ++queue.loop_depth_;
}

Queue::Iteration::~Iteration() {
  queue_.run_ = outer_run_;
  --queue_.loop_depth_;
}

void Queue::run(const std::shared_ptr<Executable>& executable, std::span<const Tensor> inputs,
                std::span<const Tensor> outputs, Bindings bindings) {
  const Call call = {inputs, outputs, bindings, stream_, run_, loop_depth_ > 0, &alarms_};
  if (is_capturing()) {
    engine_.gpu->blocks().keep_for_graph(stream_, identity_, executable);
  } else if (engine_.device) {
    add_once(unchecked_, executable);
  }
  if (profile_ != nullptr) add_to_profile(*executable, call);
  try {
    executable->run(call);
  } catch (const InputError&) {
    stop_for_alarms();
    throw;
  }
  stop_for_alarms();
}

void Queue::stop_for_alarms() const {
  if (alarms_.any() && !gathers_alarms_) throw Alarm();
}

std::set<std::string> Queue::abandon() {
  gathers_alarms_ = true;
  try {
    wait();
  } catch (
      const InputError&) {  // NOLINT(bugprone-empty-catch): a fault that is real comes again with the repeat.
  }
  gathers_alarms_ = false;
  return alarms_.take();
}

std::set<std::string> Queue::gather_alarms(const std::function<void()>& work) {
  gathers_alarms_ = true;
  try {
    work();
  } catch (...) {
    abandon();
    throw;
  }
  return abandon();
}

Queue::Backlog Queue::backlog() const {
  if (!engine_.device || is_capturing()) return Backlog::none;
  const std::lock_guard lock(engine_.unchecked_mutex);
  const auto own = engine_.unchecked.find(std::this_thread::get_id());
  if (own == engine_.unchecked.end()) return Backlog::none;
  for (const auto& [stream, queued] : own->second) {
    if (std::ranges::any_of(queued.executables, is_retired)) return Backlog::retired;
  }
  return Backlog::some;
}

void Queue::poll_backlog() {
  {
    const std::lock_guard lock(engine_.unchecked_mutex);
    for (const auto& [stream, queued] : engine_.unchecked[std::this_thread::get_id()]) {
      for (const auto& executable : queued.executables) executable->take_alarms(stream, alarms_);
    }
  }
  stop_for_alarms();
}

void Queue::add_to_profile(Executable& executable, const Call& call) {
  auto stage = std::ranges::find(*profile_, &executable, &StageProfile::executable);
  if (stage == profile_->end()) stage = profile_->insert(stage, {&executable, executable.profile(call)});
  ++stage->runs;
}

void Queue::wait() {
  if (!engine_.device) return;
  refuse_capture(waits_for_host);
  engine_.device->synchronize(stream_);
  std::map<Stream, Engine::Unchecked> earlier;
  {
    const std::lock_guard lock(engine_.unchecked_mutex);
    if (auto entry = engine_.unchecked.extract(std::this_thread::get_id()))
      earlier = std::move(entry.mapped());
  }
  // Every stage is asked, so that none keeps a fault to blame on a later request.
  std::exception_ptr first;
  const auto ask = [&](const Executables& executables, Stream stream) {
    for (const auto& executable : executables) {
      try {
        executable->take_alarms(stream, alarms_);
        executable->raise_faults(stream);
      } catch (const InputError&) {
        if (!first) first = std::current_exception();
      }
    }
  };
  if (std::ranges::any_of(earlier, [&](const auto& entry) { return entry.second.stream != identity_; }))
    engine_.target->wait_for_every_stream();
  for (const auto& [stream, queued] : earlier) ask(queued.executables, stream);
  ask(unchecked_, stream_);
  unchecked_.clear();
  stop_for_alarms();
  if (first) std::rethrow_exception(first);
}

}  // namespace ingot::runtime
