#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "lower/context.h"

namespace ingot::lowering {

/// Whether the two are one value, or equal lists of known sizes.
bool is_same_value(Value a, Value b);

/// Patterns over the body of a Loop and the graphs nested in it. They look through Identity, through CastLike
/// of an integer that is known, and through an If whose condition is. A node's `axis` must be 0.
class BodyPatterns {
 public:
  /// Says whether the value of that name matches.
  using Pattern = std::function<bool(const std::string&)>;

  BodyPatterns(Context& c, const ModelGraph& body);

  /// False if the graphs give one name to two values, which no exporter does.
  bool can_match() const { return can_match_; }

  /// The node that computes a value, or null.
  const ModelNode* maker_of(const std::string& name);
  /// The value lowered outside the loop, or null if an iteration could change it.
  Value invariant(const std::string& name);

  Pattern named(const std::string& name);
  /// Sets `value` to an invariant one, or if it is set, must be that.
  Pattern bound(Value& value);
  /// One integer that is known to be this.
  Pattern size(const Dim& size);
  Pattern zeros();
  Pattern node(const char* op_type, std::vector<Pattern> inputs);
  /// An Unsqueeze or a reduction of one axis, which may be an attribute or an input.
  Pattern along(const char* op_type, Pattern input, std::int64_t axis, bool keeps_axis = true);
  Pattern branch(Pattern condition, Pattern if_true, Pattern if_false);
  static Pattern either(Pattern first, Pattern second);

 private:
  void add_graph(const ModelGraph& graph);
  std::string resolved(std::string name);

  Context& c_;
  bool can_match_ = true;
  std::map<std::string, const ModelNode*> makers_;
  /// What depends on an input of one of the graphs, or on control flow.
  std::set<std::string> varying_;
  /// The rest, as one graph.
  ModelGraph invariants_;
};

}  // namespace ingot::lowering
