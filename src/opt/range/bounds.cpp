// Range analysis: one forward pass of abstract interpretation. Each value gets a proven interval, which shows
// what cannot overflow float16, and an estimate of its scale as a power of the inputs' scale, which
// underflow.cpp uses to guess what may vanish. Loops are not iterated to a fixed point: what crosses into a
// body is unbounded.
#include "opt/range/bounds.h"

#include <cmath>

#include "base/elements.h"
#include "opt/match.h"
#include "opt/range/ranges.h"
#include "weights/statistics.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
/// Estimates compound with depth, and are cut off here to stay finite.
constexpr double largest_scale = 1e30;
/// An estimate that a deep graph shrank to 0 would pass for that of exact zeros.
constexpr double smallest_scale = 1e-100;

Bounds between(double low, double high) { return {low, high}; }

/// With the estimates of `like`.
Bounds between(double low, double high, Bounds like) {
  like.low = low;
  like.high = high;
  return like;
}

Bounds of_type(DType type) {
  if (type == DType::boolean) return between(0, 1);
  if (is_float(type) && bits_of(type) >= 16) return {};
  Bounds bounds = between(lowest_value(type), largest_value(type));
  // Codes are scaled to fill their type.
  if (bits_of(type) <= 16) bounds.scale = bounds.magnitude();
  return bounds;
}

Bounds of_constant(const Weight& tensor) {
  constexpr std::int64_t most_converted = 1 << 16;
  if (tensor.elements() == 0) return between(0, 0);
  if (tensor.dtype() != DType::f32 && tensor.elements() > most_converted) return of_type(tensor.dtype());
  const Extremes extremes = extremes_of(converted(tensor, DType::f32));
  Bounds bounds = between(extremes.low, extremes.high);
  bounds.scale = bounds.magnitude();
  return bounds;
}

/// Zero times an unbounded number is zero, or else NaN.
double times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

Bounds negated(const Bounds& x) { return between(-x.high, -x.low, x); }

Bounds sum(const Bounds& a, const Bounds& b) {
  // The term of the lower power outlasts the other as inputs shrink, unless it is next to nothing anyway.
  const auto counts = [](const Bounds& x) { return x.fades || x.power > 0 || x.sets_scale(); };
  Bounds result = !counts(b) || (counts(a) && a.power <= b.power) ? a : b;
  result.scale = std::max(a.scale, b.scale);
  if (counts(a) && counts(b)) {
    result.fades = a.fades && b.fades;
    result.decays = a.decays && b.decays;
  }
  // As in softplus, a rectified term may be zero throughout.
  if (a.low == 0 && b.low == 0 && (a.decays || b.decays)) result.fades = result.decays = true;
  return between(a.low + b.low, a.high + b.high, result);
}

