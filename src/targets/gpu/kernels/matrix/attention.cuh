// Portable flash attention. A block keeps a tile of query rows and walks the keys with an online softmax, so
// the scores never reach global memory. Each iteration is two GEMMs, S = Q K' and O += P V, where P is the
// softmax's weights. Each wave has rows of its own, so a row's maximum and sum need only shuffles. With few
// queries, as in decoding over a long KV cache, split-KV divides the keys among blocks. With a block map,
// the walk passes over the keys that the mask hides, and reads the mask only where it changes a score.
//
// Config gives:
//   Index, Type, Mma              the MMA is as in kernels/matrix/mma_simt.cuh;
//   rows, keys, waves             the tile;
//   qk_dim, v_dim                 how much of a key and of a value the tile holds: multiples of 16;
//   long_head                     whether a key is longer than that, and is taken in chunks;
//   width, out_width              the vectors that the inputs and the output allow;
//   mask_per_key                  whether the mask is the same for every row;
//   in_registers                  present if queries stay in registers, and results leave from there;
//   few_keys, group, scale, may_split, and what kernels/matrix/attention_rules.cuh reads.
#pragma once

#include "kernels/matrix/attention_block.cuh"

/// `Block` says which rows and keys are this block's, and where they lie. It has done the PDL wait.
template <class Config, class Block>
class AttentionKernel {
 public:
  INGOT_DEVICE explicit AttentionKernel(const Block& block) : block_(block) {
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) row_max_[i] = -infinity;
  }

  INGOT_DEVICE void run() {
    // Rows that see no key still take one step, so that a NaN query shows.
    const Index live = block_.next_live(block_.key_begin);
    first_key_ = live < block_.key_end ? live : block_.key_begin;
    if (first_key_ < block_.key_end) {
      copy_queries(0);
      if constexpr (in_registers) load_queries();
      copy_keys(first_key_, 0);
      if constexpr (!holds_in_registers) copy_values(first_key_);
      commit_copies();
    }
    // A wave without rows only helps to load.
    if (wave_row() < block_.rows) {
      mainloop<true>();
    } else {
      mainloop<false>();
    }
    if constexpr (in_registers) return store_from_registers();

    sync_block();
    Results::Accumulators::write_wave(output_, 0, wave_row(), 0);
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const Real row_sum = Scores::across_row(row_sum_[i], [](Real a, Real b) { return a + b; });
      if (Scores::column(0) == 0) Results::set_statistics(wave_row() + Scores::row(i), row_max_[i], row_sum);
    }
    sync_block();
    if constexpr (Config::may_split) {
      if (block_.splits > 1 && !Results::combine_split_kv(block_)) return;
    }
    Results::store(block_);
  }

 private:
  using Index = typename Config::Index;
  using T = typename Config::Type;
  using Real = Value<T>;
  using Softmax = OnlineSoftmax<Config>;
  /// What scores still have to be multiplied by once they are masked.
  static constexpr Real late_scale = Softmax::in_base_two ? Softmax::scale : 1;
  static constexpr int threads = Config::waves * wave_size;
  static constexpr int wave_rows = Config::rows / Config::waves;
  using Results = AttentionResults<Config, threads>;
  /// Whether keys and values wait in registers on their way to shared memory.
  static constexpr bool holds_in_registers = !has_async_copies && !Config::long_head;
  /// Shared memory then holds only keys and values, which leaves room for another block.
  static constexpr bool in_registers = requires { Config::in_registers; };
  static_assert(!in_registers || (holds_in_registers && !Config::may_split));

  template <int n>
  static constexpr int line_length = n <= 16    ? 16
                                     : n <= 32  ? 32
                                     : n <= 64  ? 64
                                     : n <= 128 ? 128
                                                : 256;
  using TileQ = SharedTile<T, Config::rows, line_length<Config::qk_dim>, true>;
  using TileK = SharedTile<T, Config::keys, line_length<Config::qk_dim>, true>;
  using TileV = SharedTile<T, line_length<Config::v_dim>, Config::keys, false>;
  /// P, for an MMA that cannot pass it on in registers.
  using TileP = SharedTile<T, Config::rows, Config::keys, true>;
  using Scores = typename Config::template Mma<TileQ, TileK, wave_rows, Config::keys>;
  using Output = typename Config::template Mma<TileP, TileV, wave_rows, Config::v_dim>;
  static constexpr int lane_rows = Scores::lane_rows;
  static constexpr int lane_keys = Scores::lane_columns;
  static constexpr int query_steps = in_registers ? Config::qk_dim / Scores::step : 1;

  /// A lane's elements of a mask or a bias, on their way from memory.
  template <class Element, int widest, int rows>
  struct TermTile {
    static constexpr int width = smaller(widest, Scores::run);
    Vector<Element, width> vectors[rows][lane_keys / width];

    INGOT_DEVICE void load(const ScoreTerm<Element>& term, const Element* row, int i, Index key) {
      INGOT_UNROLL
      for (int j = 0; j < lane_keys; j += width)
        vectors[i][j / width] = term.template load<width, widest>(row, key + Scores::column(j));
    }
    INGOT_DEVICE auto at(int i, int j) const { return decode(vectors[i % rows][j / width][j % width]); }
  };

  /// The same for a mask of bits.
  template <int rows>
  struct BitTile {
    static constexpr int count = Config::keys / 32;
    u32 words[rows][count];

    INGOT_DEVICE void load(const ScoreTerm<u32>& term, const u32* row, int i, Index key) {
      INGOT_UNROLL
      for (int w = 0; w < count; ++w)
        words[i][w] = term.template load<1, Config::mask_width>(row, key / 32 + w)[0];
    }
    INGOT_DEVICE bool at(int i, int j) const {
      return (words[i % rows][j * count / lane_keys] >> Scores::column(j) % 32 & 1) != 0;
    }
  };

  static constexpr int mask_rows = Config::mask_per_key ? 1 : lane_rows;
  struct Terms {
    bool is_masked;
    Choose<has_mask_bits<Config>, BitTile<mask_rows>,
           TermTile<typename Config::Mask, Config::mask_width, mask_rows>>
        mask;
    TermTile<typename Config::Bias, Config::bias_width, lane_rows> bias;
  };

  static constexpr int tile_q = 0;
  static constexpr int tile_k = in_registers ? 0 : tile_q + TileQ::bytes;
  static constexpr int tile_v = tile_k + TileK::bytes;
  static constexpr int tile_p = tile_v + TileV::bytes;

  static INGOT_DEVICE int wave_row() { return wave_id() * wave_rows; }

  INGOT_DEVICE void copy_queries(Index first) const {
    using Share = TileShare<TileQ, threads, Config::width>;
    const Index element = first + Share::element();
    INGOT_UNROLL
    for (int pass = 0; pass < Share::passes; ++pass) {
      const T* row = block_.row_of(block_.problem.q, Share::line() + pass * Share::lines_per_pass);
      if (Share::takes(pass, 0, 1))
        Share::copy(tile_q, pass, row + element, element < block_.problem.head_dim);
    }
  }

  INGOT_DEVICE void load_queries() {
    commit_copies();
    await_tiles();
    INGOT_UNROLL
    for (int step = 0; step < query_steps; ++step)
      queries_[step].load(tile_q, Scores::FragmentA::start(wave_row(), 0), step * Scores::step);
    sync_tiles();
  }

  INGOT_DEVICE auto key_loader(Index key, Index first) const {
    const auto count = static_cast<int>(smaller<Index>(block_.problem.head_dim - first, Config::qk_dim));
    using Lines = SharedTile<T, TileK::line_length, Config::keys, false>;
    return loader<Lines, false>(block_.problem.k, key, first, count, tile_k);
  }

  INGOT_DEVICE auto value_loader(Index key) const {
    using Lines = typename StoredTile<Output, TileV, Scores::chains>::Type;
    return loader<Lines, true>(block_.problem.v, key, block_.first_value, block_.values, tile_v);
  }

  template <class Lines, bool of_values>
  INGOT_DEVICE auto loader(const auto& heads, Index key, Index first, int count, int tile) const {
    if constexpr (requires { requires Scores::is_direct; }) {
      return typename Scores::template DirectLoader<Lines, of_values, threads>{
          tile, heads.at(block_.batch, block_.key_head, key) + first, heads.row_stride, block_.key_end - key,
          count};
    } else {
      return block_.template loader<Lines, threads>(heads, key, first, count);
    }
  }

  INGOT_DEVICE void copy_keys(Index key, Index first) const { key_loader(key, first).copy(tile_k); }
  INGOT_DEVICE void copy_values(Index key) const {
    if constexpr (has_async_copies) {
      value_loader(key).copy(tile_v);
    } else {
      value_loader(key).fetched().store(tile_v);
    }
  }

  static INGOT_DEVICE void await_tiles() {
    wait_for_copies<0>();
    sync_block();
  }

  template <bool has_rows>
  INGOT_DEVICE void mainloop() {
    INGOT_NO_UNROLL
    for (Index key = first_key_; key < block_.key_end;) {
      const Index next = block_.next_live(key + Config::keys);
      if constexpr (holds_in_registers) {
        take_keys_through_registers<has_rows>(key, next);
      } else {
        take_keys<has_rows>(key, next);
      }
      key = next;
    }
  }

  /// V arrives during Q K', and the next K during the softmax and P V.
  template <bool has_rows>
  INGOT_DEVICE void take_keys(Index key, Index next) {
    Terms terms;
    if constexpr (has_rows) load_terms(terms, key);
    await_tiles();
    if (key != first_key_) copy_values(key);
    commit_copies();
    Scores scores;
    if constexpr (has_rows) multiply<Config::qk_dim>(scores, tile_q, tile_k);
    if constexpr (Config::long_head) {
      for (Index first = Config::qk_dim; first < block_.problem.head_dim; first += Config::qk_dim) {
        sync_block();
        copy_queries(first);
        copy_keys(key, first);
        commit_copies();
        await_tiles();
        if constexpr (has_rows) multiply<Config::qk_dim>(scores, tile_q, tile_k);
      }
    }
    await_tiles();
    if (next < block_.key_end) {
      if constexpr (Config::long_head) copy_queries(0);
      copy_keys(next, 0);
    }
    commit_copies();
    if constexpr (has_rows) take_scores(scores, terms, key);
  }

  template <bool has_rows>
  INGOT_DEVICE void take_keys_through_registers(Index key, Index next) {
    wait_for_copies<0>();
    sync_tiles();
    const auto values = value_loader(key).fetched();
    Terms terms;
    if constexpr (has_rows) load_terms(terms, key);
    Scores scores;
    if constexpr (has_rows && in_registers) {
      INGOT_UNROLL
      for (int step = 0; step < query_steps; ++step)
        add_step(scores, tile_k, step * Scores::step, [&] { return queries_[step]; });
      compute_all_by_now(scores);
    } else if constexpr (has_rows) {
      multiply<Config::qk_dim>(scores, tile_q, tile_k);
    }
    values.store(tile_v);
    sync_tiles();
    const auto next_keys = key_loader(next, 0).fetched();
    if constexpr (has_rows) take_scores(scores, terms, key);
    next_keys.store(tile_k);
  }

  INGOT_DEVICE void take_scores(Scores& scores, const Terms& terms, Index key) {
    if constexpr (changes_scores<Config>) apply_function(scores, key);
    if (Config::masked && terms.is_masked) {
      change_scores<Config::masked>(scores, terms, key);
    } else if constexpr (!Softmax::in_base_two) {
      change_scores<false>(scores, terms, key);
    }
    if constexpr (Config::grid_columns > 0) add_grid_bias(scores, key);
    if (key + Config::keys > block_.key_limit(0) ||
        (Block::has_window && key < block_.first_key(block_.rows - 1)))
      hide_unseen_keys(scores, key);
    update_row_max(scores);
    exponentiate(scores);
    multiply_pv(scores);
  }

  /// `left` makes fragment A.
  template <class Mma, class MakeLeft>
  static INGOT_DEVICE void add_step(Mma& mma, int right_tile, int k, MakeLeft left) {
    if constexpr (requires { mma.add_from_tile(left(), right_tile, k); }) {
      mma.add_from_tile(left(), right_tile, k);
    } else {
      typename Mma::FragmentB right;
      right.load(right_tile, Mma::FragmentB::start(0, 0), k);
      mma.add(left(), right);
    }
  }

  template <int k_extent, class Mma>
  static INGOT_DEVICE void multiply(Mma& mma, int tile_a, int tile_b) {
    const auto take_step = [&](int k) {
      typename Mma::FragmentA left;
      left.load(tile_a, Mma::FragmentA::start(wave_row(), 0), k);
      add_step(mma, tile_b, k, [&] { return left; });
    };
    // An MMA with short steps would unroll into more code than the instruction cache holds.
    if constexpr (Mma::step >= 8) {
      INGOT_UNROLL
      for (int k = 0; k < k_extent; k += Mma::step) take_step(k);
    } else {
      INGOT_NO_UNROLL
      for (int k = 0; k < k_extent; k += Mma::step) take_step(k);
    }
    compute_all_by_now(mma);
  }

  template <class Mma>
  static INGOT_DEVICE void compute_all_by_now(Mma& mma) {
    INGOT_UNROLL
    for (int n = 0; n < Mma::lane_rows * Mma::lane_columns; ++n)
      compute_by_now(mma.at(n / Mma::lane_columns, n % Mma::lane_columns));
  }

  INGOT_DEVICE void load_terms(Terms& terms, Index key) const {
    const ScoreOperands<Config>& operands = block_.problem.scores;
    const auto row_of = [&](const auto& term, int batch, int i, auto& block) {
      const int row = wave_row() + Scores::row(i);
      return term.row(batch, block.head(row), block.query(row));
    };
    terms.is_masked = block_.is_masked(key);
    if constexpr (Config::masked) {
      if (terms.is_masked) {
        INGOT_UNROLL
        for (int i = 0; i < mask_rows; ++i)
          terms.mask.load(operands.mask, row_of(operands.mask, operands.mask_batch(block_.batch), i, block_),
                          i, key);
      }
    }
    if constexpr (Config::biased) {
      INGOT_UNROLL
      for (int i = 0; i < lane_rows; ++i)
        terms.bias.load(operands.bias, row_of(operands.bias, block_.batch, i, block_), i, key);
    }
  }

  INGOT_DEVICE void apply_function(Scores& scores, Index key) const {
    INGOT_UNROLL
    for (int n = 0; n < lane_rows * lane_keys; ++n) {
      const int row = wave_row() + Scores::row(n / lane_keys);
      Real& score = scores.at(n / lane_keys, n % lane_keys);
      score = block_.problem.scores.function.changed(block_.batch, block_.head(row), block_.query(row), key,
                                                     Scores::column(n % lane_keys), score * Softmax::scale);
    }
  }

  template <bool with_mask>
  INGOT_DEVICE void change_scores(Scores& scores, const Terms& terms, Index key) const {
    INGOT_UNROLL
    for (int n = 0; n < lane_rows * lane_keys; ++n) {
      const int i = n / lane_keys;
      const int j = n % lane_keys;
      Real score = scores.at(i, j) * (changes_scores<Config> ? 1 : Softmax::scale);
      if constexpr (is_capped<Config>) {
        constexpr auto cap = static_cast<Real>(Config::softcap);
        score = cap * tanh(scores.at(i, j) * (Softmax::scale / cap));
      }
      Real bias = 0;
      if constexpr (Config::biased) bias = terms.bias.at(i, j);
      if constexpr (computes_bias<Config>) {
        const int row = wave_row() + Scores::row(i);
        bias = block_.problem.scores.function.bias(block_.batch, block_.head(row), block_.query(row), key,
                                                   Scores::column(j));
      }
      if constexpr (with_mask) {
        scores.at(i, j) = masked_score<Config>(score, bias, terms.mask.at(i, j));
      } else {
        scores.at(i, j) = has_bias<Config> ? score + bias : score;
      }
    }
  }

  /// A query's two rows of biases are short, and stay in the nearest cache.
  INGOT_DEVICE void add_grid_bias(Scores& scores, Index key) const {
    constexpr unsigned columns = Config::grid_columns;
    constexpr int width = smaller(Config::grid_width, Scores::run);
    const auto& row_bias = block_.problem.scores.row_bias;
    const auto& column_bias = block_.problem.scores.column_bias;
    // Where a tile starts a row of the grid, the compiler can tell which of a lane's keys share a row.
    const unsigned lead = Config::keys % columns == 0 ? 0 : static_cast<unsigned>(key % columns);
    const auto first_row = static_cast<int>(key / columns);
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const int head = block_.head(wave_row() + Scores::row(i));
      const auto query = static_cast<int>(block_.query(wave_row() + Scores::row(i)));
      const auto* by_row = row_bias.row(block_.batch, head, query);
      const auto* by_column = column_bias.row(block_.batch, head, query);
      INGOT_UNROLL
      for (int j = 0; j < lane_keys; j += width) {
        const unsigned place = lead + Scores::column(j);
        const int row = first_row + (columns % Config::keys == 0 ? 0 : static_cast<int>(place / columns));
        const Real shared = decode(by_row[smaller(row, row_bias.length - 1) * row_bias.strides[4]]);
        const auto own = load_vector<width>(by_column + place % columns * column_bias.strides[4]);
        INGOT_UNROLL
        for (int e = 0; e < width; ++e) scores.at(i, j + e) += shared + decode(own[e]);
      }
    }
  }

  INGOT_DEVICE void hide_unseen_keys(Scores& scores, Index key) const {
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const Index seen = block_.key_limit(wave_row() + Scores::row(i)) - key;
      const Index first = block_.first_key(wave_row() + Scores::row(i)) - key;
      INGOT_UNROLL
      for (int j = 0; j < lane_keys; ++j) {
        if (Scores::column(j) >= seen || (Block::has_window && Scores::column(j) < first))
          scores.at(i, j) =
              key + Scores::column(j) < block_.key_end ? future_score<Config>(scores.at(i, j)) : -infinity;
      }
    }
  }

  /// The online softmax's rescaling of O and the row sums, done lazily: only if a row has found a much larger
  /// score. Until then its weights may exceed 1 a little, which spares most tiles the work.
  INGOT_DEVICE void update_row_max(Scores& scores) {
    // Weights stay below e^5, far from what a 16-bit float can hold.
    constexpr Real slack = 5;
    Real new_max[lane_rows];
    bool outgrown = false;
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      Real found = scores.at(i, 0);
      INGOT_UNROLL
      for (int j = 1; j < lane_keys; ++j) found = Softmax::max(found, scores.at(i, j));
      found = Scores::across_row(found, [](Real a, Real b) { return Softmax::max(a, b); }) * late_scale;
      new_max[i] = found - row_max_[i] > slack ? found : row_max_[i];
      outgrown |= new_max[i] != row_max_[i];
    }
    if (!outgrown) return;
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const Real rescale = Softmax::weight(row_max_[i] - Softmax::pivot(new_max[i]));
      row_max_[i] = new_max[i];
      row_sum_[i] *= rescale;
      INGOT_UNROLL
      for (int j = 0; j < Output::lane_columns; ++j) output_.at(i, j) *= rescale;
    }
  }

  /// Each lane keeps its own share of a row's sum. Weights are rounded to T before they meet the values. Over
  /// many keys those errors average out; over few, the sum must be that of the rounded weights.
  INGOT_DEVICE void exponentiate(Scores& scores) {
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const Real pivot = Softmax::pivot(row_max_[i]);
      INGOT_UNROLL
      for (int j = 0; j < lane_keys; ++j) {
        scores.at(i, j) = Softmax::weight(scores.at(i, j) * late_scale - pivot);
        row_sum_[i] += Config::few_keys ? decode(encode<T>(scores.at(i, j))) : scores.at(i, j);
      }
    }
  }

  INGOT_DEVICE void multiply_pv(Scores& weights) {
    if constexpr (Scores::chains) {
      INGOT_UNROLL
      for (int k = 0; k < Config::keys; k += Output::step) {
        add_step(output_, tile_v, k,
                 [&] { return weights.template as_fragment_a<typename Output::FragmentA>(k); });
      }
    } else {
      INGOT_UNROLL
      for (int n = 0; n < lane_rows * lane_keys; ++n) {
        const int i = n / lane_keys;
        const int j = n % lane_keys;
        *TileP::at(tile_p, TileP::offset(wave_row() + Scores::row(i), Scores::column(j)), 0) =
            encode<T>(weights.at(i, j));
      }
      sync_wave();
      multiply<Config::keys>(output_, tile_p, tile_v);
    }
  }

  INGOT_DEVICE void store_from_registers() {
    constexpr int width = smaller(Config::out_width, Output::run);
    INGOT_UNROLL
    for (int i = 0; i < lane_rows; ++i) {
      const int row = wave_row() + Output::row(i);
      const Real row_sum = Softmax::with_sink(
          Scores::across_row(row_sum_[i], [](Real a, Real b) { return a + b; }), row_max_[i], block_, row);
      T* out = block_.row_of(block_.problem.out, row) + block_.first_value;
      // With no weight at all this gives zero times infinity.
      const Real factor = quick_reciprocal(row_sum);
      INGOT_UNROLL
      for (int j = 0; j < Output::lane_columns; j += width) {
        Real values[width];
        INGOT_UNROLL
        for (int e = 0; e < width; ++e)
          values[e] = gives_zeros<Config>(row_sum) ? 0 : output_.at(i, j + e) * factor;
        if (row < block_.rows && Output::column(j) < block_.values)
          store_vector(out + Output::column(j), encode_vector<T, width>(values));
      }
    }
  }

  const Block block_;
  Index first_key_;
  typename Scores::FragmentA queries_[query_steps];
  Output output_;
  Real row_max_[lane_rows];
  Real row_sum_[lane_rows] = {};
};

template <class Config>
INGOT_DEVICE void attention(const Attention<Config>& problem) {
  AttentionKernel<Config, AttentionBlock<Config>>(AttentionBlock<Config>(problem)).run();
}
