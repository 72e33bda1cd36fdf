#include <algorithm>

#include "base/check.h"
#include "ir/attention.h"
#include "ir/graph.h"
#include "ir/matmul.h"

namespace ingot {
namespace {

#define REQUIRE(condition, ...) ((condition) ? void() : fail<ModelError>(__VA_ARGS__))

using Types = std::vector<TensorType>;

bool same_sizes(std::span<const Dim> a, std::span<const Dim> b) {
  return std::ranges::equal(a, b, decide_equal);
}
bool same_type(const TensorType& a, const TensorType& b) {
  return a.dtype == b.dtype && same_sizes(a.shape, b.shape);
}
bool is_scalar(const TensorType& type, DType dtype) { return type.dtype == dtype && type.rank() == 0; }
bool is_byte_integer(DType type) { return type == DType::i8 || type == DType::u8; }
bool is_real(DType type) { return is_float(type) && is_arithmetic(type); }

void require_axes(const std::vector<int>& axes, const TensorType& x) {
  const bool ascending = std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end();
  REQUIRE(ascending && (axes.empty() || (axes.front() >= 0 && axes.back() < x.rank())),
          "the axes {} do not suit {}", axes, x);
}

void require_combinable(Combine combine, const TensorType& x) {
  REQUIRE(accepts(function_of(combine), x.dtype), "cannot take the {} of {}", combine, x);
}

void require_product_types(const TensorType& a, const TensorType& b, DType result) {
  const bool bytes = is_byte_integer(a.dtype) && is_byte_integer(b.dtype) && result == DType::i32;
  const bool widened = is_float(a.dtype) && bits_of(a.dtype) >= 8 && result == DType::f32;
  const bool plain = result == a.dtype && accepts(Fn::mul, result);
  REQUIRE(bytes || (a.dtype == b.dtype && (widened || plain)), "cannot multiply {} by {} into {}", a, b,
          result);
}

void require_square(const TensorType& a) {
  REQUIRE(a.dtype == DType::f32 || a.dtype == DType::f64, "the matrix must be float32 or float64, not {}", a);
  REQUIRE(a.rank() >= 2 && decide_equal(a.shape.back(), a.shape[a.rank() - 2]),
          "the matrix must be square, but is {}", a);
}

Shape windowed_shape(const TensorType& x, const Dim& channels, const std::vector<WindowAxis>& window) {
  REQUIRE(x.rank() == std::ssize(window) + 2, "a window of {} axes needs an input of rank {}, not {}",
          window.size(), window.size() + 2, x);
  Shape shape = {x.shape[0], channels};
  for (const WindowAxis& axis : window) {
    REQUIRE(axis.size > 0 && axis.stride > 0 && axis.dilation > 0,
            "a window's size, stride and dilation must be positive, but are {}, {} and {}", axis.size,
            axis.stride, axis.dilation);
    REQUIRE(axis.output.sample() >= 0, "a window of {} does not fit the input {}", axis.size, x);
    shape.push_back(axis.output);
  }
  return shape;
}

Types types_of(const std::vector<Value>& values) {
  Types types;
  for (const Value& value : values) types.push_back(value.type());
  return types;
}

class Inference {
 public:
  explicit Inference(std::span<const TensorType* const> inputs) : inputs_(inputs) {}

  Types operator()(const op::Input& o) const { return {o.type}; }
  Types operator()(const op::Constant& o) const { return {{o.value.dtype(), to_shape(o.value.shape())}}; }
  Types operator()(const op::Iota& o) const { return {{DType::i64, {o.length}}}; }
  Types operator()(const op::Random& o) const { return {{DType::f32, o.shape}}; }
  Types operator()(const op::Cast& o) const { return {{o.to, in(0).shape}}; }
  Types operator()(const op::HostCall& o) const { return o.results; }

  Types operator()(const op::Sizes& o) const {
    INGOT_CHECK(is_static(o.shape) && product(o.shape) == std::ssize(o.values));
    return {{DType::i64, o.shape}};
  }

