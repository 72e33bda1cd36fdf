#include "targets/cpu/blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "base/elements.h"
#include "ingot/tensor.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {
namespace {

template <class Body>
bool with_plain_type(DType type, Body body) {
  switch (type) {
    case DType::boolean:
    case DType::u8: return body(std::uint8_t{});
    case DType::i8: return body(std::int8_t{});
    case DType::i16: return body(std::int16_t{});
    case DType::i32: return body(std::int32_t{});
    case DType::i64: return body(std::int64_t{});
    case DType::f32: return body(float{});
    default: return false;
  }
}

/// Returns false if a float is out of the range in which C++ converts it as ONNX does.
template <class From, class To>
bool convert_plainly(const From* source, To* destination, std::int64_t count) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    int outside = 0;
#pragma omp simd reduction(| : outside)
    for (std::int64_t i = 0; i < count; ++i) outside |= std::fabs(source[i]) < 0x1p31F ? 0 : 1;
    if (outside != 0) return false;
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i)
      destination[i] = static_cast<To>(static_cast<std::int32_t>(source[i]));
  } else {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) destination[i] = static_cast<To>(source[i]);
  }
  return true;
}

/// Short rows are common, and a call to memcpy costs more than they do.
void copy_rows(const std::byte* from, std::int64_t from_stride, std::byte* to, std::int64_t to_stride,
               std::int64_t rows, std::int64_t bytes) {
  constexpr int piece = 16;
  const bool inline_pieces = bytes >= piece && bytes <= 8 * piece;
  for (; rows > 0; --rows, from += from_stride, to += to_stride) {
    if (inline_pieces) {
      for (std::int64_t i = 0; i < bytes - piece; i += piece) std::memcpy(to + i, from + i, piece);
      std::memcpy(to + bytes - piece, from + bytes - piece, piece);
    } else {
      std::memcpy(to, from, bytes);
    }
  }
}

void move_one_by_one(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t columns) {
  if (rows > columns && columns < 8)
    return move_one_by_one(from.transposed(), to.transposed(), columns, rows);
  with_word(size_of(from.dtype), [&]<class Word>(Word) {
    const std::int64_t from_step = from.column_stride * sizeof(Word);
    const std::int64_t to_step = to.column_stride * sizeof(Word);
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto* source =
          static_cast<const std::byte*>(from.data) + row * from.row_stride * std::int64_t{sizeof(Word)};
      auto* destination = static_cast<std::byte*>(to.data) + row * to.row_stride * std::int64_t{sizeof(Word)};
      for (std::int64_t i = 0; i < columns; ++i)
        std::memcpy(destination + i * to_step, source + i * from_step, sizeof(Word));
    }
  });
}

/// Between matrices of one type.
void move(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t columns) {
  const auto size = static_cast<std::int64_t>(size_of(from.dtype));
  if (to.column_stride != 1 && to.row_stride == 1)
    return move(from.transposed(), to.transposed(), columns, rows);
  const bool transposes = to.column_stride == 1 && from.row_stride == 1 && rows > 1 && columns > 1;
  if (transposes && size == 4 && (columns < 4 || (from.column_stride != 0 && from.column_stride != 1))) {
    return fastest_routines().transpose_words(
        {{{from.data, from.column_stride}}, {to.data, to.row_stride}, rows, columns});
  }
  if (to.column_stride != 1 || columns < 4) return move_one_by_one(from, to, rows, columns);
  if (from.column_stride == 1) {
    copy_rows(static_cast<const std::byte*>(from.data), from.row_stride * size,
              static_cast<std::byte*>(to.data), to.row_stride * size, rows, columns * size);
  } else if (from.column_stride == 0) {
    for (std::int64_t row = 0; row < rows; ++row)
      fill(to.dtype, to.from(row, 0).data, columns, from.from(row, 0).data);
  } else {
    move_one_by_one(from, to, rows, columns);
  }
}

}  // namespace

DType held_type(DType type) {
  if (type == DType::f64 || type == DType::i64 || type == DType::u64) return type;
  return is_float(type) ? DType::f32 : type == DType::u32 ? DType::i64 : DType::i32;
}

DType wide_type(DType type) { return is_float(type) ? DType::f64 : type == DType::u64 ? type : DType::i64; }

void convert(DType from, const void* source, DType to, void* destination, std::int64_t count, bool saturate) {
  if (const Conversion routine = fastest_routines().conversion(from, to); routine != nullptr && !saturate)
    return routine(source, destination, count);
  const bool done = from != to && !(saturate && is_float(to)) && with_plain_type(from, [&]<class From>(From) {
                      const auto* in = static_cast<const From*>(source);
                      if (from != DType::boolean && to != DType::boolean) {
                        return with_plain_type(to, [&]<class To>(To) {
                          return convert_plainly(in, static_cast<To*>(destination), count);
                        });
                      }
                      // Any byte but zero is true.
                      const auto test = [&](auto* out) {
#pragma omp simd
                        for (std::int64_t i = 0; i < count; ++i) out[i] = in[i] != 0 ? 1 : 0;
                        return true;
                      };
                      if (to == DType::boolean) return test(static_cast<std::uint8_t*>(destination));
                      return to == DType::i32 && test(static_cast<std::int32_t*>(destination));
                    });
  if (!done) convert_elements(from, source, to, destination, count, saturate);
}

void copy_matrix(const Matrix& from, const Matrix& to, std::int64_t rows, std::int64_t columns) {
  const auto is_dense = [&](const Matrix& m) { return m.column_stride == 1 && m.row_stride == columns; };
  if (is_dense(from) && is_dense(to))
    return convert(from.dtype, from.data, to.dtype, to.data, rows * columns);
  if (from.dtype == to.dtype) return move(from, to, rows, columns);
  constexpr std::int64_t piece = 256;
  alignas(64) std::array<std::byte, piece * sizeof(double)> adjacent;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; column += piece) {
      const std::int64_t count = std::min(piece, columns - column);
      const Matrix source = from.from(row, column);
      const Matrix destination = to.from(row, column);
      const bool gathers = from.column_stride != 1;
      const bool scatters = to.column_stride != 1;
      if (gathers) move_one_by_one(source, {from.dtype, adjacent.data()}, 1, count);
      convert(from.dtype, gathers ? adjacent.data() : source.data, to.dtype,
              scatters ? adjacent.data() : destination.data, count);
      if (scatters) move_one_by_one({to.dtype, adjacent.data()}, destination, 1, count);
    }
  }
}

void fill(DType type, void* destination, std::int64_t count, const void* value) {
  with_word(size_of(type), [&]<class Word>(Word word) {
    std::memcpy(&word, value, sizeof word);
    auto* out = static_cast<Word*>(destination);
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) out[i] = word;
  });
}

std::byte* working_memory(Purpose purpose, std::int64_t bytes) {
  thread_local std::array<Tensor, static_cast<int>(Purpose::count)> pieces;
  Tensor& piece = pieces[static_cast<int>(purpose)];
  // Zeros, so that the unused lanes of a vector never hold slow subnormal garbage.
  if (piece.elements() < bytes) piece = Tensor::zeros(DType::u8, {bytes + bytes / 4});
  return piece.data_as<std::byte>();
}

}  // namespace ingot::cpu
