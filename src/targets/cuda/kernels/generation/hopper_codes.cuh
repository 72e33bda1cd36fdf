// Turns encoded weights in shared memory into wgmma's operand A, in registers. Codes become 16-bit floats two
// at a time, by masks and packed arithmetic, since conversion instructions would be slower than memory.
//
// An integer is put in the fraction of a power of two, which is then subtracted along with the whole part of
// the zero point. A float's bits are put at the bottom of the exponent, and multiplied by the difference of
// the biases. Both are exact. Each instruction takes its time from the wgmmas, so where it can, a 4-bit
// integer is read as a subnormal instead, which takes fewer.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/matrix/encoded_weights.cuh"

/// Arithmetic on two 16-bit floats in a word.
template <class T>
struct Packed {
  static constexpr bool is_half = is_same<T, f16>;

  static INGOT_DEVICE u32 both(float x) { return is_half ? pack_halves(x, x) : pack_bfloats(x, x); }

  /// One half in both places, in a form that the assembler folds into an instruction's operand.
  static INGOT_DEVICE u32 spread(u32 pair, int which) {
    if (which == 0) {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
    } else {
      asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
    }
    return pair;
  }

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
  /// With any sign. NaN wins.
  static INGOT_DEVICE u32 larger_magnitude(u32 a, u32 b) {
    INGOT_PACKED("max.NaN.xorsign.abs", "%1, %2", "r"(a), "r"(b));
  }
#undef INGOT_PACKED
};

/// Decodes a thread's two columns of a slab, whose lines have `row_bytes` as TMA has swizzled them. `Access`
/// is as for EncodedWeights, and its 4-bit codes are interleaved. If `scales_codes`, a weight leaves with its
/// scale, and otherwise that is left for the sums. Codes that are NaN must have made their scales so.
template <class Access, bool scales_codes, int row_bytes>
class SlabDecoder {
  using T = typename Access::Type;
  using Code = typename Access::Code;
  using Pairs = Packed<T>;
  static constexpr bool is_integer = !is_same<Value<Code>, float>;
  static constexpr int sign = is_same<Value<Code>, i8> ? 1 << (Access::bits - 1) : 0;
  /// See `from_subnormals`. T must hold the zero point of the unsigned codes.
  static constexpr bool uses_subnormals =
      Access::bits == 4 && is_integer && !scales_codes &&
      (Access::has_zeros ? is_same<typename Access::Scale, T> && sign == 0 : Access::zero + sign <= 256);

 public:
  /// The scales of the two columns, and then any zero points.
  using Group = Vector<typename Access::Scale, Access::has_zeros ? 4 : 2>;
  /// For one panel.
  struct Codes {
    u32 words[Access::bits == 4 ? 4 : 16];
  };
  /// What the sums must be multiplied by.
  static constexpr float gain = !uses_subnormals ? 1 : Pairs::is_half ? 0x1p9F : 0x1p7F;

  /// Where the thread's loads start in the slab.
  static INGOT_DEVICE u32 own_offset() {
    const int column = wave_id() % 4 * 16 + (Access::bits == 4 ? lane_id() % 16 : lane_id() / 4);
    const int within = Access::bits == 4 ? lane_id() / 16 * 16 : lane_id() % 4 / 2 * 4;
    return column * row_bytes + (within ^ column * row_bytes / 128 % (row_bytes / 16) * 16);
  }

