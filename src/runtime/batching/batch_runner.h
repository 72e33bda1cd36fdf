#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/lru_cache.h"
#include "ingot/program.h"
#include "runtime/batching/batch.h"

namespace ingot::gpu {
class OwnedStream;
}

namespace ingot::runtime {

/// Runs one batch at a time. On a GPU it has a stream and pinned memory of its own, so that its copies
/// overlap another runner's kernels, and sizes that recur become a prepared Request.
class BatchRunner {
 public:
  explicit BatchRunner(const Program& program);
  ~BatchRunner();

  /// For each member.
  std::vector<Outputs> run(const Batch& batch);
  /// Runs the batch until later ones of its sizes have nothing left to compile or capture.
  void warm(const Batch& batch);

 private:
  /// Tensors side by side in pinned memory and on the device, so that they travel in one transfer.
  struct Staging {
    Tensor pinned;
    Tensor device;
  };
  struct Staged {
    std::vector<Tensor> pinned;
    std::vector<Tensor> device;
    std::int64_t bytes = 0;
  };
  struct Layout {
    DType dtype;
    Extents shape;
  };
  struct Prepared {
    Staged inputs;
    Staged outputs;
    Request request;
  };
  /// What is known of the batches with one signature.
  struct Sizes {
    /// It stays 0 if they are too large to prepare.
    int runs = 0;
    std::vector<Layout> outputs;
    std::optional<Prepared> prepared;
  };

  /// The whole batch's results, on the host. They last until the next call.
  std::vector<Tensor> compute(const Batch& batch, int runs_before_preparing);
  std::vector<Tensor> run_once(const Batch& batch) const;
  Prepared prepare(const Batch& batch, const std::vector<Layout>& outputs);
  Staged stage(Staging& staging, const std::vector<Layout>& tensors);
  const std::vector<Tensor>& submit(const Batch& batch, const Prepared& prepared) const;

  const Program program_;
  Program::Impl& impl_;
  /// Null without a GPU.
  std::unique_ptr<gpu::OwnedStream> stream_;
  /// The largest so far, which all that fit in them share.
  Staging inputs_;
  Staging outputs_;
  /// That of the plans, which `sizes_` go by.
  std::int64_t generation_ = 0;
  LruCache<Signature, Sizes> sizes_;
};

}  // namespace ingot::runtime
