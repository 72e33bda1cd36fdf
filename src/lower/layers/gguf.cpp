// GGUF's block formats, decoded by ordinary slices, shifts and multiplications over all blocks at once. So a
// format is one row of a table, and needs no kernel on any target.
#include <algorithm>

#include "lower/idioms.h"
#include "lower/layers/packing.h"

namespace ingot::lowering {
namespace {

/// Reads the fields of GGUF's blocks, given as uint8 [blocks, bytes]. Each result has a row for each block.
class Blocks {
 public:
  Blocks(Builder& b, Value bytes) : b(b), bytes_(bytes) {}

  Builder& b;

  Value bytes(int offset, int count) const { return b.slice(bytes_, 1, offset, count); }
  /// uint8: see `bit_fields`.
  Value fields(int offset, int count, int bits, int run) const {
    return bit_fields(b, bytes(offset, count), bits, run);
  }
  Value signed_bytes(int offset, int count) const {
    return real(b.emit(op::Bitcast{DType::i8}, {bytes(offset, count)}));
  }
  Value half(int offset) const { return real(b.emit(op::Bitcast{DType::f16}, {word(offset, DType::u16)})); }
  Value single(int offset) const { return b.emit(op::Bitcast{DType::f32}, {word(offset, DType::u32)}); }

  Value real(Value x) const { return b.cast(x, DType::f32); }
  /// low + (high << shift), as a float.
  Value joined_bits(Value low, Value high, int shift) const {
    return real(b.map(Fn::bit_or, low, b.map(Fn::shift_left, high, shift)));
  }
  /// Gives each of a block's elements the value of its group.
  Value spread(Value groups, Value elements) const {
    return repeat_each(b, groups, 1, floor_div(elements.dim(1), groups.dim(1)));
  }
  Value scaled_by(Value scales, Value codes) const { return b.mul(spread(scales, codes), real(codes)); }

 private:
  Value word(int offset, DType type) const {
    const auto count = static_cast<int>(size_of(type));
    const Value shifts = b.cast(b.mul(positions(b, count), 8), type);
    return b.reduce(Combine::sum, b.map(Fn::shift_left, b.cast(bytes(offset, count), type), shifts), {1});
  }

