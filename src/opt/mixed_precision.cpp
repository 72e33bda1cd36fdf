// Mixed precision. precision.h chooses the nodes that take 16 bits. For float16, whose range is short, the
// files of range/ first rule out those that may not fit, and then choose the values to watch at run time.
#include <algorithm>
#include <limits>
#include <unordered_map>

#include "opt/match.h"
#include "opt/passes.h"
#include "opt/precision.h"
#include "opt/range/misfits.h"
#include "opt/range/watches.h"
#include "weights/transforms.h"

namespace ingot::opt {

struct RangeAnalysis {
  RangeAnalysis(const Graph& graph, const RangeFacts& facts)
      : bounds(graph), underflows(find_underflows(graph, bounds, facts.has_small_inputs)) {}

  ValueBounds bounds;
  Underflows underflows;
};

namespace {

/// Later requests may reach further than the one that is surveyed.
constexpr double survey_headroom = 16;

/// Replaces nodes by 16-bit ones, each followed by a cast back. A narrowed user reads from before that cast,
/// so only the casts at the borders stay alive.
class Narrower {
 public:
  Narrower(Graph& graph, DType type, std::vector<Narrowing> narrowing)
      : graph_(graph), b_(graph), type_(type), narrowing_(std::move(narrowing)) {}

  /// With `unrounded`, a value that only float32 work reads is watched as float32. If it is a product's
  /// result, it then need not be rounded at all.
  void watch(Watches values, op::Watch watch, bool unrounded) {
    watched_ = std::move(values);
    watch_ = watch;
    has_narrow_reader_.assign(narrowing_.size(), !unrounded);
    for (const auto& node : graph_.nodes()) {
      if (narrowing_[node->id] == Narrowing::none) continue;
      for (const Value& input : node->inputs) has_narrow_reader_[input.node->id] = true;
    }
  }

  void run() {
    for (std::size_t id = 0; id < narrowing_.size(); ++id) {
      if (narrowing_[id] != Narrowing::none) narrow(*graph_.nodes()[id]);
    }
  }

 private:
  void narrow(Node& node) {
    const std::vector<Value> originals = node.inputs;
    Graph::update_inputs(node);
    std::vector<Value> operands = node.inputs;
    for (int i = 0; i < std::ssize(operands); ++i) {
      if (is_wide_scale(node, i) || (is_mask(node, i) && node.as<op::Attention>()->function.terms > 0))
        continue;
      b_.set_origin(node.origin);
      operands[i] = is_mask(node, i) ? mask(operands[i]) : narrowed(operands[i]);
      if (!is_mask(node, i) && narrowing_[originals[i].node->id] != Narrowing::whole)
        operands[i] = watched(originals[i], operands[i], watch_);
    }
    b_.set_origin(node.origin);
    Op op = node.op;
    if (narrowing_[node.id] == Narrowing::whole && sums_products(node)) result_type(op) = type_;
    if (WeightEncoding* encoding = weight_encoding(op)) encoding->scale = operands[2].dtype();
    std::vector<Value> results = b_.emit_all(std::move(op), std::move(operands));
    for (int i = 0; i < std::ssize(results); ++i) results[i] = widened(node.result(i), results[i]);
    graph_.replace(node, std::move(results));
  }

  /// `narrow` in the type of the `original` that it stands for.
  Value widened(Value original, Value narrow) {
    if (original.dtype() != DType::f32 || narrowing_[original.node->id] != Narrowing::whole) return narrow;
    if (!watched_.contains(original) || has_narrow_reader_[original.node->id])
      return b_.cast(watched(original, narrow, watch_), original.dtype());
    const op::Watch wide = {std::numeric_limits<float>::max(), watch_.nan_counts};
    return watched(original, b_.cast(narrow, original.dtype()), wide);
  }

  /// The alarm names the node that computes the value, rather than a view of it.
  Value watched(Value original, Value value, const op::Watch& watch) {
    if (!watched_.contains(original)) return value;
    while (is_view(original.node->op)) original = original.input(0);
    b_.set_origin(original.node->origin);
    return b_.emit(watch, {value});
  }

  bool is_widened(Value value) const { return value.as<op::Cast>() && value.input(0).dtype() == type_; }

  Value narrowed(Value value) {
    if (value.dtype() != DType::f32 || type_ == DType::f32) return value;
    if (is_widened(value)) return value.input(0);
    const ViewChain chain = view_chain(value);
    const Weight* constant = constant_of(chain.source);
    if (constant == nullptr) return b_.cast(value, type_);
    Value& copy = constants_[chain.source];
    // Only a clamp's open bound can be out of range here.
    if (!copy) copy = b_.constant(clamped_to(*constant, type_));
    return chain.applied_to(b_, copy);
  }

