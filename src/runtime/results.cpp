#include "runtime/results.h"

#include <algorithm>
#include <cstdlib>

#include "base/check.h"
#include "runtime/interface.h"

namespace ingot::runtime {
namespace {

/// The addresses from a tensor's lowest element to just past its highest.
std::pair<std::intptr_t, std::intptr_t> span_of(const Tensor& tensor) {
  const auto size = static_cast<std::intptr_t>(size_of(tensor.dtype()));
  auto low = reinterpret_cast<std::intptr_t>(tensor.data());
  std::intptr_t high = low + size;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const std::intptr_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis] * size;
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

}  // namespace

void require_fit(const std::string& name, DType dtype, const Extents& shape, const Tensor& buffer) {
  if (dtype != buffer.dtype() || shape != buffer.shape())
    fail<InputError>("output '{}' is {}{}, but its buffer is {}", name, dtype, shape, buffer);
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.elements() == 0 || b.elements() == 0 || a.on_host() != b.on_host()) return false;
  const auto [a_low, a_high] = span_of(a);
  const auto [b_low, b_high] = span_of(b);
  return a_low < b_high && b_low < a_high;
}

void require_writable(const std::string& name, const Tensor& buffer) {
  if (!buffer.defined()) fail<InputError>("the buffer for output '{}' holds no tensor", name);
  for (int axis = 0; axis < buffer.rank() && buffer.elements() > 0; ++axis) {
    // One step along an axis must pass all that the axes with shorter steps reach.
    const std::int64_t step = std::abs(buffer.strides()[axis]);
    std::int64_t reach = 0;
    for (int other = 0; other < buffer.rank(); ++other) {
      const std::int64_t other_step = std::abs(buffer.strides()[other]);
      if (other != axis && other_step <= step) reach += (buffer.shape()[other] - 1) * other_step;
    }
    if (buffer.shape()[axis] > 1 && step <= reach) {
      fail<InputError>("the buffer for output '{}' repeats or interleaves its elements along axis {}", name,
                       axis);
    }
  }
}

void mark_queued(Outputs& outputs, Queue& queue) {
  for (auto& [name, datum] : outputs) {
    if (auto* tensor = std::get_if<Tensor>(&datum)) queue.mark_queued(*tensor);
    if (auto* sequence = std::get_if<std::vector<Tensor>>(&datum)) {
      for (Tensor& item : *sequence) queue.mark_queued(item);
    }
  }
}

Delivery::Delivery(const std::vector<ValueInfo>& outputs, const std::map<std::string, Tensor>& buffers,
                   const Values& arguments)
    : outputs_(outputs) {
  const std::vector<Tensor>& inputs = arguments.tensors;
  if (const auto input = std::ranges::find_if_not(inputs, &Tensor::on_host); input != inputs.end()) {
    device_input_ = &*input;
    is_all_on_host_ = false;
  }
  if (buffers.empty()) return;
  buffers_.resize(outputs.size());
  direct_.resize(outputs.size());
  for (const auto& entry : buffers) {
    const Tensor& buffer = entry.second;
    const auto number = std::ranges::find(outputs, entry.first, &ValueInfo::name) - outputs.begin();
    if (number == std::ssize(outputs)) {
      fail<InputError>("a buffer is given for '{}', but the outputs are {}", entry.first,
                       quoted_names(outputs));
    }
    require_writable(entry.first, buffer);
    is_all_on_host_ = is_all_on_host_ && buffer.on_host();
    buffers_[number] = buffer;
  }
  find_overlaps(arguments);
}

void Delivery::find_overlaps(const Values& arguments) {
  struct Extent {
    std::intptr_t low;
    std::intptr_t high;
    const Tensor* tensor;
    /// In the model. The other is -1.
    int input;
    int output;
    int overlaps = 0;
    const Extent* overlapped = nullptr;
  };
  std::vector<Extent> extents;
  extents.reserve(arguments.tensors.size() + buffers_.size());
  const auto add = [&](const Tensor& tensor, int input, int output) {
    if (!tensor.defined() || tensor.elements() == 0) return false;
    const auto [low, high] = span_of(tensor);
    extents.push_back({low, high, &tensor, input, output});
    return true;
  };
  auto tensor = arguments.tensors.begin();
  for (int i = 0; i < std::ssize(arguments.ports); ++i) {
    for (int item = 0; item < arguments.ports[i].count; ++item) add(*tensor++, i, -1);
  }
  for (int i = 0; i < std::ssize(buffers_); ++i) {
    if (!add(buffers_[i], -1, i)) direct_[i] = buffers_[i];
  }

  std::ranges::sort(extents, {}, &Extent::low);
  for (auto a = extents.begin(); a != extents.end(); ++a) {
    for (auto b = a + 1; b != extents.end() && b->low < a->high; ++b) {
      if (a->tensor->on_host() != b->tensor->on_host()) continue;
      if (a->output >= 0 && b->output >= 0 && a->tensor->data() == b->tensor->data()) {
        const auto [first, second] = std::minmax(outputs_[a->output].name, outputs_[b->output].name);
        fail<InputError>("the outputs '{}' and '{}' are given the same buffer", first, second);
      }
      ++a->overlaps;
      ++b->overlaps;
      a->overlapped = &*b;
      b->overlapped = &*a;
    }
  }
  for (const Extent& buffer : extents) {
    if (buffer.output < 0) continue;
    if (buffer.overlaps == 0) direct_[buffer.output] = *buffer.tensor;
    if (buffer.overlaps != 1 || buffer.overlapped->input < 0) continue;
    const Tensor& input = *buffer.overlapped->tensor;
    if (input.data() == buffer.tensor->data() && input.dtype() == buffer.tensor->dtype() &&
        input.shape() == buffer.tensor->shape() && input.strides() == buffer.tensor->strides())
      ties_.push_back({buffer.overlapped->input, buffer.output});
  }
  std::ranges::sort(ties_, {}, &Tie::output);
}

