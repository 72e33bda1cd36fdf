#include "support/masked_attention.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <ostream>
#include <utility>
#include <vector>

#include "ir/builder.h"
#include "opt/optimize.h"
#include "ref/evaluate.h"
#include "support/tensors.h"

namespace ingot::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr std::array masking_names = {
    "window",         "holes",       "finite_padding",   "float_padding",
    "float_matrix",   "chosen_bias", "bias_and_padding", "repeating_windows",
    "small_grid",     "wide_grid",   "odd_grid",         "capped_with_sinks",
    "added_triangle", "alibi",       "causal_table",     "score_function"};

/// The rows and columns of the keys. Where it does not matter, there is one row.
std::pair<std::int64_t, std::int64_t> grid_of(Masking masking) {
  switch (masking) {
    case Masking::repeating_windows: return {7, 7};
    case Masking::small_grid: return {14, 14};
    case Masking::wide_grid: return {5, 64};
    case Masking::odd_grid: return {19, 9};
    default: return {1, 333};
  }
}

class Maker {
 public:
  Maker(MaskedAttention& made, Masking masking, DType type)
      : made_(made), b_(*made.graph), masking_(masking), type_(type) {
    const auto [rows, columns] = grid_of(masking);
    length_ = rows * columns;
    // A symbolic batch counts as large, however few scores the request has.
    images_ = made.graph->symbols()->add_size("batch", 2);
    // So does a bias, if its size is symbolic.
    size_ = masking == Masking::alibi || masking == Masking::causal_table
                ? made.graph->symbols()->add_size("length", length_)
                : Dim(length_);
    batch_ = masking == Masking::repeating_windows ? images_ * windows : images_;
  }

  Value attention(LastKey last_key, std::int64_t head_dim) {
    const auto operand = [&](std::int64_t count, double spread) {
      return b_.transpose(noise(type_, {batch_, size_, count, head_dim}, spread), {0, 2, 1, 3});
    };
    std::vector<Value> operands = {operand(heads, 2), operand(1, 1), operand(1, 1)};
    if (last_key != LastKey::ordinary) {
      std::vector<double> keys = made_.inputs[1].to_doubles();
      keys[(length_ - 1) * head_dim] = last_key == LastKey::nan ? NAN : 6e4;
      made_.inputs[1] = Tensor::from_doubles(type_, made_.inputs[1].shape(), keys);
    }
    if (masking_ == Masking::score_function) return spelt_out(operands[0], operands[1], operands[2]);
    op::Attention op{.scale = 1 / std::sqrt(static_cast<double>(head_dim)),
                     .zero_masked_rows = masking_ != Masking::holes};
    if (masking_ == Masking::holes || masking_ == Masking::causal_table) op.replacing_limit = -infinity;
    if (masking_ == Masking::capped_with_sinks) {
      op.causal_offset = -3;
      op.softcap = 5;
      op.has_sinks = true;
      operands.push_back(noise(DType::f32, {heads}, 3));
    } else {
      operands.push_back(b_.broadcast(mask(), {batch_, heads, size_, size_}));
    }
    return b_.emit(op, operands);
  }

 private:
  static constexpr std::int64_t heads = 2;
  static constexpr std::int64_t windows = 3;
  using Formula = std::function<double(std::int64_t row, std::int64_t key)>;

  Value input(const Tensor& tensor, const Shape& shape) {
    made_.inputs.push_back(tensor);
    return made_.graph->add_input({tensor.dtype(), shape}, "x");
  }
  Value noise(DType type, const Shape& shape, double spread = 1) {
    return input(random_tensor(type, samples(shape), made_.inputs.size(), spread), shape);
  }
  Tensor tabulated(DType type, const Shape& shape, const Formula& formula) const {
    std::vector<double> values;
    for (std::int64_t i = 0; i < product(shape).sample(); ++i)
      values.push_back(formula(i / length_, i % length_));
    return Tensor::from_doubles(type, samples(shape), values);
  }
  Value table(DType type, const Shape& shape, const Formula& formula) {
    return input(tabulated(type, shape, formula), shape);
  }
  /// The first sequence has 140 keys, and the second none.
  Value padding(DType type, double kept, double fill) {
    return table(type, {batch_, 1, 1, size_},
                 [=](std::int64_t row, std::int64_t key) { return row == 0 && key < 140 ? kept : fill; });
  }
  Value keep() { return padding(DType::boolean, 1, 0); }

  /// Of each key from each query.
  Value distance() { return b_.sub(b_.iota({size_, size_}, 1), b_.iota({size_, size_}, 0)); }

