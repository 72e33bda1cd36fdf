// A padded scan output has a fixed size, but lowering sees only that the loop's own depends on data. So sizes
// come from a twin of the model, whose bounded loops never stop early.
#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "data/text.h"
#include "dialect/dialect.h"
#include "dialect/rewriter.h"
#include "ingot/model_node.h"

namespace ingot::mgx {
namespace {

using Body = std::shared_ptr<const ModelGraph>;

constexpr std::int64_t default_most_trips = 65535;

Tensor scalar(DType type, std::int64_t number) { return Tensor::from_integers(type, {}, {&number, 1}); }

std::optional<std::int64_t> bound_of(const Rewriter& r, const ModelNode& node, const LoopLimits& limits) {
  const Body body = attribute_or(node, "body", Body());
  if (node.op_type != "Loop" || !node.domain.empty() || node.inputs.size() < 2 || !body ||
      body->outputs.empty())
    return std::nullopt;
  if (node.attributes.contains("max_iterations"))
    return attribute_or<std::int64_t>(node, "max_iterations", 0);
  if (!limits.unknown_trips && !limits.most_trips) return std::nullopt;
  const Tensor trips = r.constant_of(node.inputs[0]);
  const std::optional<std::int64_t> asked =
      trips.defined() && trips.elements() == 1 ? trips.to_integers()[0] : limits.unknown_trips;
  if (!asked) return std::nullopt;
  return std::clamp<std::int64_t>(*asked, 0, limits.most_trips.value_or(default_most_trips));
}

void run_to_the_end(Rewriter& r, ModelNode node, std::int64_t bound) {
  const auto body = std::make_shared<ModelGraph>(*attribute_or(node, "body", Body()));
  body->outputs[0] = {r.fresh()};
  body->initializers[body->outputs[0].name] = scalar(DType::boolean, 1);
  node.attributes["body"] = Body(body);
  node.inputs[0] = r.constant(scalar(DType::i64, bound));
  node.inputs[1].clear();
  r.keep(std::move(node));
}

/// Returns the names of the padded outputs.
Names pad_to_bound(Rewriter& r, ModelNode node, std::int64_t bound) {
  const std::string most = r.constant(scalar(DType::i64, bound));
  node.inputs[0] = node.inputs[0].empty() ? most : r.add("Min", {r.cast(node.inputs[0], DType::i64), most});
  node.attributes.erase("max_iterations");
  Names padded;
  Names scans;
  for (std::size_t i = node.inputs.size() - 2; i < node.outputs.size(); ++i) {
    if (!node.outputs[i].empty())
      padded.push_back(std::exchange(node.outputs[i], scans.emplace_back(r.fresh())));
  }
  r.keep(std::move(node));
  for (std::size_t i = 0; i < scans.size(); ++i) {
    const std::string zero = r.integers({0});
    const std::string missing = r.add("Sub", {most, r.add("Shape", {scans[i]}, {{"end", std::int64_t{1}}})});
    r.define(padded[i], "Pad",
             {scans[i], r.add("Concat", {zero, missing}, {{"axis", std::int64_t{0}}}), "", zero});
  }
  return padded;
}

/// Returns the names of the padded values, or nothing if no loop is bounded.
std::optional<std::set<std::string>> pad_loops(Model& model, const LoopLimits& limits) {
  std::optional<std::set<std::string>> padded;
  Rewriter::apply(model, [&](Rewriter& r, ModelNode node) {
    const std::optional<std::int64_t> bound = bound_of(r, node, limits);
    if (!bound) return r.keep(std::move(node));
    if (!padded) padded.emplace();
    for (const std::string& name : pad_to_bound(r, std::move(node), *bound)) padded->insert(name);
  });
  return padded;
}

}  // namespace

void bound_loops(Model& model, const LoopLimits& limits) { pad_loops(model, limits); }

void bound_and_size_loops(Model& model, const Parameters& parameters, const LoopLimits& limits) {
  if (!limits.unknown_trips && !limits.most_trips) return;
  if (limits.unknown_trips.value_or(0) < 0 || limits.most_trips.value_or(0) < 0)
    fail<OptionError>("a limit on a loop's iterations cannot be negative");
  Model twin = model;
  const std::optional<std::set<std::string>> padded = pad_loops(model, limits);
  if (!padded) return;
  Rewriter::apply(twin, [&](Rewriter& r, ModelNode node) {
    if (const std::optional<std::int64_t> bound = bound_of(r, node, limits))
      return run_to_the_end(r, std::move(node), *bound);
    r.keep(std::move(node));
  });
  for (ValueInfo& output : twin.graph.outputs) output.shape.reset();
  const std::vector<Output> sized = infer_outputs(twin, parameters);
  for (std::size_t i = 0; i < sized.size(); ++i) {
    ValueInfo& output = model.graph.outputs[i];
    output.shape = sized[i].is_sized ? declaration("", sized[i].shape).shape : std::nullopt;
    if (!padded->contains(output.name) || !output.shape || output.shape->size() != 1) continue;
    // A scalar has one axis in MIGraphX, so a scan of scalars has two.
    const std::string axis = output.name + "@axis";
    const std::string rows = std::exchange(output.name, output.name + "@rows");
    output.shape->push_back({1, ""});
    if (model.graph.initializers.emplace(axis, Tensor::from_integers(DType::i64, {1}, Extents{1})).second)
      model.graph.nodes.push_back({"", "", "Unsqueeze", {rows, axis}, {output.name}, {}, written_opset});
  }
}

}  // namespace ingot::mgx
