#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/batching/row_proofs.h"

namespace ingot::runtime {

/// A request's tensors, and where its rows are.
struct Rows {
  /// Throws an InputError for inputs that break their declarations. A request that can never be joined gets
  /// no batch axes.
  Rows(const Program::Impl& program, const Inputs& inputs);

  /// Whether the two differ only in their rows.
  bool is_like(const Rows& other) const;

  Values arguments;
  Signature signature;
  BatchAxes batch;
  /// For each tensor, the axis of its rows or -1.
  std::vector<int> axes;
};

/// Requests that are alike, under a proof that covers each of them and their sum.
struct Batch {
  /// The shape of an input tensor.
  Extents shape_of(std::size_t tensor) const;
  /// Fills host tensors of those shapes. Padding repeats the last row, which can meet no fault that its
  /// request does not.
  void join(std::span<const Tensor> into) const;
  /// Gives each member's own copy of its part of the host's `results`.
  std::vector<Outputs> split(std::span<const Tensor> results, const std::vector<ValueInfo>& names) const;
  /// Names tensors of those shapes as a request.
  Inputs as_inputs(std::span<const Tensor> tensors, const std::vector<ValueInfo>& names) const;

  std::vector<const Rows*> members;
  const RowProof* proof = nullptr;
  /// With any padding.
  std::int64_t rows = 0;
};

}  // namespace ingot::runtime
