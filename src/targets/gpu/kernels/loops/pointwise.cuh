// Fused elementwise loops. Memory bandwidth is the bound, so the aim is many vector loads in flight.
// Constants load before the PDL wait.
#pragma once

#include "kernels/loops/points.cuh"

namespace loops {

/// Each thread takes `Loop::repeats` tiles, and starts the loads of all before it needs the first.
/// codegen/loop_source.h describes `Loop`.
template <class Loop>
INGOT_DEVICE void run_pointwise(const Arguments& args) {
  using Index = typename Loop::Index;
  pdl_launch_dependents();
  const Index count = Loop::row_count(args);
  const Index first = static_cast<Index>(block_id()) * (Loop::threads * Loop::repeats) + thread_id();
  typename Loop::Row rows[Loop::repeats];
  typename Loop::Inputs inputs[Loop::repeats];
  INGOT_UNROLL
  for (int i = 0; i < Loop::repeats; ++i) {
    rows[i] = Loop::row(args, smaller<Index>(first + i * Loop::threads, count - 1));
    Loop::load_constants(args, rows[i], 0, inputs[i]);
  }
  pdl_wait();
  INGOT_UNROLL
  for (int i = 0; i < Loop::repeats; ++i) Loop::load(args, rows[i], 0, inputs[i]);
  INGOT_UNROLL
  for (int i = 0; i < Loop::repeats; ++i) {
    if (first + i * Loop::threads < count && rows[i].inside) Loop::store(args, rows[i], 0, inputs[i], {});
  }
}

}  // namespace loops
