#include "lower/math/activations.h"

#include "lower/idioms.h"

namespace ingot::lowering {

Value leaky_relu(Builder& b, Value x, double alpha) { return b.select(b.less(x, 0), b.mul(x, alpha), x); }
Value thresholded_relu(Builder& b, Value x, double alpha) { return masked(b, b.less(alpha, x), x); }

Value hard_sigmoid(Builder& b, Value x, double alpha, double beta) {
  return clamped(b, b.add(b.mul(x, alpha), beta), 0, 1);
}

Value elu(Builder& b, Value x, double alpha) {
  return b.select(b.less(x, 0), scaled(b, b.map(Fn::expm1, x), alpha), x);
}

Value softsign(Builder& b, Value x) { return b.div(x, b.add(b.map(Fn::abs, x), 1)); }

Value softplus(Builder& b, Value x) {
  return b.add(b.max(x, 0), b.map(Fn::log1p, b.map(Fn::exp, b.map(Fn::neg, b.map(Fn::abs, x)))));
}

namespace {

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

}  // namespace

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
  table.add("com.microsoft.BiasSplitGelu", bias_split_gelu);
  table.add("com.microsoft.BiasAdd", +[](Context& c) { return c.b.add(biased_input(c), c.input(2)); });
}

}  // namespace ingot::lowering
