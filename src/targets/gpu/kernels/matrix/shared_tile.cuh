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

  /// In bytes.
  static INGOT_DEVICE constexpr int line_offset(unsigned line, unsigned element) {
    constexpr unsigned pieces = line_bytes < 128 ? line_bytes / 16 : 8;
    return (line * line_bytes + element * static_cast<unsigned>(sizeof(T))) ^ (line % 8 / (8 / pieces) * 16);
  }

  static INGOT_DEVICE constexpr int offset(int position, int k) {
    return k_major ? line_offset(position, k) : line_offset(k, position);
  }

  /// The element at the sum of two coordinates, from the offset of each, in the tile that begins `tile` bytes
  /// into shared memory. The sum must carry no bit within a line, nor within eight lines. With a constant
  /// `step`, most of it folds into the instruction's address.
  static INGOT_DEVICE T* at(int tile, int start, int step) {
    constexpr int swizzled_bits = 0x70;
    char* base = opaque_shared(shared_memory() + (opaque(tile + start) ^ (step & swizzled_bits)));
    return reinterpret_cast<T*>(base + (step & ~swizzled_bits));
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
      if (valid && takes(pass, 0, 1)) vectors[pass] = load_vector<width>(from);
    }

    INGOT_DEVICE void store(int tile) const {
      INGOT_UNROLL
      for (int pass = 0; pass < passes; ++pass) {
        if (takes(pass, 0, 1)) store_vector(place(tile, pass), vectors[pass]);
      }
    }
  };
};
