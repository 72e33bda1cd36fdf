#include "support/random_graph.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ir/builder.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

/// Keeps the reference evaluator and the simulator quick.
constexpr std::int64_t most_elements = 3000;

std::vector<Tensor> random_inputs(const Graph& graph, Bindings bindings, std::uint64_t seed) {
  std::vector<Tensor> inputs;
  for (const Value& input : graph.inputs()) {
    inputs.push_back(
        random_tensor(input.dtype(), evaluate(input.shape(), bindings), seed * 8 + inputs.size()));
  }
  return inputs;
}

class Generator {
 public:
  Generator(Graph& graph, std::uint64_t seed, DType dtype)
      : graph_(graph), b_(graph), engine_(seed), dtype_(dtype) {}

  void run() {
    const bool is_symbolic = one_in(3);
    for (int i = between(1, 2); i > 0; --i) values_.push_back(input(is_symbolic));
    const std::size_t input_count = values_.size();
    for (const std::size_t count = input_count + between(3, 9); values_.size() < count;) {
      b_.set_origin(std::make_shared<const std::string>("step" + std::to_string(values_.size())));
      const Value value = computed(viewed(one_in(3) ? any_value() : values_.back()));
      if (value.type().elements().sample() <= most_elements) values_.push_back(value);
    }
    std::vector<Value> outputs = {values_.back()};
    for (std::size_t i = input_count; i + 1 < values_.size(); ++i) {
      if (values_[i].node->uses == 0 || one_in(5)) outputs.push_back(values_[i]);
    }
    outputs.push_back(viewed(any_value()));
    graph_.set_outputs(std::move(outputs));
  }

