// kernels/norms/extras.cuh for the layout of wgmma's accumulators, in which a quad has a few rows of a tile.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/norms/extras.cuh"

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

/// For a GEMM's `Place`, whose rows count up from `first_row` and end at `row_count`.
template <class Epilogue, int rows, int groups>
  requires(has_group_moments<Epilogue>)
struct TileExtras<Epilogue, rows, groups> {
  using Moments = typename Epilogue::GroupMoments;

  Vector<typename Moments::Stored, 8> stored[rows] = {};

  INGOT_DEVICE void store(int r, int /*group*/, const auto&... operands) {
    Epilogue::store(operands..., &stored[r]);
  }

  INGOT_DEVICE void end_group(const Arguments& args, const auto& place, int group, int columns) {
    // Each warp has a slot for its warpgroup's block of rows, in each image that the block meets.
    constexpr u32 height = 32 * rows;
    const int block = place.first_row / height;
    const int first = block * height;
    const int last = smaller<int>(first + height, place.row_count) - 1;
    const Divisor pixels = Moments::pixels(args);
    const int column = place.first_column + group * moment_columns;
    const int last_image = last < first ? -1 : pixels.divide(last);
    INGOT_NO_UNROLL
    for (int image = pixels.divide(first); image <= last_image; ++image) {
      const int start = image * pixels.value;
      ColumnSums<Moments> sums;
      INGOT_UNROLL
      for (int r = 0; r < rows; ++r) {
        if (place.has(r) && static_cast<u32>(place.row(r) - start) < pixels.value) sums.add(stored[r]);
      }
      const int slot = 4 * (block - start / height) + wave_id() % 4;
      // An image may meet one block fewer than it has slots for.
      const bool clears = last - start + 1 >= pixels.value && slot + 4 < Moments::slots(args);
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

/// The extras of a warpgroup that keeps its columns, and walks through patches of one image after another.
template <class Epilogue, int groups>
struct WalkExtras {
  INGOT_DEVICE WalkExtras(const Arguments& /*args*/, int /*worker*/, int /*first_column*/, int /*columns*/) {}

  INGOT_DEVICE TileExtras<Epilogue, 2, groups> for_patch(int /*image*/) const { return {}; }
  INGOT_DEVICE void finish() const {}
};

/// A GroupNorm's sums then stay in registers until the image changes. Each warp has one slot in every image.
template <class Epilogue, int groups>
  requires(has_group_moments<Epilogue>)
class WalkExtras<Epilogue, groups> {
 public:
  INGOT_DEVICE WalkExtras(const Arguments& args, int worker, int first_column, int columns)
      : args_(args), slot_(4 * worker + wave_id() % 4), first_column_(first_column), columns_(columns) {
    pdl_wait();
    INGOT_NO_UNROLL
    for (image_ = Moments::images(args) - 1; image_ >= 0; --image_) finish();
  }

  INGOT_DEVICE WalkExtras& for_patch(int image) {
    if (image != image_ && image_ >= 0) finish();
    image_ = image;
    return *this;
  }

  INGOT_DEVICE void store(int /*r*/, int group, const auto&... operands) {
    Vector<typename Moments::Stored, 8> stored;
    Epilogue::store(operands..., &stored);
    sums_[group].add(stored);
  }

  INGOT_DEVICE void end_group(const auto&...) {}
  INGOT_DEVICE void end_tile(const auto&...) {}

  /// Leaves the present image's sums, and starts again from zero.
  INGOT_DEVICE void finish() {
    INGOT_UNROLL
    for (int group = 0; group < groups; ++group) {
      const int column = first_column_ + group * moment_columns;
      sums_[group].template leave<4>(args_, image_, slot_, column, column < columns_);
      sums_[group] = {};
    }
  }

 private:
  using Moments = typename Epilogue::GroupMoments;

  const Arguments& args_;
  const int slot_;
  const int first_column_;
  const int columns_;
  int image_;
  ColumnSums<Moments> sums_[groups];
};
