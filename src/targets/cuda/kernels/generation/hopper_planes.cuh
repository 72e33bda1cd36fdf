// bfloat16 rows as operand A of an fp8 wgmma, so that fp8 weights need no decoding. A tile has fewer
// activations than weights, and so they are the cheaper ones to convert.
//
// Each 128 elements of a row are scaled by a power of two. An element is then cut into its four leading bits
// and the rest, which are two fp8 numbers in two rows of the operand. That is exact but for what lies under
// 2^-16 of the largest of those elements.
#pragma once

#include "kernels/generation/hopper_codes.cuh"

/// One of 32 rows, which a quad of a warpgroup holds, over 128 of K.
class RowPlanes {
 public:
  /// The order spares a half of a warp bank conflicts.
  static INGOT_DEVICE int own_row() { return wave_id() % 4 * 8 + lane_id() / 4 % 4 * 2 + lane_id() / 16; }
  /// Where the thread's loads start in a panel of 64 elements, as TMA has swizzled it.
  static INGOT_DEVICE u32 own_offset() { return own_row() * 128 + (lane_id() % 4 * 8 ^ own_row() % 8 * 16); }

  /// Fills operand A of four wgmmas from two panels. Gives what their sums must be multiplied by, but for
  /// `gain`. That is NaN if an element is not finite.
  static INGOT_DEVICE float load(u32 (&a)[16], u32 own, int panel_bytes) {
    u32 words[16];
    u32 largest = 0;
    INGOT_UNROLL
    for (int i = 0; i < 8; ++i) {
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(words[2 * i]), "=r"(words[2 * i + 1])
                   : "r"((own ^ i % 4 * 32) + i / 4 * panel_bytes));
    }
    INGOT_UNROLL
    for (int i = 0; i < 16; i += 2)
      largest = Pairs::larger_magnitude(largest, Pairs::larger_magnitude(words[i], words[i + 1]));
    u32 exponent = larger(larger(largest >> 7 & 0xff, largest >> 23 & 0xff), 1U);
    exponent = larger(exponent, shuffle_xor(exponent, 1));
    exponent = larger(exponent, shuffle_xor(exponent, 2));

    // The first factor puts the largest between 2 and 4. The second leaves an fp8's fields in bits 4 to 10.
    const u32 normalizer = (255 - exponent) * 0x00800080U;
    constexpr u32 lowerer = (127 - 114) * 0x00800080U;
    INGOT_UNROLL
    for (int i = 0; i < 16; i += 2) {
      u32 high[2];
      u32 low[2];
      INGOT_UNROLL
      for (int e = 0; e < 2; ++e) {
        high[e] = Pairs::multiply(Pairs::multiply(words[i + e], normalizer), lowerer);
        low[e] = Pairs::subtract(high[e], high[e] & 0xfff0fff0U);
      }
      const u32 signs = top_bytes(words[i], words[i + 1]);
      a[i] = mask_and_flip(signs, 0x80808080U, top_bytes(high[0] << 4, high[1] << 4));
      a[i + 1] = mask_and_flip(signs, 0x80808080U, top_bytes(low[0] << 4, low[1] << 4));
    }
    return exponent == 0xff ? not_a_number : bit_cast<float>(exponent << 23);
  }

  static constexpr float gain = 0x1p-7F;

 private:
  using Pairs = Packed<bf16>;

  static INGOT_DEVICE u32 top_bytes(u32 first, u32 second) { return __byte_perm(first, second, 0x7531); }
};
