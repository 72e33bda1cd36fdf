#pragma once

#include "ingot/program.h"

namespace ingot::testing {

using Doubles = std::vector<double>;

inline Tensor row(const Doubles& values, DType dtype = DType::f32) {
  return Tensor::from_doubles(dtype, {std::ssize(values)}, values);
}
inline Tensor scalar(double value, DType dtype = DType::i64) { return row({value}, dtype).reshaped({}); }
inline ValueInfo vector_input(std::string name, DType dtype = DType::f32) {
  return {std::move(name), dtype, {{DeclaredDim()}}};
}
inline ValueInfo scalar_input(std::string name, DType dtype = DType::i64) {
  return {std::move(name), dtype, std::vector<DeclaredDim>()};
}
inline ModelNode node(std::string op_type, std::vector<std::string> inputs, const std::string& output) {
  return {output, "", std::move(op_type), std::move(inputs), {output}};
}

inline ModelGraph graph_of(std::vector<ValueInfo> inputs, const std::vector<std::string>& outputs,
                           std::vector<ModelNode> nodes) {
  ModelGraph graph = {"graph", std::move(inputs), {}, std::move(nodes)};
  for (const std::string& name : outputs) graph.outputs.push_back({name});
  return graph;
}

inline Model model_of(std::vector<ValueInfo> inputs, const std::vector<std::string>& outputs,
                      std::vector<ModelNode> nodes) {
  return {graph_of(std::move(inputs), outputs, std::move(nodes)), {{"", 18}}, "test"};
}

inline const Tensor& output(const Outputs& outputs, int number = 0) {
  return std::get<Tensor>(outputs.at(number).second);
}

}  // namespace ingot::testing
