#pragma once

#include <optional>
#include <unordered_set>

#include "opt/attention/parts.h"

namespace ingot::opt {

/// Whether the value is a reshape that keeps its matrices.
bool regroups_batches(Value value);

/// Pointwise work on the result of a MatMul, of which nothing else reads any step.
struct ScoreWork {
  Value product;
  /// What the work starts from: the product times `scale`, which is positive.
  Value scaled;
  double scale = 1;
  Value result;
  /// The values from `scaled` to `result`.
  std::unordered_set<Value> steps;
};

/// Nothing unless a kernel can do all the work that leads from a product to `result`.
std::optional<ScoreWork> trace_score_work(Value result);

/// Gives an attention that work as its function, followed by a multiplication by `factor`.
void add_score_work(Builder& b, AttentionParts& parts, const ScoreWork& work, double factor);

/// Has the function compute `bias`, if that is large and follows cheaply from positions, vectors and tables,
/// as ALiBi does. Returns whether it does.
bool add_computed_bias(Builder& b, AttentionParts& parts, Value bias);

}  // namespace ingot::opt
