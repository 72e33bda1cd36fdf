#include "calibration_table.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <sstream>

#include "base/check.h"
#include "base/files.h"
#include "base/log.h"
#include "model/graph_order.h"
#include "quant/encoding.h"
#include "quant/layers.h"
#include "quant/scheme.h"

namespace ingot::ort {
namespace {

constexpr double largest_int8 = 127;

/// The one FlatBuffers schema that is needed: a table of a vector of tables of two strings.
class FlatTable {
 public:
  explicit FlatTable(std::string_view bytes) : bytes_(bytes) {}

  Ranges read() const {
    Ranges ranges;
    const std::size_t list = field(follow(0), 0);
    for (std::size_t i = 0; i < at<std::uint32_t>(list); ++i) {
      const std::size_t pair = follow(list + 4 + 4 * i);
      ranges[string(field(pair, 0))] = std::stod(string(field(pair, 1)));
    }
    return ranges;
  }

 private:
  std::string_view part(std::size_t start, std::size_t size) const {
    if (start > bytes_.size() || size > bytes_.size() - start) throw std::out_of_range("an offset");
    return bytes_.substr(start, size);
  }
  template <class T>
  T at(std::size_t place) const {
    T value;
    std::memcpy(&value, part(place, sizeof value).data(), sizeof value);
    return value;
  }
  std::size_t follow(std::size_t place) const { return place + at<std::uint32_t>(place); }
  std::size_t field(std::size_t table, std::size_t number) const {
    return follow(table + at<std::uint16_t>(table - at<std::int32_t>(table) + 4 + 2 * number));
  }
  std::string string(std::size_t place) const {
    return std::string(part(place + 4, at<std::uint32_t>(place)));
  }

  std::string_view bytes_;
};

/// After a header, each line is a name, a colon and the bits of a float32 scale in hexadecimal.
Ranges read_tensorrt_table(std::string contents) {
  std::ranges::replace(contents, '\r', '\n');
  Ranges ranges;
  std::istringstream lines(contents);
  std::string line;
  for (std::getline(lines, line); std::getline(lines, line);) {
    if (line.find_first_not_of(' ') == line.npos) continue;
    const std::size_t colon = line.rfind(':');
    if (colon == line.npos) throw std::invalid_argument("a line");
    const auto bits = static_cast<std::uint32_t>(std::stoul(line.substr(colon + 1), nullptr, 16));
    ranges[line.substr(0, colon)] = largest_int8 * std::bit_cast<float>(bits);
  }
  return ranges;
}

class Quantizer {
 public:
  Quantizer(ModelGraph& graph, bool is_fp8) : editor_(graph, opset), is_fp8_(is_fp8) {}

  std::string activation(const std::string& name, double range, DType real) {
    if (!rounded_.contains(name)) {
      const double step = quant::storable_scale(range / (is_fp8_ ? quant::largest_fp8 : largest_int8), real);
      const std::string scale = editor_.constant(name + "_scale", Tensor::from_doubles(real, {}, {&step, 1}));
      const std::string zero =
          editor_.constant(name + "_zero", Tensor::zeros(is_fp8_ ? DType::f8e4m3fn : DType::i8, {}));
      const std::string codes = editor_.add(name, "QuantizeLinear", {name, scale, zero});
      rounded_[name] = editor_.add(name, "DequantizeLinear", {codes, scale, zero});
    }
    return rounded_[name];
  }

  std::string weights(const std::string& name, const quant::Weights& source) {
    quant::Statistics unknown;
    unknown.channels.resize(source.channels());
    const quant::QuantizedWeights rounded = quant::quantize_weights(source, unknown, {}, {.is_fp8 = is_fp8_});
    const std::vector<double> steps(rounded.scales.begin(), rounded.scales.end());
    const Tensor scales = Tensor::from_doubles(source.values.dtype(), {source.outputs()}, steps);
    return editor_.add(name, "DequantizeLinear",
                       {editor_.constant(name, rounded.codes), editor_.constant(name + "_scale", scales)},
                       {{"axis", std::int64_t{source.axis}}});
  }

 private:
  /// The first with fp8.
  static constexpr int opset = 19;

  quant::Editor editor_;
  bool is_fp8_;
  std::map<std::string, std::string> rounded_;
};

}  // namespace

Ranges read_calibration_table(const std::filesystem::path& file) {
  const std::string contents = read_file(file);
  try {
    return contents.starts_with("TRT-") ? read_tensorrt_table(contents) : FlatTable(contents).read();
  } catch (const std::logic_error&) {
    fail<OptionError>(
        "'{}' is damaged, or is neither ONNX Runtime's calibration.flatbuffers nor TensorRT's table", file);
  }
}

void quantize_from_ranges(Model& model, Options& options, const Ranges& ranges) {
  const ModelGraph source = model.graph;
  const Quantization defaults;
  const quant::Job job = {options, defaults};
  Quantizer quantizer(model.graph, options.precision == Precision::fp8);
  std::vector<std::string> unranged;
  for (const quant::Layer& layer : quant::find_layers(source, quant::Links(source, {}), job)) {
    if (!layer.exemption.empty()) continue;
    const quant::Names& inputs = layer.node->inputs;
    const auto range = ranges.find(inputs[0]);
    if (layer.kind == quant::Layer::Kind::product || range == ranges.end() || !std::isnormal(range->second) ||
        range->second < 0) {
      unranged.push_back(label_of(*layer.node));
      options.keep_float.push_back(quant::literal_pattern(unranged.back()));
      continue;
    }
    const std::string activation =
        quantizer.activation(inputs[0], range->second, layer.weights.values.dtype());
    const std::string weights = quantizer.weights(inputs[1], layer.weights);
    ModelNode& node = model.graph.nodes[layer.node - source.nodes.data()];
    node.inputs[0] = activation;
    node.inputs[1] = weights;
  }
  sort_nodes(model.graph);
  quant::Names outputs;
  for (const ValueInfo& output : model.graph.outputs) outputs.push_back(output.name);
  quant::prune(model.graph, outputs);
  if (!unranged.empty()) {
    log_at(LogLevel::warning,
           "{} layers, such as '{}', stay in float: they lack weights, or a range for their input",
           unranged.size(), unranged[0]);
  }
}

}  // namespace ingot::ort
