// Every option that users give by name. Text, validation, saved programs, the command's flags and Python's
// keywords all walk this table, so a new option is a member of Options and a row here.

#include "base/option_table.h"

#include "base/check.h"

namespace ingot {
namespace {

using enum OptionInfo::Saved;

constexpr OptionInfo::Range positive = {.least = 1};

constexpr OptionInfo table[] = {
    {"target", &Options::target, "auto (the default), ref, cpu, cuda or hip", always},
    {"device", &Options::device, "Which GPU", always},
    {"threads", &Options::threads, "For CPU work; by default, one for each processor", always, {1, 4096}},
    {"precision", &Options::precision, "fp32 (the default), tf32, fp16, bf16, int8, fp8 or int4", always},
    {"keep_float", &Options::keep_float, "Nodes that keep their precision: '/head/*'", always},
    {"io_types", &Options::io_types, "A new type for an input or an output: x=float16", always},
    {"outputs", &Options::outputs, "A value to return instead of the model's outputs", always},
    {"state", &Options::state, "An input and the output that replaces it: past=present"},
    {"shapes", OptionInfo::Shapes(), "Fixes an input or a symbol: x=1x3x224x224, batch=8", always},
    {"batch_buckets", &Options::batch_buckets, "Sizes that a batch is padded up to", always, positive},
    {"tune", &Options::tune, "none, quick (the default) or exhaustive", always},
    {"kernels", &Options::kernels, "Any of portable, native and vendor", always},
    {"replay", &Options::replay, "off, straight or all; by default, the platform's choice", always},
    {"verify_replay", &Options::verify_replay, "Checks each captured graph against an eager run", always},
    {"coalesce_io", &Options::coalesce_io, "Small host tensors share one transfer; by default, true", always},
    {"memory_limit", &Options::memory_limit, "Bytes of working memory for all requests", always, positive},
    {"seed", &Options::seed, "For random operators, and the inputs that the command generates"},
    {"dump", &Options::dump, "Keeps the IR after each pass, and the kernels", never},
};

template <class Value>
void check(const OptionInfo& option, const Value& value) {
  if constexpr (requires { value.has_value(); }) {
    if (value) check(option, *value);
  } else if constexpr (std::is_same_v<Value, double>) {
    if (!(value >= 0)) fail<OptionError>("{} is {}, but a tolerance must be at least 0", option.name, value);
  } else if constexpr (std::is_same_v<Value, Extents>) {
    const auto [least, most] = range_of<std::int64_t>(option);
    for (const std::int64_t item : value) {
      if (item < least || item > most)
        fail<OptionError>("{} is {}, but each must be from {} to {}", option.name, value, least, most);
    }
  } else if constexpr (std::is_integral_v<Value>) {
    const auto [least, most] = range_of<Value>(option);
    if (value < least || value > most)
      fail<OptionError>("{} is {}, but must be from {} to {}", option.name, value, least, most);
  }
}

}  // namespace

std::span<const OptionInfo> option_table() { return table; }

const OptionInfo& find_option(std::string_view name) {
  std::vector<std::string_view> names;
  for (const OptionInfo& option : table) {
    if (option.name == name) return option;
    names.emplace_back(option.name);
  }
  fail<OptionError>("there is no option '{}'; there are {}", name, join(names));
}

const Options& checked(const Options& options) {
  for (const OptionInfo& option : table) {
    // Shapes are checked against the model.
    std::visit(Overloaded{[](OptionInfo::Shapes) {}, [&](auto member) { check(option, options.*member); }},
               option.member);
  }
  return options;
}

}  // namespace ingot
