// Turns encoded weights in shared memory into wgmma's operand A, in registers. Codes become 16-bit floats two
// at a time, by masks and packed arithmetic, since conversion instructions would be slower than memory.
//
// An integer is put in the fraction of a power of two, which is then subtracted along with the whole part of
// the zero point. A float's bits are put at the bottom of the exponent, and multiplied by the difference of
// the biases. Both are exact.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/matrix/encoded_weights.cuh"

/// Arithmetic on two 16-bit floats in a word.
template <class T>
struct Packed {
  static constexpr bool is_half = is_same<T, f16>;

  static INGOT_DEVICE u32 both(float x) { return is_half ? pack_halves(x, x) : pack_bfloats(x, x); }

#define INGOT_PACKED(instruction, operands, ...)                               \
  u32 result;                                                                  \
  if constexpr (is_half) {                                                     \
    asm(instruction ".f16x2 %0, " operands ";" : "=r"(result) : __VA_ARGS__);  \
  } else {                                                                     \
    asm(instruction ".bf16x2 %0, " operands ";" : "=r"(result) : __VA_ARGS__); \
  }                                                                            \
  return result
  static INGOT_DEVICE u32 subtract(u32 a, u32 b) { INGOT_PACKED("sub.rn", "%1, %2", "r"(a), "r"(b)); }
  static INGOT_DEVICE u32 multiply(u32 a, u32 b) { INGOT_PACKED("mul.rn", "%1, %2", "r"(a), "r"(b)); }
  static INGOT_DEVICE u32 fma(u32 a, u32 b, u32 c) {
    INGOT_PACKED("fma.rn", "%1, %2, %3", "r"(a), "r"(b), "r"(c));
  }
  /// With any sign.
  static INGOT_DEVICE u32 larger_magnitude(u32 a, u32 b) {
    INGOT_PACKED("max.xorsign.abs", "%1, %2", "r"(a), "r"(b));
  }
#undef INGOT_PACKED
};

/// Decodes one of a thread's columns of weights. `Access` is as for EncodedWeights, and its 4-bit codes are
/// interleaved. If `scales_codes`, a weight leaves with its scale, and otherwise that is left for the sums.
template <class Access, bool scales_codes>
class ColumnDecoder {
 public:
  using T = typename Access::Type;
  using Code = typename Access::Code;

  INGOT_DEVICE void start_group(float scale, float zero) {
    const float whole = is_integer ? fminf(fmaxf(rintf(zero), lowest), lowest + field) : 0;
    offset_ = Pairs::both(whole + raise);
    scale_ = Pairs::both(scale);
    rest_ = Pairs::both((whole - zero) * (scales_codes ? scale : 1));
  }

  /// Pair number `c`, of the four in a word of 4-bit codes.
  INGOT_DEVICE u32 from_nibbles(u32 word, int c) const {
    if constexpr (is_integer) {
      return finished(
          Pairs::subtract(mask_and_flip(word >> 4 * c, twice(field), twice(power | sign)), offset_));
    } else {
      const u32 magnitude = shifted_left(word, fraction_bits - 1 - 4 * c) & twice(7 << (fraction_bits - 1));
      return finished(rebiased<1>(mask_and_flip(word << (12 - 4 * c), twice(0x8000), magnitude)));
    }
  }

  /// Even lanes take the first two of a word's 8-bit codes, and odd lanes the others.
  INGOT_DEVICE u32 from_bytes(u32 word) {
    // Each byte goes to a half, and its sign fills the rest.
    u32 halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0x9180 + 0x2222 * (lane_id() % 2)));
    if constexpr (!is_integer) {
      const u32 bits = halves << (fraction_bits - 3) & twice(0x8000 | nan_bits);
      largest_ = Pairs::larger_magnitude(largest_, bits);
      return finished(rebiased<7>(bits));
    } else if constexpr (Pairs::is_half) {
      return finished(Pairs::subtract(mask_and_flip(halves, twice(field), twice(power | sign)), offset_));
    } else {
      // The fraction holds seven bits. The eighth doubles a second power of two, which makes a signed byte.
      const u32 code = Pairs::subtract(mask_and_flip(halves, twice(0x7f), twice(power)),
                                       mask_and_flip(halves, twice(0x80), twice(power | (0x80 ^ sign))));
      return finished(Access::has_zeros || Access::zero + raise != 0 ? Pairs::subtract(code, offset_) : code);
    }
  }

  /// NaN if any of the column's codes was, which the masks have made a number of, and otherwise 0. The whole
  /// warp calls it.
  INGOT_DEVICE float poison() const {
    if constexpr (is_integer || Access::bits == 4) return 0;
    u32 largest = Pairs::larger_magnitude(largest_, shuffle_xor(largest_, 1));
    largest = Pairs::larger_magnitude(largest, shuffle_xor(largest, 2));
    return (largest & nan_bits) == nan_bits || (largest >> 16 & nan_bits) == nan_bits ? not_a_number : 0;
  }

 private:
  using Pairs = Packed<T>;
  static constexpr bool is_integer = !is_same<Value<Code>, float>;
  static constexpr int fraction_bits = Pairs::is_half ? 10 : 7;
  static constexpr int bias = Pairs::is_half ? 15 : 127;
  static constexpr int field = (1 << Access::bits) - 1;
  static constexpr int sign = is_same<Value<Code>, i8> ? 1 << (Access::bits - 1) : 0;
  static constexpr int lowest = -sign;
  /// The power of two whose last place is 1.
  static constexpr u32 power = (bias + fraction_bits) << fraction_bits;
  /// What a code of 0 has become when the offset is subtracted.
  static constexpr int raise =
      Access::bits == 8 && !Pairs::is_half ? sign - 128 : (1 << fraction_bits) + sign;
  static constexpr u32 nan_bits = 0x7f << (fraction_bits - 3);
  /// Whether the offset may leave a part of the zero point.
  static constexpr bool has_rest =
      Access::has_zeros ||
      (is_integer ? Access::zero < lowest || Access::zero > lowest + field : Access::zero != 0);

  static INGOT_DEVICE constexpr u32 twice(u32 half) { return half * 0x10001U; }

  template <int code_bias>
  static INGOT_DEVICE u32 rebiased(u32 bits) {
    return Pairs::multiply(bits, twice((2 * bias - code_bias) << fraction_bits));
  }

  INGOT_DEVICE u32 finished(u32 code) const {
    if constexpr (scales_codes)
      return has_rest ? Pairs::fma(code, scale_, rest_) : Pairs::multiply(code, scale_);
    return has_rest ? Pairs::fma(code, twice(bias << fraction_bits), rest_) : code;
  }

  u32 offset_;
  u32 scale_;
  u32 rest_;
  u32 largest_ = 0;
};
