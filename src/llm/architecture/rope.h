#pragma once

#include <cstdint>
#include <vector>

#include "llm/architecture/families.h"

namespace ingot::llm {

/// Rotary position embeddings. Channel i of a head pairs with i + frequencies.size(), and any after those
/// are left alone.
struct Rope {
  /// Radians for each position.
  std::vector<double> frequencies;
  /// What the sines and cosines are multiplied by.
  double gain = 1;
  /// The context that the scaling stretches to, or 0 if it claims none.
  std::int64_t reach = 0;
  /// LongRoPE: every position of a sequence of more than `short_context` tokens takes these frequencies.
  std::vector<double> long_frequencies;
  std::int64_t short_context = 0;
};

/// From a config in either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`.
Rope read_rope(const Json& config, const Family& family, std::int64_t head_size, bool is_windowed);

}  // namespace ingot::llm
