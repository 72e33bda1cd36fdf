#include "model/json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/check.h"
#include "ingot/files.h"

namespace ingot {
namespace {

using Value = nlohmann::json;

const Value& value_of(const std::shared_ptr<const void>& value) {
  static const Value null;
  return value ? *static_cast<const Value*>(value.get()) : null;
}

/// Copying and printing recurse, so depth is limited.
bool is_within_depth(const Value& value, int depth) {
  if (!value.is_structured()) return true;
  return depth > 0 && std::all_of(value.begin(), value.end(),
                                  [&](const Value& v) { return is_within_depth(v, depth - 1); });
}

/// The start of a text, in characters that any terminal and any Python string can hold.
std::string excerpt(std::string_view all, std::size_t length) {
  std::string start(all.substr(0, length));
  std::ranges::replace_if(start, [](char c) { return c < ' ' || c > '~'; }, '?');
  return all.size() > length ? start + "..." : start;
}

}  // namespace

Json Json::parse(std::string_view contents, const std::string& source) {
  constexpr int most_depth = 64;
  std::shared_ptr<const Value> value;
  try {
    value = std::make_shared<const Value>(Value::parse(contents));
  } catch (const Value::exception& error) {
    const std::string_view cause = error.what();
    fail<ModelError>("{} is not valid JSON: {}", source, excerpt(cause.substr(cause.find(' ') + 1), 200));
  }
  if (!is_within_depth(*value, most_depth))
    fail<ModelError>("{} nests values more than {} deep", source, most_depth);
  return {value, source, ""};
}

Json Json::read(const std::filesystem::path& file) { return parse(read_file(file), text("'{}'", file)); }

std::string Json::quoted(std::string_view string) { return Value(string).dump(); }

Json::operator bool() const { return !value_of(value_).is_null(); }

bool Json::is_list() const { return value_of(value_).is_array(); }

bool Json::is(std::string_view string) const {
  const auto* own = value_of(value_).get_ptr<const std::string*>();
  return own != nullptr && *own == string;
}

Json Json::operator[](const std::string& key) const {
  const Value& value = value_of(value_);
  if (*this && !value.is_object()) expected("an object");
  const auto found = value.find(key);
  return {found == value.end() ? nullptr : std::shared_ptr<const void>(value_, &*found), source_,
          path_.empty() ? key : path_ + "." + key};
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  const Value& value = value_of(value_);
  if (*this && !value.is_object()) expected("an object");
  std::vector<std::pair<std::string, Json>> all;
  for (auto member = value.begin(); member != value.end(); ++member)
    all.emplace_back(member.key(), (*this)[member.key()]);
  return all;
}

std::vector<Json> Json::items() const {
  if (*this && !is_list()) expected("a list");
  std::vector<Json> all;
  for (const Value& item : value_of(value_))
    all.push_back({{value_, &item}, source_, text("{}[{}]", path_, all.size())});
  return all;
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const Value& value = value_of(value_);
  const bool fits = value.is_number_unsigned()
                        ? value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max()
                        : value.is_number_integer();
  if (!fits || value.get<std::int64_t>() < least || value.get<std::int64_t>() > most)
    expected(text("a whole number from {} to {}", least, most));
  return value.get<std::int64_t>();
}

double Json::number() const {
  if (!value_of(value_).is_number()) expected("a number");
  return value_of(value_).get<double>();
}

double Json::positive_number() const {
  if (number() <= 0) expected("above zero");
  return number();
}

bool Json::flag() const {
  if (*this && !value_of(value_).is_boolean()) expected("true or false");
  return *this && value_of(value_).get<bool>();
}

std::string Json::string() const {
  if (!value_of(value_).is_string()) expected("a string");
  return value_of(value_).get<std::string>();
}

Json Json::with(const std::string& key, const Json& value) const {
  if (*this && !value_of(value_).is_object()) expected("an object");
  const auto object = std::make_shared<Value>(value_of(value_));
  (*object)[key] = value_of(value.value_);
  if (value.is_absent()) object->erase(key);
  return {object, source_, path_};
}

Json Json::with_defaults(const Json& defaults) const {
  Json result = *this;
  for (const auto& [key, value] : defaults.members()) {
    if ((*this)[key].is_absent()) result = result.with(key, value);
  }
  return result;
}

std::string Json::dump() const { return value_of(value_).dump(2); }

std::string Json::described() const {
  const std::string place = path_.empty() ? source_ : text("'{}' in {}", excerpt(path_, 200), source_);
  return text("{} is {}", place, is_absent() ? "missing" : excerpt(value_of(value_).dump(), 80));
}

void Json::expected(std::string_view wanted) const {
  fail<ModelError>("{}, but must be {}", described(), wanted);
}

void Json::refuse(std::string_view reason) const { fail<UnsupportedError>("{}: {}", described(), reason); }

}  // namespace ingot
