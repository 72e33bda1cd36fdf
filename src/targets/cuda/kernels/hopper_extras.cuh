// kernels/norms/extras.cuh for the layout of wgmma's accumulators, in which a quad has a few rows of a tile.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/norms/extras.cuh"

/// The rows of one warpgroup, each of whose warps has a slot of a GroupNorm's sums in each image that they
/// meet.
struct RowBlock {
  /// Rows of the first and the last of those images.
  int first;
  int last;
  /// Among the blocks of all rows if it is a run of `rows` rows. If that is 0, among those of its one image.
  int number;
  int rows;

  static INGOT_DEVICE RowBlock around(int row, int rows, int row_count) {
    const int number = static_cast<u32>(row) / rows;
    return {number * rows, smaller(number * rows + rows, row_count) - 1, number, rows};
  }

  INGOT_DEVICE int number_in_image(int start) const { return rows == 0 ? number : number - start / rows; }
};

/// Gives a thread's rows their means and scales, if the epilogue wants those.
template <class Epilogue, int rows>
struct TileNorm {
  static constexpr int registers = 0;

  INGOT_DEVICE void before_mainloop(const auto&...) {}
  INGOT_DEVICE void after_mainloop(const auto&...) {}
};

template <class Epilogue, int rows>
  requires(has_row_norm<Epilogue>)
struct TileNorm<Epilogue, rows> {
  using Norm = typename Epilogue::RowNorm;

  RowParts<Norm, 4> parts[rows];

  /// The loads return behind a pipeline's worth of TMA's, so the mainloop waits for them only if it must.
  static constexpr int held = rows * (sizeof(RowParts<Norm, 4>) / 4 - 4);
  static constexpr bool waits = held > Epilogue::spare_registers + 4;
  /// What it keeps through the mainloop.
  static constexpr int registers = waits ? 2 * rows : held;

  INGOT_DEVICE void before_mainloop(const Arguments& args, typename Epilogue::Row (&found)[rows],
                                    int column) {
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) parts[r].load(args, found[r].number);
    if constexpr (waits) join(args, found, column);
  }

  INGOT_DEVICE void after_mainloop(const Arguments& args, typename Epilogue::Row (&found)[rows], int column) {
    if constexpr (!waits) join(args, found, column);
  }

  INGOT_DEVICE void join(const Arguments& args, typename Epilogue::Row (&found)[rows], int column) const {
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) parts[r].join(args, found[r]);
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      if (column == 0) store_row_statistics<Norm>(args, found[r]);
    }
  }
};

/// Takes a thread's calls of the generated `store` for one tile. A group is one vector of each of its rows.
template <class Epilogue, int rows, int groups>
struct TileExtras {
  INGOT_DEVICE void store(int /*r*/, int /*group*/, const auto&... operands) { Epilogue::store(operands...); }
  INGOT_DEVICE void end_group(const auto&...) {}
  INGOT_DEVICE void end_tile(const auto&...) {}
};

template <class Epilogue, int rows, int groups>
  requires(has_row_moments<Epilogue>)
struct TileExtras<Epilogue, rows, groups> {
  RowSums sums[rows];

  INGOT_DEVICE void store(int r, int group, const auto&... operands) {
    float values[8];
    Epilogue::store(operands..., values);
    sums[r].add(values, group == 0);
  }

  INGOT_DEVICE void end_group(const auto&...) {}

  INGOT_DEVICE void end_tile(const Arguments& args, const auto& place, const auto& found, int columns) {
    const int first = static_cast<u32>(place.first_column) / moment_columns;
    const int runs = smaller(groups, columns / moment_columns - first);
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      sums[r].template leave<typename Epilogue::RowMoments, groups>(args, found[r].number, first, runs,
                                                                    place.has(r));
    }
  }
};

template <class Epilogue, int rows, int groups>
  requires(has_group_moments<Epilogue>)
struct TileExtras<Epilogue, rows, groups> {
  using Moments = typename Epilogue::GroupMoments;

  Vector<typename Moments::Stored, 8> stored[rows] = {};

  INGOT_DEVICE void store(int r, int /*group*/, const auto&... operands) {
    Epilogue::store(operands..., &stored[r]);
  }

  INGOT_DEVICE void end_group(const Arguments& args, const auto& place, int group, int columns) {
    const RowBlock block = place.block();
    const Divisor pixels = Moments::pixels(args);
    const int column = place.first_column + group * moment_columns;
    const int last_image = block.last < block.first ? -1 : pixels.divide(block.last);
    INGOT_NO_UNROLL
    for (int image = pixels.divide(block.first); image <= last_image; ++image) {
      const int start = image * pixels.value;
      ColumnSums<Moments> sums;
      INGOT_UNROLL
      for (int r = 0; r < rows; ++r) {
        if (place.has(r) && static_cast<u32>(place.row(r) - start) < pixels.value) sums.add(stored[r]);
      }
      const int slot = 4 * block.number_in_image(start) + wave_id() % 4;
      // An image may meet one block fewer than it has slots for.
      const bool clears =
          block.rows > 0 && block.last - start + 1 >= pixels.value && slot + 4 < Moments::slots(args);
      sums.template leave<4>(args, image, slot, column, column < columns, clears ? 4 : 0);
    }
  }

  INGOT_DEVICE void end_tile(const auto&...) {}
};

/// The heads wait until all are rounded, which frees half of the accumulators' registers for their loops.
template <class Epilogue, int rows, int groups>
  requires(has_heads<Epilogue>)
struct TileExtras<Epilogue, rows, groups> {
  using Heads = typename Epilogue::Heads;

  typename Heads::Head heads[groups / Heads::parts][rows] = {};

  INGOT_DEVICE void store(int r, int group, const auto&... operands) {
    Epilogue::store(operands..., &heads[group / Heads::parts][r][group % Heads::parts]);
  }

  INGOT_DEVICE void end_group(const auto&...) {}

  INGOT_DEVICE void end_tile(const Arguments& args, const auto& place, const auto& found, int columns) {
    typename Epilogue::Index numbers[rows];
    bool exists[rows];
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      numbers[r] = found[r].number;
      exists[r] = place.has(r);
    }
    const int first = place.first_column / moment_columns * moment_columns;
    constexpr int registers = Epilogue::spare_registers + 4 * rows * groups - 16;
    Heads::template run<Heads, registers>(
        args, first, smaller(groups / Heads::parts, (columns - first) / Heads::size), numbers, exists, heads);
  }
};
