#include "arguments.h"

#include <fmt/core.h>

#include <algorithm>

#include "ingot/device.h"
#include "ingot/error.h"
#include "ingot/option_table.h"
#include "output.h"

namespace ingot::cli {
namespace {

using NamedWords = std::vector<std::pair<std::string, std::vector<std::string>>>;

NamedWords by_name(std::string_view flag, const std::vector<std::string>& words, std::string_view example) {
  NamedWords groups;
  for (const std::string& word : words) {
    if (word.starts_with('@')) {
      groups.push_back({word.substr(1), {}});
    } else if (groups.empty()) {
      throw OptionError(
          fmt::format("{} starts with '{}', but must be like {} {}", flag, word, flag, example));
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
  if (arguments.given.contains("precision")) names.push_back(to_string(arguments.options.precision));
  for (const std::string& name : names) {
    if (name != names[0]) throw OptionError(fmt::format("the flags ask for both {} and {}", names[0], name));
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
  resolve_shapes(options, inputs);
  const DriverFlags& driver = arguments.driver;
  for (const auto& [name, words] : by_name("--input-dim", driver.input_dims, "@x 1 3 224 224"))
    options.input_shapes[name] = OptionText{"--input-dim", joined(words, ",")}.sizes();
  for (const auto& [name, words] : by_name("--dim-param", driver.dim_params, "@batch 8")) {
    // A range, as in {min:1, max:4}, needs nothing: a symbol is free unless it is fixed.
    if (words.empty() || !words[0].starts_with('{'))
      options.symbol_sizes[name] = OptionText{"--dim-param", joined(words, " ")}.integer();
  }
  if (driver.batch) fix_free_axes(options, inputs, *driver.batch);
}

}  // namespace

std::optional<std::string> chosen_target(const Arguments& arguments) {
  std::vector<std::string> names = arguments.driver.targets;
  const bool is_named = arguments.given.contains("target");
  if (is_named) names.push_back(arguments.options.target);
  if (names.size() > 1)
    throw OptionError(fmt::format("the flags ask for the targets {} and {}", names[0], names[1]));
  if (names.empty()) return std::nullopt;
  if (is_named || names[0] != "gpu") return names[0];
  const std::string best = automatic_device().target;
  if (best == "cpu") throw DeviceError("--gpu needs a GPU, and there is none: `ingot info` says why");
  return best;
}

int chosen_device(const Arguments& arguments, int stored) {
  if (arguments.given.contains("device")) return arguments.options.device;
  return stored == 0 && std::ranges::count(arguments.driver.targets, "gpu") > 0 ? automatic_device().ordinal
                                                                                : stored;
}

Options options_for(const Arguments& arguments, const std::vector<ValueInfo>& inputs) {
  Options options = arguments.options;
  options.target = chosen_target(arguments).value_or(options.target);
  options.device = chosen_device(arguments, options.device);
  options.precision = chosen_precision(arguments);
  if (arguments.driver.exhaustive_tune) options.tune = Tune::exhaustive;
  fix_sizes(options, arguments, inputs);
  return options;
}

std::vector<std::string> input_settings(const Arguments& arguments) {
  std::vector<std::string> settings = arguments.inputs;
  for (const auto& [name, files] : by_name("--load-arg", arguments.driver.load_args, "@x x.npy")) {
    if (files.empty()) throw OptionError(fmt::format("--load-arg gives '{}' no file", name));
    for (const std::string& file : files) settings.push_back(fmt::format("{}={}", name, file));
  }
  return settings;
}

}  // namespace ingot::cli
