#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {

/// Orders rows of adjacent elements, one after another, as `op::Sort` does.
class RowSorter {
 public:
  RowSorter(const Routines& routines, DType dtype, bool descending)
      : routines_(routines), dtype_(dtype), descending_(descending) {}

  /// Writes the positions of the elements that come first, in their order.
  void sort(const std::byte* row, std::int64_t length, std::span<std::int64_t> positions);

 private:
  /// A key and a position. Ties go by position, which makes any sort stable.
  using Entry = std::pair<std::uint64_t, std::int64_t>;

  /// Integers that rise in the wanted order. They last until the next call.
  std::span<const std::uint64_t> keys_of(DType dtype, const void* values, std::int64_t count);
  /// Fills `chunks_` with the key that comes first in each chunk of the row, and the chunk's position.
  void rank_chunks(const std::byte* row, std::int64_t length);
  void add_entries(const std::byte* row, std::int64_t first, std::int64_t count, std::uint64_t last_key);

  const Routines& routines_;
  DType dtype_;
  bool descending_;
  std::vector<std::uint64_t> keys_;
  std::vector<std::uint64_t> extremes_;
  std::vector<Entry> chunks_;
  std::vector<Entry> entries_;
};

}  // namespace ingot::cpu
