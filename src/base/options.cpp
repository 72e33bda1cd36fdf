#include "ingot/options.h"

#include <span>

#include "base/check.h"
#include "ingot/option_table.h"

namespace ingot {
namespace {

constexpr std::string_view precisions[] = {"fp32", "tf32", "fp16", "bf16", "int8", "fp8", "int4"};
constexpr std::string_view tunes[] = {"none", "quick", "exhaustive"};
constexpr std::string_view families[] = {"portable", "native", "vendor"};
constexpr std::string_view replays[] = {"off", "straight", "all"};

template <class Enum>
Enum parse(std::string_view option, std::span<const std::string_view> names, std::string_view name) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  fail<OptionError>("{} is '{}', but must be one of {}", option, name, join(names));
}

}  // namespace

std::string to_string(Precision precision) { return std::string(precisions[static_cast<int>(precision)]); }
std::string to_string(Tune tune) { return std::string(tunes[static_cast<int>(tune)]); }
std::string to_string(KernelFamily family) { return std::string(families[static_cast<int>(family)]); }
std::string to_string(Replay replay) { return std::string(replays[static_cast<int>(replay)]); }

Precision parse_precision(std::string_view name) { return parse<Precision>("precision", precisions, name); }
Tune parse_tune(std::string_view name) { return parse<Tune>("tune", tunes, name); }
KernelFamily parse_kernel_family(std::string_view name) {
  return parse<KernelFamily>("kernels", families, name);
}
Replay parse_replay(std::string_view name) { return parse<Replay>("replay", replays, name); }

template <>
Precision parse_choice(std::string_view name) {
  return parse_precision(name);
}
template <>
Tune parse_choice(std::string_view name) {
  return parse_tune(name);
}
template <>
KernelFamily parse_choice(std::string_view name) {
  return parse_kernel_family(name);
}
template <>
Replay parse_choice(std::string_view name) {
  return parse_replay(name);
}

}  // namespace ingot
