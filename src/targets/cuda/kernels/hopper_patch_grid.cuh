// The tile scheduler of the patch and stem kernels: a convolution's outputs as patches of 64, each of which
// is the M of one wgmma. A patch is a square of 8 by 8, which shares the most inputs, or a line of 64.
#pragma once

#include "kernels/prelude.cuh"

/// Patches are numbered by image, row, column and then layer. Axis 0 is the width.
template <int width = 8, bool has_layers = false>
struct PatchGrid {
  Divisor patches[2];
  Divisor layers;
  int outputs[2];
  int pads[2];
  /// How far apart in the result's rows the next line, layer and image are.
  int line_rows;
  int layer_rows;
  int image_rows;
  int count;
  bool backwards;

  struct Corner {
    int x;
    int y;
    int layer;
    int image;
  };

  /// A thread's two rows are pixels, 8 apart in its patch.
  struct Place {
    int first_column;
    int rows[2];
    int image;

    INGOT_DEVICE bool has(int r) const { return rows[r] >= 0; }
    INGOT_DEVICE int row(int r) const { return larger(rows[r], 0); }
  };

  /// Any patch past the end stands for the last.
  INGOT_DEVICE Corner corner_of(int patch) const {
    patch = backwards ? larger(count - 1 - patch, 0) : smaller(patch, count - 1);
    const int stack = has_layers ? layers.divide(patch) : patch;
    const int line = patches[0].divide(stack);
    const int image = patches[1].divide(line);
    return {width * (stack - line * patches[0].value), 64 / width * (line - image * patches[1].value),
            has_layers ? patch - stack * layers.value : 0, image};
  }

  INGOT_DEVICE Place place_of(int patch, int first_column) const {
    const Corner corner = corner_of(patch);
    const int first_row = corner.image * image_rows + corner.layer * layer_rows;
    const auto row_at = [&](u32 pixel) {
      const int x = corner.x + pixel % width;
      const int y = corner.y + pixel / width;
      return x < outputs[0] && y < outputs[1] ? first_row + y * line_rows + x : -1;
    };
    const int pixel = wave_id() % 4 * 16 + lane_id() / 4;
    return {first_column, {row_at(pixel), row_at(pixel + 8)}, corner.image};
  }
};