 private:
  int between(std::int64_t low, std::int64_t high) {
    return static_cast<int>(low + engine_() % (high - low + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  int any_axis(Value x) { return between(0, x.rank() - 1); }
  Value any_value() { return values_[between(0, std::ssize(values_) - 1)]; }

  template <class T>
  T any_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  std::vector<int> some_axes(Value x) {
    const int certain = any_axis(x);
    std::vector<int> axes;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (axis == certain || one_in(3)) axes.push_back(axis);
    }
    return axes;
  }

  Value input(bool is_symbolic) {
    Shape shape(any_of({2, 3, 4, 4}));
    for (Dim& size : shape) size = any_of({1, 2, 3, 3, 4, 5, 6, 7, 8});
    for (int i = is_symbolic ? between(1, 2) : 0; i > 0; --i) {
      Symbols& symbols = *graph_.symbols();
      Dim& size = shape[between(0, std::ssize(shape) - 1)];
      if (size.is_constant()) size = symbols.add_size("n" + std::to_string(symbols.count()), between(3, 7));
    }
    return graph_.add_input({dtype_, shape}, "x" + std::to_string(values_.size()));
  }

  Value weights(const Extents& shape, double spread = 1) {
    return b_.constant(random_tensor(dtype_, shape, engine_(), spread));
  }

  /// A constant that broadcasts to x.
  Value operand_for(Value x) {
    Extents shape(x.rank(), 1);
    for (const int axis : some_axes(x)) shape[axis] = x.dim(axis).is_constant() ? x.dim(axis).sample() : 1;
    return weights(shape);
  }

  /// A value of x's shape, from earlier in the graph if there is one.
  Value partner_for(Value x) {
    for (const Value& value : values_) {
      if (value != x && value.shape() == x.shape() && !one_in(3)) return value;
    }
    const int axis = any_axis(x);
    return one_in(2) ? b_.broadcast(operand_for(x), x.shape())
                     : b_.slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1);
  }

  Value viewed(Value x) {
    for (int i = any_of({0, 0, 1, 1, 2, 3}); i > 0; --i) {
      x = (this->*any_of({&Generator::transposed, &Generator::sliced, &Generator::reshaped,
                          &Generator::repeated}))(x);
    }
    return x;
  }

  Value transposed(Value x) {
    std::vector<int> permutation(x.rank());
    std::iota(permutation.begin(), permutation.end(), 0);
    for (int i = 1; i < x.rank(); ++i) std::swap(permutation[i], permutation[between(0, i)]);
    return b_.transpose(x, permutation);
  }

  Value sliced(Value x) {
    const int axis = any_axis(x);
    const Dim& size = x.dim(axis);
    const int skipped = between(0, std::min<std::int64_t>(2, size.sample() - 1));
    const int step = any_of({1, 1, 2, 3, -1, -2});
    Dim length = ceil_div(size - skipped, std::abs(step));
    if (length.sample() > 2 && one_in(2)) length = length - 1;
    return b_.slice(x, axis, step > 0 ? skipped : size - 1 - skipped, length, step);
  }

  /// Merges two axes, splits one, or both.
  Value reshaped(Value x) {
    Shape shape = x.shape();
    if (shape.size() > 1 && (shape.size() > 4 || one_in(2))) {
      const int axis = between(1, std::ssize(shape) - 1);
      shape[axis - 1] *= shape[axis];
      shape.erase(shape.begin() + axis);
    }
    if (shape.size() < 5 && one_in(2)) {
      const int axis = between(0, std::ssize(shape) - 1);
      const std::int64_t factor = std::gcd(shape[axis].known_divisor(), any_of({1, 2, 3, 4, 6}));
      shape[axis] = *exact_div(shape[axis], factor);
      shape.insert(shape.begin() + axis + between(0, 1), factor);
    }
    return b_.reshape(x, shape);
  }

  Value repeated(Value x) {
    if (x.type().elements().sample() * 3 > most_elements) return x;
    Shape shape = x.shape();
    const int axis = any_axis(x);
    if (shape[axis] != 1 && shape.size() > 4) return x;
    if (shape[axis] != 1) shape.insert(shape.begin() + axis, 1);
    x = b_.reshape(x, shape);
    shape[axis] = between(2, 3);
    return b_.broadcast(x, shape);
  }

  /// x with leading axes merged or added.
  Value with_rank(Value x, int rank) {
    Shape shape = x.shape();
    for (; std::ssize(shape) > rank; shape.erase(shape.begin())) shape[1] *= shape[0];
    shape.insert(shape.begin(), rank - shape.size(), 1);
    return b_.reshape(x, shape);
  }

  Value computed(Value x) {
    using G = Generator;
    return (this->*any_of({&G::activated, &G::combined, &G::combined, &G::convolved, &G::convolved,
                           &G::pooled, &G::multiplied, &G::multiplied, &G::reduced, &G::softmax,
                           &G::normalized, &G::padded, &G::gathered, &G::joined, &G::joined}))(x);
  }

  Value activated(Value x) {
    if (one_in(4)) return b_.max(x, 0.0);
    if (one_in(6)) return b_.select(b_.less(x, 0.0), b_.mul(x, 0.125), x);
    return b_.map(any_of({Fn::neg, Fn::abs, Fn::tanh, Fn::sigmoid, Fn::silu, Fn::gelu, Fn::erf}), x);
  }

  Value combined(Value x) {
    const Value other = one_in(2) ? operand_for(x) : partner_for(x);
    const Fn fn = any_of({Fn::add, Fn::add, Fn::sub, Fn::mul, Fn::min, Fn::max});
    // Products of products would grow without bound.
    return b_.map(fn, x, fn == Fn::mul ? b_.map(Fn::tanh, other) : other);
  }

  /// What usually follows a product.
  Value with_epilogue(Value x, int channel_axis) {
    Extents channels(x.rank(), 1);
    channels[channel_axis] = x.dim(channel_axis).sample();
    if (!one_in(3)) x = b_.add(x, weights(channels));
    if (one_in(4)) x = b_.mul(x, weights(channels));
    return one_in(2) ? activated(x) : x;
  }

  /// Every window holds an element of x.
  std::vector<WindowAxis> window_over(Value x, bool dilates) {
    std::vector<WindowAxis> window(x.rank() - 2);
    for (int i = 0; i < std::ssize(window); ++i) {
      const Dim& size = x.dim(i + 2);
      WindowAxis& axis = window[i];
      axis.size = between(1, std::min<std::int64_t>(3, size.sample()));
      axis.stride = any_of({1, 1, 2});
      axis.dilation = dilates && size.sample() >= 5 ? between(1, 2) : 1;
      axis.pad = between(0, axis.size - 1);
      const Dim padded = size + axis.pad + between(0, axis.size - 1);
      axis.output = floor_div(padded - (axis.size - 1) * axis.dilation - 1, axis.stride) + 1;
    }
    return window;
  }

  Value convolved(Value x) {
    x = with_rank(x, one_in(4) ? 3 : 4);
    if (!x.dim(1).is_constant()) x = b_.move_axis(x, 1, 0);
    if (!x.dim(1).is_constant()) return pooled(x);
    const std::int64_t channels = x.dim(1).sample();
    op::Conv conv{window_over(x, /*dilates=*/true), 1, false, dtype_};
    if (one_in(3)) conv.groups = one_in(2) ? channels : std::gcd(channels, 2);
    Extents shape = {conv.groups * (conv.groups == 1 ? any_of({1, 3, 5, 8}) : between(1, 2)),
                     channels / conv.groups};
    std::int64_t terms = shape[1];
    for (const WindowAxis& axis : conv.window) terms *= shape.emplace_back(axis.size);
    return with_epilogue(b_.emit(conv, {x, weights(shape, 1 / std::sqrt(terms))}), 1);
  }

  Value pooled(Value x) {
    x = with_rank(x, one_in(4) ? 3 : 4);
    const Combine combine = any_of({Combine::max, Combine::sum});
    const Value pool = b_.emit(op::Pool{combine, window_over(x, combine == Combine::sum)}, {x});
    return combine == Combine::sum ? b_.mul(pool, 0.5) : pool;
  }

  Value multiplied(Value x) {
    x = with_rank(x, std::clamp(x.rank(), 2, 4));
    const std::int64_t depth = x.dim(-1).sample();
    if (!x.dim(-1).is_constant() || one_in(3)) {
      return b_.div(b_.matmul(x, b_.move_axis(b_.map(Fn::tanh, partner_for(x)), -1, -2)),
                    static_cast<double>(depth));
    }
    const auto layer = [&] {
      const std::int64_t width = any_of({1, 3, 5, 8, 16});
      const double spread = 1 / std::sqrt(depth);
      const Value matrix =
          one_in(2) ? weights({depth, width}, spread) : b_.transpose(weights({width, depth}, spread), {1, 0});
      return with_epilogue(b_.matmul(x, matrix), x.rank() - 1);
    };
    const Value first = layer();
    return one_in(4) ? b_.concat({first, layer()}, x.rank() - 1) : first;
  }

  Value reduced(Value x) {
    const Combine combine = any_of({Combine::sum, Combine::sum, Combine::max, Combine::min});
    const std::vector<int> axes = some_axes(x);
    Value result = b_.reduce(combine, x, axes);
    const std::int64_t terms = x.type().elements().sample() / result.type().elements().sample();
    if (combine == Combine::sum) result = b_.div(result, std::sqrt(terms));
    // A second reduction of the same value. It also keeps the sum of x - reversed(x) from being exactly zero,
    // which no relative error can judge.
    if (combine == Combine::sum)
      result = b_.add(result, b_.reduce(Combine::max, one_in(2) ? x : b_.map(Fn::abs, x), axes));
    return one_in(2) ? b_.add(x, result) : result;
  }

  Value softmax(Value x) {
    const int axis = any_axis(x);
    return b_.emit(op::Softmax{axis, one_in(4)}, {x});
  }

  // A large epsilon keeps rounding from being magnified where the elements are nearly equal.
  Value normalized(Value x) {
    const Value norm = b_.emit(op::Normalize{some_axes(x), !one_in(3), 0.125}, {x});
    return b_.add(norm, operand_for(x));
  }

  Value padded(Value x) {
    op::Pad pad{Shape(x.rank(), 0), Shape(x.rank(), 0)};
    for (const int axis : some_axes(x)) {
      pad.before[axis] = between(0, 2);
      pad.after[axis] = between(0, 2);
    }
    return b_.emit(pad, {x, b_.scalar(dtype_, any_of({0.0, 0.0, -1.5}))});
  }

  Value gathered(Value x) {
    const int axis = any_axis(x);
    Extents shape(between(x.rank() > 1 ? 0 : 1, x.rank() < 4 ? 2 : 1));
    for (std::int64_t& size : shape) size = between(1, 3);
    const std::int64_t reach = x.dim(axis).is_constant() ? x.dim(axis).sample() : 1;
    std::vector<std::int64_t> indices(product(to_shape(shape)).sample());
    for (std::int64_t& index : indices) index = between(-reach, reach - 1);
    const Value constant = b_.constant(Tensor::from_integers(DType::i64, shape, indices));
    return b_.gather(x, b_.checked_index(constant, x.dim(axis)), axis);
  }

  Value joined(Value x) {
    const int axis = any_axis(x);
    std::vector<Value> parts = {x};
    if (x.dim(axis).sample() > 2 && one_in(2)) {
      parts = {b_.slice(x, axis, 0, 2), b_.slice(x, axis, 2, x.dim(axis) - 2)};
    }
    for (int i = between(1, 2); i > 0; --i) {
      const Value part = one_in(2) ? activated(x) : partner_for(x);
      parts.insert(one_in(3) ? parts.begin() : parts.end(), part);
    }
    return b_.concat(parts, axis);
  }

  Graph& graph_;
  Builder b_;
  std::mt19937_64 engine_;
  DType dtype_;
  std::vector<Value> values_;
};

}  // namespace