  Types operator()(const op::Elementwise& o) const {
    INGOT_CHECK(count() == arity(o.fn));
    const TensorType& last = in(count() - 1);
    require_one_shape();
    REQUIRE(o.fn != Fn::select || in(0).dtype == DType::boolean, "a condition must be bool, not {}", in(0));
    REQUIRE(count() == 1 || in(count() - 2).dtype == last.dtype,
            "{} needs operands of one type, but has {} and {}", o.fn, in(count() - 2), last);
    REQUIRE(accepts(o.fn, last.dtype), "{} is not defined for {}", o.fn, last);
    return {{gives_boolean(o.fn) ? DType::boolean : last.dtype, last.shape}};
  }

  Types operator()(const op::Bitcast& o) const {
    REQUIRE(size_of(o.to) == size_of(in(0).dtype), "cannot read {} as {}, whose size differs", in(0), o.to);
    return {{o.to, in(0).shape}};
  }

  Types operator()(const op::Quantize&) const {
    require_one_shape();
    REQUIRE(is_real(in(0).dtype) && in(0).dtype == in(1).dtype, "cannot quantize {} by the scale {}", in(0),
            in(1));
    return {in(2)};
  }

  Types operator()(const op::Dequantize&) const {
    require_one_shape();
    REQUIRE(is_real(in(1).dtype) && in(0).dtype == in(2).dtype,
            "cannot dequantize {} by the scale {} and the zero point {}", in(0), in(1), in(2));
    return {in(1)};
  }

  Types operator()(const op::CheckIndex&) const {
    REQUIRE(in(0).dtype == DType::i64, "indices must be int64, not {}", in(0));
    return {in(0)};
  }

  Types operator()(const op::Watch&) const {
    REQUIRE(is_float(in(0).dtype) && (bits_of(in(0).dtype) == 16 || bits_of(in(0).dtype) == 32),
            "only floats of 16 or 32 bits can be watched, not {}", in(0));
    return {in(0)};
  }

  Types operator()(const op::Reshape& o) const {
    REQUIRE(decide_equal(in(0).elements(), product(o.shape)),
            "cannot reshape {} to {}: {} elements are not {}", in(0), o.shape, in(0).elements().sample(),
            product(o.shape).sample());
    return {{in(0).dtype, o.shape}};
  }

  Types operator()(const op::Transpose& o) const {
    std::vector<int> sorted = o.permutation;
    std::ranges::sort(sorted);
    REQUIRE(std::ssize(sorted) == in(0).rank(), "{} is not an order for the axes of {}", o.permutation,
            in(0));
    require_axes(sorted, in(0));
    Shape shape;
    for (const int axis : o.permutation) shape.push_back(in(0).shape[axis]);
    return {{in(0).dtype, shape}};
  }

  Types operator()(const op::Broadcast& o) const {
    const auto fits = [](const Dim& from, const Dim& to) {
      return from == 1 || (from.sample() == to.sample() ? decide_equal(from, to) : decide_equal(from, 1));
    };
    REQUIRE(std::ranges::equal(in(0).shape, o.shape, fits), "cannot broadcast {} to {}", in(0), o.shape);
    return {{in(0).dtype, o.shape}};
  }

  Types operator()(const op::Slice& o) const {
    const TensorType& x = in(0);
    INGOT_CHECK(o.starts.size() == x.shape.size() && o.steps.size() == x.shape.size() &&
                o.shape.size() == x.shape.size());
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (o.shape[axis].sample() <= 0) continue;
      for (const Dim& position : {o.starts[axis], o.starts[axis] + (o.shape[axis] - 1) * o.steps[axis]}) {
        REQUIRE(!decide_less(position, 0) && decide_less(position, x.shape[axis]),
                "position {} is outside axis {} of {}", position, axis, x);
      }
    }
    return {{x.dtype, o.shape}};
  }

  Types operator()(const op::Concat& o) const {
    require_axes({o.axis}, in(0));
    TensorType result = in(0);
    for (int i = 1; i < count(); ++i) {
      TensorType part = in(i);
      if (part.rank() == result.rank()) part.shape[o.axis] = result.shape[o.axis];
      REQUIRE(same_type(part, result), "cannot join {} and {} along axis {}", in(0), in(i), o.axis);
      result.shape[o.axis] += in(i).shape[o.axis];
    }
    return {result};
  }

