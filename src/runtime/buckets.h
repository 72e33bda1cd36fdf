#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/batching/row_proofs.h"
#include "runtime/plan_cache.h"

namespace ingot::runtime {

/// Pads a request's batch up to one of a few sizes, where that cannot change its results, and cuts the
/// results back. The batch is the first free leading axis of the inputs. Safe from many threads.
class Buckets {
 public:
  /// Throws an OptionError for a size that is not positive.
  Buckets(std::vector<std::int64_t> sizes, const std::vector<ValueInfo>& inputs, PlanCache& plans,
          RowProofs& proofs);

  /// As `PlanCache::run`.
  Values run(const Values& arguments, const Destinations& destinations, Queue& queue);
  /// The signature of the request that the plans would see.
  Signature served_signature(const Values& arguments, std::span<const Tie> ties);
  /// The smallest that holds so many rows.
  std::optional<std::int64_t> size_for(std::int64_t rows) const;
  std::int64_t padded_requests() const { return padded_requests_; }

 private:
  /// How one request is padded.
  struct Padding {
    std::int64_t rows = 0;
    std::int64_t bucket = 0;
    std::vector<FreeAxis> axes;
    Signature signature;
    std::shared_ptr<const RowProof> proof;
  };

  std::optional<Padding> padding_for(const Values& arguments);

  std::vector<std::int64_t> sizes_;
  const std::vector<ValueInfo>& inputs_;
  PlanCache& plans_;
  RowProofs& proofs_;
  std::atomic<std::int64_t> padded_requests_ = 0;
};

}  // namespace ingot::runtime
