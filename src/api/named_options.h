#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

/// Options that arrive as text: from the command, the C API and ONNX Runtime. Failures are OptionErrors.
namespace ingot {

/// The words of a list, without the blanks around them. Empty words are left out.
std::vector<std::string> split_list(std::string_view list, char separator);

/// A value, with the name under which the user gave it.
struct GivenValue {
  std::string name;
  std::string value;

  std::optional<bool> as_flag() const;
  bool flag() const;
  /// Each takes a decimal number that is finite and not negative.
  int small_count() const;
  std::int64_t count(std::int64_t least = 0, std::int64_t most = INT64_MAX) const;
  std::uint64_t seed() const;
  double real() const;
  /// From "1,4,16".
  Extents counts() const;
  /// From "1x3x224x224", "1,3,224,224" or "[1, 3, 224, 224]".
  Extents sizes() const;
  /// From NAME=VALUE. A name may hold an equals sign, and these values cannot.
  std::pair<std::string, GivenValue> assignment(std::string_view example) const;
  DType dtype() const;
};

/// By the name of an input or of a symbol.
using NamedShapes = std::map<std::string, Extents>;

/// The keys that `set_option` takes.
std::span<const std::string_view> option_keys();
/// Lists are separated by commas. "shapes" goes to `shapes`, as its meaning depends on the model.
void set_option(Options& options, NamedShapes& shapes, const GivenValue& given);
void fix_shapes(Options& options, const NamedShapes& shapes, const std::vector<ValueInfo>& inputs);

}  // namespace ingot
