#include "targets/gpu/providers/matrix/attention_rules.h"

#include <bit>

#include "base/check.h"

namespace ingot::gpu {

std::string attention_rules_text(const op::Attention& attention) {
  const double limit = attention.replacing_limit.value_or(0);
  return text(R"(static constexpr bool zero_masked_rows = {}, zero_nan_rows = {}, replaces = {};
  static constexpr double replacing_limit = __builtin_bit_cast(double, {:#x}ULL);  // {})",
              attention.zero_masked_rows, attention.zero_nan_rows, attention.replacing_limit.has_value(),
              std::bit_cast<std::uint64_t>(limit), limit);
}

}  // namespace ingot::gpu
