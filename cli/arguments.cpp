#include "arguments.h"

#include <algorithm>

#include "api/named_options.h"
#include "api/targets.h"
#include "base/check.h"

namespace ingot::cli {
namespace {

using NamedWords = std::vector<std::pair<std::string, std::vector<std::string>>>;

NamedWords by_name(std::string_view flag, const std::vector<std::string>& words, std::string_view example) {
  NamedWords groups;
  for (const std::string& word : words) {
    if (word.starts_with('@')) {
      groups.push_back({word.substr(1), {}});
    } else if (groups.empty()) {
      fail<OptionError>("{} starts with '{}', but must be like {} {}", flag, word, flag, example);
    } else {
      groups.back().second.push_back(word);
    }
  }
  return groups;
}

/// The driver takes a 16-bit type beside a narrower one. Ingot picks that itself.
Precision chosen_precision(const Arguments& arguments) {
  std::vector<std::string> names = arguments.driver.precisions;
  const auto is_wide = [](const std::string& name) { return name.ends_with("16"); };
  if (!std::ranges::all_of(names, is_wide)) std::erase_if(names, is_wide);
  if (arguments.precision) names.push_back(*arguments.precision);
  for (const std::string& name : names) {
    if (name != names[0]) fail<OptionError>("the flags ask for both {} and {}", names[0], name);
  }
  return names.empty() ? Precision::fp32 : parse_precision(names[0]);
}

/// The driver's --batch is the size of every axis that nothing else fixes.
void fix_free_axes(Options& options, const std::vector<ValueInfo>& inputs, std::int64_t size) {
  for (const ValueInfo& input : inputs) {
    if (!input.shape || input.is_sequence) continue;
    Extents shape;
    for (const DeclaredDim& dim : *input.shape) {
      const auto named = options.symbol_sizes.find(dim.name);
      shape.push_back(dim.size.value_or(named != options.symbol_sizes.end() ? named->second : size));
    }
    options.input_shapes.try_emplace(input.name, shape);
  }
}

void fix_sizes(Options& options, const Arguments& arguments, const std::vector<ValueInfo>& inputs) {
  NamedShapes shapes;
  for (const std::string& setting : arguments.shapes) {
    const auto [name, sizes] = GivenValue{"--shape", setting}.assignment("x=1x3x224x224 or batch=8");
    shapes[name] = sizes.sizes();
  }
  fix_shapes(options, shapes, inputs);
  const DriverFlags& driver = arguments.driver;
  for (const auto& [name, words] : by_name("--input-dim", driver.input_dims, "@x 1 3 224 224"))
    options.input_shapes[name] = GivenValue{"--input-dim", join(words, ",")}.sizes();
  for (const auto& [name, words] : by_name("--dim-param", driver.dim_params, "@batch 8")) {
    // A range, as in {min:1, max:4}, needs nothing: a symbol is free unless it is fixed.
    if (words.empty() || !words[0].starts_with('{'))
      options.symbol_sizes[name] = GivenValue{"--dim-param", join(words, " ")}.count();
  }
  if (driver.batch) fix_free_axes(options, inputs, *driver.batch);
}

}  // namespace

std::optional<std::string> chosen_target(const Arguments& arguments) {
  std::vector<std::string> names = arguments.driver.targets;
  if (arguments.target) names.push_back(*arguments.target);
  if (names.size() > 1) fail<OptionError>("the flags ask for the targets {} and {}", names[0], names[1]);
  if (names.empty()) return std::nullopt;
  if (arguments.target || names[0] != "gpu") return names[0];
  const std::string best = resolved_target("auto");
  if (best == "cpu") fail<DeviceError>("--gpu needs a GPU, and there is none: `ingot info` says why");
  return best;
}

int chosen_device(const Arguments& arguments, int stored) {
  if (arguments.device) return *arguments.device;
  return stored == 0 && std::ranges::count(arguments.driver.targets, "gpu") > 0 ? automatic_device() : stored;
}

Options options_for(const Arguments& arguments, const std::vector<ValueInfo>& inputs) {
  Options options = arguments.options;
  options.target = chosen_target(arguments).value_or(options.target);
  options.device = chosen_device(arguments, options.device);
  options.precision = chosen_precision(arguments);
  options.tune = arguments.driver.exhaustive_tune ? Tune::exhaustive : parse_tune(arguments.tune);
  options.dump = arguments.dump_folder;
  if (arguments.replay) options.replay = parse_replay(*arguments.replay);
  for (const std::string& family : arguments.kernels) options.kernels.push_back(parse_kernel_family(family));
  for (const std::string& setting : arguments.io_types) {
    const auto [name, type] = GivenValue{"--io-type", setting}.assignment("x=float16");
    options.io_types[name] = type.dtype();
  }
  fix_sizes(options, arguments, inputs);
  return options;
}

std::vector<std::string> input_settings(const Arguments& arguments) {
  std::vector<std::string> settings = arguments.inputs;
  for (const auto& [name, files] : by_name("--load-arg", arguments.driver.load_args, "@x x.npy")) {
    if (files.empty()) fail<OptionError>("--load-arg gives '{}' no file", name);
    for (const std::string& file : files) settings.push_back(text("{}={}", name, file));
  }
  return settings;
}

}  // namespace ingot::cli
