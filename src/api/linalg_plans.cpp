#include "api/linalg_plans.h"

#include <algorithm>
#include <utility>

#include "api/targets.h"
#include "base/lru_cache.h"
#include "ingot/linalg.h"
#include "lower/idioms.h"
#include "lower/math/linalg.h"
#include "targets/gpu/device/gpu_device.h"

namespace ingot::linalg {
namespace {

using lowering::transposed;

/// The plans used most recently are kept, within these limits. The latest always is.
constexpr std::size_t most_plans = 64;
constexpr std::int64_t most_scratch_bytes = std::int64_t{2} << 30;

struct KeptPlan {
  Plan plan;
  std::int64_t scratch_bytes;
};

struct Shared {
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::unique_ptr<runtime::Engine>> engines;
  LruCache<std::pair<const runtime::Engine*, Problem>, KeptPlan> plans{most_plans};
};

Shared& shared() {
  static auto* all = new Shared;  // At exit the driver may have gone first.
  return *all;
}

Value diagonal_of(Builder& b, Value square) {
  const int axis = square.rank() - 2;
  const Dim& order = square.dim(-1);
  return b.slice(lowering::merge_axes(b, square, axis, axis + 2), axis, 0, order, order.sample() + 1);
}

/// The largest magnitude in the last `axes`, which go. NaN wins.
Value largest_in(Builder& b, Value x, int axes) {
  const std::vector<int> last = lowering::axis_range(x.rank() - axes, x.rank());
  return lowering::drop_axes(b, b.reduce(Combine::max, b.map(Fn::abs, x), last), last);
}

std::vector<Value> solve(Builder& b, const Problem& problem, Value a, Value right_side) {
  const bool upper = problem.upper;
  Value x;
  if (problem.function == Function::cholesky_solve) {
    const Value lower = upper ? transposed(b, a) : a;
    x = lowering::solve_triangular(b, {}, lower, right_side);
    x = lowering::solve_triangular(b, {.upper = true}, transposed(b, lower), x);
  } else if (problem.left) {
    x = lowering::solve_triangular(b, {upper, problem.unit_diagonal}, a, right_side);
  } else {
    x = transposed(b, lowering::solve_triangular(b, {!upper, problem.unit_diagonal}, transposed(b, a),
                                                 transposed(b, right_side)));
  }
  std::vector<Value> results = {problem.transposes_result ? transposed(b, x) : x};
  if (!problem.check) return results;
  // Anything that is not finite shows in the solution, but for an infinity that is divided by.
  const Value largest = largest_in(b, x, 2);
  results.push_back(problem.unit_diagonal ? largest : b.max(largest, largest_in(b, diagonal_of(b, a), 1)));
  return results;
}

std::shared_ptr<const Graph> make_graph(const Problem& problem) {
  const auto graph = std::make_shared<Graph>();
  Builder b(*graph);
  b.set_origin(std::make_shared<const std::string>("linalg"));
  std::vector<Value> operands;
  for (const Layout& layout : problem.operands) {
    const Value input = graph->add_input({problem.dtype, to_shape(layout.shape)}, "operand");
    operands.push_back(layout.is_transposed ? transposed(b, input) : input);
  }
  const Value a = operands[0];
  std::vector<Value> results;
  if (problem.function == Function::cholesky) {
    const bool transposes = problem.transposes_result;
    results = b.emit_all(op::Cholesky{problem.upper != transposes}, {transposes ? transposed(b, a) : a});
  } else if (problem.function == Function::cholesky_inverse) {
    results = {b.emit(op::CholeskyInverse{problem.upper}, {a})};
    if (problem.check) results.push_back(diagonal_of(b, results[0]));
  } else {
    results = solve(b, problem, a, operands[1]);
  }
  graph->set_outputs(std::move(results));
  graph->tidy();
  return graph;
}

std::optional<Plan> find_plan(const runtime::Engine& engine, const Problem& problem) {
  const std::lock_guard lock(shared().mutex);
  const KeptPlan* found = shared().plans.find({&engine, problem});
  return found != nullptr ? std::optional(found->plan) : std::nullopt;
}

void keep(const runtime::Engine& engine, const Problem& problem, KeptPlan latest) {
  // Freeing a plan waits for the device, so it happens after the lock has gone.
  std::vector<KeptPlan> dropped;
  const std::lock_guard lock(shared().mutex);
  auto& plans = shared().plans;
  std::int64_t bytes = latest.scratch_bytes;
  plans.for_each([&](const KeptPlan& kept) { bytes += kept.scratch_bytes; });
  while (plans.is_full() || (plans.size() > 0 && bytes > most_scratch_bytes))
    bytes -= dropped.emplace_back(plans.take_oldest()).scratch_bytes;
  plans.emplace({&engine, problem}, std::move(latest));
}

}  // namespace

runtime::Engine& engine_for(const std::string& target, int device) {
  const std::pair key(target, device);
  std::unique_lock lock(shared().mutex);
  if (const auto found = shared().engines.find(key); found != shared().engines.end()) return *found->second;
  lock.unlock();
  auto engine = std::make_unique<runtime::Engine>(
      ingot::Options{.target = target, .device = device, .tune = Tune::none}, open_target);
  lock.lock();
  return *shared().engines.try_emplace(key, std::move(engine)).first->second;
}

Plan plan_for(runtime::Engine& engine, const Problem& problem, const runtime::Queue& queue) {
  if (std::optional<Plan> plan = find_plan(engine, problem)) return *std::move(plan);
  queue.refuse_capture("its shapes have no plan yet: make such a call once before capturing");
  const std::lock_guard lock(engine.compiling);
  if (std::optional<Plan> plan = find_plan(engine, problem)) return *std::move(plan);
  const std::shared_ptr<const Graph> graph = make_graph(problem);
  engine.counters.scratch_bytes = 0;
  Plan plan = {engine.target->compile(graph)};
  for (const Value& output : graph->outputs()) plan.outputs.push_back(output.type());
  keep(engine, problem, {plan, engine.counters.scratch_bytes});
  return plan;
}

void release_plans() {
  std::unique_lock lock(shared().mutex);
  std::vector<KeptPlan> dropped;
  while (shared().plans.size() > 0) dropped.push_back(shared().plans.take_oldest());
  std::vector<gpu::GpuDevice*> gpus;
  for (const auto& [place, engine] : shared().engines) {
    if (engine->gpu != nullptr) gpus.push_back(engine->gpu);
  }
  lock.unlock();
  dropped.clear();
  for (gpu::GpuDevice* gpu : gpus) gpu->release_idle_blocks();
}

}  // namespace ingot::linalg
