// What one block of the portable flash attention works on, its online softmax, and how its results leave,
// with the combining step of split-KV.
//
// In grouped-query attention (GQA) the query heads that share a KV head are interleaved as the rows of one
// matrix, so that their keys and values are read once: row r is query r / group of the group's head r %
// group.
#pragma once

#include "kernels/matrix/accumulators.cuh"
#include "kernels/matrix/attention_rules.cuh"
#include "kernels/matrix/strided_matrix.cuh"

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

/// The grid is (batch * KV heads * row tiles, chunks of `value_dim`, KV splits).
template <class Config>
struct Attention {
  using Index = typename Config::Index;
  using T = typename Config::Type;

  Heads<const T, Index> q;
  Heads<const T, Index> k;
  Heads<const T, Index> v;
  Heads<T, Index> out;
  ScoreOperands<Config> scores;
  Index rows;
  Index keys;
  Index head_dim;
  Index value_dim;
  /// Between minus the number of queries and the number of keys.
  Index causal_offset;
  Divisor row_tiles;
  Divisor key_heads;
  /// A multiple of the tile's keys.
  Index keys_per_split;
  Value<T>* partials;
  int* counters;
};

template <class Config>
struct AttentionBlock {
  using Index = typename Config::Index;
  using Type = typename Config::Type;
  static constexpr bool has_window = false;

  const Attention<Config>& problem;
  int splits = block_count(2);
  int batch;
  int key_head;
  Index first_row;
  int rows;
  Index key_begin;
  Index key_end;
  Index first_value;
  int values;
  bool skips;
  BlockRows blocks;

  INGOT_DEVICE explicit AttentionBlock(const Attention<Config>& p) : problem(p) {
    const int head_number = p.row_tiles.divide(block_id());
    batch = p.key_heads.divide(head_number);
    key_head = p.key_heads.remainder(head_number);
    // Under a causal mask the last rows take longest, so they start first.
    first_row = static_cast<Index>(p.row_tiles.value - 1 - p.row_tiles.remainder(block_id())) * Config::rows;
    rows = static_cast<int>(smaller<Index>(p.rows - first_row, Config::rows));
    key_begin = block_id(2) * p.keys_per_split;
    key_end = p.keys - key_begin > p.keys_per_split ? key_begin + p.keys_per_split : p.keys;
    first_value = static_cast<Index>(block_id(1)) * Config::v_dim;
    values = static_cast<int>(smaller<Index>(p.value_dim - first_value, Config::v_dim));
    pdl_launch_dependents();
    pdl_wait();
    skips = p.scores.may_skip();
    if (skips) key_end = key_limit(rows - 1);
    if constexpr (Config::has_block_map) blocks = p.scores.block_rows(batch, query(0), query(rows - 1));
  }

  /// The first key from `key` on that has to be read; `key_end` or more if there is none.
  INGOT_DEVICE Index next_live(Index key) const {
    return Config::has_block_map && skips ? smaller(blocks.next_live(key, key_end), key_end) : key;
  }
  /// Whether the mask has to be applied to a tile of keys.
  INGOT_DEVICE bool is_masked(Index key) const {
    return Config::has_block_map ? blocks.template changes<Config::keys>(key) : Config::masked;
  }

  INGOT_DEVICE auto sink(int row) const
    requires Config::has_sinks
  {
    return static_cast<Value<Type>>(decode(problem.scores.sinks[head(row) * problem.scores.sink_stride]));
  }

  INGOT_DEVICE Index first_key(int /*row*/) const { return 0; }
  /// One past the last of this block's keys that a row of the tile sees.
  INGOT_DEVICE Index key_limit(int row) const {
    if constexpr (!Config::causal) return key_end;
    return smaller<Index>(key_end, query(row) + problem.causal_offset + 1);
  }

  /// Rows past the end repeat the last one.
  INGOT_DEVICE int head(int row) const {
    return key_head * Config::group + static_cast<int>(number(smaller(row, rows - 1)) % Config::group);
  }
  INGOT_DEVICE Index query(int row) const {
    return static_cast<Index>(number(smaller(row, rows - 1)) / Config::group);
  }
  template <class T>
  INGOT_DEVICE T* row_of(const Heads<T, Index>& heads, int row) const {
    return heads.at(batch, head(row), query(row));
  }

  /// For `count` elements, from `first`, of each key or value of a tile.
  template <class Tile, int threads>
  INGOT_DEVICE auto loader(const Heads<const Type, Index>& heads, Index key, Index first, int count) const {
    using Matrix = StridedMatrix<Config, Index>;
    const Matrix matrix{opaque(heads.at(batch, key_head, 0)), 1, heads.row_stride};
    return typename Matrix::template Loader<Tile, threads>(matrix, {first, count, key, key_end});
  }

 private:
  INGOT_DEVICE Unsigned<sizeof(Index)> number(int row) const { return first_row + row; }
};

/// An online softmax keeps each row's maximum score so far, and takes exponentials relative to that.
template <class Config>
struct OnlineSoftmax {
  using Real = Value<typename Config::Type>;
  static constexpr double log2_e = 1.4426950408889634;
  /// Whether scores are scaled straight to powers of two, which saves two operations on each. That would
  /// overflow a mask that holds the lowest finite number.
  static constexpr bool in_base_two = !Config::masked && !has_bias<Config> && !changes_scores<Config> &&
                                      Config::grid_columns == 0 && !is_capped<Config> && Config::scale > 0 &&
                                      sizeof(typename Config::Type) == 2;
  static constexpr Real scale = static_cast<Real>(in_base_two ? Config::scale * log2_e : Config::scale);

