// Weights under a WeightEncoding, as operand B of the tiled GEMM or of a GEMV. They are dequantized in
// registers, so global memory delivers only the codes. An integer code becomes a float by a shift and a mask
// that put it in the fraction of a power of two, which is cheaper than a conversion instruction. That raises
// it by a known amount, which is subtracted along with the zero point.
#pragma once

#include "kernels/matrix/conv_window.cuh"
#include "kernels/narrow.cuh"

/// (word & mask) ^ bits, for which a compiler spends two instructions when both are constants.
INGOT_DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 bits) {
#if defined(__CUDA_ARCH__)
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
#elif defined(__HIP__) && defined(INGOT_CDNA)
  // CDNA's instructions with three operands take no literals, so the constants must be in registers.
  const bool flips = (mask & bits) != 0;
  asm("" : "+s"(mask));
  asm("" : "+v"(bits));
  return flips ? (word & mask) ^ bits : (word & mask) | bits;
#else
  return (word & mask) ^ bits;
#endif
}

/// Pair number `pair` of a word's codes, times 2 to the exponent of `scale`, as two 16-bit floats. Only chips
/// with Chip::converts_codes define it.
template <class T, class Code>
INGOT_DEVICE u32 convert_codes(u32 word, int pair, float scale);
#if INGOT_CDNA >= 4
#include "kernels/matrix/amd_codes.cuh"
#endif

INGOT_DEVICE u32 shifted_left(u32 word, int shift) { return shift >= 0 ? word << shift : word >> -shift; }

/// `Access` gives the activations' `Type`; the `Code` and its `bits`; the `Scale`; `has_zeros`, or else the
/// one `zero`; whether columns `share_groups`; whether the codes are `interleaved`, as
/// `with_interleaved_codes` leaves them; and the `width` of a load, in weights of one group. It may also say
/// that the chip `converts` these codes.
template <class Access_, class Index>
struct EncodedWeights {
  using Access = Access_;
  using T = typename Access::Type;
  using Code = typename Access::Code;
  using Scale = typename Access::Scale;
  static constexpr int width = Access::width;
  static constexpr int bits = Access::bits;
  static constexpr bool is_integer = !is_same<Value<Code>, float>;
  /// Flipping this bit of a signed code adds as much to it.
  static constexpr u32 sign = is_same<Value<Code>, i8> ? 1U << (bits - 1) : 0;
  static_assert(!Access::interleaved || width % 8 == 0);
  static constexpr u32 field = (1U << bits) - 1;
  /// Whether anything has to be subtracted from a code.
  static constexpr bool has_offset = is_integer || Access::has_zeros || Access::zero != 0;
  static constexpr bool converts = requires { Access::converts; };

  const u8* codes;
  const Scale* scales;
  const Scale* zeros;
  /// Of one column.
  Index bytes;
  Index groups;
  DivisorOf<Index> group_k;
  DivisorOf<Index> group_n;

  struct Loaded {
    Vector<u8, Access::interleaved ? 16 : width * bits / 8> codes;
    Scale scale;
    Scale stored_zero;
    /// Interleaved codes come in whole runs, of whose words a narrow load skips so many bits.
    int skipped;

    /// Code i lies in this word, from this bit on.
    INGOT_DEVICE u32 word(int i) const {
      return Access::interleaved ? codes.words[i % 8 / 2] >> (width < 32 ? skipped : 0)
                                 : codes.words[i * bits / 32];
    }
    static INGOT_DEVICE constexpr int bit(int i) {
      return Access::interleaved ? i / 8 * 4 + i % 2 * 16 : i * bits % 32;
    }
    INGOT_DEVICE float code(int i) const {
      return to_float(bit_cast<Code>(static_cast<u8>(word(i) >> bit(i) & field)));
    }
    INGOT_DEVICE float zero() const { return Access::has_zeros ? to_float(stored_zero) : Access::zero; }

