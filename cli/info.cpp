#include "commands.h"
#include "ingot/error.h"
#include "ingot/program.h"
#include "output.h"

namespace ingot::cli {
namespace {

std::string device_of(const Options& options) try {
  return describe_target(options.target, options.device);
} catch (const Error& error) {
  return text("not available: {}", error.what());
}

void show_target(const Options& options) {
  const std::vector<Setting> settings = describe_settings(options);
  print("{}: {}", options.target, device_of(options));
  for (const Setting& setting : settings)
    print("  {:<14} {:<12} {}", setting.name, setting.value, setting.reason);
}

}  // namespace

void info(const Arguments& arguments) {
  Options options = options_for(arguments, Model());
  if (options.target != "auto") return show_target(options);
  for (const char* target : {"cpu", "cuda", "hip"}) {
    options.target = target;
    show_target(options);
  }
}

}  // namespace ingot::cli
