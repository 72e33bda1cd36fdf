#include <algorithm>

#include "base/check.h"
#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/matmul.h"

namespace ingot {
namespace {

std::string window_text(const std::vector<WindowAxis>& window) {
  std::vector<std::string> axes;
  for (const WindowAxis& axis : window) {
    axes.push_back(
        text("size {} stride {} dilation {} pad {}", axis.size, axis.stride, axis.dilation, axis.pad));
  }
  return join(axes, "; ");
}

/// The attributes that the result types do not already show.
std::string attributes_of(const Op& op) {
  constexpr std::int64_t most_elements_shown = 8;
  return std::visit(
      Overloaded{
          [](const op::Input& o) { return text("{}", o.index); },
          [](const op::Constant& o) {
            return o.value.elements() <= most_elements_shown ? join(o.value.to_doubles()) : "";
          },
          [](const op::Sizes& o) { return join(o.values); },
          [](const op::Random& o) { return text("seed {}", o.seed); },
          [](const op::Cast& o) { return std::string(o.saturate ? "saturate" : ""); },
          [](const op::Quantize& o) { return std::string(o.saturate ? "saturate" : ""); },
          [](const op::CheckIndex& o) { return text("{}", o.limit); },
          [](const op::Watch& o) { return text("{}{}", o.limit, o.nan_counts ? " or NaN" : ""); },
          [](const op::Transpose& o) { return join(o.permutation); },
          [](const op::Slice& o) { return text("starts {} steps {}", o.starts, o.steps); },
          [](const op::Concat& o) { return text("axis {}", o.axis); },
          [](const op::Pad& o) { return text("before {} after {}", o.before, o.after); },
          [](const op::Gather& o) { return text("axis {}", o.axis); },
          [](const op::Scatter& o) { return o.combine ? to_string(*o.combine) : ""; },
          [](const op::Reduce& o) { return text("{} {}", o.combine, o.axes); },
          [](const op::Scan& o) { return to_string(o.combine); },
          [](const op::Sort& o) { return std::string(o.descending ? "descending" : ""); },
          [](const op::Pool& o) { return text("{}; {}", o.combine, window_text(o.window)); },
          [](const op::MatMul& o) { return o.encoding ? to_string(*o.encoding) : ""; },
          [](const op::GroupedMatMul& o) { return o.encoding ? to_string(*o.encoding) : ""; },
          [](const op::Conv& o) {
            return text("{}groups {}; {}", o.transposed ? "transposed; " : "", o.groups,
                        window_text(o.window));
          },
          [](const op::Softmax& o) { return text("axis {}{}", o.axis, o.log ? " log" : ""); },
          [](const op::Normalize& o) {
            return text("{} epsilon {}{}", o.axes, o.epsilon, o.centered ? " centered" : "");
          },
          [](const op::Attention& o) { return attention_text(o); },
          [](const op::PagedAttention& o) {
            return text("scale {}{}{}", o.scale,
                        o.sliding_window != 0 ? text(" window {}", o.sliding_window) : "",
                        o.softcap != 0 ? text(" softcap {}", o.softcap) : "");
          },
          [](const op::Recurrent& o) {
            constexpr const char* cells[] = {"lstm", "gru", "tanh", "relu"};
            return text("{}{}", cells[static_cast<int>(o.cell)], o.is_reversed ? " reversed" : "");
          },
          [](const op::EmbeddingBag& o) {
            constexpr const char* modes[] = {"sum", "mean", "max"};
            constexpr const char* offsets[] = {"", " starts", " bounds"};
            return text("{}{}{}{}", modes[static_cast<int>(o.mode)], offsets[static_cast<int>(o.offsets)],
                        o.wraps ? " wraps" : "", o.padding >= 0 ? text(" padding {}", o.padding) : "");
          },
          [](const op::Cholesky& o) { return std::string(o.upper ? "upper" : ""); },
          [](const op::CholeskyInverse& o) { return std::string(o.upper ? "upper" : ""); },
          [](const op::TriangularSolve& o) {
            return text("{}{}", o.upper ? "upper" : "lower", o.unit_diagonal ? " unit" : "");
          },
          [](const op::Loop& o) { return text("state {}", o.state_count); },
          [](const op::ReadSizes& o) { return text("from symbol {}", o.first_symbol); },
          [](const auto&) { return std::string(); },
      },
      op);
}

void append_graph(std::string& out, const Graph& graph, const std::string& indent) {
  for (const auto& node : graph.nodes()) {
    std::string origin = *node->origin;
    std::ranges::replace(origin, '\n', ' ');
    out += text("{}%{}: {} = {}({}){}{}\n", indent, node->id, join(node->types), node->op, join(node->inputs),
                origin.empty() ? "" : "  # ", origin);
    for (const Graph* subgraph : subgraphs(node->op)) append_graph(out, *subgraph, indent + "    ");
  }
  out += text("{}return {}\n", indent, join(graph.outputs()));
}

}  // namespace

std::string name_of(const Op& op) {
  constexpr const char* names[] = {"input",
                                   "constant",
                                   "sizes",
                                   "iota",
                                   "random",
                                   "",
                                   "cast",
                                   "bitcast",
                                   "quantize",
                                   "dequantize",
                                   "check_index",
                                   "watch",
                                   "reshape",
                                   "transpose",
                                   "broadcast",
                                   "slice",
                                   "concat",
                                   "pad",
                                   "gather",
                                   "scatter",
                                   "update",
                                   "reduce",
                                   "scan",
                                   "sort",
                                   "compact",
                                   "nms",
                                   "pool",
                                   "matmul",
                                   "grouped_matmul",
                                   "conv",
                                   "softmax",
                                   "normalize",
                                   "attention",
                                   "paged_attention",
                                   "recurrent",
                                   "embedding_bag",
                                   "cholesky",
                                   "cholesky_inverse",
                                   "triangular_solve",
                                   "loop",
                                   "branch",
                                   "read_sizes",
                                   "host_call"};
  static_assert(std::size(names) == std::variant_size_v<Op>);
  const auto* elementwise = std::get_if<op::Elementwise>(&op);
  return elementwise != nullptr ? to_string(elementwise->fn) : names[op.index()];
}

std::string op::to_string(const Op& op) {
  const std::string attributes = attributes_of(op);
  return attributes.empty() ? name_of(op) : text("{}<{}>", name_of(op), attributes);
}

std::string to_string(const TensorType& type) { return text("{}{}", type.dtype, type.shape); }

std::string to_string(const Value& value) {
  return value.node->types.size() > 1 ? text("%{}.{}", value.node->id, value.index)
                                      : text("%{}", value.node->id);
}

std::string to_string(const Graph& graph) {
  std::string out;
  append_graph(out, graph, "");
  return out;
}

}  // namespace ingot
