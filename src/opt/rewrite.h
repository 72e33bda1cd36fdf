#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/builder.h"

namespace ingot::opt {

using Replacement = std::optional<Value>;

/// Gives a simpler value equal to `value`, or nothing. What lies upstream of `value` has been rewritten
/// already, and its `uses` are exact.
using Rule = Replacement (*)(Builder& builder, Value value);
using Rules = std::vector<Rule>;

/// Whether a node's name matches one of these shell patterns.
bool matches_any(std::span<const std::string> patterns, const Origin& origin);

/// Decides whether a node gives way to values that would replace it.
using Permission = std::function<bool(const Node& node, Value first_replacement)>;

/// Applies the rules to a tidy graph until none fires, with CSE, and leaves it tidy. Subgraphs are
/// not entered. What replaces a node whose name matches `lasting_names` takes that name.
void rewrite(Graph& graph, const Rules& rules, std::span<const std::string> lasting_names = {},
             const Permission& permits = {});

}  // namespace ingot::opt
