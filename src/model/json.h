#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ingot {

/// A value in a JSON document that describes a model. It knows where it is, so asking for what it does not
/// hold throws a ModelError that names the file and the key. It never changes, and copies are cheap.
class Json {
 public:
  /// Absent.
  Json() = default;

  /// `source` is what errors call the document.
  static Json parse(std::string_view contents, const std::string& source);
  static Json read(const std::filesystem::path& file);
  /// The JSON text of a string.
  static std::string quoted(std::string_view string);

  /// False if absent or null.
  explicit operator bool() const;
  bool is_absent() const { return value_ == nullptr; }
  bool is_list() const;
  /// Whether it is this string.
  bool is(std::string_view string) const;

  /// An object's member, which may be absent. A value that is absent or null has no members and no items.
  Json operator[](const std::string& key) const;
  std::vector<std::pair<std::string, Json>> members() const;
  std::vector<Json> items() const;
  /// This, unless it is absent or null.
  Json operator|(const Json& fallback) const { return *this || !fallback ? *this : fallback; }

  std::int64_t integer(std::int64_t least, std::int64_t most) const;
  double number() const;
  double positive_number() const;
  double number_or(double fallback) const { return *this ? number() : fallback; }
  /// False if absent or null.
  bool flag() const;
  std::string string() const;

  /// A copy of an object with this member set, or removed if `value` is absent.
  Json with(const std::string& key, const Json& value) const;
  /// A copy of an object with the members of `defaults` that it lacks.
  Json with_defaults(const Json& defaults) const;
  std::string dump() const;

  /// Throws a ModelError: this value should have been `wanted`, such as "a list".
  [[noreturn]] void expected(std::string_view wanted) const;
  /// Throws an UnsupportedError that quotes this value, and then gives the reason.
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  Json(std::shared_ptr<const void> value, std::string source, std::string path)
      : value_(std::move(value)), source_(std::move(source)), path_(std::move(path)) {}

  std::string described() const;

  /// The parser's type, whose header is slow to compile.
  std::shared_ptr<const void> value_;
  std::string source_;
  std::string path_;
};

}  // namespace ingot
