// One wave's part of a product, on TensorCores::mma_sync. kernels/matrix/unit_fma.cuh describes the
// interface.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

/// `extent` positions of a tile, over one instruction's depth.
template <class Tile, int extent, bool is_left>
struct MmaFragment {
  using T = typename Tile::Type;
  static constexpr int per_word = 4 / sizeof(T);
  /// Only 16-bit elements can be transposed as whole blocks.
  static constexpr bool loads_blocks = Tile::depth_fastest || per_word == 2;

  unsigned words[extent / 16][4];

  static INGOT_DEVICE constexpr int block_position(int block) {
    return (is_left ? block % 2 : block / 2) * 8;
  }
  static INGOT_DEVICE constexpr int block_depth(int block) {
    return (is_left ? block / 2 : block % 2) * 4 * per_word;
  }

  /// This lane's offset in the tile, for a wave that starts at `first` and `k`.
  static INGOT_DEVICE int start(int first, int k) {
    const unsigned lane = lane_id();
    if constexpr (!loads_blocks) return Tile::offset(first + lane / 4, k + lane % 4 * per_word);
    first += block_position(lane / 8);
    k += block_depth(lane / 8);
    return Tile::depth_fastest ? Tile::offset(first + lane % 8, k) : Tile::offset(first, k + lane % 8);
  }

  INGOT_DEVICE void load(int tile, int start, int k) {
    INGOT_UNROLL
    for (int i = 0; i < extent / 16; ++i) {
      if constexpr (loads_blocks) {
        load_blocks<!Tile::depth_fastest>(words[i], Tile::at(tile, start, Tile::offset(16 * i, k)));
      } else {
        INGOT_UNROLL
        for (int block = 0; block < 4; ++block) {
          words[i][block] = gather(tile, start, 16 * i + block_position(block), k + block_depth(block));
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

template <class TileA, class TileB, int rows, int columns>
struct MmaUnit {
  using A = typename TileA::Type;
  using B = typename TileB::Type;
  using Sum = Choose<is_same<Value<A>, float>, float, int>;
  using Left = MmaFragment<TileA, rows, true>;
  using Right = MmaFragment<TileB, columns, false>;
  static constexpr int step = 32 / sizeof(A);
  static constexpr int run = 2;
  static constexpr int lane_rows = rows / 8;
  static constexpr int lane_columns = columns / 4;
  static constexpr bool chains = sizeof(A) == 2;
  static_assert(wave_size == 32 && rows % 16 == 0 && columns % 16 == 0);

  Sum sums[rows / 16][columns / 8][4] = {};

  INGOT_DEVICE Sum& at(int i, int j) { return sums[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  static INGOT_DEVICE int row(int i) { return 8 * i + static_cast<unsigned>(lane_id()) / 4; }
  static INGOT_DEVICE int column(int j) {
    return j / 2 * 8 + j % 2 + static_cast<unsigned>(lane_id()) % 4 * 2;
  }

  INGOT_DEVICE void add(const Left& left, const Right& right) {
    const Left a = left.rounded();
    const Right b = right.rounded();
    INGOT_UNROLL
    for (int j = 0; j < columns / 8; ++j) {
      INGOT_UNROLL
      for (int turn = 0; turn < rows / 16; ++turn) {
        // Going back and forth lets each instruction reuse an operand of the one before.
        const int i = j % 2 == 0 ? turn : rows / 16 - 1 - turn;
        mma<A, B, Sum>(sums[i][j], a.words[i], b.words[j / 2][j % 2 * 2], b.words[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  template <class Join>
  static INGOT_DEVICE float across_row(float value, Join join) {
    value = join(value, shuffle_xor(value, 1));
    return join(value, shuffle_xor(value, 2));
  }

  /// The sums of the columns from `k`, in 16 bits, as the left operand of another product with these rows.
  template <class Fragment>
  INGOT_DEVICE Fragment as_left(int k) const {
    Fragment fragment;
    INGOT_UNROLL
    for (int i = 0; i < rows / 16; ++i) {
      INGOT_UNROLL
      for (int block = 0; block < 4; ++block) {
        fragment.words[i][block] = encode_vector<A, 2>(sums[i][k / 8 + block / 2] + block % 2 * 2).words[0];
      }
    }
    return fragment;
  }
};
