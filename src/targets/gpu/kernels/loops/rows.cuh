// Fused row reductions, such as softmax and layer norm. A team of threads shares a tile of rows, which it
// walks chunk by chunk: once for each pass of reductions, and once more to store. A team reduces by shuffles,
// and through shared memory if it spans waves. codegen/loop_source.h describes `Loop`, which also has
//
//     threads           in a block
//     team              threads to a tile of rows
//     team_is_adjacent  whether neighbouring threads take neighbouring chunks, or else neighbouring rows
//     unroll            chunks that a thread loads at once
//     held              whether those are all its chunks, which then stay in registers
//     parts             blocks that share a tile of rows
//
// With several parts there is a launch for each pass, numbered by `stage(args)`, and one to store. They pass
// their totals on through `partials(args)`.
#pragma once

#include "kernels/loops/points.cuh"

namespace loops {

/// One reduction's running values for the `n` rows of a tile.
template <class T, class Combine, int n>
struct Total {
  using Type = T;
  static constexpr int rows = n;

  T values[n];

  INGOT_DEVICE void add(int row, T value) { values[row] = Combine::of(values[row], value); }
  INGOT_DEVICE void clear() {
    INGOT_UNROLL
    for (int row = 0; row < n; ++row) values[row] = Combine::template identity<T>();
  }
};

template <class Loop>
class RowTeam {
 public:
  using Index = typename Loop::Index;

  INGOT_DEVICE explicit RowTeam(const Arguments& args)
      : RowTeam(args, static_cast<Index>(block_id()) * teams + own_team(), Loop::row_count(args)) {}

  /// For the tile of rows with this number. One that is at or past `end` repeats the last, and stores
  /// nothing.
  INGOT_DEVICE RowTeam(const Arguments& args, Index number, Index end)
      : args_(args),
        member_(Loop::team_is_adjacent ? thread() % Loop::team : thread() / teams),
        team_(own_team()),
        number_(number),
        end_(end),
        row_(Loop::row(args, smaller<Index>(number, end - 1))) {}

  INGOT_DEVICE void run() {
    if constexpr (Loop::held) load_constants(member_);
    pdl_wait();
    if constexpr (Loop::held) load(member_);
    run_from<0>();
  }

 private:
  static constexpr int teams = Loop::threads / Loop::team;
  /// From one of a thread's chunks to its next.
  static constexpr int stride = Loop::team * Loop::parts;

  static INGOT_DEVICE unsigned thread() { return static_cast<unsigned>(thread_id()) % Loop::threads; }
  static INGOT_DEVICE int own_team() {
    return Loop::team_is_adjacent ? thread() / Loop::team : thread() % teams;
  }
  INGOT_DEVICE bool has_rows() const { return number_ < end_; }
  /// Threads past the end load the last chunk again, which needs no branch.
  INGOT_DEVICE Index clamped(Index chunk) const {
    return smaller<Index>(chunk, Loop::chunk_count(args_) - 1);
  }

  INGOT_DEVICE void load_constants(Index first) {
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i)
      Loop::load_constants(args_, row_, clamped(first + i * stride), inputs_[i]);
  }

