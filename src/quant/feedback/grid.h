#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "quant/weights.h"

namespace ingot::quant {

/// The output channels that are worked on together, in vectors.
constexpr std::int64_t strip = 64;
using Strip = std::array<float, strip>;

/// Calls `body(first, count)` for each strip, in parallel.
void for_each_strip(std::int64_t outputs, const std::function<void(std::int64_t, std::int64_t)>& body);

/// A matrix of weights on its way to a few levels. A row is the weights that read one input.
class Grid {
 public:
  virtual ~Grid() = default;

  std::int64_t outputs() const { return outputs_; }

  /// Rounds the `rows` from the last to the first, each making up for the errors of those before it.
  /// `factor` is their square of the Hessian's lower Cholesky factor. `carried` [rows, outputs] comes with
  /// the factor's product with the errors of all earlier rows, and leaves with these rows' own errors.
  void round_with_feedback(std::span<const std::int64_t> rows, const Tensor& factor, const Tensor& carried);

 protected:
  explicit Grid(const Weights& weights);

  /// Sets a part of a row's codes to those nearest to `wanted`, and replaces `wanted` with their levels.
  virtual void round_row(std::int64_t row, std::int64_t first, std::span<float> wanted) = 0;

  std::int64_t depth_;
  std::int64_t outputs_;
  /// float32 [depth, outputs].
  Tensor weights_;
  /// For each output channel, the square of its error, as far as the inputs are known.
  std::vector<double> errors_;
};

/// The levels of int8 or fp8, for a layer with one group whose input is smoothed.
class ByteGrid final : public Grid {
 public:
  /// `nearest` is the same weights rounded to nearest, whose scales these keep.
  ByteGrid(const Weights& weights, const Smoothing& smoothing, const QuantizedWeights& nearest);

  /// Once all are rounded against the sum over so many `rows` of this input.
  QuantizedWeights result(const Statistics& input, double rows) const;

 private:
  void round_row(std::int64_t row, std::int64_t first, std::span<float> wanted) override;

  const Weights& source_;
  const Smoothing& smoothing_;
  const QuantizedWeights& nearest_;
  /// float32 [depth, outputs]: the codes' values.
  Tensor steps_;
};

}  // namespace ingot::quant
