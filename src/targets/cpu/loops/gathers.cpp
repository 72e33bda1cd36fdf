#include "targets/cpu/loops/gathers.h"

#include <algorithm>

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

}  // namespace

void Gather::write(const Routines& routines, const Matrix& to, std::int64_t rows,
                   std::int64_t columns) const {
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
