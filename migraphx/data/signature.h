// The shapes that go into a model and come out of it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/shape.h"
#include "ingot/model.h"

namespace ingot::mgx {

using Names = std::vector<std::string>;

struct Output {
  std::string name;
  Shape shape;
  /// Whether its lengths follow from the parameters' lengths. Not if they depend on data.
  bool is_sized = false;
};

/// A value of unknown rank is given one free axis.
Shape declared_shape(const ValueInfo& info);
ValueInfo declaration(std::string name, const Shape& shape);
Parameters declared_parameters(const std::vector<ValueInfo>& inputs);
std::vector<Output> declared_outputs(const std::vector<ValueInfo>& outputs);

/// Of the `wanted` values, or else the outputs. It lowers the model, and for dynamic parameters does so at
/// two sizes to see which axes follow them.
std::vector<Output> infer_outputs(const Model& model, const Parameters& parameters, const Names& wanted = {});

/// By output, the parameter that gives its buffer. An input, a constant or a repeat has none.
std::map<std::string, std::string> output_parameters(const Model& model);

}  // namespace ingot::mgx