  /// The weight of a score that lies `difference` from the maximum.
  static INGOT_DEVICE Real weight(Real difference) {
    if constexpr (is_same<Real, double>) {
      return exp(difference);
    } else {
      return quick_exp2(in_base_two ? difference : difference * static_cast<float>(log2_e));
    }
  }

  /// What to subtract from scores. While all are minus infinity, that must not give NaN.
  static INGOT_DEVICE Real pivot(Real row_max) { return row_max == -infinity ? 0 : row_max; }

  /// A row's sum with the weight of its sink, if it has one.
  template <class Block>
  static INGOT_DEVICE Real with_sink(Real row_sum, Real row_max, const Block& block, int row) {
    if constexpr (requires { block.sink(row); })
      row_sum +=
          weight(sink_exponent(block.sink(row) * static_cast<Real>(in_base_two ? log2_e : 1), row_max));
    return row_sum;
  }

  /// A NaN is dropped here, and still spoils the row through its own weight.
  static INGOT_DEVICE Real max(Real a, Real b) {
    if constexpr (is_same<Real, double>) {
      return fmax(a, b);
    } else {
      return fmaxf(a, b);
    }
  }
};

/// A block's unnormalised O in shared memory, with each row's maximum score and sum of weights.
template <class Config, int threads>
struct AttentionResults {
  using T = typename Config::Type;
  using Real = Value<T>;
  using Accumulators = SharedAccumulators<Real, Config::rows, Config::v_dim, 1>;
  /// The statistics follow a row's accumulators, here and in the partials, as a vector of four.
  static constexpr int partial_pitch = Config::v_dim + 4;
  static constexpr int max_at = 0;
  static constexpr int sum_at = 1;

  static INGOT_DEVICE Real* statistics(int row) {
    return reinterpret_cast<Real*>(shared_memory()) + row * Accumulators::pitch + Config::v_dim;
  }

  static INGOT_DEVICE void set_statistics(int row, Real row_max, Real row_sum) {
    const Real numbers[4] = {row_max, row_sum};
    store_vector(statistics(row), encode_vector<Real, 4>(numbers));
  }

  /// Combines the blocks that share these rows, rescaling each to the common maximum. The last to arrive does
  /// it, in a fixed order, and alone gets true.
  template <class Block>
  static INGOT_DEVICE bool combine_split_kv(const Block& block) {
    const int splits = block.splits;
    const int tile = block_id(1) * block_count(0) + block_id(0);
    Real* partials = block.problem.partials + tile * block_count(2) * Config::rows * partial_pitch;
    constexpr int per_row = partial_pitch / 4;
    for (int item = thread_id(); item < block.rows * per_row; item += threads) {
      const int row = item / per_row;
      const int column = item % per_row * 4;
      store_vector(
          partials + (block_id(2) * Config::rows + row) * partial_pitch + column,
          load_vector<4>(column < Config::v_dim ? Accumulators::at(0, row, column) : statistics(row)));
    }
    if (!arrives_last(block.problem.counters + tile, splits, reinterpret_cast<int*>(statistics(0) + 4))) {
      return false;
    }
    INGOT_NO_UNROLL
    for (int item = thread_id(); item < block.rows * (per_row - 1); item += threads) {
      combine_four(partials, splits, item / (per_row - 1), item % (per_row - 1) * 4);
    }
    sync_block();
    return true;
  }

  static INGOT_DEVICE void combine_four(const Real* partials, int splits, int row, int column) {
    constexpr int group = 8;
    using Softmax = OnlineSoftmax<Config>;
    Real acc[4] = {};
    Real row_max = -infinity;
    Real row_sum = 0;
    INGOT_NO_UNROLL
    for (int first = 0; first < splits; first += group) {
      Vector<Real, 4> parts[group];
      Vector<Real, 2> numbers[group];
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        const Real* line = partials + (smaller(first + i, splits - 1) * Config::rows + row) * partial_pitch;
        parts[i] = load_vector<4>(line + column);
        numbers[i] = load_vector<2>(line + Config::v_dim);
      }
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        if (first + i >= splits) continue;
        const Real new_max = Softmax::max(row_max, numbers[i][max_at]);
        const Real old_weight = Softmax::weight(row_max - Softmax::pivot(new_max));
        const Real new_weight = Softmax::weight(numbers[i][max_at] - Softmax::pivot(new_max));
        row_max = new_max;
        row_sum = row_sum * old_weight + numbers[i][sum_at] * new_weight;
        INGOT_UNROLL
        for (int e = 0; e < 4; ++e) acc[e] = acc[e] * old_weight + parts[i][e] * new_weight;
      }
    }
    Accumulators::replace(row, column, acc);
    if (column == 0) set_statistics(row, row_max, row_sum);
  }

  template <class Block>
  static INGOT_DEVICE void store(const Block& block) {
    constexpr int width = Config::out_width;
    constexpr int per_row = Config::v_dim / width;
    INGOT_NO_UNROLL
    for (int item = thread_id(); item < block.rows * per_row; item += threads) {
      const int row = static_cast<unsigned>(item) / per_row;
      const int column = static_cast<unsigned>(item) % per_row * width;
      if (column >= block.values) continue;
      Real acc[width];
      Accumulators::template read<width>(row, column, acc);
      const Real row_sum =
          OnlineSoftmax<Config>::with_sink(statistics(row)[sum_at], statistics(row)[max_at], block, row);
      // With no weight at all this gives zero times infinity.
      const Real factor = is_same<Real, double> ? 1 / row_sum : quick_reciprocal(row_sum);
      INGOT_UNROLL
      for (int i = 0; i < width; ++i) acc[i] = gives_zeros<Config>(row_sum) ? 0 : acc[i] * factor;
      store_vector(block.row_of(block.problem.out, row) + block.first_value + column,
                   encode_vector<T, width>(acc));
    }
  }
};
