// A forward dataflow analysis that follows where each value holds the rows of the batch. Any node that could
// let one row reach another ends the proof. Padding a batch is safe only with such a proof.

#include "compiler/row_analysis.h"

#include <algorithm>

#include "base/check.h"
#include "base/log.h"
#include "ir/builder.h"
#include "ir/op_dims.h"

namespace ingot::compiler {
namespace {

/// Where the rows of the batch lie in a value: position p along `axis` belongs to row p / run % batch.
struct Rows {
  /// -1 for a value that does not depend on the batch.
  int axis = -1;
  Dim run = 1;

  explicit operator bool() const { return axis >= 0; }
  bool operator==(const Rows&) const = default;
};

/// Nothing where rows may mix.
using Verdict = std::optional<Rows>;

Verdict only_if(bool condition, const Rows& rows) { return condition ? Verdict(rows) : std::nullopt; }

/// Says of integers that each is its own row's number times `stride`, plus something in [0, span).
struct Offsets {
  Dim stride;
  Dim span;
};

/// The value behind any views, and behind a Concat that a Slice takes apart again.
Value source_of(Value value) {
  while (is_view(value.node->op)) {
    const auto* slice = value.as<op::Slice>();
    value = value.input(0);
    const auto* concat = value.as<op::Concat>();
    if (slice == nullptr || concat == nullptr || slice->steps[concat->axis] != 1) continue;
    Dim start = 0;
    for (const Value& part : value.node->inputs) {
      if (start == slice->starts[concat->axis] && part.dim(concat->axis) == slice->shape[concat->axis])
        value = part;
      start += part.dim(concat->axis);
    }
  }
  return value;
}

/// The one size that every element equals.
std::optional<Dim> uniform_size(Value value) {
  const auto* sizes = source_of(value).as<op::Sizes>();
  if (sizes != nullptr && sizes->values.size() == 1) return sizes->values[0];
  const std::optional<double> number = uniform_value(value);
  return number ? std::optional<Dim>(static_cast<std::int64_t>(*number)) : std::nullopt;
}

class RowAnalysis {
 public:
  explicit RowAnalysis(const std::vector<int>& symbols) : symbols_(symbols) {}

  std::optional<std::vector<int>> of(const Graph& graph) {
    if (!merge_batch_sizes(graph)) return std::nullopt;
    for (const auto& node : graph.nodes()) {
      const Verdict verdict = of(*node);
      if (!verdict ||
          !std::ranges::all_of(node->types, [&](const auto& type) { return suits(*verdict, type); })) {
        log_at(LogLevel::info, "batches are not padded, as {} of '{}' may mix their rows", name_of(node->op),
               *node->origin);
        return std::nullopt;
      }
      rows_.push_back(*verdict);
    }
    std::vector<int> axes;
    for (const Value& output : graph.outputs()) {
      const Rows& rows = rows_[output.node->id];
      if (rows && output.dim(rows.axis) != *batch_) return std::nullopt;
      axes.push_back(rows.axis);
    }
    return axes;
  }

 private:
  bool merge_batch_sizes(const Graph& graph) {
    for (const Value& input : graph.inputs()) {
      for (const Dim& size : input.shape()) {
        if (!varies(size)) continue;
        if (!batch_) batch_ = size;
        if (!decide_equal(size, *batch_)) return false;
      }
    }
    return batch_.has_value();
  }

  bool varies(const Dim& dim) const {
    return std::ranges::any_of(symbols_, [&](int symbol) { return reads_symbol(dim, symbol); });
  }
  bool any_varies(std::span<const Dim> dims) const {
    return std::ranges::any_of(dims, [&](const Dim& dim) { return varies(dim); });
  }
  int varying_axis(const Shape& shape) const {
    const auto axis = std::ranges::find_if(shape, [&](const Dim& dim) { return varies(dim); });
    return axis == shape.end() ? -1 : static_cast<int>(axis - shape.begin());
  }

  /// Whether the batch shows in the rows' axis alone, which holds whole runs of every row.
  bool suits(const Rows& rows, const TensorType& type) const {
    for (int axis = 0; axis < type.rank(); ++axis) {
      const std::optional<Dim> rest =
          axis == rows.axis ? exact_div(type.shape[axis], *batch_ * rows.run) : type.shape[axis];
      if (!rest || varies(*rest)) return false;
    }
    return !varies(rows.run);
  }

