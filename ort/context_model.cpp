#include "context_model.h"

#include <fmt/core.h>

#include <sstream>

#include "fingerprint.h"
#include "graph.h"
#include "ingot/files.h"
#include "ingot/model_node.h"
#include "ingot/saved_program.h"

namespace ingot::ort {
namespace {

namespace fs = std::filesystem;

std::string entry_of(const Entries& entries, const std::string& key) {
  return entries.contains(key) ? entries.at(key) : "";
}

fs::path model_file(const OrtGraph* graph) { return get<const char*>(api->Graph_GetModelPath, graph); }

std::vector<const char*> names_of(const std::vector<const OrtValueInfo*>& values) {
  std::vector<const char*> names;
  for (const OrtValueInfo* value : values) names.push_back(get<const char*>(api->GetValueInfoName, value));
  return names;
}

/// Returns the file's name.
std::string write_beside_model(const std::string& bytes, const OrtGraph* graph,
                               const ContextSettings& settings) {
  const fs::path model = settings.file.empty() ? model_file(graph) : settings.file;
  if (model.empty())
    throw OptionError("a model given as bytes needs ep.context_file_path, or ep.context_embed_mode 1");
  std::string name = fmt::format("{}_{}.ingot", model.stem().string(), fingerprint(bytes).substr(0, 16));
  write_file(fs::absolute(model).parent_path() / name, bytes);
  return name;
}

// A node's notes have a line for each weight: one of these words, and its name.
constexpr std::string_view held = "holds ";
constexpr std::string_view taken = "takes ";

std::string notes_on(const OrtGraph* graph, const Overrides& overrides) {
  std::set<std::string> names = weights_within(graph);
  std::string notes;
  for (const auto& [name, value] : constants_read(graph)) {
    names.erase(name);
    notes += fmt::format("{}{}\n", overrides.contains(name) ? taken : held, name);
  }
  for (const std::string& name : names) notes += fmt::format("{}{}\n", held, name);
  return notes;
}

/// For a node that has none.
std::string notes_on(const Program& program) {
  const SavedProgram saved = contents_of(program);
  std::string notes;
  for (const auto& [name, value] : saved.model.graph.initializers) notes += fmt::format("{}{}\n", held, name);
  return notes;
}

void require_same_overrides(const std::string& notes, const Overrides& overrides) {
  std::istringstream lines(notes);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(held) && overrides.contains(line.substr(held.size()))) {
      throw OptionError(fmt::format(
          "add_initializer cannot replace '{}', which is compiled into the EPContext model: write that model "
          "from a session that replaces it too",
          line.substr(held.size())));
    }
    if (line.starts_with(taken) && !overrides.contains(line.substr(taken.size()))) {
      throw OptionError(fmt::format(
          "the EPContext model was written by a session that replaced '{}', and cannot hold that value: give "
          "it with add_initializer again",
          line.substr(taken.size())));
    }
  }
}

Program load_program(const OrtGraph* graph, const ModelNode& node, const ContextSettings& settings,
                     const Options& options) {
  const auto contents = attribute_or<std::string>(node, "ep_cache_context", "");
  if (attribute_or<std::int64_t>(node, "embed_mode", 1) != 0)
    return deserialize(contents, options.target, options.device);
  const fs::path relative = fs::path(contents).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..")
    throw ModelError(fmt::format("node '{}' names the file '{}', which is not in the model's folder",
                                 node.name, contents));
  const fs::path model = model_file(graph).empty() ? settings.file : model_file(graph);
  if (model.empty())
    throw OptionError(
        fmt::format("a model given as bytes needs ep.context_file_path, to find '{}'", contents));
  return load(model.parent_path() / relative, options.target, options.device);
}

}  // namespace

ContextSettings::ContextSettings(const Entries& session)
    : is_enabled(entry_of(session, "ep.context_enable") == "1"),
      embeds(entry_of(session, "ep.context_embed_mode") == "1"),
      file(entry_of(session, "ep.context_file_path")),
      node_prefix(entry_of(session, "ep.context_node_name_prefix")) {}

bool is_own_context(const OrtNode* node) {
  if (get<const char*>(api->Node_GetOperatorType, node) != std::string_view("EPContext")) return false;
  const OrtOpAttr* source = nullptr;
  api->ReleaseStatus(api->Node_GetAttributeByName(node, "source", &source));
  std::array<char, 64> letters = {};
  std::size_t count = 0;
  if (source != nullptr)
    api->ReleaseStatus(
        api->ReadOpAttr(source, ORT_OP_ATTR_STRING, letters.data(), letters.size() - 1, &count));
  return letters.data() == std::string_view(provider_name);
}

OrtNode* make_context_node(const Program& program, const OrtGraph* graph, const OrtNode* fused,
                           const ContextSettings& settings, const Overrides& overrides) {
  std::string contents = program.serialize();
  if (!settings.embeds) contents = write_beside_model(contents, graph, settings);
  if (contents.size() > INT32_MAX) throw OptionError("a program of over 2 GB needs ep.context_embed_mode 0");

  const auto string = [](const char* name, std::string_view value) {
    return get<OrtOpAttr*>(api->CreateOpAttr, name, value.data(), static_cast<int>(value.size()),
                           ORT_OP_ATTR_STRING);
  };
  const auto integer = [](const char* name, std::int64_t value) {
    return get<OrtOpAttr*>(api->CreateOpAttr, name, &value, 1, ORT_OP_ATTR_INT);
  };
  // The node takes these over.
  std::array attributes = {string("ep_cache_context", contents), string("source", provider_name),
                           integer("embed_mode", settings.embeds ? 1 : 0), integer("main_context", 1),
                           string("notes", "Weights:\n" + notes_on(graph, overrides))};
  const std::string name = settings.node_prefix + get<const char*>(api->Node_GetName, fused);
  // The fused node's fixed weights are in the program.
  std::vector<const char*> inputs;
  for (const ValueInfo& input : program.inputs()) inputs.push_back(input.name.c_str());
  const std::vector<const char*> outputs = names_of(values_made(fused));
  return get<OrtNode*>(api->GetModelEditorApi()->CreateNode, "EPContext", "com.microsoft", name.c_str(),
                       inputs.data(), inputs.size(), outputs.data(), outputs.size(), attributes.data(),
                       attributes.size());
}

Program load_context(const OrtGraph* graph, const OrtNode* source, const ContextSettings& settings,
                     const Options& options, const Overrides& overrides) {
  const ModelNode node = read_node(source);
  const Program program = load_program(graph, node, settings, options);
  const auto notes = attribute_or<std::string>(node, "notes", "");
  require_same_overrides(notes.empty() ? notes_on(program) : notes, overrides);
  return program;
}

}  // namespace ingot::ort
