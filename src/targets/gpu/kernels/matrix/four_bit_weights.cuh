// The int4 weights of op::MatMul4Bit, with a scale and a zero point for each group along K, as operand B of
// the tiled GEMM or the GEMV. They are dequantized in registers, so global memory is read at 4 bits a weight.
// A code becomes a float by a shift and a mask, which is cheaper than a conversion instruction.
#pragma once

#include "kernels/matrix/conv_window.cuh"

/// (word & mask) | bits, for which a compiler spends two instructions when both are constants.
INGOT_DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
#if defined(__CUDA_ARCH__)
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
#else
  return (word & mask) | bits;
#endif
}

/// `Access` gives the `Type` of the scales, and the `width` of a load: an even number of weights within a
/// group.
template <class Access_, class Index>
struct FourBitWeights {
  using Access = Access_;
  using T = typename Access::Type;
  using Number = Value<T>;
  static constexpr int width = Access::width;

  const u8* codes;
  const T* scales;
  const T* zeros;
  Index groups;
  DivisorOf<Index> group_size;

  struct Loaded {
    Vector<u8, width / 2> codes;
    T scale;
    T zero;

    /// Weight i's code plus 16, which needs only its bits moved to the top of a float's fraction.
    INGOT_DEVICE Number raised_code(int i) const {
      const u32 word = codes.words[i / 8];
      const int shift = 19 - i % 8 * 4;
      return bit_cast<float>(
          mask_and_set(shift >= 0 ? word << shift : word >> -shift, 0x780000U, 0x41800000U));
    }
    INGOT_DEVICE Number raised_zero() const { return decode(zero) + 16; }
  };

  INGOT_DEVICE Loaded load(Index column, Index k) const {
    const i64 first_group = static_cast<i64>(column) * groups;
    const i64 group = first_group + group_size.divide(k);
    return {load_vector<width / 2>(codes + first_group * (group_size.value >> 1) + (k >> 1)), scales[group],
            zeros[group]};
  }

  /// The sum of `width` weights times `x`.
  template <class Accumulator>
  static INGOT_DEVICE Accumulator dot(const Loaded& loaded, const Accumulator* x, Accumulator sum) {
    Accumulator coded = 0;
    Accumulator plain = 0;
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) {
      coded += loaded.raised_code(i) * x[i];
      plain += x[i];
    }
    return sum + (coded - loaded.raised_zero() * plain) * decode(loaded.scale);
  }

  /// Holds the next tile's codes in registers, and dequantizes them on their way into shared memory.
  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const FourBitWeights& weights, const OperandRange<Index>& range)
        : weights_(weights), range_(range), k_(range.k_begin + Share::element()) {
      fetch();
    }

    /// Everything goes in the last part, which gives the codes the most time to arrive.
    INGOT_DEVICE void copy(int tile, int part = 0, int parts = 1) const {
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        if (part != parts - 1 || !Share::takes(pass, 0, 1)) continue;
        const Loaded& loaded = loaded_[pass];
        Number values[width];
        INGOT_UNROLL
        for (int i = 0; i < width; ++i) {
          values[i] = (loaded.raised_code(i) - loaded.raised_zero()) * decode(loaded.scale);
        }
        store_vector(Share::place(tile, pass), encode_vector<T, width>(values));
      }
    }

    INGOT_DEVICE void advance() {
      k_ += Tile::k_extent;
      fetch();
    }

   private:
    using Share = TileShare<Tile, threads, width>;

    INGOT_DEVICE void fetch() {
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        const int column = Share::line() + pass * Share::lines_per_pass;
        loaded_[pass] = {};
        if (column < range_.count && k_ < range_.k_end)
          loaded_[pass] = weights_.load(range_.first + column, k_);
      }
    }

    const FourBitWeights& weights_;
    OperandRange<Index> range_;
    Index k_;
    Loaded loaded_[Share::passes];
  };
};
