#include "lower/math/activations.h"

#include <cctype>
#include <map>
#include <string>
#include <utility>
#include <vector>
#include "lower/idioms.h"

namespace ingot::lowering {

Value leaky_relu(Builder& b, Value x, double alpha) { return b.select(b.less(x, 0), b.mul(x, alpha), x); }
Value softplus(Builder& b, Value x) {
  return b.add(b.max(x, 0), b.map(Fn::log1p, b.map(Fn::exp, b.map(Fn::neg, b.map(Fn::abs, x)))));
}

namespace {

Value thresholded_relu(Builder& b, Value x, double alpha) { return masked(b, b.less(alpha, x), x); }

Value hard_sigmoid(Builder& b, Value x, double alpha, double beta) {
  return clamped(b, b.add(b.mul(x, alpha), beta), 0, 1);
}

Value elu(Builder& b, Value x, double alpha) {
  return b.select(b.less(x, 0), scaled(b, b.map(Fn::expm1, x), alpha), x);
}

Value softsign(Builder& b, Value x) { return b.div(x, b.add(b.map(Fn::abs, x), 1)); }

/// The defaults of each activation's parameters.
const std::map<std::string, std::vector<double>>& activation_parameters() {
  static const std::map<std::string, std::vector<double>> defaults = {
      {"affine", {1, 0}},
      {"clip", {-infinity, infinity}},
      {"elu", {1}},
      {"gelu", {}},
      {"hardsigmoid", {0.2, 0.5}},
      {"hardswish", {}},
      {"leakyrelu", {0.01}},
      {"parametricsoftplus", {1, 1}},
      {"relu", {}},
      {"scaledtanh", {1, 1}},
      {"selu", {1.6732632423543772, 1.0507009873554805}},
      {"sigmoid", {}},
      {"softplus", {}},
      {"softsign", {}},
      {"tanh", {}},
      {"thresholdedrelu", {1}}};
  return defaults;
}

/// Applies a formula of several steps, rounding to a 16-bit type only once.
template <Value (*formula)(Context&, Value)>
Value rounded_once(Context& c) {
  return c.b.cast(formula(c, widened(c.b, c.input(0))), c.input(0).dtype());
}

Value elu_formula(Context& c, Value x) { return elu(c.b, x, c.real("alpha", 1)); }
Value softsign_formula(Context& c, Value x) { return softsign(c.b, x); }
Value softplus_formula(Context& c, Value x) { return softplus(c.b, x); }
Value mish(Context& c, Value x) { return c.b.mul(x, c.b.map(Fn::tanh, softplus(c.b, x))); }
Value hard_swish(Context& c, Value x) { return c.b.mul(x, hard_sigmoid(c.b, x, 1.0 / 6, 0.5)); }

Value hard_sigmoid_formula(Context& c, Value x) {
  return hard_sigmoid(c.b, x, c.real("alpha", 0.2), c.real("beta", 0.5));
}

Value selu(Context& c, Value x) {
  return c.b.mul(elu(c.b, x, c.real("alpha", 1.6732632423543772)), c.real("gamma", 1.0507009873554805));
}

Value celu(Context& c, Value x) {
  Builder& b = c.b;
  const double alpha = c.real("alpha", 1);
  return b.add(b.max(x, 0), b.min(b.mul(b.map(Fn::expm1, b.div(x, alpha)), alpha), 0));
}

Value shrink(Context& c) {
  Builder& b = c.b;
  const DType type = c.input(0).dtype();
  const Value x = b.cast(c.input(0), is_float(type) ? type : DType::f64);
  const double bias = c.real("bias", 0);
  const double threshold = c.real("lambd", 0.5);
  return b.cast(
      b.select(b.less(x, -threshold), b.add(x, bias), masked(b, b.less(threshold, x), b.sub(x, bias))), type);
}

Value parametric_relu(Context& c) {
  const Value x = c.input(0);
  Value slope = c.input(1);
  if (c.opset < 7 && slope.rank() == 1 && x.rank() > 1) slope = placed(c.b, slope, 1, x.rank());
  return c.b.select(c.b.less(x, 0), c.b.mul(x, c.b.broadcast(slope, x.shape())), x);
}

Value gelu(Context& c, Value x) {
  return c.b.map(c.choice("approximate", {"none", "tanh"}) == "tanh" ? Fn::gelu_tanh : Fn::gelu, x);
}

Value swish_by(Builder& b, Value x, double alpha) {
  return alpha == 1 ? b.map(Fn::silu, x) : b.mul(x, b.map(Fn::sigmoid, b.mul(x, alpha)));
}

Value swish(Context& c, Value x) { return swish_by(c.b, x, c.real("alpha", 1)); }
Value quick_gelu(Context& c, Value x) { return swish_by(c.b, x, c.real("alpha", 1.702)); }

template <Value (*activation)(Context&, Value)>
Value gated(Context& c, Value gate) {
  require_shape(c.input(1), gate.shape(), "the value, like the gate,");
  return c.b.mul(activation(c, gate), widened(c.b, c.input(1)));
}

Value biased_input(Context& c) {
  require_rank_from(c.input(0), 1);
  return with_bias(c.b, c.input(0), c.optional_input(1), c.input(0).rank() - 1);
}

Value bias_split_gelu(Context& c) {
  const Value x = biased_input(c);
  return c.b.mul(chunk(c.b, x, x.rank() - 1, 0, 2), c.b.map(Fn::gelu, chunk(c.b, x, x.rank() - 1, 1, 2)));
}

Value gemm_fast_gelu(Context& c) {
  const Value product = c.b.matmul(c.input(0), c.input(1));
  return c.b.map(Fn::gelu_tanh, with_bias(c.b, product, c.optional_input(2), product.rank() - 1));
}

Value clamped_swiglu(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0));
  require_rank_from(x, 1);
  Value gate = c.has_input(1) ? x : chunk(b, x, x.rank() - 1, 0, 2);
  Value up = c.has_input(1) ? widened(b, c.input(1)) : chunk(b, x, x.rank() - 1, 1, 2);
  require_shape(up, gate.shape(), "the value, like the gate,");
  if (const double limit = c.real("limit", 0); limit > 0) {
    gate = b.min(gate, limit);
    up = clamped(b, up, -limit, limit);
  }
  if (const double beta = c.real("activation_beta", 0); beta != 0) up = b.add(up, beta);
  return b.cast(b.mul(swish_by(b, gate, c.real("activation_alpha", 1)), up), c.input(0).dtype());
}

