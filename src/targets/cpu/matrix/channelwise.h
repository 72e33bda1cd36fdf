#pragma once

#include "targets/cpu/loops/epilogue.h"
#include "targets/cpu/matrix/window.h"

namespace ingot::cpu {

/// Combines, for each channel of each output pixel, that channel of the pixels that its window reads.
struct WindowFold {
  const Routines& routines;
  const Window& window;
  const Epilogue& epilogue;
  /// The type of the results.
  DType dtype;
  std::int64_t channels;
  Combine combine = Combine::sum;
  /// If set, held values [taps, channels] that the terms of a sum are multiplied by.
  void* weights = nullptr;
  /// Each tap reads this many channels further on than the one before.
  std::int64_t channels_per_tap = 0;
  /// Above 1, this many neighbouring channels mix, and the weights are [taps, group, channels] as
  /// `WindowCall` lays them out. The pixels must be adjacent float32 channels, in whole vectors.
  std::int64_t group = 1;

  void run(const Frame& frame) const;
};

}  // namespace ingot::cpu
