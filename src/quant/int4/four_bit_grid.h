#pragma once

#include <span>
#include <vector>

#include "quant/weights.h"

namespace ingot::quant {

/// The operands of com.microsoft.MatMulNBits.
struct FourBitWeights {
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  /// The relative error that the rounding is estimated to add to the layer's output.
  double error = 0;
};

/// A matrix of weights on its way to 4 bits. A row is the weights that read one input channel. In each group
/// of rows, each output channel has 16 evenly spaced levels, of which one is zero.
class FourBitGrid {
 public:
  /// With each row's `importance`, the levels are those that leave the least weighted error. Without, they
  /// span the weights. Throws a ModelError unless the weights are finite.
  FourBitGrid(const Weights& weights, std::int64_t group_size, std::span<const float> importance);

  std::int64_t outputs() const { return outputs_; }

  /// Gives each weight its nearest level.
  void round_to_nearest();

  /// Rounds the `rows` from the last to the first, each making up for the errors of those before it.
  /// `factor` is their square of the Hessian's lower Cholesky factor. `carried` [rows, outputs] comes with
  /// the factor's product with the errors of all earlier rows, and leaves with these rows' own errors.
  void round_with_feedback(std::span<const std::int64_t> rows, const Tensor& factor, const Tensor& carried);

  FourBitWeights pack() const;

 private:
  void choose_levels(std::int64_t group, std::span<const float> importance);
  /// Sets a part of a row's codes to those nearest to `wanted`, and replaces `wanted` with their levels.
  void round_row(std::int64_t row, std::int64_t first, std::span<float> wanted);

  DType dtype_;
  std::int64_t depth_;
  std::int64_t outputs_;
  std::int64_t group_size_;
  /// float32 [depth, outputs].
  Tensor weights_;
  std::vector<std::uint8_t> codes_;
  /// [groups, outputs].
  std::vector<float> scales_;
  std::vector<float> zeros_;
  /// For each output channel, the squares of its error and of its value, as far as the inputs are known.
  std::vector<double> errors_;
  std::vector<double> energies_;
};

}  // namespace ingot::quant
