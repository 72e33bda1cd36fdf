// A body's samples come from the float model: one program gives what its node reads, and the host then takes
// the branch, or steps the loop through a program of the body alone.
#include "quant/bodies/body.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ingot/model_builder.h"
#include "model/graph_order.h"
#include "quant/calibration.h"

namespace ingot::quant {
namespace {

constexpr std::int64_t most_iterations = 256;

bool has_layers(const ModelGraph& graph) {
  return std::ranges::any_of(graph.nodes, [](const ModelNode& node) {
    return is_any(node, {"Conv", "Gemm", "MatMul"}) ||
           std::ranges::any_of(nested_graphs(node),
                               [](const ModelGraph* nested) { return has_layers(*nested); });
  });
}

std::int64_t integer_of(const Datum& datum) { return std::get<Tensor>(datum).to_host().to_integers().at(0); }

/// Bodies declare the iteration and the condition with rank 0 or 1.
Tensor counter(const ValueInfo& declared, DType type, std::int64_t value) {
  return Tensor::from_integers(type, declared.shape && declared.shape->size() == 1 ? Extents{1} : Extents(),
                               {&value, 1});
}

class Sampler {
 public:
  Sampler(const Body& body, const Model& outer, const Job& job, const std::vector<Inputs>& samples)
      : body_(body), node_(*body.node), model_(as_model(body, outer)), job_(job), samples_(samples) {
    ModelBuilder builder(without_outputs(outer));
    std::set<std::string> read(node_.inputs.begin(), node_.inputs.end());
    for (std::size_t i = body.graph->inputs.size(); i < model_.graph.inputs.size(); ++i)
      read.insert(model_.graph.inputs[i].name);
    read.erase("");
    // A value may be an output of the state already.
    for (const std::string& name : read) builder.output(builder.node("Identity", {name}));
    read_.assign(read.begin(), read.end());
    outer_.emplace(job.compile, builder.build(), probing_options(outer, job));
  }

  std::optional<Inputs> next() {
    while (iteration_ >= iterations_) {
      if (sample_ == samples_.size()) return std::nullopt;
      start(samples_[sample_++]);
    }
    Inputs inputs;
    for (std::size_t i = 0; i < model_.graph.inputs.size(); ++i) {
      const ValueInfo& input = model_.graph.inputs[i];
      inputs[input.name] = i < body_.graph->inputs.size() ? own_input(i) : values_.at(input.name);
    }
    if (++iteration_ < iterations_) advance(inputs);
    return inputs;
  }

 private:
  bool is_loop() const { return node_.op_type == "Loop"; }
  std::size_t first_state() const { return is_loop() ? 2 : 0; }
  std::size_t end_of_state() const {
    return node_.inputs.size() -
           static_cast<std::size_t>(attribute_or<std::int64_t>(node_, "num_scan_inputs", 0));
  }

  void start(const Inputs& sample) {
    const Outputs outputs = outer_->run(sample);
    for (std::size_t i = 0; i < read_.size(); ++i) values_[read_[i]] = outputs[i].second;
    const auto integer = [&](int number, std::int64_t absent) {
      return input_of(node_, number).empty() ? absent : integer_of(values_.at(node_.inputs[number]));
    };
    iteration_ = 0;
    if (node_.op_type == "If") {
      iterations_ = (integer(0, 1) != 0) == (body_.attribute == "then_branch") ? 1 : 0;
      return;
    }
    state_.clear();
    for (std::size_t i = first_state(); i < end_of_state(); ++i)
      state_.push_back(values_.at(node_.inputs[i]));
    const std::int64_t trips = !is_loop()           ? rows(end_of_state()).shape()[0]
                               : integer(1, 1) != 0 ? integer(0, most_iterations)
                                                    : 0;
    iterations_ = std::min(trips, most_iterations);
  }

  /// One of a Scan's scanned inputs, with its rows along the first axis in the order of the iterations.
  Tensor rows(std::size_t input) const {
    const auto setting = [&](const char* name) {
      const auto list = attribute_or<std::vector<std::int64_t>>(node_, name, {});
      return list.empty() ? 0 : list.at(input - end_of_state());
    };
    const auto& whole = std::get<Tensor>(values_.at(node_.inputs.at(input)));
    Extents shape = whole.shape();
    Extents strides = whole.strides();
    const std::int64_t axis = (setting("scan_input_axes") + whole.rank()) % whole.rank();
    for (Extents* list : {&shape, &strides})
      std::rotate(list->begin(), list->begin() + axis, list->begin() + axis + 1);
    if (setting("scan_input_directions") == 0 || shape[0] == 0) return whole.strided(shape, strides);
    strides[0] = -strides[0];
    return whole.strided(shape, strides, (1 - shape[0]) * strides[0]);
  }

