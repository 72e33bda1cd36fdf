#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

/// Options by name, for front ends. Every failure is an OptionError.
namespace ingot {

/// One row of the table of options.
struct OptionInfo {
  /// Stands for `input_shapes` and `symbol_sizes`, which users know as one option.
  struct Shapes {};
  /// The member's type is the kind of value: it decides how the option is parsed, checked and saved.
  using Member =
      std::variant<bool Options::*, int Options::*, std::optional<int> Options::*,
                   std::optional<std::int64_t> Options::*, std::optional<std::uint64_t> Options::*,
                   std::optional<double> Options::*, std::string Options::*, std::filesystem::path Options::*,
                   Precision Options::*, Tune Options::*, std::optional<Replay> Options::*,
                   std::vector<std::int64_t> Options::*, std::vector<std::string> Options::*,
                   std::vector<KernelFamily> Options::*, std::map<std::string, DType> Options::*,
                   std::map<std::string, std::string> Options::*, Shapes>;
  /// For an integer, or each of a list of them. The member's type may narrow it.
  struct Range {
    std::uint64_t least = 0;
    std::uint64_t most = std::numeric_limits<std::uint64_t>::max();
  };
  /// A release refuses a saved program that names an option which it lacks, so an option that is newer than
  /// the format is saved only if it differs from its default.
  enum class Saved : std::uint8_t { if_changed, always, never };

  const char* name;
  Member member;
  const char* help;
  Saved saved = Saved::if_changed;
  Range range;
};

std::span<const OptionInfo> option_table();
const OptionInfo& find_option(std::string_view name);

/// A value as text, with the name under which the user gave it. Numbers are decimal, finite and not negative.
struct OptionText {
  std::string name;
  std::string value;

  bool flag() const;
  std::int64_t integer(std::int64_t least = 0, std::int64_t most = INT64_MAX) const;
  double real() const;
  /// From "1,4,16".
  Extents integers() const;
  /// From "1x3x224x224", "1,3,224,224" or "[1, 3, 224, 224]".
  Extents sizes() const;
};

/// Sets the option that `text` names, such as {"shapes", "x=1x3x224x224,batch=8"}. Commas separate a list's
/// items, and a tolerance may be a flag. Shapes all go to `input_shapes`, until `resolve_shapes`.
void set_option(Options& options, const OptionText& text);
/// As a command line's flag does: a list grows, a name in it may hold commas, and a tolerance is a number.
void apply_flag(Options& options, const OptionInfo& option, const OptionText& text);
/// Takes each shape of one size that names none of `inputs` for the size of a symbol.
void resolve_shapes(Options& options, const std::vector<ValueInfo>& inputs);

/// `parse_precision` and its like, by type.
template <class Choice>
Choice parse_choice(std::string_view name) = delete;
template <>
Precision parse_choice(std::string_view name);
template <>
Tune parse_choice(std::string_view name);
template <>
KernelFamily parse_choice(std::string_view name);
template <>
Replay parse_choice(std::string_view name);

}  // namespace ingot
