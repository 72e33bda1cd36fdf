// Reads ONNX Runtime's graphs as Ingot's.
#pragma once

#include <set>

#include "api.h"
#include "ingot/model.h"
#include "overrides.h"

namespace ingot::ort {

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph);
/// Those that are present. Inputs include the values that the node's nested graphs read.
std::vector<const OrtValueInfo*> values_read(const OrtNode* node);
std::vector<const OrtValueInfo*> values_made(const OrtNode* node);
std::vector<std::pair<std::string, const OrtGraph*>> graphs_within(const OrtNode* node);
/// By name, those that the graph's nodes read, whether it or a graph around it holds them.
std::map<std::string, const OrtValueInfo*> constants_read(const OrtGraph* graph);
/// The names of the weights that the graph holds, and those that the graphs nested in it do.
std::set<std::string> weights_within(const OrtGraph* graph);

std::string name_of(const OrtValueInfo* value);
bool is_constant(const OrtValueInfo* value);
ValueInfo describe(const OrtValueInfo* value);

/// A tensor over the value's memory, which it does not keep alive. `device` is null for the host's memory.
Tensor view_of(const OrtValue* value, const std::shared_ptr<Device>& device);
/// A tensor of the value's type and shape, with a copy of `data`, which holds its bytes on the host.
Tensor copy_of(const OrtValue* value, const void* data);

ModelNode read_node(const OrtNode* node);

/// A model of these nodes of the graph, with copies of their fixed weights. Its inputs are the other values
/// that they read, and it has no outputs yet.
Model read_model(const OrtGraph* graph, const std::vector<const OrtNode*>& nodes, const Overrides& overrides);

}  // namespace ingot::ort
