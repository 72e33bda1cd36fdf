#include "ir/matmul.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "base/format.h"

namespace ingot {

bool is_matmul(const Op& op) {
  return std::holds_alternative<op::MatMul>(op) || std::holds_alternative<op::GroupedMatMul>(op);
}

const WeightEncoding* weight_encoding(const Op& op) {
  if (const auto* plain = std::get_if<op::MatMul>(&op); plain && plain->encoding) return &*plain->encoding;
  const auto* grouped = std::get_if<op::GroupedMatMul>(&op);
  return grouped != nullptr && grouped->encoding ? &*grouped->encoding : nullptr;
}

WeightEncoding* weight_encoding(Op& op) {
  return const_cast<WeightEncoding*>(weight_encoding(std::as_const(op)));
}

bool is_plain_matmul(const Node& node) { return node.as<op::MatMul>() && !node.as<op::MatMul>()->encoding; }

std::optional<int> lane_of(const Node& node) {
  const auto* slice = node.as<op::Slice>();
  if (slice == nullptr || slice->shape.empty() || slice->steps.back() != 2) return std::nullopt;
  Shape whole = slice->shape;
  whole.back() *= 2;
  if (whole != node.inputs[0].shape() || (slice->starts.back() != 0 && slice->starts.back() != 1))
    return std::nullopt;
  // Any other axis is whole, but may be reversed.
  if (std::ranges::count(slice->steps, 1) + 1 != std::ssize(whole)) return std::nullopt;
  return static_cast<int>(slice->starts.back().sample());
}

DType& result_type(Op& product) {
  if (auto* conv = std::get_if<op::Conv>(&product)) return conv->result;
  if (auto* grouped = std::get_if<op::GroupedMatMul>(&product)) return grouped->result;
  return std::get<op::MatMul>(product).result;
}

bool is_weight_code(DType type) {
  return type == DType::u4 || type == DType::i4 || type == DType::f4e2m1 || type == DType::u8 ||
         type == DType::i8 || type == DType::f8e4m3fn || type == DType::f8e5m2;
}

bool is_weight_scale(DType type) {
  return multiplies_codes(type) || type == DType::f8e4m3fn || type == DType::f8e8m0;
}

bool multiplies_codes(DType type) { return type == DType::f32 || type == DType::f16 || type == DType::bf16; }

int weight_operands(const Op& op) {
  const WeightEncoding* encoding = weight_encoding(op);
  return encoding == nullptr ? 1 : encoding->has_zeros ? 3 : 2;
}

std::string to_string(const WeightEncoding& encoding) {
  const std::string zero = encoding.zero != 0 ? text(" less {}", encoding.zero) : "";
  return text("{}{} by {} in groups of {}{}{}", encoding.code, encoding.has_zeros ? " less zeros" : zero,
              encoding.scale, encoding.group_k, encoding.group_n > 1 ? text("x{}", encoding.group_n) : "",
              encoding.rounds_activations ? ", for 8-bit activations" : "");
}

}  // namespace ingot
