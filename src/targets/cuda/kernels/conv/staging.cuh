// Takes a warp's residuals and results through shared memory, so that TMA moves them in whole cache lines
// while the warp computes. Loads and stores from registers move short runs of many rows, and have few in
// flight.
//
// A panel is the warp's 16 rows by 64 or 128 bytes. The warp has a ring of buffers for those. A residual
// arrives several panels ahead, and the results replace it. No other warp is involved.
#pragma once

#include "kernels/conv/slab_results.cuh"
#include "kernels/hopper.cuh"

/// A panel's first row and column.
struct PanelCorner {
  int row;
  int column;
};

template <int panel_bytes, bool loads, bool stores>
class Staging {
 public:
  using Words = Vector<u32, 4>;
  static constexpr int buffer_bytes = 16 * panel_bytes;

  /// The warp's `depth` buffers start at `offset`, on 1024 bytes. Each has an mbarrier of one arrival.
  INGOT_DEVICE Staging(int offset, int depth, Mbarrier filled)
      : offset_(offset), depth_(depth), filled_(filled) {}

  /// Starts the first loads. `next(corner)` gives each panel in turn, and returns false if there are no more.
  template <class Next>
  INGOT_DEVICE void begin(const Descriptor& residuals, Next& next) const {
    INGOT_NO_UNROLL
    for (int buffer = 0; loads && buffer + 1 < depth_; ++buffer) load(buffer, residuals, next);
  }

  /// Waits until the panel's vectors may be used.
  INGOT_DEVICE void open() const {
    if constexpr (loads) {
      filled_[buffer_].wait(parity_);
    } else if constexpr (stores) {
      if (lane_id() == 0) wait_for_stores_to_read<1>();
      sync_wave();
    }
  }

  /// Vector `i` of the thread's quarter of its upper or lower row.
  INGOT_DEVICE Words& vector(int r, int i) const {
    const u32 plain = (8 * r + lane_id() / 4) * panel_bytes + lane_id() % 4 * (panel_bytes / 4) + 16 * i;
    return *reinterpret_cast<Words*>(shared_memory() + offset_ + buffer_ * buffer_bytes +
                                     swizzled<panel_bytes>(plain));
  }

  /// Stores the panel, and loads a later one to the buffer that came before it.
  template <class Next>
  INGOT_DEVICE void close(const Descriptor& results, PanelCorner corner, const Descriptor& residuals,
                          Next& next) {
    if constexpr (!loads && !stores) return;
    if constexpr (stores) fence_async_proxy();
    sync_wave();
    if (stores && lane_id() == 0) {
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
          " cp.async.bulk.commit_group;" ::"l"(&results),
          "r"(address_of(buffer_)), "r"(corner.column), "r"(corner.row)
          : "memory");
      if constexpr (loads) wait_for_stores_to_read<1>();
    }
    if constexpr (loads) load((buffer_ == 0 ? depth_ : buffer_) - 1, residuals, next);
    if (++buffer_ == depth_) {
      buffer_ = 0;
      parity_ ^= 1;
    }
  }

  /// The block must outlive what TMA reads of its shared memory.
  INGOT_DEVICE void end() const {
    if (stores && lane_id() == 0) wait_for_stores_to_read<0>();
  }

 private:
  template <int pending>
  static INGOT_DEVICE void wait_for_stores_to_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
  }

  INGOT_DEVICE u32 address_of(int buffer) const {
    return shared_address(shared_memory()) + offset_ + buffer * buffer_bytes;
  }

  template <class Next>
  INGOT_DEVICE void load(int buffer, const Descriptor& residuals, Next& next) const {
    PanelCorner corner;
    if (next(corner) && lane_id() == 0) {
      filled_[buffer].arrive_expecting(buffer_bytes);
      tma_load(address_of(buffer), filled_[buffer], residuals, corner.column, corner.row);
    }
    sync_wave();
  }

  const int offset_;
  const int depth_;
  const Mbarrier filled_;
  int buffer_ = 0;
  int parity_ = 0;
};
