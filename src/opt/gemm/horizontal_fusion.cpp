// Horizontal fusion. GEMMs or convolutions of one input, such as the Q, K and V projections, become one with
// their weights concatenated along N: one launch, and one read of the input. Epilogue fusion stops at the
// slices that split the result, so biases and activations move in front of those, and only siblings with the
// same activation are joined.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/passes.h"

namespace ingot::opt {
namespace {

/// A product with constant weights, and the steps after it that only lead to one another.
struct Sibling {
  Value product;
  /// One for each channel, or empty. Only an 8-bit product has a scale, which makes its sums float32.
  std::vector<double> scale;
  std::vector<double> bias;
  /// Functions of the step before and of numbers.
  std::vector<Value> activation;
  /// The last of all these.
  Value end;

  int axis() const { return product.as<op::Conv>() ? 1 : product.rank() - 1; }
  /// The axis of the weights, or of their codes, scales and zeros, that the channels lie along.
  int weight_axis() const { return is_plain_matmul(*product.node) ? 1 : 0; }
  std::int64_t channels() const { return product.dim(axis()).sample(); }
};

bool has_constant_weights(const Node& node) {
  const auto* conv = node.as<op::Conv>();
  const bool joinable =
      conv != nullptr ? conv->groups == 1 : node.as<op::MatMul>() && node.inputs[1].rank() == 2;
  if (!joinable) return false;
  const WeightEncoding* encoding = weight_encoding(node.op);
  // The next sibling's columns must start a group.
  if (encoding != nullptr && node.inputs[1].dim(0).sample() % encoding->group_n != 0) return false;
  return std::all_of(node.inputs.begin() + 1, node.inputs.end(),
                     [](Value weights) { return weights.as<op::Constant>() != nullptr; });
}

/// Whether `step` applies a function to `x` alone, or to `x` and then a number.
bool is_activation_of(Value step, Value x) {
  if (step.as<op::Cast>()) return is_float(x.dtype()) && size_of(step.dtype()) == 2;
  return step.as<op::Elementwise>() && step.input(0) == x && step.dtype() == x.dtype() &&
         (step.node->inputs.size() == 1 || (step.node->inputs.size() == 2 && scalar_of(step.input(1))));
}

bool are_alike(const Sibling& a, const Sibling& b) {
  // A slice that starts after an odd number of channels would misalign the kernel that reads it.
  constexpr std::int64_t vector_channels = 8;
  const auto same_step = [](Value x, Value y) {
    if (x.node->op != y.node->op || x.node->inputs.size() == 1) return x.node->op == y.node->op;
    const double first = scalar_of(x.input(1)).value_or(0);
    const double second = scalar_of(y.input(1)).value_or(0);
    return first == second && std::signbit(first) == std::signbit(second);
  };
  return a.product.node->op == b.product.node->op &&
         a.product.input(1).dtype() == b.product.input(1).dtype() &&
         a.product.input(1).dim(1 - a.weight_axis()) == b.product.input(1).dim(1 - b.weight_axis()) &&
         a.scale.empty() == b.scale.empty() &&
         (a.channels() % vector_channels == 0) == (b.channels() % vector_channels == 0) &&
         std::ranges::equal(a.activation, b.activation, same_step);
}

class HorizontalFusion {
 public:
  explicit HorizontalFusion(Graph& graph) : graph_(graph), b_(graph), sole_user_(graph.nodes().size()) {
    for (const auto& node : graph.nodes()) {
      for (const Value& input : node->inputs) {
        if (has_one_use(input) && node->types.size() == 1) sole_user_[input.node->id] = node->result();
      }
    }
  }

  bool run() {
    bool changed = false;
    for (const std::vector<Sibling>& family : families()) {
      if (family.size() < 2) continue;
      join(family);
      changed = true;
    }
    return changed;
  }

 private:
  Value user_of(Value value) const { return sole_user_[value.node->id]; }

  void take_scale(Sibling& sibling) const {
    const Value sums = is_integer(sibling.product.dtype()) ? user_of(sibling.product) : sibling.product;
    if (!sums || sums.dtype() != DType::f32 || (sums != sibling.product && !sums.as<op::Cast>())) return;
    const Value scaled = user_of(sums);
    if (!scaled || !scaled.is(Fn::mul) || scaled.input(0) != sums) return;
    sibling.scale = channel_values(scaled.input(1), sibling.axis()).value_or(std::vector<double>());
    if (!sibling.scale.empty()) sibling.end = scaled;
  }