  Value mask(Value value) {
    if (value.dtype() != DType::f32 || type_ == DType::f32) return value;
    const Weight* constant = constant_of(view_chain(value).source);
    return is_widened(value) || (constant != nullptr && !is_out_of_range(*constant, type_)) ? narrowed(value)
                                                                                            : value;
  }

  Graph& graph_;
  Builder b_;
  DType type_;
  std::vector<Narrowing> narrowing_;
  std::unordered_map<Value, Value> constants_;
  Watches watched_;
  op::Watch watch_;
  std::vector<bool> has_narrow_reader_;
};

/// Notes how small the inputs must be for one of the graph's narrowed values to underflow.
void note_least_input(const Graph& graph, std::span<const Narrowing> narrowing, Underflows& underflows,
                      Ranges& ranges) {
  const auto note = [&](const Node* node) {
    ranges.least_input = std::max(ranges.least_input, underflows[node].least_input);
  };
  for (const auto& node : graph.nodes()) {
    if (narrowing[node->id] == Narrowing::whole) note(node.get());
    if (narrowing[node->id] == Narrowing::none) continue;
    for (const Value& input : node->inputs) note(input.node);
  }
}

bool narrows_any(std::span<const Narrowing> narrowing) {
  return std::ranges::any_of(narrowing, [](Narrowing node) { return node != Narrowing::none; });
}

std::vector<Narrowing> choose(const Graph& graph, MixedPrecisionJob& job, Misfits misfits) {
  const std::vector<bool> sets_phase = sets_a_phase(graph);
  for (const auto& node : graph.nodes()) {
    if (!sets_phase[node->id]) continue;
    misfits.operands[node->id] = misfits.results[node->id] = true;
    for (const Graph* subgraph : subgraphs(node->op)) job.spared.insert(subgraph);
  }
  return choose_narrowing(graph, job.type, job.keep_float, misfits);
}

bool narrow_to_half(Graph& graph, MixedPrecisionJob& job) {
  Ranges* const ranges = job.ranges;
  const RangeFacts facts = ranges != nullptr ? ranges->facts : RangeFacts();
  if (facts.nothing_fits) return false;
  const bool is_outermost = !job.analysis;
  if (is_outermost) job.analysis = std::make_shared<RangeAnalysis>(graph, facts);
  auto& [bounds, underflows] = *job.analysis;
  for (int i = 0; is_outermost && ranges != nullptr && i < std::ssize(graph.inputs()); ++i) {
    if (underflows[graph.inputs()[i].node].is_exposed) ranges->scaled_inputs.push_back(i);
  }
  const std::vector<Narrowing> narrowing = choose(graph, job, find_misfits(graph, bounds, underflows, facts));
  if (!narrows_any(narrowing)) return false;

  const bool is_survey = ranges != nullptr && ranges->survey_type;
  Narrower narrower(graph, is_survey ? *ranges->survey_type : DType::f16, narrowing);
  if (ranges != nullptr) {
    const bool follows_trails = !is_survey && !facts.watches_sources;
    Watches watches = follows_trails ? watches_at_ends(graph, bounds, narrowing)
                                     : watches_at_sources(graph, bounds, narrowing, /*carriers=*/is_survey);
    ranges->is_watched |= !watches.empty();
    const auto limit = static_cast<float>(is_survey ? largest_half / survey_headroom : largest_half);
    narrower.watch(std::move(watches), {limit, follows_trails}, /*unrounded=*/!is_survey);
    if (!is_survey && !facts.has_small_inputs) note_least_input(graph, narrowing, underflows, *ranges);
  }
  narrower.run();
  return true;
}

bool narrow_to_bfloat(Graph& graph, MixedPrecisionJob& job) {
  const std::vector<bool> none(graph.nodes().size());
  const std::vector<Narrowing> narrowing = choose(graph, job, {none, none});
  Narrower(graph, DType::bf16, narrowing).run();
  return narrows_any(narrowing);
}

}  // namespace

bool apply_mixed_precision(Graph& graph, MixedPrecisionJob& job) {
  if (job.type == DType::f32) return false;
  if (job.spared.contains(&graph)) {
    for (const auto& node : graph.nodes()) {
      for (const Graph* subgraph : subgraphs(node->op)) job.spared.insert(subgraph);
    }
    return false;
  }
  const bool changed = job.type == DType::f16 ? narrow_to_half(graph, job) : narrow_to_bfloat(graph, job);
  if (changed) graph.tidy();
  return changed;
}

}  // namespace ingot::opt
