// Weight-only quantization. A product of floats by dequantized constants takes the codes themselves, with a
// WeightEncoding, so that the wide weights never exist. The group sizes are read from the broadcasts that
// spread the scales over the codes, which is why this runs before anything is folded.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "base/check.h"
#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/rules.h"
#include "ref/fold.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

/// Shorter groups would leave a kernel more scales to load than vectors of codes.
constexpr std::int64_t least_group = 8;

/// A tensor that is constant over blocks: element (i, j, ...) is values[i / block[0], j / block[1], ...].
struct Blocks {
  Value values;
  Extents block;
};

Blocks as_blocks(Builder& b, Value value);

/// For reshape(broadcast(x)): how often each element repeats along each axis. The repeated axes must be the
/// last of those that merge into one. If they are the last of all, the other axes may regroup freely.
std::optional<Extents> repeats_of(Value reshaped) {
  const Value broadcast = reshaped.input(0);
  const Value x = broadcast.input(0);
  Extents repeats(reshaped.rank(), 1);
  for (const AxisGroup& group : reshape_groups(broadcast.shape(), reshaped.shape())) {
    std::int64_t run = 1;
    for (const int axis : group.from) {
      if (x.dim(axis) == 1) {
        run *= broadcast.dim(axis).sample();
      } else if (run > 1) {
        return std::nullopt;
      }
    }
    if (reshaped.dim(group.to.back()).sample() % run != 0) return std::nullopt;
    repeats[group.to.back()] = run;
  }
  return repeats;
}

/// The blocks of a value that repeats each element of x in place, as often as `repeats` says.
Blocks repeated(Builder& b, Value x, const Shape& shape, const Extents& repeats) {
  Shape fewer = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) fewer[axis] = floor_div(shape[axis], repeats[axis]);
  if (x.as<op::Reshape>() && x.input(0).shape() == fewer) x = x.input(0);
  Blocks blocks =
      x.shape() == fewer ? as_blocks(b, x) : Blocks{b.reshape(x, fewer), Extents(fewer.size(), 1)};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) blocks.block[axis] *= repeats[axis];
  return blocks;
}

Blocks as_blocks(Builder& b, Value value) {
  if (value.as<op::Broadcast>()) {
    Extents repeats = samples(value.shape());
    for (int axis = 0; axis < value.rank(); ++axis) repeats[axis] /= value.input(0).dim(axis).sample();
    return repeated(b, value.input(0), value.shape(), repeats);
  }
  if (value.as<op::Reshape>() && value.input(0).as<op::Broadcast>()) {
    if (const std::optional<Extents> repeats = repeats_of(value))
      return repeated(b, value.input(0).input(0), value.shape(), *repeats);
  }
  // A short last block.
  const auto* slice = value.as<op::Slice>();
  if (slice != nullptr && slice->starts == Shape(value.rank()) && slice->steps == Extents(value.rank(), 1)) {
    Blocks blocks = as_blocks(b, value.input(0));
    for (int axis = 0; axis < value.rank(); ++axis)
      blocks.values = b.slice(blocks.values, axis, 0, ceil_div(value.dim(axis), blocks.block[axis]));
    return blocks;
  }
  return {value, Extents(value.rank(), 1)};
}

/// Weights [matrices..., K, N] as what a Dequantize gives, reshaped and then perhaps transposed.
struct Dequantized {
  Value source;
  Shape shape;
  bool is_transposed = false;

  /// One of its operands as [matrices..., N, K], in blocks.
  Blocks operand(Builder& b, int number) const {
    Value value = source.input(number);
    if (value.as<op::Reshape>() && value.shape() != shape) value = value.input(0);
    Blocks blocks = as_blocks(b, b.reshape(value, shape));
    if (is_transposed) return blocks;
    std::swap(blocks.block.back(), blocks.block.end()[-2]);
    return {b.move_axis(blocks.values, -1, -2), blocks.block};
  }
};

