// A GEMM operand's tile in shared memory, and how a block's threads share the copies that fill it. The tile
// is XOR-swizzled rather than padded, which avoids bank conflicts and wastes no shared memory.
#pragma once

#include "kernels/prelude.cuh"

// These three give their argument's value, in a form that the compiler can no longer take apart. It would
// otherwise regroup the constant steps from one address, and spend a register or an instruction on each.

INGOT_DEVICE int opaque(int number) {
#if defined(__CUDA_ARCH__)
  asm("" : "+r"(number));
#endif
  return number;
}

template <class T>
INGOT_DEVICE const T* opaque(const T* address) {
#if defined(__CUDA_ARCH__)
  asm("" : "+l"(address));
#endif
  return address;
}

INGOT_DEVICE char* opaque_shared(char* address) {
#if defined(__CUDA_ARCH__)
  const unsigned shared = opaque(static_cast<int>(__cvta_generic_to_shared(address)));
  return static_cast<char*>(__cvta_shared_to_generic(shared));
#else
  return address;
#endif
}

/// `sync_block` that orders only shared memory. RDNA's would otherwise wait for the loads in flight.
INGOT_DEVICE void sync_tiles() {
#if defined(__HIP__) && __clang_major__ >= 20
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
  sync_block();
#endif
}

// Only chips without asynchronous copies define these.

/// Neither reads memory if not `valid`. The second takes a `base` that the whole wave shares, and an offset
/// in elements that comes to less than 2 GiB.
template <int n, class T>
INGOT_DEVICE Vector<T, n> load_or_zeros(const T* from, bool valid);
template <int n, class T>
INGOT_DEVICE Vector<T, n> buffer_load(const T* base, int offset, bool valid);
/// `store_vector` to shared memory, as one instruction.
template <class T, int n>
INGOT_DEVICE void store_piece(T* to, const Vector<T, n>& vector);

#if defined(INGOT_CDNA) || defined(INGOT_RDNA)
#include "kernels/matrix/amd_loads.cuh"
#endif

/// Whether all of an operand lies within the reach of `buffer_load`.
template <class Access>
constexpr bool is_buffered = requires { Access::buffered; };

/// The element at the sum of two coordinates, from the offset of each, in the tile that begins `tile` bytes
/// into shared memory. The coordinates must have no bit in common. With a constant `step`, most of it folds
/// into the instruction's address.
template <class T, int swizzled_bits>
INGOT_DEVICE T* swizzled_at(int tile, int start, int step) {
  char* base = opaque_shared(shared_memory() + (opaque(tile + start) ^ (step & swizzled_bits)));
  return reinterpret_cast<T*>(base + (step & ~swizzled_bits));
}

/// `extent` positions, along M for operand A or N for operand B, by `k_extent` along K. A line is the
/// elements that are adjacent in memory, which run along K if `k_major`. The swizzle permutes each line's
/// 16-byte pieces, so that the same piece of eight consecutive lines falls in different banks.
template <class T, int extent_, int k_extent_, bool k_major_>
struct SharedTile {
  using Type = T;
  static constexpr int extent = extent_;
  static constexpr int k_extent = k_extent_;
  static constexpr bool k_major = k_major_;
  static constexpr int lines = k_major ? extent : k_extent;
  static constexpr int line_length = k_major ? k_extent : extent;
  static constexpr unsigned line_bytes = line_length * sizeof(T);
  static constexpr int bytes = lines * line_bytes;
  static_assert(line_bytes >= 16 && (line_bytes & (line_bytes - 1)) == 0);

  /// How many lines the swizzle spreads over the banks.
  static constexpr unsigned period = line_bytes < bank_bytes ? 8 : bank_bytes / 16;

  /// In bytes.
  static INGOT_DEVICE constexpr int line_offset(unsigned line, unsigned element) {
    constexpr unsigned pieces = line_bytes < 128 ? line_bytes / 16 : period;
    return (line * line_bytes + element * static_cast<unsigned>(sizeof(T))) ^
           (line % period / (period / pieces) * 16);
  }

