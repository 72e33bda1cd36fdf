// Fused attention of 16-bit or 8-bit floats on Hopper.
//
// Blocks are persistent. One warp loads queries, keys and values through the copy engine, and each worker
// warpgroup takes 64 queries. A warpgroup starts the next scores and the last weighted sum together, and
// finds the largest scores while that sum runs; the warpgroups take turns at the tensor cores.
//
// Config gives: Element; Mask (void for none); mask_pairs (two adjacent keys load as one vector); warpgroups,
// keys (in a step), stages; depth_steps (of 32 bytes, in a key); value_columns; causal; producer_registers,
// consumer_registers; and what kernels/matrix/attention_rules.cuh reads.
#pragma once

#include "kernels/hopper_weighted_sums.cuh"
#include "kernels/matrix/attention_rules.cuh"

/// Strides are for batch, head, query and key.
template <class Config, class Output>
struct AttentionProblem {
  int batches;
  int heads;
  int heads_per_key_head;
  int queries;
  int keys;
  int value_size;
  int causal_offset;
  float scale;
  Output output;
  const typename Config::Mask* mask;
  long long mask_strides[4];
};

template <class Config, class ScoreWgmma, class Sums>
class HopperAttention {
 public:
  using Problem = AttentionProblem<Config, typename Sums::Output>;

  INGOT_DEVICE explicit HopperAttention(const Problem& problem) : problem_(problem) {
    const int all_heads = problem.batches * problem.heads;
    query_tiles_ = (problem.queries + (may_halve ? 63 : tile_queries - 1)) / tile_queries;
    whole_tiles_ = all_heads * query_tiles_;
    const int stubs = query_tiles_ * tile_queries < problem.queries ? all_heads : 0;
    const int last_turn = whole_tiles_ % block_count();
    halved_tiles_ = may_halve && 2 * last_turn + stubs <= block_count() ? last_turn : 0;
    tile_count_ = whole_tiles_ + halved_tiles_ + stubs;
    whole_tiles_ -= halved_tiles_;
  }

  INGOT_DEVICE void run(const Descriptor& queries, const Descriptor& keys, const Descriptor& values) const {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() == consumers * warpgroup_threads) {
      prefetch_descriptor(queries);
      prefetch_descriptor(keys);
      prefetch_descriptor(values);
    }
    if (thread_id() <= 2 * stages) {
      full()[thread_id()].initialize(1);
      empty()[thread_id()].initialize(4 * consumers);
    }
    Sums::prepare(values_offset);
    publish_barriers<false>();
    pdl_wait();

