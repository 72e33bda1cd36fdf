// Chooses tiles for a fused loop, and shares them among threads. A tile spans two axes, picked so that its
// views are contiguous, or else so that a transpose stays in cache. A reduction whose rows fit a tile takes
// one pass. Longer rows take one for each level of dependent reductions, and a last one to store.
#include <algorithm>
#include <cstdlib>
#include <memory>
#include <optional>

#include "base/check.h"
#include "base/parallel.h"
#include "targets/cpu/loops/padding.h"
#include "targets/cpu/loops/tile_runner.h"

namespace ingot::cpu {
namespace {

/// An axis shorter than this wastes most of a vector.
constexpr std::int64_t short_axis = 8;
/// A row of up to this many elements stays in the second-level cache, and is computed in one pass.
constexpr std::int64_t longest_cached_row = 32768;
/// Each column of a tile is summed in float32, so a taller tile would lose accuracy.
constexpr std::int64_t tallest_reduced_tile = 256;
/// Less work than this is not worth waking another thread for.
constexpr std::int64_t elements_per_task = 16384;

/// The longest of the axes from `first` to before `end`, other than `excluded`; or else the spare one.
int longest_axis(const Placement& placement, int first, int end, int excluded = -1) {
  int best = placement.spare_axis();
  for (int axis = end - 1; axis >= first; --axis) {
    if (axis != excluded && placement.shape[axis] > placement.shape[best]) best = axis;
  }
  return best;
}

/// How many views have their elements adjacent along `axis`.
int adjacent_views(const Placement& placement, int axis) {
  int count = 0;
  for (int view = 0; view < std::ssize(placement.offsets); ++view)
    count += placement.stride(view, axis) == 1 ? 1 : 0;
  return count;
}

/// The axis along which a view that jumps on `column_axis` is adjacent, or -1.
int transposed_axis(const Placement& placement, int column_axis) {
  for (int view = 0; view < std::ssize(placement.offsets); ++view) {
    if (std::abs(placement.stride(view, column_axis)) <= 1) continue;
    for (int axis = 0; axis < placement.spare_axis(); ++axis) {
      if (placement.stride(view, axis) == 1) return axis;
    }
  }
  return -1;
}

Tiling sized(const Placement& placement, int row_axis, int column_axis, std::int64_t most_columns) {
  const std::int64_t columns = std::min(placement.shape[column_axis], most_columns);
  return {row_axis, column_axis,
          std::clamp<std::int64_t>(tile_elements / columns, 1, placement.shape[row_axis]), columns};
}

/// The view of a load that takes its place along this axis from an index alone, or -1.
int gathered_view(const Placement& placement, int axis) {
  for (const TileProgram::Operation& operation : placement.program.operations) {
    if (operation.instruction.index >= 0 && placement.stride(operation.view, axis) == 0)
      return operation.view;
  }
  return -1;
}

/// Of the axes that are not short, that of a view's smallest stride other than zero; or -1.
int closest_axis(const Placement& placement, int view) {
  int best = -1;
  for (int axis = 0; axis < placement.spare_axis(); ++axis) {
    const std::int64_t stride = std::abs(placement.stride(view, axis));
    if (stride != 0 && placement.shape[axis] >= short_axis &&
        (best < 0 || stride < std::abs(placement.stride(view, best))))
      best = axis;
  }
  return best;
}

/// Rows that share their indices share the work of reading them. Those that are adjacent in the source are
/// transposed, which takes a vector of them.
Tiling tile_gather(const Placement& placement, int view, int row_axis, int column_axis) {
  constexpr std::int64_t vector = 16;
  const std::int64_t most_rows = placement.stride(view, row_axis) == 1 ? 2 * vector - 1 : 8;
  const std::int64_t size = placement.shape[row_axis];
  const std::int64_t rows = size <= most_rows ? size : std::min(most_rows, vector);
  return sized(placement, row_axis, column_axis, tile_elements / rows / vector * vector);
}

Tiling tile_elementwise(const Placement& placement) {
  const Extents& shape = placement.shape;
  const int rank = placement.spare_axis();
  const bool ends_short = rank == 0 || shape[rank - 1] < short_axis;
  // The two fastest axes together are one run of memory, which a copy can interleave in vectors.
  if (ends_short && rank > 1 && shape[rank - 1] > 1 && shape[rank - 2] * shape[rank - 1] >= tile_elements / 8)
    return sized(placement, rank - 1, rank - 2, tile_elements / shape[rank - 1]);
  const int column_axis = ends_short ? longest_axis(placement, 0, rank) : rank - 1;
  if (const int row_axis = transposed_axis(placement, column_axis); row_axis >= 0) {
    constexpr std::int64_t square_rows = 32;
    return sized(placement, row_axis, column_axis, tile_elements / std::min(shape[row_axis], square_rows));
  }
  const bool neighbour_fills =
      column_axis > 0 && shape[column_axis - 1] * shape[column_axis] >= tile_elements / 4;
  const int row_axis =
      neighbour_fills && column_axis < rank ? column_axis - 1 : longest_axis(placement, 0, rank, column_axis);
  const int view = gathered_view(placement, column_axis);
  if (view < 0) return sized(placement, row_axis, column_axis, tile_elements);
  const int sharing_axis = closest_axis(placement, view);
  const bool fills = sharing_axis >= 0 && shape[sharing_axis] * shape[column_axis] >= tile_elements / 8;
  return tile_gather(placement, view, fills ? sharing_axis : row_axis, column_axis);
}

Tiling tile_reduction(const Placement& placement, int kept_rank) {
  const Extents& shape = placement.shape;
  const int rank = placement.spare_axis();
  const int reduced = shape[rank - 1] >= short_axis ? rank - 1 : longest_axis(placement, kept_rank, rank);
  const int kept = kept_rank > 0 && shape[kept_rank - 1] >= short_axis
                       ? kept_rank - 1
                       : longest_axis(placement, 0, kept_rank);
  const auto jumps = [&](int view) { return std::abs(placement.stride(view, reduced)) > 1; };
  // Each row ends with a sum across a vector's lanes, so even a row of a few vectors is better transposed.
  bool along_kept = shape[reduced] < 2 * short_axis && shape[kept] > shape[reduced];
  for (int view = 0; view < std::ssize(placement.offsets) && !along_kept; ++view) {
    along_kept = jumps(view) && placement.stride(view, kept) == 1 && shape[kept] >= short_axis &&
                 adjacent_views(placement, reduced) < adjacent_views(placement, kept);
  }
  if (along_kept) {
    const int row_axis = longest_axis(placement, kept_rank, rank);
    const std::int64_t rows = std::min(shape[row_axis], tallest_reduced_tile);
    constexpr std::int64_t vector_multiple = 32;
    return {row_axis, kept, rows, std::min(shape[kept], round_up(tile_elements / rows, vector_multiple))};
  }
  const int other_reduced = longest_axis(placement, kept_rank, rank, reduced);
  Tiling tiling = sized(placement, other_reduced != rank ? other_reduced : kept, reduced,
                        shape[reduced] <= longest_cached_row ? longest_cached_row : tile_elements);
  if (other_reduced != rank) tiling.rows = std::min(tiling.rows, tallest_reduced_tile);
  return tiling;
}

/// The tiles along some of a loop's axes, numbered with the last axis fastest.
class TileGrid {
 public:
  TileGrid(const Placement& placement, const Tiling& tiling, int first_axis, int end_axis)
      : shape_(placement.shape), tiling_(tiling), first_axis_(first_axis), end_axis_(end_axis) {
    for (int axis = first_axis; axis < end_axis; ++axis) count_ *= divide_up(shape_[axis], step(axis));
  }

