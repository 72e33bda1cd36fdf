#pragma once

#include <optional>
#include <string>

#include "ingot/program.h"

namespace ingot::cli {

/// How far floats may be from the reference. Each bound that is set must hold.
struct Tolerance {
  /// For |got - expected| / |expected|, in Euclidean norms.
  std::optional<double> relative;
  /// For the root mean square of the differences, over the largest magnitude.
  std::optional<double> rms;
  /// Each difference may be `first` plus `second` times the expected value's magnitude.
  std::optional<std::pair<double, double>> elementwise;
};

std::string to_string(const Tolerance& tolerance);

struct Comparison {
  bool agrees = false;
  std::string finding;
  /// The relative error of floats.
  std::optional<double> error;
};

/// Types, shapes, integers, NaNs and infinities must match exactly.
Comparison compare(const Tensor& got, const Tensor& expected, const Tolerance& tolerance);
bool agree(const Outputs& got, const Outputs& expected, const Tolerance& tolerance);

}  // namespace ingot::cli
