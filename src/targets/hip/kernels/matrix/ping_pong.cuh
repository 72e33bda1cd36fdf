// The tiled GEMM's mainloop for eight waves in ping-pong, on CDNA. Each SIMD has a wave from each of two
// teams. The second team runs one barrier behind the first, so that while one wave of a SIMD does nothing but
// multiply, the other reads its next fragments and starts the block's next loads.
//
// A stage is refilled in the first reading turn after both teams have read it, and is waited for in the last
// one before either reads it again.
#pragma once

#include "kernels/matrix/direct_tile.cuh"

namespace amd {

/// A SIMD prefers the wave with the higher priority when both could issue.
template <int priority>
INGOT_DEVICE void set_priority() {
#if defined(__HIP__)
  __builtin_amdgcn_s_setprio(priority);
#endif
}

INGOT_DEVICE void change_turns() {
  keep_order();
  sync_tiles();
  keep_order();
}

/// The arguments are those of `mainloop`.
template <int stages, int steps, class Mma, class LoaderA, class LoaderB>
INGOT_DEVICE void ping_pong(Mma& mma, LoaderA& a, LoaderB& b, int start_a, int start_b, int k_tiles_left) {
  static_assert(stages >= 2);
  constexpr int tile_b = Mma::FragmentA::tile_bytes;
  constexpr int last_stage = (stages - 1) * (tile_b + Mma::FragmentB::tile_bytes);
  constexpr int stage_bytes = last_stage / (stages - 1);
  auto next_a = fetch_tile(a);
  auto next_b = fetch_tile(b);
  const auto refill = [&](int stage) {
    next_a.store(stage);
    next_b.store(stage + tile_b);
    a.advance();
    b.advance();
    next_a = fetch_tile(a);
    next_b = fetch_tile(b);
  };
  const auto await_oldest_stage = [&] {
    if constexpr (Mma::is_direct)
      wait_for_direct_loads<(stages - 2) *
                            (decltype(next_a)::direct_loads + decltype(next_b)::direct_loads)>();
  };

  INGOT_UNROLL
  for (int stage = 0; stage < last_stage; stage += stage_bytes) refill(stage);
  await_oldest_stage();
  change_turns();
  // Waves go to the four SIMDs in turn.
  const bool is_behind = wave_id() >= 4;
  if (is_behind) change_turns();
  int reading = 0;
  int writing = last_stage;
  INGOT_NO_UNROLL
  do {
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) {
      typename Mma::FragmentA left;
      typename Mma::FragmentB right;
      if (step == 0) refill(writing);
      left.load(reading, start_a, step * Mma::step);
      right.load(reading + tile_b, start_b, step * Mma::step);
      if (step == steps - 1) await_oldest_stage();
      change_turns();
      set_priority<1>();
      mma.add(left, right);
      keep_order();
      set_priority<0>();
      change_turns();
    }
    writing = reading;
    reading = reading == last_stage ? 0 : reading + stage_bytes;
  } while (--k_tiles_left > 0);
  // The last stages' zeros must not land among the results.
  if constexpr (Mma::is_direct) wait_for_direct_loads<0>();
  if (!is_behind) change_turns();
}

}  // namespace amd
