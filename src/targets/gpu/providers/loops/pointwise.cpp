// Chooses the tiles of elementwise loops, so that a wave's accesses are coalesced vectors on every view, even
// in a transposition.
#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "targets/gpu/codegen/loop_source.h"
#include "targets/gpu/providers/loops/families.h"

namespace ingot::gpu {
namespace {

constexpr int most_points = 32;
/// Beyond this many instructions to a thread, more loads in flight gain nothing and compiling slows.
constexpr double most_instructions = 1500;

int elements_per_vector(DType type) { return std::min(16 / static_cast<int>(size_of(type)), 8); }

/// The largest view that runs through memory along an axis that the tile and its neighbours do not.
const View* crossing_view(const Fused& loop, const Tiling& tiling) {
  if (tiling.row_digits.empty()) return nullptr;
  const int along = tiling.row_digits.back().axis;
  const View* crossing = nullptr;
  const auto consider = [&](const View& view) {
    const int axis = fastest_axis(view);
    if (axis < 0 || axis >= along || view.strides[along] == 0) return;
    if (crossing == nullptr || distinct_elements(view).sample() > distinct_elements(*crossing).sample()) {
      crossing = &view;
    }
  };
  for (const Instruction& instruction : loop.instructions) {
    if (instruction.kind == Instruction::Kind::load) consider(instruction.view);
  }
  for (const Store& store : loop.stores) consider(store.view);
  return crossing;
}

/// Makes neighbouring threads cover a patch of the last two digits' axes, `lanes` tiles long on each.
void interleave_last_digits(std::vector<Indexing::Digit>& digits, const std::array<int, 2>& lanes) {
  const std::array<Indexing::Digit, 2> plain{digits.end()[-2], digits.end()[-1]};
  digits.resize(digits.size() - 2);
  std::vector<Indexing::Digit> patch;
  for (int side = 0; side < 2; ++side) {
    const auto& [axis, count, step] = plain[side];
    const bool is_short = count.is_constant() && count.sample() < 2 * lanes[side];
    patch.push_back({axis, is_short ? count : Dim(lanes[side]), step});
    if (!is_short) digits.push_back({axis, ceil_div(count, lanes[side]), step * lanes[side]});
  }
  digits.insert(digits.end(), patch.begin(), patch.end());
}

/// A transposition goes through registers: the tile is a vector long on both axes, and a wave's tiles form a
/// patch that fills whole sectors on both sides.
Tiling choose_tiling(const Fused& loop) {
  Tile tile = tile_along_stores(loop);
  const Tiling plain = plain_tiling(loop, tile);
  const View* crossing = crossing_view(loop, plain);
  if (crossing == nullptr) return plain;

  const int across = fastest_axis(*crossing);
  const int room = most_points / tile.points();
  const int store_bytes = tile.points() * static_cast<int>(size_of(loop.stores[0].view.dtype));
  const Dim& size = loop.shape[across];
  const bool spans = size.is_constant() && size.sample() <= std::min(room, 8);
  tile.extents[across] = spans ? static_cast<int>(size.sample())
                               : power_of_two_in(size, std::min(elements_per_vector(crossing->dtype), room));
  Tiling tiling = plain_tiling(loop, tile, across);
  if (size == tile.extents[across]) return tiling;
  std::swap(tiling.row_digits.end()[-1], tiling.row_digits.end()[-2]);
  const int crossing_bytes = tile.extents[across] * static_cast<int>(size_of(crossing->dtype));
  interleave_last_digits(tiling.row_digits,
                         {std::max(8, 64 / crossing_bytes), std::clamp(64 / store_bytes, 8, 16)});
  return tiling;
}

std::vector<Launch> build(const Fused& loop, const Schedule& schedule, const Tiling& tiling, int threads,
                          int repeats) {
  KernelWriter writer(schedule);
  const std::string source = loop_source(
      writer, loop, tiling, text("  static constexpr int threads = {}, repeats = {};\n", threads, repeats));
  const std::string body =
      "#include \"kernels/loops/pointwise.cuh\"\n" + source + entry_point(threads, "run_pointwise<Loop>");
  return {with_grid(writer.finish("pointwise", body), threads, ceil_div(tiling.rows(), threads * repeats))};
}

}  // namespace

Tile tile_along_stores(const Fused& loop) {
  int wanted = 8;
  for (const Store& store : loop.stores) wanted = std::min(wanted, elements_per_vector(store.view.dtype));
  Tile tile{std::vector<int>(loop.shape.size(), 1)};
  for (int axis = static_cast<int>(loop.shape.size()) - 1; axis >= 0; --axis) {
    const int points = tile.points();
    const int lacking = wanted / std::gcd(wanted, points);
    const Dim& size = loop.shape[axis];
    tile.extents[axis] = power_of_two_in(size, std::min(lacking, most_points / points));
    const bool is_short = size.is_constant() && size.sample() * points < 8;
    if (tile.extents[axis] < lacking && is_short) tile.extents[axis] = static_cast<int>(size.sample());
    if (size != tile.extents[axis]) break;
  }
  return tile;
}

std::vector<Candidate> pointwise_candidates(const Fused& loop, Schedule& schedule, const Chip& chip) {
  const Tiling tiling = choose_tiling(loop);
  const LoopCost cost = cost_of(loop);
  const std::int64_t tiles = tiling.rows().sample();
  const int threads = tiles >= std::int64_t{512} * chip.sms ? 256 : 128;

  // A thread takes more tiles only once the chip is full of threads, and until it moves this many bytes.
  constexpr double ample_bytes = 40;
  const std::int64_t resident_threads = std::int64_t{1024} * chip.sms;
  int repeats = 1;
  while (repeats < 8 && tiles >= 2 * repeats * resident_threads &&
         cost.bytes / static_cast<double>(tiles) * repeats < ample_bytes &&
         2 * repeats * tiling.tile.points() * cost.instructions_per_point <= most_instructions) {
    repeats *= 2;
  }

  return {{.name = text("pointwise {}x{}", tiling.tile.points(), repeats),
           .microseconds = launch_microseconds + cost.bytes / chip.bytes_per_second * 1e6,
           .build = [&loop, &schedule, tiling, threads, repeats] {
             return build(loop, schedule, tiling, threads, repeats);
           }}};
}

}  // namespace ingot::gpu