  Value bytes_;
};

using In = const Blocks&;

Value five_bits(In q, int offset) {
  return q.joined_bits(q.fields(offset + 4, 16, 4, 16), q.fields(offset, 4, 1, 1), 4);
}
Value centered(In q, Value scale, Value codes, int middle) {
  return q.scaled_by(scale, q.b.sub(q.real(codes), middle));
}
Value affine(In q, Value codes) { return q.b.add(q.scaled_by(q.half(0), codes), q.half(2)); }

Value less_minima(In q, Value scales, Value minima, Value codes) {
  return q.b.sub(q.scaled_by(scales, codes), q.spread(minima, codes));
}

Value q2_k(In q) {
  const Value nibbles = q.real(q.fields(0, 16, 4, 16));
  return less_minima(q, q.b.mul(q.half(80), chunk(q.b, nibbles, 1, 0, 2)),
                     q.b.mul(q.half(82), chunk(q.b, nibbles, 1, 1, 2)), q.fields(16, 64, 2, 32));
}

Value q3_k(In q) {
  const Value scales =
      centered(q, q.half(108), q.joined_bits(q.fields(96, 8, 4, 8), q.fields(104, 4, 2, 4), 4), 32);
  return centered(q, scales, q.joined_bits(q.fields(32, 64, 2, 32), q.fields(0, 32, 1, 32), 2), 4);
}

/// Q4_K and Q5_K hold eight 6-bit scales and minima in 12 bytes. The last four of each borrow the top bits of
/// the first four's bytes.
Value with_six_bit_scales(In q, Value codes) {
  Builder& b = q.b;
  const auto factors = [&](int which) {
    const Value first = q.bytes(4 + 4 * which, 4);
    const Value last =
        q.joined_bits(chunk(b, q.fields(12, 4, 4, 4), 1, which, 2), b.map(Fn::shift_right, first, 6), 4);
    return b.mul(q.half(2 * which), b.concat({q.real(b.map(Fn::bit_and, first, 63)), last}, 1));
  };
  return less_minima(q, factors(0), factors(1), codes);
}

Value q6_k(In q) {
  return centered(q, q.b.mul(q.half(208), q.signed_bytes(192, 16)),
                  q.joined_bits(q.fields(0, 128, 4, 64), q.fields(128, 64, 2, 32), 4), 32);
}

Value nonlinear_levels(In q, int offset, int count) {
  static constexpr double levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
  return looked_up(q.b, levels, DType::f32, q.fields(offset, count, 4, 16));
}

Value iq4_xs(In q) {
  const Value scales =
      centered(q, q.half(0), q.joined_bits(q.fields(4, 4, 4, 1), q.fields(2, 2, 2, 1), 4), 32);
  return q.scaled_by(scales, nonlinear_levels(q, 8, 128));
}

/// Each byte is a fraction of 256 whose ternary digits are the codes.
Value tq1_0(In q) {
  Builder& b = q.b;
  const auto digits = [&](int offset, int count, int places) {
    const Value powers = b.cast(b.map(Fn::pow, 3, positions(b, places, 1, 3)), DType::u8);
    const Value fractions = merge_axes(b, b.mul(insert_axis(b, q.bytes(offset, count), 1), powers), 1, 3);
    return b.map(Fn::shift_right, b.mul(b.cast(fractions, DType::i32), 3), 8);
  };
  return centered(q, q.half(52), b.concat({digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4)}, 1), 1);
}

/// E2M1 values, doubled; the scales are halved to match.
Value doubled_fp4(In q, int offset, int count, int run) {
  static constexpr double levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return looked_up(q.b, levels, DType::f32, q.fields(offset, count, 4, run));
}

Value mxfp4(In q) {
  Builder& b = q.b;
  const Value exponent = b.cast(q.bytes(0, 1), DType::u32);
  const Value bits = b.select(b.less(exponent, 2), b.map(Fn::shift_left, 1 << 21, exponent),
                              b.map(Fn::shift_left, b.sub(exponent, 1), 23));
  return q.scaled_by(b.emit(op::Bitcast{DType::f32}, {bits}), doubled_fp4(q, 1, 16, 16));
}

/// The scales are E4M3 without a sign, in which the code for NaN means zero, and 480 when the spare bit is
/// set.
Value nvfp4(In q) {
  Builder& b = q.b;
  const Value codes = q.bytes(0, 4);
  const Value scales = q.real(b.emit(op::Bitcast{DType::f8e4m3fn}, {b.map(Fn::bit_and, codes, 127)}));
  const Value top = masked(b, b.equal(codes, 255), b.scalar(DType::f32, 480));
  return q.scaled_by(b.mul(b.select(b.map(Fn::is_nan, scales), top, scales), 0.5), doubled_fp4(q, 4, 32, 8));
}

struct Format {
  std::string_view name;
  int elements;
  int bytes;
  Value (*decode)(In);
};

constexpr Format formats[] = {
    {"gguf:q4_0", 32, 18, [](In q) { return centered(q, q.half(0), q.fields(2, 16, 4, 16), 8); }},
    {"gguf:q4_1", 32, 20, [](In q) { return affine(q, q.fields(4, 16, 4, 16)); }},
    {"gguf:q5_0", 32, 22, [](In q) { return centered(q, q.half(0), five_bits(q, 2), 16); }},
    {"gguf:q5_1", 32, 24, [](In q) { return affine(q, five_bits(q, 4)); }},
    {"gguf:q8_0", 32, 34, [](In q) { return q.scaled_by(q.half(0), q.signed_bytes(2, 32)); }},
    {"gguf:q8_1", 32, 36, [](In q) { return q.scaled_by(q.half(0), q.signed_bytes(4, 32)); }},
    {"gguf:q2_k", 256, 84, q2_k},
    {"gguf:q3_k", 256, 110, q3_k},
    {"gguf:q4_k", 256, 144, [](In q) { return with_six_bit_scales(q, q.fields(16, 128, 4, 32)); }},
    {"gguf:q5_k", 256, 176,
     [](In q) {
       return with_six_bit_scales(q, q.joined_bits(q.fields(48, 128, 4, 32), q.fields(16, 32, 1, 32), 4));
     }},
    {"gguf:q6_k", 256, 210, q6_k},
    {"gguf:q8_k", 256, 292, [](In q) { return q.scaled_by(q.single(0), q.signed_bytes(4, 256)); }},
    {"gguf:iq4_nl", 32, 18, [](In q) { return q.scaled_by(q.half(0), nonlinear_levels(q, 2, 16)); }},
    {"gguf:iq4_xs", 256, 136, iq4_xs},
    {"gguf:tq1_0", 256, 54, tq1_0},
    {"gguf:tq2_0", 256, 66, [](In q) { return centered(q, q.half(64), q.fields(0, 64, 2, 32), 1); }},
    {"gguf:mxfp4", 32, 17, mxfp4},
    {"gguf:nvfp4", 64, 36, nvfp4},
    {"gguf:q1_0", 128, 18, [](In q) { return centered(q, q.half(0), q.b.mul(q.fields(2, 16, 1, 1), 2), 1); }},
    {"gguf:q2_0", 64, 18, [](In q) { return centered(q, q.half(0), q.fields(2, 16, 2, 1), 1); }},
};

Value dequantize_packed(Context& c) {
  const std::string name = c.string("format");
  const Format* format = std::ranges::find(formats, name, &Format::name);
  if (format == std::end(formats)) {
    std::vector<std::string_view> names;
    for (const Format& known : formats) names.push_back(known.name);
    fail<UnsupportedError>("the format '{}' is not one of those that Ingot reads: {}", name, join(names));
  }
  const Shape shape = to_shape(c.integers("shape"));
  INGOT_REQUIRE(!shape.empty() && c.input(0).dtype() == DType::u8,
                "it takes uint8, and a shape of rank 1 or more");
  divided(shape.back(), format->elements, "the last size of the shape");
  const Dim count = floor_div(product(shape), format->elements);
  require_shape(c.input(0), {count * format->bytes}, "the packed bytes");
  const Value values = format->decode(Blocks(c.b, c.b.reshape(c.input(0), {count, format->bytes})));
  return c.b.cast(c.b.reshape(values, shape), c.dtype("output_dtype", DType::f32));
}

}  // namespace

void add_gguf(OperatorTable& table) { table.add("DequantizePacked", dequantize_packed); }

}  // namespace ingot::lowering
