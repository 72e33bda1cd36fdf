// Operators whose codes come in blocks that share a scale: ONNX Runtime's embedding tables and its products
// by fp8 and fp4 weights, which stay packed, and TensorRT's rounding to the microscaling formats.
#include <algorithm>
#include <cstdint>

#include "base/elements.h"
#include "ir/matmul.h"
#include "lower/idioms.h"
#include "lower/layers/packing.h"
#include "lower/layers/quantization.h"

namespace ingot::lowering {
namespace {

/// Only the gathered codes are unpacked. An index that is out of range gives zeros.
Value gather_block_quantized(Context& c) {
  Builder& b = c.b;
  const Value data = c.input(0);
  const int rank = data.rank();
  const int axis = c.axis("gather_axis", 0, rank);
  const int blocked = c.axis("quantize_axis", 1, rank);
  const bool is_packed = data.dtype() == DType::u8;
  const auto bits = static_cast<int>(is_packed ? std::min<std::int64_t>(c.positive("bits", 4), 9) : 8);
  INGOT_REQUIRE(8 % bits == 0 && (bits == 8 || axis != rank - 1),
                "bytes hold codes of 2, 4 or 8 bits along their last axis, which cannot be gathered");
  Shape shape = data.shape();
  shape.back() *= 8 / bits;
  const std::int64_t block =
      c.integer("block_size", 128) == 0 ? shape[blocked].fix() : c.positive("block_size", 128);
  Shape blocks = shape;
  blocks[blocked] = ceil_div(shape[blocked], block);

  const Value given = b.cast(c.input(1), DType::i64);
  const Value is_valid = is_within(b, given, -shape[axis], shape[axis]);
  const Value indices = b.checked_index(masked(b, is_valid, given), shape[axis]);
  const int added = indices.rank() - 1;
  const auto unpacked = [&](Value rows, const Dim& length) {
    return bits == 8 ? rows : b.slice(bit_fields(b, rows, bits), rows.rank() - 1, 0, length);
  };
  const Value codes = unpacked(b.gather(data, indices, axis), shape.back());
  const auto rows_of = [&](Value parameter) {
    return b.gather(parameter, axis == blocked ? b.div(indices, b.size(block)) : indices, axis);
  };
  const auto spread = [&](Value rows) {
    rows = b.cast(rows, DType::f32);
    return axis == blocked ? rows
                           : spread_over(b, rows, codes, blocked + (blocked > axis ? added : 0), block);
  };

  Value y = b.cast(codes, DType::f32);
  if (c.has_input(3)) {
    Shape packed = blocks;
    packed.back() = ceil_div(blocks.back() * bits, 8);
    require_shape(c.input(3), packed, "the zero points");
    y = b.sub(y, spread(unpacked(rows_of(c.input(3)), blocks.back())));
  } else if (is_packed) {
    y = b.sub(y, 1 << (bits - 1));
  }
  y = b.mul(y, spread(rows_of(b.broadcast(c.input(2, rank), blocks))));
  return b.cast(masked(b, placed(b, is_valid, axis, y.rank()), y), c.input(2).dtype());
}

/// x times the codes [N, K] of input 1, in float32.
Value product_by_codes(Context& c, Value x, DType code, Value scales, std::int64_t block) {
  Builder& b = c.b;
  require_rank_from(x, 1);
  const WeightEncoding encoding{.code = code, .scale = scales.dtype(), .group_k = block};
  const Value codes = b.emit(op::Bitcast{DType::u8}, {c.input(1, 2)});
  const Value y =
      b.emit(op::MatMul{DType::f32, encoding}, {x.rank() == 1 ? insert_axis(b, x, 0) : x, codes, scales});
  return x.rank() == 1 ? flattened(b, y) : y;
}

Value biased(Context& c, Value y, int bias) {
  Builder& b = c.b;
  return b.cast(with_bias(b, y, c.has_input(bias) ? widened(b, c.input(bias)) : Value(), y.rank() - 1),
                c.input(0).dtype());
}

/// The nearest codes of `type` to x / scale, which saturate.
Value rounded(Builder& b, Value x, Value scale, DType type) {
  return quantized(b, x, scale, b.scalar(type, 0));
}

Value fp8_weight_product(Context& c) {
  Builder& b = c.b;
  INGOT_REQUIRE(c.input(1).dtype() == DType::f8e4m3fn, "the weights must be float8e4m3fn, not {}",
                c.input(1).type());
  Value x = c.input(0);
  // Any of the wider floats holds the codes exactly, so their scale can wait for the sums.
  if (c.has_input(3)) x = b.cast(rounded(b, widened(b, x), c.scalar_input(3), DType::f8e4m3fn), x.dtype());
  const Value y = product_by_codes(c, x, DType::f8e4m3fn, c.input(2), c.positive("block_size", 128));
  return biased(c, c.has_input(3) ? b.mul(y, c.scalar_input(3)) : y, 4);
}

Value fp4_weight_product(Context& c) {
  const Value scales = c.b.emit(op::Bitcast{DType::f8e4m3fn}, {c.input(2)});
  const Value y = product_by_codes(c, c.input(0), DType::f4e2m1, scales, c.positive("block_size", 16));
  return biased(c, c.b.mul(y, c.scalar_input(3)), 5);
}

struct Microscaled {
  Value codes;
  /// One for each block.
  Value scales;
  /// What each code is to be multiplied by, in float32.
  Value factors;
};

/// Each block's largest magnitude becomes the largest code. A block's scale is a multiple of `unit`.
Microscaled microscaled(Context& c, DType code, DType scale, Value unit, std::int64_t usual_block) {
  Builder& b = c.b;
  const Value x = b.cast(c.input(0), DType::f32);
  const int axis = c.axis("axis", -1, x.rank());
  const std::int64_t block = c.positive("block_size", usual_block);
  const Dim count = ceil_div(x.dim(axis), block);
  const Value whole = padded(b, b.map(Fn::abs, x), axis, 0, count * block - x.dim(axis));
  const Value largest =
      drop_axes(b, b.reduce(Combine::max, replace_axes(b, whole, axis, axis + 1, {count, block}), {axis + 1}),
                {axis + 1});
  const Value scales = b.cast(b.div(b.div(largest, largest_value(code)), unit), scale, /*saturate=*/true);
  const Value factors = spread_over(b, b.mul(b.cast(scales, DType::f32), unit), x, axis, block);
  return {rounded(b, x, masked(b, b.less(0, factors), factors, 1), code), scales, factors};
}

void set_outputs(Context& c, const Microscaled& result) {
  c.set_output(0, result.codes);
  c.set_output(1, result.scales);
}

void fp4_dynamic_quantize(Context& c) {
  set_outputs(c, microscaled(c, DType::f4e2m1, c.dtype("scale_type", DType::f8e4m3fn),
                             c.b.cast(c.scalar_input(1), DType::f32), 16));
}

void mxfp8_dynamic_quantize(Context& c) {
  set_outputs(c, microscaled(c, c.dtype("output_dtype", DType::f8e4m3fn), DType::f8e8m0,
                             c.b.scalar(DType::f32, 1), 32));
}

/// Rounds weights to NVFP4 and back. Their largest magnitude takes the largest scale.
Value fp4_round_trip(Context& c) {
  Builder& b = c.b;
  const Value x = c.input(0);
  const Value largest =
      b.reduce(Combine::max, b.map(Fn::abs, b.cast(x, DType::f32)), axis_range(0, x.rank()));
  const Value unit = b.div(largest, largest_value(DType::f4e2m1) * largest_value(DType::f8e4m3fn));
  const Microscaled result =
      microscaled(c, DType::f4e2m1, DType::f8e4m3fn, masked(b, b.less(0, unit), unit, 1), 16);
  return b.cast(dequantized(b, {result.codes, result.factors, b.scalar(DType::f4e2m1, 0)}), x.dtype());
}

}  // namespace

void add_block_quantization(OperatorTable& table) {
  table.add("com.microsoft.GatherBlockQuantized", gather_block_quantized);
  table.add("com.microsoft.MatMulBlockQuantizedFp8Weight", fp8_weight_product);
  table.add("com.microsoft.MatMulBlockQuantizedFp4Weight", fp4_weight_product);
  table.add("trt.TRT_FP4DynamicQuantize", fp4_dynamic_quantize);
  table.add("trt.TRT_MXFP8DynamicQuantize", mxfp8_dynamic_quantize);
  table.add("trt.TRT_FP4QDQ", fp4_round_trip);
}

}  // namespace ingot::lowering
