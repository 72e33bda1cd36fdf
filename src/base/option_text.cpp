// Options that arrive as text: from the command, the C API and ONNX Runtime.

#include <strings.h>

#include <charconv>
#include <cmath>

#include "base/check.h"
#include "base/option_table.h"

namespace ingot {
namespace {

std::string_view trimmed(std::string_view word, std::string_view padding = " \t\r\n") {
  word.remove_prefix(std::min(word.find_first_not_of(padding), word.size()));
  return word.substr(0, word.find_last_not_of(padding) + 1);
}

/// What commas separate, without the blanks around it. Empty items are left out.
std::vector<OptionText> items_of(const OptionText& list) {
  const std::string_view all = list.value;
  std::vector<OptionText> items;
  for (std::size_t start = 0; start < all.size();) {
    const std::size_t end = std::min(all.find(',', start), all.size());
    if (const std::string_view word = trimmed(all.substr(start, end - start)); !word.empty())
      items.push_back({list.name, std::string(word)});
    start = end + 1;
  }
  return items;
}

/// From NAME=VALUE. A name may hold an equals sign, and these values cannot.
std::pair<std::string, OptionText> assignment_in(const OptionText& given, std::string_view example) {
  const std::string_view typed = given.value;
  const std::size_t equals = typed.rfind('=');
  if (equals == typed.npos) fail<OptionError>("{} has '{}', but must be like {}", given.name, typed, example);
  return {std::string(trimmed(typed.substr(0, equals))),
          {given.name, std::string(trimmed(typed.substr(equals + 1)))}};
}

std::optional<bool> flag_in(std::string_view typed) {
  const std::string word(trimmed(typed));
  if (word == "1" || strcasecmp(word.c_str(), "true") == 0) return true;
  return word == "0" || strcasecmp(word.c_str(), "false") == 0 ? std::optional(false) : std::nullopt;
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

template <class Integer>
Integer required_integer(const OptionText& given, std::pair<Integer, Integer> range) {
  const auto number = number_in<Integer>(given.value);
  if (number && *number >= range.first && *number <= range.second) return *number;
  fail<OptionError>("{} has '{}' where it needs a number in decimal digits, from {} to {}", given.name,
                    given.value, range.first, range.second);
}

/// Sets a single value, or adds to a collection.
template <class Value>
void read(const OptionInfo& option, const OptionText& given, Value& value) {
  if constexpr (requires { value.has_value(); }) {
    typename Value::value_type present{};
    read(option, given, present);
    value = present;
  } else if constexpr (std::is_same_v<Value, bool>) {
    value = given.flag();
  } else if constexpr (std::is_integral_v<Value>) {
    value = required_integer(given, range_of<Value>(option));
  } else if constexpr (std::is_same_v<Value, double>) {
    value = given.real();
  } else if constexpr (std::is_enum_v<Value>) {
    value = parse_choice<Value>(trimmed(given.value));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    value = trimmed(given.value);
  } else if constexpr (std::is_same_v<Value, std::filesystem::path>) {
    value = given.value;
  } else if constexpr (std::is_same_v<Value, std::vector<std::string>>) {
    value.push_back(given.value);
  } else if constexpr (std::is_same_v<Value, std::map<std::string, Extents>>) {
    const auto [name, sizes] = assignment_in(given, "x=1x3x224x224 or batch=8");
    value[name] = sizes.sizes();
  } else if constexpr (std::is_same_v<Value, std::map<std::string, DType>>) {
    const auto [name, type] = assignment_in(given, "x=float16");
    const std::optional<DType> known = dtype_from_name(type.value);
    if (!known) fail<OptionError>("{} has '{}' where it needs a type, like float16", given.name, type.value);
    value[name] = *known;
  } else if constexpr (std::is_same_v<Value, std::map<std::string, std::string>>) {
    const auto [name, other] = assignment_in(given, "past=present");
    value[name] = other.value;
  } else {
    for (const OptionText& item : items_of(given)) read(option, item, value.emplace_back());
  }
}

void with_value(Options& options, const OptionInfo& option, const auto& use) {
  std::visit(Overloaded{[&](OptionInfo::Shapes) { use(options.input_shapes); },
                        [&](auto member) { use(options.*member); }},
             option.member);
}

}  // namespace

bool OptionText::flag() const {
  if (const std::optional<bool> truth = flag_in(value)) return *truth;
  fail<OptionError>("{} is '{}', but must be 0, 1, false or true", name, value);
}

std::int64_t OptionText::integer(std::int64_t least, std::int64_t most) const {
  return required_integer(*this, std::pair(least, most));
}

double OptionText::real() const {
  if (const auto number = number_in<double>(value)) return *number;
  fail<OptionError>("{} has '{}' where it needs a number like 0.01 or 1e-3, and not a negative one", name,
                    value);
}

Extents OptionText::integers() const {
  Extents result;
  for (const OptionText& item : items_of(*this)) result.push_back(item.integer());
  return result;
}

Extents OptionText::sizes() const {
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

void set_option(Options& options, const OptionText& text) {
  const OptionInfo& option = find_option(text.name);
  with_value(options, option, [&]<class Value>(Value& value) {
    constexpr bool is_list = requires { value.emplace_back(); };
    if constexpr (is_list) value.clear();
    if constexpr (is_list || requires { typename Value::mapped_type; }) {
      for (const OptionText& item : items_of(text)) read(option, item, value);
    } else if constexpr (std::is_same_v<Value, std::optional<double>>) {
      const std::optional<bool> is_on = flag_in(text.value);
      value = is_on ? 0 : text.real();
      if (is_on == false) value.reset();
    } else {
      read(option, text, value);
    }
  });
}

void apply_flag(Options& options, const OptionInfo& option, const OptionText& text) {
  with_value(options, option, [&](auto& value) { read(option, text, value); });
}

void resolve_shapes(Options& options, const std::vector<ValueInfo>& inputs) {
  std::erase_if(options.input_shapes, [&](const auto& entry) {
    const auto& [name, sizes] = entry;
    const bool is_symbol = sizes.size() == 1 && std::ranges::count(inputs, name, &ValueInfo::name) == 0;
    if (is_symbol) options.symbol_sizes[name] = sizes[0];
    return is_symbol;
  });
}

}  // namespace ingot
