#include "targets/gpu/settings.h"

#include <cstdlib>
#include <map>

#include "base/check.h"

namespace ingot::gpu {
namespace {

thread_local std::vector<std::function<void(Settings&)>> overrides;

struct Platform {
  Settings defaults;
  std::string_view why_replay;
};

const std::map<std::string_view, Platform>& platforms() {
  static const std::map<std::string_view, Platform> table = {
      {"cuda",
       {{.replay = Replay::all}, "the default on CUDA, where graphs start sooner than single kernels"}},
      {"hip",
       {{.replay = Replay::off}, "the default on ROCm, where replaying a loop is known to crash the driver"}},
      // The simulator's times say nothing about a GPU's.
      {"sim",
       {{.replay = Replay::all, .time_candidates = false, .isolate_buffers = true, .least_branch_bytes = 0},
        "the default on the simulator"}},
  };
  return table;
}

}  // namespace

bool is_platform(std::string_view name) { return platforms().contains(name); }

Settings platform_settings(std::string_view platform) {
  INGOT_CHECK(is_platform(platform));
  return platforms().at(platform).defaults;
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

std::vector<ingot::Setting> explain_settings(std::string_view platform, const Options& options) {
  const Settings settings = resolve_settings(platform, options);
  const std::string_view chosen = "set by the option";
  const std::string_view why_verify = options.verify_replay    ? chosen
                                      : settings.verify_replay ? "set by INGOT_VERIFY_REPLAY"
                                                               : "the default, since it runs a request twice";
  const std::string_view why_tune = options.tune != Options().tune ? chosen
                                    : settings.time_candidates     ? "the default"
                                                                   : "this platform's times mean nothing";
  return {
      {"replay", to_string(settings.replay),
       std::string(options.replay ? chosen : platforms().at(platform).why_replay)},
      {"verify_replay", settings.verify_replay ? text("within {}", *settings.verify_replay) : "off",
       std::string(why_verify)},
      {"tune", to_string(settings.time_candidates ? options.tune : Tune::none), std::string(why_tune)},
  };
}

SettingsOverride::SettingsOverride(std::function<void(Settings&)> change) {
  overrides.push_back(std::move(change));
}

SettingsOverride::~SettingsOverride() { overrides.pop_back(); }

}  // namespace ingot::gpu
