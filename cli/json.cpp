#include "json.h"

#include <nlohmann/json.hpp>

#include "base/check.h"

namespace ingot::cli {
namespace {

using Document = nlohmann::ordered_json;

Document document_of(const Json& json) {
  return std::visit(Overloaded{[](std::monostate) { return Document(); },
                               [](const Json::List& items) {
                                 Document list = Document::array();
                                 for (const Json& item : items) list.push_back(document_of(item));
                                 return list;
                               },
                               [](const Json::Fields& fields) {
                                 Document object = Document::object();
                                 for (const auto& [name, field] : fields) object[name] = document_of(field);
                                 return object;
                               },
                               [](const auto& plain) { return Document(plain); }},
                    json.value);
}

}  // namespace

std::string to_string(const Json& json) {
  return document_of(json).dump(2, ' ', true, Document::error_handler_t::replace);
}

}  // namespace ingot::cli
