#pragma once

#include <map>
#include <string>
#include <vector>

#include "ingot/model.h"
#include "ingot/options.h"

/// What can be said of a model without compiling it.
namespace ingot {

class Program;

/// Every operator that Ingot compiles, as "Op" or "domain.Op", sorted.
std::vector<std::string> supported_operators();
/// The node's operator, in that form.
std::string operator_name(const ModelNode& node);

/// The inputs and outputs that a program would declare, with the types and sizes that the options fix.
/// Throws an OptionError for a name or a shape that the model does not have. Neither lists the state.
std::vector<ValueInfo> inputs_of(const Model& model, const Options& options);
std::vector<ValueInfo> outputs_of(const Model& model, const Options& options);

/// `options.state`, with the state that the model's own `ingot.Assign` nodes name.
std::map<std::string, std::string> state_of(const Model& model, const Options& options);
/// The types of that state, in the same order.
std::vector<ValueInfo> state_inputs_of(const Model& model, const Options& options);
std::vector<ValueInfo> state_inputs_of(const Program& program);

/// "float32[batch, 3, ?]"
std::string type_text(const ValueInfo& value);

}  // namespace ingot
