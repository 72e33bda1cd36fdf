// Flash attention on Hopper for the runs of a prompt's tokens, over a paged KV cache. It takes the place of
// kernels/matrix/paged_attention.cuh, whose problem and Config it reads, and likewise leaves the tokens that
// are alone to the kernel for decoding.
//
// It is persistent and warp-specialised. A producer warpgroup finds the runs, and leaves a note of each
// beside its queries. It gathers the pages by cp.async and not by TMA, since a slot that no token sees may
// hold NaN and must arrive as zeros. An fp8 cache passes through its registers instead. Two consumer
// warpgroups take 64 rows each, and overlap their softmax with the wgmmas as in kernels/hopper_attention.cuh.
//
// Config also gives Element and value_row_bytes, for PvGemm16; the pipeline's `stages` and `query_stages`;
// and `producer_registers` and `consumer_registers`. Its qk_dim and v_dim are the same multiple of 64.
#pragma once

#include "kernels/hopper_attention_pv.cuh"
#include "kernels/hopper_attention_softmax.cuh"
#include "kernels/matrix/paged_attention.cuh"

template <class Config, class QkWgmma, class PvWgmma>
class HopperPrefill {
 public:
  INGOT_DEVICE explicit HopperPrefill(const PagedAttention<Config>& problem) : p_(problem) {}

  INGOT_DEVICE void run() const {
    pdl_launch_dependents();
    if (thread_id() == 0) {
      full().template initialize_run<query_buffer>(warpgroup_threads);
      // A note has an arrival of its own.
      full()[query_buffer].template initialize_run<Config::query_stages>(warpgroup_threads + 1);
      empty().template initialize_run<buffers>(8);
    }
    publish_mbarriers<false>();
    pdl_wait();
    if (const int warpgroup = warpgroup_id(); warpgroup == 2) {
      setmaxnreg_dec<Config::producer_registers>();
      produce();
    } else {
      setmaxnreg_inc<Config::consumer_registers>();
      consume(warpgroup);
    }
  }

 private:
  using T = typename Config::Type;
  using Cache = typename Config::Cache;
  using PvGemm = PvGemm16<Config, PvWgmma>;
  using Softmax = WarpgroupSoftmax<PvGemm, Config::keys / 2, false>;
  static constexpr int rows = 128;
  static constexpr int keys = Config::keys;
  static constexpr int stages = Config::stages;
  static constexpr int panels = Config::qk_dim / 64;
  static constexpr int query_bytes = panels * rows * 128;
  static constexpr int stage_bytes = panels * keys * 128;
  /// Whether scores can be left for the softmax to scale, by `unit`.
  static constexpr bool scales_late = OnlineSoftmax<Config>::in_base_two;
  static constexpr float unit = scales_late ? static_cast<float>(Config::scale) : 1;

  /// Tokens that continue one sequence, for one group of heads. One without tokens ends the block's work.
  struct alignas(16) Run {
    int first_token;
    int tokens;
    int first_head;
    int position;

    INGOT_DEVICE int end() const { return position + tokens; }
    /// The first step's first key.
    INGOT_DEVICE int begin() const { return first_key(position) / 16 * 16; }
  };

  // Each buffer has a pair of mbarriers, at its number: the stages of keys, of values, then of queries.
  static constexpr int query_buffer = 2 * stages;
  static constexpr int buffers = query_buffer + Config::query_stages;
  static INGOT_DEVICE int offset_of(int buffer) { return buffer * stage_bytes; }
  static INGOT_DEVICE int queries_offset(int stage) { return offset_of(query_buffer) + stage * query_bytes; }
  static INGOT_DEVICE u32 at(int offset) { return shared_address(shared_memory()) + offset; }
  static INGOT_DEVICE Mbarrier full() { return {at(queries_offset(Config::query_stages))}; }
  static INGOT_DEVICE Mbarrier empty() { return full()[buffers]; }
  static INGOT_DEVICE Run& note(int stage) {
    return reinterpret_cast<Run*>(shared_memory() + queries_offset(Config::query_stages) +
                                  16 * buffers)[stage];
  }

  static INGOT_DEVICE int first_key(int position) {
    return Config::window > 0 ? larger<int>(position - (Config::window - 1), 0) : 0;
  }

  // Eight producer threads take the 128 bytes that a row has in a panel, so a pass covers 16 rows.
  static INGOT_DEVICE int own_row() { return thread_id() % warpgroup_threads / 8; }
  static INGOT_DEVICE int own_element(int panel) { return 64 * panel + thread_id() % 8 * 8; }
  static INGOT_DEVICE T* own_place(int offset, int panel_rows, int panel, int pass) {
    const int row = panel * panel_rows + 16 * pass + own_row();
    return reinterpret_cast<T*>(shared_memory() + offset + 128 * row + 16 * ((thread_id() ^ own_row()) % 8));
  }

  static INGOT_DEVICE void arrive_after_copies(Mbarrier barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
  }

