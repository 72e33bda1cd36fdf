#pragma once

#include <optional>

#include "compiler/plan.h"
#include "opt/range/ranges.h"

namespace ingot::compiler {

/// What a plan is for.
struct Specialisation {
  /// The model's inputs, with any sizes and types that the options fix.
  const std::vector<ValueInfo>& inputs;
  const Signature& signature;
  /// The sizes that a run has read from data so far.
  std::span<const std::int64_t> observed;
  /// What is known not to fit float16.
  opt::Ranges ranges;
  /// Whether a plan that only reads more sizes from data is of use.
  bool may_be_partial = true;
  /// The plan for the same request and other weights, if any. Where the new ones give graphs of the same
  /// form, its kernels serve them.
  const Plan* earlier = nullptr;
};

/// The whole compiler: lowers, optimises, splits into stages, and has the target compile each. Gives nothing
/// if the plan would be partial and may not be. Calls for one target must not overlap.
std::optional<Plan> compile_plan(const Model& model, Specialisation wanted, const Options& options,
                                 Target& target);

}  // namespace ingot::compiler
