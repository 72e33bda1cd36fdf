#include "runtime/queue.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/check.h"
#include "base/hash.h"

namespace ingot::runtime {
namespace {

// Up to here a transfer's fixed cost outweighs the extra copy into a shared block.
constexpr std::int64_t most_coalesced_bytes = 256 << 10;

Tensor part_of(const Tensor& block, std::int64_t offset, DType dtype, Extents shape) {
  return {dtype,          std::move(shape), {}, block.data_as<char>() + offset, block.owner(),
          block.memory(), block.device()};
}

void add_once(Executables& list, const std::shared_ptr<Executable>& executable) {
  if (std::ranges::find(list, executable) == list.end()) list.push_back(executable);
}

}  // namespace

Engine::Engine(Options chosen, const OpenTarget& open)
    : options(std::move(chosen)),
      target(open(options, counters)),
      device(target->device()),
      alignment(target->alignment()) {}

bool Engine::is_gpu() const { return target->name() != "ref" && target->name() != "cpu"; }

Queue::~Queue() {
  if (unchecked_.empty()) return;
  const std::lock_guard lock(engine_.unchecked_mutex);
  Executables& list = engine_.unchecked[std::this_thread::get_id()][stream_];
  // A stage that only this list holds belongs to a plan that has left the cache.
  std::erase_if(list, [](const auto& executable) { return executable.use_count() == 1; });
  for (const auto& executable : unchecked_) add_once(list, executable);
}

bool Queue::is_own(const Tensor& tensor) const {
  const Device* own = engine_.device.get();
  if (tensor.on_host() || own == nullptr) return tensor.on_host() && own == nullptr;
  const Device& other = *tensor.device();
  return &other == own || (other.ordinal() == own->ordinal() && other.platform() == own->platform());
}

bool Queue::is_usable(const Tensor& tensor) const {
  const auto alignment = std::max<std::uintptr_t>(engine_.alignment, size_of(tensor.dtype()));
  return is_own(tensor) && tensor.is_dense() &&
         reinterpret_cast<std::uintptr_t>(tensor.data()) % alignment == 0;
}

std::int64_t Queue::padded(std::int64_t bytes) const {
  constexpr std::int64_t widest_load = 16;
  return round_up(bytes, std::max(engine_.alignment, widest_load));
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
  const bool pins = results_go_to_host_ && !std::exchange(has_pinned_, true);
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
    return ingot::copy(from.to_host(), to);
  }
  if (from.on_host()) ++engine_.counters.uploads;
  if (to.on_host()) ++engine_.counters.downloads;
  engine_.device->copy(from, to, stream_);
}

void Queue::bring_to_host(std::span<Tensor> tensors) {
  if (std::ranges::all_of(tensors, &Tensor::on_host)) return;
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

Queue::Turn::Turn(Queue& queue, std::uint64_t number) : queue_(queue), outer_run_(queue.run_) {
  queue.run_ = hash_combine(hash_combine(1, outer_run_), number);
  ++queue.loop_depth_;
}

Queue::Turn::~Turn() {
  queue_.run_ = outer_run_;
  --queue_.loop_depth_;
}

void Queue::run(const std::shared_ptr<Executable>& executable, std::span<const Tensor> inputs,
                std::span<const Tensor> outputs, Bindings bindings) {
  const Call call = {inputs, outputs, bindings, stream_, run_, loop_depth_ > 0};
  if (engine_.device) add_once(unchecked_, executable);
  if (profile_ != nullptr) add_to_profile(*executable, call);
  executable->run(call);
}

void Queue::add_to_profile(Executable& executable, const Call& call) {
  auto stage = std::ranges::find(*profile_, &executable, &StageProfile::executable);
  if (stage == profile_->end()) stage = profile_->insert(stage, {&executable, executable.profile(call)});
  ++stage->runs;
}

void Queue::wait() {
  if (!engine_.device) return;
  engine_.device->synchronize(stream_);
  std::map<Stream, Executables> earlier;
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
        executable->raise_faults(stream);
      } catch (const InputError&) {
        if (!first) first = std::current_exception();
      }
    }
  };
  if (earlier.size() > earlier.count(stream_)) engine_.target->wait_for_every_stream();
  for (const auto& [stream, executables] : earlier) ask(executables, stream);
  ask(unchecked_, stream_);
  unchecked_.clear();
  if (first) std::rethrow_exception(first);
}

}  // namespace ingot::runtime
