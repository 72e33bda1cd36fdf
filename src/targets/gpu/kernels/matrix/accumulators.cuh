// A block's accumulators on their way out: through shared memory, across the split-K reduction, and into the
// fused epilogue. Shared memory turns an MMA's scattered layout into adjacent columns, so the epilogue's
// loads and stores are coalesced vectors whichever MMA ran. Split-K uses no float atomics, so every run gives
// the same bits.
#pragma once

#include "kernels/norms/extras.cuh"

/// A tile of accumulators in shared memory, as `slices` of K that have yet to be added. Lines are padded and
/// runs of four are swizzled, so that neither an MMA's stores nor an epilogue's loads have bank conflicts. If
/// `packed`, the swizzle does that alone, and leaves no room for `reduce_split_k`.
template <class Accumulator_, int rows_, int columns_, int slices, bool packed = false>
struct SharedAccumulators {
  using Accumulator = Accumulator_;
  static constexpr int rows = rows_;
  static constexpr int columns = columns_;
  static constexpr int pitch = packed ? columns : columns + 8;
  static constexpr int bytes = slices * rows * pitch * sizeof(Accumulator);

  static INGOT_DEVICE Accumulator* at(int slice, int row, int column) {
    const int swizzled = column ^ (packed ? (row & 7) * 4 : column >> 3 & 4);
    return reinterpret_cast<Accumulator*>(shared_memory()) + (slice * rows + row) * pitch + swizzled;
  }

  template <int n>
  static INGOT_DEVICE void write(int slice, int row, int column, const Accumulator* acc) {
    Vector<Accumulator, n> vector{};
    INGOT_UNROLL
    for (int i = 0; i < n; ++i) vector.set(i, acc[i]);
    store_vector(at(slice, row, column), vector);
  }

  template <class Mma>
  static INGOT_DEVICE void write_wave(Mma& mma, int slice, int first_row, int first_column) {
    INGOT_UNROLL
    for (int j = 0; j < Mma::lane_columns; j += Mma::run) {
      INGOT_UNROLL
      for (int i = 0; i < Mma::lane_rows; ++i) {
        Accumulator run[Mma::run];
        INGOT_UNROLL
        for (int e = 0; e < Mma::run; ++e) run[e] = mma.at(i, j + e);
        write<Mma::run>(slice, first_row + Mma::row(i), first_column + Mma::column(j), run);
      }
    }
  }

