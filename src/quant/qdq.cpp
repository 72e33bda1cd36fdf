// Writes a plan in ONNX's QDQ form: a QuantizeLinear and a DequantizeLinear on each rounded activation, and a
// DequantizeLinear on each rounded weight, around operators that stay float. Any ONNX runtime can run that,
// and the optimiser turns it into 8-bit GEMMs and convolutions. Placement decides the speed: pairs go on both
// sides of data movement, so that it moves 8 bits, and all readers of a value share one pair where they can,
// so that its float form is never stored.
#include "quant/qdq.h"

#include <algorithm>

#include "ingot/model_builder.h"
#include "quant/folding.h"

namespace ingot::quant {
namespace {

/// The first opsets with a scale for each channel, and with fp8 and 16-bit scales.
constexpr int per_channel_opset = 13;
constexpr int fp8_opset = 19;

int opset_for(const QdqPlan& plan) {
  for (const auto& [node, layer] : plan.layers) {
    if (layer.real != DType::f32 || is_float(layer.inputs[0].stored)) return fp8_opset;
  }
  return per_channel_opset;
}

/// A constant with one element for each output channel, along its last axis.
const Tensor* bias_of(const ModelGraph& graph, const std::string& name, const Layer& layer) {
  const Tensor* bias = float_constant(graph, name);
  const std::int64_t outputs = layer.weights.outputs();
  return bias != nullptr && bias->elements() == outputs && bias->shape().back() == outputs ? bias : nullptr;
}

/// Every value of the source keeps its name and its float meaning. The rounded ones are added beside them,
/// readers choose between the two, and whatever is left unread is dropped at the end.
class Writer {
 public:
  Writer(const ModelGraph& source, const Model& model, const Links& links, const QdqPlan& plan)
      : source_(source),
        constants_(model.graph),
        links_(links),
        plan_(plan),
        builder_(model, opset_for(plan)) {}

  Model run(const Names& exposed) {
    builder_.take_nodes();
    for (const auto& [node, layer] : plan_.layers) {
      for (int i = 0; layer.layer->attention && i < 3; ++i)
        rounded_edges_[layer.layer->attention->sources[i]] = {layer.inputs[i], layer.real};
    }
    for (const ModelNode& node : source_.nodes) {
      if (const auto layer = plan_.layers.find(&node);
          layer != plan_.layers.end() && !layer->second.layer->attention) {
        write_or_postpone(node, layer->second);
      } else if (plan_.families.movers.contains(&node)) {
        builder_.append(node);
        write_rounded_mover(node);
      } else {
        write_other(node);
      }
    }
    Model model = builder_.build();
    prune(model.graph, exposed);
    fold_into_layer_norms(model, exposed);
    return model;
  }

 private:
  std::string constant(const std::string& hint, DType type, Extents shape,
                       const std::vector<double>& values) {
    return builder_.constant(Tensor::from_doubles(type, std::move(shape), values), hint);
  }

  std::string round_trip(const std::string& value, const std::string& hint, const Encoding& encoding,
                         DType real) {
    const std::string scale = constant(hint + "_scale", real, {}, {encoding.scale});
    const std::string zero =
        constant(hint + "_zero", encoding.stored, {}, {static_cast<double>(encoding.zero)});
    const std::string codes = builder_.node("QuantizeLinear", {value, scale, zero}, {}, hint + "_quantized");
    return builder_.node("DequantizeLinear", {codes, scale, zero}, {}, hint + "_dequantized");
  }

  /// A member of a family, rounded as the family is. `unrounded` is what to round, if it is the first use.
  const std::string& member(const std::string& value, const std::string& unrounded) {
    std::string& name = members_[value];
    const FamilyEncoding& family = plan_.encodings.at(plan_.families.family_of.at(value));
    if (name.empty()) name = round_trip(unrounded, value, family.encoding, family.real);
    return name;
  }
  const std::string& member(const std::string& value) { return member(value, value); }

