#include "hinted_program.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "runtime/interface.h"
#include "runtime/saved_program.h"

namespace ingot::ort {

const Program& HintedProgram::for_inputs(const Inputs& inputs) const {
  const auto is_contradicted = [&](const ValueInfo& declared) {
    return inner_.contains(declared.name) &&
           !runtime::shape_problem(declared, std::get<Tensor>(inputs.at(declared.name)).shape()).empty();
  };
  if (std::ranges::none_of(hinted_.inputs(), is_contradicted)) return hinted_;
  const std::lock_guard lock(mutex_);
  if (!unhinted_) unhinted_ = compile_without_hints();
  return *unhinted_;
}

Program HintedProgram::compile_without_hints() const {
  log_at(LogLevel::warning,
         "a request contradicts the model's value_info, so a subgraph is compiled without it");
  runtime::SavedProgram saved = runtime::decode(hinted_.serialize(), "a subgraph");
  Options& options = saved.options;
  auto sizes = std::exchange(options.symbol_sizes, {});
  for (ValueInfo& input : saved.model.graph.inputs) {
    if (inner_.contains(input.name)) input.shape.reset();
    if (!input.shape) continue;
    for (const DeclaredDim& dim : *input.shape) options.symbol_sizes.insert(sizes.extract(dim.name));
  }
  options.target = hinted_.target();
  options.device = device_;
  return compile(std::move(saved.model), options);
}

}  // namespace ingot::ort
