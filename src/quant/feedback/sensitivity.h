#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ingot/model.h"
#include "quant/encoding.h"
#include "quant/feedback/refinement.h"
#include "quant/job.h"
#include "quant/statistics.h"

namespace ingot::quant {

/// An activation that is to be rounded to int8 for the matrix products that read it.
struct RoundedInput {
  /// Those products, as positions among the model's nodes.
  std::vector<std::size_t> readers;
  const Statistics& statistics;
  const Smoothing& smoothing;
  Encoding encoding;
  /// The readers' part of the model's multiplications.
  double share_of_work = 0;
};

/// The positions of the few inputs, if any, whose rounding causes most of a large error in the model's
/// outputs. The model has no state.
std::vector<std::size_t> most_harmful(const Model& model, const std::vector<RoundedInput>& inputs,
                                      const FirstSamples& samples, const Job& job);

}  // namespace ingot::quant
