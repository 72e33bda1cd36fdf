#pragma once

#include <span>
#include <vector>

#include "quant/feedback/grid.h"

namespace ingot::quant {

/// The operands of com.microsoft.MatMulNBits.
struct FourBitWeights {
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  /// The relative error that the rounding is estimated to add to the layer's output.
  double error = 0;
};

/// In each group of rows, each output channel has 16 evenly spaced levels, of which one is zero.
class FourBitGrid final : public Grid {
 public:
  /// With each row's `importance`, the levels are those that leave the least weighted error. Without, they
  /// span the weights. Throws a ModelError unless the weights are finite.
  FourBitGrid(const Weights& weights, std::int64_t group_size, std::span<const float> importance);

  /// Gives each weight its nearest level.
  void round_to_nearest();

  FourBitWeights pack() const;

 private:
  void choose_levels(std::int64_t group, std::span<const float> importance);
  void round_row(std::int64_t row, std::int64_t first, std::span<float> wanted) override;

  DType dtype_;
  std::int64_t group_size_;
  std::vector<std::uint8_t> codes_;
  /// [groups, outputs].
  std::vector<float> scales_;
  std::vector<float> zeros_;
  /// For each output channel, the square of its value, as far as the inputs are known.
  std::vector<double> energies_;
};

}  // namespace ingot::quant
