#pragma once

#include "targets/cpu/simd/maps.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Between float32 and 8-bit integers. Each routine rounds exactly as the separate instructions would.
namespace ingot::cpu {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(lanes)));

/// Keeps a product from merging with the sum that follows it.
template <class T>
INGOT_INLINE T rounded(T product) {
#ifdef __x86_64__
  asm("" : "+v"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

INGOT_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
INGOT_INLINE float to_float(std::int32_t x) { return static_cast<float>(x); }

// GCC converts vectors of bytes one element at a time.
INGOT_INLINE Ints load_bytes(const std::uint8_t* in) {
#if defined(__AVX512F__)
  return reinterpret<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(in)));
#elif defined(__AVX2__)
  return reinterpret<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(in))));
#else
  return __builtin_convertvector(load<Bytes>(in), Ints);
#endif
}

INGOT_INLINE void store_low_bytes(std::uint8_t* out, Bits words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i halves = _mm256_shuffle_epi8(reinterpret<__m256i>(words), _mm256_set1_epi32(0x0c080400));
  store(out, reinterpret<Ints>(halves)[0]);
  store(out + 4, reinterpret<Ints>(halves)[4]);
#else
  store(out, __builtin_convertvector(words, Bytes));
#endif
}

INGOT_INLINE void store_low_bytes(std::uint8_t* out, std::uint32_t word) {
  *out = static_cast<std::uint8_t>(word);
}

INGOT_INLINE std::uint8_t* bytes_of(const Block& block, std::int64_t row) {
  return static_cast<std::uint8_t*>(block.data) + row * block.stride;
}

/// Calls `body(column, like)`, where `like` is a vector while whole ones remain, and then a float.
INGOT_INLINE void for_each_column(std::int64_t columns, auto body) {
  std::int64_t i = 0;
  for (; i + lanes <= columns; i += lanes) body(i, Floats{});
  for (; i < columns; ++i) body(i, 0.0F);
}

class Encoder {
 public:
  INGOT_INLINE explicit Encoder(const ByteEncoding& encoding)
      : scale_(encoding.scale),
        low_((encoding.is_signed ? -128.0F : 0.0F) - encoding.zero),
        high_(low_ + 255),
        zero_(static_cast<std::int32_t>(encoding.zero)) {}

  template <class V>
  INGOT_INLINE void write(std::uint8_t* out, V x) const {
    x *= scale_;
    x = low_ > x ? low_ : x;
    x = high_ < x ? high_ : x;
    // The sum has the nearest integer at the low end of its mantissa.
    store_low_bytes(out, unsigned_bits(x + 0x1.8p23F) + zero_);
  }

 private:
  float scale_;
  float low_;
  float high_;
  std::uint32_t zero_;
};

/// Flipping a signed byte's top bit makes it an unsigned one that is 128 larger.
class Decoder {
 public:
  INGOT_INLINE explicit Decoder(const ByteEncoding& encoding)
      : flip_(encoding.is_signed ? 128 : 0), scale_(encoding.scale), zero_(encoding.zero + to_float(flip_)) {}

  INGOT_INLINE Floats read(const std::uint8_t* in, Floats) const { return decode(load_bytes(in)); }
  INGOT_INLINE float read(const std::uint8_t* in, float) const { return decode(std::int32_t{*in}); }

 private:
  template <class Codes>
  INGOT_INLINE auto decode(Codes codes) const -> decltype(to_float(codes)) {
    return rounded((to_float(codes ^ flip_) - zero_) * scale_);
  }

  std::int32_t flip_;
  float scale_;
  float zero_;
};

constexpr auto scaled_sum = [](auto sum, auto scale, auto bias) {
  return rounded(to_float(bits(sum)) * scale) + bias;
};

void quantize(const MapCall& call) {
  const Encoder encoder(call.encoding);
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const float* in = row_of(call.in[0], row);
    std::uint8_t* out = bytes_of(call.out, row);
    for_each_column(call.columns,
                    [&]<class V>(std::int64_t i, V) { encoder.write(out + i, load<V>(in + i)); });
  }
}

void quantize_by_dividing(const MapCall& call) {
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const float zero = *row_of(call.in[2], row);
    const float divisor = *row_of(call.in[1], row);
    const Encoder encoder({.zero = zero, .is_signed = call.encoding.is_signed});
    const float* in = row_of(call.in[0], row);
    std::uint8_t* out = bytes_of(call.out, row);
    for_each_column(call.columns, [&]<class V>(std::int64_t i, V) {
      const V quotient = load<V>(in + i) / divisor;
      // NaN gives the code 0.
      encoder.write(out + i,
                    quotient == quotient ? quotient : V{} - zero);  // NOLINT(misc-redundant-expression)
    });
  }
}

void dequantize(const MapCall& call) {
  const Decoder decoder(call.encoding);
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const std::uint8_t* in = bytes_of(call.in[0], row);
    float* out = row_of(call.out, row);
    for_each_column(call.columns,
                    [&](std::int64_t i, auto like) { store(out + i, decoder.read(in + i, like)); });
  }
}

void requantize(const RequantizeCall& call) {
  const Encoder encoder(call.out_encoding);
  const Decoder decoder(call.residual_encoding);
  const float* scales = call.scales;
  const float* biases = call.biases;
  for (std::int64_t row = 0; row < call.rows; ++row) {
    const float* sums = row_of(call.sums, row);
    const std::uint8_t* residual = bytes_of(call.residual, row);
    std::uint8_t* out = bytes_of(call.out, row);
    for_each_column(call.columns, [&]<class V>(std::int64_t i, V like) {
      const V value = scaled_sum(load<V>(sums + i), load<V>(scales + i), load<V>(biases + i));
      encoder.write(out + i, residual != nullptr ? value + decoder.read(residual + i, like) : value);
    });
  }
}

}  // namespace
}  // namespace ingot::cpu
