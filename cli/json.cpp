#include "json.h"

#include <nlohmann/json.hpp>

namespace ingot::cli {
namespace {

using Document = nlohmann::ordered_json;

Document document_of(const Json& json) {
  const auto convert = []<class Value>(const Value& value) {
    Document document;
    if constexpr (std::is_same_v<Value, Json::List>) {
      document = Document::array();
      for (const Json& item : value) document.push_back(document_of(item));
    } else if constexpr (std::is_same_v<Value, Json::Fields>) {
      document = Document::object();
      for (const auto& [name, field] : value) document[name] = document_of(field);
    } else if constexpr (!std::is_same_v<Value, std::monostate>) {
      document = value;
    }
    return document;
  };
  return std::visit(convert, json.value);
}

}  // namespace

std::string to_string(const Json& json) {
  return document_of(json).dump(2, ' ', true, Document::error_handler_t::replace);
}

}  // namespace ingot::cli
