#include "runtime/queue.h"

#include <algorithm>
#include <cstring>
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

std::int64_t bytes_of(const TensorType& type, Bindings bindings) {
  auto bytes = static_cast<std::int64_t>(size_of(type.dtype));
  for (const Dim& size : type.shape) bytes = checked_mul(bytes, size.evaluate(bindings));
  return bytes;
}

}  // namespace

Engine::Engine(Options chosen, const OpenTarget& open)
    : options(std::move(chosen)),
      target(open(options, counters)),
      device(target->device()),
      gpu(target->gpu_device()),
      features(target->features()) {}

bool Recording::reads_are_unchanged() const {
  return std::ranges::all_of(reads, [](const auto& read) {
    return std::memcmp(read.first.data(), read.second.data(), read.second.size()) == 0;
  });
}

Queue::Queue(Engine& engine, Stream stream, bool results_go_to_host)
    : engine_(engine),
      stream_(stream),
      identity_(engine.gpu != nullptr ? engine.gpu->driver().identify(stream) : gpu::StreamIdentity{stream}),
      generation_(engine.generation),
      results_go_to_host_(results_go_to_host),
      run_(engine.requests++) {
  if (is_capturing()) return;
  engine.backlog.collect(identity_);
  if (engine.gpu == nullptr) return;
  engine.gpu->blocks().release_dead_graphs();
  engine.gpu->order().release_finished();
}

Queue::~Queue() {
  try {
    if (!borrowed_.empty() || !unchecked_.stages.empty()) finish();
  } catch (const DeviceError& error) {
    log_at(LogLevel::warning, "the end of a request cannot be marked: {}", error.what());
  }
}

const std::shared_ptr<Outcome>& Queue::finish() {
  if (outcome_) return outcome_;
  gpu::StreamOrder* const order = engine_.gpu != nullptr ? &engine_.gpu->order() : nullptr;
  std::shared_ptr<gpu::Event> end = order != nullptr ? order->record_event(stream_) : nullptr;
  outcome_ =
      std::make_shared<Outcome>(engine_.device, identity_, end, std::exchange(unchecked_, {}), generation_);
  if (!is_capturing()) engine_.backlog.add(outcome_);
  if (!borrowed_.empty() && is_capturing()) order->hold(std::exchange(borrowed_, {}), stream_, identity_);
  if (!borrowed_.empty()) order->hold(std::exchange(borrowed_, {}), std::move(end), identity_);
  return outcome_;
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
  if (!will_wait_ && !engine_.gpu->order().protect(tensor, stream_, identity_)) borrowed_.push_back(tensor);
}

void Queue::admit_input(const Tensor& tensor) {
  admit(tensor);
  if (engine_.gpu == nullptr || !is_own(tensor)) return;
  if (const std::shared_ptr<gpu::Fence> writer = gpu::writer_of(tensor))
    follow_unless_raised(std::static_pointer_cast<Outcome>(writer));
}

void Queue::admit_buffer(const Tensor& tensor) {
  admit(tensor);
  if (engine_.gpu == nullptr || !is_own(tensor)) return;
  const std::shared_ptr<gpu::Fence> writer = gpu::writer_of(tensor);
  if (!writer) return;
  gpu::StreamOrder::follow(*writer, stream_, identity_);
  // A request that waits leaves no mark of its own in place of the writer's.
  overwritten_.push_back(tensor);
}

void Queue::follow(const std::shared_ptr<Outcome>& source) {
  if (std::ranges::count(unchecked_.sources, source) > 0) return;
  if (source->event) gpu::StreamOrder::follow(*source, stream_, identity_);
  if (!is_capturing()) unchecked_.sources.push_back(source);
}

void Queue::follow_unless_raised(const std::shared_ptr<Outcome>& source) {
  if (source->verdict != Outcome::Verdict::failed || !source->wait()->is_raised) follow(source);
}

void Queue::mark_queued(Tensor& result) {
  if (engine_.gpu == nullptr || !is_own(result)) return;
  if (!writer_) writer_ = std::make_shared<gpu::Writer>();
  if (finish()->outputs.expired()) {
    outcome_->outputs = writer_;
    gpu::advance(*writer_, outcome_);
  }
  gpu::mark_written(result, writer_);
}

bool Queue::is_sole_owner(const Tensor& tensor) const {
  std::int64_t owners = 1;
  for (std::size_t i = 0; recording_ != nullptr && i < recording_->runs.size(); ++i) {
    const Recording::Run& run = recording_->runs[i];
    owners += std::ranges::count(run.outputs, tensor.owner(), &Tensor::owner);
  }
  return tensor.owner().use_count() == owners;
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

Tensor Queue::allocate_together(std::span<const std::size_t> numbers, std::span<const TensorType> types,
                                Bindings bindings, std::span<Tensor> tensors, const Tensor& room) const {
  std::int64_t total = 0;
  for (const std::size_t i : numbers) total = checked_add(total, padded(bytes_of(types[i], bindings)));
  Tensor block = room.defined() && total <= room.bytes() ? room : allocate(DType::u8, {total});
  std::int64_t offset = 0;
  for (const std::size_t i : numbers) {
    tensors[i] = part_of(block, offset, types[i].dtype, evaluate(types[i].shape, bindings));
    offset += padded(tensors[i].bytes());
  }
  return block;
}

void Queue::allocate_results(std::span<const TensorType> types, Bindings bindings,
                             std::span<Tensor> results) {
  const bool together = results_go_to_host_ && coalesces() && results.size() > 1;
  std::vector<std::size_t> small;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) continue;
    if (const std::int64_t bytes = together ? bytes_of(types[i], bindings) : 0;
        bytes > 0 && bytes <= most_coalesced_bytes) {
      small.push_back(i);
    } else {
      results[i] = allocate(types[i].dtype, evaluate(types[i].shape, bindings));
    }
  }
  if (!small.empty()) result_block_ = allocate_together(small, types, bindings, results);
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
  spoil_recording();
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
  if (std::ranges::all_of(tensors, &Tensor::on_host)) return note_reads(tensors);
  spoil_recording();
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
  queue.spoil_recording();
}

