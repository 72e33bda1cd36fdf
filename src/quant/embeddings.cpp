// Beside 4 or 8 bits, a GPU looks embeddings up in float16, and would want their other bits only if an
// overflow widened the lookup. Those bits are far below the layers' own error, yet can be a third of a saved
// program. So they go before the first plan, and a Program and its saved copy have the same table whatever
// happens later.
#include "quant/embeddings.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "base/elements.h"
#include "base/parallel.h"
#include "opt/rewrite.h"
#include "quant/links.h"
#include "weights/spool.h"

namespace ingot::quant {
namespace {

constexpr std::int64_t fewest_columns = 32;

/// Whether the node sums over many features, so that their rounding errors average out.
bool absorbs_error(const ModelNode& node) {
  return is_any(node, {"MatMul", "Gemm", "Conv", "LSTM", "GRU", "RNN", "ReduceMean", "QuantizeLinear",
                       "DynamicQuantizeLinear"}) ||
         node.op_type == "MatMulNBits" || node.op_type.ends_with("LayerNormalization") ||
         node.op_type == "RMSNormalization";
}

bool is_bag(const ModelNode& node) {
  return node.domain == "ingot" && node.op_type == "EmbeddingBag" && !node.outputs.empty();
}

bool looks_up_rows(const ModelNode& node, const std::string& table) {
  if (is_bag(node)) return input_of(node, 0) == table;
  return is_any(node, {"Gather"}) && attribute_or<std::int64_t>(node, "axis", 0) == 0;
}

/// Whether the node passes on a relative error in `value` without magnifying it much.
bool passes_error(const ModelNode& node, const std::string& value, const Links& links) {
  if (is_any(node, {"Cast"}))
    return attribute_or<std::int64_t>(node, "to", 0) == static_cast<int>(DType::f32);
  if (is_any(node, {"Div", "Pow"}) && input_of(node, 1) == value) return false;
  if (is_any(node, {"Pow"}))
    return std::ranges::all_of(links.readers(node.outputs.at(0)),
                               [](auto* reader) { return absorbs_error(*reader); });
  return is_bag(node) ||
         is_any(node, {"Gather", "ReduceSum", "Add", "Sub", "Mul", "Div", "Identity", "Dropout", "Reshape",
                       "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Concat"});
}

/// Whether only lookups read the table, and its rows meet nothing but plain arithmetic on the way to layers.
bool is_embedding(const std::string& table, const Links& links, const Options& options) {
  bool reaches_layer = false;
  std::set<const ModelNode*> seen;
  for (std::vector<std::string> values = {table}; !values.empty();) {
    const std::string value = std::move(values.back());
    values.pop_back();
    for (const ModelNode* reader : links.readers(value)) {
      if (is_any(*reader, {"Shape"})) continue;
      if (value == table && !looks_up_rows(*reader, table)) return false;
      if (absorbs_error(*reader)) {
        reaches_layer = true;
        continue;
      }
      const auto label = std::make_shared<const std::string>(label_of(*reader));
      if (!passes_error(*reader, value, links) || opt::matches_any(options.keep_float, label)) return false;
      if (seen.insert(reader).second) values.push_back(reader->outputs.at(0));
    }
  }
  return reaches_layer && !links.is_exposed(table);
}

/// Undefined unless the largest magnitude of each row is zero, or well within float16's normal range.
Tensor rounded_rows(const Tensor& table) {
  const Tensor source = leased(table).to_host().dense();
  const Tensor rounded = Tensor::empty(DType::f32, source.shape());
  const std::int64_t width = source.shape()[1];
  std::atomic<bool> fits = true;
  parallel_for(source.shape()[0], 256, [&](std::int64_t begin, std::int64_t end) {
    std::vector<std::uint16_t> halves(width);
    for (std::int64_t row = begin; row < end && fits; ++row) {
      const float* values = source.data_as<float>() + row * width;
      float largest = 0;
      for (std::int64_t i = 0; i < width; ++i) largest = std::max(largest, std::abs(values[i]));
      if (largest > 0x1p15F || (largest > 0 && largest < 0x1p-14F)) fits = false;
      convert_elements(DType::f32, values, DType::f16, halves.data(), width);
      convert_elements(DType::f16, halves.data(), DType::f32, rounded.data_as<float>() + row * width, width);
    }
  });
  return fits ? rounded : Tensor();
}

}  // namespace

void round_embeddings(Model& model, const Options& options) {
  const Links links(model.graph, exposed_values(model.graph, options));
  for (auto& [name, table] : model.graph.initializers) {
    if (!table.defined() || table.dtype() != DType::f32 || table.rank() != 2 ||
        table.shape()[1] < fewest_columns || options.state.contains(name) ||
        !is_embedding(name, links, options))
      continue;
    if (Tensor rounded = rounded_rows(table); rounded.defined()) table = std::move(rounded);
  }
}

}  // namespace ingot::quant
