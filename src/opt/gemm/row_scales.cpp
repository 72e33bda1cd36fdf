// Dynamic quantization of activations. With many rows a GEMM is bound by arithmetic, which fp8 halves, so
// each row is scaled to fill fp8's range and multiplied by the codes themselves. The search for a row's
// largest value joins the norm before it, and both scales join the GEMM's epilogue. With few rows only the
// weights' bytes matter, and the activations stay as they are.
#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/matmul.h"
#include "opt/match.h"
#include "opt/passes.h"
#include "weights/transforms.h"

namespace ingot::opt {
namespace {

constexpr std::int64_t most_plain_rows = 128;
constexpr double largest_code = 448;
/// Keeps a row of zeros finite.
constexpr double least_magnitude = 1e-30;

bool quantizes_rows(Value product, bool everywhere) {
  const auto* matmul = product.as<op::MatMul>();
  if (matmul == nullptr || !matmul->encoding || !(everywhere || matmul->encoding->rounds_activations))
    return false;
  const WeightEncoding& encoding = *matmul->encoding;
  const Value x = product.input(0);
  return encoding.code == DType::f8e4m3fn && !encoding.has_zeros && encoding.zero == 0 &&
         encoding.group_n == 1 && product.input(2).dim(1) == 1 && size_of(x.dtype()) == 2 &&
         constant_of(product.input(1)) != nullptr &&
         decide_less(most_plain_rows, floor_div(x.type().elements(), x.dim(-1)));
}

/// A norm's result need not be rounded to 16 bits on its way, and its kernel then stores only the codes.
Value before_rounding(Builder& b, Value x) {
  const Value unrounded = x.as<op::Cast>() && x.input(0).dtype() == DType::f32 ? x.input(0) : x;
  Value source = unrounded;
  while (source.as<op::Elementwise>()) source = source.input(0);
  return source.as<op::Normalize>() ? b.cast(unrounded, DType::f32) : x;
}

/// `lane` is a Slice of the product to take, if any.
Value in_eight_bits(Builder& b, Value product, const Weight& codes, const Node* lane) {
  const Value x = before_rounding(b, product.input(0));
  const Value largest =
      b.max(b.cast(b.reduce(Combine::max, b.map(Fn::abs, x), {x.rank() - 1}), DType::f32), least_magnitude);
  const Value rows = b.cast(b.mul(b.cast(x, DType::f32), b.div(largest_code, largest)), DType::f8e4m3fn,
                            /*saturate=*/true);
  Value sums = b.emit(op::MatMul{DType::f32}, {rows, b.constant(codes.transposed(std::array{1, 0}))});
  Value scales = b.broadcast(b.reshape(product.input(2), {product.dim(-1)}), product.shape());
  if (lane != nullptr) {
    sums = b.emit(lane->op, {sums});
    scales = b.emit(lane->op, {scales});
  }
  return b.cast(b.mul(b.mul(sums, b.mul(largest, 1 / largest_code)), b.cast(scales, DType::f32)),
                product.dtype());
}

}  // namespace

bool quantize_rows(Graph& graph, bool everywhere) {
  std::vector<Value> readings;
  for (const auto& node : graph.nodes()) {
    // With scales for blocks of weights, it is for a kernel to round the activations.
    WeightEncoding* encoding = weight_encoding(node->op);
    if (everywhere && encoding != nullptr && encoding->code == DType::f8e4m3fn && encoding->group_n > 1)
      encoding->rounds_activations = true;
    const bool is_candidate = node->as<op::MatMul>() || lane_of(*node);
    if (is_candidate && quantizes_rows(lane_of(*node) ? node->inputs[0] : node->result(), everywhere))
      readings.push_back(node->result());
  }
  if (readings.empty()) return false;
  Builder b(graph);
  std::vector<Value> replacements;
  // A product's lanes must name one constant, to share their GEMM.
  std::unordered_map<Value, Weight> codes;
  for (const Value& value : readings) {
    const bool is_lane = value.as<op::Slice>() != nullptr;
    const Value product = is_lane ? value.input(0) : value;
    b.set_origin(product.node->origin);
    const auto known =
        codes.try_emplace(product, reinterpreted(*constant_of(product.input(1)), DType::f8e4m3fn));
    replacements.push_back(in_eight_bits(b, product, known.first->second, is_lane ? value.node : nullptr));
  }
  for (std::size_t i = 0; i < readings.size(); ++i) graph.replace(*readings[i].node, {replacements[i]});
  graph.tidy();
  return true;
}

}  // namespace ingot::opt
