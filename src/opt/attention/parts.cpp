#include "opt/attention/parts.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "opt/match.h"

namespace ingot::opt {
namespace {

std::optional<TwoValued> constant_two_valued(Builder& b, const Tensor& tensor) {
  // Blocks let a large bias, such as ALiBi's, be turned down at its first elements.
  constexpr std::int64_t block_size = 1024;
  const Tensor dense = tensor.reshaped({tensor.elements()});
  const Tensor keep = Tensor::empty(DType::boolean, tensor.shape());
  auto* next = keep.data_as<bool>();
  double fill = 0;
  for (std::int64_t first = 0; first < dense.elements(); first += block_size) {
    for (const double value :
         dense.strided({std::min(block_size, dense.elements() - first)}, {}, first).to_doubles()) {
      if (fill == 0) fill = value;
      if (value != 0 && value != fill) return std::nullopt;
      *next++ = value == 0;
    }
  }
  return TwoValued{b.constant(keep), fill};
}

}  // namespace

AttentionParts::AttentionParts(Value attention)
    : AttentionParts(*attention.as<op::Attention>(), attention.node->inputs) {}

AttentionParts::AttentionParts(op::Attention attention, std::vector<Value> all)
    : op(std::move(attention)), operands(std::move(all)), extras(extras_of(op, operands)) {}

Value AttentionParts::emit(Builder& b) const {
  op::Attention attention = op;
  std::vector<Value> all = operands;
  set_extras(attention, all, extras);
  return b.emit(std::move(attention), std::move(all));
}

std::optional<TwoValued> as_two_valued(Builder& b, Value mask) {
  if (mask.dtype() == DType::boolean) return TwoValued{mask, -std::numeric_limits<double>::infinity()};
  const ViewChain chain = view_chain(mask);
  std::optional<TwoValued> result;
  if (const Weight* tensor = constant_of(chain.source)) result = constant_two_valued(b, tensor->read());
  if (chain.source.is(Fn::select)) {
    const Value condition = chain.source.input(0);
    const std::optional<double> if_true = scalar_of(chain.source.input(1));
    const std::optional<double> if_false = scalar_of(chain.source.input(2));
    if (if_true == 0 && if_false) result = {condition, *if_false};
    if (if_false == 0 && if_true) result = {b.map(Fn::bit_not, condition), *if_true};
  }
  if (result) result->keep = chain.applied_to(b, result->keep);
  return result;
}

Value padded_to(Builder& b, Value x, int axis, std::int64_t multiple, double fill) {
  op::Pad pad{Shape(x.rank()), Shape(x.rank())};
  pad.after[axis] = ceil_div(x.dim(axis), multiple) * multiple - x.dim(axis);
  return pad.after[axis] == 0 ? x : b.emit(std::move(pad), {x, b.scalar(x.dtype(), fill)});
}

Value packed_bits(Builder& b, Value flags, std::int64_t multiple) {
  const int last = flags.rank() - 1;
  Shape words = flags.shape();
  words.back() = ceil_div(words.back(), keys_per_word * multiple) * multiple;
  // A window and padding are each far smaller than what they make together.
  const auto is_repeated = [&](Value part) {
    return part.as<op::Broadcast>() && part.input(0).dim(-1) == flags.dim(-1);
  };
  if ((flags.is(Fn::bit_and) || flags.is(Fn::bit_or)) &&
      std::ranges::all_of(flags.node->inputs, is_repeated)) {
    return b.map(flags.as<op::Elementwise>()->fn, packed_bits(b, flags.input(0).input(0), multiple),
                 packed_bits(b, flags.input(1).input(0), multiple));
  }
  Shape bits = words;
  bits.emplace_back(keys_per_word);
  std::vector<std::int64_t> powers;
  for (int bit = 0; bit < keys_per_word; ++bit) powers.push_back(std::int64_t{1} << bit);
  const Value terms = b.select(b.reshape(padded_to(b, flags, last, keys_per_word * multiple, 0), bits),
                               b.constant(Tensor::from_integers(DType::u32, {keys_per_word}, powers)),
                               b.scalar(DType::u32, 0));
  return b.reshape(b.reduce(Combine::sum, terms, {last + 1}), words);
}

}  // namespace ingot::opt
