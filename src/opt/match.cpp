#include "opt/match.h"

#include <algorithm>
#include <cmath>

namespace ingot::opt {
namespace {

bool is_real(DType type) { return is_float(type) && is_arithmetic(type); }

/// Larger offsets and steps could overflow when ramps are combined, and index nothing.
constexpr std::int64_t largest_ramp_number = std::int64_t{1} << 30;

bool is_moderate(const Dim& number) {
  return number.sample() > -largest_ramp_number && number.sample() < largest_ramp_number;
}

std::optional<Ramp> constant_ramp(const Weight& tensor) {
  constexpr std::int64_t most_elements_read = 1 << 20;
  if (tensor.elements() == 0 || tensor.elements() > most_elements_read) return std::nullopt;
  const std::vector<std::int64_t> values = tensor.to_integers();
  const auto [lowest, highest] = std::ranges::minmax(values);
  if (!is_moderate(lowest) || !is_moderate(highest)) return std::nullopt;
  const Extents strides = row_major_strides(tensor.shape());
  Ramp ramp{values[0], Shape(tensor.rank())};
  // Each axis repeats the block of the axes after it, moved by its step.
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    const std::int64_t block = strides[axis];
    if (tensor.shape()[axis] > 1) ramp.steps[axis] = values[block] - values[0];
    for (std::int64_t i = block; i < block * tensor.shape()[axis]; ++i) {
      if (values[i] - values[i - block] != ramp.steps[axis].sample()) return std::nullopt;
    }
  }
  return ramp;
}

std::optional<Ramp> reshaped_ramp(const Ramp& ramp, const Shape& from, const Shape& to) {
  Ramp result{ramp.offset, Shape(to.size())};
  for (const AxisGroup& group : reshape_groups(from, to)) {
    if (group.from.empty()) return std::nullopt;
    Dim step = ramp.steps[group.from.back()];
    for (auto axis = group.from.rbegin(); axis != group.from.rend(); step *= from[*axis++]) {
      if (step != ramp.steps[*axis]) return std::nullopt;
    }
    step = ramp.steps[group.from.back()];
    for (auto axis = group.to.rbegin(); axis != group.to.rend(); step *= to[*axis++]) {
      result.steps[*axis] = step;
    }
  }
  return result;
}

std::optional<Ramp> ramp_within(Value value, int depth);

std::optional<Ramp> computed_ramp(Value value, int depth) {
  if (const auto* sizes = value.as<op::Sizes>(); sizes && sizes->values.size() == 1) {
    return Ramp{sizes->values[0], Shape(value.rank())};
  }
  if (const Weight* tensor = constant_of(value)) return constant_ramp(*tensor);
  if (value.as<op::Iota>()) return Ramp{0, {value.dim(0) == 1 ? 0 : 1}};
  const bool is_sum = value.is(Fn::add) || value.is(Fn::sub);
  if (depth == 0 || !(is_sum || value.is(Fn::mul) || is_view(value.node->op))) return std::nullopt;
  std::optional<Ramp> ramp = ramp_within(value.input(0), depth - 1);
  if (!ramp) return std::nullopt;
  if (is_view(value.node->op)) return viewed_ramp(*ramp, value);
  const std::optional<Ramp> other = ramp_within(value.input(1), depth - 1);
  if (!other) return std::nullopt;
  if (is_sum) {
    const std::int64_t sign = value.is(Fn::add) ? 1 : -1;
    ramp->offset += other->offset * sign;
    for (int axis = 0; axis < value.rank(); ++axis) ramp->steps[axis] += other->steps[axis] * sign;
    return ramp;
  }
  if (other->steps != Shape(value.rank())) return std::nullopt;
  ramp->offset *= other->offset;
  for (Dim& step : ramp->steps) step *= other->offset;
  return ramp;
}

std::optional<Ramp> ramp_within(Value value, int depth) {
  if (value.dtype() != DType::i64 || is_empty(value)) return std::nullopt;
  std::optional<Ramp> ramp = computed_ramp(value, depth);
  const bool moderate =
      ramp && is_moderate(ramp->offset.sample()) && std::ranges::all_of(ramp->steps, is_moderate);
  return moderate ? ramp : std::nullopt;
}

}  // namespace

Value unbroadcast(Value value) { return value.as<op::Broadcast>() ? value.input(0) : value; }

Value uncast(Value value) {
  // Down and up again is the longest run that exporters write.
  for (int count = 0; count < 2; ++count) {
    const auto* cast = value.as<op::Cast>();
    if (cast == nullptr || cast->saturate || !is_real(cast->to) || !is_real(value.input(0).dtype())) break;
    value = value.input(0);
  }
  return value;
}

const Weight* constant_of(Value value) {
  const auto* constant = value.as<op::Constant>();
  return constant != nullptr ? &constant->value : nullptr;
}

std::optional<double> scalar_of(Value value) {
  const Value source = unbroadcast(value);
  const Weight* tensor = constant_of(source);
  return tensor != nullptr && tensor->elements() == 1 ? uniform_value(source) : std::nullopt;
}

