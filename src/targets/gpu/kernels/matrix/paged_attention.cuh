// Flash attention over a paged KV cache, for a flat batch of tokens: kernels/matrix/attention.cuh with
// another kind of block. The lengths are on the device, so one captured graph serves every mix of prompts and
// decoding.
//
// Tokens that continue one sequence form a run, which is cut at every multiple of `tokens_per_tile`. A block
// takes a run for one KV head, as causal attention. Split-KV divides the keys that the run really has.
//
// Where kernels/matrix/paged_decoding.cuh takes the tokens that are alone, a block goes through the other
// runs of a tile. Otherwise there is a block for each token, which leaves at once unless the token starts a
// run.
//
// Config gives, beyond what attention.cuh reads:
//   Cache              the pages' type: the queries', or float8e4m3fn, which is widened as it is loaded;
//   tokens_per_tile    with `group`, it fills the tile's rows;
//   skips_alone        whether there is that other kernel;
//   groups_per_head    1, unless a KV head has more query heads than a tile has rows;
//   page_size          a power of two, or 0 if each sequence is one page and there is no table;
//   window             0 for none.
#pragma once

#include "kernels/matrix/attention.cuh"
#include "kernels/narrow.cuh"

template <int n, class Cache>
INGOT_DEVICE Vector<Cache, n> codes_or_zeros(const Cache* from, bool is_read) {
  return is_read ? load_vector<n>(from) : Vector<Cache, n>{};
}

/// Elements of a cache, in the queries' type.
template <class T, class Cache, int n>
INGOT_DEVICE Vector<T, n> widened(const Vector<Cache, n>& cached) {
  Value<T> values[n];
  INGOT_UNROLL
  for (int i = 0; i < n; ++i) values[i] = decode(cached[i]);
  return encode_vector<T, n>(values);
}

/// q and out are one batch entry with a row for each token. The batch entries of k and v are the pages.
template <class Config>
struct PagedAttention : Attention<Config> {
  using Pages = Heads<const typename Config::Cache, typename Config::Index>;
  static constexpr bool has_fp8_pages = sizeof(typename Config::Cache) == 1;

  /// These stand in the place of the base's.
  Pages k;
  Pages v;
  const i64* sequences;
  const i64* positions;
  const i64* table;
  i64 table_columns;
  const float* sinks;
  int tokens;

  /// A product of a query and a key, as `OnlineSoftmax` takes it.
  static INGOT_DEVICE float scaled(float score) {
    if constexpr (is_capped<Config>) {
      constexpr auto cap = static_cast<float>(Config::softcap);
      return cap * tanh(score * (OnlineSoftmax<Config>::scale / cap));
    } else {
      return score * OnlineSoftmax<Config>::scale;
    }
  }

  /// Whether the token is in one run with the one before it. It may be one past the last.
  INGOT_DEVICE bool continues(int token) const {
    if constexpr (Config::tokens_per_tile == 1) return false;
    const int own = smaller(token, tokens - 1);
    const int before = larger(own - 1, 0);
    return (token % Config::tokens_per_tile != 0) & (token < tokens) & (sequences[own] == sequences[before]) &
           (positions[own] == positions[before] + 1);
  }
  INGOT_DEVICE bool is_alone(int token) const { return !continues(token) & !continues(token + 1); }

  INGOT_DEVICE int run_length(int first_token) const {
    // So many loads overlap.
    constexpr int at_once = Config::tokens_per_tile < 8 ? Config::tokens_per_tile : 8;
    int length = 1;
    for (int first = 1; length == first && first < Config::tokens_per_tile; first += at_once) {
      INGOT_UNROLL
      for (int offset = first; offset < first + at_once; ++offset)
        length += (length == offset) & continues(first_token + offset);
    }
    return length;
  }
};

template <class Config>
struct PagedBlock {
  using Index = typename Config::Index;
  using T = typename Config::Type;
  using Real = Value<T>;
  using Cache = typename Config::Cache;
  using Pages = typename PagedAttention<Config>::Pages;
  static constexpr bool has_window = Config::window > 0;

  const PagedAttention<Config>& problem;
  int first_token;
  int first_head;
  i64 sequence;
  Index first_position;
  /// 0 for a block that has nothing to do.
  int rows = 0;
  int splits = 1;
  Index key_begin;
  Index key_end;
  Index first_value;
  int values;

  /// For a run, which at most so many blocks share.
  INGOT_DEVICE PagedBlock(const PagedAttention<Config>& p, int first, int tokens, int most_splits)
      : problem(p), first_token(first) {
    first_head = p.key_heads.remainder(block_id()) * Config::group;
    sequence = p.sequences[first_token];
    first_position = static_cast<Index>(p.positions[first_token]);

    const Index begin = first_key(0);
    const Index end = first_position + tokens;
    const Index tiles = (end - begin + Config::keys - 1) / Config::keys;
    const Index tiles_per_split = (tiles + most_splits - 1) / most_splits;
    splits = static_cast<int>((tiles + tiles_per_split - 1) / tiles_per_split);
    if (block_id(2) >= splits) return;
    rows = tokens * Config::group;
    key_begin = begin + block_id(2) * tiles_per_split * Config::keys;
    key_end = smaller<Index>(key_begin + tiles_per_split * Config::keys, end);
    first_value = static_cast<Index>(block_id(1)) * Config::v_dim;
    values = static_cast<int>(smaller<Index>(p.value_dim - first_value, Config::v_dim));
  }

