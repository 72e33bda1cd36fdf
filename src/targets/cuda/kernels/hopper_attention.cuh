// Flash attention of 16-bit or 8-bit floats on Hopper: a persistent, warp-specialised kernel with an online
// softmax.
//
// One producer warp loads Q, K and V by TMA, into a software pipeline each for K and V. Each consumer
// warpgroup takes 64 queries. The softmax would leave the tensor cores idle, so it is overlapped twice. A
// warpgroup starts the wgmmas of the next Q K' and of the last P V together, and finds the row maxima while P
// V runs. And the warpgroups ping-pong: one has the tensor cores while another takes exponentials.
//
// Config gives: Element; Mask (void for none); mask_pairs (two adjacent keys load as one vector); warpgroups,
// keys (in a step), stages; qk_steps (wgmmas of 32 bytes, in a key); v_dim; causal; producer_registers,
// consumer_registers; and what kernels/matrix/attention_rules.cuh reads.
#pragma once

#include "kernels/hopper_attention_pv.cuh"
#include "kernels/matrix/attention_rules.cuh"

/// Strides are for batch, head, query and key.
template <class Config, class Output>
struct AttentionProblem {
  int batches;
  int heads;
  int heads_per_key_head;
  int queries;
  int keys;
  int value_dim;
  int causal_offset;
  float scale;
  Output output;
  const typename Config::Mask* mask;
  long long mask_strides[4];
};

template <class Config, class QkWgmma, class PvGemm>
class HopperAttention {
 public:
  using Problem = AttentionProblem<Config, typename PvGemm::Output>;

