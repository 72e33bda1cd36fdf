#include "hinted_program.h"

#include <algorithm>
#include <utility>

#include "ingot/saved_program.h"
#include "messages.h"

namespace ingot::ort {

const Program& HintedProgram::for_inputs(const Inputs& inputs) const {
  const auto is_contradicted = [&](const ValueInfo& declared) {
    if (!declared.shape || !inner_.contains(declared.name)) return false;
    const auto fits = [](const DeclaredDim& dim, std::int64_t size) {
      return dim.size.value_or(size) == size;
    };
    return !std::ranges::equal(*declared.shape, std::get<Tensor>(inputs.at(declared.name)).shape(), fits);
  };
  if (std::ranges::none_of(hinted_.inputs(), is_contradicted)) return hinted_;
  const std::lock_guard lock(mutex_);
  if (!unhinted_) unhinted_ = compile_without_hints();
  return *unhinted_;
}

Program HintedProgram::compile_without_hints() const {
  report(LogLevel::warning,
         "a request contradicts the model's value_info, so a subgraph is compiled without it");
  SavedProgram saved = contents_of(hinted_);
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
