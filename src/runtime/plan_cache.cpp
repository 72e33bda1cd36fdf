#include "runtime/plan_cache.h"

#include <algorithm>

#include "base/check.h"
#include "compiler/compile_plan.h"
#include "model/graph_order.h"

namespace ingot::runtime {
namespace {

constexpr std::size_t most_plans = 64;
constexpr std::size_t most_signatures = 4096;
// An attempt reads no further than the one before only if two plans round the same data differently.
constexpr std::size_t most_fruitless_attempts = 16;

/// Whether two lowerings of one loop captured the same constants and the same static sizes.
bool is_same_body(const ModelGraph& a, const ModelGraph& b) {
  const auto same_input = [](const ValueInfo& x, const ValueInfo& y) {
    return x.name == y.name && x.shape.has_value() == y.shape.has_value() &&
           (!x.shape || std::ranges::equal(*x.shape, *y.shape, {}, &DeclaredDim::size, &DeclaredDim::size));
  };
  const auto same_constant = [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.shape() == y.second.shape() &&
           Weight(x.second).key() == Weight(y.second).key();
  };
  return std::ranges::equal(a.inputs, b.inputs, same_input) &&
         std::ranges::equal(a.initializers, b.initializers, same_constant);
}

/// From one for each of the model's outputs to one for each tensor.
std::vector<Tensor> by_tensor(std::span<const Tensor> destinations, const std::vector<Port>& ports) {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < std::min(ports.size(), destinations.size()); ++i) {
    tensors.insert(tensors.end(), ports[i].count,
                   ports[i].kind == Port::Kind::tensor ? destinations[i] : Tensor());
  }
  return tensors;
}

/// Of the ports before `end`.
std::size_t tensor_count(const std::vector<Port>& ports, std::size_t end) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < std::min(ports.size(), end); ++i) count += ports[i].count;
  return count;
}

std::string describe(const std::vector<ValueInfo>& inputs, const Values& arguments) {
  std::vector<std::string> parts;
  auto tensor = arguments.tensors.begin();
  for (std::size_t i = 0; i < inputs.size(); tensor += arguments.ports[i++].count) {
    const std::vector items(tensor, tensor + arguments.ports[i].count);
    parts.push_back(text("'{}' is {}", inputs[i].name, items.empty() ? "empty" : join(items)));
  }
  return join(parts);
}

}  // namespace

std::vector<FreeAxis> free_axes(const std::vector<ValueInfo>& inputs, const Values& arguments) {
  std::vector<FreeAxis> axes;
  int tensor = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    for (int item = 0; item < arguments.ports[i].count; ++item, ++tensor) {
      for (int axis = 0; axis < arguments.tensors[tensor].rank(); ++axis) {
        const DeclaredDim* dim = declared_axis(inputs[i], axis);
        if (dim == nullptr || !dim->size)
          axes.push_back({tensor, axis, dim ? dim->name : std::string_view()});
      }
    }
  }
  return axes;
}

PlanCache::PlanCache(Engine& engine, std::shared_ptr<const Model> model, std::vector<ValueInfo> inputs,
                     Options options, opt::Ranges ranges)
    : engine_(engine),
      model_(std::move(model)),
      inputs_(std::move(inputs)),
      options_(std::move(options)),
      heeds_ties_(has_partial_writes(*model_)),
      plans_(most_plans),
      served_(most_signatures),
      ranges_(std::move(ranges)) {}

void PlanCache::start_again(const opt::RangeFacts& facts) {
  const std::scoped_lock lock(engine_.compiling, mutex_);
  ranges_.facts = facts;
  plans_.clear();
  served_.clear();
  bodies_.clear();
  ++engine_.generation;
}

std::unique_ptr<PlanCache> PlanCache::survey(DType type) {
  const std::lock_guard lock(engine_.compiling);
  return std::make_unique<PlanCache>(engine_, model_, inputs_, options_, opt::Ranges{ranges_.facts, type});
}

std::shared_ptr<const Model> PlanCache::model() const {
  const std::lock_guard lock(mutex_);
  return model_;
}