RandomCase random_graph(std::uint64_t seed, DType dtype) {
  const auto graph = std::make_shared<Graph>();
  Generator(*graph, seed, dtype).run();
  graph->tidy();
  const Bindings samples = graph->symbols()->samples();
  return {graph, random_inputs(*graph, samples, seed), {samples.begin(), samples.end()}};
}

std::optional<RandomCase> with_other_sizes(const RandomCase& original, std::uint64_t seed) {
  constexpr int attempts = 20;
  std::mt19937_64 engine(seed);
  std::vector<std::int64_t> bindings = original.bindings;
  const auto holds = [&](const Guard& guard) { return guard.holds(bindings); };
  for (int attempt = 0; attempt < attempts; ++attempt) {
    for (std::int64_t& size : bindings) size = 1 + static_cast<std::int64_t>(engine() % 9);
    if (bindings != original.bindings && std::ranges::all_of(original.graph->symbols()->guards(), holds)) {
      return RandomCase{original.graph, random_inputs(*original.graph, bindings, seed), bindings};
    }
  }
  return std::nullopt;
}

RandomCase with_non_finite_inputs(RandomCase original, std::uint64_t seed) {
  for (Tensor& input : original.inputs) input = with_non_finite_values(input, seed++);
  return original;
}

}  // namespace ingot::testing
