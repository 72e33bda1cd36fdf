#include "runtime/buckets.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "compiler/row_analysis.h"

namespace ingot::runtime {
namespace {

constexpr std::size_t most_proofs = 128;

/// The axes of a request that hold its batch.
struct Batch {
  std::int64_t rows = 0;
  std::vector<int> symbols;
  /// For each symbol.
  std::vector<FreeAxis> axes;
};

/// The first free leading axis, and the others of its size that lead too or share its name.
Batch find_batch(const std::vector<FreeAxis>& axes, const Signature& signature) {
  const auto first = std::ranges::find(axes, 0, &FreeAxis::axis);
  if (first == axes.end()) return {};
  Batch batch = {signature.sizes[first - axes.begin()]};
  for (int symbol = 0; symbol < std::ssize(axes); ++symbol) {
    const FreeAxis& axis = axes[symbol];
    if (signature.sizes[symbol] == batch.rows &&
        (axis.axis == 0 || (!axis.name.empty() && axis.name == first->name))) {
      batch.symbols.push_back(symbol);
      batch.axes.push_back(axis);
    }
  }
  return batch;
}

Tensor part_along(const Tensor& tensor, int axis, std::int64_t start, std::int64_t length,
                  std::int64_t step) {
  Extents shape = tensor.shape();
  Extents strides = tensor.strides();
  shape[axis] = length;
  strides[axis] *= step;
  return tensor.strided(std::move(shape), std::move(strides), start * tensor.strides()[axis]);
}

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

Buckets::Buckets(std::vector<std::int64_t> sizes, const std::vector<ValueInfo>& inputs, PlanCache& plans)
    : sizes_(std::move(sizes)), inputs_(inputs), plans_(plans), proofs_(most_proofs) {
  std::ranges::sort(sizes_);
}

bool Buckets::Proof::covers(Bindings sizes) const {
  return std::ranges::all_of(symbols->guards(), [&](const Guard& guard) {
    return guard.dim.last_symbol() >= std::ssize(sizes) || guard.holds(sizes);
  });
}

std::shared_ptr<const Buckets::Proof> Buckets::proof_for(const Signature& padded,
                                                         const std::vector<int>& batch_symbols) {
  const std::lock_guard lock(mutex_);
  // A proof may rest on the values of weights.
  if (const std::int64_t now = plans_.generation(); std::exchange(generation_, now) != now) proofs_.clear();
  if (const auto* known = proofs_.find({padded, batch_symbols})) return *known;
  const auto* wider = proofs_.find_if([&](const auto& key, const auto& proof) {
    return proof && key.first.form == padded.form && key.second == batch_symbols &&
           proof->covers(padded.sizes);
  });
  if (wider != nullptr) return *wider;
  try {
    const Lowered lowered = plans_.lower_for(padded);
    const Proof proof = {
        lowered.graph->symbols(),
        lowered.is_complete ? compiler::independent_rows(*lowered.graph, batch_symbols) : std::nullopt};
    return proofs_.emplace({padded, batch_symbols}, std::make_shared<const Proof>(proof));
  } catch (const ModelError&) {
    return proofs_.emplace({padded, batch_symbols}, nullptr);
  }
}

std::optional<Buckets::Padding> Buckets::padding_for(const Values& arguments) {
  if (sizes_.empty()) return std::nullopt;
  const Signature signature = plans_.signature_of(arguments);
  const Batch batch = find_batch(free_axes(inputs_, arguments), signature);
  const auto bucket = std::ranges::lower_bound(sizes_, batch.rows);
  if (batch.rows == 0 || bucket == sizes_.end() || *bucket == batch.rows) return std::nullopt;
  Signature larger = signature;
  for (const int symbol : batch.symbols) larger.sizes[symbol] = *bucket;
  const std::shared_ptr<const Proof> proof = proof_for(larger, batch.symbols);
  // The proof is of one graph, so that graph must be the model's meaning at the true size too.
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
