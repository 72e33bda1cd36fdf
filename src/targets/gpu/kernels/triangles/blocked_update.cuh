// blocked::Update on packed operands, for any matrix unit. Short runs of terms are summed by the unit, and
// then added to totals, which keeps the rounding error of a deep product near that of a shallow one.
//
// Config gives: T, the result's type; Operand, which is f16 if the operands are split; Unit; the tile's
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
    if (tile.stages == 0) return;

    const i64 depth = problem.stages_of(problem.depth) * Tile::depth;
    const Packed packed = {static_cast<const Operand*>(problem.packed), depth, 1};
    const auto loader = [&](i64 first, i64 count) {
      return Loader(packed, {first, static_cast<int>(smaller<i64>(count, side)), 0, depth});
    };
    Loader left = loader(tile.left_row, problem.result.rows - tile.row);
    Loader right = loader(tile.right_row, problem.result.columns - tile.column);
    const auto fetch = [&](int stage) {
      if (stage < tile.stages) {
        left.copy(offset_of(stage));
        right.copy(offset_of(stage) + Tile::bytes);
        left.advance();
        right.advance();
      }
      commit_copies();
    };

    const Places places = {wave_id() / Config::waves_n * wave_rows,
                           wave_id() % Config::waves_n * wave_columns};
    T totals[Places::rows][Places::columns] = {};
    for (int stage = 0; stage < Config::stages - 1; ++stage) fetch(stage);
    INGOT_NO_UNROLL
    for (int stage = 0; stage < tile.stages; ++stage) {
      wait_for_copies<Config::stages - 2>();
      sync_block();
      fetch(stage + Config::stages - 1);
      multiply(offset_of(stage), places, totals);
    }
    UpdateResults<T, side, smaller(Config::width, Unit::run), is_split, Places>::write(problem, tile, places,
                                                                                       totals);
  }

 private:
  using Operand = typename Config::Operand;
  static constexpr bool is_split = !is_same<Operand, T>;
  static constexpr int side = Config::side;
  static constexpr int wave_rows = side / Config::waves_m;
  static constexpr int wave_columns = side / Config::waves_n;
  /// Terms in a stage.
  static constexpr int terms = 128 / sizeof(T);

  struct Access {
    using Type = Operand;
    static constexpr bool depth_fastest = true;
    static constexpr int width = 16 / sizeof(Operand);
  };
  using Tile = SharedTile<Operand, side, 128 / sizeof(Operand), true>;
  using Packed = StridedMatrix<Access, i64>;
  using Loader = typename Packed::template Loader<Tile, Config::waves_m * Config::waves_n * wave_size>;
  using Unit = typename Config::template Unit<Tile, Tile, wave_rows, wave_columns>;

  struct Places {
    static constexpr int rows = Unit::lane_rows;
    static constexpr int columns = Unit::lane_columns;
    int first_row;
    int first_column;

    INGOT_DEVICE int row(int i) const { return first_row + Unit::row(i); }
    INGOT_DEVICE int column(int j) const { return first_column + Unit::column(j); }
  };

  static INGOT_DEVICE int offset_of(int stage) { return stage % Config::stages * 2 * Tile::bytes; }

  static INGOT_DEVICE void multiply(int stage, const Places& places,
                                    T (&totals)[Places::rows][Places::columns]) {
    const int left_start = Unit::Left::start(places.first_row, 0);
    const int right_start = Unit::Right::start(places.first_column, 0);
    const auto add = [&](Unit& unit, int left_k, int right_k) {
      typename Unit::Left left;
      typename Unit::Right right;
      left.load(stage, left_start, left_k);
      right.load(stage + Tile::bytes, right_start, right_k);
      unit.add(left, right);
    };
    Unit unit;
    if constexpr (is_split) {
      // The small products go first, while the sums are too small to round them away.
      INGOT_UNROLL
      for (int k = 0; k < terms; k += Unit::step) {
        add(unit, terms + k, k);
        add(unit, k, terms + k);
      }
    }
    INGOT_UNROLL
    for (int k = 0; k < terms; k += Unit::step) add(unit, k, k);
    INGOT_UNROLL
    for (int i = 0; i < Places::rows; ++i) {
      INGOT_UNROLL
      for (int j = 0; j < Places::columns; ++j) totals[i][j] += unit.at(i, j);
    }
  }
};
