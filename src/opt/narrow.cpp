#include <algorithm>
#include <unordered_map>

#include "opt/match.h"
#include "opt/passes.h"
#include "opt/precision.h"
#include "opt/weights.h"

namespace ingot::opt {
namespace {

/// Replaces nodes by 16-bit ones, each followed by a cast back. A narrowed user reads from before that cast,
/// so only the casts at the borders stay alive.
class Narrower {
 public:
  Narrower(Graph& graph, DType type) : graph_(graph), b_(graph), type_(type) {}

  void narrow(Node& node) {
    Graph::update_inputs(node);
    b_.set_origin(node.origin);
    std::vector<Value> operands = node.inputs;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      operands[i] = node.as<op::Attention>() && i == 3 ? mask(operands[i]) : narrowed(operands[i]);
    }
    Op op = node.op;
    if (auto* matmul = std::get_if<op::MatMul>(&op)) matmul->result = type_;
    if (auto* conv = std::get_if<op::Conv>(&op)) conv->result = type_;
    std::vector<Value> results = b_.emit_all(std::move(op), std::move(operands));
    for (std::size_t i = 0; i < results.size(); ++i) results[i] = b_.cast(results[i], node.types[i].dtype);
    graph_.replace(node, std::move(results));
  }

 private:
  bool is_widened(Value value) const { return value.as<op::Cast>() && value.input(0).dtype() == type_; }

  Value narrowed(Value value) {
    if (value.dtype() != DType::f32) return value;
    if (is_widened(value)) return value.input(0);
    const ViewChain chain = view_chain(value);
    const Tensor* constant = constant_of(chain.source);
    if (constant == nullptr) return b_.cast(value, type_);
    Value& copy = constants_[chain.source];
    if (!copy) copy = b_.constant(clamped_to(*constant, type_));
    return chain.applied_to(b_, copy);
  }

  /// Attention takes a float32 mask as it is, with whatever huge numbers it holds.
  Value mask(Value value) {
    if (value.dtype() != DType::f32) return value;
    const Tensor* constant = constant_of(view_chain(value).source);
    return is_widened(value) || (constant != nullptr && !is_out_of_range(*constant, type_)) ? narrowed(value)
                                                                                            : value;
  }

  Graph& graph_;
  Builder b_;
  DType type_;
  std::unordered_map<Value, Value> constants_;
};

}  // namespace

bool narrow(Graph& graph, DType type, std::span<const std::string> keep_float) {
  if (type == DType::f32) return false;
  const std::vector<bool> chosen = nodes_to_narrow(graph, type, keep_float);
  if (std::ranges::find(chosen, true) == chosen.end()) return false;
  {
    Narrower narrower(graph, type);
    for (std::size_t id = 0; id < chosen.size(); ++id) {
      if (chosen[id]) narrower.narrow(*graph.nodes()[id]);
    }
  }
  graph.tidy();
  return true;
}

}  // namespace ingot::opt