  static INGOT_DEVICE Codes load(u32 own, int panel) {
    Codes codes;
    u32* const words = codes.words;
    if constexpr (Access::bits == 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(own ^ 32 * panel));
    } else {
      INGOT_UNROLL
      for (int i = 0; i < 16; ++i) {
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(words[i])
                     : "r"((own ^ 16 * (4 * panel + i / 4)) + i % 2 * 8 * row_bytes + i / 2 % 2 * 8));
      }
    }
    return codes;
  }

  INGOT_DEVICE void start_group(const Group& group) {
    group_ = group;
    if constexpr (uses_subnormals) {
      const u32 zeros = Access::has_zeros ? group.words[Access::has_zeros] : Pairs::both(Access::zero + sign);
      shifts_ = Pairs::multiply(zeros, power_of_two(-gain_exponent) | twice(0x8000));
    } else {
      INGOT_UNROLL
      for (int e = 0; e < 2; ++e) {
        const float zero = Access::has_zeros ? to_float(group[Access::has_zeros * 2 + e]) : Access::zero;
        const float whole = is_integer ? fminf(fmaxf(rintf(zero), lowest), lowest + field) : 0;
        columns_[e] = {Pairs::both(whole + raise), Pairs::both(scale(e)),
                       Pairs::both((whole - zero) * (scales_codes ? scale(e) : 1))};
      }
    }
  }

  INGOT_DEVICE float scale(int column) const { return to_float(group_[column]); }

  /// One half of operand A for the four wgmmas of a panel.
  INGOT_DEVICE void decode(u32 (&a)[16], const Codes& codes, int half) const {
    INGOT_UNROLL
    for (int i = 8 * half; i < 8 * half + 8; ++i) {
      if constexpr (uses_subnormals) {
        a[i] = from_subnormals(codes.words[2 * half + i % 2], i / 2 % 4, i % 2);
      } else if constexpr (Access::bits == 4) {
        a[i] = from_nibbles(codes.words[2 * half + i % 2], i / 2 % 4, columns_[i % 2]);
      } else {
        a[i] = from_bytes(codes.words[i], columns_[i % 2]);
      }
    }
  }

 private:
  static constexpr int fraction_bits = Pairs::is_half ? 10 : 7;
  static constexpr int bias = Pairs::is_half ? 15 : 127;
  static constexpr int field = (1 << Access::bits) - 1;
  static constexpr int lowest = -sign;
  /// The power of two whose last place is 1.
  static constexpr u32 power = (bias + fraction_bits) << fraction_bits;
  /// What a code of 0 has become when the offset is subtracted.
  static constexpr int raise =
      Access::bits == 8 && !Pairs::is_half ? sign - 128 : (1 << fraction_bits) + sign;
  /// Whether the offset may leave a part of the zero point.
  static constexpr bool has_rest =
      Access::has_zeros ||
      (is_integer ? Access::zero < lowest || Access::zero > lowest + field : Access::zero != 0);
  static constexpr int gain_exponent = Pairs::is_half ? 9 : 7;

  /// Each in both halves.
  struct Column {
    u32 offset;
    u32 scale;
    u32 rest;
  };

  static INGOT_DEVICE constexpr u32 twice(u32 half) { return half * 0x10001U; }
  static INGOT_DEVICE constexpr u32 power_of_two(int exponent) {
    return twice((bias + exponent) << fraction_bits);
  }

  /// Pair number `c`, of the four in a word. Either nibble of a half's low byte counts the type's least
  /// subnormal, as far as the first binade, so two pairs share a shift. One FMA then lifts a pair and
  /// subtracts the zero point.
  INGOT_DEVICE u32 from_subnormals(u32 word, int c, int column) const {
    const int place = c % 2 * 4;
    const u32 counts = mask_and_flip(word >> c / 2 * 8, twice(field << place), twice(sign << place));
    return Pairs::fma(counts, power_of_two(bias - 1 + fraction_bits - gain_exponent - place),
                      Pairs::spread(shifts_, column));
  }

  static INGOT_DEVICE u32 from_nibbles(u32 word, int c, const Column& column) {
    if constexpr (is_integer) {
      const u32 raised = mask_and_flip(word >> 4 * c, twice(field), twice(power | sign));
      return finished(Pairs::subtract(raised, column.offset), column);
    } else {
      const u32 magnitude = shifted_left(word, fraction_bits - 1 - 4 * c) & twice(7 << (fraction_bits - 1));
      const u32 bits = mask_and_flip(word << (12 - 4 * c), twice(0x8000), magnitude);
      return finished(Pairs::multiply(bits, power_of_two(bias - 1)), column);
    }
  }

  /// Even lanes take the first two of a word's 8-bit codes, and odd lanes the others.
  static INGOT_DEVICE u32 from_bytes(u32 word, const Column& column) {
    // Each byte goes to a half, and its sign fills the rest.
    u32 halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0x9180 + 0x2222 * (lane_id() % 2)));
    if constexpr (!is_integer) {
      const u32 bits = halves << (fraction_bits - 3) & twice(0x8000 | 0x7f << (fraction_bits - 3));
      return finished(Pairs::multiply(bits, power_of_two(bias - 7)), column);
    } else if constexpr (Pairs::is_half) {
      const u32 raised = mask_and_flip(halves, twice(field), twice(power | sign));
      return finished(Pairs::subtract(raised, column.offset), column);
    } else {
      // The fraction holds seven bits. The eighth doubles a second power of two, which makes a signed byte.
      const u32 code = Pairs::subtract(mask_and_flip(halves, twice(0x7f), twice(power)),
                                       mask_and_flip(halves, twice(0x80), twice(power | (0x80 ^ sign))));
      const bool has_offset = Access::has_zeros || Access::zero + raise != 0;
      return finished(has_offset ? Pairs::subtract(code, column.offset) : code, column);
    }
  }

  static INGOT_DEVICE u32 finished(u32 code, const Column& column) {
    if constexpr (scales_codes)
      return has_rest ? Pairs::fma(code, column.scale, column.rest) : Pairs::multiply(code, column.scale);
    return has_rest ? Pairs::fma(code, power_of_two(0), column.rest) : code;
  }

  Group group_;
  Column columns_[2];
  /// Minus the two zero points, over `gain`.
  u32 shifts_;
};
