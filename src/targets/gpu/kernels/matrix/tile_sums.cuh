// A block's sums on their way out: through shared memory, across a split of the depth, and into the epilogue.
#pragma once

#include "kernels/prelude.cuh"

/// A tile of sums in shared memory, as `slices` that have yet to be added. Lines are padded and runs of four
/// are permuted, so that neither a unit's stores nor an epilogue's loads meet in a bank. If `packed`, the
/// permutation does that alone, and leaves no room for `join_splits`.
template <class Sum_, int rows_, int columns_, int slices, bool packed = false>
struct SharedSums {
  using Sum = Sum_;
  static constexpr int rows = rows_;
  static constexpr int columns = columns_;
  static constexpr int pitch = packed ? columns : columns + 8;
  static constexpr int bytes = slices * rows * pitch * sizeof(Sum);

  static INGOT_DEVICE Sum* at(int slice, int row, int column) {
    const int permuted = column ^ (packed ? (row & 7) * 4 : column >> 3 & 4);
    return reinterpret_cast<Sum*>(shared_memory()) + (slice * rows + row) * pitch + permuted;
  }

  template <int n>
  static INGOT_DEVICE void write(int slice, int row, int column, const Sum* sums) {
    Vector<Sum, n> vector{};
    INGOT_UNROLL
    for (int i = 0; i < n; ++i) vector.set(i, sums[i]);
    store_vector(at(slice, row, column), vector);
  }

  template <class Unit>
  static INGOT_DEVICE void write_wave(Unit& unit, int slice, int first_row, int first_column) {
    INGOT_UNROLL
    for (int j = 0; j < Unit::lane_columns; j += Unit::run) {
      INGOT_UNROLL
      for (int i = 0; i < Unit::lane_rows; ++i) {
        Sum run[Unit::run];
        INGOT_UNROLL
        for (int e = 0; e < Unit::run; ++e) run[e] = unit.at(i, j + e);
        write<Unit::run>(slice, first_row + Unit::row(i), first_column + Unit::column(j), run);
      }
    }
  }

  /// Adds up `n` adjacent columns of the slices.
  template <int n>
  static INGOT_DEVICE void read(int row, int column, Sum* sums) {
    constexpr int width = n < 4 ? n : 4;
    INGOT_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      INGOT_UNROLL
      for (int first = 0; first < n; first += width) {
        const auto vector = load_vector<width>(at(slice, row, column + first));
        INGOT_UNROLL
        for (int i = 0; i < width; ++i)
          sums[first + i] = slice == 0 ? vector[i] : add(sums[first + i], vector[i]);
      }
    }
  }

  /// Makes `read` give these four sums.
  static INGOT_DEVICE void replace(int row, int column, const Sum* sums) {
    const Sum zeros[4] = {};
    INGOT_UNROLL
    for (int slice = 0; slice < slices; ++slice) write<4>(slice, row, column, slice == 0 ? sums : zeros);
  }

  /// Integers wrap.
  static INGOT_DEVICE Sum add(Sum a, Sum b) {
    using Wrapping = Choose<is_same<Sum, int>, unsigned, Sum>;
    return static_cast<Sum>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  }
};

/// Adds one to a counter that wraps to zero at `limit`, and returns the old value. Whoever sees the new value
/// also sees what the block stored before.
INGOT_DEVICE int count_in(int* counter, int limit) {
#if defined(__CUDA_ARCH__)
  int old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(limit - 1)
               : "memory");
#else
  fence_device();
  const int old = atomic_add(counter, 1);
  if (old == limit - 1) *counter = 0;
  fence_device();
#endif
  return old;
}

/// True in the last of `expected` blocks to get here. `flag` is a word of shared memory.
INGOT_DEVICE bool arrives_last(int* counter, int expected, int* flag) {
  sync_block();
  if (thread_id() == 0) *flag = count_in(counter, expected) == expected - 1;
  sync_block();
  return *flag != 0;
}