std::optional<Dequantized> as_dequantized(Value weights) {
  if (!weights.node->is_constant) return std::nullopt;
  // A cast to the activations' type may come anywhere, and rounds as the kernels may.
  Value value = uncast(weights);
  const auto* transpose = value.as<op::Transpose>();
  const bool is_transposed = transpose != nullptr && transpose->permutation.end()[-2] == value.rank() - 1 &&
                             transpose->permutation.back() == value.rank() - 2;
  if (is_transposed) value = uncast(value.input(0));
  const Shape shape = value.shape();
  if (value.as<op::Reshape>()) value = uncast(value.input(0));
  if (!value.as<op::Dequantize>()) return std::nullopt;
  return Dequantized{value, shape, is_transposed};
}

/// Whether the value is made of dequantized ones by moving them. Such a product belongs to `quantized_rules`.
bool may_be_coded(Value value) {
  constexpr int most_steps = 32;
  for (int step = 0; step < most_steps; ++step, value = value.input(0)) {
    if (!is_view(value.node->op) && !value.as<op::Concat>() && !value.as<op::Pool>())
      return value.as<op::Dequantize>() != nullptr;
  }
  return true;
}

/// Computes a value of constants alone, if that is affordable.
std::optional<Weight> known_weight(Value value) {
  if (const Weight* weight = constant_of(value)) return *weight;
  const std::optional<Tensor> known = ref::known_tensor(value);
  return known ? std::optional<Weight>(*known) : std::nullopt;
}

/// The codes as bytes [matrices..., N, bytes].
std::optional<Weight> packed_codes(const Dequantized& weights) {
  const std::optional<Weight> codes = known_weight(weights.source.input(0));
  if (!codes) return std::nullopt;
  std::vector<int> k_last(weights.shape.size());
  std::iota(k_last.begin(), k_last.end(), 0);
  if (!weights.is_transposed) std::swap(k_last.back(), k_last.end()[-2]);
  return packed_in_bytes(codes->reshaped(samples(weights.shape)).transposed(k_last));
}

// matmul(a, dequantize(codes, scales, zeros)) == matmul(a, codes, scales, zeros), with an encoding
Replacement encode_weights(Builder& b, Value value) {
  if (!is_matmul(value.node->op) || weight_encoding(value.node->op) != nullptr) return std::nullopt;
  const Value a = value.input(0);
  const Value w = value.input(1);
  const bool is_grouped = value.as<op::GroupedMatMul>() != nullptr;
  if (!multiplies_codes(a.dtype()) || (!is_grouped && w.rank() != 2)) return std::nullopt;
  const std::optional<Dequantized> weights = as_dequantized(w);
  if (!weights || !is_weight_code(weights->source.input(0).dtype()) ||
      !multiplies_codes(weights->source.dtype()) || (!is_grouped && may_be_coded(a))) {
    return std::nullopt;
  }

  const Blocks scales = weights->operand(b, 1);
  const std::int64_t k = w.dim(-2).sample();
  const std::int64_t n = w.dim(-1).sample();
  WeightEncoding encoding{.code = weights->source.input(0).dtype(), .group_k = scales.block.back()};
  if (encoding.group_k >= k) encoding.group_k = round_up(k, codes_per_byte(encoding));
  // With a scale for each column, siblings can be joined.
  encoding.group_n = scales.block.end()[-2] >= n ? 1 : scales.block.end()[-2];
  if (encoding.group_k < least_group || encoding.group_k % codes_per_byte(encoding) != 0) return std::nullopt;
  if (is_grouped && scales.block[0] != 1 && scales.values.dim(0) != 1) return std::nullopt;
  Shape groups = {divide_up(n, encoding.group_n), divide_up(k, encoding.group_k)};
  if (is_grouped) groups.insert(groups.begin(), w.dim(0));

  const std::optional<Weight> codes = packed_codes(*weights);
  if (!codes) return std::nullopt;
  std::vector<Value> operands = {a, b.constant(*codes), b.broadcast(scales.values, groups)};
  const std::optional<double> zero = uniform_value(weights->source.input(2));
  encoding.has_zeros = !zero || *zero != std::trunc(*zero) || std::abs(*zero) > 255;
  if (encoding.has_zeros) {
    const Blocks zeros = weights->operand(b, 2);
    if (zeros.block != scales.block) return std::nullopt;
    operands.push_back(b.broadcast(b.cast(zeros.values, scales.values.dtype()), groups));
  } else {
    encoding.zero = static_cast<int>(*zero);
  }
  encoding.scale = scales.values.dtype();
  if (is_grouped) operands.push_back(value.node->inputs.back());
  return is_grouped ? b.emit(op::GroupedMatMul{value.dtype(), encoding}, std::move(operands))
                    : b.emit(op::MatMul{value.dtype(), encoding}, std::move(operands));
}

