// CDNA 4's tiles that pass through no registers. One buffer load fills 1024 adjacent bytes of shared memory,
// 16 for each lane, so a lane applies the swizzle to its source in place of its destination. An operand whose
// memory runs along M or N stays so in shared memory, and is transposed by the instruction that reads it.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

namespace amd {

/// How a tile is read.
enum class Reads {
  /// Along its lines.
  plain,
  /// Across them. A lane gets eight adjacent lines.
  transposed,
  /// The same, with the lines in the order in which a lane holds accumulators: two fours, which lie 16 apart.
  chained
};

/// Starts copying 16 bytes from `base + byte` to `to + 16 * lane`, or zeros if `byte` is not below `end`. The
/// wave shares all but `byte`.
INGOT_DEVICE void load_directly(char* to, const void* base, unsigned byte, unsigned end) {
  const auto address = reinterpret_cast<u64>(base);
  const Loaded<16> buffer = {static_cast<u32>(same_in_wave(static_cast<int>(address))),
                             static_cast<u32>(same_in_wave(static_cast<int>(address >> 32 & 0xffff))),
                             static_cast<u32>(same_in_wave(static_cast<int>(end))), buffer_format};
#if defined(INGOT_SIMULATED)
  amd_model::buffer_load_dwordx4_lds(buffer, byte, to);
#else
  // With its builtin, the compiler would wait for the copy before every read of shared memory. The pause
  // covers the hazards after a write to M0 or to the descriptor, which it cannot see in here.
  const int place = same_in_wave((int)(long)(__attribute__((address_space(3))) char*)to);
  asm volatile("s_nop 4\n\tbuffer_load_dwordx4 %0, %1, 0 offen lds" ::"v"(byte), "s"(buffer), "{m0}"(place)
               : "memory");
#endif
}

/// Waits for all but this wave's latest `pending` loads.
template <int pending>
INGOT_DEVICE void wait_for_direct_loads() {
  static_assert(pending < 16);
#if defined(INGOT_SIMULATED)
  wait_for_copies<pending>();
#else
  // The other counters' fields are at their largest.
  __builtin_amdgcn_s_waitcnt(0xf70 | pending);
#endif
}

/// In each group, lane 4 r + c names 16-bit elements 4 c to 4 c + 3 of line r. Lane l gets element l of the
/// four lines.
template <class T>
INGOT_DEVICE Loaded<8> read_transposed(const T* address) {
  static_assert(sizeof(T) == 2);
#if defined(INGOT_SIMULATED)
  return bit_cast<Loaded<8>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(address));
#elif INGOT_CDNA >= 4
  using Address = __attribute__((address_space(3))) Registers<short, 4>*;
  return bit_cast<Loaded<8>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Address)address));
#endif
}

/// A SharedTile that direct loads fill. Half a wave reads 32 bytes from each of eight lines across them, so
/// that takes another swizzle.
template <class Tile, Reads reads_>
struct DirectTile : Tile {
  using T = typename Tile::Type;
  static constexpr Reads reads = reads_;
  /// How far apart the lines of two groups lie, and those of a lane's two reads.
  static constexpr int group_pitch = reads == Reads::chained ? 4 : 8;
  static constexpr int read_pitch = reads == Reads::chained ? 16 : 4;
  static constexpr unsigned slots = smaller(Tile::line_bytes, bank_bytes) / 32;

  static INGOT_DEVICE constexpr int line_offset(unsigned line, unsigned element) {
    if constexpr (reads == Reads::plain) return Tile::line_offset(line, element);
    const unsigned rank = line % 4 + line / group_pitch % 2 * 4;
    return (line * Tile::line_bytes + element * static_cast<unsigned>(sizeof(T))) ^ rank / (8 / slots) * 32;
  }

  static INGOT_DEVICE constexpr int offset(int position, int k) {
    return Tile::k_major ? line_offset(position, k) : line_offset(k, position);
  }

  static INGOT_DEVICE T* at(int tile, int start, int step) {
    if constexpr (reads == Reads::plain) return Tile::at(tile, start, step);
    return swizzled_at<T, (slots - 1) * 32>(tile, start, step);
  }
};

template <class Tile>
constexpr bool is_read_transposed = requires { requires Tile::reads != Reads::plain; };

}  // namespace amd

template <class Shared, amd::Reads reads, int threads, int width>
struct TileShare<amd::DirectTile<Shared, reads>, threads, width> {
  using Tile = amd::DirectTile<Shared, reads>;
  using T = typename Tile::Type;
  static constexpr int per_line = Tile::line_length / width;
  static constexpr int lines_per_pass = threads / per_line;
  static constexpr int passes = Tile::lines / lines_per_pass;
  // Every pass then has the same swizzle.
  static_assert(width * sizeof(T) == 16 && lines_per_pass % 16 == 0 && Tile::lines % lines_per_pass == 0);

  static INGOT_DEVICE int line() { return static_cast<unsigned>(thread_id()) / per_line; }
  /// A swizzle is its own inverse.
  static INGOT_DEVICE int element() {
    const unsigned place = Tile::line_offset(line(), static_cast<unsigned>(thread_id()) % per_line * width);
    return place % Tile::line_bytes / sizeof(T);
  }

  /// Holds only where the elements are. `store` starts their loads, for `wait_for_direct_loads`.
  struct Fetched {
    static constexpr int direct_loads = passes;

    const T* buffer = nullptr;
    unsigned end = amd::buffer_end;
    unsigned bytes[passes] = {};

    INGOT_DEVICE void load(int pass, const T* base, int offset, bool valid) {
      buffer = base;
      bytes[pass] = amd::byte_in_buffer<T>(offset, valid);
    }

    INGOT_DEVICE void store(int tile) const {
      INGOT_UNROLL
      for (int pass = 0; pass < passes; ++pass)
        amd::load_directly(shared_memory() + tile + 16 * (pass * threads + wave_id() * wave_size), buffer,
                           bytes[pass], end);
    }
  };
};

namespace amd {

/// Loads `count` lines of `length` elements, `stride` apart, into a DirectTile, and zeros for the rest. The
/// buffer ends with the last line, so a lane's offsets are the same for every tile, and cost a loop nothing.
///
/// It suits a loop that fetches a tile early and stores it late, if the tile is free from the fetch on.
template <class Tile, int threads>
struct DirectLines {
  using T = typename Tile::Type;
  using Share = TileShare<Tile, threads, 16 / sizeof(T)>;

  struct Started {
    INGOT_DEVICE void store(int /*tile*/) const {
      keep_order();
      wait_for_direct_loads<0>();
    }
  };

  INGOT_DEVICE Started fetched() const {
    typename Share::Fetched lines;
    lines.end = count > 0 ? ((count - 1) * stride + length) * sizeof(T) : 0;
    INGOT_UNROLL
    for (int pass = 0; pass < Share::passes; ++pass) {
      lines.load(pass, first, (Share::line() + pass * Share::lines_per_pass) * stride + Share::element(),
                 Share::element() < length);
    }
    lines.store(tile);
    return {};
  }
  INGOT_DEVICE void copy(int to) const { fetched().store(to); }

  int tile;
  const T* first;
  /// At least `length`.
  int stride;
  int count;
  int length;
};

}  // namespace amd
