// Stable sort and top-k of rows. One launch sorts pieces of them, by a bitonic network in shared memory, and
// further ones merge the pieces by rank. At every level only the first `keep` entries of a run survive, so a
// small k costs much less than a whole sort.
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
    if constexpr (sizeof(Number) == 4)
      return (u64{key} << 32 | position) < (u64{other.key} << 32 | other.position);
    return key < other.key || (key == other.key && position < other.position);
  }

  /// Follows every real entry.
  static INGOT_DEVICE SortEntry padding() { return {~Number{0}, ~Number{0}}; }

  INGOT_DEVICE SortEntry least_in_wave() const {
    SortEntry least = *this;
    INGOT_UNROLL
    for (int mask = 1; mask < wave_size; mask *= 2) {
      least = smaller(least, SortEntry{shuffle_xor(least.position, mask), shuffle_xor(least.key, mask)});
    }
    return least;
  }
};

/// `Sort` is written by providers/loops/sort.cpp.
template <class Sort>
class Sorter {
 public:
  /// A block sorts `capacity` entries with a bitonic network: one piece of a long row, or several short rows,
  /// each padded to `span`.
  static INGOT_DEVICE void sort_pieces(const Arguments& args) {
    pdl_launch_dependents();
    pdl_wait();
    auto* entries = reinterpret_cast<Entry*>(shared_memory());
    const int span_bits = static_cast<int>(Sort::span_bits(args));
    const int span = 1 << span_bits;
    const i64 length = Sort::length(args);
    const i64 pieces = piece_count(args);
    const i64 first_row = block_id() / pieces * (Sort::capacity >> span_bits);
    const i64 piece = block_id() % pieces;
    const int count =
        static_cast<int>(smaller<i64>((Sort::rows(args) - first_row) << span_bits, Sort::capacity));

    for (int i = thread_id(); i < count; i += Sort::threads) {
      const i64 position = piece * span + (i & (span - 1));
      entries[i] =
          position < length ? entry_at(args, first_row + (i >> span_bits), position) : Entry::padding();
    }
    const int kept = static_cast<int>(smaller<i64>(Sort::keep(args), span));
    int kept_bits = 0;
    while (1 << kept_bits < kept) ++kept_bits;
    for (int bits = 1; bits <= span_bits; ++bits) merge_neighbours(entries, count, bits, kept_bits);
    sync_block();

    for (int i = thread_id(); i < count; i += Sort::threads) {
      const int rank = i & (span - 1);
      if (rank < kept) write_from_piece(args, first_row + (i >> span_bits), piece, rank, entries[i]);
    }
  }

  /// For a small `keep`: a wave picks a piece's first entries one by one. Each lane knows the least of its
  /// own share, and the whole wave searches the winner's share for its next.
  static INGOT_DEVICE void select_from_pieces(const Arguments& args) {
    pdl_launch_dependents();
    pdl_wait();
    const i64 number = static_cast<i64>(block_id()) * (Sort::threads / wave_size) + wave_id();
    const i64 row = number / piece_count(args);
    const i64 piece = number % piece_count(args);
    if (row >= Sort::rows(args)) return;
    const i64 start = piece * Sort::capacity;
    const int count = static_cast<int>(smaller<i64>(Sort::length(args) - start, Sort::capacity));

    constexpr int unroll = 16;
    Entry own = Entry::padding();
    for (int first = lane_id(); first < count; first += unroll * wave_size) {
      INGOT_UNROLL
      for (int i = 0; i < unroll; ++i) {
        own = smaller(own, entry_at(args, row,
                                    start + (first + i * wave_size < count ? first + i * wave_size : first)));
      }
    }
    const int kept = static_cast<int>(smaller<i64>(Sort::keep(args), count));
    Entry picked = Entry::padding();
    for (int rank = 0; rank < kept; ++rank) {
      const Entry least = own.least_in_wave();
      if (lane_id() == rank) picked = least;
      const int winner = static_cast<int>(least.position % wave_size);
      Entry next = Entry::padding();
      for (int i = winner + lane_id() * wave_size; i < count; i += wave_size * wave_size) {
        const Entry entry = entry_at(args, row, start + i);
        if (least < entry) next = smaller(next, entry);
      }
      next = next.least_in_wave();
      if (lane_id() == winner) own = next;
    }
    if (lane_id() < kept) write_from_piece(args, row, piece, lane_id(), picked);
  }

