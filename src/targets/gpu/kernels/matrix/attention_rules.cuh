// What every attention kernel does to a score, which keys it may skip, and what becomes of a row that has no
// softmax. The portable and the Hopper kernels share this, so that they agree on masked rows and NaN.
//
// Config gives these, as ir/ops.h and ir/attention.h define them:
//   zero_masked_rows, zero_nan_rows, fill, fill_replaces_bias, causal, adds_causal_mask, has_sinks, Sink;
//   replaces, replacing_limit      the second counts only if the first is set;
//   softcap                        present only if scores are capped;
//   masked, Mask, mask_width       and the same for `biased`: the widest vector that a row can be read in;
//   mask_repeats                   whether the mask has fewer batches than q;
//   grid_columns, Grid, grid_width 0 columns for no grid bias;
//   has_block_map, skipping;
//   Function                       present only if there is one. If it `changes_scores`, it has
//                                  changed(batch, head, query, first_key, place, score), and if it
//                                  `computes_bias`, bias(batch, head, query, first_key, place). The key is
//                                  the sum of those two, and may be past the last.
#pragma once

#include "kernels/functions.cuh"

template <class Config>
constexpr bool is_capped = requires { Config::softcap; };
template <class Config>
constexpr bool has_mask_bits = Config::masked && is_same<typename Config::Mask, u32>;

template <class Config>
struct FunctionOf {
  struct Type {
    static constexpr bool changes_scores = false, computes_bias = false;
  };
};
template <class Config>
  requires requires { typename Config::Function; }
struct FunctionOf<Config> {
  using Type = typename Config::Function;
};
template <class Config>
constexpr bool changes_scores = FunctionOf<Config>::Type::changes_scores;
template <class Config>
constexpr bool computes_bias = FunctionOf<Config>::Type::computes_bias;
template <class Config>
constexpr bool has_bias = Config::biased || computes_bias<Config>;

/// Whether the keys that a block map or the causal rule hides may be left unread. A score that is only
/// lowered still counts if it is NaN or large enough, so that can depend on q and k.
enum class Skipping { always, if_bounded, never };

/// How many parts kernels/matrix/attention_reach.cuh gives its results in.
constexpr int reach_parts = 128;

/// A mask or a bias. Strides are for batch, head, query and key.
template <class T>
struct ScoreTerm {
  const T* data;
  i64 strides[4];
  /// Of a row.
  i64 length;

  INGOT_DEVICE const T* row(int batch, int head, i64 query) const {
    return data + batch * strides[0] + head * strides[1] + query * strides[2];
  }

  template <class Index>
  INGOT_DEVICE Value<T> at(int batch, int head, Index query, Index key) const {
    return decode(load<1, 1>(row(batch, head, query), key)[0]);
  }

  /// For a table. A key past the last may give any index.
  template <class Index>
  INGOT_DEVICE Value<T> look_up(Index index) const {
    using Place = Unsigned<sizeof(Index)>;
    return decode(data[smaller(static_cast<Place>(index), static_cast<Place>(length - 1)) * strides[3]]);
  }

  /// Elements past the row's end repeat others. `width` is the widest vector that the term allows.
  template <int count, int width, class Index>
  INGOT_DEVICE Vector<T, count> load(const T* row, Index first) const {
    if constexpr (count <= width) {
      const Index place = smaller(first, static_cast<Index>(length - count));
      return load_vector<count>(row + (width > 1 ? place : place * strides[3]));
    } else {
      Vector<T, count> vector{};
      INGOT_UNROLL
      for (int i = 0; i < count; ++i)
        vector.set(i, row[smaller<Index>(first + i, static_cast<Index>(length - 1)) * strides[3]]);
      return vector;
    }
  }
};

/// One of a grid's two biases. Strides are for batch, head, a query's row and column, and a key's.
template <class T>
struct GridTerm {
  const T* data;
  i64 strides[5];
  int length;
  Divisor query_columns;

  INGOT_DEVICE const T* row(int batch, int head, int query) const {
    return data + batch * strides[0] + head * strides[1] + query_columns.divide(query) * strides[2] +
           query_columns.remainder(query) * strides[3];
  }
};

/// The rows of a block map that some queries lie in.
struct BlockRows {
  static constexpr int side = 64;
  const u32* first;
  int count;
  /// For a row, a kind of bit and a word.
  int strides[3];
  int words;

  /// The first key from `key` on that is not in a hidden block; `end` or more if there is none before that.
  template <class Index>
  INGOT_DEVICE Index next_live(Index key, Index end) const {
    INGOT_NO_UNROLL
    for (; key < end; key = (key / (32 * side) + 1) * (32 * side)) {
      const auto block = static_cast<u32>(key / side);
      u32 live = 0;
      INGOT_NO_UNROLL
      for (int row = 0; row < count; ++row) live |= ~word(row, 0, block / 32);
      live >>= block % 32;
      if ((live & 1) != 0) return key;
      // The exponent of the lowest bit.
      const u32 skipped = (bit_cast<u32>(static_cast<float>(live & (0U - live))) >> 23) - 127;
      if (live != 0) return static_cast<Index>(block + skipped) * side;
    }
    return key;
  }

