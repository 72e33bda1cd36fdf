// Flash attention of float32 on Hopper, by 3xTF32: a persistent, warp-specialised kernel with an online
// softmax.
//
// Both products are chains of the runs of kernels/hopper_tf32x3.cuh, whose B tiles pass through one software
// pipeline: for each step of keys, K in panels of 32 columns, and then V in panels of 32 keys. A wgmma of
// tf32 takes only K-major operands, so V has been transposed. Each consumer warpgroup takes 64 queries, and
// one splits, adds and takes exponentials while another has the tensor cores.
//
// Config gives: warpgroups, keys (in a step), stages, key_panels, v_dim; producer_registers,
// consumer_registers; and what kernels/hopper_attention_scores.cuh reads.
#pragma once

#include "kernels/hopper_attention_scores.cuh"
#include "kernels/hopper_tf32x3.cuh"

template <class Config>
struct FloatAttentionProblem {
  int batches;
  int heads;
  int heads_per_key_head;
  int queries;
  int keys;
  int value_dim;
  int causal_offset;
  float scale;
  float* output;
  /// For batch, head and query.
  long long output_strides[3];
  ScoreOperands<Config> scores;
};

template <class Config, class QkWgmma, class PvWgmma>
class FloatAttention {
 public:
  INGOT_DEVICE explicit FloatAttention(const FloatAttentionProblem<Config>& problem)
      : problem_(problem), query_tiles_((problem.queries - 1) / tile_queries + 1) {}

