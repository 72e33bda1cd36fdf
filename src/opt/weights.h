#pragma once

#include <optional>
#include <span>

#include "ingot/tensor.h"

/// Work on whole weight tensors, at the speed of memory. A result keeps its source's order of axes in memory,
/// so a transposed matrix is never rearranged on the way.
namespace ingot::opt {

/// As `Tensor::cast`.
Tensor converted(const Tensor& tensor, DType to);

/// float32 as a 16-bit float type. Finite values stay finite.
Tensor clamped_to(const Tensor& tensor, DType to);

Tensor concatenated(std::span<const Tensor> parts, int axis);

/// Floats of at most 32 bits times one factor for each position on `axis`. Nothing if a result is not finite.
std::optional<Tensor> scaled(const Tensor& tensor, int axis, std::span<const double> factors);

/// The largest magnitude among the finite elements of a float32 tensor.
double largest_magnitude(const Tensor& tensor);

/// A view that has size 1 on each axis along which the bits never change.
Tensor without_repeats(const Tensor& tensor);

}  // namespace ingot::opt
