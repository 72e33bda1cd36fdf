// What one block of an attention kernel works on, and how its results leave.
//
// The query heads that share a key head are interleaved as the rows of one matrix, so that their keys are
// read once: row r is query r / group of the group's head r % group.
#pragma once

#include "kernels/matrix/attention_rules.cuh"
#include "kernels/matrix/tile_sums.cuh"

/// [batch, heads, rows, elements].
template <class T, class Index>
struct Heads {
  T* data;
  i64 batch_stride;
  i64 head_stride;
  Index row_stride;

  INGOT_DEVICE T* at(int batch, int head, Index row) const {
    return data + batch * batch_stride + head * head_stride + static_cast<i64>(row) * row_stride;
  }
};

/// The grid is (batch * key heads * row tiles, chunks of the values' depth, splits of the keys).
template <class Config>
struct Attention {
  using Index = typename Config::Index;
  using T = typename Config::Type;

  Heads<const T, Index> q;
  Heads<const T, Index> k;
  Heads<const T, Index> v;
  Heads<T, Index> out;
  Heads<const typename Config::Mask, Index> mask;
  Index mask_key_stride;
  Index rows;
  Index keys;
  Index depth;
  Index value_depth;
  /// Between minus the number of queries and the number of keys.
  Index causal_offset;
  Divisor row_tiles;
  Divisor key_heads;
  /// A multiple of the tile's keys.
  Index split_keys;
  Value<T>* partials;
  int* counters;
};

template <class Config>
struct AttentionBlock {
  using Index = typename Config::Index;
  using Real = Value<typename Config::Type>;

  const Attention<Config>& problem;
  int batch;
  int key_head;
  Index first_row;
  int rows;
  Index key_begin;
  Index key_end;
  Index first_value;
  int values;

  INGOT_DEVICE explicit AttentionBlock(const Attention<Config>& p) : problem(p) {
    const int head_number = p.row_tiles.divide(block_id());
    batch = p.key_heads.divide(head_number);
    key_head = p.key_heads.remainder(head_number);
    // Under a causal mask the last rows take longest, so they start first.
    first_row = static_cast<Index>(p.row_tiles.value - 1 - p.row_tiles.remainder(block_id())) * Config::rows;
    rows = static_cast<int>(smaller<Index>(p.rows - first_row, Config::rows));
    key_begin = block_id(2) * p.split_keys;
    key_end = p.keys - key_begin > p.split_keys ? key_begin + p.split_keys : p.keys;
    key_end = key_limit(rows - 1);
    first_value = static_cast<Index>(block_id(1)) * Config::values;
    values = static_cast<int>(smaller<Index>(p.value_depth - first_value, Config::values));
  }

  /// One past the last of this block's keys that a row of the tile sees.
  INGOT_DEVICE Index key_limit(int row) const {
    if constexpr (!Config::causal) return key_end;
    return smaller<Index>(key_end, query(row) + problem.causal_offset + 1);
  }

  /// Rows past the end repeat the last one.
  template <class T>
  INGOT_DEVICE T* row_of(const Heads<T, Index>& heads, int row) const {
    row = smaller(row, rows - 1);
    return heads.at(batch, key_head * Config::group + static_cast<int>(number(row) % Config::group),
                    query(row));
  }

 private:
  INGOT_DEVICE Unsigned<sizeof(Index)> number(int row) const { return first_row + row; }
  INGOT_DEVICE Index query(int row) const { return static_cast<Index>(number(row) / Config::group); }
};

/// A softmax taken in pieces keeps its largest score so far, and weighs everything against that.
template <class Config>
struct Softmax {
  using Real = Value<typename Config::Type>;
  static constexpr double log2_e = 1.4426950408889634;
  /// Whether scores are scaled straight to powers of two, which saves two operations on each. That would
  /// overflow a mask that holds the lowest finite number.
  static constexpr bool in_base_two = !Config::masked && Config::scale > 0 &&
                                      sizeof(typename Config::Type) == 2;
  static constexpr Real scale = static_cast<Real>(in_base_two ? Config::scale * log2_e : Config::scale);

  /// The weight of a score that lies `difference` from the largest.
  static INGOT_DEVICE Real weight(Real difference) {
    if constexpr (is_same<Real, double>) {
      return exp(difference);
    } else {
      return quick_exp2(in_base_two ? difference : difference * static_cast<float>(log2_e));
    }
  }

  /// What to subtract from scores. While all are minus infinity, that must not give NaN.
  static INGOT_DEVICE Real pivot(Real largest) { return largest == -infinity ? 0 : largest; }