bool PlanCache::has_control_flow() const {
  return std::ranges::any_of(model()->graph.nodes,
                             [](const ModelNode& node) { return !nested_graphs(node).empty(); });
}

Signature PlanCache::signature_of(const Values& arguments) const {
  Signature signature;
  signature.form.reserve(2 * (arguments.ports.size() + arguments.tensors.size()));
  auto tensor = arguments.tensors.begin();
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    signature.add_port(arguments.ports[i]);
    for (int item = 0; item < arguments.ports[i].count; ++item, ++tensor) {
      signature.add_tensor(inputs_[i], tensor->dtype(), tensor->shape());
    }
  }
  return signature;
}

Signature PlanCache::tied(Signature signature, std::span<const Tie> ties) const {
  if (!heeds_ties_) return signature;
  for (const Tie& tie : ties) signature.form.insert(signature.form.end(), {tie.input, tie.output});
  return signature;
}

std::shared_ptr<const Plan> PlanCache::prepare_for(const Values& arguments, std::span<const Tie> ties) {
  const Signature signature = tied(signature_of(arguments), ties);
  try {
    return prepare(signature);
  } catch (const UnsupportedError&) {
    throw;
  } catch (const ModelError& error) {
    fail<InputError>("{} (where {})", error.what(), describe(inputs_, arguments));
  }
}

Values PlanCache::run(const Values& arguments, const Destinations& destinations, Queue& queue) {
  const Signature signature = tied(signature_of(arguments), destinations.ties);
  const std::size_t logged = queue.undo_log().size();
  std::shared_ptr<const Plan> plan = last_plan_for(signature);
  std::vector<std::int64_t> known = signature.sizes;
  // Plans that were tried keep their loops' bodies alive for the next one.
  Plans tried;
  Plans fruitless;
  std::vector<FinishedLoop> finished_loops;
  for (bool is_remembered = plan != nullptr;; is_remembered = false) {
    try {
      if (!is_remembered && queue.is_capturing() && !find(signature, known, fruitless))
        queue.refuse_capture("its shapes have no plan yet: run such a request once before capturing");
      if (!is_remembered) plan = find_or_build(signature, known, fruitless);
    } catch (const UnsupportedError&) {
      throw;
    } catch (const ModelError& error) {
      if (known.empty()) throw;
      fail<InputError>("{} (where {})", error.what(), describe(inputs_, arguments));
    }
    const Bindings samples = plan->symbols->samples();
    Attempt attempt = {*plan,
                       queue,
                       {samples.begin(), samples.end()},
                       static_cast<int>(signature.sizes.size()),
                       finished_loops};
    std::ranges::copy(signature.sizes, attempt.bindings.begin());
    std::vector<Tensor> wanted = by_tensor(destinations.tensors, plan->output_ports);
    if (!wanted.empty()) wanted.resize(plan->routine.outputs.size());
    auto results = runtime::run(
        plan->routine, arguments.tensors,
        {wanted, destinations.are_final, tensor_count(plan->output_ports, destinations.first_kept)}, attempt);
    if (results && plan->is_complete) {
      if (!is_remembered) remember(signature, *plan);
      results->resize(tensor_count(plan->output_ports, plan->output_ports.size()));
      return {plan->output_ports, std::move(*results)};
    }
    queue.start_again(logged);
    (attempt.bound > std::ssize(known) ? tried : fruitless).push_back(plan);
    if (fruitless.size() > most_fruitless_attempts) {
      fail<UnsupportedError>("the model's shapes depend on data that changes each time it is computed");
    }
    known.assign(attempt.bindings.begin(), attempt.bindings.begin() + attempt.bound);
  }
}

std::shared_ptr<const Plan> PlanCache::prepare(const Signature& signature,
                                               std::span<const std::int64_t> observed) {
  std::vector<std::int64_t> known = signature.sizes;
  known.insert(known.end(), observed.begin(), observed.end());
  const std::lock_guard lock(engine_.compiling);
  if (auto plan = find(signature, known, {})) return plan;
  return build(signature, observed, /*may_be_partial=*/false);
}