Queue::Iteration::~Iteration() {
  queue_.run_ = outer_run_;
  --queue_.loop_depth_;
}

void Queue::spoil_recording() {
  if (recording_ != nullptr) *std::exchange(recording_, nullptr) = {.is_whole = false};
}

void Queue::note_reads(std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.is_dense() || tensor.elements() > compiler::most_control_elements) spoil_recording();
    if (recording_ != nullptr && tensor.elements() > 0)
      recording_->reads.emplace_back(tensor, std::string(tensor.data_as<char>(), tensor.bytes()));
  }
}

void Queue::run(const std::shared_ptr<Executable>& executable, std::span<const Tensor> inputs,
                std::span<const Tensor> outputs, Bindings bindings,
                std::span<const compiler::InPlace> updates) {
  const Call call = {inputs, outputs, bindings};
  if (profile_ != nullptr) add_to_profile(*executable, call, updates);
  if (recording_ != nullptr) {
    recording_->runs.push_back({executable,
                                {inputs.begin(), inputs.end()},
                                {outputs.begin(), outputs.end()},
                                {bindings.begin(), bindings.end()},
                                undo_log_.size()});
  }
  // A device runs a stage whole or not at all, but the host stops at a fault.
  if (engine_.device) start(executable, call);
  for (const compiler::InPlace& update : updates) {
    const Tensor& rows = outputs[update.rows];
    if (!engine_.device) std::fill_n(rows.data_as<std::int64_t>(), rows.elements(), -1);
    undo_log_.push_back({inputs[update.input], rows, outputs[update.replaced]});
  }
  if (!engine_.device) start(executable, call);
}

void Queue::run(const Recording::Run& run) {
  start(run.executable,
        {.inputs = run.inputs, .outputs = run.outputs, .bindings = run.bindings, .prepared = run.number});
}

void Queue::start(const std::shared_ptr<Executable>& executable, Call call) {
  call.stream = stream_;
  call.run = run_;
  call.is_in_loop = loop_depth_ > 0;
  call.alarms = &alarms_;
  if (is_capturing()) {
    engine_.gpu->blocks().keep_for_graph(stream_, identity_, executable);
  } else if (engine_.device) {
    std::vector<Unchecked::Stage>& stages = unchecked_.stages;
    const auto known = std::ranges::find(stages, executable, &Unchecked::Stage::executable);
    call.report =
        &(known != stages.end() ? *known : stages.emplace_back(Unchecked::Stage{executable})).report;
  }
  try {
    executable->run(call);
  } catch (const InputError&) {
    stop_for_alarms();
    throw;
  }
  stop_for_alarms();
}

void Queue::roll_back(std::size_t first) {
  if (first == undo_log_.size()) return;
  refuse_capture("it has to take back what it has written");
  undo(std::span(undo_log_).subspan(first), stream_);
  undo_log_.resize(first);
}

void Queue::start_again(std::size_t first) {
  roll_back(first);
  if (recording_ != nullptr) recording_->runs.clear();
}

void Queue::stop_for_alarms() const {
  if (alarms_.any() && !gathers_alarms_) throw Alarm();
}

std::set<std::string> Queue::abandon() {
  // A fault that is real comes again with the repeat.
  wait_for_failure();
  gathers_alarms_ = false;
  return alarms_.take();
}

void Queue::end_with(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error&) {
    wait();
    throw;
  } catch (const Alarm&) {
    throw;
  } catch (...) {
    abandon();
    throw;
  }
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

void Queue::add_to_profile(Executable& executable, const Call& call,
                           std::span<const compiler::InPlace> updates) {
  auto stage = std::ranges::find(*profile_, &executable, &StageProfile::executable);
  if (stage == profile_->end()) {
    // Timing runs each step several times.
    std::vector<Tensor> before;
    for (const compiler::InPlace& update : updates) {
      const Tensor& tensor = call.inputs[update.input];
      copy(tensor, before.emplace_back(allocate(tensor.dtype(), tensor.shape())));
    }
    Alarms unheard;
    stage = profile_->insert(
        stage, {&executable, executable.profile({call.inputs, call.outputs, call.bindings, stream_, run_,
                                                 loop_depth_ > 0, &unheard})});
    for (std::size_t i = 0; i < updates.size(); ++i) copy(before[i], call.inputs[updates[i].input]);
  }
  ++stage->runs;
}

std::shared_ptr<Failure> Queue::wait_for_failure() {
  if (!engine_.device) return nullptr;
  refuse_capture(waits_for_host);
  engine_.device->synchronize(stream_);
  for (const Tensor& buffer : std::exchange(overwritten_, {})) {
    if (const auto writer = gpu::writer_of(buffer)) static_cast<Outcome&>(*writer).wait();
    gpu::forget_failed_writer(buffer);
  }
  return unchecked_.check(alarms_);
}

void Queue::wait() {
  const std::shared_ptr<Failure> failure = wait_for_failure();
  if (engine_.device) stop_for_alarms();
  if (failure) failure->raise();
}

}  // namespace ingot::runtime
