#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "quant/job.h"

namespace ingot::quant {

/// A graph of an If, a Loop or a Scan in the outermost graph of a model.
struct Body {
  const ModelNode* node = nullptr;
  std::string attribute;
  const ModelGraph* graph = nullptr;
};

/// Those that have a convolution or a matrix product, at any depth.
std::vector<Body> bodies_with_layers(const ModelGraph& graph);

/// The body as a model of its own. What it reads from outside is an initializer if it is one there, and
/// otherwise an input after its own. No input has a type or a shape.
Model as_model(const Body& body, const Model& outer);

/// Gives those inputs the types that they have in a sample.
void declare_inputs(Model& model, const Inputs& sample);

/// The job without the options that name the outer model's values. It exposes nothing yet.
Job body_job(const Job& outer, const Quantization& settings);

/// Gives the inputs of `as_model` for each time that the body runs on the outer model's samples, and then
/// nothing. Of a long loop it gives only the first iterations. The arguments must outlive the result.
std::function<std::optional<Inputs>()> samples_of(const Body& body, const Model& outer, const Job& job,
                                                  const std::vector<Inputs>& samples);

}  // namespace ingot::quant
