// Flash attention of 16-bit or 8-bit floats on Hopper: a persistent, warp-specialised kernel with an online
// softmax.
//
// One producer warp loads Q, K and V by TMA, into a software pipeline each. Each consumer warpgroup takes 64
// queries. The softmax would leave the tensor cores idle, so it is overlapped twice. A warpgroup starts the
// wgmmas of the next Q K' and of the last P V together, and finds the row maxima while P V runs. And the
// warpgroups ping-pong: one has the tensor cores while another takes exponentials.
//
// Where data decide which keys a tile takes, the producer alone works that out, and leaves a note beside each
// stage of keys.
//
// Config gives: Element; warpgroups, keys (in a step), stages, query_stages; qk_steps (wgmmas of 32 bytes, in
// a key); key_row_bytes (of a panel of Q and K); v_dim, value_chunks (tiles that share a longer value);
// producer_registers, consumer_registers; and what kernels/hopper_attention_scores.cuh reads.
#pragma once

#include "kernels/hopper_attention_pv.cuh"
#include "kernels/hopper_attention_scores.cuh"

template <class Config, class Output>
struct AttentionProblem {
  int batches;
  Divisor heads;
  Divisor heads_per_key_head;
  /// Of one head, with a last one however short.
  Divisor query_tiles;
  int queries;
  int keys;
  int value_dim;
  int causal_offset;
  float scale;
  Output output;
  ScoreOperands<Config> scores;
};

template <class Config, class QkWgmma, class PvGemm>
class HopperAttention {
 public:
  using Problem = AttentionProblem<Config, typename PvGemm::Output>;

  INGOT_DEVICE explicit HopperAttention(const Problem& problem) : problem_(problem) {
    query_tiles_ = (problem.queries + (may_halve ? 63 : tile_queries - 1)) / tile_queries;
    whole_tiles_ = all_heads() * query_tiles_;
    const int stubs = query_tiles_ * tile_queries < problem.queries ? all_heads() : 0;
    const int last_round = whole_tiles_ % block_count();
    halved_tiles_ = may_halve && 2 * last_round + stubs <= block_count() ? last_round : 0;
    tile_count_ = whole_tiles_ + halved_tiles_ + stubs;
    whole_tiles_ -= halved_tiles_;
  }

