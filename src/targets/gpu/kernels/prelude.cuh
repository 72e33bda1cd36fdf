// What every kernel starts with: element types, vectors, quick division and shuffles.
#pragma once

#include "kernels/platform.cuh"
#include "kernels/shortcuts.cuh"

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool condition, class A, class B>
struct ChosenType {
  using Type = A;
};
template <class A, class B>
struct ChosenType<false, A, B> {
  using Type = B;
};
/// A if the condition holds, and else B.
template <bool condition, class A, class B>
using Choose = typename ChosenType<condition, A, B>::Type;

template <class To, class From>
INGOT_DEVICE To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, value);
}

/// For integers. Floats have `max_with_nan`, and the C library's `fmaxf`, which drops a NaN.
template <class T>
INGOT_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
INGOT_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Elements as they are in memory, named as DType's enumerators. The conversions of the types narrower than a
// byte, and of the 8-bit floats, are in kernels/narrow.cuh.
using f32 = float;
using f64 = double;
using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
// clang-format off
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct boolean { u8 bits; };
struct f8e4m3fn { u8 bits; };
struct f8e4m3fnuz { u8 bits; };
struct f8e5m2 { u8 bits; };
struct f8e5m2fnuz { u8 bits; };
struct f8e8m0 { u8 bits; };
struct f6e2m3 { u8 bits; };
struct f6e3m2 { u8 bits; };
struct f4e2m1 { u8 bits; };
struct i4 { u8 bits; };
struct u4 { u8 bits; };
struct i2 { u8 bits; };
struct u2 { u8 bits; };
// clang-format on

/// The unsigned integer of a size.
template <int bytes>
using Unsigned = Choose<bytes == 1, u8, Choose<bytes == 2, u16, Choose<bytes == 4, u32, u64>>>;

constexpr float infinity = __builtin_bit_cast(float, 0x7f800000U);
constexpr float not_a_number = __builtin_bit_cast(float, 0x7fc00000U);

/// How an element becomes the value that arithmetic uses, and back. Narrow floats are held as float.
template <class T>
struct Element {
  using Value = T;
  static INGOT_DEVICE T decode(T x) { return x; }
  static INGOT_DEVICE T encode(T x) { return x; }
};

template <>
struct Element<f16> {
  using Value = float;
  static INGOT_DEVICE float decode(f16 x) { return half_bits_to_float(x.bits); }
  static INGOT_DEVICE f16 encode(float x) { return {static_cast<u16>(pack_halves(x, 0.0F))}; }
};

template <>
struct Element<bf16> {
  using Value = float;
  static INGOT_DEVICE float decode(bf16 x) { return bit_cast<float>(static_cast<u32>(x.bits) << 16); }
  static INGOT_DEVICE bf16 encode(float x) { return {static_cast<u16>(pack_bfloats(x, 0.0F))}; }
};

template <>
struct Element<boolean> {
  using Value = bool;
  static INGOT_DEVICE bool decode(boolean x) { return x.bits != 0; }
  static INGOT_DEVICE boolean encode(bool x) { return {static_cast<u8>(x)}; }
};

template <class T>
using Value = typename Element<T>::Value;

template <class T>
INGOT_DEVICE Value<T> decode(T x) {
  return Element<T>::decode(x);
}

/// Floats round to nearest even.
template <class T>
INGOT_DEVICE T encode(Value<T> x) {
  return Element<T>::encode(x);
}

template <class T>
INGOT_DEVICE float to_float(T x) {
  return static_cast<float>(decode(x));
}

template <class T>
INGOT_DEVICE T from_float(float x) {
  return encode<T>(static_cast<Value<T>>(x));
}

/// `n` adjacent elements, a power of two, aligned to their size or to 16 bytes. Small elements share 32-bit
/// words, and so registers. `Vector<T, n>{}` is all zero bits.
template <class T, int n>
struct alignas(sizeof(T) * n < 16 ? sizeof(T) * n : 16) Vector {
  static constexpr int word_bytes = sizeof(T) == 8 ? 8 : sizeof(T) * n < 4 ? sizeof(T) * n : 4;
  static constexpr int per_word = word_bytes / sizeof(T);
  static constexpr int word_count = n / per_word;
  using Word = Unsigned<word_bytes>;
  using Bits = Unsigned<sizeof(T)>;

  Word words[word_count];

  INGOT_DEVICE T operator[](int i) const {
    return bit_cast<T>(static_cast<Bits>(words[i / per_word] >> (i % per_word * 8 * sizeof(T))));
  }

  INGOT_DEVICE void set(int i, T element) {
    const int shift = i % per_word * 8 * sizeof(T);
    const Word field = static_cast<Word>(static_cast<Bits>(~0ULL)) << shift;
    words[i / per_word] = (words[i / per_word] & ~field) | static_cast<Word>(bit_cast<Bits>(element))
                                                               << shift;
  }
};