  std::int64_t count() const { return count_; }

  void move(TileRunner& runner, std::int64_t number) const {
    for (int axis = end_axis_ - 1; axis >= first_axis_; --axis) {
      const std::int64_t tiles = divide_up(shape_[axis], step(axis));
      runner.position[axis] = number % tiles * step(axis);
      number /= tiles;
    }
    runner.rows = std::min(tiling_.rows, shape_[tiling_.row_axis] - runner.position[tiling_.row_axis]);
    runner.columns =
        std::min(tiling_.columns, shape_[tiling_.column_axis] - runner.position[tiling_.column_axis]);
  }

 private:
  std::int64_t step(int axis) const {
    return axis == tiling_.column_axis ? tiling_.columns : axis == tiling_.row_axis ? tiling_.rows : 1;
  }

  const Extents& shape_;
  Tiling tiling_;
  int first_axis_;
  int end_axis_;
  std::int64_t count_ = 1;
};

/// One run of a loop. A group is the tiles that share their rows of the loop; its parts are those tiles.
struct Sweep {
  const Placement& placement;
  Tiling tiling;
  TileGrid groups;
  TileGrid parts;
  /// By level, from `TileProgram::storing_pass` on.
  const std::vector<std::vector<int>>& passes;

  std::int64_t grain(std::int64_t tiles) const {
    return divide_up(elements_per_task, tiles * tiling.rows * tiling.columns);
  }

  void run_parts(TileRunner& runner, std::int64_t begin, std::int64_t end, int level) const {
    for (std::int64_t part = begin; part < end; ++part) {
      parts.move(runner, part);
      runner.stores_per_row = part == 0;
      runner.run(passes[level], level);
    }
  }

  /// How many parts have something to store.
  std::int64_t storing_parts() const {
    const TileProgram& program = placement.program;
    for (const TileProgram::Operation& operation : program.operations) {
      for (const int view : operation.stores) {
        if (!program.stored_per_row[view]) return parts.count();
      }
    }
    return 1;
  }

