#include "runtime/plan_cache.h"

#include <algorithm>

#include "base/check.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/log.h"
#include "compiler/inlining.h"
#include "model/graph_order.h"
#include "opt/range/input_scale.h"

namespace ingot::runtime {
namespace {

constexpr std::size_t most_plans = 64;
constexpr std::size_t most_signatures = 4096;
// An attempt reads no further than the one before only if two plans round the same data differently.
constexpr std::size_t most_fruitless_attempts = 16;

/// Null where the declaration says nothing of the axis. A sequence's items may each have any shape.
const DeclaredDim* declared_axis(const ValueInfo& declared, std::size_t axis) {
  return declared.shape && !declared.is_sequence ? &declared.shape->at(axis) : nullptr;
}

/// Gives each free axis a symbol. Axes of one name are merged, under a guard, only if their sizes agree.
LoweringRequest request_for(const std::vector<ValueInfo>& inputs, const Signature& signature) {
  LoweringRequest request{.symbols = std::make_shared<Symbols>()};
  auto next_field = [&, next = std::size_t{0}]() mutable { return signature.form.at(next++); };
  std::map<std::pair<std::string, std::int64_t>, Dim> named;
  const auto size_of_axis = [&](const ValueInfo& input, int axis) -> Dim {
    const DeclaredDim* declared = declared_axis(input, axis);
    if (declared != nullptr && declared->size) return *declared->size;
    const std::int64_t sample = signature.sizes.at(request.symbols->count());
    if (declared == nullptr || declared->name.empty()) {
      return request.symbols->add_size(text("{}.{}", input.name, axis), sample);
    }
    const Dim size = request.symbols->add_size(declared->name, sample);
    const Dim& first = named.emplace(std::pair(declared->name, sample), size).first->second;
    decide_equal(first, size);
    return first;
  };
  for (const ValueInfo& input : inputs) {
    const Port port = {static_cast<Port::Kind>(next_field()), static_cast<int>(next_field())};
    request.ports.push_back(port);
    for (int item = 0; item < port.count; ++item) {
      TensorType& type = request.types.emplace_back(TensorType{static_cast<DType>(next_field()), {}});
      for (const std::int64_t rank = next_field(); type.rank() < rank;) {
        type.shape.push_back(size_of_axis(input, type.rank()));
      }
    }
  }
  return request;
}

/// Whether two lowerings of one loop captured the same constants and the same static sizes.
bool is_same_body(const ModelGraph& a, const ModelGraph& b) {
  const auto same_input = [](const ValueInfo& x, const ValueInfo& y) {
    return x.name == y.name && x.shape.has_value() == y.shape.has_value() &&
           (!x.shape || std::ranges::equal(*x.shape, *y.shape, {}, &DeclaredDim::size, &DeclaredDim::size));
  };
  const auto same_constant = [](const auto& x, const auto& y) {
    return x.first == y.first && op::Constant{x.second} == op::Constant{y.second};
  };
  return std::ranges::equal(a.inputs, b.inputs, same_input) &&
         std::ranges::equal(a.initializers, b.initializers, same_constant);
}

/// A GPU's matrix kernels are chosen for the samples, and those that suit a few tiles are half as fast on
/// many. So a plan serves one of three ranges of size, judged by its median product.
void guard_size_range(const Graph& graph, int input_symbols) {
  // A large GPU is filled by about 128 tiles of 128 by 128.
  constexpr std::int64_t filling_elements = 1 << 21;
  std::vector<Dim> sizes;
  for (const auto& node : graph.nodes()) {
    if (!node->as<op::MatMul>() && !node->as<op::MatMul4Bit>() && !node->as<op::Conv>()) continue;
    if (Dim size = node->types[0].elements(); size.last_symbol() < input_symbols)
      sizes.push_back(std::move(size));
  }
  if (sizes.empty()) return;
  std::ranges::stable_sort(sizes, {}, &Dim::sample);
  const Dim& median = sizes[(sizes.size() - 1) / 2];
  if (decide_less(median, filling_elements)) decide_less(median, filling_elements / 4);
}

/// From one for each of the model's outputs to one for each tensor.
std::vector<Tensor> by_tensor(std::span<const Tensor> destinations, const std::vector<Port>& ports) {
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < ports.size() && !destinations.empty(); ++i) {
    tensors.insert(tensors.end(), ports[i].count,
                   ports[i].kind == Port::Kind::tensor ? destinations[i] : Tensor());
  }
  return tensors;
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

void Signature::add_port(const Port& port) {
  form.push_back(static_cast<std::int64_t>(port.kind));
  form.push_back(port.count);
}

void Signature::add_tensor(const ValueInfo& declared, DType dtype, const Extents& shape) {
  form.push_back(static_cast<std::int64_t>(dtype));
  form.push_back(std::ssize(shape));
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const DeclaredDim* dim = declared_axis(declared, axis);
    if (dim == nullptr || !dim->size) sizes.push_back(shape[axis]);
  }
}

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

std::size_t PlanCache::SignatureHash::operator()(const Signature& signature) const {
  std::uint64_t hash = signature.form.size();
  for (const std::int64_t size : signature.sizes) hash = hash_combine(hash + 1, size);
  return hash;
}

PlanCache::PlanCache(Engine& engine, std::shared_ptr<const Model> model, std::vector<ValueInfo> inputs,
                     Options options, opt::Ranges ranges)
    : engine_(engine),
      model_(std::move(model)),
      inputs_(std::move(inputs)),
      options_(std::move(options)),
      ranges_(std::move(ranges)) {}

void PlanCache::start_again(const opt::RangeFacts& facts) {
  const std::scoped_lock lock(engine_.compiling, mutex_);
  ranges_.facts = facts;
  plans_.clear();
  last_plans_.clear();
  bodies_.clear();
}

std::unique_ptr<PlanCache> PlanCache::survey(DType type) {
  const std::lock_guard lock(engine_.compiling);
  return std::make_unique<PlanCache>(engine_, model_, inputs_, options_, opt::Ranges{ranges_.facts, type});
}

bool PlanCache::has_control_flow() const {
  return std::ranges::any_of(model_->graph.nodes,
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

Values PlanCache::run(const Values& arguments, const Destinations& destinations, Queue& queue) {
  const Signature signature = signature_of(arguments);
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
    Attempt attempt = {queue,
                       {samples.begin(), samples.end()},
                       static_cast<int>(signature.sizes.size()),
                       plan->guards,
                       finished_loops};
    std::ranges::copy(signature.sizes, attempt.bindings.begin());
    std::vector<Tensor> wanted = by_tensor(destinations.tensors, plan->output_ports);
    if (plan->watches_inputs && !wanted.empty()) wanted.emplace_back();
    auto results = runtime::run(plan->routine, arguments.tensors, {wanted, destinations.are_final}, attempt);
    if (results && plan->is_complete) {
      if (!is_remembered) remember(signature, plan);
      plan->last_used.store(clock_.load(std::memory_order_relaxed), std::memory_order_relaxed);
      if (plan->watches_inputs) results->pop_back();
      return {plan->output_ports, std::move(*results)};
    }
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
  Lowered lowered = lower_for(signature, observed);
  return lowered.is_complete ? build(signature, std::move(lowered), observed) : nullptr;
}

std::vector<std::shared_ptr<const Plan>> PlanCache::plans() const {
  const std::lock_guard lock(mutex_);
  return plans_;
}

std::shared_ptr<const Plan> PlanCache::find(const Signature& signature, Bindings known,
                                            const Plans& excluded) const {
  for (const auto& plan : plans()) {
    if (plan->signature.form == signature.form && std::ranges::find(excluded, plan) == excluded.end() &&
        guards_hold(plan->guards, 0, known)) {
      return plan;
    }
  }
  return nullptr;
}

std::shared_ptr<const Plan> PlanCache::find_or_build(const Signature& signature, Bindings known,
                                                     const Plans& excluded) {
  if (auto plan = find(signature, known, excluded)) return plan;
  const std::lock_guard lock(engine_.compiling);
  if (auto plan = find(signature, known, excluded)) return plan;
  const Bindings observed = known.subspan(signature.sizes.size());
  return build(signature, lower_for(signature, observed), observed);
}

Lowered PlanCache::lower_for(const Signature& signature, std::span<const std::int64_t> observed) const {
  LoweringRequest request = request_for(inputs_, signature);
  request.observed.assign(observed.begin(), observed.end());
  return lower(*model_, options_, request);
}

std::shared_ptr<const Plan> PlanCache::build(const Signature& signature, Lowered lowered,
                                             std::span<const std::int64_t> observed) {
  const std::int64_t number = engine_.counters.lowerings++;
  log_at(LogLevel::info, "lowered for the sizes {} and the data {}", signature.sizes,
         std::vector(observed.begin(), observed.end()));
  Options options = options_;
  if (!options.dump.empty()) {
    if (number > 0) options.dump /= text("plan{}", number);
    write_file(options.dump / "lowered.txt", to_string(*lowered.graph));
  }
  opt::Ranges ranges = ranges_;
  if (const std::optional<OptimizeGoals> goals = engine_.target->goals())
    optimize(*lowered.graph, options, *goals, &ranges);

  if (engine_.is_gpu()) {
    merge_small_branches(*lowered.graph);
    guard_size_range(*lowered.graph, static_cast<int>(signature.sizes.size()));
  }

  const auto plan = std::make_shared<Plan>();
  plan->signature = signature;
  plan->observed.assign(observed.begin(), observed.end());
  plan->symbols = lowered.graph->symbols();
  plan->is_complete = lowered.is_complete;
  plan->output_ports = std::move(lowered.ports);
  for (const Value& output : lowered.graph->outputs()) plan->output_types.push_back(output.type());
  plan->watches_inputs = plan->is_complete && opt::watch_input_scale(*lowered.graph, ranges);
  if (ranges.is_watched || plan->watches_inputs) engine_.is_watched = true;
  plan->routine =
      build_routine(std::move(lowered.graph), engine_, [this](const auto& task) { return body_cache(task); });
  for (const Guard& guard : plan->symbols->guards())
    plan->guards.emplace_back(guard.dim.last_symbol(), guard);
  std::ranges::stable_sort(plan->guards, {}, &std::pair<int, Guard>::first);
  if (!options.dump.empty())
    write_file(options.dump / "guards.txt", join(plan->symbols->guards(), "\n") + "\n");
  if (!plan->is_complete) return plan;

  plan->last_used = ++clock_;
  const std::lock_guard lock(mutex_);
  if (plans_.size() == most_plans) {
    const auto oldest =
        std::ranges::min_element(plans_, {}, [](const auto& p) { return p->last_used.load(); });
    std::erase_if(last_plans_, [&](const auto& entry) { return entry.second == *oldest; });
    plans_.erase(oldest);
  }
  return plans_.emplace_back(plan);
}

std::shared_ptr<const Plan> PlanCache::last_plan_for(const Signature& signature) const {
  const std::lock_guard lock(mutex_);
  const auto entry = last_plans_.find(signature);
  return entry != last_plans_.end() ? entry->second : nullptr;
}

void PlanCache::remember(const Signature& signature, const std::shared_ptr<const Plan>& plan) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::find(plans_, plan) == plans_.end()) return;
  if (last_plans_.size() == most_signatures) last_plans_.clear();
  last_plans_[signature] = plan;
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
