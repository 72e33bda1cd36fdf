#include "ingot/inspect.h"

#include "lower/operators.h"
#include "runtime/interface.h"

namespace ingot {

std::string operator_name(const ModelNode& node) { return lowering::qualified_name(node); }

std::vector<ValueInfo> inputs_of(const Model& model, const Options& options) {
  return runtime::declared_inputs(model, options);
}

std::vector<ValueInfo> outputs_of(const Model& model, const Options& options) {
  return runtime::declared_outputs(model, options);
}

std::string type_text(const ValueInfo& value) { return runtime::describe_type(value); }

}  // namespace ingot
