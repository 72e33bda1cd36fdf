#pragma once

#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "ingot/program.h"

namespace ingot::ort {

/// A subgraph's program. The shape of a value inside a model is only a hint, which ONNX Runtime does not
/// enforce, and which goes stale when the model's inputs are edited.
class HintedProgram {
 public:
  /// `inner` names the program's inputs that are not the model's own.
  HintedProgram(Program program, std::set<std::string> inner, int device)
      : hinted_(std::move(program)), inner_(std::move(inner)), device_(device) {}

  const Program& hinted() const { return hinted_; }
  /// That program, or one without the hints if the inputs contradict them.
  const Program& for_inputs(const Inputs& inputs) const;

 private:
  Program compile_without_hints() const;

  Program hinted_;
  std::set<std::string> inner_;
  int device_;
  mutable std::mutex mutex_;
  mutable std::optional<Program> unhinted_;
};

}  // namespace ingot::ort