    INGOT_DEVICE float raised_code(int i) const {
      if constexpr (!is_integer) return code(i);
      constexpr int place = 23 - bits;
      return bit_cast<float>(mask_and_flip(shifted_left(word(i), place - bit(i)), field << place,
                                           (127U + bits) << 23 | sign << place));
    }
    INGOT_DEVICE float raised_zero() const { return zero() + (is_integer ? (1U << bits) + sign : 0); }

    /// Codes i and i + 1.
    template <class To>
    INGOT_DEVICE u32 converted(int i, float factor) const {
      return convert_codes<To, Code>(word(i), bit(i) / (2 * bits), factor);
    }

    INGOT_DEVICE Vector<T, width> dequantized() const {
      float values[width];
      if constexpr (converts && is_same<Scale, f8e8m0> && !has_offset) {
        Vector<T, width> weights;
        INGOT_UNROLL
        for (int i = 0; i < width; i += 2)
          weights.words[i / 2] = converted<T>(i, bit_cast<float>(u32{scale.bits} << 23));
        return weights;
      } else if constexpr (converts) {
        INGOT_UNROLL
        for (int i = 0; i < width; i += 2) unpack_halves(converted<f16>(i, 1), values[i], values[i + 1]);
        INGOT_UNROLL
        for (float& value : values) value = (value - zero()) * to_float(scale);
      } else {
        INGOT_UNROLL
        for (int i = 0; i < width; ++i)
          values[i] = (has_offset ? raised_code(i) - raised_zero() : code(i)) * to_float(scale);
      }
      return encode_vector<T, width>(values);
    }
  };

  /// With an argument that says whether to read at all, and else to give zeros, it has no branch.
  template <class... Valid>
  INGOT_DEVICE Loaded load(Index column, Index k, Valid... valid) const {
    const i64 group =
        static_cast<i64>(Access::share_groups ? group_n.divide(column) : column) * groups + group_k.divide(k);
    const u8* first = codes + static_cast<i64>(column) * bytes +
                      (Access::interleaved ? k >> 5 << 4
                       : bits == 4         ? k >> 1
                                           : k);
    if constexpr (sizeof...(valid) > 0) {
      return {load_or_zeros<sizeof(Loaded::codes)>(first, valid...),
              load_or_zeros<1>(scales + group, valid...)[0],
              Access::has_zeros ? load_or_zeros<1>(zeros + group, valid...)[0] : Scale{},
              static_cast<int>(k & 24) / 2};
    } else {
      return {load_vector<sizeof(Loaded::codes)>(first), scales[group],
              Access::has_zeros ? zeros[group] : Scale{}, static_cast<int>(k & 24) / 2};
    }
  }

  /// The sum of `width` weights times `x`.
  static INGOT_DEVICE float dot(const Loaded& loaded, const float* x, float sum) {
    float coded = 0;
    float plain = 0;
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) {
      coded += loaded.raised_code(i) * x[i];
      plain += x[i];
    }
    return sum + (has_offset ? coded - loaded.raised_zero() * plain : coded) * to_float(loaded.scale);
  }

  /// Holds the next tile's codes in registers, and dequantizes them on their way into shared memory.
  template <class Tile, int threads>
  class Loader {
   public:
    INGOT_DEVICE Loader(const EncodedWeights& weights, const OperandRange<Index>& range)
        : weights_(weights), range_(range), k_(range.k_begin + Share::element()) {
      fetch();
    }

    /// Everything goes in the last part, which gives the codes the most time to arrive.
    INGOT_DEVICE void copy(int tile, int part = 0, int parts = 1) const {
      INGOT_UNROLL
      for (int pass = 0; pass < Share::passes; ++pass) {
        if (part != parts - 1 || !Share::takes(pass, 0, 1)) continue;
        if constexpr (has_async_copies) {
          store_vector(Share::place(tile, pass), loaded_[pass].dequantized());
        } else {
          store_piece(Share::place(tile, pass), loaded_[pass].dequantized());
        }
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
        if constexpr (has_async_copies) {
          loaded_[pass] = {};
          if (column < range_.count && k_ < range_.k_end)
            loaded_[pass] = weights_.load(range_.first + column, k_);
        } else {
          loaded_[pass] =
              weights_.load(range_.first + column, k_, (column < range_.count) & (k_ < range_.k_end));
        }
      }
    }

    const EncodedWeights& weights_;
    OperandRange<Index> range_;
    Index k_;
    Loaded loaded_[Share::passes];
  };
};

