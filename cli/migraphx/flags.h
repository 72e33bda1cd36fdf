#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ingot/option_table.h"

namespace ingot::driver {

using Words = std::vector<std::string>;

/// A command's flags, by their long names. As in MIGraphX, a list takes every word up to the next flag, and
/// no word is split: "[{min:1,max:4},4]" is one value.
class Flags {
 public:
  Flags(const std::string& command, const Words& words);

  /// The word that follows no flag.
  const std::string& subject() const { return subject_; }
  bool has(std::string_view flag) const { return !last_of({flag}).empty(); }
  /// Which of these was given last, or nothing.
  std::string last_of(std::initializer_list<std::string_view> flags) const;
  Words list(std::string_view flag) const;
  std::optional<OptionText> value(std::string_view flag) const;
  std::int64_t integer(std::string_view flag, std::int64_t fallback, std::int64_t least = 0) const;
  /// For "@name word word @name word".
  std::map<std::string, Words> by_name(std::string_view flag) const;

 private:
  std::string subject_;
  std::vector<std::pair<std::string, Words>> given_;
};

std::string help_for(const std::string& command);

}  // namespace ingot::driver
