// The wave-level MMA (matrix multiply-accumulate) without tensor cores: each lane adds outer products to a
// tile in its registers, with FMAs. It takes any type and any wave size.
//
// Kernels are written over this interface, and so name no instruction. Every MMA is a template of two
// SharedTiles and the wave tile's M and N, with:
//   FragmentA, FragmentB  one `step` of K of each operand, in registers, with `start` and `load`;
//   add(left, right)      adds the fragments' product to the accumulators, which begin as zero;
//   at(i, j)              this lane's `lane_rows` by `lane_columns` accumulators, of type `Accumulator`;
//   row(i), column(j)     where those lie in the wave tile. Columns come in aligned runs of `run`;
//   across_row(x, join)   reduces one value from each of the lanes that share a row;
//   chains                whether `as_fragment_a` can make the accumulators operand A of another GEMM;
//   add_from_tile         optionally, an `add` that loads fragment B itself;
//   Stored                optionally, another layout for a tile in shared memory;
//   mainloop              if it `has_mainloop`, the tiled GEMM's, prologue included.
#pragma once

#include "kernels/matrix/shared_tile.cuh"

/// What products of T accumulate in. Integers are unsigned, so that they wrap.
template <class T>
using AccumulatorOf =
    Choose<is_same<Value<T>, float> || is_same<T, double>, Value<T>, Choose<sizeof(T) == 8, u64, u32>>;

template <class Accumulator, class T>
INGOT_DEVICE Accumulator to_accumulator(T element) {
  return static_cast<Accumulator>(decode(element));
}

/// Rounds once, whether or not the compiler may contract.
template <class Accumulator>
INGOT_DEVICE Accumulator multiply_add(Accumulator a, Accumulator b, Accumulator c) {
  if constexpr (is_same<Accumulator, float>) {
    return fmaf(a, b, c);
  } else if constexpr (is_same<Accumulator, double>) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

/// A wave's lanes form a grid of 8 rows.
template <class Tile, int extent, int step, bool is_left>
struct SimtFragment {
  using T = typename Tile::Type;
  static constexpr int lanes = is_left ? 8 : wave_size / 8;
  static constexpr int count = extent / lanes;
  /// How many adjacent positions a lane takes, so that it can load vectors.
  static constexpr int run = Tile::k_major ? 1 : count < step ? count : step;

  AccumulatorOf<T> values[count][step];

  static INGOT_DEVICE int lane_position() {
    const unsigned lane = lane_id();
    return (is_left ? lane / (wave_size / 8) : lane % lanes) * run;
  }
  static INGOT_DEVICE constexpr int position(int i) { return i / run * run * lanes + i % run; }
  static INGOT_DEVICE int start(int first, int k) { return Tile::offset(first + lane_position(), k); }

  INGOT_DEVICE void load(int tile, int start, int first_k) {
    constexpr int width = Tile::k_major ? step : run;
    INGOT_UNROLL
    for (int i = 0; i < count; i += run) {
      INGOT_UNROLL
      for (int k = 0; k < step; k += width / run) {
        const auto vector = load_vector<width>(Tile::at(tile, start, Tile::offset(position(i), first_k + k)));
        INGOT_UNROLL
        for (int e = 0; e < width; ++e)
          values[i + e % run][k + e / run] = to_accumulator<AccumulatorOf<T>>(vector[e]);
      }
    }
  }
};

template <class TileA, class TileB, int tile_m, int tile_n>
struct SimtMma {
  using Accumulator = AccumulatorOf<typename TileA::Type>;
  static constexpr int step = sizeof(Accumulator) == 8 ? 2 : 4;
  using FragmentA = SimtFragment<TileA, tile_m, step, true>;
  using FragmentB = SimtFragment<TileB, tile_n, step, false>;
  static constexpr int run = FragmentB::run;
  static constexpr int lane_rows = FragmentA::count;
  static constexpr int lane_columns = FragmentB::count;
  static constexpr bool chains = false;

  Accumulator acc[lane_rows][lane_columns] = {};

  INGOT_DEVICE Accumulator& at(int i, int j) { return acc[i][j]; }
  static INGOT_DEVICE int row(int i) { return FragmentA::lane_position() + FragmentA::position(i); }
  static INGOT_DEVICE int column(int j) { return FragmentB::lane_position() + FragmentB::position(j); }

  INGOT_DEVICE void add(const FragmentA& left, const FragmentB& right) {
    INGOT_UNROLL
    for (int k = 0; k < step; ++k) {
      INGOT_UNROLL
      for (int i = 0; i < lane_rows; ++i) {
        INGOT_UNROLL
        for (int j = 0; j < lane_columns; ++j) {
          acc[i][j] = multiply_add(left.values[i][k], right.values[j][k], acc[i][j]);
          if (k == step - 1) compute_by_now(acc[i][j]);
        }
      }
    }
  }

  template <class Join>
  static INGOT_DEVICE Accumulator across_row(Accumulator value, Join join) {
    INGOT_UNROLL
    for (int mask = 1; mask < FragmentB::lanes; mask *= 2) value = join(value, shuffle_xor(value, mask));
    return value;
  }
};
