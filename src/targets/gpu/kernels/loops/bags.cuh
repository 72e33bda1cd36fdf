// op::EmbeddingBag for many tables, one to each row of the grid. Some lanes of a block take a bag, each a
// vector of columns, and have several of its rows in flight. Where bags are few and long, several such groups
// each take a share of one bag, and their totals are added in a fixed order.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

enum class BagMode { sum, mean, max };
enum class BagOffsets { none, starts, bounds };

template <class Config>
struct BagTable {
  const typename Config::T* table;
  const typename Config::Index* indices;
  const typename Config::Offset* offsets;
  const typename Config::T* weights;
  typename Config::T* out;
  i64 rows, width, table_pitch, out_pitch, bags;
  /// Of the indices' last axis.
  i64 length;
  /// From bag to bag, which is 0 with offsets, and from position to position.
  i64 index_pitch, index_step, weight_pitch, weight_step;
  i64 offset_step, padding;
  /// The logarithms of the lanes in a group, and of the groups that share a bag.
  i64 lane_bits, share_bits;
};

/// The total of some rows' vectors.
template <class Config>
struct BagTotal {
  using Number = Value<typename Config::T>;

  Number values[Config::width];
  i64 count;

  INGOT_DEVICE void add(const Number* more, i64 rows) {
    INGOT_UNROLL
    for (int i = 0; i < Config::width; ++i) {
      if constexpr (Config::mode == BagMode::max) {
        values[i] = count == 0 ? more[i] : fn::max(values[i], more[i]);
      } else {
        values[i] += more[i];
      }
    }
    count += rows;
  }
};

/// Adds every `stride`-th row from position `first` on. Returns false if an index is out of range.
template <class Config>
INGOT_DEVICE bool add_rows(const BagTable<Config>& t, i64 bag, i64 first, i64 end, int stride, i64 column,
                           BagTotal<Config>& total) {
  using T = typename Config::T;
  bool is_valid = true;
  for (; first < end; first += Config::unrolled * stride) {
    i64 indices[Config::unrolled];
    T weights[Config::unrolled];
    INGOT_UNROLL
    for (int i = 0; i < Config::unrolled; ++i) {
      const i64 position = smaller<i64>(first + i * stride, end - 1);
      indices[i] = t.indices[bag * t.index_pitch + position * t.index_step];
      if constexpr (Config::has_weights)
        weights[i] = t.weights[bag * t.weight_pitch + position * t.weight_step];
    }
    Vector<T, Config::width> rows[Config::unrolled];
    bool counts[Config::unrolled];
    INGOT_UNROLL
    for (int i = 0; i < Config::unrolled; ++i) {
      const i64 index = Config::wraps && indices[i] < 0 ? indices[i] + t.rows : indices[i];
      const bool is_inside = static_cast<u64>(index) < static_cast<u64>(t.rows);
      is_valid &= is_inside;
      counts[i] = is_inside && index != t.padding && first + i * stride < end;
      rows[i] = {};
      if (counts[i]) rows[i] = load_vector<Config::width>(t.table + index * t.table_pitch + column);
    }
    INGOT_UNROLL
    for (int i = 0; i < Config::unrolled; ++i) {
      Value<T> values[Config::width];
      decode_vector(rows[i], values);
      INGOT_UNROLL
      for (int k = 0; k < (Config::has_weights ? Config::width : 0); ++k) values[k] *= decode(weights[i]);
      if (counts[i]) total.add(values, 1);
    }
  }
  return is_valid;
}

/// `report(is_of_offsets)` reports a fault of this table's.
template <class Config, class Report>
INGOT_DEVICE void pool_bags(const BagTable<Config>& t, Report report) {
  using T = typename Config::T;
  pdl_launch_dependents();
  pdl_wait();
  const int lanes = 1 << t.lane_bits;
  const int shares = 1 << t.share_bits;
  const int bags_per_block = Config::threads >> (t.lane_bits + t.share_bits);
  if (static_cast<i64>(block_id()) * bags_per_block >= t.bags) return;
  const i64 bag =
      static_cast<i64>(block_id()) * bags_per_block + (thread_id() >> (t.lane_bits + t.share_bits));
  const int share = thread_id() >> t.lane_bits & (shares - 1);

  i64 first = 0;
  i64 end = bag < t.bags ? t.length : 0;
  if (Config::offsets != BagOffsets::none && bag < t.bags) {
    first = t.offsets[bag * t.offset_step];
    if (Config::offsets == BagOffsets::bounds || bag + 1 < t.bags) end = t.offsets[(bag + 1) * t.offset_step];
    if (first < 0 || first > end || end > t.length) {
      report(true);
      first = end = 0;
    }
  }

  for (i64 start = 0; start < t.width; start += lanes * Config::width) {
    const i64 column = start + (thread_id() & (lanes - 1)) * Config::width;
    BagTotal<Config> total = {};
    if (column < t.width && !add_rows(t, bag, first + share, end, shares, column, total)) report(false);
    if (shares > 1) {
      auto* const totals = reinterpret_cast<BagTotal<Config>*>(shared_memory()) + thread_id();
      for (int half = shares / 2; half > 0; half /= 2) {
        if (share >= half && share < 2 * half) *totals = total;
        sync_block();
        if (share < half && totals[half * lanes].count > 0)
          total.add(totals[half * lanes].values, totals[half * lanes].count);
      }
      sync_block();
    }
    if (bag >= t.bags || column >= t.width || share > 0) continue;
    if constexpr (Config::mode == BagMode::mean) {
      const auto share_of_each = 1 / static_cast<Value<T>>(larger<i64>(total.count, 1));
      INGOT_UNROLL
      for (int i = 0; i < Config::width; ++i) total.values[i] *= share_of_each;
    }
    INGOT_UNROLL
    for (int i = 0; i < Config::width; i += Config::store_width)
      store_vector(t.out + bag * t.out_pitch + column + i,
                   encode_vector<T, Config::store_width>(total.values + i));
  }
}

}  // namespace loops
