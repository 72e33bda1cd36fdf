// MIGraphX reads more than ONNX allows. Where the meaning is plain, these restate a model in standard terms.
#pragma once

#include <cstdint>
#include <optional>

#include "data/signature.h"
#include "ingot/model.h"

namespace ingot::mgx {

/// Operators without their domain or in an older opset's form, attributes of another type, and so on.
void restate_dialect(Model& model);
/// Every operator that is read, without its domain, sorted.
const Names& onnx_operators();

/// The type in which two types meet.
DType common_type(DType a, DType b);
/// Casts the operands of one operator to their common type.
void promote_operands(Model& model);
/// Makes arithmetic on fp8 compute in float32, and round its result.
void widen_fp8_arithmetic(Model& model);
/// Makes the fp8 inputs and outputs float32.
void widen_fp8_interface(Model& model, Parameters& parameters);

struct LoopLimits {
  /// For a loop whose trip count is not a constant.
  std::optional<std::int64_t> unknown_trips;
  std::optional<std::int64_t> most_trips;
};
/// MIGraphX's loops have a bound, to which zeros pad their scan outputs. This does the same to each Loop that
/// the limits bound, or that has the attribute max_iterations.
void bound_loops(Model& model, const LoopLimits& limits);
/// As `bound_loops`, and declares the shapes that the model's outputs then have.
void bound_and_size_loops(Model& model, const Parameters& parameters, const LoopLimits& limits);

}  // namespace ingot::mgx
