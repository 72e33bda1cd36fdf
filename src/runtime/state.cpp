#include "runtime/state.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/check.h"
#include "runtime/interface.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot {
namespace runtime {

Model with_state_inputs_last(Model model, const Options& options) {
  std::vector<ValueInfo>& inputs = model.graph.inputs;
  for (const auto& [name, output] : options.state) {
    const auto input = std::ranges::find(inputs, name, &ValueInfo::name);
    const auto initializer = model.graph.initializers.find(name);
    if (input != inputs.end()) {
      if (input->is_sequence) fail<OptionError>("state names '{}', which is a sequence, not a tensor", name);
      std::rotate(input, input + 1, inputs.end());
    } else if (initializer != model.graph.initializers.end() && initializer->second.defined()) {
      ValueInfo& added = inputs.emplace_back(ValueInfo{.name = name, .dtype = initializer->second.dtype()});
      added.shape.emplace();
      for (const std::int64_t size : initializer->second.shape()) added.shape->push_back({size, ""});
    } else {
      fail<OptionError>("state names '{}', but the model's inputs are {}", name, quoted_names(inputs));
    }
  }
  return model;
}

Options with_state_outputs_last(Options options, const Model& model) {
  if (options.state.empty()) return options;
  std::set<std::string> values;
  for (const ValueInfo& input : model.graph.inputs) values.insert(input.name);
  for (const ValueInfo& output : model.graph.outputs) values.insert(output.name);
  for (const ModelNode& node : model.graph.nodes) values.insert(node.outputs.begin(), node.outputs.end());
  std::vector<std::string> replacing;
  for (const auto& [input, output] : options.state) {
    if (output.empty() || !values.contains(output)) {
      fail<OptionError>("state replaces '{}' with '{}', but the model's outputs are {}", input, output,
                        quoted_names(model.graph.outputs));
    }
    replacing.push_back(output);
  }
  if (options.outputs.empty()) {
    for (const ValueInfo& output : model.graph.outputs) {
      if (std::ranges::count(replacing, output.name) == 0) options.outputs.push_back(output.name);
    }
  }
  options.outputs.insert(options.outputs.end(), replacing.begin(), replacing.end());
  return options;
}

}  // namespace runtime

using runtime::Outcome;

namespace {

[[noreturn]] void refuse_zeros(const ValueInfo& input) {
  fail<InputError>("the state '{}' is {}, so it cannot start as zeros: give new_state its first value",
                   input.name, runtime::describe_type(input));
}

/// For memory that the State has allocated. Its whole pages go back to the system, which gives zeros when
/// they are next used, so a cache takes only as much memory as has been written. Huge pages would round that
/// up by 2 MiB for each layer's keys and values.
void clear_on_host(const Tensor& tensor) {
  void* whole = tensor.data();
  auto bytes = static_cast<std::size_t>(tensor.bytes());
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (std::align(page, page, whole, bytes) == nullptr ||
      madvise(whole, bytes / page * page, MADV_DONTNEED) != 0) {
    std::memset(tensor.data(), 0, tensor.bytes());
    return;
  }
  madvise(whole, bytes / page * page, MADV_NOHUGEPAGE);
  std::memset(tensor.data(), 0, tensor.bytes() - bytes);
  std::memset(static_cast<char*>(whole) + bytes / page * page, 0, bytes % page);
}

}  // namespace

State::Impl::Impl(std::shared_ptr<const void> program, std::shared_ptr<Device> device, gpu::GpuDevice* gpu,
                  std::vector<ValueInfo> declared, std::map<std::string, Tensor> first_values)
    : program(std::move(program)),
      device_(std::move(device)),
      gpu_(gpu),
      declared_(std::move(declared)),
      first_values_(std::move(first_values)) {
  for (auto& [name, value] : first_values_) {
    const auto input = std::ranges::find(declared_, name, &ValueInfo::name);
    if (input == declared_.end())
      fail<InputError>("a first value is given for '{}', but the state is {}", name,
                       runtime::quoted_names(declared_));
    runtime::check_tensor(*input, value);
    const Tensor kept = Tensor::empty(value.dtype(), value.shape());
    copy(value, kept);
    value = kept;
  }
}