  Value spelt_out(Value q, Value k, Value v) {
    const Value products = b_.matmul(q, b_.move_axis(k, -1, -2), DType::f32);
    const Value scaled = b_.mul(b_.mul(products, 0.25), noise(DType::f32, {heads, 1, 1}));
    const Value gated =
        b_.mul(b_.map(Fn::sigmoid, scaled), b_.cast(noise(type_, {batch_, 1, 1, length_}, 4), DType::f32));
    const Value is_near = b_.less(b_.map(Fn::abs, distance()), 9);
    const Value scores =
        b_.select(keep(), b_.select(is_near, scaled, gated), b_.scalar(DType::f32, -infinity));
    const Value is_shut_out = b_.equal(b_.reduce(Combine::max, scores, {3}), -infinity);
    const Value weights = b_.select(is_shut_out, b_.scalar(DType::f32, 0), b_.emit(op::Softmax{3}, {scores}));
    return b_.matmul(b_.cast(weights, type_), v);
  }

  Value mask() {
    const Shape square = {length_, length_};
    const Shape by_head = {heads, length_, length_};
    switch (masking_) {
      case Masking::window: {
        const Value band =
            table(DType::boolean, square, [](auto row, auto key) { return std::abs(row - key) < 20; });
        return b_.map(Fn::bit_and, band, keep());
      }
      case Masking::holes:
        return table(DType::boolean, square, [](auto row, auto key) {
          return row != 7 && row / 128 != 1 && (key / 64 % 3 == row / 128 || (key == 200 && row == 70));
        });
      case Masking::finite_padding:
        return b_.select(keep(), b_.scalar(DType::f32, 0),
                         b_.scalar(DType::f32, std::numeric_limits<float>::lowest()));
      case Masking::float_padding: return padding(type_, 0, -1e4);
      case Masking::float_matrix:
        return table(type_, square, [](auto row, auto key) {
          return key > row || row == 300 ? -infinity
                 : row - key < 9         ? 0.25 * static_cast<double>(key % 7)
                                         : 0;
        });
      case Masking::chosen_bias: {
        const Value bias = noise(type_, by_head);
        return b_.select(keep(), bias, b_.scalar(type_, -1e4));
      }
      case Masking::bias_and_padding: {
        const Value bias = noise(DType::f32, by_head);
        return b_.add(bias, padding(DType::f32, 0, std::numeric_limits<float>::lowest()));
      }
      case Masking::repeating_windows: {
        const Value each = noise(DType::f32, {windows, 1, length_, length_});
        const Value all = b_.broadcast(each, {images_, windows, heads, length_, length_});
        return b_.add(b_.reshape(all, {batch_, heads, length_, length_}), noise(DType::f32, by_head));
      }
      case Masking::added_triangle:
        return b_.constant(
            tabulated(type_, square, [](auto row, auto key) { return key < row ? 0 : -infinity; }));
      case Masking::alibi: {
        const Value slopes =
            b_.constant(Tensor::from_doubles(DType::f32, {heads, 1, 1}, std::array{-0.5, -0.01}));
        const Value bias = b_.mul(b_.cast(b_.map(Fn::abs, distance()), DType::f32), slopes);
        return b_.add(bias, padding(DType::f32, 0, -infinity));
      }
      case Masking::causal_table: {
        const Value place = b_.min(b_.max(b_.add(distance(), 99), 0), 99);
        const Value bias = b_.gather(noise(type_, {1, heads, 100}), place, 2);
        return b_.select(b_.less(distance(), 0), bias, b_.scalar(type_, -infinity));
      }
      default: {
        const auto [rows, columns] = grid_of(masking_);
        const Value by_row = noise(type_, {batch_ * heads, rows, columns, rows, 1}, 0.5);
        const Value sum = b_.add(by_row, noise(type_, {batch_ * heads, rows, columns, 1, columns}, 0.5));
        return b_.reshape(sum, {batch_, heads, length_, length_});
      }
    }
  }

  MaskedAttention& made_;
  Builder b_;
  Masking masking_;
  DType type_;
  std::int64_t length_ = 0;
  Dim size_;
  Dim images_;
  Dim batch_;
};

}  // namespace

std::vector<Masking> all_maskings() {
  std::vector<Masking> all;
  for (std::size_t i = 0; i < masking_names.size(); ++i) all.push_back(static_cast<Masking>(i));
  return all;
}

std::ostream& operator<<(std::ostream& stream, Masking masking) {
  return stream << masking_names.at(static_cast<std::size_t>(masking));
}

MaskedAttention::MaskedAttention(Masking masking, LastKey last_key, std::int64_t head_dim, DType type) {
  graph->set_outputs({Maker(*this, masking, type).attention(last_key, head_dim)});
  graph->tidy();
  expected = ref::evaluate(*graph, inputs, graph->symbols()->samples());
  Options options;
  options.precision = Precision::fp32;
  optimize(*graph, options, {.split_masks = true});
}

}  // namespace ingot::testing
