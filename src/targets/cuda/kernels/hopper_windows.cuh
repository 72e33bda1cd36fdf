// Operand A of Hopper's implicit GEMM: a convolution's windows in one to three dimensions, which TMA reads in
// im2col mode, one chunk of one tap's channels at a time.
#pragma once

#include "kernels/hopper.cuh"

/// Where a convolution's windows are. Axis 0 is the width.
template <int rank>
struct Windows {
  struct Axis {
    Divisor outputs;
    int stride;
    int pad;
    int dilation;
    int taps;
  };

  Axis axes[rank];
  int chunks;
};

/// Walks along K for the consecutive windows of one tile.
template <int rank>
class WindowLoader {
 public:
  /// The tile starts at the output pixel `row`.
  INGOT_DEVICE WindowLoader(const Windows<rank>& windows, int row, int first_k_tile) : windows_(windows) {
    u32 tap = first_k_tile == 0 ? 0 : static_cast<u32>(first_k_tile) / windows.chunks;
    chunk_ = first_k_tile - tap * windows.chunks;
    INGOT_UNROLL
    for (int i = 0; i < rank; ++i) {
      const auto& axis = windows.axes[i];
      const int rest = axis.outputs.divide(row);
      corner_[i] = (row - rest * axis.outputs.value) * axis.stride - axis.pad;
      row = rest;
      const u32 later = tap == 0 || i + 1 == rank ? 0 : tap / axis.taps;
      taps_[i] = tap - later * axis.taps;
      tap = later;
    }
    image_ = row;
  }

  /// Starts the load of the next K tile, which has `tile_k` channels.
  INGOT_DEVICE void load(u32 to, Mbarrier done, const Descriptor& map, int tile_k) {
    start(to, done, map, chunk_ * tile_k);
    if (++chunk_ < windows_.chunks) return;
    chunk_ = 0;
    INGOT_UNROLL
    for (int i = 0; i < rank; ++i) {
      if (++taps_[i] < windows_.axes[i].taps || i + 1 == rank) return;
      taps_[i] = 0;
    }
  }

 private:
  INGOT_DEVICE u16 reach(int i) const { return static_cast<u16>(taps_[i] * windows_.axes[i].dilation); }

  INGOT_DEVICE void start(u32 to, Mbarrier done, const Descriptor& map, int channel) const {
    if constexpr (rank == 1) {
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5}], [%2], {%6};" ::"r"(to),
          "l"(&map), "r"(done.address), "r"(channel), "r"(corner_[0]), "r"(image_), "h"(reach(0))
          : "memory");
    } else if constexpr (rank == 2) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
          "l"(&map), "r"(done.address), "r"(channel), "r"(corner_[0]), "r"(corner_[1]), "r"(image_),
          "h"(reach(0)), "h"(reach(1))
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
          "l"(&map), "r"(done.address), "r"(channel), "r"(corner_[0]), "r"(corner_[1]), "r"(corner_[2]),
          "r"(image_), "h"(reach(0)), "h"(reach(1)), "h"(reach(2))
          : "memory");
    }
  }

  const Windows<rank>& windows_;
  int corner_[rank];
  int image_;
  int taps_[rank];
  int chunk_;
};
