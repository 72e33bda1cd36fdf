#include "lower/operators.h"

namespace ingot::lowering {

void OperatorTable::add(const char* name, Lowering lowering) {
  INGOT_CHECK(entries_.emplace(name, lowering).second);
}

const OperatorTable& operator_table() {
  static const OperatorTable table = [] {
    OperatorTable all;
    add_activations(all);
    add_arithmetic(all);
    add_attention(all);
    add_block_quantization(all);
    add_checks(all);
    add_control_flow(all);
    add_convolution(all);
    add_creation(all);
    add_detections(all);
    add_einsum(all);
    add_experts(all);
    add_gguf(all);
    add_indexing(all);
    add_linalg(all);
    add_matrix(all);
    add_microsoft_attention(all);
    add_n_grams(all);
    add_normalization(all);
    add_packing(all);
    add_paged_attention(all);
    add_pooling(all);
    add_quantization(all);
    add_recurrent(all);
    add_reductions(all);
    add_resize(all);
    add_sampling(all);
    add_selection(all);
    add_sequences(all);
    add_shapes(all);
    add_signal(all);
    add_slicing(all);
    return all;
  }();
  return table;
}

std::string qualified_name(const ModelNode& node) {
  // TensorRT ignores the domain, so exporters give its operators any or none.
  if (node.op_type.starts_with("TRT_") || node.op_type.ends_with("_TRT")) return "trt." + node.op_type;
  return node.domain.empty() ? node.op_type : node.domain + "." + node.op_type;
}

const char* reason_for_refusing(const ModelNode& node) {
  if (node.domain.ends_with(".training")) return "Ingot does not train";
  if (node.domain == "ai.onnx.ml") return "Ingot has no classical machine-learning operators";
  if (node.domain == "com.microsoft.nchwc") {
    return "its weights are laid out for one processor, which the file does not name: have ONNX Runtime save "
           "the model at the level ORT_ENABLE_EXTENDED";
  }
  if (!node.domain.empty()) return nullptr;
  if (node.op_type == "ImageDecoder") return "Ingot does not decode images";
  const bool is_text = node.op_type.starts_with("String") || node.op_type == "RegexFullMatch";
  return is_text ? "Ingot has no string operators" : nullptr;
}

}  // namespace ingot::lowering
