// Codes of less than a byte. A width that divides the word is unpacked by shifts and masks, and any other
// goes through a tensor of single bits. MatMulNBits keeps its weights packed, under a WeightEncoding. With
// 2 bits or group indices it dequantizes them in front of a plain MatMul, as MatMulBnb4 does.
#include "lower/layers/packing.h"

#include <bit>

#include "ir/matmul.h"
#include "lower/idioms.h"

namespace ingot::lowering {

Value bit_fields(Builder& b, Value words, int bits, std::int64_t run) {
  const int last = words.rank() - 1;
  const Value runs = replace_axes(b, words, last, last + 1, {floor_div(words.dim(last), run), 1, run});
  const Value shifts = b.cast(b.mul(positions(b, bits_of(words.dtype()) / bits, 0, 2), bits), words.dtype());
  return merge_axes(b, b.map(Fn::bit_and, b.map(Fn::shift_right, runs, shifts), (1 << bits) - 1), last,
                    last + 3);
}

Value unpacked_codes(Builder& b, Value bytes, const Shape& shape, int bits) {
  INGOT_REQUIRE(bytes.dtype() == DType::u8, "packed codes are uint8, not {}", bytes.type());
  Shape packed = shape;
  packed.back() = ceil_div(shape.back() * bits, 8);
  const Value lists = b.reshape(bytes, packed);
  return b.slice(bits == 8 ? lists : bit_fields(b, lists, bits), lists.rank() - 1, 0, shape.back());
}

Value looked_up(Builder& b, std::span<const double> table, DType type, Value codes) {
  return b.gather(b.constant(Tensor::from_doubles(type, {std::ssize(table)}, table)),
                  b.cast(codes, DType::i64), 0);
}

namespace {

/// Codes are the digits of numbers, which lie end to end in a stream of bits.
struct Code {
  std::int64_t radix = 2;
  /// The worth of each digit of a number.
  Shape places;
  /// The bits that a number takes.
  int width = 0;

  Dim digits() const { return std::ssize(places); }
};

Code code_of(const Context& c) {
  INGOT_REQUIRE(c.has("bits") != c.has("radix") && c.has("radix") == c.has("group_size"),
                "it takes either bits, or radix and group_size");
  INGOT_REQUIRE(c.positive("bits", 1) <= 8, "bits must be at most 8, not {}", c.integer("bits"));
  Code code{c.has("bits") ? 1 << c.integer("bits") : c.integer("radix")};
  INGOT_REQUIRE(code.radix >= 2 && code.radix <= 256, "the radix must be from 2 to 256, not {}", code.radix);
  std::int64_t limit = 1;
  for (std::int64_t digit = 0; digit < c.positive("group_size", 1); ++digit) {
    code.places.push_back(limit);
    limit = checked_mul(limit, code.radix);
  }
  code.width = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(limit - 1)));
  return code;
}

/// Sums each run of `worths.dim(0)` elements along the last axis, weighted. A short last run is filled with
/// zeros.
Value weighted_runs(Builder& b, Value x, Value worths) {
  const int last = x.rank() - 1;
  const Dim runs = ceil_div(x.dim(last), worths.dim(0));
  const Value grid = replace_axes(b, padded(b, x, last, 0, runs * worths.dim(0) - x.dim(last)), last,
                                  last + 1, {runs, worths.dim(0)});
  return drop_axes(b, b.reduce(Combine::sum, b.mul(grid, worths), {last + 1}), {last + 1});
}

Value powers_of_two(Builder& b, int count) { return b.map(Fn::shift_left, 1, positions(b, count)); }

/// Replaces each number along the last axis with its `width` bits.
Value bits_of_numbers(Builder& b, Value x, int width) {
  const Value shifted =
      b.map(Fn::shift_right, insert_axis(b, b.cast(x, DType::i64), x.rank()), positions(b, width));
  return merge_axes(b, b.map(Fn::bit_and, shifted, 1), x.rank() - 1, x.rank() + 1);
}

void require_word_type(DType type) {
  INGOT_REQUIRE(type == DType::u8 || type == DType::u32, "words are uint8 or uint32, not {}", type);
}

Value pack(Context& c) {
  Builder& b = c.b;
  const Code code = code_of(c);
  const DType word = c.dtype("output_type", DType::u8);
  require_word_type(word);
  const int axis = c.axis("axis", -1, c.input(0).rank());
  const Value numbers = weighted_runs(b, b.cast(b.move_axis(c.input(0), axis, -1), DType::i64),
                                      b.sizes(code.places, {code.digits()}));
  return b.move_axis(
      b.cast(weighted_runs(b, bits_of_numbers(b, numbers, code.width), powers_of_two(b, bits_of(word))),
             word),
      -1, axis);
}

Value unpack(Context& c) {
  Builder& b = c.b;
  const Code code = code_of(c);
  const int axis = c.axis("axis", -1, c.input(0).rank());
  const Value words = b.move_axis(c.input(0), axis, -1);
  require_word_type(words.dtype());
  const int last = words.rank() - 1;
  const int word_bits = bits_of(words.dtype());
  const Dim count = c.size_of(c.input(1));
  const Dim stream = ceil_div(count, code.digits()) * code.width;
  INGOT_REQUIRE(decide_equal(words.dim(last), ceil_div(stream, word_bits)), "{} codes take {} words, not {}",
                count.sample(), ceil_div(stream, word_bits).sample(), words.dim(last).sample());
  Value digits;
  if (c.has("bits") && word_bits % code.width == 0) {
    digits = bit_fields(b, words, code.width);
  } else {
    const Value numbers = weighted_runs(b, b.slice(bits_of_numbers(b, words, word_bits), last, 0, stream),
                                        powers_of_two(b, code.width));
    const Value shifted = b.div(insert_axis(b, numbers, last + 1), b.sizes(code.places, {code.digits()}));
    digits = merge_axes(b, b.map(Fn::rem, shifted, b.size(code.radix)), last, last + 2);
  }
  return b.move_axis(b.cast(b.slice(digits, last, 0, count), DType::u8), -1, axis);
}

