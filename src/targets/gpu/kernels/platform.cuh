// The few operations that differ between GPU platforms. Every other kernel header is written over these,
// includes nothing of a vendor's, and assumes no wave size. A wave is what NVIDIA calls a warp, and AMD a
// wavefront.
#pragma once

#if defined(INGOT_SIMULATED)
#include "kernels/platform_simulated.cuh"
#elif defined(__HIP__)
#include "kernels/platform_amd.cuh"
#else

#define INGOT_DEVICE __device__ __forceinline__
/// Heads the definition of a kernel of `threads` threads, with registers for `blocks` blocks on an SM.
#define INGOT_KERNEL(threads, blocks)                           \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      ingot_kernel(const __grid_constant__ Arguments args)
/// Before a loop with a constant count that indexes registers.
#define INGOT_UNROLL _Pragma("unroll")
#define INGOT_NO_UNROLL _Pragma("unroll 1")

constexpr int wave_size = 32;

INGOT_DEVICE int thread_id() { return static_cast<int>(threadIdx.x); }

INGOT_DEVICE int block_id(int axis = 0) {
  return static_cast<int>(axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z);
}

INGOT_DEVICE int block_count(int axis = 0) {
  return static_cast<int>(axis == 0 ? gridDim.x : axis == 1 ? gridDim.y : gridDim.z);
}

/// The block's `Kernel::shared_bytes`, aligned to 1024. Kernels have no other shared memory.
INGOT_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char block_memory[];
  return block_memory;
}

/// Barriers, which also order shared and global memory among the threads that meet.
INGOT_DEVICE void sync_block() { __syncthreads(); }
INGOT_DEVICE void sync_wave() { __syncwarp(); }

/// The word that `lane` passed. Every lane of the wave must call it.
INGOT_DEVICE unsigned shuffle_word(unsigned word, int lane) { return __shfl_sync(0xffffffffU, word, lane); }
/// The word that the lane numbered (own ^ mask) passed.
INGOT_DEVICE unsigned shuffle_word_xor(unsigned word, int mask) {
  return __shfl_xor_sync(0xffffffffU, word, mask);
}

/// These return the old value.
INGOT_DEVICE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
INGOT_DEVICE int atomic_max(int* address, int value) { return atomicMax(address, value); }
/// Orders this thread's global accesses before and after it, as other blocks see them.
INGOT_DEVICE void fence_device() { __threadfence(); }

/// cp.async: starts copying `bytes` (4, 8 or 16, and aligned to that) from global to shared memory, or zeros
/// if not `valid`, in which case `from` is not read.
template <int bytes>
INGOT_DEVICE void copy_async(void* to, const void* from, bool valid) {
  const auto shared = static_cast<unsigned>(__cvta_generic_to_shared(to));
  const int count = valid ? bytes : 0;
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(from), "n"(bytes),
                 "r"(count)
                 : "memory");
  }
}

/// Closes a group of this thread's copies.
INGOT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest `pending` groups.
template <int pending>
INGOT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// With programmatic dependent launch (PDL), a kernel may start before the one ahead of it has finished.
/// Every thread that touches global memory other than constants must call this first, and every kernel must
/// call it.
INGOT_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start, up to its own wait. Call it as the kernel begins.
INGOT_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Exact, and rounding to nearest even with overflow to infinity. A packed pair has `low` in its low half.
INGOT_DEVICE float half_bits_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INGOT_DEVICE unsigned pack_halves(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INGOT_DEVICE unsigned pack_bfloats(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// One instruction each, within 2 units in the last place; subnormals count as zero.
INGOT_DEVICE float quick_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INGOT_DEVICE float quick_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The C library's functions of float and double (expf, erf, fmaf, rintf and the rest) exist on every
// platform.

#endif

/// Chip::async_copies. Without them `copy_async` waits for memory, so a kernel does better to load into
/// registers early and store late.
#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
constexpr bool has_async_copies = false;
#else
constexpr bool has_async_copies = true;
#endif

/// Once round the banks of shared memory.
#if INGOT_CDNA >= 4
constexpr unsigned bank_bytes = 256;
#else
constexpr unsigned bank_bytes = 128;
#endif

/// Consecutive blocks go in turn to this many dies (AMD's XCDs), each with an L2 cache of its own.
#if INGOT_CDNA >= 3
constexpr unsigned dies = 8;
#else
constexpr unsigned dies = 1;
#endif

/// 128 bytes that describe a buffer to the chip: a TMA tensor map.
struct alignas(64) Descriptor {
  unsigned long long words[16];
};

/// What the kernels of one run share.
struct RunState {
  /// The number of earlier runs.
  unsigned long long run;
  /// Slots of words, one for each request in flight. The first word is 0, or the number of a fault that some
  /// kernel has met. After it comes a word for each number, which an alarm sets.
  int* fault;
  int words_per_slot;
  unsigned char slot;
};

INGOT_DEVICE volatile int* fault_words(RunState* state) {
  return state->fault + state->slot * state->words_per_slot;
}

INGOT_DEVICE void report_fault(RunState* state, int number) { fault_words(state)[0] = number; }

INGOT_DEVICE void raise_alarm(RunState* state, int number) { fault_words(state)[number] = 1; }