  Types operator()(const op::Pad& o) const {
    TensorType result = in(0);
    INGOT_CHECK(o.before.size() == result.shape.size() && o.after.size() == result.shape.size());
    REQUIRE(is_scalar(in(1), result.dtype), "cannot pad {} with {}", result, in(1));
    for (int axis = 0; axis < result.rank(); ++axis) {
      INGOT_CHECK(!decide_less(o.before[axis], 0) && !decide_less(o.after[axis], 0));
      result.shape[axis] += o.before[axis] + o.after[axis];
    }
    return {result};
  }

  Types operator()(const op::Gather& o) const {
    require_axes({o.axis}, in(0));
    REQUIRE(in(1).dtype == DType::i64, "indices must be int64, not {}", in(1));
    REQUIRE(in(0).shape[o.axis] != 0 || in(1).elements() == 0, "cannot index axis {} of {}, which is empty",
            o.axis, in(0));
    Shape shape = in(0).shape;
    shape.insert(shape.erase(shape.begin() + o.axis), in(1).shape.begin(), in(1).shape.end());
    return {{in(0).dtype, shape}};
  }

  Types operator()(const op::Scatter& o) const {
    const bool ranks = in(0).rank() == 2 && in(1).rank() == 1 && in(1).dtype == DType::i64;
    REQUIRE(ranks && same_type(in(2), {in(0).dtype, {in(1).shape[0], in(0).shape[1]}}),
            "cannot scatter {} into {} at {}", in(2), in(0), in(1));
    REQUIRE(in(0).shape[0] != 0 || in(1).shape[0] == 0, "cannot scatter into {}, which is empty", in(0));
    if (o.combine) require_combinable(*o.combine, in(0));
    return {in(0)};
  }

  Types operator()(const op::Update&) const {
    const bool ranks = in(1).rank() == 1 && in(1).dtype == DType::i64 && in(2).rank() == 2;
    REQUIRE(ranks && same_type(in(2), {in(0).dtype, {in(1).shape[0], in(2).shape[1]}}),
            "cannot update {} with {} at {}", in(0), in(2), in(1));
    return {in(0), in(1), in(2)};
  }

  Types operator()(const op::Reduce& o) const {
    require_axes(o.axes, in(0));
    require_combinable(o.combine, in(0));
    TensorType result = in(0);
    for (const int axis : o.axes) result.shape[axis] = 1;
    return {result};
  }

  Types operator()(const op::Scan& o) const {
    require_axes({0}, in(0));
    require_combinable(o.combine, in(0));
    return {in(0)};
  }

  Types operator()(const op::Sort& o) const {
    REQUIRE(in(0).rank() > 0 && is_arithmetic(in(0).dtype), "cannot sort {}", in(0));
    REQUIRE(!decide_less(in(0).shape.back(), o.keep), "cannot take {} elements from the last axis of {}",
            o.keep, in(0));
    Shape shape = in(0).shape;
    shape.back() = o.keep;
    return {{in(0).dtype, shape}, {DType::i64, shape}};
  }

  Types operator()(const op::Compact&) const {
    REQUIRE(in(0).rank() == 1 && in(0).dtype == DType::boolean, "a mask must be a bool vector, not {}",
            in(0));
    return {{DType::i64, in(0).shape}, {DType::i64, {}}};
  }

  Types operator()(const op::Nms&) const {
    const Shape& order = in(1).shape;
    REQUIRE(order.size() == 3 && in(1).dtype == DType::i64 &&
                same_type(in(0), {DType::f32, {order[0], order[2], 4}}),
            "the boxes {} do not match scores of shape {}", in(0), order);
    INGOT_CHECK(same_type(in(2), {DType::i64, {order[0], order[1]}}));
    INGOT_CHECK(is_scalar(in(3), DType::i64) && is_scalar(in(4), DType::f32));
    return {{DType::boolean, order}};
  }

  Types operator()(const op::Cholesky&) const {
    require_square(in(0));
    return {in(0), {DType::i64, Shape(in(0).shape.begin(), in(0).shape.end() - 2)}};
  }

  Types operator()(const op::CholeskyInverse&) const {
    require_square(in(0));
    return {in(0)};
  }

