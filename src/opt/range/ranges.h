#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "ingot/dtype.h"

/// Keeping float16 within its range. Narrowing settles what it can while compiling: bounds.h proves most
/// values safe, and underflow.h keeps wide those that may be too small for what reads them. watches.h places
/// the run-time checks for the rest, and runtime/range_guard.h answers their alarms.
namespace ingot::opt {

constexpr double largest_half = 65504;
constexpr double least_normal_half = 0x1p-14;

/// What requests have shown about a model's values.
struct RangeFacts {
  /// The nodes and inputs whose values do not fit.
  std::set<std::string> large;
  /// Whether values that scale with the inputs can be too small.
  bool has_small_inputs = false;
  /// Watches where overflows begin, not where their NaNs end up, since the model has NaNs of its own.
  bool watches_sources = false;
  /// The last resort, for an overflow that a survey does not explain.
  bool nothing_fits = false;

  bool operator==(const RangeFacts&) const = default;
};

/// What narrowing is told about one plan, and what it tells back.
struct Ranges {
  RangeFacts facts;
  /// For a survey: takes this type, which cannot overflow, in place of float16, and watches every value that
  /// might not fit. One run then names them all.
  std::optional<DType> survey_type;

  /// Whether the graph has an op::Watch.
  bool is_watched = false;
  /// The inputs that narrowed values scale with, and the magnitude below which those underflow.
  std::vector<int> scaled_inputs;
  double least_input = 0;
};

}  // namespace ingot::opt
