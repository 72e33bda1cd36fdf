// Mixtures of experts. A router's best k experts for each token become the indices of two or three
// GroupedMatMuls, so only their weights are read and nothing goes to the host. A token's k results are then
// weighted and summed in a fixed order.
#include <cstdint>
#include <string>
#include <vector>

#include "ir/matmul.h"
#include "lower/idioms.h"
#include "lower/layers/packing.h"

namespace ingot::lowering {
namespace {

/// Which of a node's inputs hold one of an expert's layers. Those that the operator lacks are past its end.
struct LayerInputs {
  const char* name;
  int weights;
  int bias;
  int scales = -1;
  int zeros = -1;
  int global_scale = -1;

  bool is_quantized() const { return scales >= 0; }
};

struct ExpertInputs {
  LayerInputs up;
  LayerInputs down;
  /// What the activated `up` is multiplied by, if it is a layer of its own.
  LayerInputs linear;
  int router_weights = -1;
};

constexpr ExpertInputs float_inputs = {{"fc1", 2, 3}, {"fc2", 4, 5}, {"fc3", 6, 7}};
constexpr ExpertInputs quantized_inputs = {
    {"fc1", 2, 4, 3, 11, 15}, {"fc2", 5, 7, 6, 12, 16}, {"fc3", 8, 10, 9, 13}, 14};

/// One layer of every expert.
class Layer {
 public:
  Layer(Context& c, const LayerInputs& inputs, Value chosen)
      : c_(c), b_(c.b), inputs_(inputs), chosen_(chosen) {
    if (!inputs.is_quantized()) return;
    const std::string kind = c.string("quant_type", "int");
    const std::string own_bits = text("{}_expert_weight_bits", inputs.name);
    const std::int64_t bits = c.integer(own_bits.c_str(), c.integer("expert_weight_bits", 4));
    if (kind != "fp8" && (kind != "int" || (bits != 4 && bits != 8))) {
      fail<UnsupportedError>("Ingot reads experts in int4, int8 and fp8, not in '{}' of {} bits", kind, bits);
    }
    if (c.integer("weights_prepacked", -1) == 1)
      fail<UnsupportedError>("Ingot does not read weights prepacked for another runtime");
    code_ = kind == "fp8" ? DType::f8e4m3fn : bits == 4 ? DType::u4 : DType::u8;
  }

  /// x [tokens, k, inputs] -> [tokens, k, outputs].
  Value operator()(Value x) const {
    const Value stored = c_.input(inputs_.weights, 3);
    const Dim experts = c_.input(1).dim(1);
    const Dim row = divided(x.dim(2), code_ == DType::u4 ? 2 : 1, "the width of 4-bit experts");
    // Older files give the two sizes in the other order, over the same memory.
    const bool is_swapped = !decide_equal(stored.dim(2), row);
    INGOT_REQUIRE(
        decide_equal(stored.dim(0), experts) && (!is_swapped || decide_equal(stored.dim(1), x.dim(2))),
        "the weights {} of {} do not suit {} experts with {} inputs", stored.type(), inputs_.name,
        experts.sample(), x.dim(2).sample());
    const Dim outputs = floor_div(stored.dim(1) * stored.dim(2), row);
    const Value weights = b_.reshape(stored, {experts, outputs, row});
    const Value y = inputs_.is_quantized()
                        ? by_codes(x, weights)
                        : b_.emit(op::GroupedMatMul{x.dtype()}, {x, transposed(b_, weights), chosen_});
    if (!c_.has_input(inputs_.bias)) return y;
    require_shape(c_.input(inputs_.bias), {experts, outputs}, "the experts' bias");
    return b_.add(y, b_.gather(c_.input(inputs_.bias), chosen_, 0));
  }