  Types operator()(const op::TriangularSolve&) const {
    require_square(in(0));
    const int shared = in(0).rank() - 1;
    REQUIRE(in(1).dtype == in(0).dtype && in(1).rank() == in(0).rank() &&
                same_sizes(std::span(in(0).shape).first(shared), std::span(in(1).shape).first(shared)),
            "the matrix {} does not match the right-hand side {}", in(0), in(1));
    return {in(1)};
  }

  Types operator()(const op::Pool& o) const {
    require_axes({1}, in(0));
    require_combinable(o.combine, in(0));
    return {{in(0).dtype, windowed_shape(in(0), in(0).shape[1], o.window)}};
  }

  Types operator()(const op::MatMul& o) const {
    const TensorType& a = in(0);
    INGOT_CHECK(count() == 1 + weight_operands(o));
    const TensorType b = o.encoding ? decoded_weights(*o.encoding, 2) : in(1);
    require_product_types(a, b, o.result);
    REQUIRE(a.rank() >= 2 && (b.rank() == 2 || b.rank() == a.rank()) &&
                same_sizes(std::span(a.shape).first(b.rank() - 2), std::span(b.shape).first(b.rank() - 2)),
            "cannot multiply {} by {}: their batch axes differ", a, b);
    REQUIRE(decide_equal(a.shape.back(), b.shape[b.rank() - 2]),
            "cannot multiply {} by {}: {} columns meet {} rows", a, b, a.shape.back().sample(),
            b.shape[b.rank() - 2].sample());
    Shape shape = a.shape;
    shape.back() = b.shape.back();
    return {{o.result, shape}};
  }

  Types operator()(const op::GroupedMatMul& o) const {
    const TensorType& a = in(0);
    INGOT_CHECK(count() == 2 + weight_operands(o));
    const TensorType b = o.encoding ? decoded_weights(*o.encoding, 3) : in(1);
    require_product_types(a, b, o.result);
    REQUIRE(a.rank() == 3 && b.rank() == 3 && decide_equal(a.shape[2], b.shape[1]),
            "cannot multiply the rows {} by matrices from {}", a, b);
    REQUIRE(same_type(in(count() - 1), {DType::i64, {a.shape[0], a.shape[1]}}),
            "the indices {} do not name a matrix for each row of {}", in(count() - 1), a);
    return {{o.result, {a.shape[0], a.shape[1], b.shape[2]}}};
  }

  Types operator()(const op::Conv& o) const {
    const TensorType& x = in(0);
    const TensorType& w = in(1);
    require_product_types(x, w, o.result);
    REQUIRE(x.rank() >= 3 && w.rank() == x.rank(), "cannot convolve {} with the weights {}", x, w);
    const Shape shape = windowed_shape(x, w.shape[0], o.window);
    REQUIRE(o.groups > 0 && w.shape[0].fix() % o.groups == 0, "the weights {} do not split into {} groups", w,
            o.groups);
    REQUIRE(decide_equal(x.shape[1], w.shape[1].fix() * o.groups),
            "input {} has {} channels, but weights {} with {} groups need {}", x, x.shape[1].sample(), w,
            o.groups, w.shape[1] * o.groups);
    for (std::size_t i = 0; i < o.window.size(); ++i) {
      REQUIRE(decide_equal(w.shape[i + 2], o.window[i].size),
              "the weights {} do not have the kernel size {} on axis {}", w, o.window[i].size, i + 2);
    }
    return {{o.result, shape}};
  }

  Types operator()(const op::Softmax& o) const {
    require_axes({o.axis}, in(0));
    REQUIRE(is_real(in(0).dtype), "softmax is not defined for {}", in(0));
    return {in(0)};
  }

  Types operator()(const op::Normalize& o) const {
    require_axes(o.axes, in(0));
    REQUIRE(is_real(in(0).dtype), "cannot normalise {}", in(0));
    return {in(0)};
  }

  Types operator()(const op::Attention& o) const {
    Types operands;
    for (int i = 0; i < static_cast<int>(count()); ++i) operands.push_back(in(i));
    return {infer_attention(o, operands)};
  }

