// The tilings of kernels/conv/separable.cuh. Its bound is mostly the rate at which instructions issue, so the
// cost model counts them: a large tile expands less halo, a large sub-tile shares more loads, and both leave
// fewer threads to fill the chip.
#include "targets/gpu/providers/conv/separable_tiles.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/check.h"
#include "targets/gpu/providers/matrix/mma.h"

namespace ingot::gpu {
namespace {

/// Of shared memory. So many lanes read it at once.
constexpr int bank_count = 32;

int up(std::int64_t size, std::int64_t unit) { return static_cast<int>(divide_up(size, unit)); }
int span_of(const WindowAxis& axis, int outputs) {
  return static_cast<int>((outputs - 1) * axis.stride + axis.size);
}

/// The sizes that follow from a tiling.
struct Layout {
  explicit Layout(const SeparableTiling& tiling) : t(tiling), s(*tiling.sizes) {}

  /// A small image has fewer pixels than a box.
  static int expanded(const Dim& inputs, int box) {
    return inputs.is_constant() ? static_cast<int>(std::min<std::int64_t>(inputs.sample(), box)) : box;
  }

  /// Lines are padded by up to a round of the banks.
  int longest_line() const { return box_width * pixel_bytes + 128; }
  int box_bytes() const {
    return up(std::int64_t{box_height} * longest_line(), 16) * 16 * (s.k > 0 ? 1 : stages);
  }
  int input_bytes() const { return s.k > 0 ? 16 * input_slabs * (s.mma.step_bytes * expand_steps + 16) : 0; }
  int narrow_bytes() const {
    return s.n > 0      ? 16 * output_slabs * (s.mma.step_bytes * project_steps + 16)
           : s.has_sums ? 8 * t.threads()
                        : 0;
  }
  int weight_bytes() const {
    return s.mma.step_bytes * (expand_steps * t.chunk + project_steps * project_tiles * s.mma.columns) +
           4 * taps * t.chunk;
  }

  /// The length of a box's line with which the waves of the depthwise convolution meet the fewest bank
  /// conflicts.
  int line_bytes() const {
    const int pairs = t.chunk / 2;
    const auto stride = static_cast<int>(s.down.stride);
    const int unit = s.k > 0 ? s.wide_bytes * t.expand_width() : 16;
    const int pairs_per_word = 2 / s.wide_bytes;
    std::pair best(INT32_MAX, 0);
    for (int line = longest_line() - 128; line < longest_line(); line += unit) {
      int passes = 0;
      for (int first = 0; first < t.threads(); first += bank_count) {
        std::array<int, bank_count> banks = {};
        for (int thread = first; thread < std::min(first + bank_count, pairs * t.subs_across * t.subs_down);
             thread += pairs_per_word) {
          const int sub = thread / pairs;
          const int corner =
              sub % t.subs_down * t.sub_height * line + sub / t.subs_down * t.sub_width * pixel_bytes;
          ++banks[(stride * corner / 4 + thread % pairs / pairs_per_word) % bank_count];
        }
        passes += std::ranges::max(banks);
      }
      best = std::min(best, {passes, line});
    }
    return best.second;
  }

