#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "ingot/options.h"
#include "ingot/program.h"
#include "targets/gpu/providers/candidate.h"

namespace ingot::gpu {

/// How a GPU target works, where the user's Options do not say.
struct Settings {
  Replay replay = Replay::off;
  /// If set, each newly captured graph is checked against an eager run of the same request, within this
  /// absolute tolerance.
  std::optional<double> verify_replay;
  /// Whether the tuner times candidates. Otherwise the cost model decides.
  bool time_candidates = true;
  /// Gives every buffer an allocation of its own, and poisons scratch before each run, so that an overrun
  /// lands in no valid neighbour.
  bool isolate_buffers = false;
  /// Whether to use dependent launch on a chip that has it.
  bool pdl = true;
  /// Whether a captured graph lets independent steps run at the same time.
  bool side_by_side = true;
  /// It does so only if that can start a step of so many bytes early. A chain starts in constant time, but
  /// each branch costs the host about 1.3 us, which is more than a small kernel takes.
  std::int64_t least_branch_bytes = 256 << 10;
  /// For tests. If set, it picks the position of the candidate that runs each step, from all of them in the
  /// cost model's order, and a kernel that does not compile is an error rather than dropped.
  std::function<int(const Step& step, std::span<const Candidate> candidates)> choose;
};

bool is_platform(std::string_view name);

/// The defaults for a platform, such as "cuda" or "hip".
Settings platform_settings(std::string_view platform);

/// Those defaults, changed by the thread's SettingsOverrides and then by what `options` says explicitly.
Settings resolve_settings(std::string_view platform, const Options& options);

/// Those of them that users can set, each with the reason for its value.
std::vector<ingot::Setting> explain_settings(std::string_view platform, const Options& options);

/// While it lives, `change` is applied to the settings of each target that this thread opens. It is how tests
/// and measurements reach what is not an option.
class SettingsOverride {
 public:
  explicit SettingsOverride(std::function<void(Settings&)> change);
  SettingsOverride(const SettingsOverride&) = delete;
  SettingsOverride& operator=(const SettingsOverride&) = delete;
  ~SettingsOverride();
};

}  // namespace ingot::gpu