  Types operator()(const op::PagedAttention& o) const {
    const TensorType& q = in(0);
    const TensorType& k = in(1);
    const TensorType& v = in(2);
    const DType cached = k.dtype == DType::f8e4m3fn ? k.dtype : q.dtype;
    REQUIRE(q.rank() == 3 && k.rank() == 4 && v.rank() == 4 && is_real(q.dtype) &&
                same_type(k, {cached, {k.shape[0], k.shape[1], k.shape[2], q.shape[2]}}) &&
                same_type(v, {cached, {k.shape[0], k.shape[1], k.shape[2], v.shape[3]}}) &&
                k.shape[1].fix() > 0 && q.shape[1].fix() % k.shape[1].fix() == 0,
            "the queries {}, keys {} and values {} do not match", q, k, v);
    const TensorType indices = {DType::i64, {q.shape[0]}};
    INGOT_CHECK(count() == 5 + o.has_table + o.has_sinks && same_type(in(3), indices) &&
                same_type(in(4), indices));
    INGOT_CHECK(!o.has_table || (in(5).rank() == 2 && in(5).dtype == DType::i64));
    REQUIRE(!o.has_sinks || same_type(in(count() - 1), {DType::f32, {q.shape[1]}}),
            "the sinks {} do not match the queries {}", in(count() - 1), q);
    return {{q.dtype, {q.shape[0], q.shape[1], v.shape[3]}}};
  }

  Types operator()(const op::Recurrent& o) const {
    const TensorType& x = in(0);
    INGOT_CHECK(x.rank() == 4 && in(1).rank() == 3 && is_real(x.dtype) &&
                (o.result == x.dtype || o.result == DType::f32));
    const Dim& hidden = in(1).shape[2];
    const Shape state = {x.shape[2], x.shape[1], hidden};
    Types operands = {{x.dtype, {x.shape[0], x.shape[1], x.shape[2], hidden * o.gates()}},
                      {x.dtype, {x.shape[2], hidden * o.gates(), hidden}},
                      {x.dtype, state}};
    Types results = {{o.result, {x.shape[0], x.shape[1], x.shape[2], hidden}}, {o.result, state}};
    if (o.cell == op::Recurrent::Cell::lstm) {
      operands.push_back({x.dtype, state});
      results.push_back({o.result, state});
    }
    if (o.cell == op::Recurrent::Cell::gru) operands.push_back({x.dtype, {x.shape[2], hidden}});
    if (o.has_lengths) operands.push_back({DType::i64, {x.shape[1]}});
    INGOT_CHECK(count() == std::ssize(operands));
    for (int i = 0; i < count(); ++i)
      REQUIRE(same_type(in(i), operands[i]), "a recurrent layer takes {}, not {}", operands[i], in(i));
    return results;
  }

  Types operator()(const op::EmbeddingBag& o) const {
    using Offsets = op::EmbeddingBag::Offsets;
    const auto holds_indices = [](const TensorType& type, int rank) {
      return type.rank() == rank && (type.dtype == DType::i32 || type.dtype == DType::i64);
    };
    const TensorType& table = in(0);
    const bool has_offsets = o.offsets != Offsets::none;
    INGOT_CHECK(count() == 2 + has_offsets + o.has_weights);
    REQUIRE(table.rank() == 2 && is_real(table.dtype), "a table must be a matrix of floats, not {}", table);
    REQUIRE(holds_indices(in(1), has_offsets ? 1 : 2), "the indices must be a {} of int32 or int64, not {}",
            has_offsets ? "vector" : "matrix", in(1));
    REQUIRE(!has_offsets || holds_indices(in(2), 1), "the offsets must be a vector of int32 or int64, not {}",
            in(2));
    REQUIRE(o.offsets != Offsets::bounds || in(2).shape[0].sample() > 0, "the last offset is missing");
    REQUIRE(!o.has_weights || same_type(in(count() - 1), {table.dtype, in(1).shape}),
            "the weights {} do not match the indices {} and the table {}", in(count() - 1), in(1), table);
    const Dim bags = has_offsets ? in(2).shape[0] - (o.offsets == Offsets::bounds ? 1 : 0) : in(1).shape[0];
    return {{table.dtype, {bags, table.shape[1]}}};
  }