Bounds product(const Bounds& a, const Bounds& b) {
  const auto [low, high] =
      std::minmax({times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return {low, high, a.scale * b.scale, a.power + b.power, a.fades || b.fades, a.decays || b.decays};
}

Bounds reciprocal(const Bounds& x) {
  Bounds result;
  if (x.low >= 0) result = between(1 / x.high, x.low > 0 ? 1 / x.low : infinity);
  if (x.high < 0) result = between(1 / x.high, 1 / x.low);
  // A generous estimate of a divisor would be a mean one of the quotient.
  result.scale = x.least_magnitude() > 0 ? 1 / x.least_magnitude() : 1;
  return result;
}

Bounds root(const Bounds& x) {
  return {std::sqrt(std::max(x.low, 0.0)),
          std::sqrt(std::max(x.high, 0.0)),
          std::sqrt(x.scale),
          x.power / 2,
          x.fades,
          x.decays};
}

/// For a value whose elements each come from one or the other.
Bounds either(const Bounds& a, const Bounds& b) {
  return {std::min(a.low, b.low),     std::max(a.high, b.high), std::max(a.scale, b.scale),
          std::max(a.power, b.power), a.fades || b.fades,       a.decays || b.decays};
}

/// An upper bound on a count that is positive.
double at_most(const Dim& count) {
  const std::optional<std::int64_t> known = known_number(count);
  return known ? static_cast<double>(*known) : infinity;
}

Bounds of_norm(const op::Normalize& norm, const Shape& shape, const Bounds& x) {
  Dim length = 1;
  for (const int axis : norm.axes) length *= shape[axis];
  const double reach = std::sqrt(at_most(length));
  Bounds result = between(-reach, reach);
  // An operand that is far below the root of epsilon is only scaled.
  const double floor = std::sqrt(norm.epsilon);
  if (!(floor > 0)) return result;
  result.power = x.power;
  result.scale = x.power > 0 ? x.scale / floor : std::min(1.0, x.scale / floor);
  return result;
}

}  // namespace

ValueBounds::ValueBounds(const Graph& graph) {
  for (const Value& input : graph.inputs()) {
    if (is_float(input.dtype()) && bits_of(input.dtype()) >= 16) bounds_[input] = {.power = 1, .fades = true};
  }
  add_graph(graph);
}

void ValueBounds::add_graph(const Graph& graph) {
  for (const auto& node : graph.nodes()) {
    if (!subgraphs(node->op).empty()) {
      add_control_flow(*node);
    } else if (!node->types.empty() && !node->as<op::Input>()) {
      Bounds bounds = of_node(*node);
      // Opposite infinities give NaN, and a narrow type wraps or saturates.
      const Bounds type = of_type(node->types[0].dtype);
      if (!(bounds.low >= type.low && bounds.high <= type.high))
        bounds = between(type.low, type.high, bounds);
      bounds.scale =
          std::min({bounds.scale, largest_scale, bounds.power > 0 ? infinity : bounds.magnitude()});
      if (bounds.scale > 0) bounds.scale = std::max(bounds.scale, smallest_scale);
      bounds_[node->result()] = bounds;
    }
  }
}

/// Only the estimates cross a subgraph's edge, since a loop's state may grow without bound.
void ValueBounds::add_control_flow(Node& node) {
  const auto estimate = [&](Value to, const Bounds& like) {
    if (is_float(to.dtype())) bounds_[to] = between(-infinity, infinity, like);
  };
  const auto* loop = node.as<op::Loop>();
  const bool follows_inputs = std::ranges::any_of(node.inputs, [&](Value x) { return (*this)(x).power > 0; });
  const std::vector<Graph*> bodies = subgraphs(node.op);
  for (const Graph* body : bodies) {
    for (int i = 0; i < std::ssize(body->inputs()); ++i) {
      Bounds given = (*this)(node.inputs[i + 1]);
      // A state that starts as zeros takes on the scale of what feeds it.
      if (loop != nullptr && i <= loop->state_count && given.scale == 0)
        given = follows_inputs ? Bounds{.power = 1, .fades = true} : Bounds();
      estimate(body->inputs()[i], given);
    }
    add_graph(*body);
  }
  const std::size_t first = loop != nullptr ? 1 : 0;
  for (std::size_t i = first; i < bodies[0]->outputs().size(); ++i) {
    estimate(node.result(static_cast<int>(i - first)),
             either((*this)(bodies.front()->outputs()[i]), (*this)(bodies.back()->outputs()[i])));
  }
}

Bounds ValueBounds::operator()(Value value) const {
  const auto known = bounds_.find(value);
  return known != bounds_.end() ? known->second : of_type(value.dtype());
}

Bounds ValueBounds::of_node(const Node& node) const {
  const DType type = node.types[0].dtype;
  const auto operand = [&](int i) { return (*this)(node.inputs[i]); };
  if (const auto* constant = node.as<op::Constant>()) return of_constant(constant->value);
  if (const auto* elementwise = node.as<op::Elementwise>()) return of_function(node, elementwise->fn);
  if (is_view(node.op) || node.as<op::Gather>() || node.as<op::Sort>()) return operand(0);
  if (node.as<op::Cast>() && is_float(type) && bits_of(type) >= 16) return operand(0);
  if (node.as<op::Dequantize>()) return product(sum(operand(0), negated(operand(2))), operand(1));
  if (node.as<op::Concat>() || node.as<op::Pad>()) {
    Bounds all = operand(0);
    for (const Value& part : node.inputs) all = either(all, (*this)(part));
    return all;
  }
  if (sums_products(node)) return of_product(node);
  if (reduction_of(node)) return of_reduction(node);
  if (node.as<op::Recurrent>()) return between(-infinity, infinity, operand(0));
  if (const auto* bag = node.as<op::EmbeddingBag>()) {
    const Bounds terms = bag->has_weights ? product(operand(0), (*this)(node.inputs.back())) : operand(0);
    return product(
        terms, between(0, bag->mode == op::EmbeddingBag::Mode::sum ? at_most(node.inputs[1].dim(-1)) : 1));
  }
  if (node.as<op::Attention>()) return either(operand(2), {.low = 0, .high = 0, .scale = 0});
  if (const auto* norm = node.as<op::Normalize>()) return of_norm(*norm, node.types[0].shape, operand(0));
  if (const auto* softmax = node.as<op::Softmax>())
    return softmax->log ? between(-infinity, 0) : between(0, 1);
  return node.as<op::Random>() ? between(0, 1) : of_type(type);
}

Bounds ValueBounds::of_function(const Node& node, Fn fn) const {
  const Bounds a = (*this)(node.inputs[0]);
  const Bounds b = (*this)(node.inputs.back());
  if (!is_float(node.types[0].dtype) && fn != Fn::add && fn != Fn::sub && fn != Fn::mul)
    return of_type(node.types[0].dtype);
  switch (fn) {
    case Fn::neg: return negated(a);
    case Fn::abs: return between(a.least_magnitude(), a.magnitude(), a);
    case Fn::add: return sum(a, b);
    case Fn::sub: return sum(a, negated(b));
    case Fn::mul: {
      Bounds result = product(a, b);
      if (node.inputs[0] == node.inputs[1]) result.low = a.least_magnitude() * a.least_magnitude();
      return result;
    }
    case Fn::div: {
      Bounds factor = reciprocal(b);
      factor.fades = factor.decays = b.magnitude() > 1 / least_normal_half && !is_count(node.inputs[1]) &&
                                     !node.inputs[1].node->is_constant;
      return product(a, factor);
    }
    case Fn::min:
      return between(std::min(a.low, b.low), std::min(a.high, b.high), b.fades ? either(a, b) : a);
    case Fn::max:
      return between(std::max(a.low, b.low), std::max(a.high, b.high), b.fades ? either(a, b) : a);
    case Fn::select: return either((*this)(node.inputs[1]), b);
    case Fn::sqrt: return root(a);
    case Fn::rsqrt: return reciprocal(root(a));
    case Fn::exp: return {.low = std::exp(a.low), .high = std::exp(a.high), .fades = true, .decays = true};
    case Fn::sigmoid: return {.low = 0, .high = 1, .fades = true, .decays = true};
    case Fn::expm1: return between(std::expm1(a.low), std::expm1(a.high), a);
    case Fn::log1p: return between(std::log1p(std::max(a.low, -1.0)), std::log1p(std::max(a.high, -1.0)), a);
    case Fn::log: return between(std::log(std::max(a.low, 0.0)), std::log(std::max(a.high, 0.0)));
    case Fn::tanh:
    case Fn::erf:
    case Fn::sin: return between(-1, 1, a);
    case Fn::asin:
    case Fn::atan: return between(-2, 2, a);
    case Fn::cos:
    case Fn::sign: return between(-1, 1);
    case Fn::acos: return between(0, 4);
    case Fn::silu:
    case Fn::gelu:
    case Fn::gelu_tanh: return between(-0.3, std::max(a.high, 0.0), a);
    case Fn::floor:
    case Fn::ceil:
    case Fn::round: return between(std::floor(a.low), std::ceil(a.high));
    case Fn::rem: return between(-b.magnitude(), b.magnitude(), a);
    case Fn::pow: {
      const double exponent = scalar_of(node.inputs[1]).value_or(0);
      if (exponent <= 0) return {};
      const double reach = std::pow(a.magnitude(), exponent);
      return {a.low >= 0 ? 0 : -reach, reach,   std::pow(a.scale, exponent),
              a.power * exponent,      a.fades, a.decays};
    }
    default: return {};
  }
}

Bounds ValueBounds::of_weights(const Node& product) const {
  const WeightEncoding* encoding = weight_encoding(product.op);
  if (encoding == nullptr) return (*this)(product.inputs[1]);
  Bounds codes = of_type(encoding->code);
  codes.scale = (codes.high - codes.low) / 2;
  const Bounds zeros =
      encoding->has_zeros ? (*this)(product.inputs[3]) : between(encoding->zero, encoding->zero);
  return opt::product(sum(codes, negated(zeros)), (*this)(product.inputs[2]));
}

Bounds ValueBounds::of_product(const Node& node) const {
  const Value x = node.inputs[0];
  const Value w = node.inputs[1];
  Bounds factor = of_weights(node);
  const Dim terms = node.as<op::Conv>() ? ingot::product(std::span(w.shape()).subspan(1)) : x.dim(-1);
  ChannelNorms norms = {times(factor.magnitude(), at_most(terms)),
                        factor.scale * std::sqrt(static_cast<double>(terms.sample()))};
  const Weight* weights = constant_of(w);
  if (weights != nullptr && weights->dtype() == DType::f32)
    norms = channel_norms(*weights, output_axis_of_weights(node));
  factor.scale = norms.l2;
  Bounds result = product((*this)(x), between(factor.low >= 0 ? 0 : -norms.l1, norms.l1, factor));
  return between(std::min(result.low, 0.0), std::max(result.high, 0.0), result);
}

Bounds ValueBounds::of_reduction(const Node& node) const {
  const auto [combine, terms] = reduction_of(node).value();
  const Bounds x = (*this)(node.inputs[0]);
  if (combine == Combine::product) return {.fades = true, .decays = true};
  if (combine != Combine::sum) return x;
  // A pool's window may hold padding alone.
  const double fewest = node.as<op::Pool>() ? 0 : 1;
  return product(x, {fewest, at_most(terms), static_cast<double>(terms.sample())});
}

std::optional<Reduction> reduction_of(const Node& node) {
  Reduction reduction;
  if (const auto* reduce = node.as<op::Reduce>()) {
    reduction.combine = reduce->combine;
    for (const int axis : reduce->axes) reduction.terms *= node.inputs[0].dim(axis);
  } else if (const auto* pool = node.as<op::Pool>()) {
    reduction.combine = pool->combine;
    for (const WindowAxis& axis : pool->window) reduction.terms *= axis.size;
  } else if (const auto* scan = node.as<op::Scan>()) {
    reduction = {scan->combine, node.inputs[0].dim(-1)};
  } else {
    return std::nullopt;
  }
  return reduction;
}

bool is_count(Value value) {
  const Value source = view_chain(value).source;
  return source.as<op::Cast>() && !is_float(source.input(0).dtype());
}

int output_axis_of_weights(const Node& product) {
  return product.as<op::Conv>() ? 0 : product.inputs[1].rank() - 1;
}

}  // namespace ingot::opt