  /// Whether the mask may change a score of these keys.
  template <int keys, class Index>
  INGOT_DEVICE bool changes(Index key) const {
    u32 changed = 0;
    INGOT_NO_UNROLL
    for (int row = 0; row < count; ++row) {
      INGOT_UNROLL
      for (int i = 0; i < keys; i += side) {
        const u32 block = smaller<u32>((key + i) / side, 32 * words - 1);
        changed |= word(row, 1, block / 32) >> block % 32;
      }
    }
    return (changed & 1) != 0;
  }

 private:
  INGOT_DEVICE u32 word(int row, int kind, int number) const {
    return first[row * strides[0] + kind * strides[1] + number * strides[2]];
  }
};

/// An Attention's operands after q, k and v. Those that Config does not name are never read.
template <class Config>
struct ScoreOperands {
  ScoreTerm<typename Config::Mask> mask;
  Divisor mask_batches;
  ScoreTerm<typename Config::Bias> bias;
  GridTerm<typename Config::Grid> row_bias;
  GridTerm<typename Config::Grid> column_bias;
  const typename Config::Sink* sinks;
  i64 sink_stride;
  ScoreTerm<u32> block_map;
  const float* gap;
  /// Pairs of the largest magnitudes in q and in k, and the most that a score can be of their product.
  const float* reaches;
  float reach_factor;
  typename FunctionOf<Config>::Type function;

  INGOT_DEVICE int mask_batch(int batch) const {
    return Config::mask_repeats ? mask_batches.remainder(batch) : batch;
  }

  INGOT_DEVICE BlockRows block_rows(int batch, i64 first_query, i64 last_query) const {
    const i64* strides = block_map.strides;
    const i64 first = first_query / BlockRows::side;
    return {block_map.data + batch * strides[0] + first * strides[1],
            strides[1] == 0 ? 1 : static_cast<int>(last_query / BlockRows::side - first) + 1,
            {static_cast<int>(strides[1]), static_cast<int>(strides[2]), static_cast<int>(strides[3])},
            static_cast<int>(block_map.length)};
  }

  /// A whole wave calls it, after the PDL wait.
  INGOT_DEVICE bool may_skip() const {
    if constexpr (Config::skipping == Skipping::if_bounded) {
      float q = 0;
      float k = 0;
      INGOT_UNROLL
      for (int part = 0; part < reach_parts; part += wave_size) {
        const Vector<float, 2> pair = load_vector<2>(reaches + 2 * (part + lane_id()));
        q = max_with_nan(q, pair[0]);
        k = max_with_nan(k, pair[1]);
      }
      const float least = gap != nullptr ? *gap : infinity;
      INGOT_UNROLL
      for (int lanes = 1; lanes < wave_size; lanes *= 2) {
        q = max_with_nan(q, shuffle_xor(q, lanes));
        k = max_with_nan(k, shuffle_xor(k, lanes));
      }
      // Two scores differ by at most twice their reach, and as much again is left for rounding. The
      // exponential of the rest is zero even in double.
      constexpr float vanishing = 750;
      return same_in_wave(4 * reach_factor * q * k + vanishing < least) != 0;
    } else {
      return Config::skipping == Skipping::always;
    }
  }
};

/// A score, which has been scaled and capped, with its bias if any, and with its element of the mask: a
/// float, or whether the key is kept.
template <class Config, class Real, class Element>
INGOT_DEVICE Real masked_score(Real score, Real bias, Element element) {
  const Real biased = has_bias<Config> ? score + bias : score;
  if constexpr (is_same<Element, bool>) {
    constexpr auto fill = static_cast<Real>(Config::fill);
    if constexpr (Config::replaces && Config::fill <= Config::replacing_limit) return element ? biased : fill;
    if constexpr (Config::fill_replaces_bias) return score + (element ? bias : fill);
    return element ? biased : biased + fill;
  } else {
    const Real term = element;
    return Config::replaces && term <= static_cast<Real>(Config::replacing_limit) ? term : biased + term;
  }
}

/// A score past the causal rule's diagonal.
template <class Config, class Real>
INGOT_DEVICE Real future_score(Real score) {
  return Config::adds_causal_mask ? score - infinity : -infinity;
}

/// How far a sink lies above what its row's weights are relative to. It may be the row's only score, and an
/// infinite one spoils the row as any other does.
template <class Real>
INGOT_DEVICE Real sink_exponent(Real sink, Real row_max) {
  return sink == -infinity ? sink : sink - (row_max == -infinity || sink == infinity ? sink : row_max);
}

/// Whether a row whose weights add up to `row_sum` gives zeros.
template <class Config, class Real>
INGOT_DEVICE bool gives_zeros(Real row_sum) {
  return Config::zero_nan_rows ? !(row_sum > 0) : Config::zero_masked_rows && row_sum == 0;
}