  Types operator()(const op::Loop& o) const {
    INGOT_CHECK(is_scalar(in(0), DType::i64) && is_scalar(in(1), DType::boolean));
    require_arguments(*o.body, /*first_parameter=*/1, /*first_input=*/2);
    Types results = types_of(o.body->outputs());
    INGOT_CHECK(std::ssize(results) > o.state_count && is_scalar(results[0], DType::boolean));
    results.erase(results.begin());
    for (int i = 0; i < std::ssize(results); ++i) {
      if (i < o.state_count) {
        REQUIRE(same_type(results[i], in(i + 2)), "a loop's state changes from {} to {}", in(i + 2),
                results[i]);
      } else {
        results[i].shape.insert(results[i].shape.begin(), o.capacity);
      }
    }
    results.push_back({DType::i64, {}});
    return results;
  }

  Types operator()(const op::Branch& o) const {
    INGOT_CHECK(is_scalar(in(0), DType::boolean));
    require_arguments(*o.if_true, /*first_parameter=*/0, /*first_input=*/1);
    require_arguments(*o.if_false, /*first_parameter=*/0, /*first_input=*/1);
    Types results = types_of(o.if_true->outputs());
    const Types others = types_of(o.if_false->outputs());
    REQUIRE(std::ranges::equal(results, others, same_type), "one branch gives {}, and the other {}", results,
            others);
    return results;
  }

  Types operator()(const op::ReadSizes&) const {
    INGOT_CHECK(in(0).dtype == DType::i64);
    return {};
  }

 private:
  int count() const { return static_cast<int>(inputs_.size()); }

  const TensorType& in(int number) const {
    INGOT_CHECK(number < count());
    return *inputs_[number];
  }

  /// The type of the weights [matrices..., k, n] that the operands from 1 on encode.
  TensorType decoded_weights(const WeightEncoding& encoding, int rank) const {
    const TensorType& a = in(0);
    const TensorType& codes = in(1);
    REQUIRE(is_weight_code(encoding.code) && is_weight_scale(encoding.scale) && multiplies_codes(a.dtype) &&
                a.rank() >= 2 && encoding.group_k > 0 && encoding.group_k % codes_per_byte(encoding) == 0 &&
                encoding.group_n > 0 && (!encoding.has_zeros || is_real(encoding.scale)),
            "cannot multiply {} by weights of {}", a, encoding);
    const Dim& k = a.shape.back();
    const Dim bytes = ceil_div(k, codes_per_byte(encoding));
    REQUIRE(codes.dtype == DType::u8 && codes.rank() == rank &&
                (is_float(encoding.code) ? decide_equal(codes.shape.back(), bytes)
                                         : !decide_less(codes.shape.back(), bytes)),
            "{} does not match the {} codes in {}", a, encoding.code, codes);
    const Dim& n = codes.shape[rank - 2];
    const auto with_sizes = [&](DType dtype, const Dim& rows, const Dim& columns) {
      TensorType type{dtype, codes.shape};
      type.shape[rank - 2] = rows;
      type.shape[rank - 1] = columns;
      return type;
    };
    const TensorType groups =
        with_sizes(encoding.scale, ceil_div(n, encoding.group_n), ceil_div(k, encoding.group_k));
    REQUIRE(same_type(in(2), groups), "weights of {} need the scales {}, not {}", encoding, groups, in(2));
    REQUIRE(!encoding.has_zeros || same_type(in(3), groups), "the zero points {} do not match the scales {}",
            in(3), groups);
    return with_sizes(a.dtype, k, n);
  }

  void require_one_shape() const {
    for (const TensorType* input : inputs_) {
      REQUIRE(same_sizes(input->shape, in(0).shape), "the shapes of {} and {} differ", in(0), *input);
    }
  }

  void require_arguments(const Graph& graph, int first_parameter, int first_input) const {
    INGOT_CHECK(std::ssize(graph.inputs()) - first_parameter == count() - first_input);
    for (int i = first_input; i < count(); ++i) {
      const TensorType& parameter = graph.inputs()[i - first_input + first_parameter].type();
      REQUIRE(same_type(parameter, in(i)), "a subgraph takes {}, but is given {}", parameter, in(i));
    }
  }

  std::span<const TensorType* const> inputs_;
};

}  // namespace

std::vector<TensorType> infer(const Op& op, std::span<const TensorType* const> inputs) {
  return std::visit(Inference(inputs), op);
}

}  // namespace ingot
