// Flash attention of 16-bit or 8-bit floats on Hopper: a persistent, warp-specialised kernel with an online
// softmax.
//
// One producer warp loads Q, K and V by TMA, into a software pipeline each. Each consumer warpgroup takes 64
// queries, and starts the wgmmas of the next Q K' and of the last P V together. The softmax would then leave
// the tensor cores idle, so other warpgroups have them meanwhile. Two or three ping-pong in a fixed order.
// More keep the tensor cores busy without one, so each of those can stop at its own causal diagonal.
//
// Where data decide which keys a tile takes, the producer alone works that out, and leaves a note beside each
// stage of keys.
//
// Config gives: Element; warpgroups, pingpong, keys (in a step), stages, query_stages; qk_steps (wgmmas of 32
// bytes, in a key); key_row_bytes (of a panel of Q and K); v_dim, value_chunks (tiles that share a longer
// value); producer_registers, consumer_registers; and what kernels/hopper_attention_scores.cuh reads.
#pragma once

#include "kernels/hopper_attention_pv.cuh"
#include "kernels/hopper_attention_scores.cuh"
#include "kernels/hopper_attention_softmax.cuh"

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
  using Softmax = WarpgroupSoftmax<PvGemm, Config::keys / 2, Changes::may_be_huge>;
  static constexpr int consumers = Config::warpgroups;
  static constexpr int stages = Config::stages;
  static constexpr int tile_queries = 64 * consumers;
  /// One warpgroup alone is quicker than either of two. So a last round of tiles that would leave half of the
  /// blocks idle is shared out in halves of tiles, and so are the few queries at the end of each head.
  static constexpr bool may_halve = consumers == 2 && !Config::causal;
  /// Whether a warpgroup passes over the steps of its tile that the causal rule hides from it.
  static constexpr bool skips_alone =
      Config::causal && Config::skipping != Skipping::never && consumers > 1 && !Config::pingpong;
  static constexpr bool has_notes =
      Config::has_block_map || Config::skipping == Skipping::if_bounded || skips_alone;
  static constexpr int row_bytes = Config::key_row_bytes;
  static constexpr int query_panel_bytes = tile_queries * row_bytes;
  static constexpr int panel_bytes = Config::keys * row_bytes;
  static constexpr int score_count = Config::keys / 2;
  static constexpr int key_panels = (32 * Config::qk_steps - 1) / row_bytes + 1;
  static constexpr int keys_offset = Config::query_stages * key_panels * query_panel_bytes;
  static constexpr int key_stage_bytes = key_panels * panel_bytes + Term::bytes;
  static constexpr int values_offset = keys_offset + stages * key_stage_bytes;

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
  /// A step's key, and flags: for each warpgroup whether it takes the step and whether that is masked, and
  /// then whether it is the last.
  static INGOT_DEVICE u32 note_at(int stage) { return full()[2 * buffers + stage].address; }
  static constexpr u32 taken_flag = 1, masked_flag = 1 << 8, last_flag = 1 << 16;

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

  INGOT_DEVICE u32 flags_of(const Tile& tile, const KeyStep& step, bool skips) const {
    u32 flags = step.is_last ? last_flag : 0;
    INGOT_NO_UNROLL
    for (int warpgroup = 0; warpgroup < consumers; ++warpgroup) {
      const int query = smaller(tile.first_query + 64 * warpgroup, problem_.queries - 1);
      const bool is_hidden = Config::causal && step.key >= query + 64 + problem_.causal_offset;
      bool is_masked = step.is_masked;
      if constexpr (Config::has_block_map && consumers > 1) {
        const BlockRows blocks = problem_.scores.block_rows(tile.batch, query, query);
        is_masked = is_masked && blocks.template changes<Config::keys>(step.key);
      }
      flags |= ((is_hidden && skips ? 0 : taken_flag) | (is_masked ? masked_flag : 0)) << warpgroup;
    }
    return flags;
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
        const u32 flags = has_notes ? flags_of(tile, step, skips) : 0;
        const Mbarrier done = full()[key_pipeline.stage];
        empty()[key_pipeline.stage].wait(key_pipeline.parity ^ 1);
        if constexpr (has_notes)
          asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(note_at(key_pipeline.stage)), "r"(step.key),
                       "r"(flags)
                       : "memory");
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
    if constexpr (Config::pingpong) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
  }

  static INGOT_DEVICE void pingpong_arrive(int warpgroup) {
    if constexpr (Config::pingpong) {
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
  static INGOT_DEVICE KeyStep await_keys(const PipelineState<stages>& pipeline, const Tile& tile, int key,
                                         int warpgroup) {
    full()[pipeline.stage].wait(pipeline.parity);
    if constexpr (has_notes) {
      u32 flags;
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(key), "=r"(flags)
                   : "r"(note_at(pipeline.stage))
                   : "memory");
      flags = shuffle(flags, 0);
      return {shuffle(key, 0), (flags & last_flag) != 0,
              Config::has_block_map ? (flags >> warpgroup & masked_flag) != 0 : Config::masked,
              !skips_alone || (flags >> warpgroup & taken_flag) != 0};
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

  INGOT_DEVICE void store(const PvGemm& pv, const Softmax& softmax, const Tile& tile, int query) const {
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      float row_sum = softmax.row_sum(pv, r);
      if constexpr (Config::has_sinks)
        row_sum +=
            softmax.weight_of_sink(decode(problem_.scores.sinks[tile.head * problem_.scores.sink_stride]), r);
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
      Softmax softmax;
      float scores[score_count];
      float unit;
      PvGemm pv;
      KeyStep step = await_keys(key_pipeline, tile, 0, warpgroup);
      changes.fetch(step);
      bool has_more;

      const auto leave_keys = [&] {
        key_pipeline.advance();
        has_more = !step.is_last;
        if (has_more) step = await_keys(key_pipeline, tile, step.key + Config::advance, warpgroup);
      };
      const auto take_scores = [&] {
        pin(scores);
        if constexpr (Term::panels == 0) release(key_pipeline.stage, tile);
        if (step.is_last) release(query_buffer + query_pipeline.stage, tile);
        unit = changes.apply(scores, step, term_at(key_pipeline.stage));
        hide_edges(scores, query, step.key);
        softmax.look_ahead(scores, unit);
        if constexpr (Term::panels > 0) {
          pin(scores);
          release(key_pipeline.stage, tile);
        }
        leave_keys();
        if (has_more && step.is_taken) changes.fetch(step);
      };
      const auto await_values = [&] { full()[stages + value_pipeline.stage].wait(value_pipeline.parity); };
      const auto leave_values = [&] {
        release(stages + value_pipeline.stage, tile);
        value_pipeline.advance();
      };
      const auto start_pv = [&] {
        await_values();
        pv.start(values_at(value_pipeline.stage));
      };
      const auto finish_pv = [&] {
        wgmma_wait<0>();
        leave_values();
        pv.finish();
      };

      full()[query_buffer + query_pipeline.stage].wait(query_pipeline.parity);
      start_qk(scores, own_queries, key_pipeline.stage);
      wgmma_wait<0>();
      take_scores();
      softmax.weigh(scores, unit, pv);
      INGOT_NO_UNROLL
      while (has_more && step.is_taken) {
        if (!tile.is_half) pingpong_wait(warpgroup);
        start_qk(scores, own_queries, key_pipeline.stage);
        start_pv();
        if (!tile.is_half) pingpong_arrive(warpgroup);
        wgmma_wait<1>();
        take_scores();
        finish_pv();
        softmax.weigh(scores, unit, pv);
      }
      start_pv();
      finish_pv();
      store(pv, softmax, tile, query);
      INGOT_NO_UNROLL
      while (skips_alone && has_more) {
        release(key_pipeline.stage, tile);
        if (step.is_last) release(query_buffer + query_pipeline.stage, tile);
        await_values();
        leave_values();
        leave_keys();
      }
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
