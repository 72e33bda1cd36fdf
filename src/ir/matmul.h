#pragma once

#include <optional>

#include "ir/graph.h"

/// What MatMul and GroupedMatMul share.
namespace ingot {

bool is_matmul(const Op& op);

/// Null unless `op` is one of the two, with encoded weights.
const WeightEncoding* weight_encoding(const Op& op);
WeightEncoding* weight_encoding(Op& op);

/// Whether the node is a MatMul of two tensors of numbers, without an encoding.
bool is_plain_matmul(const Node& node);

/// 0 for a Slice that takes the even positions of the last axis, and 1 for one that takes the odd ones.
std::optional<int> lane_of(const Node& node);

/// The `result` of a MatMul, a GroupedMatMul or a Conv.
DType& result_type(Op& product);

/// The types that a WeightEncoding may have as its `code` and its `scale`, and that it may multiply.
bool is_weight_code(DType type);
bool is_weight_scale(DType type);
bool multiplies_codes(DType type);

/// How many codes share a byte.
inline int codes_per_byte(const WeightEncoding& encoding) { return 8 / bits_of(encoding.code); }

/// The operands that hold the weights, which start at number 1: one, or the codes, scales and any zeros.
int weight_operands(const Op& op);

std::string to_string(const WeightEncoding& encoding);

}  // namespace ingot