  /// Whether an attribute, other than one that gives the result's shape, depends on the batch.
  bool has_varying_attribute(const Node& node) const {
    if (const auto* slice = node.as<op::Slice>()) return any_varies(slice->starts);
    if (is_view(node.op) || node.as<op::Input>() || node.as<op::Iota>()) return false;
    bool found = false;
    Op op = node.op;
    for_each_dim(op, [&](Dim& dim) { found = found || varies(dim); });
    for (const Graph* subgraph : subgraphs(node.op)) {
      for (const auto& inner : subgraph->nodes()) {
        found =
            found || has_varying_attribute(*inner) ||
            std::ranges::any_of(inner->types, [&](const TensorType& type) { return any_varies(type.shape); });
      }
    }
    return found;
  }

  /// Exporters index a mask by row and column, as in mask[arange(batch)[:, None], arange(length)].
  std::optional<Offsets> offsets_of(Value value, int depth = 0) const {
    constexpr int deepest = 8;
    value = source_of(value);
    if (depth == deepest) return std::nullopt;
    if (const auto* constant = value.as<op::Constant>(); constant != nullptr && !is_empty(value)) {
      const auto [least, most] = std::ranges::minmax(constant->value.to_integers());
      return least >= 0 ? std::optional(Offsets{0, Dim(most) + 1}) : std::nullopt;
    }
    if (const auto* iota = value.as<op::Iota>()) {
      if (!varies(iota->length)) return Offsets{0, iota->length};
      return iota->length == *batch_ ? std::optional(Offsets{1, 1}) : std::nullopt;
    }
    if (const auto* check = value.as<op::CheckIndex>()) {
      return varies(check->limit) ? offsets_of(value.input(0), depth + 1) : Offsets{0, check->limit};
    }
    if (!value.is(Fn::add) && !value.is(Fn::mul)) return std::nullopt;
    const std::optional<Offsets> a = offsets_of(value.input(0), depth + 1);
    if (!a) return std::nullopt;
    if (value.is(Fn::add)) {
      const std::optional<Offsets> b = offsets_of(value.input(1), depth + 1);
      return b ? std::optional(Offsets{a->stride + b->stride, a->span + b->span - 1}) : std::nullopt;
    }
    const std::optional<Dim> factor = uniform_size(value.input(1));
    if (!factor || !decide_less(0, *factor)) return std::nullopt;
    return Offsets{a->stride * *factor, (a->span - 1) * *factor + 1};
  }

  /// Whether each index falls in its own row's run of an axis of this length.
  bool stays_in_own_row(Value indices, const Dim& length) const {
    const std::optional<Offsets> offsets = varies(length) ? offsets_of(indices) : std::nullopt;
    return offsets && length == *batch_ * offsets->stride && !decide_less(offsets->stride, offsets->span);
  }

  Verdict of(const Node& node) const {
    const auto* check = node.as<op::CheckIndex>();
    if (check != nullptr && stays_in_own_row(node.inputs[0], check->limit))
      return rows_[node.inputs[0].node->id];
    if (binds_symbols(node.op) || has_varying_attribute(node)) return std::nullopt;
    std::vector<Rows> in;
    for (const Value& input : node.inputs) in.push_back(rows_[input.node->id]);
    if (std::ranges::any_of(in, [](const Rows& rows) { return rows.axis >= 0; })) return moved(node, in);
    const Shape& shape = node.types[0].shape;
    const int axis = varying_axis(shape);
    if (axis < 0) return Rows();
    // Rows begin in an input, a count or a repetition.
    const std::optional<Dim> run = exact_div(shape[axis], *batch_);
    const bool begins = node.as<op::Input>() || node.as<op::Iota>() || node.as<op::Broadcast>();
    return begins && run ? Verdict({axis, *run}) : std::nullopt;
  }

  Verdict reshaped(const Rows& rows, const Shape& from, const Shape& to) const {
    const int axis = varying_axis(to);
    if (axis < 0) return std::nullopt;
    const std::optional<Dim> run = exact_div(rows.run * product(std::span(from).subspan(rows.axis + 1)),
                                             product(std::span(to).subspan(axis + 1)));
    return run ? Verdict({axis, *run}) : std::nullopt;
  }

