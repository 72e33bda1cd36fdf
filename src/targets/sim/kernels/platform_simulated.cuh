// kernels/platform.cuh for the host compiler. It includes no standard header, which would take longer to
// compile than a kernel does.
#pragma once

#include "kernels/machine.cuh"

#define INGOT_EXPORTED extern "C" __attribute__((visibility("default")))
#define INGOT_DEVICE inline
#define INGOT_KERNEL(threads, blocks)                                                     \
  INGOT_EXPORTED const SimulatedKernelLimits ingot_limits = {threads, sizeof(Arguments)}; \
  INGOT_EXPORTED void ingot_kernel(const Arguments& args)
#define INGOT_UNROLL
#define INGOT_NO_UNROLL

extern "C" {
/// Set when the kernel is loaded.
__attribute__((visibility("default"))) SimulatedMachine* ingot_machine;
}

constexpr int wave_size = INGOT_WAVE_SIZE;

inline int thread_id() { return ingot_machine->thread; }
inline int block_id(int axis = 0) { return ingot_machine->block[axis]; }
inline int block_count(int axis = 0) { return ingot_machine->grid[axis]; }
inline char* shared_memory() { return ingot_machine->shared; }

inline void sync_block(int line = __builtin_LINE()) { ingot_machine->sync_block(line); }
inline void sync_wave() { ingot_machine->sync_wave(); }

/// Every lane of the wave calls this with the same `bytes`, at most 256. It returns all their contributions
/// in lane order, good until this lane's next call. Matrix instructions are modelled with it.
inline const char* wave_exchange(const void* mine, int bytes) { return ingot_machine->exchange(mine, bytes); }

inline unsigned shuffle_word(unsigned word, int lane) {
  return ingot_machine->shuffle(word, lane & (wave_size - 1));
}
inline unsigned shuffle_word_xor(unsigned word, int mask) { return shuffle_word(word, thread_id() ^ mask); }

// Only one thread runs at a time.
inline int atomic_add(int* address, int value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline int atomic_max(int* address, int value) {
  const int old = *address;
  if (value > old) *address = value;
  return old;
}

inline void fence_device() {}

template <int bytes>
inline void copy_async(void* to, const void* from, bool valid) {
  static_assert(bytes == 4 || bytes == 8 || bytes == 16);
  ingot_machine->copy_async(to, from, bytes, valid);
}

inline void commit_copies() { ingot_machine->commit_copies(); }

template <int pending>
inline void wait_for_copies() {
  ingot_machine->wait_for_copies(pending);
}

inline void pdl_wait() { ingot_machine->pdl_wait(); }
inline void pdl_launch_dependents() {}

// The process that loads the kernel has the C library.
// clang-format off
#define INGOT_OF_ONE(name) double name(double); float name##f(float);
#define INGOT_OF_TWO(name) double name(double, double); float name##f(float, float);
extern "C" {
INGOT_OF_ONE(acos) INGOT_OF_ONE(acosh) INGOT_OF_ONE(asin) INGOT_OF_ONE(asinh) INGOT_OF_ONE(atan)
INGOT_OF_ONE(atanh) INGOT_OF_ONE(cbrt) INGOT_OF_ONE(ceil) INGOT_OF_ONE(cos) INGOT_OF_ONE(cosh)
INGOT_OF_ONE(erf) INGOT_OF_ONE(erfc) INGOT_OF_ONE(exp) INGOT_OF_ONE(exp2) INGOT_OF_ONE(expm1)
INGOT_OF_ONE(fabs) INGOT_OF_ONE(floor) INGOT_OF_ONE(log) INGOT_OF_ONE(log10) INGOT_OF_ONE(log1p)
INGOT_OF_ONE(log2) INGOT_OF_ONE(nearbyint) INGOT_OF_ONE(rint) INGOT_OF_ONE(round) INGOT_OF_ONE(sin)
INGOT_OF_ONE(sinh) INGOT_OF_ONE(sqrt) INGOT_OF_ONE(tan) INGOT_OF_ONE(tanh) INGOT_OF_ONE(trunc)
INGOT_OF_TWO(atan2) INGOT_OF_TWO(copysign) INGOT_OF_TWO(fmax) INGOT_OF_TWO(fmin) INGOT_OF_TWO(fmod)
INGOT_OF_TWO(hypot) INGOT_OF_TWO(pow) INGOT_OF_TWO(remainder)
double fma(double, double, double); float fmaf(float, float, float);
double ldexp(double, int); float ldexpf(float, int);
double frexp(double, int*); float frexpf(float, int*);
}
// clang-format on

inline float half_bits_to_float(unsigned short bits) {
  const unsigned magnitude = (bits & 0x7fffU) << 13;
  const float value = magnitude >= 0x0f800000U  ? __builtin_bit_cast(float, magnitude | 0x7f800000U)
                      : magnitude < 0x00800000U ? static_cast<float>(bits & 0x3ffU) * 0x1p-24F
                                                : __builtin_bit_cast(float, magnitude + (112U << 23));
  return (bits & 0x8000U) != 0 ? -value : value;
}

inline unsigned simulated_half_bits(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  const unsigned sign = bits >> 16 & 0x8000U;
  const unsigned magnitude = bits & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return 0x7fffU;
  if (magnitude >= 0x47800000U) return sign | 0x7c00U;
  // Floats just above 0.5 are as far apart as subnormal halves, so this sum does the rounding.
  if (magnitude < 0x38800000U)
    return sign | (__builtin_bit_cast(unsigned, __builtin_fabsf(value) + 0.5F) - 0x3f000000U);
  return sign | (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
}

inline unsigned simulated_bfloat_bits(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? 0x7fffU : (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
}

inline unsigned pack_halves(float low, float high) {
  return simulated_half_bits(low) | simulated_half_bits(high) << 16;
}
inline unsigned pack_bfloats(float low, float high) {
  return simulated_bfloat_bits(low) | simulated_bfloat_bits(high) << 16;
}

inline float simulated_flush(float x) {
  return __builtin_fabsf(x) < 0x1p-126F ? __builtin_copysignf(0.0F, x) : x;
}
inline float quick_exp2(float x) { return simulated_flush(exp2f(x)); }
inline float quick_reciprocal(float x) { return simulated_flush(1.0F / simulated_flush(x)); }
