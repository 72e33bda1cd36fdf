// EPContext nodes, each of which holds or names one saved program.
#pragma once

#include "api.h"
#include "ingot/program.h"
#include "overrides.h"
#include "settings.h"

namespace ingot::ort {

/// The session's settings for writing a model of EPContext nodes.
struct ContextSettings {
  explicit ContextSettings(const Entries& session);

  bool is_enabled;
  /// Whether programs go into the nodes, rather than into files beside the model.
  bool embeds;
  /// The model that is written or, if it is given as bytes, read. May be empty.
  std::filesystem::path file;
  std::string node_prefix;
};

bool is_own_context(const OrtNode* node);

/// The caller owns the node, which stands for `fused`, a node that was made from `graph`.
OrtNode* make_context_node(const Program& program, const OrtGraph* graph, const OrtNode* fused,
                           const ContextSettings& settings, const Overrides& overrides);

/// Of `options`, only the target and the device count. Throws an OptionError unless the session replaces the
/// same of the node's weights as the one that wrote it.
Program load_context(const OrtGraph* graph, const OrtNode* node, const ContextSettings& settings,
                     const Options& options, const Overrides& overrides);

}  // namespace ingot::ort
