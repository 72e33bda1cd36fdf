// blocked::Update, the GEMM or SYRK of the blocked Cholesky and triangular solve, on packed operands and any
// MMA. K tiles arrive through a software pipeline. Each is accumulated from zero and then added to totals,
// which keeps the rounding error of a long K near that of a short one. Operands that `pack_split` has split
// in two float16 take three MMAs: high by high, and each high by the other's low.
//
// Config gives: T, the result's type; Operand, which is f16 if the operands are split; Mma; the tile's
// `side`; waves_m, waves_n; stages; and the `width` of the aligned vectors along the result's rows.
#pragma once

#include "kernels/matrix/strided_matrix.cuh"
#include "kernels/triangles/blocked_results.cuh"

template <class Config>
class PackedUpdate {
 public:
  using T = typename Config::T;

  static INGOT_DEVICE void run(const UpdateProblem<T>& problem) {
    pdl_launch_dependents();
    const UpdateTile tile = problem.template tile<side>();
    pdl_wait();
    if (tile.k_tiles == 0) return;

    const i64 padded_k = problem.k_tiles_of(problem.k) * Tile::k_extent;
    const Packed packed = {static_cast<const Operand*>(problem.packed), padded_k, 1};
    const auto loader = [&](i64 first, i64 count) {
      return Loader(packed, {first, static_cast<int>(smaller<i64>(count, side)), 0, padded_k});
    };
    Loader left = loader(tile.left_row, problem.result.rows - tile.row);
    Loader right = loader(tile.right_row, problem.result.columns - tile.column);
    const auto fetch = [&](int stage) {
      if (stage < tile.k_tiles) {
        left.copy(offset_of(stage));
        right.copy(offset_of(stage) + Tile::bytes);
        left.advance();
        right.advance();
      }
      commit_copies();
    };

    const Places places = {wave_id() / Config::waves_n * wave_tile_m,
                           wave_id() % Config::waves_n * wave_tile_n};
    T totals[Places::rows][Places::columns] = {};
    for (int stage = 0; stage < Config::stages - 1; ++stage) fetch(stage);
    INGOT_NO_UNROLL
    for (int stage = 0; stage < tile.k_tiles; ++stage) {
      wait_for_copies<Config::stages - 2>();
      sync_block();
      fetch(stage + Config::stages - 1);
      multiply(offset_of(stage), places, totals);
    }
    UpdateResults<T, side, smaller(Config::width, Mma::run), is_split, Places>::write(problem, tile, places,
                                                                                      totals);
  }

 private:
  using Operand = typename Config::Operand;
  static constexpr bool is_split = !is_same<Operand, T>;
  static constexpr int side = Config::side;
  static constexpr int wave_tile_m = side / Config::waves_m;
  static constexpr int wave_tile_n = side / Config::waves_n;
  /// How much of K a stage holds.
  static constexpr int tile_k = 128 / sizeof(T);

  struct Access {
    using Type = Operand;
    static constexpr bool k_major = true;
    static constexpr int width = 16 / sizeof(Operand);
  };
  using Tile = SharedTile<Operand, side, 128 / sizeof(Operand), true>;
  using Packed = StridedMatrix<Access, i64>;
  using Loader = typename Packed::template Loader<Tile, Config::waves_m * Config::waves_n * wave_size>;
  using Mma = typename Config::template Mma<Tile, Tile, wave_tile_m, wave_tile_n>;

  struct Places {
    static constexpr int rows = Mma::lane_rows;
    static constexpr int columns = Mma::lane_columns;
    int first_row;
    int first_column;

    INGOT_DEVICE int row(int i) const { return first_row + Mma::row(i); }
    INGOT_DEVICE int column(int j) const { return first_column + Mma::column(j); }
  };

  static INGOT_DEVICE int offset_of(int stage) { return stage % Config::stages * 2 * Tile::bytes; }

  static INGOT_DEVICE void multiply(int stage, const Places& places,
                                    T (&totals)[Places::rows][Places::columns]) {
    const int left_start = Mma::FragmentA::start(places.first_row, 0);
    const int right_start = Mma::FragmentB::start(places.first_column, 0);
    const auto add = [&](Mma& mma, int left_k, int right_k) {
      typename Mma::FragmentA left;
      typename Mma::FragmentB right;
      left.load(stage, left_start, left_k);
      right.load(stage + Tile::bytes, right_start, right_k);
      mma.add(left, right);
    };
    Mma mma;
    if constexpr (is_split) {
      // The small products go first, while the accumulators are too small to round them away.
      INGOT_UNROLL
      for (int k = 0; k < tile_k; k += Mma::step) {
        add(mma, tile_k + k, k);
        add(mma, k, tile_k + k);
      }
    }
    INGOT_UNROLL
    for (int k = 0; k < tile_k; k += Mma::step) add(mma, k, k);
    INGOT_UNROLL
    for (int i = 0; i < Places::rows; ++i) {
      INGOT_UNROLL
      for (int j = 0; j < Places::columns; ++j) totals[i][j] += mma.at(i, j);
    }
  }
};