std::optional<std::vector<double>> channel_values(Value value, int axis) {
  const Weight* tensor = constant_of(unbroadcast(value));
  if (tensor == nullptr || !value.dim(axis).is_constant() || tensor->elements() == 0 ||
      tensor->elements() != tensor->shape()[axis]) {
    return std::nullopt;
  }
  std::vector<double> values = tensor->to_doubles();
  values.resize(value.dim(axis).sample(), double{values[0]});
  return values;
}

Value channel_constant(Builder& builder, const std::vector<double>& values, const TensorType& type,
                       int axis) {
  Extents shape(type.rank(), 1);
  shape[axis] = std::ssize(values);
  return builder.broadcast(builder.constant(Tensor::from_doubles(type.dtype, shape, values)), type.shape);
}

std::array<std::pair<Value, Value>, 2> either_order(Value value) {
  return {{{value.input(0), value.input(1)}, {value.input(1), value.input(0)}}};
}

std::optional<Scaled> as_scaled(Value value) {
  if (!is_float(value.dtype()) || !(value.is(Fn::mul) || value.is(Fn::div))) return std::nullopt;
  const std::optional<double> number = scalar_of(value.input(1));
  if (!number || !std::isnormal(*number)) return std::nullopt;
  return Scaled{value.input(0), value.is(Fn::mul) ? *number : 1 / *number};
}

bool is_power_of_two(double number) {
  int exponent = 0;
  return std::fabs(std::frexp(number, &exponent)) == 0.5;
}

bool is_close(double value, double exact, DType type) {
  // Two roundings to the type; in float32, the five or six digits that model sources spell out.
  const double tolerance = type == DType::bf16  ? 0x1p-7
                           : type == DType::f16 ? 0x1p-10
                           : type == DType::f32 ? 1e-5
                                                : 1e-14;
  return std::fabs(value - exact) <= tolerance * std::fabs(exact);
}

std::optional<std::int64_t> known_number(const Dim& dim) {
  return dim == dim.sample() ? std::optional(dim.sample()) : std::nullopt;
}

bool is_at_most(const Dim& a, const Dim& b) { return a.sample() <= b.sample() && known_number(b - a); }

std::optional<Ramp> as_ramp(Value value) {
  constexpr int deepest = 8;
  return ramp_within(value, deepest);
}

std::optional<Ramp> as_flat_ramp(Value value) {
  std::optional<Ramp> ramp = as_ramp(value);
  if (ramp) ramp = reshaped_ramp(*ramp, value.shape(), {value.type().elements()});
  return ramp && ramp->steps[0].is_constant() ? ramp : std::nullopt;
}

std::optional<Ramp> viewed_ramp(Ramp ramp, Value view) {
  if (view.as<op::Reshape>()) return reshaped_ramp(ramp, view.input(0).shape(), view.shape());
  const std::vector<Dim> steps = ramp.steps;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (const auto* transpose = view.as<op::Transpose>())
      ramp.steps[axis] = steps[transpose->permutation[axis]];
    if (const auto* slice = view.as<op::Slice>()) {
      if (!is_moderate(slice->steps[axis])) return std::nullopt;
      ramp.offset += slice->starts[axis] * steps[axis];
      ramp.steps[axis] = view.dim(axis) == 1 ? Dim(0) : steps[axis] * slice->steps[axis];
    }
  }
  return ramp;
}

std::vector<AxisGroup> reshape_groups(const Shape& from, const Shape& to) {
  std::vector<AxisGroup> groups;
  AxisGroup group;
  Dim from_size = 1;
  Dim to_size = 1;
  for (int i = 0, j = 0; i < std::ssize(from) || j < std::ssize(to);) {
    const bool from_lags = from_size.sample() != to_size.sample() ? from_size.sample() < to_size.sample()
                                                                  : group.from.size() <= group.to.size();
    const bool takes_from = j == std::ssize(to) || (i < std::ssize(from) && from_lags);
    const int axis = takes_from ? i++ : j++;
    const Dim& size = (takes_from ? from : to)[axis];
    if (size == 1) continue;
    (takes_from ? group.from : group.to).push_back(axis);
    (takes_from ? from_size : to_size) *= size;
    if (from_size == to_size) {
      groups.push_back(std::exchange(group, {}));
      from_size = to_size = 1;
    }
  }
  if (!group.from.empty() || !group.to.empty()) groups.push_back(group);
  return groups;
}

Value ViewChain::applied_to(Builder& builder, Value other) const {
  for (const Node* view : views) other = builder.emit(view->op, {other});
  return other;
}

ViewChain view_chain(Value value) {
  constexpr std::size_t most_views = 8;
  ViewChain chain{value, {}};
  while (is_view(chain.source.node->op) && chain.views.size() < most_views) {
    chain.views.insert(chain.views.begin(), chain.source.node);
    chain.source = chain.source.input(0);
  }
  return chain;
}

}  // namespace ingot::opt