  Verdict gathered(const Node& node, int axis, const Rows& data, const Rows& indices) const {
    const Dim& length = node.inputs[0].dim(axis);
    if (!data ||
        (data.axis == axis && length == *batch_ * data.run && stays_in_own_row(node.inputs[1], length))) {
      return Rows{axis + indices.axis, indices.run};
    }
    if (indices || data.axis == axis) return std::nullopt;
    return Rows{data.axis + (data.axis > axis ? node.inputs[1].rank() - 1 : 0), data.run};
  }

  /// For a node with rows in at least one operand.
  Verdict moved(const Node& node, const std::vector<Rows>& in) const {
    const Rows& x = in[0];
    const int rank = node.inputs[0].rank();
    const bool all_alike = std::ranges::count(in, x) == std::ssize(in);
    const bool first_alone =
        std::none_of(in.begin() + 1, in.end(), [](const Rows& rows) { return rows.axis >= 0; });
    const auto spares = [&](const std::vector<int>& axes) {
      return only_if(std::ranges::count(axes, x.axis) == 0, x);
    };
    return std::visit(
        Overloaded{
            [&](const op::Reshape& o) { return reshaped(x, node.inputs[0].shape(), o.shape); },
            [&](const op::Transpose& o) {
              const auto axis = std::ranges::find(o.permutation, x.axis) - o.permutation.begin();
              return Verdict({static_cast<int>(axis), x.run});
            },
            [&](const op::Slice& o) {
              return only_if(o.steps[x.axis] == 1 && o.shape[x.axis] == node.inputs[0].dim(x.axis), x);
            },
            [&](const op::Concat& o) { return only_if(all_alike && o.axis != x.axis, x); },
            [&](const op::Pad& o) { return only_if(x && o.before[x.axis] == 0 && o.after[x.axis] == 0, x); },
            [&](const op::Gather& o) { return gathered(node, o.axis, x, in[1]); },
            [&](const op::Reduce& o) { return spares(o.axes); },
            [&](const op::Normalize& o) { return spares(o.axes); },
            [&](const op::Softmax& o) { return spares({o.axis}); },
            [&](const op::Scan&) { return spares({rank - 1}); },
            [&](const op::Sort&) { return spares({rank - 1}); },
            [&](const op::Pool&) { return only_if(x.axis == 0, x); },
            [&](const op::Conv&) { return only_if(x.axis == 0 && first_alone, x); },
            [&](const op::MatMul&) {
              return only_if(
                  first_alone ? x.axis < rank - 1 : all_alike && x.axis < node.inputs[1].rank() - 2, x);
            },
            [&](const op::GroupedMatMul&) {
              const bool shares_weights =
                  std::count(in.begin() + 1, in.end() - 1, Rows()) == std::ssize(in) - 2;
              return only_if(shares_weights && in.back() == x, x);
            },
            [&](const op::EmbeddingBag& o) {
              return only_if(
                  o.offsets == op::EmbeddingBag::Offsets::none && !x && in[1].axis == 0 && in.back() == in[1],
                  in[1]);
            },
            [&](const op::Attention& o) {
              const bool shares_sinks = o.has_sinks && in.back() == Rows();
              return only_if(std::ranges::count(in, x) + shares_sinks == std::ssize(in) && x.axis == 0, x);
            },
            [&](const auto&) {
              const bool is_pointwise = node.as<op::Elementwise>() || node.as<op::Cast>() ||
                                        node.as<op::Bitcast>() || node.as<op::Quantize>() ||
                                        node.as<op::Dequantize>() || node.as<op::CheckIndex>() ||
                                        node.as<op::Broadcast>();
              return only_if(is_pointwise && all_alike, x);
            },
        },
        node.op);
  }

  const std::vector<int>& symbols_;
  std::optional<Dim> batch_;
  /// By node.
  std::vector<Rows> rows_;
};

}  // namespace

std::optional<std::vector<int>> independent_rows(const Graph& graph, const std::vector<int>& batch_symbols) {
  return RowAnalysis(batch_symbols).of(graph);
}

}  // namespace ingot::compiler