  static INGOT_DEVICE constexpr int offset(int position, int k) {
    return k_major ? line_offset(position, k) : line_offset(k, position);
  }

  static INGOT_DEVICE T* at(int tile, int start, int step) {
    return swizzled_at<T, (period - 1) * 16>(tile, start, step);
  }
};

/// `copy_async` of 16 bytes that the block will read again, so that they stay in L1.
INGOT_DEVICE void copy_async_cached(void* to, const void* from, bool valid) {
#if defined(__CUDA_ARCH__)
  const auto shared = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
#else
  copy_async<16>(to, from, valid);
#endif
}

/// One thread's share of a tile: `width` adjacent elements at the same place in every `lines_per_pass`-th
/// line.
template <class Tile, int threads, int width>
struct TileShare {
  using T = typename Tile::Type;
  static constexpr int per_line = Tile::line_length / width;
  static constexpr int lines_per_pass = threads / per_line;
  static constexpr int passes = (Tile::lines + lines_per_pass - 1) / lines_per_pass;
  static_assert(threads % per_line == 0);

  static INGOT_DEVICE int line() { return static_cast<unsigned>(thread_id()) / per_line; }
  static INGOT_DEVICE int element() { return static_cast<unsigned>(thread_id()) % per_line * width; }

  /// Whether this thread does `pass` in the given one of `parts`, which spread a tile's loads over time.
  static INGOT_DEVICE bool takes(int pass, int part, int parts) {
    const int first = pass * lines_per_pass;
    return pass * parts / passes == part &&
           (first + lines_per_pass <= Tile::lines || first + line() < Tile::lines);
  }

  static INGOT_DEVICE T* place(int tile, int pass) {
    return Tile::at(tile, opaque(Tile::line_offset(line(), element())),
                    Tile::line_offset(pass * lines_per_pass, 0));
  }

  /// Copies one pass's elements, or zeros if not `valid`.
  template <bool reread = false>
  static INGOT_DEVICE void copy(int tile, int pass, const T* from, bool valid) {
    constexpr int bytes = width * sizeof(T);
    if constexpr (reread && bytes == 16) {
      copy_async_cached(place(tile, pass), from, valid);
    } else if constexpr (bytes >= 4) {
      copy_async<bytes>(place(tile, pass), from, valid);
    } else {
      Vector<T, width> elements{};
      if (valid) elements = load_vector<width>(from);
      store_vector(place(tile, pass), elements);
    }
  }

  /// All the passes' elements, in registers on their way to the tile.
  struct Fetched {
    Vector<T, width> vectors[passes] = {};

    INGOT_DEVICE void load(int pass, const T* from, bool valid) {
      vectors[pass] = load_or_zeros<width>(from, valid & takes(pass, 0, 1));
    }
    INGOT_DEVICE void load(int pass, const T* base, int offset, bool valid) {
      vectors[pass] = buffer_load<width>(base, offset, valid & takes(pass, 0, 1));
    }

    INGOT_DEVICE void store(int tile) const {
      INGOT_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        if (takes(pass, 0, 1)) store_piece(place(tile, pass), vectors[pass]);
      }
    }
  };
};

/// The layout in which an MMA wants a SharedTile: that one, unless it names another as `Stored`.
template <class Mma, class Tile, bool chained = false>
struct StoredTile {
  using Type = Tile;
};
template <class Mma, class Tile, bool chained>
  requires requires { typename Mma::template Stored<Tile, chained>; }
struct StoredTile<Mma, Tile, chained> {
  using Type = typename Mma::template Stored<Tile, chained>;
};

/// Stands in for a tile in registers, for a loader that needs none.
template <class Loader>
struct Unfetched {
  const Loader* loader;
  INGOT_DEVICE void store(int tile) const { loader->copy(tile); }
};

/// Without asynchronous copies, a tile waits in registers while the one before it is multiplied.
template <class Loader>
INGOT_DEVICE auto fetch_tile(const Loader& loader) {
  if constexpr (!has_async_copies && requires { loader.fetched(); }) {
    return loader.fetched();
  } else {
    return Unfetched<Loader>{&loader};
  }
}
