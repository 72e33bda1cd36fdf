#include <fmt/core.h>
#include "commands.h"

#include "ingot/error.h"
#include "ingot/program.h"
#include "output.h"

namespace ingot::cli {
namespace {

Json show_target(const Options& options) {
  const std::vector<Setting> settings = describe_settings(options);
  std::string device;
  bool is_available = true;
  try {
    device = describe_target(options.target, options.device);
  } catch (const Error& error) {
    device = fmt::format("not available: {}", error.what());
    is_available = false;
  }
  print("{}: {}", options.target, device);
  Json::List listed;
  for (const Setting& setting : settings) {
    print("  {:<14} {:<12} {}", setting.name, setting.value, setting.reason);
    listed.emplace_back(
        Json::Fields{{"name", setting.name}, {"value", setting.value}, {"reason", setting.reason}});
  }
  return Json::Fields{
      {"target", options.target}, {"available", is_available}, {"device", device}, {"settings", listed}};
}

}  // namespace

Result info_command(const Arguments& arguments) {
  Options options = options_for(arguments, {});
  const std::vector<std::string> names =
      options.target == "auto" ? std::vector<std::string>{"cpu", "cuda", "hip"} : std::vector{options.target};
  Json::List targets;
  for (const std::string& name : names) {
    options.target = name;
    targets.push_back(show_target(options));
  }
  return {{{"targets", targets}}};
}

}  // namespace ingot::cli