  Datum own_input(std::size_t number) const {
    if (number < first_state())
      return counter(body_.graph->inputs[number], number == 0 ? DType::i64 : DType::boolean,
                     number == 0 ? iteration_ : 1);
    if (number < end_of_state()) return state_[number - first_state()];
    const Tensor all = rows(number);
    return all.strided({all.shape().begin() + 1, all.shape().end()},
                       {all.strides().begin() + 1, all.strides().end()}, iteration_ * all.strides()[0]);
  }

  void advance(const Inputs& inputs) {
    if (!stepper_) {
      declare_inputs(model_, inputs);
      stepper_.emplace(job_.compile, model_, probing_options(model_, body_job(job_, job_.settings)));
    }
    const Outputs outputs = stepper_->run(inputs);
    const std::size_t first = is_loop() ? 1 : 0;
    if (is_loop() && integer_of(outputs[0].second) == 0) iterations_ = 0;
    for (std::size_t i = 0; i < state_.size(); ++i) state_[i] = outputs.at(first + i).second;
  }

  Body body_;
  const ModelNode& node_;
  Model model_;
  const Job& job_;
  const std::vector<Inputs>& samples_;
  /// What the node reads, in the order of the outputs of `outer_`.
  Names read_;
  std::optional<SampleRunner> outer_;
  std::optional<SampleRunner> stepper_;
  std::size_t sample_ = 0;
  Inputs values_;
  std::vector<Datum> state_;
  std::int64_t iteration_ = 0;
  std::int64_t iterations_ = 0;
};

}  // namespace

std::vector<Body> bodies_with_layers(const ModelGraph& graph) {
  std::vector<Body> bodies;
  for (const ModelNode& node : graph.nodes) {
    // Opset 8's Scan, with its batches, has one input more than its body.
    const auto suits = [&](const ModelGraph& body) {
      return is_any(node, {"If"}) ||
             (is_any(node, {"Loop", "Scan"}) && body.inputs.size() == node.inputs.size());
    };
    for (const auto& [name, attribute] : node.attributes) {
      const auto* body = std::get_if<std::shared_ptr<const ModelGraph>>(&attribute);
      if (body != nullptr && *body && suits(**body) && has_layers(**body))
        bodies.push_back({&node, name, body->get()});
    }
  }
  return bodies;
}

Model as_model(const Body& body, const Model& outer) {
  Model model = {*body.graph, outer.opsets, outer.source};
  for (ValueInfo& input : model.graph.inputs) input = {.name = input.name};
  for (const std::string& name : outer_names(*body.graph)) {
    if (const auto found = outer.graph.initializers.find(name); found != outer.graph.initializers.end()) {
      model.graph.initializers.insert(*found);
    } else {
      model.graph.inputs.push_back({.name = name});
    }
  }
  return model;
}

void declare_inputs(Model& model, const Inputs& sample) {
  for (ValueInfo& input : model.graph.inputs) {
    const Datum& datum = sample.at(input.name);
    if (const auto* tensor = std::get_if<Tensor>(&datum)) input.dtype = tensor->dtype();
    input.is_sequence = std::holds_alternative<std::vector<Tensor>>(datum);
    input.is_optional = std::holds_alternative<std::monostate>(datum);
  }
}

Job body_job(const Job& outer, const Quantization& settings) {
  Options options = outer.options;
  options.io_types.clear();
  options.outputs.clear();
  options.state.clear();
  options.input_shapes.clear();
  options.symbol_sizes.clear();
  return {std::move(options),      settings,     outer.compile,   {},
          outer.has_fp8_attention, outer.device, outer.has_budget};
}

std::function<std::optional<Inputs>()> samples_of(const Body& body, const Model& outer, const Job& job,
                                                  const std::vector<Inputs>& samples) {
  return [sampler = std::make_shared<Sampler>(body, outer, job, samples)] { return sampler->next(); };
}

}  // namespace ingot::quant
