#include "compiler/compile_plan.h"

#include <algorithm>
#include <functional>

#include "base/files.h"
#include "base/log.h"
#include "compiler/in_place.h"
#include "compiler/inlining.h"
#include "compiler/plan_form.h"
#include "compiler/stages.h"
#include "ir/matmul.h"
#include "opt/range/input_scale.h"

namespace ingot::compiler {
namespace {

/// A GPU's matrix kernels are chosen for the samples, and those that suit a few tiles are half as fast on
/// many. So a plan serves one of three ranges of size, judged by its median GEMM or convolution.
void guard_size_range(const Graph& graph, int input_symbols) {
  // A large GPU is filled by about 128 tiles of 128 by 128.
  constexpr std::int64_t filling_elements = 1 << 21;
  std::vector<Dim> sizes;
  for (const auto& node : graph.nodes()) {
    if (!is_matmul(node->op) && !node->as<op::Conv>()) continue;
    if (Dim size = node->types[0].elements(); size.last_symbol() < input_symbols)
      sizes.push_back(std::move(size));
  }
  if (sizes.empty()) return;
  std::ranges::stable_sort(sizes, {}, &Dim::sample);
  const Dim& median = sizes[(sizes.size() - 1) / 2];
  if (decide_less(median, filling_elements)) decide_less(median, filling_elements / 4);
}

/// All of a plan that is known before its graph is split.
Plan outline(const Lowered& lowered, const Specialisation& wanted) {
  Plan plan = {.signature = wanted.signature,
               .observed = {wanted.observed.begin(), wanted.observed.end()},
               .symbols = lowered.graph->symbols(),
               .is_complete = lowered.is_complete,
               .output_ports = lowered.ports};
  for (const Value& output : lowered.graph->outputs()) plan.output_types.push_back(output.type());
  return plan;
}

/// Any phase may have added guards, so this comes last.
void collect_guards(Plan& plan) {
  for (const Guard& guard : plan.symbols->guards()) plan.guards.emplace_back(guard.dim.last_symbol(), guard);
  // Kernels that were chosen for an earlier plan rely on the guards of that one.
  if (const Symbols& first = plan.form->symbols(); &first != plan.symbols.get()) {
    for (const Guard& guard : first.guards()) plan.guards.emplace_back(guard.dim.last_symbol(), guard);
  }
  std::ranges::stable_sort(plan.guards, {}, &std::pair<int, Guard>::first);
}

}  // namespace

std::optional<Plan> compile_plan(const Model& model, Specialisation wanted, const Options& options,
                                 Target& target) {
  LoweringRequest request = lowering_request(wanted.inputs, wanted.signature, wanted.observed);
  request.takes_recurrent = std::bind_front(&Target::takes_recurrent, &target);
  request.prefers_gathers = target.features().is_remote;
  Lowered lowered = lower(model, options, request);
  if (!lowered.is_complete && !wanted.may_be_partial) return std::nullopt;
  update_in_place(lowered, request);
  Graph& graph = *lowered.graph;
  log_at(LogLevel::info, "lowered for the sizes {} and the data {}", wanted.signature.sizes,
         std::vector(wanted.observed.begin(), wanted.observed.end()));
  if (!options.dump.empty()) write_file(options.dump / "lowered.txt", to_string(graph));

  const TargetFeatures features = target.features();
  if (const std::optional<OptimizeGoals> goals = target.goals())
    optimize(graph, options, *goals, &wanted.ranges);
  if (features.is_remote) merge_small_branches(graph);
  if (features.specialises_by_size) guard_size_range(graph, static_cast<int>(wanted.signature.sizes.size()));

  Plan plan = outline(lowered, wanted);
  const bool watches_inputs = plan.is_complete && opt::watch_input_scale(graph, wanted.ranges);
  plan.is_watched = wanted.ranges.is_watched || watches_inputs;

  // Each graph is handed over, so that the target can free its constants as it packs them.
  std::vector<std::shared_ptr<const Graph>> graphs =
      split_into_stages(std::move(lowered.graph), target, plan);
  const auto form = std::make_shared<PlanForm>(graphs, plan.symbols);
  const bool is_known = wanted.earlier != nullptr && wanted.earlier->form->equals(*form);
  plan.form = is_known ? wanted.earlier->form : form;
  for (std::size_t i = 0; i < graphs.size(); ++i) {
    std::shared_ptr<Executable>& executable = plan.stages[i].executable;
    if (is_known) executable = wanted.earlier->stages[i].executable->with_weights(*graphs[i]);
    if (!executable) executable = target.compile(std::move(graphs[i]));
  }

  collect_guards(plan);
  if (!options.dump.empty())
    write_file(options.dump / "guards.txt", join(plan.symbols->guards(), "\n") + "\n");
  return plan;
}

}  // namespace ingot::compiler