bool Delivery::has_host_buffer() const {
  return std::ranges::any_of(buffers_,
                             [](const Tensor& buffer) { return buffer.defined() && buffer.on_host(); });
}

void Delivery::admit(std::span<const Tensor> inputs, Queue& queue) const {
  for (const Tensor& input : inputs) queue.admit_input(input);
  for (const Tensor& buffer : buffers_) {
    if (!buffer.defined()) continue;
    if (buffer.on_host()) queue.refuse_capture("it is given a buffer on the host for an output");
    queue.admit_buffer(buffer);
  }
}

bool Delivery::may_overwrite_inputs() const {
  return !std::ranges::equal(buffers_, direct_, {}, &Tensor::defined, &Tensor::defined);
}

Tensor Delivery::owned(Tensor result, Queue& queue) const {
  const bool is_in_place = device_input_ == nullptr
                               ? result.on_host()
                               : !result.on_host() && queue.is_own(*device_input_) == queue.is_own(result);
  // Inputs, constants and other results each hold a reference to any memory that they share with this one.
  if (is_in_place && result.is_dense() && queue.is_sole_owner(result)) return result;
  Tensor fresh;
  if (device_input_ == nullptr) {
    fresh = Tensor::empty(result.dtype(), result.shape());
  } else if (queue.is_own(*device_input_)) {
    fresh = queue.allocate(result.dtype(), result.shape());
  } else {
    fresh = device_input_->device()->allocate(result.dtype(), result.shape(), Memory::device, 0);
  }
  queue.copy(result, fresh);
  return fresh;
}

Outputs Delivery::deliver(Values results, Queue& queue) const {
  const auto buffer_of = [&](std::size_t i) {
    return !buffers_.empty() && buffers_[i].defined() ? &buffers_[i] : nullptr;
  };
  Tensor* next = results.tensors.data();
  for (std::size_t i = 0; i < buffers_.size(); next += results.ports[i++].count) {
    if (!buffer_of(i)) continue;
    if (results.ports[i].kind != Port::Kind::tensor) {
      fail<InputError>("output '{}' is {}, which cannot be written to a buffer", outputs_[i].name,
                       results.ports[i].kind == Port::Kind::none ? "empty" : "a sequence");
    }
    require_fit(outputs_[i].name, next->dtype(), next->shape(), buffers_[i]);
  }
  if (is_all_on_host_ && buffers_.empty()) queue.bring_to_host(results.tensors);

  // A result may be an input that some buffer overlaps, so all are made safe before any buffer is written.
  Outputs outputs;
  outputs.reserve(outputs_.size());
  next = results.tensors.data();
  for (std::size_t i = 0; i < outputs_.size(); next += results.ports[i++].count) {
    Datum& datum = outputs.emplace_back(outputs_[i].name, Datum()).second;
    if (results.ports[i].kind == Port::Kind::sequence) {
      auto& items = datum.emplace<std::vector<Tensor>>();
      for (int item = 0; item < results.ports[i].count; ++item)
        items.push_back(owned(std::move(next[item]), queue));
    } else if (const Tensor* buffer = buffer_of(i)) {
      const bool is_there = next->data() == buffer->data() && next->strides() == buffer->strides();
      if (!is_there && next->owner().use_count() > 1) *next = owned(std::move(*next), queue);
      if (is_there) *next = {};
      datum = *buffer;
    } else if (results.ports[i].kind == Port::Kind::tensor) {
      datum = owned(std::move(*next), queue);
    }
  }
  next = results.tensors.data();
  for (std::size_t i = 0; i < buffers_.size(); next += results.ports[i++].count) {
    if (!buffer_of(i) || !next->defined()) continue;
    // The device may not yet have read a pinned input that the buffer overlaps.
    if (next->on_host() && buffers_[i].on_host() && !direct_[i].defined()) queue.wait();
    queue.copy(*next, buffers_[i]);
  }
  return outputs;
}

}  // namespace ingot::runtime
