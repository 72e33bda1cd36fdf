// Python's keywords, read by the table of options.

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "ingot/option_table.h"

namespace ingot::python {
namespace {

[[noreturn]] void refuse(nb::handle given, std::string_view name, std::string_view expected) {
  throw OptionError(fmt::format("{} is {}, but must be {}", name, nb::repr(given).c_str(), expected));
}

template <class T>
T cast(nb::handle given, std::string_view name, std::string_view expected) {
  T result{};
  if (!nb::try_cast(given, result)) refuse(given, name, expected);
  return result;
}

std::vector<std::pair<std::string, nb::object>> items_of(nb::handle mapping, const char* name) {
  if (!nb::hasattr(mapping, "keys")) refuse(mapping, name, "a dict");
  std::vector<std::pair<std::string, nb::object>> items;
  for (const nb::handle key : mapping)
    items.emplace_back(cast<std::string>(key, fmt::format("a key of {}", name), "a string"), mapping[key]);
  return items;
}

DType read_dtype(nb::handle given, const std::string& name) {
  const nb::str spelling(nb::module_::import_("ingot._arrays").attr("dtype_name")(given));
  if (const auto dtype = dtype_from_name(spelling.c_str())) return *dtype;
  refuse(given, name, "an element type such as 'float16'");
}

template <class Value>
void read(nb::handle given, const char* name, Value& value) {
  if constexpr (std::is_same_v<Value, std::optional<double>>) {
    if (given.ptr() == Py_False) return;
    value = given.ptr() == Py_True ? 0 : cast<double>(given, name, "True, False or a tolerance");
  } else if constexpr (requires { value.has_value(); }) {
    typename Value::value_type present{};
    read(given, name, present);
    value = present;
  } else if constexpr (std::is_same_v<Value, bool>) {
    value = cast<bool>(given, name, "True or False");
  } else if constexpr (std::is_integral_v<Value>) {
    value =
        cast<Value>(given, name, std::is_signed_v<Value> ? "an integer" : "an integer from 0 to 2**64 - 1");
  } else if constexpr (std::is_enum_v<Value>) {
    value = parse_choice<Value>(cast<std::string>(given, name, "a string"));
  } else if constexpr (std::is_same_v<Value, std::string>) {
    value = cast<Value>(given, name, "a string");
  } else if constexpr (std::is_same_v<Value, std::filesystem::path>) {
    value = cast<Value>(given, name, "a path");
  } else if constexpr (std::is_same_v<Value, Extents>) {
    value = cast<Value>(given, name, "a list of sizes");
  } else if constexpr (std::is_same_v<Value, std::map<std::string, DType>>) {
    for (const auto& [key, type] : items_of(given, name))
      value[key] = read_dtype(type, fmt::format("{}['{}']", name, key));
  } else if constexpr (std::is_same_v<Value, std::map<std::string, std::string>>) {
    for (const auto& [key, other] : items_of(given, name))
      value[key] = cast<std::string>(other, fmt::format("{}['{}']", name, key), "a name");
  } else if (nb::isinstance<nb::str>(given)) {  // One word serves for a list of them.
    read(given, name, value.emplace_back());
  } else {
    for (const std::string& word : cast<std::vector<std::string>>(given, name, "a list of strings"))
      read(nb::cast(word), name, value.emplace_back());
  }
}

void read_shapes(nb::handle given, const char* name, Options& options) {
  for (const auto& [key, sizes] : items_of(given, name)) {
    if (std::int64_t size = 0; PySequence_Check(sizes.ptr()) == 0 && nb::try_cast(sizes, size)) {
      options.symbol_sizes[key] = size;
    } else {
      options.input_shapes[key] = cast<Extents>(sizes, fmt::format("{}['{}']", name, key),
                                                "a symbol's size or the list of an input's sizes");
    }
  }
}

}  // namespace

Options read_options(const nb::dict& keywords) {
  Options options;
  for (const OptionInfo& option : option_table()) {
    const nb::object given = keywords.attr("get")(option.name);
    if (given.is_none()) continue;
    std::visit(
        [&]<class Member>(Member member) {
          if constexpr (std::is_same_v<Member, OptionInfo::Shapes>) {
            read_shapes(given, option.name, options);
          } else {
            read(given, option.name, options.*member);
          }
        },
        option.member);
  }
  options.quantization = read_quantization(keywords);
  return options;
}

void bind_options(nb::module_& module) {
  module.def("option_names", [] {
    std::vector<std::string> names;
    for (const OptionInfo& option : option_table()) names.emplace_back(option.name);
    return names;
  });
}

}  // namespace ingot::python
