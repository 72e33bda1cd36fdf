// Sort and top-k. Elements map to unsigned keys in the wanted order, so one comparison serves every type. For
// a small k, a SIMD reduction first finds the best of each chunk, and only the k best chunks are searched.
#include "targets/cpu/loops/sorting.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "targets/cpu/blocks.h"
#include "targets/cpu/loops/maps.h"

namespace ingot::cpu {
namespace {

constexpr std::int64_t chunk_length = 64;
constexpr std::uint64_t largest_key = ~0ULL;

/// An integer that orders as the wide value with these bits does, where NaN is the largest and the zeros are
/// equal.
std::uint64_t sort_key(DType wide, std::uint64_t bits) {
  constexpr std::uint64_t sign = 1ULL << 63;
  if (wide != DType::f64) return wide == DType::u64 ? bits : bits ^ sign;
  const auto value = std::bit_cast<double>(bits);
  return std::isnan(value) ? largest_key : (bits | sign) ^ (value < 0 ? largest_key : 0);
}

}  // namespace

void RowSorter::sort(const std::byte* row, std::int64_t length, std::span<std::int64_t> positions) {
  const std::int64_t keep = std::ssize(positions);
  if (keep == 0) return;
  entries_.clear();
  if (keep * chunk_length > length) {
    add_entries(row, 0, length, largest_key);
  } else {
    // The first k elements lie in the first k chunks, and none comes after the last of those chunks' keys.
    rank_chunks(row, length);
    std::ranges::nth_element(chunks_, chunks_.begin() + keep - 1);
    for (const auto& [key, first] : std::span(chunks_).first(keep))
      add_entries(row, first, std::min(chunk_length, length - first), chunks_[keep - 1].first);
  }
  std::ranges::nth_element(entries_, entries_.begin() + keep);
  std::sort(entries_.begin(), entries_.begin() + keep);
  for (std::int64_t i = 0; i < keep; ++i) positions[i] = entries_[i].second;
}

std::span<const std::uint64_t> RowSorter::keys_of(DType dtype, const void* values, std::int64_t count) {
  const DType wide = wide_type(dtype);
  const std::uint64_t flip = descending_ ? largest_key : 0;
  keys_.resize(count);
  convert(dtype, values, wide, keys_.data(), count);
  for (std::uint64_t& key : keys_) key = sort_key(wide, key) ^ flip;
  return keys_;
}

void RowSorter::rank_chunks(const std::byte* row, std::int64_t length) {
  const DType held = held_type(dtype_);
  const std::int64_t count = divide_up(length, chunk_length);
  const auto chunk = [&](std::int64_t i) { return advance(row, dtype_, i * chunk_length); };
  const auto length_of = [&](std::int64_t i) { return std::min(chunk_length, length - i * chunk_length); };
  extremes_.resize(count);
  std::array<std::uint64_t, chunk_length> widened{};
  for (std::int64_t i = 0; i < count; ++i) {
    const void* values = chunk(i);
    if (held != dtype_) {
      convert(dtype_, values, held, widened.data(), length_of(i));
      values = widened.data();
    }
    reduce_run(routines_, descending_ ? Combine::max : Combine::min, held, values, length_of(i),
               advance(extremes_.data(), held, i));
  }
  chunks_.clear();
  for (const std::uint64_t key : keys_of(held, extremes_.data(), count))
    chunks_.emplace_back(key, std::ssize(chunks_) * chunk_length);
  // A NaN wins a minimum, though it sorts last.
  for (std::int64_t i = 0; i < count; ++i) {
    if (chunks_[i].first == largest_key)
      chunks_[i].first = std::ranges::min(keys_of(dtype_, chunk(i), length_of(i)));
  }
}

void RowSorter::add_entries(const std::byte* row, std::int64_t first, std::int64_t count,
                            std::uint64_t last_key) {
  std::int64_t position = first;
  for (const std::uint64_t key : keys_of(dtype_, advance(row, dtype_, first), count)) {
    if (key <= last_key) entries_.emplace_back(key, position);
    ++position;
  }
}

}  // namespace ingot::cpu
