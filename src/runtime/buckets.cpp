#include "runtime/buckets.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace ingot::runtime {
namespace {

/// Repeats the last row, which can meet no fault that the request itself does not.
Tensor padded(const Tensor& tensor, int axis, std::int64_t length, Queue& queue) {
  const std::int64_t rows = tensor.shape()[axis];
  Extents shape = tensor.shape();
  shape[axis] = length;
  Tensor result =
      queue.is_own(tensor) ? queue.allocate(tensor.dtype(), shape) : Tensor::empty(tensor.dtype(), shape);
  queue.copy(tensor, part_along(result, axis, 0, rows, 1));
  queue.copy(part_along(tensor, axis, rows - 1, length - rows, 0),
             part_along(result, axis, rows, length - rows, 1));
  return result;
}

}  // namespace

Buckets::Buckets(std::vector<std::int64_t> sizes, const std::vector<ValueInfo>& inputs, PlanCache& plans,
                 RowProofs& proofs)
    : sizes_(std::move(sizes)), inputs_(inputs), plans_(plans), proofs_(proofs) {
  std::ranges::sort(sizes_);
}

std::optional<std::int64_t> Buckets::size_for(std::int64_t rows) const {
  const auto bucket = std::ranges::lower_bound(sizes_, rows);
  return bucket != sizes_.end() ? std::optional(*bucket) : std::nullopt;
}

std::optional<Buckets::Padding> Buckets::padding_for(const Values& arguments) {
  if (sizes_.empty()) return std::nullopt;
  const Signature signature = plans_.signature_of(arguments);
  const BatchAxes batch = find_batch(free_axes(inputs_, arguments), signature);
  const std::optional<std::int64_t> bucket = size_for(batch.rows);
  if (batch.rows == 0 || !bucket || *bucket == batch.rows) return std::nullopt;
  Signature larger = batch.resized(signature, *bucket);
  const std::shared_ptr<const RowProof> proof = proofs_.find(larger, batch.symbols);
  if (!proof || !proof->row_axes || !proof->covers(signature.sizes)) return std::nullopt;
  return Padding{batch.rows, *bucket, batch.axes, std::move(larger), proof};
}

Signature Buckets::served_signature(const Values& arguments, std::span<const Tie> ties) {
  const std::optional<Padding> padding = padding_for(arguments);
  return padding ? padding->signature : plans_.tied(plans_.signature_of(arguments), ties);
}

Values Buckets::run(const Values& arguments, const Destinations& destinations, Queue& queue) {
  const std::int64_t generation = plans_.generation();
  const std::optional<Padding> padding = padding_for(arguments);
  if (!padding) return plans_.run(arguments, destinations, queue);
  ++padded_requests_;
  Values larger = arguments;
  for (const FreeAxis& axis : padding->axes) {
    larger.tensors[axis.tensor] = padded(larger.tensors[axis.tensor], axis.axis, padding->bucket, queue);
  }
  // A buffer of the bucket's size is the caller's mistake, and must not pass for the right one.
  Values results = plans_.run(larger, {{}, destinations.are_final, destinations.first_kept}, queue);
  if (plans_.generation() != generation) return plans_.run(arguments, destinations, queue);
  for (std::size_t i = 0; i < results.tensors.size(); ++i) {
    const int axis = padding->proof->row_axes->at(i);
    if (axis >= 0) results.tensors[i] = part_along(results.tensors[i], axis, 0, padding->rows, 1);
  }
  return results;
}

}  // namespace ingot::runtime