/// Eight codes as four packed pairs of 16-bit floats, each raised by what a code of 0 gives in its place.
template <class Weights>
struct CodePairs {
  using T = typename Weights::T;
  static constexpr int bits = Weights::bits;
  static constexpr int fraction_bits = is_same<T, f16> ? 10 : 7;
  /// A mask then takes one code from each half of a word.
  static constexpr bool by_masks = Weights::is_integer && bits <= fraction_bits;
  static constexpr int spacing = by_masks && !Weights::Access::interleaved ? 16 / bits : 1;

  /// Pair p holds this code, and the one `spacing` after it.
  static INGOT_DEVICE constexpr int first(int p) { return p / spacing * 2 * spacing + p % spacing; }

  /// Of the eight codes from `start`.
  static INGOT_DEVICE u32 pair(const typename Weights::Loaded& loaded, int start, int p) {
    const int i = start + first(p);
    if constexpr (by_masks) {
      // High in the fraction, a code is raised least. In float16 two pairs share a shift.
      const int bit = Weights::Loaded::bit(i);
      const int place = bits == 8 ? 0 : is_same<T, f16> ? 2 + bit % 8 : 3;
      const u32 power = ((is_same<T, f16> ? 15 : 127) + fraction_bits - place) << fraction_bits;
      return mask_and_flip(shifted_left(loaded.word(i), place - bit), (Weights::field << place) * 0x10001U,
                           (power | Weights::sign << place) * 0x10001U);
    }
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (is_same<T, f16> && is_same<typename Weights::Code, f8e4m3fn>) {
      u32 halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(halves)
          : "h"(static_cast<u16>(loaded.word(i) >> (i % 4 * 8))));
      return halves;
    }
#endif
    if constexpr (Weights::converts) return loaded.template converted<T>(i, 1);
    const float values[2] = {loaded.code(i), loaded.code(i + 1)};
#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
    // A code is exact in bfloat16, to which most of these chips round in software.
    if constexpr (is_same<T, bf16>) return halves_of(bit_cast<u32>(values[0]), bit_cast<u32>(values[1]), 1);
#endif
    return encode_vector<T, 2>(values).words[0];
  }

  /// The activations that meet pair p.
  static INGOT_DEVICE u32 pair(const Vector<T, 8>& x, int p) {
    if constexpr (spacing == 1) return x.words[p];
    return halves_of(x.words[first(p) / 2], x.words[(first(p) + spacing) / 2], p % 2);
  }
};

/// Writes the weights out as [n, k]. A thread takes `vectors` of them, and `per_column` make up a column.
template <int threads, int vectors, class Weights>
INGOT_DEVICE void dequantize_weights(const Weights& weights, Divisor per_column, int count,
                                     typename Weights::T* out) {
  pdl_launch_dependents();
  pdl_wait();
  const int first = block_id() * threads * vectors + thread_id();
  typename Weights::Loaded loaded[vectors];
  INGOT_UNROLL
  for (int i = 0; i < vectors; ++i) {
    const int number = smaller(first + i * threads, count - 1);
    loaded[i] = weights.load(per_column.divide(number), per_column.remainder(number) * Weights::width);
  }
  INGOT_UNROLL
  for (int i = 0; i < vectors; ++i) {
    const int number = first + i * threads;
    if (number < count) store_vector(out + number * Weights::width, loaded[i].dequantized());
  }
}