  /// Whether readers other than layers take the rounded value, so that the float one need not be stored.
  bool is_stored_rounded(const std::string& value) const {
    if (!plan_.families.family_of.contains(value) || links_.producer(value) == nullptr) return false;
    const auto& readers = links_.readers(value);
    const auto is_spared = [&](const ModelNode* reader) { return plan_.spared.contains(reader); };
    return !links_.is_exposed(value) && std::none_of(readers.begin(), readers.end(), is_spared);
  }

  void write_rounded_mover(const ModelNode& node) {
    ModelNode twin = node;
    twin.name = builder_.fresh(label_of(node) + "_rounded");
    for (int i = 0; i < moved_inputs(node); ++i) twin.inputs[i] = member(node.inputs[i]);
    for (std::string& output : twin.outputs) output = builder_.fresh(output + "_moved");
    builder_.append(twin);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (plan_.families.family_of.contains(node.outputs[i])) member(node.outputs[i], twin.outputs[i]);
    }
  }

  /// Of two convolutions that are added, the one that is not rounded comes last, so that it does the adding.
  void write_or_postpone(const ModelNode& node, const QuantizedLayer& layer) {
    const ModelNode* sum = links_.only_reader(node.outputs[0]);
    const auto is_rounded = [&](const std::string& value) { return is_stored_rounded(value); };
    if (layer.layer->kind == Layer::Kind::convolution && sum != nullptr && is_any(*sum, {"Add"}) &&
        !is_rounded(node.outputs[0]) && std::any_of(sum->inputs.begin(), sum->inputs.end(), is_rounded)) {
      postponed_[sum] = &node;
    } else {
      write_layer(node, layer);
    }
  }

  void write_other(const ModelNode& original) {
    ModelNode node = original;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      std::string& input = node.inputs[i];
      if (const auto edge = rounded_edges_.find({&original, i}); edge != rounded_edges_.end()) {
        std::string& rounded = attended_[input];
        if (rounded.empty()) rounded = round_trip(input, input, edge->second.encoding, edge->second.real);
        input = rounded;
      } else if (is_stored_rounded(input)) {
        input = member(input);
      }
    }
    if (const auto term = postponed_.find(&original); term != postponed_.end())
      write_layer(*term->second, plan_.layers.at(term->second));
    if (const auto bias = new_biases_.find(&original); bias != new_biases_.end())
      node.inputs[bias->second.first] = bias->second.second;
    builder_.append(std::move(node));
  }

  std::string projection_input(const std::string& value, const QuantizedLayer& layer) {
    std::string& name = projected_[value];
    if (!name.empty()) return name;
    const Smoothing& smoothing = *layer.smoothing;
    const Extents shape = {layer.layer->weights.channels()};
    std::string x = value;
    if (!smoothing.shifts.empty()) {
      std::vector<double> offsets;
      for (const float shift : smoothing.shifts) offsets.push_back(-shift);
      x = builder_.node("Add", {x, constant(value + "_offsets", layer.real, shape, offsets)}, {},
                        value + "_centered");
    }
    if (!smoothing.factors.empty()) {
      std::vector<double> gains;
      for (const float factor : smoothing.factors) gains.push_back(1 / factor);
      x = builder_.node("Mul", {x, constant(value + "_gains", layer.real, shape, gains)}, {},
                        value + "_smoothed");
    }
    return name = round_trip(x, value, layer.inputs[0], layer.real);
  }

  std::string dequantized_weights(const std::string& hint, const QuantizedLayer& layer) {
    const QuantizedWeights& weights = *layer.weights;
    const Extents shape = {std::ssize(weights.scales)};
    return builder_.node(
        "DequantizeLinear",
        {builder_.constant(weights.codes, hint + "_quantized"),
         constant(hint + "_scales", layer.real, shape, {weights.scales.begin(), weights.scales.end()}),
         builder_.constant(Tensor::zeros(weights.codes.dtype(), shape), hint + "_zeros")},
        {{"axis", layer.layer->weights.axis}}, hint + "_dequantized");
  }