Value scaled_silu(Context& c, Value x) {
  Builder& b = c.b;
  return b.map(Fn::silu, c.has_input(1) ? b.mul(x, b.cast(c.scalar_input(1), x.dtype()))
                                        : scaled(b, x, c.real("alpha", 1)));
}

Value gated_add(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  require_rank_from(x, 1);
  const Value gate = c.has_input(3) ? b.map(Fn::sigmoid, b.matmul(c.input(2), c.input(3, 2))) : c.input(2);
  require_shape(c.input(1), x.shape(), "the second summand");
  require_shape(gate, joined(subshape(x.shape(), 0, x.rank() - 1), {1}), "the gate");
  return b.add(x, b.mul(c.input(1), gate));
}

void linear_attention_gate(Context& c) {
  Builder& b = c.b;
  const Value x = widened(b, c.input(0, 3));
  require_shape(c.input(2), {x.dim(2)}, "the scales of the decay");
  const Value rate = softplus(b, with_bias(b, x, b.cast(c.input(1), x.dtype()), 2));
  c.set_output(0, b.cast(b.mul(rate, b.cast(c.input(2), x.dtype())), c.input(0).dtype()));
  if (c.wants(1)) c.set_output(1, b.map(Fn::sigmoid, c.input(3)));
}

}  // namespace

Activation::Activation(std::string given) : name(std::move(given)) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto defaults = activation_parameters().find(name);
  INGOT_REQUIRE(defaults != activation_parameters().end(), "there is no activation '{}'", name);
  parameters = static_cast<int>(defaults->second.size());
  if (parameters > 0) alpha = defaults->second[0];
  if (parameters > 1) beta = defaults->second[1];
}

