// Stable sorting of rows. Blocks sort pieces of them in shared memory with a bitonic network, and further
// launches merge the pieces. At every level only the first `keep` entries of a run survive.
#pragma once

#include "kernels/functions.cuh"

namespace loops {

/// An unsigned number that sorts as `value` does, with NaN last and the two zeros equal.
template <class T>
INGOT_DEVICE auto ordered_bits(T value) {
  using Key = Choose<sizeof(T) == 8, u64, u32>;
  constexpr Key sign_bit = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (fn::is_float<T>) {
    const Key bits = value == 0 ? 0 : bit_cast<Key>(value);
    return value != value ? ~Key{0} : bits >= sign_bit ? ~bits : bits | sign_bit;
  } else {
    return static_cast<Key>(value) ^ (fn::is_signed<T> ? sign_bit : 0);
  }
}

/// Ties go by position, so no two entries of a row are equal and any way of sorting them is stable.
template <class Number>
struct alignas(2 * sizeof(Number)) SortEntry {
  Number position;
  Number key;

  INGOT_DEVICE bool operator<(const SortEntry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

/// `Sort` is written by loops/sort.cpp.
template <class Sort>
class Sorter {
 public:
  /// Sorts `capacity` entries: one piece of a long row, or several short rows, each padded to `span`.
  static INGOT_DEVICE void sort_pieces(const Arguments& args) {
    allow_later_kernels();
    wait_for_earlier_kernels();
    auto* entries = reinterpret_cast<Entry*>(shared_memory());
    const int span_bits = static_cast<int>(Sort::span_bits(args));
    const int span = 1 << span_bits;
    const i64 length = Sort::length(args);
    const i64 pieces = (length + span - 1) >> span_bits;
    const i64 first_row = block_id() / pieces * (Sort::capacity >> span_bits);
    const i64 piece = block_id() % pieces;
    const int count =
        static_cast<int>(smaller<i64>((Sort::rows(args) - first_row) << span_bits, Sort::capacity));

    for (int i = thread_id(); i < count; i += Sort::threads) {
      const i64 position = piece * span + (i & (span - 1));
      Entry entry{~Number{0}, ~Number{0}};
      if (position < length) {
        const Number key =
            ordered_bits(decode(Sort::input(args)[(first_row + (i >> span_bits)) * length + position]));
        entry = {static_cast<Number>(position), Sort::descending ? ~key : key};
      }
      entries[i] = entry;
    }
    const int kept = static_cast<int>(smaller<i64>(Sort::keep(args), span));
    int kept_bits = 0;
    while (1 << kept_bits < kept) ++kept_bits;
    for (int bits = 1; bits <= span_bits; ++bits) merge_neighbours(entries, count, bits, kept_bits);
    sync_block();

    for (int i = thread_id(); i < count; i += Sort::threads) {
      const i64 row = first_row + (i >> span_bits);
      const int rank = i & (span - 1);
      if (rank >= kept) continue;
      if (pieces == 1) {
        write_result(args, row, rank, entries[i]);
      } else {
        reinterpret_cast<Entry*>(Sort::runs_out(args))[(row * pieces + piece) * kept + rank] = entries[i];
      }
    }
  }

  /// Merges each `ways` neighbouring runs, which stand for `covered` elements each. A thread finds one
  /// entry's rank by searching the other runs.
  static INGOT_DEVICE void merge_runs(const Arguments& args) {
    allow_later_kernels();
    wait_for_earlier_kernels();
    const i64 length = Sort::length(args);
    const i64 keep = Sort::keep(args);
    const i64 covered = Sort::covered(args);
    const i64 ways = Sort::ways(args);
    const i64 pitch = Sort::pitch(args);
    const i64 number = static_cast<i64>(block_id()) * Sort::threads + thread_id();
    const i64 row = number / pitch;
    const i64 run_length = smaller(keep, covered);
    const i64 own = number % pitch / run_length;
    i64 rank = number % pitch % run_length;
    if (row >= Sort::rows(args) || own * covered + rank >= length) return;

    const Entry* runs = reinterpret_cast<const Entry*>(Sort::runs_in(args)) + row * pitch;
    const Entry entry = runs[own * run_length + rank];
    const i64 group = own / ways;
    for (i64 run = group * ways; run < (group + 1) * ways && run * covered < length && rank < keep; ++run) {
      if (run != own)
        rank += count_before(runs + run * run_length, smaller(run_length, length - run * covered), entry);
    }
    if (rank >= keep) return;
    if (Sort::is_last(args) != 0) {
      write_result(args, row, rank, entry);
    } else {
      reinterpret_cast<Entry*>(
          Sort::runs_out(args))[row * pitch + group * smaller(keep, covered * ways) + rank] = entry;
    }
  }

 private:
  using Number = typename Sort::Number;
  using Entry = SortEntry<Number>;

  static INGOT_DEVICE void put_in_order(Entry& low, Entry& high) {
    const Entry a = low;
    const Entry b = high;
    if (!(b < a)) return;
    low = b;
    high = a;
  }

  /// Joins the sorted runs that start the two halves of each stretch of 2^bits entries into one at its start.
  /// No run is longer than 2^kept_bits.
  static INGOT_DEVICE void merge_neighbours(Entry* entries, int count, int bits, int kept_bits) {
    const int old_bits = smaller(bits - 1, kept_bits);
    const int new_bits = smaller(bits, kept_bits);
    const int old_run = 1 << old_bits;
    const int stretches = count >> bits;
    sync_block();
    for (int pair = thread_id(); pair < stretches << old_bits; pair += Sort::threads) {
      Entry* stretch = entries + (pair >> old_bits << bits);
      const int i = pair & (old_run - 1);
      put_in_order(stretch[i], stretch[(1 << (bits - 1)) + old_run - 1 - i]);
    }
    for (int distance = old_run / 2; distance > 0; distance /= 2) {
      sync_block();
      for (int pair = thread_id(); pair < stretches << (new_bits - 1); pair += Sort::threads) {
        Entry* stretch = entries + (pair >> (new_bits - 1) << bits);
        const int i = pair & ((1 << (new_bits - 1)) - 1);
        const int low = 2 * i - (i & (distance - 1));
        put_in_order(stretch[low], stretch[low + distance]);
      }
    }
  }

  static INGOT_DEVICE i64 count_before(const Entry* run, i64 length, const Entry& entry) {
    i64 low = 0;
    for (i64 high = length; low < high;) {
      const i64 middle = (low + high) >> 1;
      if (run[middle] < entry) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  static INGOT_DEVICE void write_result(const Arguments& args, i64 row, i64 rank, const Entry& entry) {
    const auto position = static_cast<i64>(entry.position);
    Sort::values(args)[row * Sort::keep(args) + rank] =
        Sort::input(args)[row * Sort::length(args) + position];
    Sort::indices(args)[row * Sort::keep(args) + rank] = position;
  }
};

}  // namespace loops
