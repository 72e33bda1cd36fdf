#include "runtime/batching/row_proofs.h"

#include <algorithm>
#include <cstddef>

#include "base/check.h"
#include "compiler/row_analysis.h"

namespace ingot::runtime {
namespace {

constexpr std::size_t most_proofs = 128;

}  // namespace

Signature BatchAxes::resized(Signature signature, std::int64_t count) const {
  for (const int symbol : symbols) signature.sizes[symbol] = count;
  return signature;
}

BatchAxes find_batch(const std::vector<FreeAxis>& axes, const Signature& signature) {
  const auto first = std::ranges::find(axes, 0, &FreeAxis::axis);
  if (first == axes.end()) return {};
  BatchAxes batch = {signature.sizes[first - axes.begin()]};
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

bool RowProof::covers(Bindings sizes) const {
  return std::ranges::all_of(symbols->guards(), [&](const Guard& guard) {
    return guard.dim.last_symbol() >= std::ssize(sizes) || guard.holds(sizes);
  });
}

RowProofs::RowProofs(PlanCache& plans) : plans_(plans), proofs_(most_proofs) {}

std::shared_ptr<const RowProof> RowProofs::find(const Signature& signature,
                                                const std::vector<int>& batch_symbols) {
  const std::lock_guard lock(mutex_);
  // A proof may rest on the values of weights.
  if (const std::int64_t now = plans_.generation(); std::exchange(generation_, now) != now) proofs_.clear();
  if (const auto* known = proofs_.find({signature, batch_symbols})) return *known;
  const auto* wider = proofs_.find_if([&](const auto& key, const auto& proof) {
    return proof && key.first.form == signature.form && key.second == batch_symbols &&
           proof->covers(signature.sizes);
  });
  if (wider != nullptr) return *wider;
  try {
    const Lowered lowered = plans_.lower_for(signature);
    const RowProof proof = {
        lowered.graph->symbols(),
        lowered.is_complete ? compiler::independent_rows(*lowered.graph, batch_symbols) : std::nullopt,
        std::ranges::count(lowered.ports, Port()) == std::ssize(lowered.ports)};
    return proofs_.emplace({signature, batch_symbols}, std::make_shared<const RowProof>(proof));
  } catch (const ModelError&) {
    return proofs_.emplace({signature, batch_symbols}, nullptr);
  }
}

}  // namespace ingot::runtime
