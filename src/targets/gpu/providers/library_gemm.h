#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// A batch of column-major matrices, as BLAS takes them. Strides are in elements.
struct BlasMatrices {
  DType dtype;
  std::int64_t height;
  std::int64_t width;
  std::int64_t leading;
  std::int64_t batch;
  std::int64_t batch_stride;
  /// Whether the product takes their transposes.
  bool is_transposed;
  /// Of every column's address, in bytes.
  std::uint32_t alignment;
};

/// D = relu(A B + C + bias), but for its addresses. The bias has an element for each row of D.
struct BlasGemm {
  /// A, B, C and D. Without a residual, C is D and is not read.
  std::array<BlasMatrices, 4> matrices;
  bool has_residual;
  bool has_bias;
  bool relu;
  bool allow_tf32;

  /// That of the sums, and so of the factors alpha and beta.
  DType scale_type() const;
};

/// A GEMM with its algorithm chosen.
struct BlasCall {
  /// Takes the addresses of the four matrices, the bias and the workspace.
  std::function<void(std::span<void* const> addresses, Stream stream)> run;
  std::int64_t workspace_bytes = 0;
};

/// How many of a heuristic's choices are offered.
constexpr int blas_algorithm_count = 6;

struct BlasLibrary {
  /// These name its candidates, and its launches.
  std::string name;
  std::string function;
  std::function<bool(DType)> takes;
  /// Takes the heuristic's choice number `rank`. Throws a DeviceError if there is none.
  std::function<BlasCall(const BlasGemm& gemm, int rank)> prepare;
};

/// For a matmul of static shape, and otherwise none. Listing them does not load the library.
std::vector<Candidate> blas_candidates(const StepRequest& request, const BlasLibrary& library);

}  // namespace ingot::gpu
