// Replacing weights. Memory that a plan reads is never written, since other Programs, requests in flight and
// callers' captured graphs may be reading it too. Instead each plan is replaced by one over new memory. The
// new weights go through the optimiser, which folds them as it did the first. Where that leads to graphs of
// the same form (compiler/plan_form.h), the plan keeps its kernels and only places its weights.
#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/log.h"
#include "base/parallel.h"
#include "compiler/compile_plan.h"
#include "runtime/program_impl.h"
#include "weights/spool.h"

namespace ingot {
namespace {

using NamedWeights = std::map<std::string, Tensor>;

/// A few of the model's names, from around where `name` would sort.
std::string names_near(const std::string& name, const NamedWeights& initializers) {
  constexpr std::size_t most_names = 4;
  auto next = initializers.lower_bound(name);
  for (std::size_t i = 0; i < most_names / 2 && next != initializers.begin(); ++i) --next;
  std::vector<std::string> names;
  for (; next != initializers.end() && names.size() < most_names; ++next)
    names.push_back(text("'{}'", next->first));
  return names.empty() ? "none" : text("{}, such as {}", initializers.size(), join(names));
}

void check(const NamedWeights& weights, const Model& model, const Options& options) {
  if (options.precision == Precision::int4 || options.precision == Precision::int8 ||
      options.precision == Precision::fp8) {
    fail<UnsupportedError>(
        "the weights of a program in {} cannot be updated, since its codes and scales were fitted to them: "
        "compile the new model",
        options.precision);
  }
  const NamedWeights& initializers = model.graph.initializers;
  for (const auto& [name, tensor] : weights) {
    if (std::ranges::count(model.graph.inputs, name, &ValueInfo::name) > 0)
      fail<InputError>("'{}' is an input or a state of the program, not a weight", name);
    const auto old = initializers.find(name);
    if (old == initializers.end() || !old->second.defined()) {
      fail<InputError>("the model's main graph has no weight named '{}': it has {}", name,
                       names_near(name, initializers));
    }
    if (!tensor.defined() || tensor.dtype() != old->second.dtype() || tensor.shape() != old->second.shape()) {
      fail<InputError>("the weight '{}' is {}, but its update is {}", name, old->second,
                       tensor.defined() ? to_string(tensor) : "undefined");
    }
  }
}

/// Without those that saving left out because nothing reads them.
NamedWeights in_use(NamedWeights weights, const CacheEntries& notes) {
  for (const auto& [name, tensor] : weights) {
    if (const auto codes = notes.find(text("{}{}", runtime::frozen_prefix, name)); codes != notes.end()) {
      fail<UnsupportedError>(
          "'{}' cannot be updated, since this program was saved with '{}' already quantized by it: compile "
          "the new model",
          name, codes->second);
    }
  }
  std::erase_if(weights, [&](const auto& entry) {
    return notes.contains(text("{}{}", runtime::unused_prefix, entry.first));
  });
  return weights;
}

/// Replaces a host tensor by a copy that nothing else can write.
void make_own(Tensor& tensor, const Tensor& callers, Spool& spool) {
  tensor = tensor.dense();
  spool.take(tensor);
  if (tensor.owner() != callers.owner()) return;
  tensor = Tensor::empty(callers.dtype(), callers.shape());
  copy(callers, tensor);
  spool.take(tensor);
}

/// The caller may write or free its own as soon as the update returns.
NamedWeights own_copies(const NamedWeights& weights, const Model& model) {
  std::int64_t model_bytes = 0;
  for (const auto& [name, tensor] : model.graph.initializers) model_bytes += tensor.bytes();
  NamedWeights copies;
  if (model_bytes > Spool::small_model_bytes) {
    Spool spool;
    for (const auto& [name, tensor] : weights) make_own(copies[name] = tensor.to_host(), tensor, spool);
    return copies;
  }
  // These stay on the heap, and few are large enough to keep all the threads busy.
  std::vector<std::pair<Tensor*, const Tensor*>> jobs;
  for (const auto& [name, tensor] : weights) jobs.emplace_back(&(copies[name] = tensor.to_host()), &tensor);
  std::ranges::sort(jobs, std::greater(), [](const auto& job) { return job.second->bytes(); });
  std::atomic<std::size_t> next = 0;
  parallel_for(std::ssize(jobs), 1, [&](std::int64_t begin, std::int64_t end) {
    Spool spool(model_bytes);
    for (std::int64_t i = begin; i < end; ++i) {
      const auto [own, callers] = jobs[next++];  // One by one, so that no thread gets all the largest.
      make_own(*own, *callers, spool);
    }
  });
  return copies;
}

/// Without symbols, a plan's types are those that `Program::outputs` has promised.
void require_same_outputs(const compiler::Plan& earlier, const compiler::Plan& plan) {
  if (earlier.symbols->count() > 0) return;
  if (plan.symbols->count() > 0 || plan.output_types != earlier.output_types) {
    fail<InputError>("the new weights would change the outputs from {} to {}: compile the new model",
                     earlier.output_types, plan.output_types);
  }
}

}  // namespace

namespace runtime {

std::shared_ptr<const Plan> PlanCache::replacement_for(const Plan& earlier, const Model& model) {
  Options options = options_;
  options.dump.clear();
  std::optional<compiler::Plan> compiled;
  try {
    compiled = compiler::compile_plan(
        model, {inputs_, earlier.signature, earlier.observed, ranges_, /*may_be_partial=*/false, &earlier},
        options, *engine_.target);
  } catch (const ModelError& error) {
    // Sizes that were read from data may have come from the old weights.
    if (earlier.observed.empty()) fail<InputError>("the new weights do not suit the model: {}", error.what());
  }
  if (!compiled) return nullptr;
  require_same_outputs(earlier, *compiled);
  if (compiled->form != earlier.form) {
    log_at(LogLevel::info, "the new weights simplify in another way, so a plan was compiled again");
    ++engine_.counters.lowerings;
  }
  return completed(*std::move(compiled), earlier.number);
}

void PlanCache::update_weights(const std::map<std::string, Tensor>& weights) {
  const std::lock_guard compiling(engine_.compiling);
  auto changed = std::make_shared<Model>(*model_);
  for (const auto& [name, tensor] : weights) changed->graph.initializers.at(name) = tensor;
  // Freeing a plan may wait for the device, so these outlive the lock below.
  const Plans earlier = plans();
  bodies_.clear();
  Plans later;
  for (const auto& plan : earlier) {
    if (auto replacement = replacement_for(*plan, *changed)) later.push_back(std::move(replacement));
  }

  std::shared_ptr<const Model> model = std::move(changed);
  const std::lock_guard lock(mutex_);
  model_.swap(model);
  plans_.clear();
  served_.clear();
  for (const auto& plan : later) plans_.emplace(plan->number, plan);
  ++engine_.generation;
}

}  // namespace runtime

void Program::update_weights(const std::map<std::string, Tensor>& given) const {
  const NamedWeights weights = in_use(given, impl_->weight_notes);
  const runtime::ThreadCount threads(impl_->engine.options.threads);
  const std::shared_ptr<const Model> model = impl_->plans.model();
  check(weights, *model, impl_->engine.options);
  if (weights.empty()) return;
  impl_->plans.update_weights(own_copies(weights, *model));
  impl_->ranges.put_on_trial();
}

}  // namespace ingot
