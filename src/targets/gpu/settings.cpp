#include "targets/gpu/settings.h"

#include <cstdlib>
#include <map>

#include "base/check.h"

namespace ingot::gpu {
namespace {

thread_local std::vector<std::function<void(Settings&)>> overrides;

}  // namespace

Settings platform_settings(std::string_view platform) {
  static const std::map<std::string_view, Settings> table = {
      {"cuda", {.replay = Replay::all}},
      // Replaying a loop is known to crash ROCm's driver.
      {"hip", {.replay = Replay::off}},
      // The simulator's times say nothing about a GPU's.
      {"sim", {.replay = Replay::all, .time_candidates = false, .isolate_buffers = true}},
  };
  INGOT_CHECK(table.contains(platform));
  return table.at(platform);
}

Settings resolve_settings(std::string_view platform, const Options& options) {
  Settings settings = platform_settings(platform);
  if (const char* verify = std::getenv("INGOT_VERIFY_REPLAY");
      verify != nullptr && verify == std::string_view("1"))
    settings.verify_replay = 0;
  for (const auto& change : overrides) change(settings);
  if (options.replay) settings.replay = *options.replay;
  if (options.verify_replay) settings.verify_replay = options.verify_replay;
  if (options.tune == Tune::none) settings.time_candidates = false;
  return settings;
}

SettingsOverride::SettingsOverride(std::function<void(Settings&)> change) {
  overrides.push_back(std::move(change));
}

SettingsOverride::~SettingsOverride() { overrides.pop_back(); }

}  // namespace ingot::gpu
