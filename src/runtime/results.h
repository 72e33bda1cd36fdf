#pragma once

#include <vector>

#include "ingot/program.h"
#include "runtime/routine.h"

namespace ingot::runtime {

/// Whether the ranges of addresses that the two tensors span meet.
bool may_overlap(const Tensor& a, const Tensor& b);
/// Throws an InputError unless each element of the buffer for output `name` has memory of its own.
void require_writable(const std::string& name, const Tensor& buffer);

/// Throws an InputError unless the buffer has the output's type and shape.
void require_fit(const std::string& name, DType dtype, const Extents& shape, const Tensor& buffer);

/// For a request that returns with its work still queued.
void mark_queued(Outputs& outputs, Queue& queue);

/// Hands a request's results to its caller: into the caller's buffers, or as tensors that share no memory.
class Delivery {
 public:
  /// Throws an InputError for a buffer that names no output or cannot be written.
  Delivery(const std::vector<ValueInfo>& outputs, const std::map<std::string, Tensor>& buffers,
           const Values& arguments);

  /// By output, the buffers that overlap nothing else and so may be computed into.
  std::span<const Tensor> direct_buffers() const { return direct_; }
  /// The buffers that are an input's own memory, and overlap nothing else.
  std::span<const Tie> ties() const { return ties_; }
  /// Where the results go that have no buffer. Null for the host.
  std::shared_ptr<Device> device() const {
    return device_input_ != nullptr ? device_input_->device() : nullptr;
  }
  /// True if no input or buffer is on a device.
  bool is_all_on_host() const { return is_all_on_host_; }
  /// True if delivering queues a copy to the host, which must be waited for.
  bool has_host_buffer() const;
  bool may_overwrite_inputs() const;

  /// Comes before the request's work.
  void admit(std::span<const Tensor> inputs, Queue& queue) const;
  Outputs deliver(Values results, Queue& queue) const;

 private:
  void find_overlaps(const Values& arguments);
  Tensor owned(Tensor result, Queue& queue) const;

  const std::vector<ValueInfo>& outputs_;
  /// By output, or empty if there are none.
  std::vector<Tensor> buffers_;
  std::vector<Tensor> direct_;
  std::vector<Tie> ties_;
  /// The first input that is on a device: results go there too.
  const Tensor* device_input_ = nullptr;
  bool is_all_on_host_ = true;
};

}  // namespace ingot::runtime
