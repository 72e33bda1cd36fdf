// Prefix scans along rows, and stream compaction. A team of threads takes one segment of a row, in rounds of
// `items_per_thread` elements to a thread. A row of several segments is reduce-then-scan: one launch finds
// their totals and a second one scans, so no block waits for another and the order of additions is fixed.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

template <class T>
struct Prefix {
  /// Of the earlier members' values, and of all.
  T before;
  T total;
};

/// Scans one value from each of `team` adjacent threads, a power of two. The whole block must call it.
template <class Combine, int team, class T>
INGOT_DEVICE Prefix<T> scan_team(T value) {
  constexpr int lanes = team < wave_size ? team : wave_size;
  Prefix<T> prefix{Combine::template identity<T>(), value};
  INGOT_UNROLL
  for (int mask = 1; mask < lanes; mask *= 2) {
    const T other = shuffle_xor(prefix.total, mask);
    if ((lane_id() & mask) != 0) prefix.before = Combine::of(other, prefix.before);
    prefix.total = Combine::of(other, prefix.total);
  }
  if constexpr (team > wave_size) {
    constexpr int waves = team / wave_size;
    T* totals = reinterpret_cast<T*>(shared_memory()) + wave_id() / waves * waves;
    if (lane_id() == 0) totals[wave_id() % waves] = prefix.total;
    sync_block();
    prefix.total = Combine::template identity<T>();
    INGOT_UNROLL
    for (int wave = 0; wave < waves; ++wave) {
      if (wave == wave_id() % waves) prefix.before = Combine::of(prefix.total, prefix.before);
      prefix.total = Combine::of(prefix.total, totals[wave]);
    }
    sync_block();
  }
  return prefix;
}

/// What op::Scan reads and writes.
template <class Scan>
struct RunningValues {
  using Type = Value<typename Scan::Type>;
  static INGOT_DEVICE Type read(const Arguments& args, i64 at) { return decode(Scan::input(args)[at]); }
  static INGOT_DEVICE void write(const Arguments& args, i64 at, Type, Type running) {
    Scan::output(args)[at] = encode<typename Scan::Type>(running);
  }
};

/// op::Compact is a running count: true elements fill the result from its start, and false ones from its end.
template <class Scan>
struct TruePositions {
  using Type = i64;
  static INGOT_DEVICE i64 read(const Arguments& args, i64 at) { return decode(Scan::input(args)[at]); }
  static INGOT_DEVICE void write(const Arguments& args, i64 at, i64 is_true, i64 count) {
    const i64 last = Scan::length(args) - 1;
    Scan::output(args)[is_true != 0 ? count - 1 : last - (at - count)] = is_true != 0 ? at : 0;
    if (at == last) *Scan::count(args) = count;
  }
};

/// `Scan` is written by providers/loops/scan.cpp.
template <class Scan, class Elements>
INGOT_DEVICE void run_scan(const Arguments& args) {
  using T = typename Elements::Type;
  using Combine = typename Scan::Combine;
  constexpr int team = Scan::team;
  constexpr int items_per_thread = Scan::items_per_thread;
  const T identity = Combine::template identity<T>();
  pdl_launch_dependents();
  pdl_wait();
  const int member = thread_id() % team;
  const i64 row = static_cast<i64>(block_id()) * (Scan::threads / team) + thread_id() / team;
  const bool has_row = row < Scan::rows(args);
  const bool only_totals = Scan::only_totals(args) != 0;
  const i64 begin = block_id(1) * Scan::segment(args);
  const i64 end = smaller(begin + Scan::segment(args), Scan::length(args));
  T* totals = reinterpret_cast<T*>(Scan::totals(args));

  T carried = identity;
  if (block_id(1) > 0 && !only_totals) {
    for (int earlier = member; has_row && earlier < block_id(1); earlier += team) {
      carried = Combine::of(carried, totals[row * block_count(1) + earlier]);
    }
    carried = scan_team<Combine, team>(carried).total;
  }
  for (i64 start = begin; start < end; start += team * items_per_thread) {
    const i64 first = start + member * items_per_thread;
    const i64 at = row * Scan::length(args) + first;
    const int count = has_row ? static_cast<int>(smaller<i64>(end - first, items_per_thread)) : 0;
    T values[items_per_thread];
    T running = identity;
    INGOT_UNROLL
    for (int i = 0; i < items_per_thread; ++i)
      values[i] = i < count ? Elements::read(args, at + i) : identity;
    INGOT_UNROLL
    for (int i = 0; i < items_per_thread; ++i) running = Combine::of(running, values[i]);
    const Prefix<T> prefix = scan_team<Combine, team>(running);
    running = Combine::of(carried, prefix.before);
    carried = Combine::of(carried, prefix.total);
    INGOT_UNROLL
    for (int i = 0; i < items_per_thread; ++i) {
      running = Combine::of(running, values[i]);
      if (i < count && !only_totals) Elements::write(args, at + i, values[i], running);
    }
  }
  if (only_totals && has_row && member == 0) totals[row * block_count(1) + block_id(1)] = carried;
}

}  // namespace loops