  /// `gain` times the layer's corrections, added to `bias` if there is one.
  std::string corrected(const Tensor* bias, const QuantizedLayer& layer, double gain = 1) {
    const std::vector<double>& corrections = layer.weights->corrections;
    std::vector<double> values =
        bias != nullptr ? bias->to_doubles() : std::vector<double>(corrections.size());
    for (std::size_t n = 0; n < values.size(); ++n) values[n] += gain * corrections[n];
    return constant(label_of(*layer.layer->node) + "_bias", layer.real,
                    bias != nullptr ? bias->shape() : Extents{std::ssize(values)}, values);
  }

  /// A MatMul's bias is in the Add that follows it, or else in a new one.
  void write_corrected_matmul(ModelNode node, const QuantizedLayer& layer) {
    const std::string result = node.outputs[0];
    const ModelNode* reader = links_.only_reader(result);
    if (reader != nullptr && is_any(*reader, {"Add"}) && reader->inputs.size() == 2) {
      const int side = reader->inputs[0] == result ? 1 : 0;
      if (const Tensor* bias = bias_of(constants_, reader->inputs[side], *layer.layer)) {
        new_biases_[reader] = {side, corrected(bias, layer)};
        builder_.append(std::move(node));
        return;
      }
    }
    node.outputs[0] = builder_.fresh(result + "_uncorrected");
    builder_.append(node);
    builder_.node_into({result}, "Add", {node.outputs[0], corrected(nullptr, layer)}, {},
                       builder_.fresh(node.name + "_correction"));
  }

  void write_layer(ModelNode node, const QuantizedLayer& layer) {
    node.name = node.name.empty() ? builder_.fresh(label_of(node)) : node.name;
    if (layer.layer->kind == Layer::Kind::product) {
      for (int i = 0; i < 2; ++i)
        node.inputs[i] = round_trip(node.inputs[i], node.inputs[i], layer.inputs[i], layer.real);
      return builder_.append(std::move(node));
    }
    const bool is_convolution = layer.layer->kind == Layer::Kind::convolution;
    node.inputs[0] = is_convolution ? member(node.inputs[0]) : projection_input(node.inputs[0], layer);
    node.inputs[1] = dequantized_weights(node.inputs[1], layer);
    if (!layer.weights->corrections.empty() && has_adjustable_bias(constants_, *layer.layer)) {
      if (node.op_type == "MatMul") return write_corrected_matmul(std::move(node), layer);
      node.inputs.resize(3);
      node.inputs[2] = corrected(bias_of(constants_, node.inputs[2], *layer.layer), layer,
                                 attribute_or(node, "alpha", 1.0F) / attribute_or(node, "beta", 1.0F));
    }
    builder_.append(std::move(node));
  }

  const ModelGraph& source_;
  const ModelGraph& constants_;
  const Links& links_;
  const QdqPlan& plan_;
  ModelBuilder builder_;
  /// The rounded form of each value, for convolutions, for projections and for attention.
  std::map<std::string, std::string> members_;
  std::map<std::string, std::string> projected_;
  std::map<std::string, std::string> attended_;
  std::map<Edge, FamilyEncoding> rounded_edges_;
  /// For an Add, the convolution that is written just before it.
  std::map<const ModelNode*, const ModelNode*> postponed_;
  /// For an Add, which input changes, and to what.
  std::map<const ModelNode*, std::pair<int, std::string>> new_biases_;
};

}  // namespace

bool has_adjustable_bias(const ModelGraph& graph, const Layer& layer) {
  const std::string bias = input_of(*layer.node, 2);
  return attribute_or(*layer.node, "beta", 1.0F) != 0 &&
         (bias.empty() || bias_of(graph, bias, layer) != nullptr);
}

Model insert_qdq(const ModelGraph& source, const Model& model, const Links& links, const QdqPlan& plan,
                 const Names& exposed) {
  return Writer(source, model, links, plan).run(exposed);
}

}  // namespace ingot::quant