  /// Adds up `n` adjacent columns of the slices.
  template <int n>
  static INGOT_DEVICE void read(int row, int column, Accumulator* acc) {
    constexpr int width = n < 4 ? n : 4;
    INGOT_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      INGOT_UNROLL
      for (int first = 0; first < n; first += width) {
        const auto vector = load_vector<width>(at(slice, row, column + first));
        INGOT_UNROLL
        for (int i = 0; i < width; ++i)
          acc[first + i] = slice == 0 ? vector[i] : add(acc[first + i], vector[i]);
      }
    }
  }

  /// Makes `read` give these four values.
  static INGOT_DEVICE void replace(int row, int column, const Accumulator* acc) {
    const Accumulator zeros[4] = {};
    INGOT_UNROLL
    for (int slice = 0; slice < slices; ++slice) write<4>(slice, row, column, slice == 0 ? acc : zeros);
  }

  /// Integers wrap.
  static INGOT_DEVICE Accumulator add(Accumulator a, Accumulator b) {
    using Wrapping = Choose<is_same<Accumulator, int>, unsigned, Accumulator>;
    return static_cast<Accumulator>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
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

/// Reduces the accumulators of the `splits` blocks that share a tile, through the tile's `partials` in global
/// memory. The last block to arrive adds them, always in the same order, and is the only one to get true.
template <class Accumulators, int threads>
INGOT_DEVICE bool reduce_split_k(typename Accumulators::Accumulator* partials, int* counter, int split,
                                 int splits, int rows) {
  using Accumulator = typename Accumulators::Accumulator;
  constexpr int elements = Accumulators::rows * Accumulators::columns;
  constexpr int items = (elements / 4 + threads - 1) / threads;
  const int used = rows * Accumulators::columns;

  INGOT_NO_UNROLL
  for (unsigned start = thread_id() * 4; start < used; start += threads * 4) {
    Accumulator acc[4];
    Accumulators::template read<4>(start / Accumulators::columns, start % Accumulators::columns, acc);
    store_vector(partials + split * elements + start, encode_vector<Accumulator, 4>(acc));
  }
  // The first line's padding is free.
  int* flag = reinterpret_cast<int*>(reinterpret_cast<Accumulator*>(shared_memory()) + Accumulators::columns);
  if (!arrives_last(counter, splits, flag)) return false;

  // Each iteration has enough loads in flight to hide their latency.
  constexpr int items_at_once = items < 4 ? items : 4;
  constexpr int splits_at_once = items < 4 ? 8 : 4;
  INGOT_NO_UNROLL
  for (int start = thread_id() * 4; start < used; start += items_at_once * threads * 4) {
    Accumulator totals[items_at_once][4] = {};
    INGOT_NO_UNROLL
    for (int first = 0; first < splits; first += splits_at_once) {
      Vector<Accumulator, 4> loaded[splits_at_once * items_at_once] = {};
      INGOT_UNROLL
      for (int i = 0; i < splits_at_once * items_at_once; ++i) {
        const int from = first + i / items_at_once;
        const int at = smaller(start + i % items_at_once * threads * 4, used - 4);
        if (from < splits) loaded[i] = load_vector<4>(partials + from * elements + at);
      }
      INGOT_UNROLL
      for (int i = 0; i < splits_at_once * items_at_once * 4; ++i) {
        Accumulator& total = totals[i / 4 % items_at_once][i % 4];
        total = Accumulators::add(total, loaded[i / 4][i % 4]);
      }
    }
    INGOT_UNROLL
    for (int i = 0; i < items_at_once; ++i) {
      const unsigned at = start + i * threads * 4;
      if (at < used) Accumulators::replace(at / Accumulators::columns, at % Accumulators::columns, totals[i]);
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
template <class Epilogue, class Accumulators, int threads, class Index>
class TileEpilogue {
 public:
  INGOT_DEVICE TileEpilogue(const Arguments& args, const ResultRange<Index>& range)
      : args_(args), range_(range) {}

  /// Starts the first loads. Call it once, as long before `finish` as registers allow.
  INGOT_DEVICE void begin() {
    if constexpr (has_heads<Epilogue>) return;
    if constexpr (keeps_columns) columns_ = Epilogue::columns(args_, range_.first_column + column(0));
    fetch(0);
  }

  INGOT_DEVICE void finish()
    requires(has_heads<Epilogue>)
  {
    using Heads = typename Epilogue::Heads;
    static_assert(Accumulators::rows % (wave_size / 4) == 0);
    // A quad takes one head of a row, and a wave's quads all take the same head.
    INGOT_NO_UNROLL
    for (int quad = thread_id() / 4; quad / Accumulators::rows * Heads::size < range_.columns;
         quad += threads / 4) {
      const int start = quad / Accumulators::rows * Heads::size;
      const int row = smaller(quad % Accumulators::rows, range_.rows - 1);
      const auto place = find_row<4>(row);
      typename Heads::Head head[1][1];
      INGOT_UNROLL
      for (int part = 0; part < Heads::parts; ++part) {
        const int within = start + part * moment_columns + lane_id() % 4 * width;
        const Index first = range_.first_column + within;
        Accumulator acc[width];
        Accumulators::template read<width>(row, within, acc);
        store(place, first, Epilogue::columns(args_, first), Epilogue::inputs(args_, place, first), acc,
              &head[0][0][part]);
      }
      const decltype(place.number) numbers[1] = {place.number};
      const bool exists[1] = {quad % Accumulators::rows < range_.rows};
      Heads::template run<Heads, 0>(args_, static_cast<int>(range_.first_column) + start, 1, numbers, exists,
                                    head);
    }
  }

  INGOT_DEVICE void finish()
    requires(!has_heads<Epilogue>)
  {
    if (!needs_whole_waves && thread_id() >= range_.rows * per_row) return;
    [[maybe_unused]] auto sums = no_sums();
    INGOT_NO_UNROLL
    for (int first = 0;; first += group) {
      Fetched now[group];
      Accumulator acc[group][width];
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) {
        now[i] = fetched_[i];
        Accumulators::template read<width>(row(first + i), column(first + i), acc[i]);
      }
      const bool is_last = group == items || (first + group) * threads >= range_.rows * per_row;
      if (!is_last) fetch(first + group);
      INGOT_UNROLL
      for (int i = 0; i < group; ++i) store_item(first + i, now[i], acc[i], sums);
      if (is_last) break;
    }
    if constexpr (has_group_moments<Epilogue>) {
      const Divisor pixels = Epilogue::GroupMoments::pixels(args_);
      const int block = pixels.remainder(range_.first_row) / Accumulators::rows;
      sums.template leave<per_row>(args_, pixels.divide(range_.first_row),
                                   block * (threads / wave_size) + wave_id(), range_.first_column + column(0),
                                   has_column(0));
    }
  }

 private:
  using Accumulator = typename Accumulators::Accumulator;

  static constexpr bool needs_whole_waves =
      has_row_norm<Epilogue> || has_row_moments<Epilogue> || has_group_moments<Epilogue>;
  static constexpr int width = Epilogue::width;
  static constexpr int per_row = Accumulators::columns / width;
  static constexpr int items = (Accumulators::rows * per_row + threads - 1) / threads;
  static constexpr int group = items < 4 ? items : 4;
  static constexpr bool keeps_columns = threads % per_row == 0;

  struct Fetched {
    typename Epilogue::Row row;
    typename Epilogue::Columns columns;
    typename Epilogue::Inputs inputs;
  };

  static INGOT_DEVICE int wanted_row(int item) {
    const unsigned thread = thread_id();
    return keeps_columns ? thread / per_row + item * (threads / per_row)
                         : (thread + item * threads) / per_row;
  }

  static INGOT_DEVICE int wanted_column(int item) {
    const unsigned number = thread_id() + (keeps_columns ? 0 : item * threads);
    return number % per_row * width;
  }

  INGOT_DEVICE int row(int item) const { return smaller(wanted_row(item), range_.rows - 1); }
  INGOT_DEVICE int column(int item) const {
    return smaller<int>(wanted_column(item), range_.columns - width);
  }
  INGOT_DEVICE bool has_column(int item) const { return wanted_column(item) < range_.columns; }

  static INGOT_DEVICE auto no_sums() {
    if constexpr (has_group_moments<Epilogue>) {
      return ColumnSums<typename Epilogue::GroupMoments>();
    } else {
      return 0;
    }
  }

  /// So many adjacent lanes ask for the same row.
  template <int team>
  INGOT_DEVICE typename Epilogue::Row find_row(int row) const {
    typename Epilogue::Row found = Epilogue::row(args_, range_.batch, range_.first_row + row);
    if constexpr (has_row_norm<Epilogue>) {
      RowParts<typename Epilogue::RowNorm, team> parts;
      parts.load(args_, found.number);
      parts.join(args_, found);
    }
    return found;
  }

  INGOT_DEVICE void fetch(int first) {
    INGOT_UNROLL
    for (int i = 0; i < group; ++i) {
      Fetched& fetched = fetched_[i];
      const Index first_column = range_.first_column + column(first + i);
      fetched.row = find_row<smaller(per_row & -per_row, 16)>(row(first + i));
      if constexpr (!keeps_columns) fetched.columns = Epilogue::columns(args_, first_column);
      fetched.inputs = Epilogue::inputs(args_, fetched.row, first_column);
    }
  }

  template <class... Kept>
  INGOT_DEVICE void store(const typename Epilogue::Row& row, Index first,
                          const typename Epilogue::Columns& columns, const typename Epilogue::Inputs& inputs,
                          const Accumulator* acc, Kept... kept) const {
    typename Epilogue::Result results[width];
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) results[i] = static_cast<typename Epilogue::Result>(acc[i]);
    Epilogue::store(args_, row, first, columns, inputs, results, kept...);
    if constexpr (has_row_norm<Epilogue>) {
      if (first == 0) store_row_statistics<typename Epilogue::RowNorm>(args_, row);
    }
  }

  template <class Sums>
  INGOT_DEVICE void store_item(int item, const Fetched& fetched, const Accumulator* acc, Sums& sums) const {
    const Index first = range_.first_column + column(item);
    const typename Epilogue::Columns& columns = keeps_columns ? columns_ : fetched.columns;
    [[maybe_unused]] const bool exists = wanted_row(item) < range_.rows && has_column(item);
    if constexpr (has_row_moments<Epilogue>) {
      float values[width];
      store(fetched.row, first, columns, fetched.inputs, acc, values);
      RowSums run;
      run.add(values, true);
      run.leave<typename Epilogue::RowMoments, 1>(args_, fetched.row.number, first / moment_columns, 1,
                                                  exists);
    } else if constexpr (has_group_moments<Epilogue>) {
      Vector<typename Epilogue::GroupMoments::Stored, width> stored;
      store(fetched.row, first, columns, fetched.inputs, acc, &stored);
      if (exists) sums.add(stored);
    } else {
      store(fetched.row, first, columns, fetched.inputs, acc);
    }
  }

  const Arguments& args_;
  ResultRange<Index> range_;
  typename Epilogue::Columns columns_{};
  Fetched fetched_[group] = {};
};
