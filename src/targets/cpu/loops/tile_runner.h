#pragma once

#include <span>
#include <vector>

#include "targets/cpu/loops/tile_program.h"

namespace ingot::cpu {

/// The two axes that a loop's tiles span, and the most that a tile takes of each.
struct Tiling {
  int row_axis = 0;
  int column_axis = 0;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

/// A tile of this many elements leaves room in the first-level cache for a few others.
constexpr std::int64_t tile_elements = 2048;

/// Runs a program's operations over one tile at a time. It belongs to one thread, which may have only one.
///
/// A value that is the same in every row of the tile, or along each row, is computed once and not repeated.
class TileRunner {
 public:
  TileRunner(const Placement& placement, const Tiling& tiling);

  /// The next tile's first point, and its size.
  Extents position;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  /// What `result` instructions read.
  Block results;
  /// False to leave out the stores that an earlier tile of the same rows has made.
  bool stores_per_row = true;

  /// The totals of reductions whose rows span many tiles: `total_count()` for each operation, in the widest
  /// type of its kind.
  std::uint64_t* totals = nullptr;
  std::int64_t total_count() const;

  /// Runs the `pass` that `TileProgram::pass` gave for `level`. Reductions of that level add to `totals`.
  void run(std::span<const int> pass, int level);

  void clear_totals(std::uint64_t* into, int level) const;
  /// Combines one level's totals of some more tiles into `totals`.
  void merge_totals(std::uint64_t* more, int level);

 private:
  using Operation = TileProgram::Operation;

  /// The part of the tile that a value varies over.
  struct Extent {
    std::int64_t rows = 1;
    std::int64_t columns = 1;
    std::int64_t count() const { return rows * columns; }
  };

  Block compute(int number, int level);
  Block load(const Operation& operation);
  Block gather(const Operation& operation);
  Block positions(const Operation& operation);
  Block map(const Operation& operation);
  Block result(const Operation& operation);
  Block check_index(const Operation& operation);
  Block watch(const Operation& operation);
  Block convert_operand(const Operation& operation);
  void convert_run(const Operation& operation, void* in, void* out, std::int64_t count);
  /// The value with an element for each column, in the spare register if it repeats.
  Block written_out(DType type, const Block& value) const;
  Block reduce(const Operation& operation);
  Block reduce_by_totals(int number, int level);
  void add_to_total(const Operation& operation, void* total, void* more, std::int64_t count) const;
  Block reduced_block(const Operation& operation) const;
  void store(const Operation& operation, const Block& value, int view);

  std::int64_t offset_of(int view) const;
  Matrix matrix_of(int view) const;
  Extent extent_of(std::initializer_list<const Block*> values) const;
  Extent extent_of(const Matrix& matrix) const;
  /// An operation's register, as the home of a value of this extent.
  Block register_of(const Operation& operation, Extent extent) const;
  /// Where the operation's first store would put that value, if it can go straight there; or else its
  /// register.
  Block home_of(const Operation& operation, Extent extent) const;
  std::byte* spare_register() const { return registers_ + program_.register_count * register_bytes_; }
  bool is_reduced(int axis) const;

  const Placement& placement_;
  const TileProgram& program_;
  Tiling tiling_;
  std::int64_t register_bytes_;
  std::byte* registers_;
  /// By operation. One that repeats has a stride of 0 or 1.
  std::vector<Block> values_;
};

}  // namespace ingot::cpu