  INGOT_DEVICE void run(const Descriptor& queries, const Descriptor& keys, const Descriptor& values) {
    pdl_launch_dependents();
    const int warpgroup = warpgroup_id();
    if (thread_id() <= stages) {
      full()[thread_id()].initialize(1);
      empty()[thread_id()].initialize(4 * consumers);
      if (thread_id() < stages) notice(thread_id()).initialize();
    }
    publish_mbarriers<false>();
    pdl_wait();
    skips_ = problem_.scores.may_skip();

    if (warpgroup == consumers) {
      setmaxnreg_dec<Config::producer_registers>();
      const int warp = shuffle(wave_id(), 0) % 4;
      if (warp == 0 && is_elected()) produce(queries, keys, values);
      if (warp > 0) split_operands(warp - 1);
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  static constexpr int consumers = Config::warpgroups;
  static constexpr int stages = Config::stages;
  static constexpr int tile_queries = 64 * consumers;
  static constexpr int row_bytes = 128;
  static constexpr int panel_size = row_bytes / 4;
  static constexpr int value_panels = Config::keys / panel_size;
  static constexpr int score_count = Config::keys / 2;
  static constexpr int output_count = Config::v_dim / 2;
  static constexpr float log2_e = 1.4426950408889634F;
  using Keys = TileOfB<Config::keys, row_bytes>;
  using Values = TileOfB<Config::v_dim, row_bytes>;

  // Shared memory holds the queries, the stages, and then the mbarriers, of which the last pair is the
  // queries'.
  static constexpr int query_panel_bytes = tile_queries * row_bytes;
  static constexpr int stage_bytes = 2 * larger(Keys::plane_bytes, Values::plane_bytes);
  static INGOT_DEVICE int stage_offset(int stage) {
    return Config::key_panels * query_panel_bytes + stage * stage_bytes;
  }
  static INGOT_DEVICE u32 at(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE Mbarrier full() { return {at(stage_offset(stages))}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[stages + 1]; }
  static INGOT_DEVICE SplitNotice notice(int stage) {
    return {stage_offset(stages) + 16 * (stages + 1 + stage)};
  }

  struct Tile {
    int batch;
    int head;
    int first_query;
    /// One past the last key to take; at least 1.
    int end;
  };

  INGOT_DEVICE int tile_count() const { return problem_.batches * problem_.heads * query_tiles_; }

  INGOT_DEVICE Tile tile_at(u32 number) const {
    // Under a causal mask the longest tiles go first. Otherwise a head's tiles run together and share its
    // keys in L2.
    const u32 heads = problem_.batches * problem_.heads;
    const u32 head = Config::causal ? number % heads : number / query_tiles_;
    const int first_query =
        tile_queries * (Config::causal ? query_tiles_ - 1 - number / heads : number % query_tiles_);
    const int seen =
        Config::causal && skips_ ? first_query + tile_queries + problem_.causal_offset : problem_.keys;
    return {static_cast<int>(head / problem_.heads), static_cast<int>(head % problem_.heads), first_query,
            larger(smaller(seen, problem_.keys), 1)};
  }

  INGOT_DEVICE BlockRows blocks_of(const Tile& tile) const {
    const int last_query = smaller(tile.first_query + tile_queries, problem_.queries) - 1;
    return problem_.scores.block_rows(tile.batch, tile.first_query, last_query);
  }

  /// The first step from `key` on that the block map does not hide. Every warp takes the first in any case.
  INGOT_DEVICE int next_step(const Tile& tile, int key) const {
    return Config::has_block_map && skips_ ? blocks_of(tile).next_live(key, tile.end) : key;
  }

  INGOT_DEVICE void produce(const Descriptor& queries, const Descriptor& keys,
                            const Descriptor& values) const {
    PipelineState<stages> pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count(); number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      const int key_head = tile.head / problem_.heads_per_key_head;
      const auto load = [&](const Descriptor& map, int bytes, int x, int y) {
        empty()[pipeline.stage].wait(pipeline.parity ^ 1);
        full()[pipeline.stage].arrive_expecting(bytes);
        tma_load(at(stage_offset(pipeline.stage)), full()[pipeline.stage], map, x, y, key_head, tile.batch);
        pipeline.advance();
      };
      empty()[stages].wait(parity ^ 1);
      full()[stages].arrive_expecting(Config::key_panels * query_panel_bytes);
      INGOT_NO_UNROLL
      for (int panel = 0; panel < Config::key_panels; ++panel) {
        tma_load(at(panel * query_panel_bytes), full()[stages], queries, panel * panel_size, tile.first_query,
                 tile.head, tile.batch);
      }
      INGOT_NO_UNROLL
      for (int key = 0; key < tile.end; key = next_step(tile, key + Config::keys)) {
        INGOT_NO_UNROLL
        for (int panel = 0; panel < Config::key_panels; ++panel)
          load(keys, Keys::plane_bytes, panel * panel_size, key);
        INGOT_NO_UNROLL
        for (int panel = 0; panel < value_panels; ++panel)
          load(values, Values::plane_bytes, key + panel * panel_size, 0);
      }
    }
  }

  INGOT_DEVICE void split_operands(int warp) const {
    PipelineState<stages> pipeline;
    for (int number = block_id(); number < tile_count(); number += block_count()) {
      const Tile tile = tile_at(number);
      INGOT_NO_UNROLL
      for (int key = 0; key < tile.end; key = next_step(tile, key + Config::keys)) {
        INGOT_NO_UNROLL
        for (int panel = 0; panel < Config::key_panels + value_panels; ++panel, pipeline.advance()) {
          const int offset = stage_offset(pipeline.stage);
          full()[pipeline.stage].wait(pipeline.parity);
          notice(pipeline.stage)
              .post(warp, panel < Config::key_panels ? Keys(offset).split(warp)
                                                     : Values(offset).template split<true>(warp));
        }
      }
    }
  }

  static INGOT_DEVICE void release(int buffer) {
    sync_wave();
    if (lane_id() == 0) empty()[buffer].arrive();
  }

  static INGOT_DEVICE void add_scores(float (&scores)[score_count], PipelineState<stages>& pipeline,
                                      int warpgroup) {
    INGOT_NO_UNROLL
    for (int panel = 0; panel < Config::key_panels; ++panel, pipeline.advance()) {
      const TileOfA<row_bytes> queries{panel * query_panel_bytes + warpgroup * 64 * row_bytes};
      auto a = queries.split();
      const bool has_huge = notice(pipeline.stage).wait(pipeline.parity);
      Keys(stage_offset(pipeline.stage)).template add_product<QkWgmma>(scores, a, has_huge, queries);
      release(pipeline.stage);
    }
  }

  static INGOT_DEVICE void add_values(float (&output)[output_count], const float (&weights)[score_count],
                                      PipelineState<stages>& pipeline) {
    INGOT_UNROLL
    for (int panel = 0; panel < value_panels; ++panel, pipeline.advance()) {
      const float* own = weights + panel * panel_size / 2;
      SplitA<row_bytes / 32> a;
      INGOT_UNROLL
      for (int i = 0; i < panel_size / 2; ++i) a.set(i / 4, i % 4, own[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]);
      const auto weight = [own](int r, int k) {
        float value = 0;
        INGOT_UNROLL
        for (int j = 0; j < panel_size / 4; ++j) {
          const float candidate = shuffle(own[j / 2 * 4 + 2 * r + j % 2], lane_id() / 4 * 4 + k % 4);
          if (k / 4 == j) value = candidate;
        }
        return value;
      };
      const bool has_huge = notice(pipeline.stage).wait(pipeline.parity);
      Values(stage_offset(pipeline.stage)).template add_product<PvWgmma>(output, a, has_huge, weight);
      release(pipeline.stage);
    }
  }

  /// Scales the scores, and hides those past the last key or the causal rule's diagonal.
  INGOT_DEVICE void finish_scores(float (&scores)[score_count], float unit, int query, int key) const {
    const int own = key + lane_id() % 4 * 2;
    INGOT_UNROLL
    for (int i = 0; i < score_count; ++i) {
      scores[i] = __fmul_rn(scores[i], unit);
      if (Config::causal && key_of_score(i) - i / 2 % 2 * 8 > query + problem_.causal_offset - own)
        scores[i] = future_score<Config>(scores[i]);
    }
    if (problem_.keys - key >= Config::keys) return;
    INGOT_UNROLL
    for (int i = 0; i < score_count; ++i) {
      if (key_of_score(i) >= problem_.keys - own) scores[i] = -infinity;
    }
  }

  /// The online softmax of one of a thread's two rows. The sum is the thread's own share.
  struct Row {
    float max = -infinity;
    float sum = 0;

    /// Turns row r of the scores into weights, and rescales what came before.
    INGOT_DEVICE void take(float (&scores)[score_count], float (&output)[output_count], int r) {
      float chains[2] = {max, max};
      INGOT_UNROLL
      for (int i = 0; i < score_count / 2; ++i)
        chains[i % 2] = fmaxf(chains[i % 2], scores[i / 2 * 4 + 2 * r + i % 2]);
      float new_max = fmaxf(chains[0], chains[1]);
      new_max = fmaxf(new_max, shuffle_xor(new_max, 1));
      new_max = fmaxf(new_max, shuffle_xor(new_max, 2));
      const float base = new_max == -infinity ? 0.0F : new_max;
      const float rescale = quick_exp2((max - base) * log2_e);
      max = new_max;
      float added = 0;
      INGOT_UNROLL
      for (int i = 0; i < score_count / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * r + i % 2];
        score = quick_exp2((score - base) * log2_e);
        added += score;
      }
      sum = fmaf(sum, rescale, added);
      INGOT_UNROLL
      for (int i = 0; i < output_count / 2; ++i) output[i / 2 * 4 + 2 * r + i % 2] *= rescale;
    }
  };

  INGOT_DEVICE void store(const float (&output)[output_count], const Row& row, const Tile& tile, int query,
                          int r) const {
    float sum = row.sum + shuffle_xor(row.sum, 1);
    sum += shuffle_xor(sum, 2);
    if constexpr (Config::has_sinks)
      sum += expf(
          sink_exponent(decode(problem_.scores.sinks[tile.head * problem_.scores.sink_stride]), row.max));
    const bool is_zero = gives_zeros<Config>(sum);
    const float factor = __frcp_rn(sum);
    const long long* strides = problem_.output_strides;
    float* first = problem_.output + tile.batch * strides[0] + tile.head * strides[1] + query * strides[2];
    INGOT_UNROLL
    for (int group = 0; group < output_count / 4; ++group) {
      const int column = 8 * group + lane_id() % 4 * 2;
      const float* own = output + 4 * group + 2 * r;
      const float pair[2] = {is_zero ? 0.0F : own[0] * factor, is_zero ? 0.0F : own[1] * factor};
      if (query < problem_.queries && column < problem_.value_dim)
        store_vector(first + column, encode_vector<float, 2>(pair));
    }
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    PipelineState<stages> pipeline;
    int parity = 0;
    for (int number = block_id(); number < tile_count(); number += block_count(), parity ^= 1) {
      const Tile tile = tile_at(number);
      const int query = tile.first_query + wave_id() * 16 + lane_id() / 4;
      ScoreChanges<Config> changes(problem_.scores, problem_.scale, tile.batch, tile.head, query,
                                   problem_.queries);
      Row rows[2];
      float output[output_count] = {};
      full()[stages].wait(parity);
      INGOT_NO_UNROLL
      for (int key = 0; key < tile.end;) {
        const int next = shuffle(next_step(tile, key + Config::keys), 0);
        KeyStep step = {key, next >= tile.end, Config::masked};
        if constexpr (Config::has_block_map)
          step.is_masked = blocks_of(tile).template changes<Config::keys>(key);
        changes.fetch(step);
        float scores[score_count] = {};
        add_scores(scores, pipeline, warpgroup);
        if (step.is_last) release(stages);
        finish_scores(scores, changes.apply(scores, step, 0), query, key);
        rows[0].take(scores, output, 0);
        rows[1].take(scores, output, 1);
        add_values(output, scores, pipeline);
        key = next;
      }
      store(output, rows[0], tile, query, 0);
      store(output, rows[1], tile, query + 8, 1);
    }
  }

  const FloatAttentionProblem<Config> problem_;
  const int query_tiles_;
  bool skips_;
};