 private:
  Value by_codes(Value x, Value codes) const {
    const bool is_fp8 = code_ == DType::f8e4m3fn;
    INGOT_REQUIRE(codes.dtype() == (is_fp8 ? code_ : DType::u8), "the weights of {} cannot be {}",
                  inputs_.name, codes.type());
    const std::int64_t k = x.dim(2).fix();
    const std::int64_t block = c_.integer("block_size", 0);
    WeightEncoding encoding{.code = code_, .group_k = block > 0 ? block : k};
    if (is_fp8 && block > 0) encoding.group_n = block;
    const Shape groups = {codes.dim(0), ceil_div(codes.dim(1), encoding.group_n),
                          divide_up(k, encoding.group_k)};
    const Value scales = is_fp8 && block <= 0 ? global_scales(groups) : own_scales(groups);
    encoding.scale = scales.dtype();
    std::vector<Value> operands = {x, b_.emit(op::Bitcast{DType::u8}, {codes}), scales};
    encoding.has_zeros = c_.has_input(inputs_.zeros);
    INGOT_REQUIRE(!is_fp8 || !encoding.has_zeros, "fp8 experts have no zero points");
    if (encoding.has_zeros) {
      // With one group, neighbouring columns share a byte.
      const Value packed = c_.input(inputs_.zeros);
      const Shape lists = packed.rank() == 2 ? Shape{groups[0], groups[1]} : groups;
      const Value zeros = unpacked_codes(b_, packed, lists, bits_of(code_));
      operands.push_back(b_.cast(b_.reshape(zeros, groups), scales.dtype()));
    } else if (!is_fp8) {
      encoding.zero = 1 << (bits_of(code_) - 1);
    }
    operands.push_back(chosen_);
    return b_.emit(op::GroupedMatMul{x.dtype(), encoding}, operands);
  }

  Value own_scales(const Shape& groups) const {
    const Value scales = c_.input(inputs_.scales);
    const Value in_groups = scales.rank() == 2 ? insert_axis(b_, scales, 2) : scales;
    require_shape(in_groups, groups, "the experts' scales");
    return in_groups;
  }

  Value global_scales(const Shape& groups) const {
    INGOT_REQUIRE(inputs_.global_scale >= 0, "{} in fp8 needs a block_size", inputs_.name);
    require_shape(c_.input(inputs_.global_scale), {groups[0]}, "the experts' global scales");
    return b_.broadcast(placed(b_, c_.input(inputs_.global_scale), 0, 3), groups);
  }