// matmul(a, codes, cast(scales)) == matmul(a, codes, scales), where the cast only widens them
Replacement keep_scales_narrow(Builder& b, Value value) {
  const WeightEncoding* encoding = weight_encoding(value.node->op);
  if (encoding == nullptr || encoding->has_zeros || encoding->scale != DType::f32) return std::nullopt;
  const ViewChain scales = view_chain(value.input(2));
  if (!scales.source.as<op::Cast>() || !is_weight_scale(scales.source.input(0).dtype())) return std::nullopt;
  Op op = value.node->op;
  std::vector<Value> operands = value.node->inputs;
  operands[2] = scales.applied_to(b, scales.source.input(0));
  weight_encoding(op)->scale = operands[2].dtype();
  return b.emit(std::move(op), std::move(operands));
}

// Scales and zero points become constants even if they grow, since every run would otherwise unpack them.
Replacement fold_encoded_weights(Builder& b, Value value) {
  if (weight_encoding(value.node->op) == nullptr) return std::nullopt;
  std::vector<Value> operands = value.node->inputs;
  for (int i = 1; i <= weight_operands(value.node->op); ++i) {
    if (!operands[i].node->is_constant || operands[i].as<op::Constant>()) continue;
    if (const std::optional<Weight> known = known_weight(operands[i])) operands[i] = b.constant(*known);
  }
  if (operands == value.node->inputs) return std::nullopt;
  return b.emit(value.node->op, std::move(operands));
}

// matmul(a, gather(w, indices)) == grouped_matmul(a, w, indices), which copies no matrix
Replacement matmul_of_chosen_matrices(Builder& b, Value value) {
  if (!is_plain_matmul(*value.node) || value.input(1).rank() < 3) return std::nullopt;
  const Value a = value.input(0);
  const int rank = a.rank();
  Value chosen = value.input(1);
  const auto* transpose = chosen.as<op::Transpose>();
  const bool is_transposed = transpose != nullptr && transpose->permutation.back() == rank - 2 &&
                             std::is_sorted(transpose->permutation.begin(), transpose->permutation.end() - 1);
  if (!has_one_use(chosen)) return std::nullopt;
  if (is_transposed) chosen = chosen.input(0);
  const auto* gather = chosen.as<op::Gather>();
  if (gather == nullptr || gather->axis != 0 || chosen.input(0).rank() != 3 || !has_one_use(chosen) ||
      !chosen.input(0).node->is_constant || chosen.node->is_constant || !multiplies_codes(a.dtype())) {
    return std::nullopt;
  }
  // A copy costs little if the matrix is small or meets many rows, and a plain product has faster kernels.
  constexpr std::int64_t least_elements = 4096;
  constexpr std::int64_t most_rows = 64;
  if ((chosen.dim(-1) * chosen.dim(-2)).sample() < least_elements || a.dim(-2).sample() > most_rows)
    return std::nullopt;
  const Value w = is_transposed ? b.move_axis(chosen.input(0), 1, 2) : chosen.input(0);
  const Dim batches = chosen.input(1).type().elements();
  const Value indices = b.broadcast(b.reshape(chosen.input(1), {batches, 1}), {batches, a.dim(-2)});
  const Value rows = b.reshape(a, {batches, a.dim(-2), a.dim(-1)});
  return b.reshape(b.emit(op::GroupedMatMul{value.dtype()}, {rows, w, indices}), value.shape());
}

}  // namespace

Rules weight_encoding_rules() { return {matmul_of_chosen_matrices, encode_weights, keep_scales_narrow}; }

Rules encoded_weight_rules() { return {matmul_of_chosen_matrices, fold_encoded_weights}; }

}  // namespace ingot::opt
