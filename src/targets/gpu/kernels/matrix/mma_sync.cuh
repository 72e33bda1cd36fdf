// The wave-level MMA on NVIDIA's tensor cores: fragments come from swizzled shared memory by ldmatrix, and
// mma.sync accumulates in registers. kernels/matrix/mma_simt.cuh describes the interface.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

/// `extent` positions of a tile, over one instruction's K.
template <class Tile, int extent, bool is_left>
struct MmaFragment {
  using T = typename Tile::Type;
  static constexpr int per_word = 4 / sizeof(T);
  /// ldmatrix can transpose only 16-bit elements.
  static constexpr bool uses_ldmatrix = Tile::k_major || per_word == 2;

  unsigned words[extent / 16][4];

  static INGOT_DEVICE constexpr int block_position(int block) {
    return (is_left ? block % 2 : block / 2) * 8;
  }
  static INGOT_DEVICE constexpr int block_k(int block) {
    return (is_left ? block / 2 : block % 2) * 4 * per_word;
  }

  /// This lane's offset in the tile, for a wave that starts at `first` and `k`.
  static INGOT_DEVICE int start(int first, int k) {
    const unsigned lane = lane_id();
    if constexpr (!uses_ldmatrix) return Tile::offset(first + lane / 4, k + lane % 4 * per_word);
    first += block_position(lane / 8);
    k += block_k(lane / 8);
    return Tile::k_major ? Tile::offset(first + lane % 8, k) : Tile::offset(first, k + lane % 8);
  }

  INGOT_DEVICE void load(int tile, int start, int k) {
    INGOT_UNROLL
    for (int i = 0; i < extent / 16; ++i) {
      if constexpr (uses_ldmatrix) {
        ldmatrix<!Tile::k_major>(words[i], Tile::at(tile, start, Tile::offset(16 * i, k)));
      } else {
        INGOT_UNROLL
        for (int block = 0; block < 4; ++block) {
          words[i][block] = gather(tile, start, 16 * i + block_position(block), k + block_k(block));
        }
      }
    }
  }

  static INGOT_DEVICE unsigned gather(int tile, int start, int position, int k) {
    Vector<T, per_word> word{};
    INGOT_UNROLL
    for (int i = 0; i < per_word; ++i) {
      word.set(i, *Tile::at(tile, start, Tile::offset(position, k + i)));
    }
    return word.words[0];
  }

  INGOT_DEVICE MmaFragment rounded() const {
    MmaFragment result = *this;
    if constexpr (is_same<T, f32>) {
      INGOT_UNROLL
      for (int i = 0; i < extent / 4; ++i) result.words[i / 4][i % 4] = round_to_tf32(words[i / 4][i % 4]);
    }
    return result;
  }
};

template <class TileA, class TileB, int tile_m, int tile_n>
struct MmaSync {
  using A = typename TileA::Type;
  using B = typename TileB::Type;
  using Accumulator = Choose<is_same<Value<A>, float>, float, int>;
  using FragmentA = MmaFragment<TileA, tile_m, true>;
  using FragmentB = MmaFragment<TileB, tile_n, false>;
  static constexpr int step = 32 / sizeof(A);
  static constexpr int run = 2;
  static constexpr int lane_rows = tile_m / 8;
  static constexpr int lane_columns = tile_n / 4;
  static constexpr bool chains = sizeof(A) == 2;
  static_assert(wave_size == 32 && tile_m % 16 == 0 && tile_n % 16 == 0);

  Accumulator acc[tile_m / 16][tile_n / 8][4] = {};

  INGOT_DEVICE Accumulator& at(int i, int j) { return acc[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  static INGOT_DEVICE int row(int i) { return 8 * i + static_cast<unsigned>(lane_id()) / 4; }
  static INGOT_DEVICE int column(int j) {
    return j / 2 * 8 + j % 2 + static_cast<unsigned>(lane_id()) % 4 * 2;
  }

  INGOT_DEVICE void add(const FragmentA& left, const FragmentB& right) {
    const FragmentA a = left.rounded();
    const FragmentB b = right.rounded();
    INGOT_UNROLL
    for (int j = 0; j < tile_n / 8; ++j) {
      INGOT_UNROLL
      for (int iteration = 0; iteration < tile_m / 16; ++iteration) {
        // A serpentine order lets each instruction reuse an operand of the one before.
        const int i = j % 2 == 0 ? iteration : tile_m / 16 - 1 - iteration;
        mma<A, B, Accumulator>(acc[i][j], a.words[i], b.words[j / 2][j % 2 * 2],
                               b.words[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  template <class Join>
  static INGOT_DEVICE float across_row(float value, Join join) {
    value = join(value, shuffle_xor(value, 1));
    return join(value, shuffle_xor(value, 2));
  }

  /// The accumulators of the columns from `k`, in 16 bits, as fragment A of another GEMM with these rows.
  template <class Fragment>
  INGOT_DEVICE Fragment as_fragment_a(int k) const {
    Fragment fragment;
    INGOT_UNROLL
    for (int i = 0; i < tile_m / 16; ++i) {
      INGOT_UNROLL
      for (int block = 0; block < 4; ++block) {
        fragment.words[i][block] = encode_vector<A, 2>(acc[i][k / 8 + block / 2] + block % 2 * 2).words[0];
      }
    }
    return fragment;
  }
};
