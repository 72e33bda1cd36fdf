#include "arguments.h"

#include <algorithm>
#include <charconv>

#include "base/check.h"

namespace ingot::cli {
namespace {

std::string_view trimmed(std::string_view word, std::string_view padding = " \t") {
  word.remove_prefix(std::min(word.find_first_not_of(padding), word.size()));
  return word.substr(0, word.find_last_not_of(padding) + 1);
}

/// Splits NAME=VALUE. A name may hold an equals sign, and these values cannot.
std::pair<std::string, std::string> split_setting(std::string_view flag, std::string_view setting,
                                                  std::string_view example) {
  const std::size_t equals = setting.rfind('=');
  if (equals == setting.npos) fail<OptionError>("{} is '{}', but must be like {}", flag, setting, example);
  return {std::string(trimmed(setting.substr(0, equals))), std::string(trimmed(setting.substr(equals + 1)))};
}

/// Reads "1x3x224x224", "1,3,224,224" or "[1, 3, 224, 224]".
Extents parse_sizes(const std::string& name, std::string_view typed) {
  Extents sizes;
  for (std::string_view rest = trimmed(typed, " []()"); !rest.empty();) {
    const std::size_t separator = std::min(rest.find_first_of("xX,"), rest.size());
    const std::string_view word = trimmed(rest.substr(0, separator));
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), sizes.emplace_back());
    if (error != std::errc() || end != word.data() + word.size() || sizes.back() < 0)
      fail<OptionError>("--shape gives '{}' the sizes '{}', but they must be like 1x3x224x224", name, typed);
    rest.remove_prefix(std::min(separator + 1, rest.size()));
  }
  return sizes;
}

}  // namespace

Options options_for(const Arguments& arguments, const Model& model) {
  Options options = arguments.options;
  options.precision = parse_precision(arguments.precision);
  options.tune = parse_tune(arguments.tune);
  options.dump = arguments.dump_folder;
  if (arguments.replay) options.replay = parse_replay(*arguments.replay);
  for (const std::string& family : arguments.kernels) options.kernels.push_back(parse_kernel_family(family));

  for (const std::string& setting : arguments.io_types) {
    const auto [name, type] = split_setting("--io-type", setting, "x=float16");
    const std::optional<DType> dtype = dtype_from_name(type);
    if (!dtype)
      fail<OptionError>("--io-type gives '{}' the type '{}', but it must be like float16", name, type);
    options.io_types[name] = *dtype;
  }
  for (const std::string& setting : arguments.shapes) {
    const auto named = split_setting("--shape", setting, "x=1x3x224x224 or batch=8");
    const std::string& name = named.first;
    const Extents sizes = parse_sizes(name, named.second);
    const bool is_input =
        std::ranges::any_of(model.graph.inputs, [&](const ValueInfo& input) { return input.name == name; });
    if (is_input || sizes.size() != 1) {
      options.input_shapes[name] = sizes;
    } else {
      options.symbol_sizes[name] = sizes[0];
    }
  }
  return options;
}

}  // namespace ingot::cli
