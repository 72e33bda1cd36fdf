// Scatter, and scatter-reduce, of rows. Each element of a row has one owner among the threads, which applies
// all its updates in their order, so nothing is atomic and every run gives the same bits.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

/// In place of a way of combining.
struct Replace {};

/// `Scatter` is written by providers/loops/scatter.cpp. If it is `sorted`, its `targets` have been sorted
/// stably, and `order` says which update each came from. Otherwise they are `distinct`, or few enough to
/// search.
template <class Scatter>
class Scatterer {
 public:
  static INGOT_DEVICE void run(const Arguments& args) {
    pdl_launch_dependents();
    pdl_wait();
    run_item(args, static_cast<i64>(block_id()) * Scatter::threads + thread_id());
  }

  /// An item is one vector of one update.
  static INGOT_DEVICE void run_item(const Arguments& args, i64 number) {
    const i64 vectors = Scatter::columns(args) / width;
    const i64 place = number / vectors;
    const i64 column = number % vectors * width;
    if (place >= Scatter::count(args)) return;
    const i64 target = Scatter::targets(args)[place];
    const i64 count = Scatter::count(args);
    T* destination = Scatter::output(args) + target * Scatter::columns(args) + column;
    if constexpr (is_same<Combine, Replace>) {
      const i64 end = Scatter::sorted ? smaller(place + 2, count) : count;
      const bool is_last = Scatter::distinct ? target >= 0 : !occurs(args, target, place + 1, end);
      if constexpr (Scatter::keeps_undo_log) {
        if (column == 0) Scatter::logged_rows(args)[place] = is_last ? target : -1;
        store_vector(Scatter::replaced(args) + place * Scatter::columns(args) + column,
                     is_last ? load_vector<width>(destination) : Vector<T, width>{});
      }
      if (is_last) store_vector(destination, update(args, place, column));
    } else if (!occurs(args, target, Scatter::sorted ? larger<i64>(place - 1, 0) : 0, place)) {
      Value<T> values[width];
      decode_vector(load_vector<width>(destination), values);
      for (i64 next = place; next < count; ++next) {
        if (Scatter::targets(args)[next] != target) {
          if (Scatter::sorted) break;
          continue;
        }
        const Vector<T, width> vector = update(args, next, column);
        INGOT_UNROLL
        for (int i = 0; i < width; ++i) values[i] = Combine::of(values[i], decode(vector[i]));
      }
      store_vector(destination, encode_vector<T, width>(values));
    }
  }

  /// Asks the cache for what an item replaces. Its target may not have been written yet, which does no harm.
  static INGOT_DEVICE void prefetch_item([[maybe_unused]] const Arguments& args,
                                         [[maybe_unused]] i64 number) {
#if defined(__CUDA_ARCH__)
    const i64 vectors = Scatter::columns(args) / width;
    const i64 target = static_cast<const volatile i64*>(Scatter::targets(args))[number / vectors];
    if (target >= 0 && target < Scatter::rows(args))
      prefetch(Scatter::output(args) + target * Scatter::columns(args) + number % vectors * width);
#endif
  }

 private:
  using T = typename Scatter::Type;
  using Combine = typename Scatter::Combine;
  static constexpr int width = Scatter::width;

  /// It never stops early, so that its loads overlap.
  static INGOT_DEVICE bool occurs(const Arguments& args, i64 target, i64 begin, i64 end) {
    bool found = false;
    for (i64 place = begin; place < end; ++place) found |= Scatter::targets(args)[place] == target;
    return found;
  }

  static INGOT_DEVICE Vector<T, width> update(const Arguments& args, i64 place, i64 column) {
    if constexpr (Scatter::sorted) place = Scatter::order(args)[place];
    return load_vector<width>(Scatter::updates(args) + place * Scatter::columns(args) + column);
  }
};

}  // namespace loops