  /// The first token from `token` on of which `continues` says `wanted`, or else `end`.
  INGOT_DEVICE int find_token(int token, int end, bool wanted) const {
    INGOT_NO_UNROLL
    for (; token < end; token += 32) {
      const u32 found = __ballot_sync(~0U, p_.continues(token + lane_id()) == wanted);
      if (found != 0) return smaller(token + __ffs(found) - 1, end);
    }
    return end;
  }

  INGOT_DEVICE void load_queries(const Run& run, PipelineState<Config::query_stages>& pipeline) const {
    const int buffer = query_buffer + pipeline.stage;
    empty()[buffer].wait(pipeline.parity ^ 1);
    INGOT_UNROLL
    for (int pass = 0; pass < rows / 16; ++pass) {
      const int row = 16 * pass + own_row();
      const T* query =
          p_.q.at(0, run.first_head + row % Config::group, run.first_token + row / Config::group);
      INGOT_UNROLL
      for (int panel = 0; panel < panels; ++panel) {
        copy_async<16>(own_place(queries_offset(pipeline.stage), rows, panel, pass),
                       query + own_element(panel),
                       row < run.tokens * Config::group && own_element(panel) < p_.head_dim);
      }
    }
    arrive_after_copies(full()[buffer]);
    if (thread_id() % warpgroup_threads == 0) {
      note(pipeline.stage) = run;
      full()[buffer].arrive();
    }
    pipeline.advance();
  }

  /// A step's keys or values, of `width` elements each. Lane i has the page of pass i.
  INGOT_DEVICE void load_step(int buffer, int parity, const typename PagedAttention<Config>::Pages& cache,
                              int width, const Run& run, int key, int pages) const {
    const int key_head = run.first_head / (Config::group * Config::groups_per_head);
    const auto for_each_piece = [&](auto visit) {
      INGOT_UNROLL
      for (int pass = 0; pass < keys / 16; ++pass) {
        const int own = key + 16 * pass + own_row();
        const Cache* line = cache.at(shuffle(pages, pass), key_head, own & (Config::page_size - 1));
        const bool is_seen = own < run.end() && own >= first_key(run.position);
        INGOT_UNROLL
        for (int panel = 0; panel < panels; ++panel)
          visit(pass, panel, line + own_element(panel), is_seen && own_element(panel) < width);
      }
    };
    if constexpr (is_same<Cache, T>) {
      empty()[buffer].wait(parity ^ 1);
      for_each_piece([&](int pass, int panel, const T* from, bool is_read) {
        copy_async<16>(own_place(offset_of(buffer), keys, panel, pass), from, is_read);
      });
      arrive_after_copies(full()[buffer]);
    } else {
      Vector<Cache, 8> codes[keys / 16][panels];
      for_each_piece([&](int pass, int panel, const Cache* from, bool is_read) {
        codes[pass][panel] = codes_or_zeros<8>(from, is_read);
      });
      empty()[buffer].wait(parity ^ 1);
      INGOT_UNROLL
      for (int i = 0; i < keys / 16 * panels; ++i)
        store_vector(own_place(offset_of(buffer), keys, i % panels, i / panels),
                     widened<T>(codes[i / panels][i % panels]));
      fence_async_proxy();
      full()[buffer].arrive();
    }
  }

  INGOT_DEVICE void load_run(const Run& run, PipelineState<stages>& pipeline) const {
    const i64* table = p_.table + p_.sequences[run.first_token] * p_.table_columns;
    const auto pages_at = [&](int key) {
      const u32 own = smaller(key + lane_id() % (keys / 16) * 16, run.end() - 1);
      return static_cast<int>(table[own / Config::page_size]);
    };
    int pages = pages_at(run.begin());
    INGOT_NO_UNROLL
    for (int key = run.begin(); key < run.end(); key += keys, pipeline.advance()) {
      const int next = pages_at(key + keys);
      load_step(pipeline.stage, pipeline.parity, p_.k, p_.head_dim, run, key, pages);
      load_step(stages + pipeline.stage, pipeline.parity, p_.v, p_.value_dim, run, key, pages);
      pages = next;
    }
  }

  /// A prompt's last tokens take longest, so they start first, and the rounds go through the blocks forwards
  /// and backwards in turn.
  INGOT_DEVICE void produce() const {
    PipelineState<Config::query_stages> query_pipeline;
    PipelineState<stages> pipeline;
    const int last_tile = (p_.tokens - 1) / Config::tokens_per_tile;
    INGOT_NO_UNROLL
    for (int round = 0;; ++round) {
      const int number =
          round * block_count() + (round % 2 == 1 ? block_count() - 1 - block_id() : block_id());
      int token = (last_tile - p_.key_heads.divide(number)) * Config::tokens_per_tile;
      if (token < 0) break;
      const int end = smaller(token + Config::tokens_per_tile, p_.tokens);
      INGOT_NO_UNROLL
      for (int second; (second = find_token(token + 1, end, true)) < end;) {
        token = find_token(second + 1, end, false);
        const Run run = {second - 1, token - second + 1, p_.key_heads.remainder(number) * Config::group,
                         static_cast<int>(p_.positions[second - 1])};
        load_queries(run, query_pipeline);
        load_run(run, pipeline);
      }
    }
    load_queries({}, query_pipeline);
    commit_copies();
    wait_for_copies<0>();
  }

