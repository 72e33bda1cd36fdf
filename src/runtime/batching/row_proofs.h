#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// The axes of a request that hold its batch.
struct BatchAxes {
  /// 0 if there are none.
  std::int64_t rows = 0;
  std::vector<int> symbols;
  /// For each symbol.
  std::vector<FreeAxis> axes;

  /// The signature of a request like that one, with so many rows.
  Signature resized(Signature signature, std::int64_t count) const;
};

/// The first free leading axis, and the others of its size that lead too or share its name.
BatchAxes find_batch(const std::vector<FreeAxis>& axes, const Signature& signature);

/// `length` positions from `start`, `step` apart. With a step of 0, one position is repeated.
Tensor part_along(const Tensor& tensor, int axis, std::int64_t start, std::int64_t length,
                  std::int64_t step = 1);

/// One lowering's verdict on the requests that pass its guards.
struct RowProof {
  std::shared_ptr<Symbols> symbols;
  /// Of each output tensor, or -1 if it does not depend on the batch. Nothing if rows may mix.
  std::optional<std::vector<int>> row_axes;
  /// Whether no output is a sequence or an empty optional.
  bool gives_tensors = false;

  /// The proof is of one graph, which is the model's meaning only at such sizes.
  bool covers(Bindings sizes) const;
};

/// Remembers what the row analysis says of a model. Safe from many threads.
class RowProofs {
 public:
  explicit RowProofs(PlanCache& plans);

  /// Null if the sizes do not suit the model.
  std::shared_ptr<const RowProof> find(const Signature& signature, const std::vector<int>& batch_symbols);

 private:
  PlanCache& plans_;
  std::mutex mutex_;
  /// That of the plans, when the proofs were made.
  std::int64_t generation_ = 0;
  /// By the arguments of `find`.
  LruCache<std::pair<Signature, std::vector<int>>, std::shared_ptr<const RowProof>> proofs_;
};

}  // namespace ingot::runtime