/// These take an address, in global or shared memory, that is aligned as the vector is.
template <int n, class T>
INGOT_DEVICE Vector<T, n> load_vector(const T* address) {
  require_aligned<alignof(Vector<T, n>)>(address);
  return *reinterpret_cast<const Vector<T, n>*>(address);
}

template <class T, int n>
INGOT_DEVICE void store_vector(T* address, const Vector<T, n>& vector) {
  require_aligned<alignof(Vector<T, n>)>(address);
  *reinterpret_cast<Vector<T, n>*>(address) = vector;
}

/// Converts all `n` elements, two at a time where the chip can.
template <class T, int n>
INGOT_DEVICE void decode_vector(const Vector<T, n>& vector, Value<T>* values) {
  if constexpr (is_same<T, f16> && n > 1) {
    INGOT_UNROLL
    for (int i = 0; i < n; i += 2) unpack_halves(vector.words[i / 2], values[i], values[i + 1]);
  } else if constexpr (is_same<T, bf16> && n > 1) {
    INGOT_UNROLL
    for (int i = 0; i < n; i += 2) {
      values[i] = bit_cast<float>(vector.words[i / 2] << 16);
      values[i + 1] = bit_cast<float>(vector.words[i / 2] & 0xffff0000U);
    }
  } else {
    INGOT_UNROLL
    for (int i = 0; i < n; ++i) values[i] = decode(vector[i]);
  }
}

template <class T, int n>
INGOT_DEVICE Vector<T, n> encode_vector(const Value<T>* values) {
  Vector<T, n> vector{};
  if constexpr (is_same<T, f16> && n > 1) {
    INGOT_UNROLL
    for (int i = 0; i < n; i += 2) vector.words[i / 2] = pack_halves(values[i], values[i + 1]);
  } else if constexpr (is_same<T, bf16> && n > 1) {
    INGOT_UNROLL
    for (int i = 0; i < n; i += 2) vector.words[i / 2] = pack_bfloats(values[i], values[i + 1]);
  } else {
    INGOT_UNROLL
    for (int i = 0; i < n; ++i) vector.set(i, encode<T>(values[i]));
  }
  return vector;
}

/// Divides numbers in [0, 2^31) by `value` with a multiplication and a shift. See KernelWriter::divisor.
struct Divisor {
  int value;
  unsigned multiplier;
  int shift;

  INGOT_DEVICE int divide(int n) const {
    return static_cast<int>((multiply_high(n, multiplier) + static_cast<unsigned>(n)) >> shift);
  }
  INGOT_DEVICE int remainder(int n) const { return n - divide(n) * value; }
};

INGOT_DEVICE Divisor make_divisor(long long value, long long shift_and_multiplier) {
  return {static_cast<int>(value), static_cast<unsigned>(shift_and_multiplier),
          static_cast<int>(shift_and_multiplier >> 32)};
}

INGOT_DEVICE int lane_id() { return static_cast<unsigned>(thread_id()) % wave_size; }
INGOT_DEVICE int wave_id() { return same_in_wave(static_cast<unsigned>(thread_id()) / wave_size); }

/// Weights that a later kernel reads. See KernelWriter::later_weights.
struct LaterWeights {
  const char* first;
  int bytes;

  /// Brings one of `count` equal shares into the cache. A whole wave calls it.
  INGOT_DEVICE void prefetch(int share, int count) const {
    const int lines = bytes / 128;
    const int each = static_cast<unsigned>(lines + count - 1) / count;
    const int own = smaller(each, lines - share * each);
    if (own > 0) prefetch_range(first + 128 * share * each, 128 * own);
  }
};

template <class T, class Exchange>
INGOT_DEVICE T exchange_words(T value, Exchange exchange) {
  const auto bits = bit_cast<Unsigned<sizeof(T)>>(value);
  Unsigned<sizeof(T)> result = exchange(static_cast<u32>(bits));
  if constexpr (sizeof(T) == 8) result |= static_cast<u64>(exchange(static_cast<u32>(bits >> 32))) << 32;
  return bit_cast<T>(result);
}

/// `shuffle_word` and `shuffle_word_xor`, for any type of 1, 2, 4 or 8 bytes.
template <class T>
INGOT_DEVICE T shuffle(T value, int lane) {
  return exchange_words(value, [lane](u32 word) { return shuffle_word(word, lane); });
}

template <class T>
INGOT_DEVICE T shuffle_xor(T value, int mask) {
  return exchange_words(value, [mask](u32 word) { return shuffle_word_xor(word, mask); });
}