  /// Gives each thread whole groups.
  void run_by_groups() const {
    parallel_for(groups.count(), grain(parts.count()), [&](std::int64_t begin, std::int64_t end) {
      TileRunner runner(placement, tiling);
      std::vector<std::uint64_t> totals(runner.total_count() * placement.program.operations.size());
      runner.totals = totals.data();
      for (std::int64_t group = begin; group < end; ++group) {
        groups.move(runner, group);
        for (int level = 1; level < std::ssize(passes); ++level) {
          runner.clear_totals(totals.data(), level);
          run_parts(runner, 0, parts.count(), level);
        }
        run_parts(runner, 0, storing_parts(), TileProgram::storing_pass);
      }
    });
  }

  /// Shares one group among the threads, as `shares` runs of parts whose totals are then combined in order.
  void run_by_shares(std::int64_t group, std::int64_t shares) const {
    const std::int64_t size =
        TileRunner(placement, tiling).total_count() * std::ssize(placement.program.operations);
    std::vector<std::uint64_t> totals(size);
    std::vector<std::uint64_t> subtotals(shares * size);
    for (int level = 1; level < std::ssize(passes); ++level) {
      parallel_for(shares, 1, [&](std::int64_t begin, std::int64_t end) {
        TileRunner runner(placement, tiling);
        groups.move(runner, group);
        for (std::int64_t share = begin; share < end; ++share) {
          runner.totals = &subtotals[share * size];
          std::ranges::copy(totals, runner.totals);
          runner.clear_totals(runner.totals, level);
          run_parts(runner, parts.count() * share / shares, parts.count() * (share + 1) / shares, level);
        }
      });
      TileRunner merger(placement, tiling);
      merger.totals = totals.data();
      merger.clear_totals(totals.data(), level);
      for (std::int64_t share = 0; share < shares; ++share)
        merger.merge_totals(&subtotals[share * size], level);
    }
    parallel_for(storing_parts(), grain(1), [&](std::int64_t begin, std::int64_t end) {
      TileRunner runner(placement, tiling);
      runner.totals = totals.data();
      groups.move(runner, group);
      run_parts(runner, begin, end, TileProgram::storing_pass);
    });
  }
};

class Loop final : public Kernel {
 public:
  Loop(const Fused& fused, const Routines& routines)
      : program_(fused, routines),
        only_pass_(program_.pass(TileProgram::only_pass)),
        padding_(Padding::match(fused)) {
    if (program_.levels > 1) {
      by_rows_ = std::make_unique<TileProgram>(fused, routines, /*whole_rows=*/true);
      row_pass_ = by_rows_->pass(TileProgram::only_pass);
    }
    for (int level = 0; level <= program_.levels; ++level) passes_.push_back(program_.pass(level));
  }

  std::string name() const override { return program_.levels > 0 ? "reduction" : "loop"; }

  void run(const Frame& frame) const override {
    if (padding_ && padding_->run(frame)) return;
    const Placement placement(program_, frame);
    const int rank = placement.spare_axis();
    const int kept_rank = rank - program_.reduced_rank;
    const Tiling tiling =
        kept_rank == rank ? tile_elementwise(placement) : tile_reduction(placement, kept_rank);
    const Sweep sweep{
        placement, tiling, {placement, tiling, 0, kept_rank}, {placement, tiling, kept_rank, rank}, passes_};

    // The choice depends on the shape alone, so that the number of threads never changes the order of a sum.
    constexpr std::int64_t enough_tasks = 64;
    const std::int64_t shares = std::min(enough_tasks, sweep.parts.count() / sweep.grain(1));
    if (sweep.parts.count() == 1) {
      const auto is_reduced = [&](int axis) { return axis >= kept_rank && axis < rank; };
      std::optional<Placement> by_rows;
      if (by_rows_ && is_reduced(tiling.column_axis) && !is_reduced(tiling.row_axis) &&
          tiling.columns >= program_.routines.lanes) {
        by_rows.emplace(*by_rows_, frame);
      }
      parallel_for(sweep.groups.count(), sweep.grain(1), [&](std::int64_t begin, std::int64_t end) {
        TileRunner runner(by_rows ? *by_rows : placement, tiling);
        for (std::int64_t group = begin; group < end; ++group) {
          sweep.groups.move(runner, group);
          runner.run(by_rows ? row_pass_ : only_pass_, TileProgram::only_pass);
        }
      });
    } else if (shares > sweep.groups.count()) {
      for (std::int64_t group = 0; group < sweep.groups.count(); ++group) sweep.run_by_shares(group, shares);
    } else {
      sweep.run_by_groups();
    }
  }

 private:
  TileProgram program_;
  std::vector<int> only_pass_;
  std::vector<std::vector<int>> passes_;
  std::optional<Padding> padding_;
  /// For tiles of whole rows. Null if no reduction depends on another.
  std::unique_ptr<TileProgram> by_rows_;
  std::vector<int> row_pass_;
};

}  // namespace

std::unique_ptr<Kernel> make_loop(const Workshop& shop, const Fused& fused) {
  return std::make_unique<Loop>(fused, shop.routines);
}

}  // namespace ingot::cpu
