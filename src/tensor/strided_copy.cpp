#include "tensor/strided_copy.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "base/parallel.h"

namespace ingot {
namespace {

struct Axis {
  std::int64_t size = 1;
  std::int64_t from = 0;
  std::int64_t to = 0;
};

/// The axes in the destination's order, with those that both sides walk as one merged.
std::vector<Axis> merged_axes(const Tensor& from, const Tensor& to) {
  std::vector<Axis> axes;
  for (int i = 0; i < from.rank(); ++i) {
    if (from.shape()[i] != 1) axes.push_back({from.shape()[i], from.strides()[i], to.strides()[i]});
  }
  std::ranges::stable_sort(axes, std::greater(), [](const Axis& axis) { return std::abs(axis.to); });
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (!merged.empty() && merged.back().from == axis.from * axis.size &&
        merged.back().to == axis.to * axis.size) {
      merged.back() = {merged.back().size * axis.size, axis.from, axis.to};
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

template <int size>
void copy_tile(const char* from, char* to, Axis rows, Axis columns) {
  for (std::int64_t row = 0; row < rows.size; ++row, from += rows.from * size, to += rows.to * size) {
    if (columns.from == 1 && columns.to == 1) {
      std::memcpy(to, from, columns.size * size);
      continue;
    }
    for (std::int64_t i = 0; i < columns.size; ++i) {
      std::memcpy(to + i * columns.to * size, from + i * columns.from * size, size);
    }
  }
}

}  // namespace

void copy_on_host(const Tensor& from, const Tensor& to) {
  if (from.elements() == 0) return;
  std::vector<Axis> outer = merged_axes(from, to);
  while (outer.size() < 2) outer.insert(outer.begin(), Axis());
  const Axis columns = outer.back();
  outer.pop_back();
  // Tiles span the axis that the source walks fastest too, so that a transpose uses whole cache lines.
  const auto fastest =
      std::ranges::min_element(outer, {}, [](const Axis& axis) { return std::abs(axis.from); });
  const Axis rows = *fastest;
  outer.erase(fastest);

  constexpr std::int64_t tile_side = 32;
  constexpr std::int64_t elements_per_task = 1 << 16;
  const bool transposes = rows.size > 1 && std::abs(rows.from) < std::abs(columns.from);
  const std::int64_t tile_columns = std::min(columns.size, transposes ? tile_side : elements_per_task);
  const std::int64_t tile_rows = std::min(rows.size, divide_up(tile_side * tile_side, tile_columns));
  const std::int64_t column_tiles = divide_up(columns.size, tile_columns);
  const std::int64_t row_tiles = divide_up(rows.size, tile_rows);
  const std::int64_t tiles = from.elements() / (rows.size * columns.size) * row_tiles * column_tiles;
  const auto size = static_cast<std::int64_t>(size_of(from.dtype()));
  const auto copy_one = size == 1   ? copy_tile<1>
                        : size == 2 ? copy_tile<2>
                        : size == 4 ? copy_tile<4>
                                    : copy_tile<8>;

  parallel_for(tiles, divide_up(elements_per_task, tile_rows * tile_columns),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t tile = begin; tile < end; ++tile) {
                   const std::int64_t column = tile % column_tiles * tile_columns;
                   const std::int64_t row = tile / column_tiles % row_tiles * tile_rows;
                   std::int64_t source = row * rows.from + column * columns.from;
                   std::int64_t destination = row * rows.to + column * columns.to;
                   std::int64_t rest = tile / column_tiles / row_tiles;
                   for (auto axis = outer.rbegin(); axis != outer.rend(); rest /= axis->size, ++axis) {
                     source += rest % axis->size * axis->from;
                     destination += rest % axis->size * axis->to;
                   }
                   copy_one(from.data_as<char>() + source * size, to.data_as<char>() + destination * size,
                            {std::min(tile_rows, rows.size - row), rows.from, rows.to},
                            {std::min(tile_columns, columns.size - column), columns.from, columns.to});
                 }
               });
}

}  // namespace ingot
