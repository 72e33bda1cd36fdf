#pragma once

#include <vector>

#include "schedule/fused.h"
#include "targets/cpu/kernel.h"

namespace ingot::cpu {

/// A fused loop, prepared to run one instruction at a time over tiles of its points.
struct TileProgram {
  /// With `whole_rows`, each row of a tile must be a row of the loop, of at least a vector's elements.
  TileProgram(Fused fused, const Routines& routines, bool whole_rows = false);

  struct Operation {
    Instruction instruction;
    /// The type that its tile has: the held type, or the stored one for a copy or at the end of a shortcut.
    DType type = DType::f32;
    /// True for a load that is only stored again.
    bool is_copy = false;
    /// The function of a `map`, or the one that a `reduce` combines with.
    Map map = nullptr;
    /// As a Shortcut has them.
    ByteEncoding encoding;
    float epsilon = 0;
    bool takes_whole_rows = false;
    int register_number = 0;
    /// The number of its view, or -1.
    int view = -1;
    /// The numbers of the views that it is stored to.
    std::vector<int> stores;
    /// How many reductions lie on the longest path to it, itself included.
    int level = 0;
    /// A literal's value.
    std::uint64_t bits = 0;
  };

  /// Two passes that are no level of reductions: the stores when the totals are known, and all the work at
  /// once.
  static constexpr int storing_pass = 0;
  static constexpr int only_pass = -1;

  /// The operations that the reductions of one level need. Earlier reductions come without their operands.
  std::vector<int> pass(int level) const;

  const Routines& routines;
  Shape shape;
  int reduced_rank = 0;
  std::vector<Operation> operations;
  std::vector<View> views;
  /// For each view, whether it is a store that takes one value for each row of the loop.
  std::vector<bool> stored_per_row;
  int register_count = 0;
  int levels = 0;
};

/// A program's sizes and addresses for one run. It has one more axis, of size 1, for tiles that lack one.
struct Placement {
  Placement(const TileProgram& program, const Frame& frame);

  std::int64_t stride(int view, int axis) const { return strides[view * shape.size() + axis]; }
  int spare_axis() const { return static_cast<int>(shape.size()) - 1; }

  const TileProgram& program;
  const Frame& frame;
  Extents shape;
  Extents offsets;
  /// Zero on axes of size 1.
  Extents strides;
};

}  // namespace ingot::cpu
