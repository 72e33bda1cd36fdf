// The tile of an operand whose memory runs along M or N, such as weights of [K, N] or attention's values.
// MFMA and WMMA want adjacent elements of K in a lane's registers. So each thread loads a small block of
// adjacent lines, and transposes it on its way into shared memory. That is done once for the whole block,
// where it would otherwise be done by every wave that reads the tile, and all reads are then 16 bytes wide.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

namespace amd {

/// Has the members of a SharedTile. It is an array [K / piece][extent] of 16-byte pieces of K, swizzled so
/// that every second, fourth or eighth position also falls in different banks. If `chained`, the other
/// operand is made of accumulators, and K is stored in the order in which a lane holds those.
template <class T, int extent_, int k_extent_, bool chained>
struct TransposedTile {
  using Type = T;
  static constexpr int extent = extent_;
  static constexpr int k_extent = k_extent_;
  /// These describe global memory, for the loaders.
  static constexpr bool k_major = false;
  static constexpr int lines = k_extent;
  static constexpr int line_length = extent;
  static constexpr int bytes = extent * k_extent * sizeof(T);
  static constexpr unsigned piece = 16 / sizeof(T);
  static_assert(extent >= 16 && (extent & (extent - 1)) == 0);

  static INGOT_DEVICE constexpr int offset(unsigned position, unsigned k) {
    return (k / piece * extent + (position ^ position / 8 % 8)) * 16 + k % piece * sizeof(T);
  }

  static INGOT_DEVICE T* at(int tile, int start, int step) { return swizzled_at<T, 0x70>(tile, start, step); }
};

/// Element `position` of as many `lines` as fill a word.
template <class T, int width>
INGOT_DEVICE unsigned gather_word(const Vector<T, width>* lines, int position) {
  constexpr int per_word = 4 / sizeof(T);
  const auto word = [&](int line) -> unsigned { return lines[line].words[position / per_word]; };
  // Each byte of a selector names a byte of the two words, the second word's first.
  const unsigned halves = position % 2 == 0 ? 0x05040100 : 0x07060302;
  if constexpr (per_word == 1) {
    // Or the compiler widens this into a load of a vector, which keeps the lines out of registers.
    unsigned alone = word(0);
    compute_by_now(alone);
    return alone;
  } else if constexpr (per_word == 2) {
    return __builtin_amdgcn_perm(word(1), word(0), halves);
  } else {
    const unsigned bytes = position % 4 < 2 ? 0x05010400 : 0x07030602;
    return __builtin_amdgcn_perm(__builtin_amdgcn_perm(word(3), word(2), bytes),
                                 __builtin_amdgcn_perm(word(1), word(0), bytes), halves);
  }
}

}  // namespace amd

/// A thread's share is `width` adjacent positions of `passes` adjacent lines.
template <class T, int extent, int k_extent, bool chained, int threads, int widest>
struct TileShare<amd::TransposedTile<T, extent, k_extent, chained>, threads, widest> {
  using Tile = amd::TransposedTile<T, extent, k_extent, chained>;
  static constexpr int elements = extent * k_extent / threads;
  /// Loads are narrowed until a store has 8 bytes, and a line takes eight threads.
  static constexpr int width =
      larger(1, smaller(smaller<int>(elements * sizeof(T) / 8, extent / 8), smaller(widest, 8)));
  static constexpr int per_line = extent / width;
  static constexpr int lines_per_pass = 1;
  static constexpr int passes = elements / width;
  /// On CDNA, a lane's piece of K is four accumulators from each of two instructions, which lie 16 apart.
  static constexpr bool interleaves = chained && amd::lane_accumulators == 4;
  /// How much of K one store takes, and how many threads fill a piece.
  static constexpr int run = smaller<int>(passes, interleaves ? 4 : Tile::piece);
  static constexpr int partners = !interleaves ? Tile::piece / run : passes <= 16 ? 2 : 1;
  static_assert(elements >= 1 && threads % (per_line * partners) == 0);

  // Eight lanes lie along a line, and the next eights fill the same eight pieces: once round the banks.
  static INGOT_DEVICE int element() {
    const unsigned thread = thread_id();
    return (thread % 8 + thread / (8 * partners) % (per_line / 8) * 8) * width;
  }
  static INGOT_DEVICE int line() {
    const unsigned thread = thread_id();
    const unsigned partner = thread / 8 % partners;
    const unsigned first = thread / (per_line * partners) * passes;
    if constexpr (interleaves && partners == 2) return first / 16 * 32 + partner * 16 + first % 16;
    return first * partners + partner * passes;
  }

  static INGOT_DEVICE constexpr int stored_k(unsigned k) {
    return interleaves ? k / 32 * 32 + k / 4 % 4 * 8 + k / 16 % 2 * 4 + k % 4 : k;
  }

  struct Fetched {
    Vector<T, width> vectors[passes] = {};

    INGOT_DEVICE void load(int pass, const T* from, bool valid) {
      vectors[pass] = load_or_zeros<width>(from, valid);
    }
    INGOT_DEVICE void load(int pass, const T* base, int offset, bool valid) {
      vectors[pass] = buffer_load<width>(base, offset, valid);
    }

    INGOT_DEVICE void store(int tile) const {
      const int start = Tile::offset(element(), stored_k(line()));
      INGOT_UNROLL
      for (int first = 0; first < passes; first += run) {
        INGOT_UNROLL
        for (int position = 0; position < width; ++position)
          store_piece(Tile::at(tile, start, Tile::offset(position, stored_k(first))),
                      column(first, position));
      }
    }

    INGOT_DEVICE Vector<T, run> column(int first, int position) const {
      constexpr int per_word = 4 / sizeof(T);
      Vector<T, run> result{};
      INGOT_UNROLL
      for (int k = 0; k < run; k += run < per_word ? 1 : per_word) {
        if constexpr (run < per_word) {
          result.set(k, vectors[first + k][position]);
        } else {
          result.words[k / per_word] = amd::gather_word(vectors + first + k, position);
        }
      }
      return result;
    }
  };
};
