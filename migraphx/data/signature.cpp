#include "data/signature.h"

#include <algorithm>
#include <optional>
#include <set>

#include "data/text.h"
#include "ingot/program.h"

namespace ingot::mgx {
namespace {

/// Nothing unless it is a tensor with every axis fixed.
std::optional<Extents> sizes_of(const ValueInfo& info) {
  if (!info.shape) return std::nullopt;
  Extents sizes;
  for (const DeclaredDim& axis : *info.shape) {
    if (!axis.size) return std::nullopt;
    sizes.push_back(*axis.size);
  }
  return sizes;
}

/// Far enough from the nominal sizes that strided outputs change too.
Extents other_sizes(const Shape& shape) {
  Extents sizes = shape.lens();
  for (std::size_t axis = 0; axis < shape.ranges().size(); ++axis) {
    const Range& range = shape.ranges()[axis];
    sizes[axis] =
        range.max == unbounded ? 64 * sizes[axis] : std::min(std::max<std::int64_t>(range.min, 1), range.max);
  }
  return sizes;
}

Output spanning(const ValueInfo& nominal, const ValueInfo& other) {
  const std::optional<Extents> sizes = sizes_of(nominal);
  const std::optional<Extents> others = sizes_of(other);
  if (!sizes || !others || sizes->size() != others->size() || sizes == others)
    return {nominal.name, declared_shape(nominal), sizes.has_value()};
  std::vector<Range> ranges;
  for (std::size_t axis = 0; axis < sizes->size(); ++axis) {
    const std::int64_t a = (*sizes)[axis];
    const std::int64_t b = (*others)[axis];
    ranges.push_back(b <= a ? Range(b, a) : Range(a, unbounded));
  }
  return {nominal.name, Shape::ranged(nominal.dtype.value_or(DType::f32), ranges), true};
}

}  // namespace

Shape declared_shape(const ValueInfo& info) {
  const DType type = info.dtype.value_or(DType::f32);
  if (const std::optional<Extents> sizes = sizes_of(info)) return Shape(type, *sizes);
  std::vector<Range> ranges;
  for (const DeclaredDim& axis : info.shape.value_or(std::vector<DeclaredDim>(1)))
    ranges.push_back(axis.size ? Range(*axis.size) : Range(1, unbounded));
  return Shape::ranged(type, ranges);
}

ValueInfo declaration(std::string name, const Shape& shape) {
  ValueInfo info = {std::move(name), shape.type(), std::vector<DeclaredDim>()};
  for (int axis = 0; axis < shape.rank() && !shape.is_rankless(); ++axis) {
    DeclaredDim& dim = info.shape->emplace_back();
    if (!shape.is_dynamic() || shape.ranges()[axis].is_fixed()) dim.size = shape.lens()[axis];
  }
  return info;
}

Parameters declared_parameters(const std::vector<ValueInfo>& inputs) {
  Parameters parameters;
  for (const ValueInfo& input : inputs) parameters.emplace_back(input.name, declared_shape(input));
  return parameters;
}

std::vector<Output> declared_outputs(const std::vector<ValueInfo>& outputs) {
  std::vector<Output> result;
  for (const ValueInfo& info : outputs)
    result.push_back({info.name, declared_shape(info), sizes_of(info).has_value()});
  return result;
}

std::vector<Output> infer_outputs(const Model& model, const Parameters& parameters, const Names& wanted) {
  const auto lowered = [&](std::map<std::string, Extents> shapes) -> std::vector<ValueInfo> {
    return compile(model, {.target = "ref", .outputs = wanted, .input_shapes = std::move(shapes)}).outputs();
  };
  std::map<std::string, Extents> nominal_sizes;
  std::map<std::string, Extents> far_sizes;
  for (const ValueInfo& input : model.graph.inputs) {
    const Shape* shape = find_shape(parameters, input.name);
    if (shape == nullptr || sizes_of(input)) continue;
    nominal_sizes[input.name] = shape->lens();
    far_sizes[input.name] = other_sizes(*shape);
  }
  if (nominal_sizes.empty()) return declared_outputs(lowered({}));
  try {
    const std::vector<ValueInfo> nominal = lowered(nominal_sizes);
    const std::vector<ValueInfo> other = far_sizes == nominal_sizes ? nominal : lowered(far_sizes);
    std::vector<Output> outputs;
    for (std::size_t i = 0; i < nominal.size(); ++i) outputs.push_back(spanning(nominal[i], other[i]));
    return outputs;
  } catch (const ModelError&) {  // Those sizes do not suit the model.
  } catch (const OptionError&) {
  }
  return declared_outputs(lowered({}));
}

std::map<std::string, std::string> output_parameters(const Model& model) {
  std::map<std::string, const ModelNode*> producers;
  for (const ModelNode& node : model.graph.nodes) {
    for (const std::string& name : node.outputs) producers[name] = &node;
  }
  const auto producer = [&](const std::string& value) {
    const auto found = producers.find(value);
    return found != producers.end() ? found->second : nullptr;
  };
  std::map<std::string, std::string> names;
  std::set<std::string> buffered;
  for (std::size_t number = 0; number < model.graph.outputs.size(); ++number) {
    const std::string& output = model.graph.outputs[number].name;
    std::string value = output;
    const ModelNode* node = producer(value);
    for (; node != nullptr && node->op_type == "Identity" && !node->inputs.empty(); node = producer(value))
      value = node->inputs[0];
    if (node == nullptr || node->op_type == "Constant" || !buffered.insert(value).second) continue;
    names[output] =
        number < 10 ? fmt::format("main:#output_{}", number) : fmt::format("main:#output_:{:05}", number);
  }
  return names;
}

}  // namespace ingot::mgx
