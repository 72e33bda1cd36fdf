// Applies updates to rows. Each element of a row has one owner among the threads, which applies all its
// updates in their order, so nothing is atomic.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

/// In place of a way of combining.
struct Replace {};

/// `Scatter` is written by loops/scatter.cpp. If it is `sorted`, its `targets` have been sorted stably, and
/// `order` says which update each came from. Otherwise they are few enough to search.
template <class Scatter>
class Scatterer {
 public:
  static INGOT_DEVICE void run(const Arguments& args) {
    allow_later_kernels();
    wait_for_earlier_kernels();
    const i64 number = static_cast<i64>(block_id()) * Scatter::threads + thread_id();
    const i64 vectors = Scatter::columns(args) / width;
    const i64 place = number / vectors;
    const i64 column = number % vectors * width;
    if (place >= Scatter::count(args)) return;
    T* destination = Scatter::output(args) + Scatter::targets(args)[place] * Scatter::columns(args) + column;
    if constexpr (is_same<Combine, Replace>) {
      if (next_alike(args, place, 1) < 0) store_vector(destination, update(args, place, column));
    } else if (next_alike(args, place, -1) < 0) {
      Value<T> values[width];
      decode_vector(load_vector<width>(destination), values);
      for (i64 next = place; next >= 0; next = next_alike(args, next, 1)) {
        const Vector<T, width> vector = update(args, next, column);
        INGOT_UNROLL
        for (int i = 0; i < width; ++i) values[i] = Combine::of(values[i], decode(vector[i]));
      }
      store_vector(destination, encode_vector<T, width>(values));
    }
  }

 private:
  using T = typename Scatter::Type;
  using Combine = typename Scatter::Combine;
  static constexpr int width = Scatter::width;

  /// The nearest place in that direction with the same target, or -1.
  static INGOT_DEVICE i64 next_alike(const Arguments& args, i64 place, int direction) {
    const i64* targets = Scatter::targets(args);
    for (i64 other = place + direction; other >= 0 && other < Scatter::count(args); other += direction) {
      if (targets[other] == targets[place]) return other;
      if (Scatter::sorted) break;
    }
    return -1;
  }

  static INGOT_DEVICE Vector<T, width> update(const Arguments& args, i64 place, i64 column) {
    if constexpr (Scatter::sorted) place = Scatter::order(args)[place];
    return load_vector<width>(Scatter::updates(args) + place * Scatter::columns(args) + column);
  }
};

}  // namespace loops