  /// A NaN is dropped here, and still spoils the row through its own weight.
  static INGOT_DEVICE Real max(Real a, Real b) {
    if constexpr (is_same<Real, double>) {
      return fmax(a, b);
    } else {
      return fmaxf(a, b);
    }
  }
};

/// A block's weighted sums of values in shared memory, with each row's largest score and total weight.
template <class Config, int threads>
struct AttentionResults {
  using T = typename Config::Type;
  using Real = Value<T>;
  using Sums = SharedSums<Real, Config::rows, Config::values, 1>;
  /// The statistics follow a row's sums, here and in the partials, as a vector of four.
  static constexpr int partial_pitch = Config::values + 4;
  static constexpr int largest = 0;
  static constexpr int total = 1;

  static INGOT_DEVICE Real* statistics(int row) {
    return reinterpret_cast<Real*>(shared_memory()) + row * Sums::pitch + Config::values;
  }

  static INGOT_DEVICE void set_statistics(int row, Real row_largest, Real row_total) {
    const Real numbers[4] = {row_largest, row_total};
    store_vector(statistics(row), encode_vector<Real, 4>(numbers));
  }

  /// Joins the blocks that share these rows. The last to arrive does it, in a fixed order, and alone gets
  /// true.
  static INGOT_DEVICE bool join_splits(const AttentionBlock<Config>& block) {
    const int splits = block_count(2);
    const int tile = block_id(1) * block_count(0) + block_id(0);
    Real* partials = block.problem.partials + tile * splits * Config::rows * partial_pitch;
    constexpr int per_row = partial_pitch / 4;
    for (int item = thread_id(); item < block.rows * per_row; item += threads) {
      const int row = item / per_row;
      const int column = item % per_row * 4;
      store_vector(partials + (block_id(2) * Config::rows + row) * partial_pitch + column,
                   load_vector<4>(column < Config::values ? Sums::at(0, row, column) : statistics(row)));
    }
    if (!arrives_last(block.problem.counters + tile, splits, reinterpret_cast<int*>(statistics(0) + 4))) {
      return false;
    }
    INGOT_NO_UNROLL
    for (int item = thread_id(); item < block.rows * (per_row - 1); item += threads) {
      join_four(partials, splits, item / (per_row - 1), item % (per_row - 1) * 4);
    }
    sync_block();
    return true;
  }

  static INGOT_DEVICE void join_four(const Real* partials, int splits, int row, int column) {
    constexpr int group = 8;
    using Weigh = Softmax<Config>;
    Real sums[4] = {};
    Real row_largest = -infinity;
    Real row_total = 0;
    INGOT_NO_UNROLL
    for (int first = 0; first < splits; first += group) {
      Vector<Real, 4> parts[group];
      Vector<Real, 2> numbers[group];
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        const Real* line = partials + (smaller(first + i, splits - 1) * Config::rows + row) * partial_pitch;
        parts[i] = load_vector<4>(line + column);
        numbers[i] = load_vector<2>(line + Config::values);
      }
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        if (first + i >= splits) continue;
        const Real joined = Weigh::max(row_largest, numbers[i][largest]);
        const Real old_weight = Weigh::weight(row_largest - Weigh::pivot(joined));
        const Real new_weight = Weigh::weight(numbers[i][largest] - Weigh::pivot(joined));
        row_largest = joined;
        row_total = row_total * old_weight + numbers[i][total] * new_weight;
        INGOT_UNROLL
        for (int e = 0; e < 4; ++e) sums[e] = sums[e] * old_weight + parts[i][e] * new_weight;
      }
    }
    Sums::replace(row, column, sums);
    if (column == 0) set_statistics(row, row_largest, row_total);
  }

  static INGOT_DEVICE void store(const AttentionBlock<Config>& block) {
    constexpr int width = Config::out_width;
    constexpr int per_row = Config::values / width;
    INGOT_NO_UNROLL
    for (int item = thread_id(); item < block.rows * per_row; item += threads) {
      const int row = static_cast<unsigned>(item) / per_row;
      const int column = static_cast<unsigned>(item) % per_row * width;
      if (column >= block.values) continue;
      Real sums[width];
      Sums::template read<width>(row, column, sums);
      const Real row_total = statistics(row)[total];
      // With no weight at all this gives zero times infinity.
      const Real factor = is_same<Real, double> ? 1 / row_total : quick_reciprocal(row_total);
      INGOT_UNROLL
      for (int i = 0; i < width; ++i) sums[i] = gives_zeros<Config>(row_total) ? 0 : sums[i] * factor;
      store_vector(block.row_of(block.problem.out, row) + block.first_value + column,
                   encode_vector<T, width>(sums));
    }
  }
};
