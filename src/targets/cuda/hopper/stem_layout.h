#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "targets/cuda/hopper/patch_grid.h"

namespace ingot::cuda {

/// Where kernels/hopper_stem.cuh keeps a patch's pixels, and in what order it multiplies them.
///
/// A cell is the pixels that one stride covers, so that a window has stride 1 in cells. A plane holds 16
/// bytes of each of a patch's cells. A window that ends inside a cell reads a copy of the plane with zeros
/// for the pixels past its end: zero weights would not keep a NaN or an infinity there from the result.
class StemLayout {
 public:
  static constexpr int most_cells = 128;

  /// Nothing unless a cell has 16 or 32 bytes, and a patch has few enough cells.
  static std::optional<StemLayout> of(const View& image, const std::vector<WindowAxis>& window);

  /// In cells, but for its padding, which is in pixels.
  const PatchGrid& grid() const { return grid_; }
  int cell_pixels() const { return static_cast<int>(down_.stride * across_.stride); }
  /// How many times a window reads 16 bytes. Each is half of the K of a wgmma.
  int halves() const { return static_cast<int>(halves_.size()); }
  int patch_bytes() const;

  /// For each word of each plane, which word of a cell it holds, or -1 for zeros.
  std::vector<int> sources() const;
  /// For each half, the byte of a patch at which the first output finds it.
  std::vector<std::int64_t> starts() const;

  /// From filters [N, channels, down, across] to [N, K], in the order of the halves.
  Weight arranged(const Weight& filters) const;
  /// The lines of the kernel's Config that describe all this.
  std::string config() const;

 private:
  static constexpr int plane_words = 4;
  /// Which word of a cell each of a plane's is, or -1 for zeros.
  using Plane = std::array<int, plane_words>;

  struct Half {
    int plane = 0;
    /// The cell that it is read from, within the window.
    int down = 0;
    int across = 0;
    auto operator<=>(const Half&) const = default;
  };

  StemLayout(PatchGrid grid, WindowAxis down, WindowAxis across, int pixel_words);

  void add_halves(int down, int across);
  /// The row and the column of the window's tap that reads this word of one of its cells.
  std::array<std::int64_t, 2> tap_of(int down, int across, int word) const;

  PatchGrid grid_;
  WindowAxis down_;
  WindowAxis across_;
  int pixel_words_;
  std::vector<Plane> planes_;
  /// In the order of their addresses.
  std::vector<Half> halves_;
};

}  // namespace ingot::cuda
