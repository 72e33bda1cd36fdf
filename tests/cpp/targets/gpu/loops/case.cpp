#include "targets/gpu/loops/case.h"

#include <algorithm>
#include <random>

#include "base/check.h"
#include "ref/evaluate.h"
#include "support/tensors.h"
#include "targets/gpu/codegen/kernel_writer.h"
#include "targets/gpu/settings.h"

namespace ingot::testing {

Dim Case::symbol(std::int64_t sample, std::int64_t actual) {
  bindings_.push_back(actual);
  return graph_->symbols()->add_size(text("n{}", bindings_.size()), sample);
}

Value Case::input(const Tensor& tensor) {
  inputs_.push_back(tensor);
  return graph_->add_input({tensor.dtype(), to_shape(tensor.shape())}, text("x{}", inputs_.size()));
}

Value Case::input(DType dtype, const Shape& shape, double spread) {
  inputs_.push_back(random_tensor(dtype, evaluate(shape, bindings_), inputs_.size(), spread));
  return graph_->add_input({dtype, shape}, text("x{}", inputs_.size()));
}

Value Case::indices(const Shape& shape, std::int64_t limit) {
  const Value value = input(DType::i64, shape);
  std::mt19937_64 generator(inputs_.size());
  std::generate_n(inputs_.back().data_as<std::int64_t>(), inputs_.back().elements(),
                  [&] { return generator() % limit; });
  return value;
}

std::shared_ptr<Graph> Case::finished() {
  if (graph_->outputs().empty()) {
    graph_->set_outputs(outputs_);
    graph_->tidy();
  }
  return graph_;
}

::testing::AssertionResult Case::agrees_on(const std::string& target, double tolerance) {
  return check_against_ref(finished(), options_for(target), inputs_, bindings_, tolerance,
                           {.every_candidate = true, .tried = &tried_});
}

::testing::AssertionResult Case::agrees(double tolerance) {
  for (const std::string& target : available_gpu_targets()) {
    if (auto result = agrees_on(target, tolerance); !result) return result;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Case::agrees_on_one_target(double tolerance) {
  return agrees_on(available_gpu_targets().front(), tolerance);
}

std::vector<Tensor> Case::run() {
  const Options options = options_for(available_gpu_targets().front());
  Counters counters;
  const std::unique_ptr<Target> target = open_gpu_target(options, counters);
  const std::unique_ptr<Executable> executable = target->compile(finished());
  return run_on_gpu(*target, *executable, *graph_, inputs_, bindings_);
}

std::vector<Tensor> Case::expected() { return ref::evaluate(*finished(), inputs_, bindings_); }

void Case::compile_for(const std::string& chip) {
  const gpu::SettingsOverride first_or_fail(
      [](gpu::Settings& settings) { settings.choose = [](const Step&, auto) { return 0; }; });
  const Options options = options_for(chip);
  Counters counters;
  open_gpu_target(options, counters)->compile(finished());
}

bool Case::tried(std::string_view part) const {
  return std::ranges::any_of(tried_,
                             [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

WideIndices::WideIndices() { gpu::force_wide_indices = true; }
WideIndices::~WideIndices() { gpu::force_wide_indices = false; }

}  // namespace ingot::testing
