#include "targets/cpu/loops/gathers.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <span>

namespace ingot::cpu {
namespace {

template <class T>
const T* row_of(const Block& block, std::int64_t row) {
  return static_cast<const T*>(block.data) + row * block.stride;
}

/// For an index that varies along the rows.
template <class Word>
void gather_elements(const Gather& gather, const Matrix& to, std::int64_t rows, std::int64_t columns) {
  const std::int64_t column_stride = gather.source.column_stride;
  const std::int64_t index_stride = gather.index_stride;
  const std::int64_t guard_step = gather.guard.repeats ? 0 : 1;
  for (std::int64_t row = 0; row < rows; ++row) {
    const Word* in = static_cast<const Word*>(gather.source.data) + row * gather.source.row_stride;
    Word* out = static_cast<Word*>(to.data) + row * to.row_stride;
    const auto* indices = row_of<std::int64_t>(gather.index, row);
    const auto read = [&](std::int64_t i) { return in[i * column_stride + indices[i] * index_stride]; };
    if (gather.guard.data == nullptr) {
#pragma GCC unroll 4
      for (std::int64_t i = 0; i < columns; ++i) out[i] = read(i);
    } else {
      const auto* reads = row_of<std::int32_t>(gather.guard, row);
      for (std::int64_t i = 0; i < columns; ++i) out[i] = reads[i * guard_step] != 0 ? read(i) : 0;
    }
  }
}

/// Copies or clears each run of columns that the guard treats alike, in rows that share an index and a guard.
void copy_runs(const Gather& gather, const Matrix& to, std::int64_t row, std::int64_t rows,
               std::int64_t columns) {
  Matrix from = gather.source.from(row, 0);
  if (gather.index.data != nullptr)
    from.data =
        advance(from.data, from.dtype, *row_of<std::int64_t>(gather.index, row) * gather.index_stride);
  if (gather.guard.data == nullptr) return copy_matrix(from, to.from(row, 0), rows, columns);
  std::uint64_t zero = 0;
  const Matrix zeros{to.dtype, &zero, 0, 0};
  const auto* reads = row_of<std::int32_t>(gather.guard, row);
  for (std::int64_t first = 0, end = 0; first < columns; first = end) {
    end =
        gather.guard.repeats ? columns : std::find(reads + first, reads + columns, reads[first] ^ 1) - reads;
    copy_matrix(reads[first] != 0 ? from.from(0, first) : zeros, to.from(row, first), rows, end - first);
  }
}

/// Whether the gather picks whole lines of 32-bit elements from another layout than the tile's: its columns
/// from channels-last pixels, or its rows from the pixels of planes.
bool crosses_source(const Gather& gather, std::int64_t rows, std::int64_t columns) {
  if (gather.index.data == nullptr || gather.guard.data != nullptr || size_of(gather.source.dtype) != 4 ||
      rows == 1 || columns == 1)
    return false;
  const Matrix& source = gather.source;
  return gather.index.repeats
             ? gather.index.stride == 1 && gather.index_stride == 1 && source.row_stride == 0 &&
                   source.column_stride > 1
             : gather.index.stride == 0 && gather.index_stride > 1 && source.column_stride == 0;
}

/// For a gather that `crosses_source`. If its indices lie close together, as those of a resize do, this
/// transposes the lines that they span, picks from that copy, and returns true.
bool gather_from_transpose(const Gather& gather, const Routines& routines, const Matrix& to,
                           std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t room_elements = 8192;
  const bool picks_rows = gather.index.repeats;
  const std::span indices(row_of<std::int64_t>(gather.index, 0), picks_rows ? rows : columns);
  const auto [low, high] = std::ranges::minmax(indices);
  const std::int64_t lines = high - low + 1;
  const std::int64_t length = picks_rows ? columns : rows;
  // Only a copy that goes in vectors can afford lines that nothing picks.
  const std::int64_t most_lines_per_index = picks_rows || gather.source.row_stride == 1 ? 4 : 1;
  if (lines >= most_lines_per_index * std::ssize(indices) || lines * length > room_elements) return false;

  alignas(64) std::uint32_t room[room_elements];
  const DType type = gather.source.dtype;
  Matrix spanned = gather.source;
  spanned.data = advance(spanned.data, type, low * gather.index_stride);
  (picks_rows ? spanned.row_stride : spanned.column_stride) = gather.index_stride;
  const std::int64_t stride = picks_rows ? length : lines;
  copy_matrix(spanned, {type, room, stride}, picks_rows ? lines : length, stride);

  Gather from_room = gather;
  from_room.index_stride = picks_rows ? stride : 1;
  from_room.source = {type, advance(room, type, -low * from_room.index_stride), picks_rows ? 0 : stride,
                      picks_rows ? 1 : 0};
  from_room.write(routines, to, rows, columns);
  return true;
}

}  // namespace

void Gather::write(const Routines& routines, const Matrix& to, std::int64_t rows,
                   std::int64_t columns) const {
  if (crosses_source(*this, rows, columns) && gather_from_transpose(*this, routines, to, rows, columns))
    return;
  const std::size_t size = size_of(source.dtype);
  if (index.data == nullptr || index.repeats) {
    const std::int64_t alike = index.stride == 0 && guard.stride == 0 ? rows : 1;
    for (std::int64_t row = 0; row < rows; row += alike) copy_runs(*this, to, row, alike, columns);
  } else if (size == 4 && guard.data == nullptr && index.stride == 0 && index_stride == 1 &&
             source.column_stride == 0) {
    routines.gather_words(
        {{{source.data, source.row_stride}, index}, {to.data, to.row_stride}, rows, columns});
  } else {
    with_word(size, [&]<class Word>(Word) { gather_elements<Word>(*this, to, rows, columns); });
  }
}

}  // namespace ingot::cpu
