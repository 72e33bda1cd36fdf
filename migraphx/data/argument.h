// MIGraphX's arguments are Tensors with at least one axis.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "data/shape.h"
#include "ingot/tensor.h"

namespace ingot::mgx {

using Arguments = std::map<std::string, Tensor>;

Shape shape_of(const Tensor& tensor);
/// Gives a tensor of rank 0 its one axis.
Tensor as_argument(const Tensor& tensor);
/// The reverse, if the tensor has one element along one axis.
Tensor without_rank(const Tensor& tensor);

/// Lays the shape over a vector that has room for its span.
Tensor laid_out(const Tensor& span, const Shape& shape);
/// On the host.
Tensor zero_argument(const Shape& shape);
/// The numbers that MIGraphX draws for this seed: floats are multiples of 1/16 in [-1, 1), and integers take
/// five bits for each byte.
Tensor generate_argument(const Shape& shape, std::uint64_t seed);

/// For a tensor over a raw address: the same, in the kind of memory that `device` says is there. A null
/// device knows only the host's.
Tensor located(const Tensor& tensor, const std::shared_ptr<Device>& device);
/// A dense copy that shares nothing.
Tensor host_copy(const Tensor& tensor);
/// The shapes, with their strides, and the values.
bool are_equal(const Tensor& a, const Tensor& b);

}  // namespace ingot::mgx