  INGOT_DEVICE explicit HopperAttention(const Problem& problem) : problem_(problem) {
    const int all_heads = problem.batches * problem.heads;
    query_tiles_ = (problem.queries + (may_halve ? 63 : tile_queries - 1)) / tile_queries;
    whole_tiles_ = all_heads * query_tiles_;
    const int stubs = query_tiles_ * tile_queries < problem.queries ? all_heads : 0;
    const int last_round = whole_tiles_ % block_count();
    halved_tiles_ = may_halve && 2 * last_round + stubs <= block_count() ? last_round : 0;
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
    PvGemm::prepare(values_offset);
    publish_mbarriers<false>();
    pdl_wait();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      if (shuffle(wave_id(), 0) % 4 == 0 && is_elected()) produce(queries, keys, values);
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr bool masked = !is_same<typename Config::Mask, void>;
  static constexpr int consumers = Config::warpgroups;
  static constexpr int stages = Config::stages;
  static constexpr int tile_queries = 64 * consumers;
  /// One warpgroup alone is quicker than either of two. So a last round of tiles that would leave half of the
  /// blocks idle is shared out in halves of tiles, and so are the few queries at the end of each head.
  static constexpr bool may_halve = consumers == 2 && !Config::causal;
  static constexpr int query_panel_bytes = tile_queries * 128;
  static constexpr int panel_bytes = Config::keys * 128;
  static constexpr int score_count = Config::keys / 2;
  static constexpr int key_panels = (Config::qk_steps + 3) / 4;
  static constexpr int values_offset = key_panels * (query_panel_bytes + stages * panel_bytes);
  static constexpr float log2_e = 1.4426950408889634F;

  // Each buffer has a pair of mbarriers, at its number: the key stages, the value stages, then the queries.
  static constexpr int query_buffer = 2 * stages;
  static INGOT_DEVICE u32 queries_at() { return shared_address(shared_memory()); }
  static INGOT_DEVICE u32 keys_at(int stage) {
    return queries_at() + key_panels * (query_panel_bytes + stage * panel_bytes);
  }
  static INGOT_DEVICE u32 values_at(int stage) {
    return queries_at() + values_offset + stage * PvGemm::stage_bytes;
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

  /// The online softmax's state for a thread's two rows. The sums are each thread's own share.
  struct SoftmaxState {
    float max[2];
    float sum[2];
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

  INGOT_DEVICE void produce(const Descriptor& queries, const Descriptor& keys,
                            const Descriptor& values) const {
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count_; number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      const int key_head = tile.head / problem_.heads_per_key_head;
      // Keys run one step ahead of values, as the consumers use them.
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
          PvGemm::load(values_at(value_pipeline.stage), full()[stages + value_pipeline.stage], values,
                       (step - 1) * Config::keys, key_head, tile.batch);
          value_pipeline.advance();
        }
      }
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

  static INGOT_DEVICE void start_qk(float (&scores)[score_count], int warpgroup, int stage) {
    const u64 queries = wgmma_descriptor<128>(queries_at() + warpgroup * 64 * 128);
    const u64 keys = wgmma_descriptor<128>(keys_at(stage));
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < Config::qk_steps; ++i) {
      QkWgmma::run(scores, queries + (i / 4 * query_panel_bytes + i % 4 * 32) / 16,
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

  /// Masks the scores, and gives the maximum that each row has had, theirs included.
  INGOT_DEVICE void find_row_max(float (&scores)[score_count], const SoftmaxState& rows, float (&new_max)[2],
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
    for (int r = 0; r < 2; ++r) new_max[r] = fmaxf(rows.max[r], fmaxf(chains[2 * r], chains[2 * r + 1]));
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i)
      new_max[i % 2] = fmaxf(new_max[i % 2], shuffle_xor(new_max[i % 2], 1 + i / 2));
  }

  /// Turns scores into weights, and gives the factors that rescale the earlier O.
  INGOT_DEVICE void exponentiate(float (&scores)[score_count], SoftmaxState& rows, const float (&new_max)[2],
                                 float (&rescale)[2]) const {
    // Without a mask the scale, which is positive, joins the exponent's factor. A mask may hold the lowest
    // float, which must not be multiplied before the subtraction.
    const float factor = masked ? log2_e : problem_.scale * log2_e;
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float base = new_max[r] == -infinity ? 0.0F : new_max[r];
      rescale[r] = quick_exp2((rows.max[r] - base) * factor);
      rows.max[r] = new_max[r];
      const float offset = masked ? PvGemm::weight_exponent : fmaf(-base, factor, PvGemm::weight_exponent);
      float row_sum = rows.sum[r] * rescale[r];
      INGOT_UNROLL
      for (int i = 0; i < score_count / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = quick_exp2(fmaf(masked ? score - base : score, factor, offset));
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
      const auto divided = [is_zero = gives_zeros<Config>(row_sum), factor = quick_reciprocal(row_sum)](
                               float value) { return is_zero ? 0.0F : value * factor; };
      pv.store(problem_, tile.batch, tile.head, query + 8 * r, r, divided, query + 8 * r < problem_.queries);
    }
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    if (warpgroup == consumers - 1) pingpong_arrive(warpgroup);
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count_; number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      if (tile.is_half && warpgroup > 0) break;
      const int query = tile.first_query + wave_id() * 16 + lane_id() / 4;
      SoftmaxState rows = {{-infinity, -infinity}, {0, 0}};
      float new_max[2];
      float rescale[2];
      float scores[score_count];
      PvGemm pv;

      const auto take_scores = [&](int step) {
        pin(scores);
        release(key_pipeline.stage, tile);
        key_pipeline.advance();
        if (step + 1 == tile.steps) release(query_buffer, tile);
        find_row_max(scores, rows, new_max, tile, query, step);
        // Waiting here also keeps the assembler from lifting the wait for P V above that search.
        pin(new_max);
        if (step + 1 < tile.steps) full()[key_pipeline.stage].wait(key_pipeline.parity);
      };
      const auto take_weights = [&] {
        exponentiate(scores, rows, new_max, rescale);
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

      full()[query_buffer].wait(parity);
      full()[key_pipeline.stage].wait(key_pipeline.parity);
      start_qk(scores, warpgroup, key_pipeline.stage);
      wgmma_wait<0>();
      take_scores(0);
      take_weights();
      INGOT_NO_UNROLL
      for (int step = 1; step < tile.steps; ++step) {
        if (!tile.is_half) pingpong_wait(warpgroup);
        start_qk(scores, warpgroup, key_pipeline.stage);
        start_pv();
        if (!tile.is_half) pingpong_arrive(warpgroup);
        wgmma_wait<1>();
        take_scores(step);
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