  /// The copies that have filled a buffer were not made by the proxy that wgmma reads through.
  static INGOT_DEVICE void await(int buffer, int parity) {
    full()[buffer].wait(parity);
    fence_async_proxy();
  }

  static INGOT_DEVICE void release(int buffer) {
    if (lane_id() == 0) empty()[buffer].arrive();
  }

  /// Hides the keys that a thread's two rows do not see. Rows past the run's end repeat its last token.
  static INGOT_DEVICE void finish_scores(float (&scores)[keys / 2], const Run& run, int first_row, int key) {
    if constexpr (!scales_late) {
      INGOT_UNROLL
      for (float& score : scores) score = PagedAttention<Config>::scaled(score);
    }
    if (key + keys - 1 <= run.position && key >= first_key(run.end() - 1)) return;
    const int own = key + lane_id() % 4 * 2;
    INGOT_UNROLL
    for (int i = 0; i < keys / 2; ++i) {
      const int place = i / 4 * 8 + i % 2;
      const int position =
          run.position + smaller((first_row + i / 2 % 2 * 8) / Config::group, run.tokens - 1);
      if (place > position - own || (Config::window > 0 && place < first_key(position) - own))
        scores[i] = -infinity;
    }
  }

  INGOT_DEVICE void store(const PvGemm& pv, const Softmax& softmax, const Run& run, int first_row) const {
    const struct {
      typename PvGemm::Output output;
      int value_dim;
    } results = {{p_.out.data, {0, p_.out.head_stride, p_.out.row_stride}}, p_.value_dim};
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + 8 * r;
      const int head = run.first_head + row % Config::group;
      float sum = softmax.row_sum(pv, r);
      if constexpr (Config::has_sinks) sum += softmax.weight_of_sink(p_.sinks[head], r);
      pv.store(
          results, 0, head, run.first_token + row / Config::group, 0, r,
          [factor = quick_reciprocal(sum)](float value) { return value * factor; },
          row < run.tokens * Config::group);
    }
  }

  /// Named barrier 1 + w gives warpgroup w its turn at the tensor cores.
  static INGOT_DEVICE void await_turn(int warpgroup) {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
  }
  static INGOT_DEVICE void pass_turn(int warpgroup) {
    asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory");
  }

  INGOT_DEVICE void consume(int warpgroup) const {
    if (warpgroup == 1) pass_turn(warpgroup);
    const int row = wave_id() * 16 + lane_id() / 4;
    PipelineState<stages> key_pipeline;
    PipelineState<stages> value_pipeline;
    for (PipelineState<Config::query_stages> query_pipeline;; query_pipeline.advance()) {
      await(query_buffer + query_pipeline.stage, query_pipeline.parity);
      const Run& noted = note(query_pipeline.stage);
      const Run run = {noted.first_token, shuffle(noted.tokens, 0), noted.first_head,
                       shuffle(noted.position, 0)};
      if (run.tokens == 0) break;
      Softmax softmax;
      float scores[keys / 2];
      PvGemm pv;
      int key = run.begin();

      const auto start_qk = [&] {
        const u64 a = wgmma_descriptor<128>(at(queries_offset(query_pipeline.stage) + warpgroup * 64 * 128));
        const u64 b = wgmma_descriptor<128>(at(offset_of(key_pipeline.stage)));
        wgmma_fence();
        INGOT_UNROLL
        for (int i = 0; i < 4 * panels; ++i)
          QkWgmma::run(scores, a + i / 4 * rows * 8 + i % 4 * 2, b + i / 4 * keys * 8 + i % 4 * 2, i > 0);
        wgmma_commit();
      };
      const auto take_scores = [&] {
        pin(scores);
        release(key_pipeline.stage);
        key_pipeline.advance();
        if (key + keys >= run.end()) release(query_buffer + query_pipeline.stage);
        finish_scores(scores, run, row, key);
        key += keys;
      };
      const auto start_pv = [&] { pv.start(at(offset_of(stages + value_pipeline.stage))); };
      const auto finish_pv = [&] {
        wgmma_wait<0>();
        release(stages + value_pipeline.stage);
        value_pipeline.advance();
        pv.finish();
      };
      const auto take_weights = [&] {
        softmax.weigh(scores, unit, pv);
        await(stages + value_pipeline.stage, value_pipeline.parity);
      };

      await(key_pipeline.stage, key_pipeline.parity);
      start_qk();
      wgmma_wait<0>();
      take_scores();
      take_weights();
      INGOT_NO_UNROLL
      while (key < run.end()) {
        await(key_pipeline.stage, key_pipeline.parity);
        await_turn(warpgroup);
        start_qk();
        start_pv();
        pass_turn(warpgroup);
        wgmma_wait<1>();
        take_scores();
        finish_pv();
        take_weights();
      }
      start_pv();
      finish_pv();
      store(pv, softmax, run, row);
    }
    if (warpgroup == 0) await_turn(warpgroup);
  }

  const PagedAttention<Config>& p_;
};
