// kernels/platform.cuh for AMD's GPUs, over clang's builtins alone. The toolchain defines INGOT_CDNA or
// INGOT_RDNA as the chip's generation.
#pragma once

#include "kernels/amd_math.cuh"

#define INGOT_DEVICE __attribute__((device, always_inline)) inline
// Two waves to a SIMD leave a thread 256 registers, all that ordinary instructions can name. Within that the
// compiler aims for occupancy by itself, and a tighter bound would only make it spill.
// CDNA 1 keeps half of them for accumulators alone, and so needs the registers of a single wave.
#if INGOT_CDNA == 1
#define INGOT_WAVES amdgpu_waves_per_eu(1)
#else
#define INGOT_WAVES amdgpu_waves_per_eu(2)
#endif
// The body reads its arguments in place: a copy would load them all at once, into too few scalar registers.
#define INGOT_KERNEL(threads, blocks)                                                           \
  INGOT_DEVICE void kernel_body(const Arguments& args);                                         \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), INGOT_WAVES)) void \
  ingot_kernel(Arguments) {                                                                     \
    kernel_body(*(const Arguments*)__builtin_amdgcn_kernarg_segment_ptr());                     \
  }                                                                                             \
  INGOT_DEVICE void kernel_body(const Arguments& args)
#define INGOT_UNROLL _Pragma("unroll")
#define INGOT_NO_UNROLL _Pragma("unroll 1")

#if defined(INGOT_CDNA)
constexpr int wave_size = 64;
#else
constexpr int wave_size = 32;
#endif

INGOT_DEVICE int thread_id() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }

INGOT_DEVICE int block_id(int axis = 0) {
  return static_cast<int>(axis == 0   ? __builtin_amdgcn_workgroup_id_x()
                          : axis == 1 ? __builtin_amdgcn_workgroup_id_y()
                                      : __builtin_amdgcn_workgroup_id_z());
}

/// The hidden arguments of a version 5 code object begin with these three counts.
INGOT_DEVICE int block_count(int axis = 0) { return ((const int*)__builtin_amdgcn_implicitarg_ptr())[axis]; }

INGOT_DEVICE char* shared_memory() {
  extern __attribute__((shared, aligned(1024))) char block_memory[];
  return block_memory;
}

INGOT_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

INGOT_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

INGOT_DEVICE unsigned shuffle_word(unsigned word, int lane) {
  return __builtin_amdgcn_ds_bpermute((lane & (wave_size - 1)) * 4, static_cast<int>(word));
}
INGOT_DEVICE unsigned shuffle_word_xor(unsigned word, int mask) {
  return shuffle_word(word, thread_id() ^ mask);
}

// The first form came with clang 18, after ROCm 6.0 and 6.1. The second is deprecated.
#if __has_builtin(__scoped_atomic_fetch_add)
#define INGOT_ATOMIC(op, address, value) \
  __scoped_atomic_##op(address, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE)
#else
#define INGOT_ATOMIC(op, address, value) \
  __hip_atomic_##op(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT)
#endif
INGOT_DEVICE int atomic_add(int* address, int value) { return INGOT_ATOMIC(fetch_add, address, value); }
INGOT_DEVICE int atomic_max(int* address, int value) { return INGOT_ATOMIC(fetch_max, address, value); }
INGOT_DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

/// The copy passes through registers, and has finished on return.
template <int bytes>
INGOT_DEVICE void copy_async(void* to, const void* from, bool valid) {
  typedef unsigned Words __attribute__((vector_size(bytes)));
  Words words = {};
  if (valid) words = *static_cast<const Words*>(from);
  *static_cast<Words*>(to) = words;
}

INGOT_DEVICE void commit_copies() {}
template <int pending>
INGOT_DEVICE void wait_for_copies() {}

// There is no PDL: a kernel starts only once the one before it has finished.
INGOT_DEVICE void pdl_wait() {}
INGOT_DEVICE void pdl_launch_dependents() {}

INGOT_DEVICE float half_bits_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

INGOT_DEVICE unsigned pack_halves(float low, float high) {
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(unsigned, Pair{static_cast<_Float16>(low), static_cast<_Float16>(high)});
}

INGOT_DEVICE unsigned pack_bfloats(float low, float high) {
#if INGOT_CDNA >= 4
  typedef __bf16 Pair __attribute__((vector_size(4)));
  return __builtin_bit_cast(unsigned, Pair{static_cast<__bf16>(low), static_cast<__bf16>(high)});
#else
  // These chips have no such instruction, and older compilers truncate in its place.
  const auto rounded = [](float value) {
    const auto bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff0000U : bits + 0x7fffU + (bits >> 16 & 1U);
  };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000U);
#endif
}

INGOT_DEVICE float quick_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
INGOT_DEVICE float quick_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