Value Activation::operator()(Builder& b, Value x) const {
  if (name == "sigmoid") return b.map(Fn::sigmoid, x);
  if (name == "tanh") return b.map(Fn::tanh, x);
  if (name == "gelu") return b.map(Fn::gelu, x);
  if (name == "relu") return b.max(x, 0);
  if (name == "clip") return clamped(b, x, alpha, beta);
  if (name == "affine") return b.add(b.mul(x, alpha), beta);
  if (name == "leakyrelu") return leaky_relu(b, x, alpha);
  if (name == "thresholdedrelu") return thresholded_relu(b, x, alpha);
  if (name == "scaledtanh") return b.mul(b.map(Fn::tanh, b.mul(x, beta)), alpha);
  if (name == "hardsigmoid") return hard_sigmoid(b, x, alpha, beta);
  if (name == "hardswish") return b.mul(x, hard_sigmoid(b, x, 1.0 / 6, 0.5));
  if (name == "elu") return elu(b, x, alpha);
  if (name == "selu") return b.mul(elu(b, x, alpha), beta);
  if (name == "softsign") return softsign(b, x);
  if (name == "parametricsoftplus") return b.mul(softplus(b, b.mul(x, beta)), alpha);
  return softplus(b, x);
}

Value with_fused_activation(const Context& c, Value x) {
  if (c.string("activation", "").empty()) return x;
  Activation f(c.string("activation"));
  // Convolutions list their parameters, and GEMMs name them as the activation's own operator does.
  const std::vector<double> listed = c.reals("activation_params");
  f.alpha = listed.empty() ? c.real("activation_alpha", f.alpha) : listed[0];
  f.beta = listed.size() < 2 ? c.real(f.name == "selu" ? "activation_gamma" : "activation_beta", f.beta)
                             : listed[1];
  return c.b.cast(f(c.b, widened(c.b, x)), x.dtype());
}

void add_activations(OperatorTable& table) {
  table.add("Relu", +[](Context& c) { return c.b.max(c.input(0), 0); });
  table.add("LeakyRelu", +[](Context& c) { return leaky_relu(c.b, c.input(0), c.real("alpha", 0.01)); });
  table.add(
      "ThresholdedRelu", +[](Context& c) { return thresholded_relu(c.b, c.input(0), c.real("alpha", 1)); });
  table.add("PRelu", parametric_relu);
  table.add("Shrink", shrink);
  table.add("Gelu", +[](Context& c) { return gelu(c, c.input(0)); });
  table.add("Celu", rounded_once<celu>);
  table.add("Elu", rounded_once<elu_formula>);
  table.add("Selu", rounded_once<selu>);
  table.add("HardSigmoid", rounded_once<hard_sigmoid_formula>);
  table.add("HardSwish", rounded_once<hard_swish>);
  table.add("Mish", rounded_once<mish>);
  table.add("Softplus", rounded_once<softplus_formula>);
  table.add("Softsign", rounded_once<softsign_formula>);
  table.add("Swish", rounded_once<swish>);
  table.add("GeGLU", rounded_once<gated<gelu>>);
  table.add("SwiGLU", rounded_once<gated<swish>>);

  table.add("com.microsoft.Gelu", +[](Context& c) { return c.b.map(Fn::gelu, c.input(0)); });
  table.add("com.microsoft.BiasGelu", +[](Context& c) { return c.b.map(Fn::gelu, biased_input(c)); });
  table.add("com.microsoft.FastGelu", +[](Context& c) { return c.b.map(Fn::gelu_tanh, biased_input(c)); });
  table.add("com.microsoft.QuickGelu", rounded_once<quick_gelu>);
  table.add("com.microsoft.GemmFastGelu", gemm_fast_gelu);
  table.add("com.microsoft.SwiGLU", clamped_swiglu);
  table.add("com.microsoft.ScaledSiLU", rounded_once<scaled_silu>);
  table.add("com.microsoft.GatedAdd", gated_add);
  table.add("com.microsoft.LinearAttentionGate", linear_attention_gate);
  table.add("com.microsoft.BiasSplitGelu", bias_split_gelu);
  table.add("com.microsoft.BiasAdd", +[](Context& c) { return c.b.add(biased_input(c), c.input(2)); });
}

}  // namespace ingot::lowering