  Context& c_;
  Builder& b_;
  const LayerInputs& inputs_;
  Value chosen_;
  DType code_ = DType::f32;
};

struct Routing {
  /// Both are [tokens, k].
  Value experts;
  Value weights;
};

/// Phi-3.5-MoE's weights for the two best experts. Each is its share in a softmax over the experts whose
/// scores are nearly as high, which for the second leaves out the first.
Value sparse_mixer_weights(Builder& b, Value logits, Value best, Value chosen) {
  // Twice the jitter that the model was trained with.
  constexpr double margin = 0.02;
  const Value all = insert_axis(b, logits, 1);
  const Value own = insert_axis(b, best, 2);
  const Value is_far = b.less(margin, b.div(b.sub(own, all), b.max(b.map(Fn::abs, all), own)));
  const Value is_taken =
      both(b, b.equal(positions(b, 2, 1, 3), 1),
           b.equal(positions(b, logits.dim(1)), insert_axis(b, b.slice(chosen, 1, 0, 1), 2)));
  const Value terms = masked(b, negated(b, either(b, is_far, is_taken)), b.map(Fn::exp, b.sub(all, own)));
  return b.div(1, drop_axes(b, b.reduce(Combine::sum, terms, {2}), {2}));
}

Routing route(Context& c, const ExpertInputs& inputs, const Dim& tokens) {
  Builder& b = c.b;
  const Value logits = widened(b, c.input(1, 2));
  require_shape(logits, {tokens, logits.dim(1)}, "the router's scores");
  const std::int64_t k = c.positive("k", 1);
  INGOT_REQUIRE(!decide_less(logits.dim(1), k), "it cannot choose {} of {} experts", k,
                logits.dim(1).sample());
  const std::vector<Value> best = b.emit_all(op::Sort{.descending = true, .keep = k}, {logits});
  if (c.flag("use_sparse_mixer")) {
    INGOT_REQUIRE(k == 2, "the sparse mixer chooses 2 experts, not {}", k);
    return {best[1], sparse_mixer_weights(b, logits, best[0], best[1])};
  }
  const bool normalizes = c.flag("normalize_routing_weights");
  if (inputs.router_weights < 0 || !c.has_input(inputs.router_weights)) {
    return {best[1], normalizes ? b.emit(op::Softmax{1}, {best[0]})
                                : take_along(b, b.emit(op::Softmax{1}, {logits}), best[1], 1)};
  }
  require_shape(c.input(inputs.router_weights), logits.shape(), "the router's weights");
  const Value weights = take_along(b, widened(b, c.input(inputs.router_weights)), best[1], 1);
  if (!normalizes) return {best[1], weights};
  const Value total = b.reduce(Combine::sum, weights, {1});
  return {best[1], b.div(weights, masked(b, negated(b, b.equal(total, 0)), total, 1))};
}

Value swiglu(Context& c, Value gate, Value linear) {
  Builder& b = c.b;
  const double limit = c.real("swiglu_limit", infinity);
  const double alpha = c.real("activation_alpha", 1);
  const auto swish = [&](Value x) { return b.mul(x, b.map(Fn::sigmoid, scaled(b, x, alpha))); };
  const Value activated =
      c.flag("swiglu_limit_after_activation") ? b.min(swish(gate), limit) : swish(b.min(gate, limit));
  return b.mul(activated, b.add(clamped(b, linear, -limit, limit), c.real("activation_beta", 0)));
}

/// `linear` is null unless it is a layer of its own.
Value activated(Context& c, Value up, Value linear) {
  Builder& b = c.b;
  const std::string kind =
      c.choice("activation_type", {"relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"});
  if ((kind == "swiglu" || kind == "geglu") && !linear) {
    const Dim width = divided(up.dim(2), 2, "the width of a gated layer");
    const bool in_halves = c.integer("swiglu_fusion", 0) == 2;
    linear = in_halves ? chunk(b, up, 2, 1, 2) : b.slice(up, 2, 1, width, 2);
    up = in_halves ? chunk(b, up, 2, 0, 2) : b.slice(up, 2, 0, width, 2);
  }
  if (linear) require_shape(linear, up.shape(), "the result of fc3");
  if (kind == "swiglu") return swiglu(c, up, linear);
  if (kind == "relu" || kind == "relu2") up = b.max(up, 0);
  if (kind == "relu2") up = b.mul(up, up);
  if (kind == "gelu" || kind == "geglu") up = b.map(Fn::gelu_tanh, up);
  if (kind == "silu") up = b.map(Fn::silu, up);
  return linear ? b.mul(up, linear) : up;
}

template <const ExpertInputs& inputs>
Value mixture_of_experts(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 2);
  const Value tokens = merge_axes(b, x, 0, x.rank() - 1);
  const Routing routing = route(c, inputs, tokens.dim(0));
  const auto layer = [&](const LayerInputs& which) { return Layer(c, which, routing.experts); };
  const Value copies = b.broadcast(insert_axis(b, tokens, 1), joined(routing.experts.shape(), {x.dim(-1)}));
  const Value up = layer(inputs.up)(copies);
  const Value linear = c.has_input(inputs.linear.weights) ? layer(inputs.linear)(copies) : Value();
  const Value down = layer(inputs.down)(activated(c, up, linear));
  require_shape(down, copies.shape(), "the result of fc2");
  const Value weighted = b.mul(down, b.cast(insert_axis(b, routing.weights, 2), x.dtype()));
  return b.reshape(b.reduce(Combine::sum, weighted, {1}), x.shape());
}

}  // namespace

void add_experts(OperatorTable& table) {
  table.add("com.microsoft.MoE", mixture_of_experts<float_inputs>);
  table.add("com.microsoft.QMoE", mixture_of_experts<quantized_inputs>);
}

}  // namespace ingot::lowering
