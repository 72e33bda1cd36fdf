// The tile scheduler and the epilogue of blocked::Update, which the portable and the Hopper kernels share. A
// symmetric update skips the tiles above the diagonal, and a triangular operand its K tiles of zeros.
#pragma once

#include "kernels/triangles/matrix_part.cuh"

struct UpdateTile {
  i64 batch;
  i64 row;
  i64 column;
  /// Among the packed rows of all the batch.
  i64 left_row;
  i64 right_row;
  /// The K tiles, of 128 bytes, that are not all zeros. There are none for a tile with no results.
  int k_tiles;
};

template <class T>
struct UpdateProblem {
  MatrixPart<T> result;
  i64 triangle_row;
  /// Before it is padded to whole K tiles.
  int k;
  /// Columns of tiles that run together, so that both operands stay in the cache.
  int band;
  bool is_symmetric;
  bool adds;
  const void* packed;
  /// For split operands: see `pack_split`.
  const float* measures;

  static INGOT_DEVICE int k_tiles_of(int terms) { return (terms * static_cast<int>(sizeof(T)) + 127) / 128; }

  /// The grid is (batches * tiles of rows * band, bands).
  template <int side>
  INGOT_DEVICE UpdateTile tile() const {
    const int row_tiles = static_cast<int>((result.rows + side - 1) / side);
    const i64 batch = block_id() / band / row_tiles;
    const i64 row = static_cast<i64>(block_id() / band % row_tiles) * side;
    const i64 column = (static_cast<i64>(block_id(1)) * band + block_id() % band) * side;
    const i64 top = batch * (is_symmetric ? result.rows : result.rows + result.columns);
    const int zeros = static_cast<int>(larger<i64>(row - triangle_row, 0));
    const bool exists = column < result.columns && (!is_symmetric || column <= row);
    return {batch,
            row,
            column,
            top + row,
            top + (is_symmetric ? 0 : result.rows) + column,
            exists ? k_tiles_of(k - zeros) : 0};
  }
};

/// Applies one thread's accumulators to the result. `Places` gives their `rows` and `columns`, and the
/// `row(i)` and `column(j)` of each in the tile. `width` adjacent columns are moved as a vector.
template <class T, int side, int width, bool is_split, class Places>
class UpdateResults {
 public:
  using Accumulators = T[Places::rows][Places::columns];

  static INGOT_DEVICE void write(const UpdateProblem<T>& problem, const UpdateTile& tile,
                                 const Places& places, Accumulators& acc) {
    const MatrixPart<T> to = problem.result.from(tile.batch, tile.row, tile.column);
    const int rows = static_cast<int>(smaller<i64>(to.rows, side));
    const int columns = static_cast<int>(smaller<i64>(to.columns, side));
    const bool on_diagonal = problem.is_symmetric && tile.row == tile.column;
    if constexpr (is_split) unscale(problem, tile, places, acc, rows, columns, on_diagonal);
    const bool keeps = !problem.adds || tile.row < problem.triangle_row;
    const T sign = problem.adds ? 1 : -1;
    if (rows == side && columns == side && !on_diagonal) {
      apply<width>(to, places, acc, keeps, sign, [](int, int) { return true; });
    } else {
      apply<1>(to, places, acc, keeps, sign, [&](int row, int column) {
        return row < rows && column < columns && (!on_diagonal || column <= row);
      });
    }
  }

 private:
  /// Tensor cores round towards zero, which adds up most where all terms are positive. So the diagonal takes
  /// the sums that packing made.
  static INGOT_DEVICE void unscale(const UpdateProblem<T>& problem, const UpdateTile& tile,
                                   const Places& places, Accumulators& acc, int rows, int columns,
                                   bool on_diagonal) {
    const float* const left = problem.measures + 2 * tile.left_row;
    const float* const right = problem.measures + 2 * tile.right_row;
    float column_scales[Places::columns];
    INGOT_UNROLL
    for (int j = 0; j < Places::columns; ++j)
      column_scales[j] = right[2 * smaller(places.column(j), columns - 1)];
    INGOT_UNROLL
    for (int i = 0; i < Places::rows; ++i) {
      const Vector<float, 2> measure = load_vector<2>(left + 2 * smaller(places.row(i), rows - 1));
      const int diagonal = on_diagonal ? places.row(i) : -1;
      INGOT_UNROLL
      for (int j = 0; j < Places::columns; ++j)
        acc[i][j] = (places.column(j) == diagonal ? measure[1] : acc[i][j]) * measure[0] * column_scales[j];
    }
  }

  /// All loads come before the first store, so that they are in flight together.
  template <int n, class Exists>
  static INGOT_DEVICE void apply(const MatrixPart<T>& to, const Places& places, Accumulators& acc, bool keeps,
                                 T sign, Exists exists) {
    const auto for_each_vector = [&](auto visit) {
      INGOT_UNROLL
      for (int i = 0; i < Places::rows; ++i) {
        T* const line = to.data + places.row(i) * to.row_stride;
        INGOT_UNROLL
        for (int j = 0; j < Places::columns; j += n)
          visit(line + places.column(j), &acc[i][j], exists(places.row(i), places.column(j)));
      }
    };
    for_each_vector([&](const T* address, T* values, bool is_there) {
      Vector<T, n> old{};
      if (keeps && is_there) old = load_vector<n>(address);
      INGOT_UNROLL
      for (int e = 0; e < n; ++e) values[e] = old[e] + sign * values[e];
    });
    for_each_vector([](T* address, const T* values, bool is_there) {
      if (is_there) store_vector(address, encode_vector<T, n>(values));
    });
  }
};