  static INGOT_DEVICE Index next_live(Index key) { return key; }
  static INGOT_DEVICE bool is_masked(Index /*key*/) { return false; }

  /// The first key that a row of the tile sees, and one past the last of this block's.
  INGOT_DEVICE Index first_key(int row) const {
    return has_window ? larger<Index>(position(row) - (Config::window - 1), 0) : 0;
  }
  INGOT_DEVICE Index key_limit(int row) const { return smaller<Index>(key_end, position(row) + 1); }

  /// Rows past the end repeat the last one.
  template <class Element>
  INGOT_DEVICE Element* row_of(const Heads<Element, Index>& heads, int row) const {
    row = smaller(row, rows - 1);
    return heads.at(0, head(row), first_token + row / Config::group);
  }

  /// The score that takes its share of a row's softmax, and has no value.
  INGOT_DEVICE Real sink(int row) const
    requires Config::has_sinks
  {
    return problem.sinks[head(row)];
  }

  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const PagedBlock& block, const Pages& heads, Index key, Index first, int count)
        : block_(block),
          heads_(heads),
          key_(key + Share::line()),
          element_(first + Share::element()),
          end_(Share::element() < count ? block.key_end : 0) {}

    INGOT_DEVICE void copy(int tile) const {
      if constexpr (has_async_copies && is_same<Cache, T>) {
        // The table's entries are all on their way before the first is needed.
        const T* addresses[Share::passes];
        INGOT_UNROLL
        for (int pass = 0; pass < Share::passes; ++pass) addresses[pass] = address(pass);
        INGOT_UNROLL
        for (int pass = 0; pass < Share::passes; ++pass) {
          if (Share::takes(pass, 0, 1)) Share::copy(tile, pass, addresses[pass], key_of(pass) < end_);
        }
      } else if constexpr (has_async_copies) {
        const auto elements = fetched();
        INGOT_UNROLL
        for (int pass = 0; pass < Share::passes; ++pass) {
          if (Share::takes(pass, 0, 1)) store_vector(Share::place(tile, pass), elements.vectors[pass]);
        }
      } else {
        fetched().store(tile);
      }
    }

    INGOT_DEVICE auto fetched() const -> typename TileShare<Tile, threads, Config::width>::Fetched {
      typename Share::Fetched elements;
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        if constexpr (is_same<Cache, T>) {
          elements.load(pass, address(pass), key_of(pass) < end_);
        } else {
          // AMD's transposed tile takes shorter vectors.
          constexpr int n = sizeof(elements.vectors[0]) / sizeof(T);
          elements.vectors[pass] = widened<T>(codes_or_zeros<n>(address(pass), key_of(pass) < end_));
        }
      }
      return elements;
    }

   private:
    using Share = TileShare<Tile, threads, Config::width>;

    INGOT_DEVICE Index key_of(int pass) const { return key_ + pass * Share::lines_per_pass; }

    INGOT_DEVICE const Cache* address(int pass) const {
      const int key_head = block_.first_head / (Config::group * Config::groups_per_head);
      if constexpr (Config::page_size == 0) {
        return heads_.at(static_cast<int>(block_.sequence), key_head, key_of(pass)) + element_;
      } else {
        const Unsigned<sizeof(Index)> key = smaller<Index>(key_of(pass), block_.key_end - 1);
        const i64 page =
            block_.problem.table[block_.sequence * block_.problem.table_columns + key / Config::page_size];
        return heads_.at(static_cast<int>(page), key_head, key % Config::page_size) + element_;
      }
    }

    const PagedBlock& block_;
    const Pages& heads_;
    Index key_;
    Index element_;
    Index end_;
  };

  template <class Tile, int threads>
  INGOT_DEVICE auto loader(const Pages& heads, Index key, Index first, int count) const {
    return Loader<Tile, threads>(*this, heads, key, first, count);
  }

 private:
  INGOT_DEVICE Index position(int row) const { return first_position + row / Config::group; }
  INGOT_DEVICE int head(int row) const { return first_head + row % Config::group; }
};

template <class Config>
INGOT_DEVICE void paged_attention(const PagedAttention<Config>& problem) {
  constexpr int span = Config::skips_alone ? Config::tokens_per_tile : 1;
  pdl_launch_dependents();
  pdl_wait();
  // A prompt's last tokens take longest, so they start first.
  const int first = ((problem.tokens - 1) / span - problem.key_heads.divide(block_id())) * span;
  if (!Config::skips_alone && problem.continues(first)) return;
  // The block has room for the parts of one run.
  int most_splits = block_count(2);
  INGOT_NO_UNROLL
  for (int token = first, length = 0; token < smaller(first + span, problem.tokens); token += length) {
    length = Config::skips_alone && !problem.continues(token + 1) ? 1 : problem.run_length(token);
    if (Config::skips_alone && length == 1) continue;
    const PagedBlock<Config> block(problem, token, length, most_splits);
    if (block.rows > 0) AttentionKernel<Config, PagedBlock<Config>>(block).run();
    most_splits = 1;
    if constexpr (Config::skips_alone) sync_block();
  }
}