  INGOT_DEVICE void load(Index first) {
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) Loop::load(args_, row_, clamped(first + i * stride), inputs_[i]);
  }

  template <int pass>
  INGOT_DEVICE void use_loaded(Index first) {
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) {
      const Index chunk = first + i * stride;
      if (chunk >= Loop::chunk_count(args_)) continue;
      if constexpr (pass < Loop::passes) {
        Loop::template accumulate<pass>(args_, row_, chunk, inputs_[i], totals_);
      } else {
        Loop::store(args_, row_, chunk, inputs_[i], totals_);
      }
    }
  }

  template <int pass>
  INGOT_DEVICE void walk() {
    if constexpr (Loop::held) {
      use_loaded<pass>(member_);
    } else {
      INGOT_NO_UNROLL
      for (Index first = block_id(1) * Loop::team + member_; first < Loop::chunk_count(args_);
           first += stride * Loop::unroll) {
        load_constants(first);
        load(first);
        use_loaded<pass>(first);
      }
    }
  }

  template <int pass>
  INGOT_DEVICE void run_from() {
    if constexpr (pass == Loop::passes) {
      if (has_rows()) store();
    } else {
      Loop::template each_total<pass>(totals_, [](auto& total, int) { total.clear(); });
      const bool was_done = Loop::parts > 1 && Loop::stage(args_) > pass;
      if (was_done) {
        Loop::template each_total<pass>(totals_,
                                        [this](auto& total, int slot) { add_partials(total, slot); });
      } else {
        walk<pass>();
      }
      Loop::template each_total<pass>(totals_, [this](auto& total, int slot) { share(total, slot); });
      if (Loop::parts > 1 && !was_done) {
        Loop::template each_total<pass>(totals_,
                                        [this](auto& total, int slot) { save_partial(total, slot); });
        return;
      }
      run_from<pass + 1>();
    }
  }

  INGOT_DEVICE void store() {
    if constexpr (Loop::stores_points) walk<Loop::passes>();
    if (!Loop::stores_rows || member_ != 0 || block_id(1) != 0) return;
    if constexpr (!Loop::held) {
      Loop::load_constants(args_, row_, 0, inputs_[0]);
      Loop::load(args_, row_, 0, inputs_[0]);
    }
    Loop::store_rows(args_, row_, 0, inputs_[0], totals_);
  }

  /// Gives every member the total of the whole team.
  template <class Total>
  INGOT_DEVICE void share(Total& total, int slot) const {
    // Members that are in one wave lie `gap` lanes apart, within `span` lanes.
    constexpr int gap = Loop::team_is_adjacent ? 1 : teams;
    constexpr int span = gap * Loop::team < wave_size ? gap * Loop::team : wave_size;
    constexpr int in_wave = gap < span ? span / gap : 1;
    constexpr int waves = Loop::team / in_wave;
    INGOT_UNROLL
    for (int mask = gap; mask < span; mask *= 2) {
      INGOT_UNROLL
      for (int row = 0; row < Total::rows; ++row) total.add(row, shuffle_xor(total.values[row], mask));
    }
    if constexpr (waves > 1) {
      // Reductions alternate between two areas, so that one barrier each keeps them apart.
      constexpr int area = Total::rows * waves * teams;
      auto* values = reinterpret_cast<typename Total::Type*>(shared_memory() + slot % 2 * area * sizeof(u64));
      INGOT_UNROLL
      for (int row = 0; row < Total::rows; ++row) {
        if (member_ % in_wave == 0)
          values[(row * waves + member_ / in_wave) * teams + team_] = total.values[row];
      }
      sync_block();
      total.clear();
      INGOT_UNROLL
      for (int i = 0; i < Total::rows * waves; ++i) total.add(i / waves, values[i * teams + team_]);
    }
  }

  template <class Total>
  INGOT_DEVICE typename Total::Type& partial(int slot, int row, int part) const {
    const long long rows = Loop::row_count(args_);
    const long long line = (slot * rows + smaller<long long>(number_, rows - 1)) * Total::rows + row;
    return *reinterpret_cast<typename Total::Type*>(Loop::partials(args_) + line * Loop::parts + part);
  }

  template <class Total>
  INGOT_DEVICE void save_partial(const Total& total, int slot) const {
    if (member_ != 0 || !has_rows()) return;
    INGOT_UNROLL
    for (int row = 0; row < Total::rows; ++row) partial<Total>(slot, row, block_id(1)) = total.values[row];
  }

  template <class Total>
  INGOT_DEVICE void add_partials(Total& total, int slot) const {
    for (int part = member_; part < Loop::parts; part += Loop::team) {
      INGOT_UNROLL
      for (int row = 0; row < Total::rows; ++row) total.add(row, partial<Total>(slot, row, part));
    }
  }

  const Arguments& args_;
  const int member_;
  const int team_;
  const Index number_;
  const Index end_;
  const typename Loop::Row row_;
  typename Loop::Inputs inputs_[Loop::unroll];
  typename Loop::Totals totals_;
};

template <class Loop>
INGOT_DEVICE void run_rows(const Arguments& args) {
  pdl_launch_dependents();
  RowTeam<Loop>(args).run();
}

}  // namespace loops
