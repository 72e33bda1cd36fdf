#pragma once

#include <cstddef>
#include <cstdint>

#include "ingot/dtype.h"

namespace ingot::cpu {

/// The type that elements are computed in: float32, float64, int32 (which booleans take too), int64 or
/// uint64.
DType held_type(DType type);
/// The type that long chains of elements are combined in: float64, int64 or uint64.
DType wide_type(DType type);

/// Calls `body` with an unsigned integer of this many bytes.
template <class Body>
void with_word(std::size_t size, Body body) {
  switch (size) {
    case 1: return body(std::uint8_t{});
    case 2: return body(std::uint16_t{});
    case 4: return body(std::uint32_t{});
    default: return body(std::uint64_t{});
  }
}

inline std::byte* advance(const void* data, DType type, std::int64_t elements) {
  return static_cast<std::byte*>(const_cast<void*>(data)) +
         elements * static_cast<std::int64_t>(size_of(type));
}

/// Elements in memory, with any strides.
struct Matrix {
  DType dtype = DType::f32;
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  /// The part that starts at this element.
  Matrix from(std::int64_t row, std::int64_t column) const {
    return {dtype, advance(data, dtype, row * row_stride + column * column_stride), row_stride,
            column_stride};
  }
  Matrix transposed() const { return {dtype, data, column_stride, row_stride}; }
};

/// As `convert_elements`, and faster between the common types.
void convert(DType from, const void* source, DType to, void* destination, std::int64_t count,
             bool saturate = false);

/// Copies and converts. If the types differ, one side's columns must be adjacent.
void copy_matrix(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t columns);

/// Sets `count` adjacent elements to the one at `value`.
void fill(DType type, void* destination, std::int64_t count, const void* value);

/// What a thread's working memory is for. Pieces with different purposes can be in use at once.
enum class Purpose : std::uint8_t { registers, rows, panel, accumulators, scores, library, count };

/// Memory of the calling thread's own, aligned to a cache line, valid until it next asks for that purpose.
std::byte* working_memory(Purpose purpose, std::int64_t bytes);

}  // namespace ingot::cpu
