#pragma once

#include <optional>
#include <span>
#include <vector>

#include "weights/weight.h"

/// The common transforms, which run at the speed of memory when their results are read. A result keeps its
/// operand's order of axes in memory, so a transposed matrix is never rearranged on the way.
namespace ingot {

/// As `Tensor::cast`.
Weight converted(const Weight& weight, DType to);

/// Elements of one byte, each with the bits of `mask` flipped, read as the type `to`.
Weight with_bits_flipped(const Weight& weight, std::uint8_t mask, DType to);

/// The same numbers in a 16-bit float type, if they have one, or were only widened from one and then moved.
std::optional<Weight> as_halves(const Weight& weight);

/// float32 as a 16-bit float type. Finite values stay finite.
Weight clamped_to(const Weight& weight, DType to);

Weight concatenated(std::span<const Weight> parts, int axis);

/// The same bits as another type of that size. It has the same key, and so shares a device's copy.
Weight reinterpreted(const Weight& weight, DType to);

/// Two stacks of matrices of one shape as one, in which their rows take turns.
Weight interleaved_rows(const Weight& even, const Weight& odd);

/// 4-bit codes in runs of 16 bytes, in the order that a tensor core's fragments want. Code 8c + 2w + h of a
/// run moves to nibble 4h + c of its 32-bit word w.
Weight with_interleaved_codes(const Weight& bytes);

/// Dense, with zeros after the elements on each axis, up to `shape`.
Weight zero_padded(const Weight& weight, const Extents& shape);

/// Elements of 4 or 8 bits as dense uint8. Along the last axis, two of 4 bits share a byte, the first in its
/// low half.
Weight packed_in_bytes(const Weight& weight);

/// Floats of at most 32 bits times one factor for each position on `axis`. Nothing if a result is not finite.
std::optional<Weight> scaled(const Weight& weight, int axis, std::vector<double> factors);

/// A view that has size 1 on each axis along which the bits never change.
Weight without_repeats(const Weight& weight);

}  // namespace ingot
