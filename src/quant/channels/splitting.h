#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "quant/channels/rewritten.h"

namespace ingot::quant {

/// Further copies of the outlying channels of a projection's input, which share those channels' weights.
class Splitting {
 public:
  /// Nothing unless the input has outliers, and other projections make it by elementwise work alone.
  static std::optional<Splitting> plan(const Layer& reader, const Statistics& input, const Rewritten& model);

  /// For each channel, how many stand for it.
  const std::vector<double>& copies() const { return copies_; }

  /// Rewrites the model, and extends the smoothing. Returns the statistics of the wider input.
  Statistics apply(Rewritten& model, const Statistics& input, Smoothing& smoothing) const;

 private:
  bool trace(const std::string& value, const Rewritten& model);

  const Layer* reader_ = nullptr;
  /// The constants that have an axis of the channels, with that axis.
  std::vector<std::pair<std::string, int>> constants_;
  Names values_;
  std::vector<double> copies_;
  /// The channel that each of the wider input's is a copy of.
  std::vector<std::int64_t> sources_;
};

}  // namespace ingot::quant
