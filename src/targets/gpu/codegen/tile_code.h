#pragma once

#include <map>
#include <string>
#include <vector>

#include "targets/gpu/codegen/indexing.h"
#include "targets/gpu/codegen/point_code.h"
#include "targets/gpu/codegen/tile.h"

namespace ingot::gpu {

/// What a kernel takes from an epilogue, and gives it, beside the operator's results.
struct Keeping {
  /// The number of a store whose vectors the kernel wants in its own array `parts`, or -1 for none.
  int store = -1;
  /// Whether it goes to memory as well.
  bool is_stored = false;
  /// An instruction whose floats the kernel wants in its array `values`, or -1.
  int value = -1;
  /// Whether a `Row` has its `number`, and a `mean` and a `scale` that the kernel may set.
  bool numbers_rows = false;
  /// The loads that get those two, or -1.
  int mean = -1;
  int scale = -1;
};

/// Writes the pieces of code that take one thread through one tile of a loop or an epilogue.
///
/// The leading axes are "outer": a `Row row` holds where the tile starts along them, in every view. The code
/// finds the tile's start on each later axis in the variable `coordinate(axis)`, unless the tile spans it.
class TileCode {
 public:
  TileCode(const Fused& fused, Tile tile, int outer_rank, Indexing& indexing);

  /// The #include lines that the code needs.
  std::string includes() const;
  /// The members of `Row`, and their values, given the coordinates on the outer axes.
  std::string row_members() const;
  std::vector<std::string> row_values();
  /// Gives `Row` the offsets of the indexed loads among these, whose indices must follow from the row's place
  /// alone. Returns the statements that complete `row`. Call this ahead of `row_members`.
  std::string pick_by_row(const std::vector<int>& loads);

  /// Keeps these loads in the structure `holder`, and returns the members for it. Any other load happens just
  /// before it is used. Call this ahead of the functions below.
  std::string hold(const std::vector<int>& loads, const std::string& holder);
  /// Says that a load needs no memory, since `expression` gives its element.
  void give(int load, std::string expression);
  /// Performs held loads.
  std::string load(const std::vector<int>& loads);
  /// Asks the cache for the first point of those of these loads whose addresses need no other instruction.
  std::string prefetch(const std::vector<int>& loads);
  /// Adds the tile's points to these reductions' members of `totals`.
  std::string accumulate(const std::vector<int>& reductions);
  /// Performs the stores that are `per_row`, or the others.
  std::string store(bool per_row, const Keeping& keeping = {});

 private:
  /// What a store computes at each point, and the function of `Points` that makes vectors of that.
  struct Outgoing {
    int instruction = 0;
    std::string function;
  };

  /// Where a view's element for the point `e` is, past its offset. Its start in `row` is `member`.
  std::string offset_at_point(const View& view, const std::string& member);
  bool needs_row(const View& view) const;
  std::string points_type(DType type, const Access& access) const;
  /// Whether the load takes adjacent pairs backwards. They are then read forwards, as vectors.
  bool swaps_pairs(int load) const;
  View loaded_view(int load) const;
  /// The load's element for the point `e`, from its `Points`.
  std::string element_of(int load, const std::string& points) const;
  std::string load_type(int load) const;
  std::string one_load(int load);
  /// The loads that `targets` need and that nothing holds.
  std::string late_loads(const std::vector<int>& targets);
  Outgoing outgoing(const Store& store, const Access& access) const;
  std::string for_each_point(const std::string& body) const;

  const Fused& fused_;
  Tile tile_;
  int outer_rank_;
  Indexing& indexing_;
  PointCode point_code_;
  std::vector<AxisFlags> varying_;
  /// The views that have a member of `Row`, by its name.
  std::map<std::string, const View*> row_views_;
  std::map<int, std::string> holders_;
  std::vector<int> picked_;
};

/// The numbers of the instructions of a kind.
std::vector<int> instructions_of(const Fused& fused, Instruction::Kind kind);

}  // namespace ingot::gpu
