// Hopper's asynchronous instructions, as thin wrappers of PTX: mbarriers, TMA loads, clusters and their
// distributed shared memory, setmaxnreg, and wgmma's descriptors and fences. Shared memory is named by its
// 32-bit address throughout.
//
// The warp-specialised kernels give each pipeline stage two mbarriers. The producer waits on `empty` and
// starts TMA loads, whose bytes complete `full`. Consumers wait on `full`, and arrive on `empty` once their
// wgmmas have read the stage.
#pragma once

#include "kernels/prelude.cuh"

constexpr int warpgroup_threads = 128;

INGOT_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// The warpgroup's number, in a form that the compiler knows to be the same across a warp.
INGOT_DEVICE int warpgroup_id() { return shuffle(thread_id() / warpgroup_threads, 0); }

/// True in one lane of the calling warp.
INGOT_DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// The address in distributed shared memory of block `rank`'s counterpart to this block's `address`.
INGOT_DEVICE u32 in_block(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

INGOT_DEVICE int cluster_id() {
  int number;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(number));
  return number;
}

INGOT_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

INGOT_DEVICE int cluster_size() {
  int blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

/// A barrier for all the cluster's threads that have not left. It publishes the block's shared memory, and
/// waits for no store to global memory.
INGOT_DEVICE void share_with_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

INGOT_DEVICE void load_from_block(float (&values)[4], u32 remote_address) {
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(remote_address));
}

/// An mbarrier, in 8 bytes of shared memory. A phase ends once its arrivals, and the transaction bytes that
/// it expects, have come.
struct Mbarrier {
  u32 address;

  /// The barrier `index` places after this one.
  INGOT_DEVICE Mbarrier operator[](int index) const { return {address + 8 * index}; }

  INGOT_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  /// This barrier and those after it, from one thread. That takes 9 clocks each, where lanes that initialise
  /// one each take turns of 55.
  template <int count>
  INGOT_DEVICE void initialize_run(int arrivals) const {
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) (*this)[i].initialize(arrivals);
  }

  INGOT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  INGOT_DEVICE void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }

  INGOT_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of the phase with this parity. A new barrier passes for parity 1.
  INGOT_DEVICE void wait(int parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            address),
        "r"(parity)
        : "memory");
  }
};

/// Makes newly initialised mbarriers visible to the block, or the cluster, and to TMA.
template <bool across_cluster>
INGOT_DEVICE void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  sync_block();
  if constexpr (across_cluster) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
}

/// A place in a software pipeline of `stages` buffers, with the parity of the mbarriers' phase.
template <int stages>
struct PipelineState {
  int stage = 0;
  int parity = 0;

  INGOT_DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  INGOT_DEVICE void advance(int count) {
    const u32 position = stage + count;
    stage = position % stages;
    parity ^= position / stages & 1;
  }
};

// TMA loads of one box of a tensor map to shared memory. Elements outside the tensor arrive as zeros.
// Coordinates start with the fastest axis.

INGOT_DEVICE void prefetch_descriptor(const Descriptor& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INGOT_DEVICE void tma_load(u32 to, Mbarrier done, const Descriptor& map, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(x), "r"(y)
      : "memory");
}

INGOT_DEVICE void tma_load(u32 to, Mbarrier done, const Descriptor& map, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6}], [%2];" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

INGOT_DEVICE void tma_load(u32 to, Mbarrier done, const Descriptor& map, int x, int y, int z, int w, int v) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, "
      "%6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v)
      : "memory");
}

/// To the same place, and the same mbarrier, in both blocks of a cluster of two.
INGOT_DEVICE void tma_load_multicast(u32 to, Mbarrier done, const Descriptor& map, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(x), "r"(y), "h"(static_cast<u16>(3))
      : "memory");
}

/// How soon L2 drops what a load brings, as `createpolicy` encodes it.
enum class Eviction : u64 { normal = 0x1000000000000000, first = 0x12f0000000000000 };

INGOT_DEVICE void tma_load(u32 to, Mbarrier done, const Descriptor& map, int x, int y, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(done.address), "r"(x), "r"(y), "l"(static_cast<u64>(eviction))
      : "memory");
}

/// From a map of five axes, at 0 on the middle three.
template <bool multicast>
INGOT_DEVICE void tma_load_5d(u32 to, Mbarrier done, const Descriptor& map, int x, int y, Eviction eviction) {
  if constexpr (multicast) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%3, %6, %6, %6, %4}], [%2], %5, %7;" ::"r"(to),
        "l"(&map), "r"(done.address), "r"(x), "r"(y), "h"(static_cast<u16>(3)), "r"(0),
        "l"(static_cast<u64>(eviction))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %5, %5, %5, %4}], [%2], %6;" ::"r"(to),
        "l"(&map), "r"(done.address), "r"(x), "r"(y), "r"(0), "l"(static_cast<u64>(eviction))
        : "memory");
  }
}

/// Adjacent bytes, in multiples of 16, with no tensor map.
INGOT_DEVICE void bulk_load(u32 to, Mbarrier done, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

/// Brings a box as far as the L2 cache.
INGOT_DEVICE void tma_prefetch(const Descriptor& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y)
               : "memory");
}

INGOT_DEVICE void tma_prefetch_5d(const Descriptor& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %3, %3, %3, %2}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(0)
               : "memory");
}

/// Stores four words in another block's shared memory, and counts their bytes on its mbarrier.
template <class T>
INGOT_DEVICE void st_async(u32 remote_address, u32 remote_barrier, const T* words) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          remote_address),
      "r"(remote_barrier), "r"(bit_cast<u32>(words[0])), "r"(bit_cast<u32>(words[1])),
      "r"(bit_cast<u32>(words[2])), "r"(bit_cast<u32>(words[3]))
      : "memory");
}

/// Every warp of a warpgroup calls one of these to trade registers with the others. 0 leaves them as
/// launched.
template <int count>
INGOT_DEVICE void setmaxnreg_dec() {
  if constexpr (count > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count>
INGOT_DEVICE void setmaxnreg_inc() {
  if constexpr (count > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

/// The field of a wgmma descriptor that holds `panel_bytes`, the leading-dimension byte offset.
INGOT_DEVICE constexpr u64 panel_field(int panel_bytes) { return static_cast<u64>(panel_bytes / 16) << 16; }

/// Describes to wgmma a matrix in swizzled rows of `row_bytes` (32, 64 or 128), or in plain ones of 16.
/// `panel_bytes` is the distance to the next such columns, for plain rows and for an operand that is
/// transposed. Adding bytes / 16 moves it. Each 8 rows start `pitch` bytes after the 8 before.
template <int row_bytes, int pitch = 8 * row_bytes>
INGOT_DEVICE u64 wgmma_descriptor(u32 address, int panel_bytes = 16) {
  constexpr u64 swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : row_bytes == 32 ? 3 : 0;
  constexpr u64 eight_rows = pitch / 16;
  return swizzle << 62 | eight_rows << 32 | panel_field(panel_bytes) | (address & 0x3ffff) / 16;
}

/// A thread that has stored to shared memory what a wgmma will read calls this, and then meets a barrier.
INGOT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INGOT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INGOT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int pending>
INGOT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving uses of registers that a wgmma works on across this point.
template <class T, int n>
INGOT_DEVICE void pin(T (&registers)[n]) {
  INGOT_UNROLL
  for (int i = 0; i < n; ++i) {
    if constexpr (is_same<T, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}