std::optional<Extents> State::Impl::first_shape(const ValueInfo& input, const Sizes& named) const {
  if (const auto given = first_values_.find(input.name); given != first_values_.end())
    return given->second.shape();
  if (!input.dtype || !input.shape) return std::nullopt;
  Extents shape;
  for (const DeclaredDim& dim : *input.shape) {
    if (!dim.size && !named.contains(dim.name)) return std::nullopt;
    shape.push_back(dim.size ? *dim.size : named.at(dim.name));
  }
  return shape;
}

void State::Impl::start(const Sizes& named) {
  Sizes known = named;
  for (const ValueInfo& input : declared_) {
    const auto given = first_values_.find(input.name);
    if (given != first_values_.end()) runtime::note_named_sizes(input, given->second.shape(), known);
  }
  std::vector<Tensor> tensors;
  for (const ValueInfo& input : declared_) {
    const std::optional<Extents> shape = first_shape(input, known);
    if (!shape) refuse_zeros(input);
    const auto given = first_values_.find(input.name);
    const DType dtype = given != first_values_.end() ? given->second.dtype() : *input.dtype;
    // A graph that the caller has captured keeps the address.
    const Tensor* old = tensors_.empty() ? nullptr : &tensors_[tensors.size()];
    const Tensor& tensor =
        tensors.emplace_back(old != nullptr && old->shape() == *shape && old->dtype() == dtype ? *old
                             : device_ ? device_->allocate(dtype, *shape, Memory::device, 0)
                                       : Tensor::empty(dtype, *shape));
    if (given != first_values_.end()) {
      copy(given->second, tensor);
    } else if (!device_) {
      clear_on_host(tensor);
    } else if (gpu_ == nullptr) {
      copy(Tensor::zeros(dtype, *shape), tensor);
    } else if (tensor.bytes() > 0) {
      gpu_->driver().fill(tensor.data(), 0, tensor.bytes(), 0);
    }
  }
  if (device_) device_->synchronize(0);
  if (!std::ranges::equal(tensors, tensors_, {}, &Tensor::data, &Tensor::data)) ++version_;
  tensors_ = std::move(tensors);
  named_sizes_ = named;
}

void State::Impl::allocate_if_sized(const std::vector<ValueInfo>& fed) {
  Sizes to_come;
  for (const ValueInfo& input : fed) {
    if (input.shape) runtime::note_named_sizes(input, Extents(input.shape->size()), to_come);
  }
  Sizes given;
  for (const ValueInfo& input : declared_) {
    const auto value = first_values_.find(input.name);
    if (value != first_values_.end()) runtime::note_named_sizes(input, value->second.shape(), given);
  }
  to_come.insert(given.begin(), given.end());
  const auto is_sized_by = [&](const Sizes& sizes) {
    return std::ranges::all_of(declared_,
                               [&](const ValueInfo& x) { return first_shape(x, sizes).has_value(); });
  };
  if (is_sized_by(given)) return start({});
  for (const ValueInfo& input : declared_) {
    if (!first_shape(input, to_come)) refuse_zeros(input);
  }
}

void State::Impl::check_last(bool waits) {
  if (last_ && (waits || last_->is_done())) {
    const std::shared_ptr<runtime::Failure> failure = last_->wait();
    if (failure && (shared_undo_log_.defined() || (before_last_ && before_last_->wait()))) {
      lost_to_ = failure;
    } else if (failure) {
      is_fresh_ = was_fresh_;
      if (undo_log_) runtime::undo(*undo_log_, 0);
      if (!replaced_.empty()) {
        tensors_ = std::move(replaced_);
        ++version_;
      }
    }
    last_ = before_last_ = nullptr;
    replaced_.clear();
    undo_log_ = nullptr;
    if (failure && !lost_to_ && !failure->is_raised)
      failure->raise("the state's last request has been undone, since ");
  }
  if (lost_to_) lost_to_->raise("the state must be reset, since requests were queued behind one in which ");
}

void State::Impl::follow_last(runtime::Queue& queue, bool waits) {
  if (queue.is_capturing()) {
    if (tensors_.empty())
      queue.refuse_capture("its state has no memory yet: run a request once before capturing");
    if (last_ && last_->wait()) queue.refuse_capture("the last request of its state has failed");
  }
  check_last(waits);
  if (last_) queue.follow(last_);
  queue.lend_for_undo_log(shared_undo_log_);
}