/// Joins the sums of the `splits` blocks that share a tile, through the tile's `partials`. The last block to
/// arrive adds them, always in the same order, and is the only one to get true.
template <class Sums, int threads>
INGOT_DEVICE bool join_splits(typename Sums::Sum* partials, int* counter, int split, int splits, int rows) {
  using Sum = typename Sums::Sum;
  constexpr int elements = Sums::rows * Sums::columns;
  constexpr int items = (elements / 4 + threads - 1) / threads;
  const int used = rows * Sums::columns;

  INGOT_NO_UNROLL
  for (unsigned start = thread_id() * 4; start < used; start += threads * 4) {
    Sum sums[4];
    Sums::template read<4>(start / Sums::columns, start % Sums::columns, sums);
    store_vector(partials + split * elements + start, encode_vector<Sum, 4>(sums));
  }
  // The first line's padding is free.
  int* flag = reinterpret_cast<int*>(reinterpret_cast<Sum*>(shared_memory()) + Sums::columns);
  if (!arrives_last(counter, splits, flag)) return false;

  // Each turn has enough loads in flight to hide their latency.
  constexpr int turn_items = items < 4 ? items : 4;
  constexpr int turn_splits = items < 4 ? 8 : 4;
  INGOT_NO_UNROLL
  for (int start = thread_id() * 4; start < used; start += turn_items * threads * 4) {
    Sum totals[turn_items][4] = {};
    INGOT_NO_UNROLL
    for (int first = 0; first < splits; first += turn_splits) {
      Vector<Sum, 4> loaded[turn_splits * turn_items] = {};
      INGOT_UNROLL
      for (int i = 0; i < turn_splits * turn_items; ++i) {
        const int from = first + i / turn_items;
        const int at = smaller(start + i % turn_items * threads * 4, used - 4);
        if (from < splits) loaded[i] = load_vector<4>(partials + from * elements + at);
      }
      INGOT_UNROLL
      for (int i = 0; i < turn_splits * turn_items * 4; ++i) {
        Sum& total = totals[i / 4 % turn_items][i % 4];
        total = Sums::add(total, loaded[i / 4][i % 4]);
      }
    }
    INGOT_UNROLL
    for (int i = 0; i < turn_items; ++i) {
      const unsigned at = start + i * threads * 4;
      if (at < used) Sums::replace(at / Sums::columns, at % Sums::columns, totals[i]);
    }
  }
  sync_block();
  return true;
}

/// Where a tile's results go.
template <class Index>
struct ResultRange {
  int batch;
  Index first_row;
  Index first_column;
  int rows;
  int columns;
};

/// Runs a generated Epilogue over a tile. An item is one call's adjacent columns, and neighbouring threads
/// take neighbouring items. An item outside the results repeats one at their edge and stores the same values
/// again: without branches, the items of a group overlap their latencies.
template <class Epilogue, class Sums, int threads, class Index>
class TileEpilogue {
 public:
  INGOT_DEVICE TileEpilogue(const Arguments& args, const ResultRange<Index>& range)
      : args_(args), range_(range) {}

  /// Starts the first loads. Call it once, as long before `finish` as registers allow.
  INGOT_DEVICE void begin() {
    if constexpr (keeps_columns) columns_ = Epilogue::columns(args_, range_.first_column + column(0));
    fetch(0);
  }

  INGOT_DEVICE void finish() {
    if (thread_id() >= range_.rows * per_row) return;
    INGOT_NO_UNROLL
    for (int first = 0;; first += group) {
      Fetched now[group];
      typename Sums::Sum sums[group][width];
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        now[i] = fetched_[i];
        Sums::template read<width>(row(first + i), column(first + i), sums[i]);
      }
      const bool is_last = group == items || (first + group) * threads >= range_.rows * per_row;
      if (!is_last) fetch(first + group);
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) store(first + i, now[i], sums[i]);
      if (is_last) return;
    }
  }

 private:
  static constexpr int width = Epilogue::width;
  static constexpr int per_row = Sums::columns / width;
  static constexpr int items = (Sums::rows * per_row + threads - 1) / threads;
  static constexpr int group = items < 4 ? items : 4;
  static constexpr bool keeps_columns = threads % per_row == 0;

  struct Fetched {
    typename Epilogue::Row row;
    typename Epilogue::Columns columns;
    typename Epilogue::Inputs inputs;
  };

  INGOT_DEVICE int row(int item) const {
    const unsigned thread = thread_id();
    const int row =
        keeps_columns ? thread / per_row + item * (threads / per_row) : (thread + item * threads) / per_row;
    return smaller(row, range_.rows - 1);
  }

  INGOT_DEVICE int column(int item) const {
    const unsigned number = thread_id() + (keeps_columns ? 0 : item * threads);
    return smaller<int>(number % per_row * width, range_.columns - width);
  }

  INGOT_DEVICE void fetch(int first) {
    INGOT_UNROLL
    for (int i = 0; i < group; ++i) {
      Fetched& fetched = fetched_[i];
      const Index first_column = range_.first_column + column(first + i);
      fetched.row = Epilogue::row(args_, range_.batch, range_.first_row + row(first + i));
      if constexpr (!keeps_columns) fetched.columns = Epilogue::columns(args_, first_column);
      fetched.inputs = Epilogue::inputs(args_, fetched.row, first_column);
    }
  }

  INGOT_DEVICE void store(int item, const Fetched& fetched, const typename Sums::Sum* sums) const {
    typename Epilogue::Result results[width];
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) results[i] = static_cast<typename Epilogue::Result>(sums[i]);
    const Index first = range_.first_column + column(item);
    if constexpr (keeps_columns) {
      Epilogue::store(args_, fetched.row, first, columns_, fetched.inputs, results);
    } else {
      Epilogue::store(args_, fetched.row, first, fetched.columns, fetched.inputs, results);
    }
  }

  const Arguments& args_;
  ResultRange<Index> range_;
  typename Epilogue::Columns columns_{};
  Fetched fetched_[group] = {};
};