  /// For a few short rows, where only latency counts: a block takes a row, and each thread counts the entries
  /// that precede its own.
  static INGOT_DEVICE void rank_by_counting(const Arguments& args) {
    pdl_launch_dependents();
    pdl_wait();
    auto* entries = reinterpret_cast<Entry*>(shared_memory());
    const bool is_real = thread_id() < Sort::length(args);
    const Entry own = is_real ? entry_at(args, block_id(), thread_id()) : Entry::padding();
    entries[thread_id()] = own;
    sync_block();
    constexpr int unroll = 32;
    int rank = 0;
    INGOT_NO_UNROLL
    for (int first = 0; first < Sort::threads; first += unroll) {
      INGOT_UNROLL
      for (int i = 0; i < unroll; ++i) rank += entries[first + i] < own ? 1 : 0;
    }
    if (is_real && rank < Sort::keep(args)) write_result(args, block_id(), rank, own);
  }

  /// Merges each `ways` neighbouring runs, which stand for `covered` elements each. A thread finds one
  /// entry's rank by searching the other runs.
  static INGOT_DEVICE void merge_runs(const Arguments& args) {
    pdl_launch_dependents();
    pdl_wait();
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
    const i64 end = (group + 1) * ways;
    for (i64 first = group * ways; first < end && rank < keep; first += searches) {
      Number lengths[searches];
      INGOT_UNROLL
      for (int i = 0; i < searches; ++i) {
        const i64 run = first + i;
        lengths[i] =
            run < end && run != own ? larger<i64>(smaller(run_length, length - run * covered), 0) : 0;
      }
      rank += count_before(entry, runs + first * run_length, run_length, lengths);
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

  /// How many runs a thread searches at once, so that their loads overlap.
  static constexpr int searches = 4;

  static INGOT_DEVICE i64 piece_count(const Arguments& args) {
    return (Sort::length(args) + Sort::capacity - 1) / Sort::capacity;
  }

  static INGOT_DEVICE Entry entry_at(const Arguments& args, i64 row, i64 position) {
    const Number key = ordered_bits(decode(Sort::input(args)[row * Sort::length(args) + position]));
    return {static_cast<Number>(position), Sort::descending ? ~key : key};
  }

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
      // Once the step before was this short too, a wave's pairs are made of entries that it wrote itself.
      if (distance < wave_size && distance < old_run / 2) {
        sync_wave();
      } else {
        sync_block();
      }
      for (int pair = thread_id(); pair < stretches << (new_bits - 1); pair += Sort::threads) {
        Entry* stretch = entries + (pair >> (new_bits - 1) << bits);
        const int i = pair & ((1 << (new_bits - 1)) - 1);
        const int low = 2 * i - (i & (distance - 1));
        put_in_order(stretch[low], stretch[low + distance]);
      }
    }
  }

  /// How many entries precede `entry` in runs that start `spacing` apart and are no longer than that.
  static INGOT_DEVICE i64 count_before(const Entry& entry, const Entry* runs, i64 spacing,
                                       const Number* lengths) {
    Number counts[searches] = {};
    Number step = 1;
    while (step <= static_cast<Number>(spacing / 2)) step *= 2;
    for (; step > 0; step /= 2) {
      Entry probes[searches];
      INGOT_UNROLL
      for (int i = 0; i < searches; ++i) {
        probes[i] =
            counts[i] + step <= lengths[i] ? runs[i * spacing + (counts[i] + step - 1)] : Entry::padding();
      }
      INGOT_UNROLL
      for (int i = 0; i < searches; ++i) counts[i] += probes[i] < entry ? step : 0;
    }
    i64 total = 0;
    INGOT_UNROLL
    for (int i = 0; i < searches; ++i) total += counts[i];
    return total;
  }

  static INGOT_DEVICE void write_from_piece(const Arguments& args, i64 row, i64 piece, int rank,
                                            const Entry& entry) {
    if (piece_count(args) == 1) return write_result(args, row, rank, entry);
    const i64 run_length = smaller<i64>(Sort::keep(args), Sort::capacity);
    reinterpret_cast<Entry*>(Sort::runs_out(args))[(row * piece_count(args) + piece) * run_length + rank] =
        entry;
  }

  static INGOT_DEVICE void write_result(const Arguments& args, i64 row, i64 rank, const Entry& entry) {
    const auto position = static_cast<i64>(entry.position);
    Sort::values(args)[row * Sort::keep(args) + rank] =
        Sort::input(args)[row * Sort::length(args) + position];
    Sort::indices(args)[row * Sort::keep(args) + rank] = position;
  }
};

}  // namespace loops