  Sibling with_epilogue(Value product) const {
    Sibling sibling{.product = product, .end = product};
    if (size_of(product.input(0).dtype()) == 1) take_scale(sibling);
    // Doubles hold any float's bias, but not every integer's.
    if (const Value sum = user_of(sibling.end);
        sum && sum.is(Fn::add) && sum.input(0) == sibling.end && is_float(sum.dtype())) {
      if (const auto bias = channel_values(sum.input(1), sibling.axis())) {
        sibling.bias = *bias;
        sibling.end = sum;
      }
    }
    while (user_of(sibling.end) && is_activation_of(user_of(sibling.end), sibling.end)) {
      sibling.end = sibling.activation.emplace_back(user_of(sibling.end));
    }
    return sibling;
  }

  /// Elementwise work fuses into a product, but not through a slice. Another pass over a large result costs
  /// more than a joined product saves.
  bool would_lose_fusion(const Sibling& sibling) const {
    constexpr std::int64_t most_elements_reread = 1 << 18;
    const Value user = user_of(sibling.end);
    const bool is_eight_bits = size_of(sibling.product.input(0).dtype()) == 1;
    if (is_eight_bits && (sibling.scale.empty() || (user && user.as<op::Quantize>()))) return true;
    // Were large weights joined for some sizes only, a prefill and a decode plan would each hold a copy.
    constexpr std::int64_t large_weight_bytes = 4 << 20;
    return user && (user.as<op::Elementwise>() || user.as<op::Cast>() || user.as<op::Quantize>()) &&
           (sibling.end.type().elements().sample() > most_elements_reread ||
            constant_of(sibling.product.input(1))->bytes() >= large_weight_bytes);
  }

  /// The products that can be joined, in the graph's order.
  std::vector<std::vector<Sibling>> families() const {
    constexpr std::size_t most_kinds = 16;
    std::vector<std::vector<Sibling>> families;
    std::unordered_map<Value, std::vector<std::size_t>> by_input;
    for (const auto& node : graph_.nodes()) {
      if (!has_constant_weights(*node) || has_one_use(node->inputs[0])) continue;
      Sibling sibling = with_epilogue(node->result());
      if (would_lose_fusion(sibling)) continue;
      std::vector<std::size_t>& kinds = by_input[node->inputs[0]];
      const auto kind =
          std::ranges::find_if(kinds, [&](std::size_t i) { return are_alike(families[i][0], sibling); });
      if (kind != kinds.end()) {
        families[*kind].push_back(std::move(sibling));
      } else if (kinds.size() < most_kinds) {
        kinds.push_back(families.size());
        families.push_back({std::move(sibling)});
      }
    }
    return families;
  }

  void join(const std::vector<Sibling>& family) {
    const Sibling& first = family[0];
    std::vector<double> scale;
    std::vector<double> bias;
    std::int64_t channels = 0;
    for (const Sibling& sibling : family) {
      scale.insert(scale.end(), sibling.scale.begin(), sibling.scale.end());
      bias.insert(bias.end(), sibling.bias.begin(), sibling.bias.end());
      // Adding a negative zero changes nothing.
      bias.resize(channels += sibling.channels(), -0.0);
    }
    b_.set_origin(first.product.node->origin);
    std::vector<Value> operands = first.product.node->inputs;
    for (int i = 1; i < std::ssize(operands); ++i) {
      std::vector<Value> parts;
      for (const Sibling& sibling : family) parts.push_back(sibling.product.input(i));
      operands[i] = b_.concat(std::move(parts), first.weight_axis());
    }
    Value all = b_.emit(first.product.node->op, std::move(operands));
    if (!scale.empty()) {
      all = b_.cast(all, DType::f32);
      all = b_.mul(all, channel_constant(b_, scale, all.type(), first.axis()));
    }
    // Simplification drops this again if it is all zeros.
    all = b_.add(all, channel_constant(b_, bias, all.type(), first.axis()));
    for (const Value& step : first.activation) {
      all = step.node->inputs.size() == 1
                ? b_.emit(step.node->op, {all})
                : b_.map(step.as<op::Elementwise>()->fn, all, unbroadcast(step.input(1)));
    }
    std::int64_t start = 0;
    for (const Sibling& sibling : family) {
      b_.set_origin(sibling.end.node->origin);
      graph_.replace(*sibling.end.node, {b_.slice(all, first.axis(), start, sibling.channels())});
      start += sibling.channels();
    }
  }

  Graph& graph_;
  Builder b_;
  std::vector<Value> sole_user_;
};

}  // namespace

bool fuse_horizontally(Graph& graph) {
  const bool changed = HorizontalFusion(graph).run();
  if (changed) graph.tidy();
  return changed;
}

}  // namespace ingot::opt
