#pragma once

#include <functional>
#include <span>

#include "llm/checkpoint/matrix.h"
#include "quant/int4/four_bit_grid.h"

/// Quantizing a matrix of floats. Each throws a ModelError unless the weights are finite.
namespace ingot::llm {

/// int8 or float8_e4m3fn, with a scale for each output.
Matrix rounded_to_eight_bits(const Matrix& floats, DType code);

/// How GPTQ rounds the weights that read one value.
struct Feedback {
  std::span<const float> importance;
  std::function<void(quant::FourBitGrid&)> round;
};

/// uint4, with a scale and a zero point for each group of up to 128 inputs. Without feedback, to nearest.
Matrix rounded_to_four_bits(const Matrix& floats, const Feedback* feedback);

}  // namespace ingot::llm
