#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// Pads a request's batch up to one of a few sizes, where that cannot change its results, and cuts the
/// results back. The batch is the first free leading axis of the inputs. Safe from many threads.
class Buckets {
 public:
  /// Throws an OptionError for a size that is not positive.
  Buckets(std::vector<std::int64_t> sizes, const std::vector<ValueInfo>& inputs, PlanCache& plans);

  /// As `PlanCache::run`.
  Values run(const Values& arguments, const Destinations& destinations, Queue& queue);
  /// The signature of the request that the plans would see.
  Signature served_signature(const Values& arguments, std::span<const Tie> ties);
  std::int64_t padded_requests() const { return padded_requests_; }

 private:
  /// One lowering's verdict on the requests that pass its guards.
  struct Proof {
    std::shared_ptr<Symbols> symbols;
    /// Of each output tensor. Nothing if rows may mix.
    std::optional<std::vector<int>> row_axes;

    bool covers(Bindings sizes) const;
  };

  /// How one request is padded.
  struct Padding {
    std::int64_t rows = 0;
    std::int64_t bucket = 0;
    std::vector<FreeAxis> axes;
    Signature signature;
    std::shared_ptr<const Proof> proof;
  };

  std::optional<Padding> padding_for(const Values& arguments);
  /// Null if the padded sizes do not suit the model.
  std::shared_ptr<const Proof> proof_for(const Signature& padded, const std::vector<int>& batch_symbols);

  std::vector<std::int64_t> sizes_;
  const std::vector<ValueInfo>& inputs_;
  PlanCache& plans_;
  std::atomic<std::int64_t> padded_requests_ = 0;

  std::mutex mutex_;
  /// That of the plans, when the proofs were made.
  std::int64_t generation_ = 0;
  /// By the arguments of `proof_for`.
  LruCache<std::pair<Signature, std::vector<int>>, std::shared_ptr<const Proof>> proofs_;
};

}  // namespace ingot::runtime
