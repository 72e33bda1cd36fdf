// The tile scheduler of the patch and stem kernels: a convolution's outputs as patches of 8 by 8, each of
// which is the M = 64 of one wgmma. Squares share more of their inputs than 64 pixels of a line would.
#pragma once

#include "kernels/prelude.cuh"

/// Axis 0 is the width.
struct PatchGrid {
  Divisor patches[2];
  int outputs[2];
  int pads[2];
  int count;
  bool backwards;

  struct Corner {
    int x;
    int y;
    int image;
  };

  /// A thread's two rows are pixels, one above the other.
  struct Place {
    int first_column;
    int rows[2];

    INGOT_DEVICE bool has(int r) const { return rows[r] >= 0; }
    INGOT_DEVICE int row(int r) const { return larger(rows[r], 0); }
  };

  /// Any patch past the end stands for the last.
  INGOT_DEVICE Corner corner_of(int patch) const {
    patch = backwards ? larger(count - 1 - patch, 0) : smaller(patch, count - 1);
    const int line = patches[0].divide(patch);
    const int image = patches[1].divide(line);
    return {8 * (patch - line * patches[0].value), 8 * (line - image * patches[1].value), image};
  }

  INGOT_DEVICE Place place_of(int patch, int first_column) const {
    const Corner corner = corner_of(patch);
    const int x = corner.x + lane_id() / 4;
    const auto row_at = [&](int y) {
      return x < outputs[0] && y < outputs[1] ? (corner.image * outputs[1] + y) * outputs[0] + x : -1;
    };
    const int y = corner.y + wave_id() % 4 * 2;
    return {first_column, {row_at(y), row_at(y + 1)}};
  }
};