PlanCache::Plans PlanCache::plans() const {
  Plans all;
  const std::lock_guard lock(mutex_);
  plans_.for_each([&](const auto& plan) { all.push_back(plan); });
  return all;
}

std::shared_ptr<const Plan> PlanCache::find(const Signature& signature, Bindings known,
                                            const Plans& excluded) {
  const std::lock_guard lock(mutex_);
  const auto* found = plans_.find_if([&](std::int64_t, const auto& plan) {
    return plan->signature.form == signature.form && std::ranges::find(excluded, plan) == excluded.end() &&
           guards_hold(plan->guards, 0, known);
  });
  return found != nullptr ? *found : nullptr;
}

std::shared_ptr<const Plan> PlanCache::find_or_build(const Signature& signature, Bindings known,
                                                     const Plans& excluded) {
  if (auto plan = find(signature, known, excluded)) return plan;
  const std::lock_guard lock(engine_.compiling);
  if (auto plan = find(signature, known, excluded)) return plan;
  return build(signature, known.subspan(signature.sizes.size()), /*may_be_partial=*/true);
}

Lowered PlanCache::lower_for(const Signature& signature) const {
  return lower(*model(), options_, lowering_request(inputs_, signature));
}

std::shared_ptr<const Plan> PlanCache::build(const Signature& signature, Bindings observed,
                                             bool may_be_partial) {
  const std::int64_t number = engine_.counters.lowerings;
  Options options = options_;
  if (!options.dump.empty() && number > 0) options.dump /= text("plan{}", number);
  std::optional<compiler::Plan> compiled = compiler::compile_plan(
      *model_, {inputs_, signature, observed, ranges_, may_be_partial}, options, *engine_.target);
  if (!compiled) return nullptr;
  ++engine_.counters.lowerings;
  std::shared_ptr<const Plan> plan = completed(*std::move(compiled), number);
  if (!plan->is_complete) return plan;

  // Freeing a plan may wait for the device, so it happens after the lock has gone.
  std::shared_ptr<const Plan> oldest;
  const std::lock_guard lock(mutex_);
  if (plans_.is_full()) oldest = plans_.take_oldest();
  return plans_.emplace(number, plan);
}

std::shared_ptr<const Plan> PlanCache::completed(compiler::Plan compiled, std::int64_t number) {
  if (compiled.is_watched) engine_.is_watched = true;
  const auto plan = std::make_shared<Plan>(Plan{std::move(compiled), number});
  for (const auto& task : plan->host_tasks) plan->bodies.push_back(body_cache(task));
  return plan;
}

std::shared_ptr<const Plan> PlanCache::last_plan_for(const Signature& signature) {
  const std::lock_guard lock(mutex_);
  const std::int64_t* number = served_.find(signature);
  const auto* plan = number != nullptr ? plans_.find(*number) : nullptr;
  return plan != nullptr ? *plan : nullptr;
}

void PlanCache::remember(const Signature& signature, const Plan& plan) {
  const std::lock_guard lock(mutex_);
  // A plan for other weights may have taken its number, with other guards.
  const auto* held = plans_.find(plan.number);
  if (held != nullptr && held->get() == &plan) served_.emplace(signature, plan.number);
}

std::shared_ptr<PlanCache> PlanCache::body_cache(const std::shared_ptr<const op::HostTask>& task) {
  std::erase_if(bodies_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [node, entry] : bodies_) {
    std::shared_ptr<PlanCache> body = entry.lock();
    if (body && node == task->node && is_same_body(body->model_->graph, task->body.graph)) return body;
  }
  Options options = options_;
  options.outputs.clear();
  options.io_types.clear();
  auto body = std::make_shared<PlanCache>(engine_, std::shared_ptr<const Model>(task, &task->body),
                                          task->body.graph.inputs, std::move(options), ranges_);
  bodies_.emplace_back(task->node, body);
  return body;
}

}  // namespace ingot::runtime
