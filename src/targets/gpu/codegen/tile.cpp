// Vectorisation: finds the widest aligned accesses for each view by itself, so that one awkward operand does
// not narrow the others.
#include "targets/gpu/codegen/tile.h"

#include <algorithm>
#include "targets/gpu/codegen/indexing.h"

namespace ingot::gpu {
namespace {

constexpr int vector_bytes = 16;

/// The widest vectors for which every tile starts on a boundary.
int tile_alignment(const View& view, const Tile& tile, const Dim& shift) {
  int width = power_of_two_in(view.offset, vector_bytes / static_cast<int>(size_of(view.dtype)));
  width = power_of_two_in(shift, width);
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == tile.extents[axis]) continue;
    width = power_of_two_in(view.strides[axis] * tile.extents[axis], width);
  }
  return width;
}

bool covers_tile(const Access& access, const Tile& tile, const std::vector<Dim>& offsets,
                 const AxisFlags& barred) {
  if (tile.points() % (access.step * access.width) != 0) return false;
  for (int point = 0; point < tile.points(); ++point) {
    const int place = point / access.step % access.width;
    const int first = point - place * access.step;
    if (offsets[first].known_divisor() % access.width != 0 || offsets[point] != offsets[first] + place) {
      return false;
    }
    for (int axis = 0; axis < std::ssize(barred); ++axis) {
      if (barred[axis] && tile.coordinate(point, axis) != tile.coordinate(first, axis)) return false;
    }
  }
  return true;
}

}  // namespace

int Tile::step(int axis) const {
  int step = 1;
  for (int later = axis + 1; later < std::ssize(extents); ++later) step *= extents[later];
  return step;
}

AxisFlags moving_axes(const View& view) {
  AxisFlags moving(view.rank());
  for (int axis = 0; axis < view.rank(); ++axis)
    moving[axis] = view.shape[axis] != 1 && view.strides[axis] != 0;
  return moving;
}

std::vector<AxisFlags> varying_axes(const Fused& fused) {
  using Kind = Instruction::Kind;
  const int rank = static_cast<int>(fused.shape.size());
  std::vector<AxisFlags> varying;
  for (const Instruction& instruction : fused.instructions) {
    const bool has_view = instruction.kind == Kind::load || instruction.kind == Kind::position;
    AxisFlags axes =
        has_view ? moving_axes(instruction.view) : AxisFlags(rank, instruction.kind == Kind::result);
    const int followed_rank = instruction.kind == Kind::reduce ? rank - fused.reduced_rank : rank;
    for (const int read : reads_of(instruction)) {
      for (int axis = 0; axis < followed_rank; ++axis) axes[axis] = axes[axis] || varying[read][axis];
    }
    varying.push_back(std::move(axes));
  }
  return varying;
}

std::vector<bool> following_data(const Fused& fused) {
  std::vector<bool> follows;
  for (const Instruction& instruction : fused.instructions) {
    follows.push_back(
        instruction.kind == Instruction::Kind::load || instruction.kind == Instruction::Kind::result ||
        std::ranges::any_of(instruction.operands, [&](int operand) { return follows[operand]; }));
  }
  return follows;
}

Access widest_access(const View& view, const Tile& tile, const AxisFlags& barred, const Dim& shift) {
  std::vector<Dim> offsets(tile.points());
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (tile.extents[axis] == 1) continue;
    for (int point = 0; point < tile.points(); ++point) {
      offsets[point] += view.strides[axis] * tile.coordinate(point, axis);
    }
  }
  for (int width = tile_alignment(view, tile, shift); width > 1; width /= 2) {
    for (int axis = 0; axis < view.rank(); ++axis) {
      const Access access{width, tile.step(axis)};
      const bool adjacent = tile.extents[axis] > 1 && view.strides[axis] == 1;
      if (adjacent && covers_tile(access, tile, offsets, barred)) return access;
    }
  }
  return {};
}

}  // namespace ingot::gpu
