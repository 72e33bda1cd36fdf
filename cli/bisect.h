#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare.h"

namespace ingot::cli {

/// The options that run the same model on `ref`.
Options reference_options(const Options& options);
/// Runs the request from the first values. After the outputs come those that replace the state, so that a
/// wrong write shows too.
Outputs results_of(const Program& program, const Options& options, Inputs request);

struct Culprit {
  /// A node of the main graph whose result is wrong, though those that it reads were found right.
  /// Empty if the mismatch does not show in any one value alone.
  std::string node;
  std::string op_type;
  /// The first rewrite with which the result is wrong. Empty if it is wrong with none.
  std::string rewrite;
};

/// Narrows down why these outputs of a model differ from those of `ref`, in a logarithmic number of compiles.
Culprit bisect(const Model& model, const Options& options, const Inputs& request, const Tolerance& tolerance,
               const std::vector<std::string>& wrong_outputs);

}  // namespace ingot::cli