    if (warpgroup == consumers) {
      give_up_registers<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0 && is_elected()) load(queries, keys, values);
    } else {
      take_registers<Config::consumer_registers>();
      work(warpgroup);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool masked = !is_same<typename Config::Mask, void>;
  static constexpr int consumers = Config::warpgroups;
  static constexpr int stages = Config::stages;
  static constexpr int tile_queries = 64 * consumers;
  /// One warpgroup alone is quicker than either of two. So a last turn that would leave half of the blocks
  /// idle is shared out in halves of tiles, and so are the few queries at the end of each head.
  static constexpr bool may_halve = consumers == 2 && !Config::causal;
  static constexpr int query_panel_bytes = tile_queries * 128;
  static constexpr int panel_bytes = Config::keys * 128;
  static constexpr int score_count = Config::keys / 2;
  static constexpr int key_panels = (Config::depth_steps + 3) / 4;
  static constexpr int values_offset = key_panels * (query_panel_bytes + stages * panel_bytes);
  static constexpr float log2_e = 1.4426950408889634F;

  // Each buffer has a pair of barriers, at its number: the key stages, the value stages, then the queries.
  static constexpr int query_buffer = 2 * stages;
  static INGOT_DEVICE u32 queries_at() { return shared_address(shared_memory()); }
  static INGOT_DEVICE u32 keys_at(int stage) {
    return queries_at() + key_panels * (query_panel_bytes + stage * panel_bytes);
  }
  static INGOT_DEVICE u32 values_at(int stage) {
    return queries_at() + values_offset + stage * Sums::stage_bytes;
  }
  static INGOT_DEVICE Mbarrier full() { return {values_at(stages)}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[query_buffer + 1]; }

  struct Tile {
    int batch;
    int head;
    int first_query;
    int steps;
    /// Whether the first warpgroup alone works on it.
    bool is_half;
  };

  /// What the softmax remembers of a thread's two rows. The totals are each thread's own share.
  struct Rows {
    float largest[2];
    float total[2];
  };

  INGOT_DEVICE Tile tile_at(u32 number) const {
    // Under a causal mask the longest tiles go first. Otherwise a head's tiles run together and share its
    // keys in L2.
    const u32 all_heads = problem_.batches * problem_.heads;
    const int half = may_halve ? number - whole_tiles_ : -1;
    if (half >= 0) number = whole_tiles_ + half / 2;
    u32 head = half - 2 * halved_tiles_;
    int first_query = tile_queries * query_tiles_;
    if (half < 2 * halved_tiles_) {
      head = Config::causal ? number % all_heads : number / query_tiles_;
      first_query =
          tile_queries * (Config::causal ? query_tiles_ - 1 - number / all_heads : number % query_tiles_) +
          (half >= 0 ? half % 2 * 64 : 0);
    }
    const int seen = Config::causal
                         ? smaller(problem_.keys, first_query + tile_queries + problem_.causal_offset)
                         : problem_.keys;
    return {static_cast<int>(head / problem_.heads), static_cast<int>(head % problem_.heads), first_query,
            (larger(seen, 1) + Config::keys - 1) / Config::keys, half >= 0};
  }

  static INGOT_DEVICE void fill(int buffer, int parity, u32 to, int bytes_each, const Descriptor& map,
                                int row, int head, int batch) {
    empty()[buffer].wait(parity ^ 1);
    full()[buffer].arrive_expecting(key_panels * bytes_each);
    INGOT_UNROLL
    for (int panel = 0; panel < key_panels; ++panel)
      tma_load(to + panel * bytes_each, full()[buffer], map, panel * 128 / sizeof(Element), row, head, batch);
  }

  INGOT_DEVICE void load(const Descriptor& queries, const Descriptor& keys, const Descriptor& values) const {
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count_; number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      const int key_head = tile.head / problem_.heads_per_key_head;
      // Keys run one step ahead of values, as the workers use them.
      INGOT_NO_UNROLL
      for (int step = 0; step <= tile.steps; ++step) {
        if (step < tile.steps) {
          fill(key_pipeline.stage, key_pipeline.parity, keys_at(key_pipeline.stage), panel_bytes, keys,
               step * Config::keys, key_head, tile.batch);
          key_pipeline.advance();
        }
        if (step == 0) {
          fill(query_buffer, parity, queries_at(), query_panel_bytes, queries, tile.first_query, tile.head,
               tile.batch);
        } else {
          empty()[stages + value_pipeline.stage].wait(value_pipeline.parity ^ 1);
          Sums::load(values_at(value_pipeline.stage), full()[stages + value_pipeline.stage], values,
                     (step - 1) * Config::keys, key_head, tile.batch);
          value_pipeline.advance();
        }
      }
    }
  }

  static INGOT_DEVICE void release(int buffer, const Tile& tile) {
    if (lane_id() < (tile.is_half ? 2 : 1)) empty()[buffer].arrive();
  }

  // Named barrier 1 + w opens when warpgroup w and the one before it have both come.
  static INGOT_DEVICE void await_turn(int warpgroup) {
    if constexpr (consumers > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
  }

  static INGOT_DEVICE void pass_turn(int warpgroup) {
    if constexpr (consumers > 1) {
      asm volatile("bar.arrive %0, 256;" ::"r"(warpgroup + 1 == consumers ? 1 : warpgroup + 2) : "memory");
    }
  }

  static INGOT_DEVICE void start_scores(float (&scores)[score_count], int warpgroup, int stage) {
    const u64 queries = wgmma_descriptor<128>(queries_at() + warpgroup * 64 * 128);
    const u64 keys = wgmma_descriptor<128>(keys_at(stage));
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < Config::depth_steps; ++i) {
      ScoreWgmma::run(scores, queries + (i / 4 * query_panel_bytes + i % 4 * 32) / 16,
                      keys + (i / 4 * panel_bytes + i % 4 * 32) / 16, i > 0);
    }
    wgmma_commit();
  }

  // Score i of a thread is in row i / 2 % 2 of its two, and this many keys after its first.
  static INGOT_DEVICE constexpr int key_of(int i) { return i / 4 * 8 + i % 2; }

  template <class Mask>
  INGOT_DEVICE void apply_mask(float (&scores)[score_count], const Mask* mask, const Tile& tile, int query,
                               int key) const {
    const long long* strides = problem_.mask_strides;
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Mask* row = mask + tile.batch * strides[0] + tile.head * strides[1] +
                        smaller(query + 8 * r, problem_.queries - 1) * strides[2];
      INGOT_UNROLL
      for (int i = 2 * r; i < score_count; i += 4) {
        Mask pair[2];
        if constexpr (Config::mask_pairs) {
          const Vector<Mask, 2> both = load_vector<2>(row + smaller(key + key_of(i), problem_.keys - 2));
          pair[0] = both[0];
          pair[1] = both[1];
        } else {
          pair[0] = row[smaller(key + key_of(i), problem_.keys - 1) * strides[3]];
          pair[1] = row[smaller(key + key_of(i) + 1, problem_.keys - 1) * strides[3]];
        }
        scores[i] = masked_score<Config>(scores[i], problem_.scale, pair[0]);
        scores[i + 1] = masked_score<Config>(scores[i + 1], problem_.scale, pair[1]);
      }
    }
  }

  /// Masks the scores, and gives the largest that each row has had, theirs included.
  INGOT_DEVICE void find_largest(float (&scores)[score_count], const Rows& rows, float (&largest)[2],
                                 const Tile& tile, int query, int step) const {
    const int key = step * Config::keys + lane_id() % 4 * 2;
    if constexpr (masked) apply_mask(scores, problem_.mask, tile, query, key);
    const int end = (step + 1) * Config::keys;
    if (end > problem_.keys || (Config::causal && end > tile.first_query + problem_.causal_offset + 1)) {
      INGOT_UNROLL
      for (int i = 0; i < score_count; ++i) {
        const int causal_end = query + i / 2 % 2 * 8 + problem_.causal_offset + 1;
        if (key_of(i) >= (Config::causal ? smaller(problem_.keys, causal_end) : problem_.keys) - key)
          scores[i] = -infinity;
      }
    }

    // A scheduler has only two of these warps, so one chain of comparisons would leave it mostly idle.
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    INGOT_UNROLL
    for (int i = 4; i < score_count; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) largest[r] = fmaxf(rows.largest[r], fmaxf(chains[2 * r], chains[2 * r + 1]));
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i)
      largest[i % 2] = fmaxf(largest[i % 2], shuffle_xor(largest[i % 2], 1 + i / 2));
  }

  /// Turns scores into weights, and gives the factors by which the earlier sums must shrink.
  INGOT_DEVICE void exponentiate(float (&scores)[score_count], Rows& rows, const float (&largest)[2],
                                 float (&shrink)[2]) const {
    // Without a mask the scale, which is positive, joins the exponent's factor. A mask may hold the lowest
    // float, which must not be multiplied before the subtraction.
    const float factor = masked ? log2_e : problem_.scale * log2_e;
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float base = largest[r] == -infinity ? 0.0F : largest[r];
      shrink[r] = quick_exp2((rows.largest[r] - base) * factor);
      rows.largest[r] = largest[r];
      const float offset = masked ? Sums::weight_exponent : fmaf(-base, factor, Sums::weight_exponent);
      float total = rows.total[r] * shrink[r];
      INGOT_UNROLL
      for (int i = 0; i < score_count / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = quick_exp2(fmaf(masked ? score - base : score, factor, offset));
        total += score;
      }
      rows.total[r] = total;
    }
  }

  INGOT_DEVICE void store(const Sums& sums, const Rows& rows, const Tile& tile, int query) const {
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      float total = rows.total[r];
      if constexpr (Sums::totals_weights) {
        total = sums.total(r);
      } else {
        total += shuffle_xor(total, 1);
        total += shuffle_xor(total, 2);
      }
      const auto divided = [is_zero = gives_zeros<Config>(total), factor = quick_reciprocal(total)](
                               float sum) { return is_zero ? 0.0F : sum * factor; };
      sums.store(problem_, tile.batch, tile.head, query + 8 * r, r, divided,
                 query + 8 * r < problem_.queries);
    }
  }

  INGOT_DEVICE void work(int warpgroup) const {
    if (warpgroup == consumers - 1) pass_turn(warpgroup);
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count_; number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      if (tile.is_half && warpgroup > 0) break;
      const int query = tile.first_query + wave_id() * 16 + lane_id() / 4;
      Rows rows = {{-infinity, -infinity}, {0, 0}};
      float largest[2];
      float shrink[2];
      float scores[score_count];
      Sums sums;

      const auto take_scores = [&](int step) {
        pin(scores);
        release(key_pipeline.stage, tile);
        key_pipeline.advance();
        if (step + 1 == tile.steps) release(query_buffer, tile);
        find_largest(scores, rows, largest, tile, query, step);
        // Waiting here also keeps the assembler from lifting the wait for the weighted sum above that search.
        pin(largest);
        if (step + 1 < tile.steps) full()[key_pipeline.stage].wait(key_pipeline.parity);
      };
      const auto take_weights = [&] {
        exponentiate(scores, rows, largest, shrink);
        sums.take_weights(scores);
      };
      const auto start_weighted_sum = [&] {
        sums.shrink(shrink);
        full()[stages + value_pipeline.stage].wait(value_pipeline.parity);
        sums.start(values_at(value_pipeline.stage));
      };
      const auto finish_weighted_sum = [&] {
        wgmma_wait<0>();
        release(stages + value_pipeline.stage, tile);
        sums.finish();
        value_pipeline.advance();
      };

      full()[query_buffer].wait(parity);
      full()[key_pipeline.stage].wait(key_pipeline.parity);
      start_scores(scores, warpgroup, key_pipeline.stage);
      wgmma_wait<0>();
      take_scores(0);
      take_weights();
      INGOT_NO_UNROLL
      for (int step = 1; step < tile.steps; ++step) {
        if (!tile.is_half) await_turn(warpgroup);
        start_scores(scores, warpgroup, key_pipeline.stage);
        start_weighted_sum();
        if (!tile.is_half) pass_turn(warpgroup);
        wgmma_wait<1>();
        take_scores(step);
        finish_weighted_sum();
        take_weights();
      }
      start_weighted_sum();
      finish_weighted_sum();
      store(sums, rows, tile, query);
    }
    if (warpgroup == 0) await_turn(warpgroup);
  }

  const Problem problem_;
  /// Of one head, without a last one of at most 64 queries if `may_halve`.
  int query_tiles_;
  int whole_tiles_;
  int halved_tiles_;
  int tile_count_;
};
