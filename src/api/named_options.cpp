#include "api/named_options.h"

#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/check.h"

namespace ingot {
namespace {

constexpr std::string_view keys[] = {"batch_buckets", "coalesce_io",  "device",  "dump",         "io_types",
                                     "keep_float",    "kernels",      "outputs", "memory_limit", "precision",
                                     "replay",        "seed",         "shapes",  "target",       "threads",
                                     "tune",          "verify_replay"};

std::string_view trimmed(std::string_view word, std::string_view padding = " \t\r\n") {
  word.remove_prefix(std::min(word.find_first_not_of(padding), word.size()));
  return word.substr(0, word.find_last_not_of(padding) + 1);
}

/// Decimal, finite and not negative.
template <class Number>
std::optional<Number> number_in(std::string_view typed) {
  std::string_view word = trimmed(typed);
  if (word.starts_with('+')) word.remove_prefix(1);
  Number result = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), result);
  const bool is_whole_word = error == std::errc() && end == word.data() + word.size();
  if (!is_whole_word || word.starts_with('-') || !std::isfinite(result)) return std::nullopt;
  return result;
}

template <class Number>
Number required_integer(const GivenValue& given, Number least = 0,
                        Number most = std::numeric_limits<Number>::max()) {
  const auto number = number_in<Number>(given.value);
  if (number && *number >= least && *number <= most) return *number;
  fail<OptionError>("{} has '{}' where it needs a number in decimal digits, from {} to {}", given.name,
                    given.value, least, most);
}

}  // namespace

std::vector<std::string> split_list(std::string_view list, char separator) {
  std::vector<std::string> words;
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find(separator, start), list.size());
    if (const std::string_view word = trimmed(list.substr(start, end - start)); !word.empty())
      words.emplace_back(word);
    start = end + 1;
  }
  return words;
}

std::optional<bool> GivenValue::as_flag() const {
  const std::string word(trimmed(value));
  if (word == "1" || strcasecmp(word.c_str(), "true") == 0) return true;
  return word == "0" || strcasecmp(word.c_str(), "false") == 0 ? std::optional(false) : std::nullopt;
}

bool GivenValue::flag() const {
  if (!as_flag()) fail<OptionError>("{} is '{}', but must be 0, 1, false or true", name, value);
  return *as_flag();
}

int GivenValue::small_count() const { return required_integer<int>(*this); }
std::int64_t GivenValue::count(std::int64_t least, std::int64_t most) const {
  return required_integer(*this, least, most);
}
std::uint64_t GivenValue::seed() const { return required_integer<std::uint64_t>(*this); }

double GivenValue::real() const {
  if (const auto number = number_in<double>(value)) return *number;
  fail<OptionError>("{} has '{}' where it needs a number like 0.01 or 1e-3, and not a negative one", name,
                    value);
}

Extents GivenValue::counts() const {
  Extents result;
  for (const std::string& word : split_list(value, ',')) result.push_back(GivenValue{name, word}.count());
  return result;
}

Extents GivenValue::sizes() const {
  Extents result;
  for (std::string_view rest = trimmed(value, " \t\r\n[]()"); !rest.empty();) {
    const std::size_t separator = std::min(rest.find_first_of("xX,"), rest.size());
    const auto size = number_in<std::int64_t>(rest.substr(0, separator));
    // Python writes a tuple of one as "(8,)", but nothing ends with an x.
    const bool is_cut_short = separator + 1 == rest.size() && rest.back() != ',';
    if (!size || is_cut_short)
      fail<OptionError>("{} has '{}' where it needs sizes, like 1x3x224x224", name, value);
    result.push_back(*size);
    rest.remove_prefix(std::min(separator + 1, rest.size()));
  }
  return result;
}

std::pair<std::string, GivenValue> GivenValue::assignment(std::string_view example) const {
  const std::string_view typed = value;
  const std::size_t equals = typed.rfind('=');
  if (equals == typed.npos) fail<OptionError>("{} has '{}', but must be like {}", name, value, example);
  return {std::string(trimmed(typed.substr(0, equals))),
          {name, std::string(trimmed(typed.substr(equals + 1)))}};
}

DType GivenValue::dtype() const {
  if (const std::optional<DType> known = dtype_from_name(value)) return *known;
  fail<OptionError>("{} has '{}' where it needs a type, like float16", name, value);
}

std::span<const std::string_view> option_keys() { return keys; }

void set_option(Options& options, NamedShapes& shapes, const GivenValue& given) {
  const std::string& key = given.name;
  const std::string word(trimmed(given.value));
  const std::vector<std::string> items = split_list(given.value, ',');
  if (key == "target") {
    options.target = word;
  } else if (key == "device") {
    options.device = given.small_count();
  } else if (key == "threads") {
    options.threads = given.small_count();
  } else if (key == "precision") {
    options.precision = parse_precision(word);
  } else if (key == "keep_float") {
    options.keep_float = items;
  } else if (key == "outputs") {
    options.outputs = items;
  } else if (key == "batch_buckets") {
    options.batch_buckets = given.counts();
  } else if (key == "tune") {
    options.tune = parse_tune(word);
  } else if (key == "replay") {
    options.replay = parse_replay(word);
  } else if (key == "coalesce_io") {
    options.coalesce_io = given.flag();
  } else if (key == "memory_limit") {
    options.memory_limit = given.count();
  } else if (key == "seed") {
    options.seed = given.seed();
  } else if (key == "dump") {
    options.dump = given.value;
  } else if (key == "kernels") {
    options.kernels.clear();
    for (const std::string& family : items) options.kernels.push_back(parse_kernel_family(family));
  } else if (key == "verify_replay") {
    options.verify_replay = given.as_flag() ? 0 : given.real();
    if (given.as_flag() == false) options.verify_replay.reset();
  } else if (key == "io_types") {
    for (const std::string& item : items) {
      const auto [name, type] = GivenValue{key, item}.assignment("x=float16,y=float16");
      options.io_types[name] = type.dtype();
    }
  } else if (key == "shapes") {
    for (const std::string& item : items) {
      const auto [name, sizes] = GivenValue{key, item}.assignment("x=1x3x224x224,batch=8");
      shapes[name] = sizes.sizes();
    }
  } else {
    fail<OptionError>("there is no option '{}'; there are {}", key, join(keys));
  }
}

void fix_shapes(Options& options, const NamedShapes& shapes, const std::vector<ValueInfo>& inputs) {
  for (const auto& [name, sizes] : shapes) {
    if (sizes.size() != 1 || std::ranges::count(inputs, name, &ValueInfo::name) > 0) {
      options.input_shapes[name] = sizes;
    } else {
      options.symbol_sizes[name] = sizes[0];
    }
  }
}

}  // namespace ingot
