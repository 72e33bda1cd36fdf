#include "program/relaxed_json.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "data/text.h"

namespace ingot::mgx {
namespace {

using nlohmann::json;

constexpr int deepest_nesting = 8;

bool is_in_word(unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; }

/// JSON has no nan or inf, so each passes through the parser as a string with this start.
constexpr std::string_view special_number = "\x7fnumber ";

bool is_key(std::string_view rest) {
  const std::size_t next = rest.find_first_not_of(" \t\r\n");
  return next != std::string_view::npos && rest[next] == ':';
}

json parse_relaxed(std::string_view text) {
  std::string strict;
  for (std::size_t start = 0, end = 1; start < text.size(); start = end++) {
    if (text[start] == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      ++end;
    } else if (is_in_word(text[start]) || text[start] == '-') {
      while (end < text.size() && is_in_word(text[end])) ++end;
    }
    const std::string_view token = text.substr(start, end - start);
    if (is_among(token, "nan -nan inf -inf") && !is_key(text.substr(end))) {
      strict += fmt::format("\"{}{}\"", special_number, token);
      continue;
    }
    const bool is_word =
        is_in_word(token[0]) && std::isdigit(token[0]) == 0 && !is_among(token, "true false null");
    strict += is_word ? fmt::format("\"{}\"", token) : std::string(token);
  }
  try {
    return json::parse(strict, [&](int depth, json::parse_event_t /*event*/, json& value) {
      if (depth > deepest_nesting) fail<OptionError>("JSON may nest at most {} deep here", deepest_nesting);
      if (const auto* word = value.get_ptr<const std::string*>();
          word != nullptr && word->starts_with(special_number))
        value = std::strtod(word->c_str() + special_number.size(), nullptr);
      return true;
    });
  } catch (const json::exception& error) {
    fail<OptionError>("cannot read '{}' as JSON: {}", text, error.what());
  }
}

bool is_whole(const json& value) { return value.is_number_integer() || value.is_boolean(); }

std::int64_t whole(const json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  return value.is_number_unsigned()
             ? static_cast<std::int64_t>(std::min<std::uint64_t>(value.get<std::uint64_t>(), unbounded))
             : value.get<std::int64_t>();
}

Attribute list_attribute(const json& list, const std::string& name) {
  Extents integers;
  std::vector<float> reals;
  Names words;
  for (const json& item : list) {
    if (is_whole(item)) integers.push_back(whole(item));
    if (item.is_number()) reals.push_back(item);
    // An activation is an operator: {name: tanh}.
    if (const json word = item.is_object() ? item.value("name", json()) : item; word.is_string())
      words.push_back(word);
  }
  if (integers.size() == list.size()) return integers;
  if (reals.size() == list.size()) return reals;
  if (words.size() == list.size()) return words;
  fail<OptionError>("the attribute '{}' must be a list of numbers or of strings", name);
}

void add_attributes(Attributes& attributes, const json& object, const std::string& prefix) {
  for (const auto& entry : object.items()) {
    const std::string name = prefix + entry.key();
    const json& value = entry.value();
    if (value.is_object()) add_attributes(attributes, value, name + ".");
    if (value.is_array()) attributes[name] = list_attribute(value, name);
    if (value.is_string()) attributes[name] = value.get<std::string>();
    if (value.is_number_float()) attributes[name] = value.get<float>();
    if (is_whole(value)) attributes[name] = whole(value);
  }
}

Range range_of(const json& axis, std::string_view text) {
  const auto size = [&](const json& value) {
    if (!value.is_number_unsigned())
      fail<OptionError>("in '{}', each axis must be a size, or like {{min:1, max:4, optimals:[2]}}", text);
    return whole(value);
  };
  if (!axis.is_object()) return Range(size(axis));
  for (const auto& entry : axis.items()) {
    if (!is_among(entry.key(), "min max optimals"))
      fail<OptionError>("in '{}', '{}' is none of min, max and optimals", text, entry.key());
  }
  std::set<std::int64_t> optimals;
  for (const json& each : axis.value("optimals", json())) optimals.insert(size(each));
  return {size(axis.value("min", json())), size(axis.value("max", json())), optimals};
}

}  // namespace

Attributes parse_attributes(std::string_view text) {
  const json object = text.empty() ? json::object() : parse_relaxed(text);
  if (!object.is_object()) fail<OptionError>("the attributes are '{}', but must be like {{axes: [1]}}", text);
  Attributes attributes;
  add_attributes(attributes, object, "");
  return attributes;
}

std::vector<Range> parse_ranges(std::string_view text) {
  const json value = parse_relaxed(text);
  std::vector<Range> ranges;
  for (const json& axis : value.is_array() ? value : json::array({value}))
    ranges.push_back(range_of(axis, text));
  return ranges;
}

}  // namespace ingot::mgx