/// The zero points of MatMulNBits, which may be packed like the weights, as [N, groups] of `type`.
Value unpacked_zero_points(Context& c, const Shape& shape, int bits, DType type) {
  Builder& b = c.b;
  if (!c.has_input(3)) return b.full(type, shape, 1 << (bits - 1));
  if (c.input(3).dtype() != DType::u8) return b.cast(b.reshape(c.input(3), shape), type);
  return b.cast(unpacked_codes(b, c.input(3), shape, bits), type);
}

Value matmul_n_bits(Context& c) {
  Builder& b = c.b;
  if (c.flag("weight_prepacked"))
    fail<UnsupportedError>("Ingot does not read weights prepacked for another runtime");
  const Value x = c.input(0);
  require_rank_from(x, 1);
  const std::int64_t k = c.positive("K");
  const std::int64_t n = c.positive("N");
  const std::int64_t block = c.positive("block_size");
  const auto bits = static_cast<int>(std::min<std::int64_t>(c.positive("bits", 4), 9));
  INGOT_REQUIRE(8 % bits == 0 && block % 8 == 0, "it takes 2, 4 or 8 bits, in blocks of a multiple of 8");
  INGOT_REQUIRE(decide_equal(x.dim(-1), k) && c.input(1).dtype() == DType::u8,
                "{} and the weights {} do not suit K = {}", x.type(), c.input(1).type(), k);
  const Shape groups = {n, divide_up(k, block)};
  const Value packed = b.reshape(c.input(1), {n, groups[1] * (block / 8) * bits});
  const Value scales = b.cast(b.reshape(c.input(2), groups), x.dtype());
  const Value zeros = unpacked_zero_points(c, groups, bits, x.dtype());

  Value y;
  if (bits >= 4 && !c.has_input(4) && multiplies_codes(x.dtype())) {
    constexpr std::int64_t int8_level = 4;
    const WeightEncoding encoding{.code = bits == 4 ? DType::u4 : DType::u8,
                                  .scale = x.dtype(),
                                  .group_k = block,
                                  .has_zeros = c.has_input(3),
                                  .zero = c.has_input(3) ? 0 : 1 << (bits - 1),
                                  .rounds_activations = c.integer("accuracy_level", 0) == int8_level};
    std::vector<Value> operands = {x.rank() == 1 ? insert_axis(b, x, 0) : x, packed, scales};
    if (encoding.has_zeros) operands.push_back(zeros);
    y = b.emit(op::MatMul{x.dtype(), encoding}, std::move(operands));
    if (x.rank() == 1) y = flattened(b, y);
  } else {
    const Value group = c.has_input(4) ? checked_position(b, b.slice(c.input(4, 1), 0, 0, k), groups[1])
                                       : b.div(positions(b, k), b.size(block));
    const Value codes = b.cast(b.slice(bit_fields(b, packed, bits), 1, 0, k), x.dtype());
    y = b.matmul(x,
                 transposed(b, b.mul(b.sub(codes, b.gather(zeros, group, 1)), b.gather(scales, group, 1))));
  }
  return with_bias(b, y, c.optional_input(5), y.rank() - 1);
}

Value matmul_bnb4(Context& c) {
  // The levels of bitsandbytes' two types: a 4-bit float, and quantiles of the normal distribution.
  static constexpr double fp4[] = {0,    1.0 / 192,  2.0 / 3,  1,  1.0 / 3,  0.5,  1.0 / 6,  0.25,
                                   -0.0, -1.0 / 192, -2.0 / 3, -1, -1.0 / 3, -0.5, -1.0 / 6, -0.25};
  static constexpr double nf4[] = {
      -1,         -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.07958030, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,  1};
  Builder& b = c.b;
  const Value x = c.input(0);
  const std::int64_t kind = c.integer("quant_type");
  INGOT_REQUIRE((kind == 0 || kind == 1) && c.input(1).dtype() == DType::u8,
                "it takes uint8 weights of quant_type 0 or 1");
  const Shape shape = {c.positive("N"), c.positive("K")};
  const std::int64_t block = c.positive("block_size");
  const Value pairs = bit_fields(b, b.reshape(c.input(1), {ceil_div(product(shape), 2), 1}), 4);
  const auto as_matrix = [&](Value list) { return b.reshape(b.slice(list, 0, 0, product(shape)), shape); };
  const Value levels =
      looked_up(b, kind == 0 ? fp4 : nf4, x.dtype(), as_matrix(flattened(b, reversed(b, pairs, 1))));
  const Value weights = b.mul(
      levels, as_matrix(repeat_each(b, b.reshape(c.input(2), {ceil_div(product(shape), block)}), 0, block)));
  return b.matmul(x, c.flag("transB", true) ? transposed(b, weights) : weights);
}

}  // namespace

void add_packing(OperatorTable& table) {
  table.add("Pack", pack);
  table.add("Unpack", unpack);
  table.add("com.microsoft.MatMulNBits", matmul_n_bits);
  table.add("com.microsoft.MatMulBnb4", matmul_bnb4);
}

}  // namespace ingot::lowering