const std::vector<Tensor>& State::Impl::tensors_for(const std::vector<ValueInfo>& fed,
                                                    const runtime::Values& arguments) {
  if (!tensors_.empty() && (!is_fresh_ || named_sizes_.empty())) return tensors_;
  Sizes named;
  auto tensor = arguments.tensors.begin();
  for (std::size_t i = 0; i < fed.size(); tensor += arguments.ports[i++].count) {
    if (arguments.ports[i].kind == Port::Kind::tensor)
      runtime::note_named_sizes(fed[i], tensor->shape(), named);
  }
  if (tensors_.empty() || named != named_sizes_) start(named);
  return tensors_;
}

std::vector<Tensor> State::Impl::take_results(runtime::Values& results, runtime::Queue& queue) const {
  const std::size_t count = declared_.size();
  for (std::size_t i = 0; i < count; ++i) {
    if (std::span(results.ports).last(count)[i].kind != Port::Kind::tensor)
      fail<InputError>("the output that replaces the state '{}' is not a tensor", declared_[i].name);
  }
  const std::span taken = std::span(results.tensors).last(count);
  std::vector<Tensor> next(std::make_move_iterator(taken.begin()), std::make_move_iterator(taken.end()));
  results.ports.resize(results.ports.size() - count);
  results.tensors.resize(results.tensors.size() - count);
  bool has_moved = false;
  for (std::size_t i = 0; i < count; ++i) {
    Tensor& tensor = next[i];
    const Tensor& old = tensors_[i];
    if (tensor.data() == old.data() && tensor.dtype() == old.dtype() && tensor.shape() == old.shape() &&
        tensor.is_dense())
      continue;
    if (tensor.dtype() != old.dtype() || !runtime::shape_problem(declared_[i], tensor.shape()).empty()) {
      fail<InputError>("the state '{}' is {}, but the output that replaces it is {}", declared_[i].name,
                       runtime::describe_type(declared_[i]), tensor);
    }
    queue.refuse_capture(text("its state '{}' is replaced whole, and so moves", declared_[i].name));
    has_moved = true;
    if (queue.is_usable(tensor) && queue.is_sole_owner(tensor)) continue;
    Tensor own = queue.allocate(tensor.dtype(), tensor.shape());
    queue.copy(tensor, own);
    tensor = std::move(own);
  }
  return has_moved ? next : std::vector<Tensor>();
}

void State::Impl::commit(std::vector<Tensor> next, std::shared_ptr<Outcome> outcome,
                         std::shared_ptr<const std::vector<runtime::Overwritten>> undo_log) {
  was_fresh_ = is_fresh_;
  is_fresh_ = is_fresh_ && outcome && outcome->verdict == Outcome::Verdict::failed;
  replaced_.clear();
  if (!next.empty()) {
    tensors_.swap(next);
    ++version_;
    if (outcome) replaced_ = std::move(next);
  }
  undo_log_ = outcome ? std::move(undo_log) : nullptr;
  before_last_ = std::exchange(last_, std::move(outcome));
}

void State::Impl::reset() {
  const std::lock_guard lock(turn);
  if (last_) last_->wait();
  last_ = before_last_ = nullptr;
  replaced_.clear();
  undo_log_ = nullptr;
  lost_to_ = nullptr;
  is_fresh_ = true;
  if (!tensors_.empty()) start(Sizes(named_sizes_));
}

std::map<std::string, Tensor> State::Impl::values() {
  const std::lock_guard lock(turn);
  check_last(/*waits=*/true);
  if (tensors_.empty()) start({});
  std::map<std::string, Tensor> copies;
  for (std::size_t i = 0; i < tensors_.size(); ++i)
    copy(tensors_[i], copies[declared_[i].name] = Tensor::empty(tensors_[i].dtype(), tensors_[i].shape()));
  return copies;
}

std::shared_ptr<State::Impl> State::Impl::clone() {
  std::unique_lock lock(turn);
  const bool is_fresh = is_fresh_;
  lock.unlock();
  return std::make_shared<Impl>(program, device_, gpu_, declared_, is_fresh ? first_values_ : values());
}

void State::reset() const { impl_->reset(); }
std::map<std::string, Tensor> State::values() const { return impl_->values(); }

}  // namespace ingot
