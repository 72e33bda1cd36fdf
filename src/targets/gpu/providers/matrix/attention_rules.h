#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attention.h"
#include "targets/gpu/codegen/kernel_text.h"

namespace ingot::gpu {

Setting exact_setting(std::string_view name, double value);

/// The host's side of kernels/matrix/attention_rules.cuh, for one step.
class ScoreRules {
 public:
  /// For a kernel that has no further operands, or reads them itself.
  explicit ScoreRules(const op::Attention& op) : op_(op) {}
  /// May record guards.
  explicit ScoreRules(const Step& step);

  const AttentionExtras<View>& extras() const { return extras_; }
  bool has_bits() const { return extras_.mask && extras_.mask->dtype == DType::u32; }
  /// The values that the function computes for each score.
  int function_size() const { return static_cast<int>(op_.function.values.size()); }
  /// 0 without a grid bias.
  int grid_columns() const;

  /// Members of the kernel's Config.
  std::vector<Setting> settings() const;
  /// The initializer of a ScoreOperands. Adds to `launches` what has to run before the kernel.
  std::string operands(Schedule& schedule, KernelWriter& writer, std::vector<Launch>& launches) const;

 private:
  enum class Skipping : std::uint8_t { always, if_bounded, never };

  Kernel reach_kernel(const Schedule& schedule, const View& reaches) const;

  op::Attention op_;
  AttentionExtras<View> extras_;
  Skipping skipping_ = Skipping::always;
  bool mask_repeats_ = false;
  View queries_;
  /// Those that may be hidden.
  View keys_;
};

/// Whether a term of the scores is the same all along `axis`.
bool repeats_along(const View& view, int axis);

}  // namespace ingot::gpu
