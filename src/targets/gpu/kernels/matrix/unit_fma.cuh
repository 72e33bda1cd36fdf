// One wave's part of a product, by plain multiplication and addition: any type, and any wave size.
//
// Every unit is a template of two SharedTiles and the wave's rows and columns, with:
//   Left, Right           one `step` of depth of each operand, in registers, with `start` and `load`;
//   add(left, right)      adds their product to the sums, which begin as zero;
//   at(i, j)              this lane's `lane_rows` by `lane_columns` sums, of type `Sum`;
//   row(i), column(j)     where those lie in the wave's part. Columns come in aligned runs of `run`;
//   across_row(x, join)   joins one value from each of the lanes that share a row;
//   chains                whether `as_left` can make the sums the left operand of another product;
//   add_from_tile         optionally, an `add` that loads its right operand itself.
#pragma once

#include "kernels/matrix/shared_tile.cuh"

/// What products of T add up in. Integers are unsigned, so that they wrap.
template <class T>
using SumOf =
    Choose<is_same<Value<T>, float> || is_same<T, double>, Value<T>, Choose<sizeof(T) == 8, u64, u32>>;

template <class Sum, class T>
INGOT_DEVICE Sum to_sum(T element) {
  return static_cast<Sum>(decode(element));
}

/// Rounds once, whether or not the compiler may contract.
template <class Sum>
INGOT_DEVICE Sum multiply_add(Sum a, Sum b, Sum c) {
  if constexpr (is_same<Sum, float>) {
    return fmaf(a, b, c);
  } else if constexpr (is_same<Sum, double>) {
    return fma(a, b, c);
  } else {
    return a * b + c;
  }
}

/// A wave's lanes form a grid of 8 rows.
template <class Tile, int extent, int step, bool is_left>
struct FmaFragment {
  using T = typename Tile::Type;
  static constexpr int lanes = is_left ? 8 : wave_size / 8;
  static constexpr int count = extent / lanes;
  /// How many adjacent positions a lane takes, so that it can load vectors.
  static constexpr int run = Tile::depth_fastest ? 1 : count < step ? count : step;

  SumOf<T> values[count][step];

  static INGOT_DEVICE int lane_position() {
    const unsigned lane = lane_id();
    return (is_left ? lane / (wave_size / 8) : lane % lanes) * run;
  }
  static INGOT_DEVICE constexpr int position(int i) { return i / run * run * lanes + i % run; }
  static INGOT_DEVICE int start(int first, int k) { return Tile::offset(first + lane_position(), k); }

  INGOT_DEVICE void load(int tile, int start, int first_k) {
    constexpr int width = Tile::depth_fastest ? step : run;
    INGOT_UNROLL
    for (int i = 0; i < count; i += run) {
      INGOT_UNROLL
      for (int k = 0; k < step; k += width / run) {
        const auto vector = load_vector<width>(Tile::at(tile, start, Tile::offset(position(i), first_k + k)));
        INGOT_UNROLL
        for (int e = 0; e < width; ++e) values[i + e % run][k + e / run] = to_sum<SumOf<T>>(vector[e]);
      }
    }
  }
};

template <class TileA, class TileB, int rows, int columns>
struct FmaUnit {
  using Sum = SumOf<typename TileA::Type>;
  static constexpr int step = sizeof(Sum) == 8 ? 2 : 4;
  using Left = FmaFragment<TileA, rows, step, true>;
  using Right = FmaFragment<TileB, columns, step, false>;
  static constexpr int run = Right::run;
  static constexpr int lane_rows = Left::count;
  static constexpr int lane_columns = Right::count;
  static constexpr bool chains = false;

  Sum sums[lane_rows][lane_columns] = {};

  INGOT_DEVICE Sum& at(int i, int j) { return sums[i][j]; }
  static INGOT_DEVICE int row(int i) { return Left::lane_position() + Left::position(i); }
  static INGOT_DEVICE int column(int j) { return Right::lane_position() + Right::position(j); }

  INGOT_DEVICE void add(const Left& left, const Right& right) {
    INGOT_UNROLL
    for (int k = 0; k < step; ++k) {
      INGOT_UNROLL
      for (int i = 0; i < lane_rows; ++i) {
        INGOT_UNROLL
        for (int j = 0; j < lane_columns; ++j) {
          sums[i][j] = multiply_add(left.values[i][k], right.values[j][k], sums[i][j]);
          if (k == step - 1) compute_by_now(sums[i][j]);
        }
      }
    }
  }

  template <class Join>
  static INGOT_DEVICE Sum across_row(Sum value, Join join) {
    INGOT_UNROLL
    for (int mask = 1; mask < Right::lanes; mask *= 2) value = join(value, shuffle_xor(value, mask));
    return value;
  }
};
