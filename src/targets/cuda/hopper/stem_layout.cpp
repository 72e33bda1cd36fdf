#include "targets/cuda/hopper/stem_layout.h"

#include <algorithm>

#include "base/check.h"

namespace ingot::cuda {
namespace {

constexpr int word_bytes = 4;
constexpr int half_bytes = 16;
constexpr int plane_bytes = half_bytes * StemLayout::most_cells;

WindowAxis in_cells(WindowAxis axis) {
  axis.size = divide_up(axis.size, axis.stride);
  axis.stride = 1;
  return axis;
}

}  // namespace

std::optional<StemLayout> StemLayout::of(const View& image, const std::vector<WindowAxis>& window) {
  const auto has_cells = [](const WindowAxis& axis) {
    return axis.stride == 1 || (axis.stride == 2 && axis.dilation == 1);
  };
  if (window.size() != 2 || !image.shape[1].is_constant() || !std::ranges::all_of(window, has_cells))
    return std::nullopt;
  const std::int64_t pixel_bytes = image.shape[1].sample() * static_cast<std::int64_t>(size_of(image.dtype));
  const std::int64_t cell_bytes = pixel_bytes * window[0].stride * window[1].stride;
  const PatchGrid grid = {image.shape[0], in_cells(window[0]), in_cells(window[1])};
  if ((cell_bytes != half_bytes && cell_bytes != 2 * half_bytes) || !grid.has_sides_within(most_cells) ||
      grid.pixels() > most_cells) {
    return std::nullopt;
  }
  return StemLayout(grid, window[0], window[1], static_cast<int>(pixel_bytes / word_bytes));
}

StemLayout::StemLayout(PatchGrid grid, WindowAxis down, WindowAxis across, int pixel_words)
    : grid_(std::move(grid)), down_(std::move(down)), across_(std::move(across)), pixel_words_(pixel_words) {
  for (int y = 0; y < grid_.down.size; ++y) {
    for (int x = 0; x < grid_.across.size; ++x) add_halves(y, x);
  }
  std::ranges::sort(halves_);
  // A wgmma takes two halves, so a plane of zeros makes up an odd count.
  if (halves_.size() % 2 != 0) {
    halves_.push_back({static_cast<int>(planes_.size())});
    planes_.push_back({-1, -1, -1, -1});
  }
}

void StemLayout::add_halves(int down, int across) {
  for (int first = 0; first < cell_pixels() * pixel_words_; first += plane_words) {
    Plane plane;
    for (int i = 0; i < plane_words; ++i) {
      const auto [row, column] = tap_of(down, across, first + i);
      plane[i] = row < down_.size && column < across_.size ? first + i : -1;
    }
    if (std::ranges::max(plane) < 0) continue;
    const auto number = static_cast<int>(std::ranges::find(planes_, plane) - planes_.begin());
    if (number == std::ssize(planes_)) planes_.push_back(plane);
    halves_.push_back({number, down, across});
  }
}

std::array<std::int64_t, 2> StemLayout::tap_of(int down, int across, int word) const {
  const int pixel = word / pixel_words_;
  return {down * down_.stride + pixel / across_.stride, across * across_.stride + pixel % across_.stride};
}

int StemLayout::patch_bytes() const { return static_cast<int>(planes_.size()) * plane_bytes; }

Weight StemLayout::arranged(const Weight& filters) const {
  const auto per_word = static_cast<std::int64_t>(word_bytes / size_of(filters.dtype()));
  // For each word of a result's row: its place there, and the channel, row and column that it comes from.
  std::vector<Extents> moves;
  std::int64_t k = 0;
  for (const Half& half : halves_) {
    for (const int source : planes_[half.plane]) {
      if (source >= 0) {
        const auto [row, column] = tap_of(half.down, half.across, source);
        moves.push_back({k, source % pixel_words_ * per_word, row, column});
      }
      k += per_word;
    }
  }
  const Extents shape = {filters.shape()[0], k};
  const auto arrange = [=](std::span<const Tensor> operands) {
    const Extents word = {shape[0], per_word};
    const Extents& from = operands[0].strides();
    Tensor result = Tensor::zeros(operands[0].dtype(), shape);
    for (const Extents& move : moves) {
      const std::int64_t first = move[1] * from[1] + move[2] * from[2] + move[3] * from[3];
      copy(operands[0].strided(word, {from[0], from[1]}, first),
           result.strided(word, result.strides(), move[0]));
    }
    return result;
  };
  std::string name = "stem";
  for (const Extents& move : moves) name += to_string(move);
  return {name, {filters}, filters.dtype(), shape, arrange};
}

std::vector<int> StemLayout::sources() const {
  std::vector<int> words;
  for (const Plane& plane : planes_) words.insert(words.end(), plane.begin(), plane.end());
  return words;
}

std::vector<std::int64_t> StemLayout::starts() const {
  std::vector<std::int64_t> starts;
  for (const Half& half : halves_) {
    const std::int64_t cell = half.down * down_.dilation * grid_.width() + half.across * across_.dilation;
    starts.push_back(half_bytes * (std::int64_t{half.plane} * most_cells + cell));
  }
  return starts;
}

std::string StemLayout::config() const {
  return text(R"(static constexpr int width = {}, height = {}, stride_across = {}, stride_down = {};
  static constexpr int pixel_words = {}, planes = {}, halves = {};
  static INGOT_DEVICE constexpr int source_of(int word) {{
    constexpr int sources[] = {{{}}};
    return sources[word];
  }}
  static INGOT_DEVICE constexpr int start_of(int half) {{
    constexpr int starts[] = {{{}}};
    return starts[half];
  }})",
              grid_.width(), grid_.height(), across_.stride, down_.stride, pixel_words_, planes_.size(),
              halves(), join(sources()), join(starts()));
}

}  // namespace ingot::cuda