  /// `term` is read only if one is staged.
  INGOT_DEVICE void run(const Descriptor& queries, const Descriptor& keys, const Descriptor& values,
                        const Descriptor& term) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(queries);
      prefetch_descriptor(keys);
      prefetch_descriptor(values);
      if constexpr (Term::panels > 0) prefetch_descriptor(term);
    }
    if (thread_id() < buffers) {
      full()[thread_id()].initialize(1);
      empty()[thread_id()].initialize(4 * consumers);
    }
    PvGemm::prepare(values_offset);
    publish_mbarriers<false>();
    pdl_wait();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0) {
        const bool skips = problem_.scores.may_skip();
        if (is_elected()) produce(queries, keys, values, term, skips);
      }
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  using Element = typename Config::Element;
  using Term = StagedTerm<Config>;
  using Changes = ScoreChanges<Config>;
  static constexpr int consumers = Config::warpgroups;
  static constexpr int stages = Config::stages;
  static constexpr int tile_queries = 64 * consumers;
  /// One warpgroup alone is quicker than either of two. So a last round of tiles that would leave half of the
  /// blocks idle is shared out in halves of tiles, and so are the few queries at the end of each head.
  static constexpr bool may_halve = consumers == 2 && !Config::causal;
  static constexpr bool has_notes = Config::has_block_map || Config::skipping == Skipping::if_bounded;
  static constexpr int row_bytes = Config::key_row_bytes;
  static constexpr int query_panel_bytes = tile_queries * row_bytes;
  static constexpr int panel_bytes = Config::keys * row_bytes;
  static constexpr int score_count = Config::keys / 2;
  static constexpr int key_panels = (32 * Config::qk_steps - 1) / row_bytes + 1;
  static constexpr int keys_offset = Config::query_stages * key_panels * query_panel_bytes;
  static constexpr int key_stage_bytes = key_panels * panel_bytes + Term::bytes;
  static constexpr int values_offset = keys_offset + stages * key_stage_bytes;
  static constexpr float log2_e = 1.4426950408889634F;

  // Each buffer has a pair of mbarriers, at its number: the stages of keys, of values, then of queries.
  static constexpr int query_buffer = 2 * stages;
  static constexpr int buffers = query_buffer + Config::query_stages;
  static INGOT_DEVICE u32 at(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE u32 queries_at(int stage) { return at(stage * key_panels * query_panel_bytes); }
  static INGOT_DEVICE u32 keys_at(int stage) { return at(keys_offset + stage * key_stage_bytes); }
  static INGOT_DEVICE u32 term_at(int stage) { return keys_at(stage) + key_panels * panel_bytes; }
  static INGOT_DEVICE u32 values_at(int stage) { return at(values_offset + stage * PvGemm::stage_bytes); }
  static INGOT_DEVICE Mbarrier full() { return {values_at(stages)}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[buffers]; }
  /// A KeyStep's key, which is a multiple of 4, plus 2 if it is masked and 1 if it is the last.
  static INGOT_DEVICE volatile int& note(int stage) {
    constexpr int offset = values_offset + stages * PvGemm::stage_bytes + 16 * buffers;
    return reinterpret_cast<volatile int*>(shared_memory() + offset)[stage];
  }

  struct Tile {
    int batch;
    int head;
    int first_query;
    int first_value;
    /// One past the last key that the causal rule shows to any of its queries; at least 1.
    int end;
    /// Whether the first warpgroup alone works on it.
    bool is_half;
  };

  /// The online softmax's state for a thread's two rows. The sums are each thread's own share.
  struct SoftmaxState {
    float max[2];
    float sum[2];
  };

  INGOT_DEVICE int all_heads() const {
    return problem_.batches * problem_.heads.value * Config::value_chunks;
  }

  /// Where tiles differ in length, the rounds go through the blocks forwards and backwards in turn, so that
  /// no block gets the longest of each.
  static INGOT_DEVICE int tile_number(int round) {
    const bool goes_back = (Config::causal || Config::has_block_map) && round % 2 == 1;
    return round * block_count() + (goes_back ? block_count() - 1 - block_id() : block_id());
  }

  INGOT_DEVICE Tile tile_at(u32 number) const {
    // Under a causal mask the longest tiles go first. Otherwise a head's tiles run together and share its
    // keys in L2.
    const u32 heads = all_heads();
    const int half = may_halve ? static_cast<int>(number) - whole_tiles_ : -1;
    if (half >= 0) number = whole_tiles_ + half / 2;
    u32 head = half - 2 * halved_tiles_;
    int first_query = tile_queries * query_tiles_;
    if (half < 2 * halved_tiles_) {
      const u32 quotient = Config::causal ? number / heads
                           : may_halve    ? number / query_tiles_
                                          : problem_.query_tiles.divide(number);
      head = Config::causal ? number - quotient * heads : quotient;
      first_query =
          tile_queries * (Config::causal ? query_tiles_ - 1 - quotient : number - quotient * query_tiles_) +
          (half >= 0 ? half % 2 * 64 : 0);
    }
    const int seen = Config::causal && Config::skipping != Skipping::never
                         ? smaller(problem_.keys, first_query + tile_queries + problem_.causal_offset)
                         : problem_.keys;
    const int first_value = head % Config::value_chunks * Config::v_dim;
    head /= Config::value_chunks;
    return {problem_.heads.divide(head),
            problem_.heads.remainder(head),
            first_query,
            first_value,
            larger(seen, 1),
            half >= 0};
  }

  static INGOT_DEVICE void load_panels(u32 to, Mbarrier done, int bytes_each, const Descriptor& map, int row,
                                       int head, int batch) {
    INGOT_UNROLL
    for (int panel = 0; panel < key_panels; ++panel)
      tma_load(to + panel * bytes_each, done, map, panel * row_bytes / sizeof(Element), row, head, batch);
  }

  INGOT_DEVICE void produce(const Descriptor& queries, const Descriptor& keys, const Descriptor& values,
                            const Descriptor& term, bool skips) const {
    PipelineState<Config::query_stages> query_pipeline;
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    Term staged;
    for (int round = 0; tile_number(round) < tile_count_; ++round) {
      const Tile tile = tile_at(tile_number(round));
      const int key_head = problem_.heads_per_key_head.divide(tile.head);
      const int end = skips ? tile.end : problem_.keys;
      const int last_query =
          smaller(tile.first_query + (tile.is_half ? 64 : tile_queries), problem_.queries) - 1;
      const BlockRows blocks = problem_.scores.block_rows(tile.batch, tile.first_query, last_query);
      const auto next_live = [&](int key) {
        return Config::has_block_map && skips ? blocks.next_live(key, end) : key;
      };
      const auto load_values = [&](int key) {
        empty()[stages + value_pipeline.stage].wait(value_pipeline.parity ^ 1);
        PvGemm::load(values_at(value_pipeline.stage), full()[stages + value_pipeline.stage], values,
                     tile.first_value, key, key_head, tile.batch);
        value_pipeline.advance();
      };

      // A tile that sees no key still takes one step.
      int next = next_live(0);
      if (next >= end) next = 0;
      // Keys run one step ahead of values, as the consumers use them.
      int earlier = -1;
      INGOT_NO_UNROLL
      do {
        KeyStep step{next, false, Config::masked};
        next = next_live(step.key + Config::advance);
        step.is_last = next >= end;
        if constexpr (Config::has_block_map) step.is_masked = blocks.template changes<Config::keys>(step.key);
        const bool loads_term =
            staged.is_needed(problem_.scores, step, tile.first_query, tile.head, tile.batch);
        const Mbarrier done = full()[key_pipeline.stage];
        empty()[key_pipeline.stage].wait(key_pipeline.parity ^ 1);
        if constexpr (has_notes) note(key_pipeline.stage) = step.key + 2 * step.is_masked + step.is_last;
        done.arrive_expecting(key_panels * panel_bytes + (loads_term ? Term::bytes : 0));
        load_panels(keys_at(key_pipeline.stage), done, panel_bytes, keys, step.key, key_head, tile.batch);
        if (loads_term) {
          Term::load(term_at(key_pipeline.stage), done, term, problem_.scores, step.key, tile.first_query,
                     tile.head, tile.batch);
        }
        key_pipeline.advance();
        if (earlier < 0) {
          const int buffer = query_buffer + query_pipeline.stage;
          empty()[buffer].wait(query_pipeline.parity ^ 1);
          full()[buffer].arrive_expecting(key_panels * query_panel_bytes);
          load_panels(queries_at(query_pipeline.stage), full()[buffer], query_panel_bytes, queries,
                      tile.first_query, tile.head, tile.batch);
          query_pipeline.advance();
        } else {
          load_values(earlier);
        }
        earlier = step.key;
      } while (next < end);
      load_values(earlier);
    }
  }

  static INGOT_DEVICE void release(int buffer, const Tile& tile) {
    if (lane_id() < (tile.is_half ? 2 : 1)) empty()[buffer].arrive();
  }

  // The ping-pong order: named barrier 1 + w opens when warpgroup w and the one before it have both come.
  static INGOT_DEVICE void pingpong_wait(int warpgroup) {
    if constexpr (consumers > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
  }

  static INGOT_DEVICE void pingpong_arrive(int warpgroup) {
    if constexpr (consumers > 1) {
      asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 == consumers ? 1 : warpgroup + 2) : "memory");
    }
  }

  static INGOT_DEVICE void start_qk(float (&scores)[score_count], u32 own_queries, int stage) {
    constexpr int per_panel = row_bytes / 32;
    const u64 queries = wgmma_descriptor<row_bytes>(own_queries);
    const u64 keys = wgmma_descriptor<row_bytes>(keys_at(stage));
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < Config::qk_steps; ++i) {
      QkWgmma::run(scores, queries + (i / per_panel * query_panel_bytes + i % per_panel * 32) / 16,
                   keys + (i / per_panel * panel_bytes + i % per_panel * 32) / 16, i > 0);
    }
    wgmma_commit();
  }

  /// Waits for the next stage of keys, which start at `key` unless its note says otherwise.
  static INGOT_DEVICE KeyStep await_keys(const PipelineState<stages>& pipeline, const Tile& tile, int key) {
    full()[pipeline.stage].wait(pipeline.parity);
    if constexpr (has_notes) {
      const int word = shuffle(static_cast<int>(note(pipeline.stage)), 0);
      return {word & ~3, (word & 1) != 0, Config::has_block_map ? (word & 2) != 0 : Config::masked};
    }
    return {key, key + Config::advance >= tile.end, Config::masked};
  }

  /// Hides the keys that are past the step's last, or past the causal rule's diagonal.
  INGOT_DEVICE void hide_edges(float (&scores)[score_count], int query, int key) const {
    const int own = lane_id() % 4 * 2;
    if constexpr (Config::causal) {
      const int shown = query + problem_.causal_offset + 1 - key;
      if (shown - lane_id() / 4 < Config::keys) {
        INGOT_UNROLL
        for (int i = 0; i < score_count; ++i) {
          if (key_of_score(i) - i / 2 % 2 * 8 >= shown - own) scores[i] = future_score<Config>(scores[i]);
        }
      }
    }
    if constexpr (Config::advance < Config::keys) {
      INGOT_UNROLL
      for (int i = Config::advance / 8 * 4; i < score_count; ++i) {
        if (key_of_score(i) + own >= Config::advance) scores[i] = -infinity;
      }
    }
    if (problem_.keys - key < Config::advance) {
      INGOT_UNROLL
      for (int i = 0; i < score_count; ++i) {
        if (key_of_score(i) >= problem_.keys - key - own) scores[i] = -infinity;
      }
    }
  }

  /// Gives the maximum that each row has had, with these scores times `unit`, which is positive.
  static INGOT_DEVICE void find_row_max(const float (&scores)[score_count], float unit,
                                        const SoftmaxState& rows, float (&new_max)[2]) {
    // A scheduler has only two of these warps, so one chain of comparisons would leave it mostly idle.
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    INGOT_UNROLL
    for (int i = 4; i < score_count; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r)
      new_max[r] = fmaxf(rows.max[r], fmaxf(chains[2 * r], chains[2 * r + 1]) * unit);
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i)
      new_max[i % 2] = fmaxf(new_max[i % 2], shuffle_xor(new_max[i % 2], 1 + i / 2));
  }

  /// Turns scores into weights, and gives the factors that rescale the earlier O.
  static INGOT_DEVICE void exponentiate(float (&scores)[score_count], float unit, SoftmaxState& rows,
                                        const float (&new_max)[2], float (&rescale)[2]) {
    float bases[2];
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      bases[r] = new_max[r] == -infinity ? 0.0F : new_max[r];
      rescale[r] = quick_exp2((rows.max[r] - bases[r]) * log2_e);
      rows.max[r] = new_max[r];
    }
    // One FMA scales a score and subtracts the maximum, whose own product is rounded first. That would spoil
    // a row whose every score has a mask's huge number in it.
    constexpr float huge = 1024;
    if (Changes::may_be_huge && fmaxf(fabsf(bases[0]), fabsf(bases[1])) > huge) {
      INGOT_UNROLL
      for (int i = 0; i < score_count; ++i) scores[i] = rounded_product(scores[i], unit) - bases[i / 2 % 2];
      bases[0] = bases[1] = 0;
      unit = 1;
    }
    const float factor = unit * log2_e;
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float offset = fmaf(-bases[r], log2_e, PvGemm::weight_exponent);
      float row_sum = rows.sum[r] * rescale[r];
      INGOT_UNROLL
      for (int i = 0; i < score_count / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = quick_exp2(fmaf(score, factor, offset));
        row_sum += score;
      }
      rows.sum[r] = row_sum;
    }
  }

  INGOT_DEVICE void store(const PvGemm& pv, const SoftmaxState& rows, const Tile& tile, int query) const {
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      float row_sum = rows.sum[r];
      if constexpr (PvGemm::sums_rows) {
        row_sum = pv.row_sum(r);
      } else {
        row_sum += shuffle_xor(row_sum, 1);
        row_sum += shuffle_xor(row_sum, 2);
      }
      if constexpr (Config::has_sinks) {
        const float sink = decode(problem_.scores.sinks[tile.head * problem_.scores.sink_stride]);
        row_sum += quick_exp2(fmaf(sink_exponent(sink, rows.max[r]), log2_e, PvGemm::weight_exponent));
      }
      const auto divided = [is_zero = gives_zeros<Config>(row_sum), factor = quick_reciprocal(row_sum)](
                               float value) { return is_zero ? 0.0F : value * factor; };
      pv.store(problem_, tile.batch, tile.head, query + 8 * r, tile.first_value, r, divided,
               query + 8 * r < problem_.queries);
    }
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    if (warpgroup == consumers - 1) pingpong_arrive(warpgroup);
    PipelineState<Config::query_stages> query_pipeline;
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    for (int round = 0; tile_number(round) < tile_count_; ++round, query_pipeline.advance()) {
      const Tile tile = tile_at(tile_number(round));
      if (tile.is_half && warpgroup > 0) break;
      const int query = tile.first_query + wave_id() * 16 + lane_id() / 4;
      const u32 own_queries = queries_at(query_pipeline.stage) + warpgroup * 64 * row_bytes;
      Changes changes(problem_.scores, problem_.scale, tile.batch, tile.head, query, problem_.queries);
      SoftmaxState rows = {{-infinity, -infinity}, {0, 0}};
      float new_max[2];
      float rescale[2];
      float scores[score_count];
      float unit;
      PvGemm pv;
      KeyStep step = await_keys(key_pipeline, tile, 0);
      changes.fetch(step);
      bool has_more;

      const auto take_scores = [&] {
        pin(scores);
        if constexpr (Term::panels == 0) release(key_pipeline.stage, tile);
        if (step.is_last) release(query_buffer + query_pipeline.stage, tile);
        unit = changes.apply(scores, step, term_at(key_pipeline.stage));
        hide_edges(scores, query, step.key);
        find_row_max(scores, unit, rows, new_max);
        // Waiting here also keeps the assembler from lifting the wait for P V above that search.
        pin(new_max);
        if constexpr (Term::panels > 0) release(key_pipeline.stage, tile);
        key_pipeline.advance();
        has_more = !step.is_last;
        if (has_more) {
          step = await_keys(key_pipeline, tile, step.key + Config::advance);
          changes.fetch(step);
        }
      };
      const auto take_weights = [&] {
        exponentiate(scores, unit, rows, new_max, rescale);
        pv.take_weights(scores);
      };
      const auto start_pv = [&] {
        pv.rescale(rescale);
        full()[stages + value_pipeline.stage].wait(value_pipeline.parity);
        pv.start(values_at(value_pipeline.stage));
      };
      const auto finish_pv = [&] {
        wgmma_wait<0>();
        release(stages + value_pipeline.stage, tile);
        pv.finish();
        value_pipeline.advance();
      };

      full()[query_buffer + query_pipeline.stage].wait(query_pipeline.parity);
      start_qk(scores, own_queries, key_pipeline.stage);
      wgmma_wait<0>();
      take_scores();
      take_weights();
      INGOT_NO_UNROLL
      while (has_more) {
        if (!tile.is_half) pingpong_wait(warpgroup);
        start_qk(scores, own_queries, key_pipeline.stage);
        start_pv();
        if (!tile.is_half) pingpong_arrive(warpgroup);
        wgmma_wait<1>();
        take_scores();
        finish_pv();
        take_weights();
      }
      start_pv();
      finish_pv();
      store(pv, rows, tile, query);
    }
    if (warpgroup == 0) pingpong_wait(warpgroup);
  }

  const Problem problem_;
  /// Of one head, without a last one of at most 64 queries if `may_halve`.
  int query_tiles_;
  int whole_tiles_;
  int halved_tiles_;
  int tile_count_;
};