  const SeparableTiling& t;
  const SeparableSizes& s;
  int waves = t.threads() / s.mma.wave_size;
  int pixel_bytes = t.chunk * s.wide_bytes;
  int stages = t.chunks_per_block > 1 ? 2 : 1;
  int taps = static_cast<int>(s.down.size * s.across.size);
  int box_width = span_of(s.across, t.width());
  int box_height = span_of(s.down, t.height());
  int expanded_width = expanded(s.image[3], box_width);
  int expanded_height = expanded(s.image[2], box_height);
  int input_slabs = up(std::int64_t{expanded_width} * expanded_height, 16);
  int output_slabs = up(std::int64_t{t.width()} * t.height(), 16);
  int expand_steps = up(s.k * s.x_bytes, s.mma.step_bytes);
  int project_steps = up(std::int64_t{t.chunk} * s.narrow_bytes, s.mma.step_bytes);
  int project_tiles = 16 / s.mma.columns * up(s.n, 16);
};

/// Calls `visit` for each way to share the chunks among blocks. A projection needs them all in one.
void for_each_slicing(SeparableTiling tiling, const auto& visit) {
  const int chunks = up(tiling.sizes->image[1].sample(), tiling.chunk);
  for (int slices = 1; slices <= (tiling.sizes->n > 0 ? 1 : chunks); ++slices) {
    if (up(chunks, slices) == tiling.chunks_per_block) continue;
    tiling.chunks_per_block = up(chunks, slices);
    visit(tiling);
  }
}

/// The counts of sub-tiles that cover `outputs` in some number of tiles, with none to spare.
std::vector<int> snug_counts(const Dim& outputs, int sub, int most) {
  const int subs = up(outputs.sample(), sub);
  std::vector<int> counts;
  for (int count = 1; count <= std::min(subs, most); ++count) {
    if (up(subs, up(subs, count)) == count) counts.push_back(count);
  }
  return counts;
}

}  // namespace

int SeparableTiling::threads() const {
  return static_cast<int>(round_up(chunk / 2 * subs_across * subs_down, sizes->mma.wave_size));
}
std::int64_t SeparableTiling::slices() const {
  return divide_up(sizes->image[1].sample(), std::int64_t{chunk} * chunks_per_block);
}
int SeparableTiling::project_run() const {
  return (up(sizes->n, 16) % 2 == 0 ? 32 : 16) / sizes->mma.row_lanes;
}
int SeparableTiling::expand_width() const { return std::gcd(chunk / sizes->mma.row_lanes, 8); }

int SeparableTiling::shared_bytes() const {
  const Layout layout(*this);
  return layout.box_bytes() + layout.input_bytes() + layout.narrow_bytes() +
         layout.stages * layout.weight_bytes();
}

int SeparableTiling::blocks(const Chip& chip) const {
  const Layout layout(*this);
  const auto live_lines =
      static_cast<int>(std::min(sizes->down.size, (sub_height - 1) * sizes->down.stride + 1));
  const int convolving = 2 * (sub_width * sub_height + live_lines * static_cast<int>(sizes->across.size));
  const SlabMma& mma = sizes->mma;
  const int run = chunk / mma.row_lanes;
  const int projected_rows = mma.lane_rows() * up(layout.output_slabs, layout.waves);
  const int projected_columns = layout.project_tiles * mma.lane_columns();
  // Bytes have a scale beside their bias, and both are floats.
  const auto column_registers = [](int columns, int element_bytes) {
    return element_bytes == 1 ? 2 * columns : columns / 2;
  };
  const int expanding = sizes->k > 0 ? 2 * mma.lane_rows() * run + 12 : 0;
  const int storing = projected_rows * (projected_columns / 2 + 2) + 2 +
                      std::min(column_registers(projected_columns, sizes->narrow_bytes), projected_columns);
  const int held = projected_rows * projected_columns +
                   (sizes->k > 0 ? mma.lane_rows() * up(layout.input_slabs, layout.waves) +
                                       column_registers(run, sizes->x_bytes)
                                 : 0);
  const int registers = 8 * up(28 + held + std::max({convolving, expanding, storing}), 8);
  // Each quarter of an SM has 512 registers for a lane.
  const int by_registers = std::min(512 / registers * 4, 48) / layout.waves;
  if (registers > 248 || by_registers == 0 || shared_bytes() > chip.shared_bytes_per_block) return 0;
  return resident_blocks(chip, shared_bytes(), by_registers);
}

double SeparableTiling::microseconds(const Chip& chip) const {
  const Layout layout(*this);
  const SeparableSizes& s = *sizes;
  // A wave's instructions, where an MMA with its operands counts as 6.
  const double outputs = sub_width * sub_height;
  double each = 3.0 * span_of(s.across, sub_width) * span_of(s.down, sub_height) + layout.taps +
                outputs * (2 * (layout.taps + s.depthwise_instructions) + (s.n > 0 ? 2 : 5)) + 60;
  double once = 150;
  const double loads = 20.0 / threads();
  if (s.k > 0) {
    const int slabs = up(layout.input_slabs, layout.waves);
    each +=
        slabs * chunk *
        (16.0 / s.mma.wave_size * (s.expand_instructions + 1) + 6.0 * layout.expand_steps / s.mma.columns);
    once += loads * s.mma.step_bytes * layout.input_slabs * layout.expand_steps + 30 * slabs;
  } else {
    each += loads * layout.box_width * layout.box_height * layout.pixel_bytes / 16;
  }
  const int projected = up(layout.output_slabs, layout.waves) * layout.project_tiles;
  each += 6.0 * projected * layout.project_steps;
  once += 20.0 * projected;
  const double instructions = once + chunks_per_block * each;

  constexpr double clocks_per_microsecond = 1700;
  const auto tiles = static_cast<double>(s.image[0].sample()) * up(s.across.output.sample(), width()) *
                     up(s.down.output.sample(), height());
  const double blocks_per_sm = std::ceil(tiles * static_cast<double>(slices()) / chip.sms);
  const double issuing = blocks_per_sm * layout.waves * instructions / 4 / 0.85;
  const double waiting = std::ceil(blocks_per_sm / blocks(chip)) * (2000 + 2 * instructions);
  const double reread = tiles * static_cast<double>(slices()) * layout.input_bytes() / 2;
  const double moving = (s.bytes + reread) / chip.bytes_per_second * 1e6 * clocks_per_microsecond;
  const double longest = std::max({issuing, waiting, moving});
  const bool adds_partials = s.has_sums && tiles > static_cast<double>(s.image[0].sample());
  return launch_microseconds * (adds_partials ? 2.5 : 1) +
         (longest + 0.3 * (issuing + waiting + moving - longest)) / clocks_per_microsecond;
}

std::string SeparableTiling::name() const {
  return text("portable separable {}x{} by {}x{}, {} chunks of {}", height(), width(), sub_height, sub_width,
              chunks_per_block, chunk);
}

std::vector<Setting> SeparableTiling::settings() const {
  const Layout layout(*this);
  const int inputs_offset = layout.box_bytes();
  const int narrow_offset = inputs_offset + layout.input_bytes();
  return {{"threads", threads()},
          {"chunk", chunk},
          {"stages", layout.stages},
          {"taps_across", static_cast<int>(sizes->across.size)},
          {"taps_down", static_cast<int>(sizes->down.size)},
          {"stride", static_cast<int>(sizes->down.stride)},
          {"sub_width", sub_width},
          {"sub_height", sub_height},
          {"subs_across", subs_across},
          {"subs_down", subs_down},
          {"is_exact",
           tiles_across() * width() == sizes->across.output && tiles_down() * height() == sizes->down.output},
          {"expanded_width", layout.expanded_width},
          {"expanded_height", layout.expanded_height},
          {"line_bytes", layout.line_bytes()},
          {"expand_steps", layout.expand_steps},
          {"project_tiles", layout.project_tiles},
          {"project_run", project_run()},
          {"box_offset", 0},
          {"inputs_offset", inputs_offset},
          {"narrow_offset", narrow_offset},
          {"weights_offset", narrow_offset + layout.narrow_bytes()}};
}

std::vector<SeparableTiling> separable_tilings(const SeparableSizes& sizes, const Chip& chip) {
  constexpr std::size_t most_offered = 6;
  constexpr int fewest_threads = 64;
  constexpr int most_threads = 512;
  constexpr std::pair<int, int> sub_tiles[] = {{4, 1}, {4, 2}, {4, 4}, {7, 1},
                                               {7, 2}, {7, 4}, {8, 1}, {8, 2}};
  // The best for each chunk and sub-tile, so that those offered differ by more than the model's errors.
  std::vector<std::pair<double, SeparableTiling>> best;
  for (const int chunk : {16, 24, 32, 40, 48}) {
    // A box is either expanded in whole MMAs, or loaded in whole vectors.
    if (chunk % (sizes.k > 0 ? sizes.mma.columns : 16 / sizes.wide_bytes) != 0) continue;
    for (const auto& [sub_width, sub_height] : sub_tiles) {
      std::pair<double, SeparableTiling> leader(HUGE_VAL, {});
      for (const int across : snug_counts(sizes.across.output, sub_width, 8)) {
        for (const int down : snug_counts(sizes.down.output, sub_height, 16)) {
          const SeparableTiling shape = {&sizes, chunk, sub_width, sub_height, across, down};
          if (shape.threads() < fewest_threads || shape.threads() > most_threads) continue;
          for_each_slicing(shape, [&](const SeparableTiling& tiling) {
            const double time = tiling.blocks(chip) > 0 ? tiling.microseconds(chip) : HUGE_VAL;
            if (time < leader.first) leader = {time, tiling};
          });
        }
      }
      if (leader.second.sizes != nullptr) best.push_back(leader);
    }
  }
  std::ranges::stable_sort(best, {}, &std::pair<double, SeparableTiling>::first);
  std::vector<SeparableTiling> tilings;
  for (std::size_t i = 0; i < std::min(best.size(), most_offered); ++i) tilings.push_back(best[i].second);
  return tilings;
}

}  // namespace ingot::gpu
