// float32 products on Hopper's tensor cores, as three tf32 products of split operands (3xTF32). See
// kernels/matrix/tf32x3.cuh for the arithmetic.
//
// TMA brings both operands as they are. The three warps that the producer's warpgroup has to spare split B in
// shared memory: high parts in place, and low parts after them. Consumers split A in registers. So memory
// holds no second form of either.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/matrix/tf32x3.cuh"

constexpr int splitting_warps = 3;

/// Where TMA puts the byte at `offset` of a tile.
template <int row_bytes>
INGOT_DEVICE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 3 & (row_bytes - 16));
}

/// What the splitting warps tell consumers of one pipeline stage, in 16 bytes of shared memory at `offset`.
struct SplitNotice {
  int offset;

  INGOT_DEVICE void initialize() const { barrier().initialize(splitting_warps); }

  INGOT_DEVICE void post(int warp, bool has_huge) const {
    fence_async_proxy();
    has_huge = any_lane(has_huge);
    sync_wave();
    if (lane_id() == 0) {
      shared_memory()[offset + 8 + warp] = has_huge ? 1 : 0;
      barrier().arrive();
    }
  }

  /// Waits until B is split, and returns whether it has a huge value.
  INGOT_DEVICE bool wait(int parity) const {
    barrier().wait(parity);
    return (*reinterpret_cast<const u32*>(shared_memory() + offset + 8) & 0xffffffU) != 0;
  }

  INGOT_DEVICE Mbarrier barrier() const { return {shared_address(shared_memory()) + offset}; }
};

/// A thread's part of 64 rows of A, for `steps` wgmmas. Value i of a step is in row i % 2 of the thread's
/// two, at K = lane % 4 + i / 2 * 4.
template <int steps>
struct SplitA {
  u32 high[steps][4];
  u32 low[steps][4];
  /// In four chains, which are shorter than one.
  float magnitudes[4];

  INGOT_DEVICE void set(int step, int i, float value) {
    const tf32x3::Parts parts = tf32x3::split(value);
    high[step][i] = bit_cast<u32>(parts.high);
    low[step][i] = bit_cast<u32>(parts.low);
    magnitudes[i] = step == 0 ? fabsf(value) : fmaxf(magnitudes[i], fabsf(value));
  }

  INGOT_DEVICE bool has_huge() const {
    return tf32x3::is_huge(fmaxf(fmaxf(magnitudes[0], magnitudes[1]), fmaxf(magnitudes[2], magnitudes[3])));
  }
};

/// 64 rows of A, K-major and swizzled, at `offset` in shared memory.
template <int row_bytes>
struct TileOfA {
  int offset;

  INGOT_DEVICE SplitA<row_bytes / 32> split() const {
    const u32 lane = lane_id();
    const u32 line = swizzled<row_bytes>((wave_id() % 4 * 16 + lane % 16) * row_bytes + lane / 16 * 16);
    SplitA<row_bytes / 32> a;
    INGOT_UNROLL
    for (int step = 0; step < row_bytes / 32; ++step) {
      u32 words[4];
      ldmatrix<false>(words, shared_memory() + offset + (line ^ 32 * step));
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) a.set(step, i, bit_cast<float>(words[i]));
    }
    return a;
  }

  /// The element at `k` of the thread's row `r`.
  INGOT_DEVICE float operator()(int r, int k) const {
    const int row = wave_id() % 4 * 16 + lane_id() / 4 + 8 * r;
    return *reinterpret_cast<const float*>(shared_memory() + offset +
                                           swizzled<row_bytes>(row * row_bytes + 4 * k));
  }
};

/// `columns` of B, K-major and swizzled, at `offset` in shared memory, and as many bytes again after them.
template <int columns, int row_bytes>
class TileOfB {
 public:
  static constexpr int plane_bytes = columns * row_bytes;

  INGOT_DEVICE explicit TileOfB(int offset) : offset_(offset) {}

  /// A splitting warp's share. Returns whether this thread met a huge value. With `evens_first`, each 8 of K
  /// are put in the order 0, 2, 4, 6, 1, 3, 5, 7, in which the accumulators of another product serve as A.
  template <bool evens_first = false>
  INGOT_DEVICE bool split(int warp) const {
    constexpr int warp_bytes = 32 * sizeof(Eight);
    constexpr int round_bytes = splitting_warps * warp_bytes;
    constexpr int rounds = (plane_bytes + round_bytes - 1) / round_bytes;
    constexpr int rounds_ahead = 2;
    const u32 own = swizzled<row_bytes>(warp * warp_bytes + lane_id() * sizeof(Eight));
    const auto has = [&](int round) {
      return (round + 1) * round_bytes <= plane_bytes ||
             round * round_bytes + warp * warp_bytes < plane_bytes;
    };
    Eight values[rounds];
    bool has_huge = false;
    INGOT_UNROLL
    for (int round = -rounds_ahead; round < rounds; ++round) {
      if (const int next = round + rounds_ahead; next < rounds && has(next))
        values[next] = load<evens_first>(own, next * round_bytes);
      if (round >= 0 && has(round)) has_huge |= store_parts(own, round * round_bytes, values[round]);
    }
    return has_huge;
  }

  /// Adds A B to a warpgroup's `totals`. `plain_a(r, k)` gives A as it was, for a warp that meets a huge
  /// value.
  template <class Wgmma, class PlainA>
  INGOT_DEVICE void add_product(float (&totals)[columns / 2], SplitA<row_bytes / 32>& a, bool has_huge,
                                PlainA plain_a) const {
    constexpr int steps = row_bytes / 32;
    const u64 high = wgmma_descriptor<row_bytes>(shared_address(shared_memory()) + offset_);
    const u64 low = high + plane_bytes / 16;
    float sums[columns / 2];
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) {
      pin(a.high[step]);
      pin(a.low[step]);
    }
    // Left alone, the assembler would put this search between the first two wgmmas.
    int is_plain[] = {any_lane(has_huge || a.has_huge())};
    pin(is_plain);
    wgmma_fence();
    // The small products come first, while the sums are too small for truncation to matter.
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) {
      Wgmma::run(sums, a.low[step], high + 2 * step, step > 0);
      Wgmma::run(sums, a.high[step], low + 2 * step, true);
    }
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step) Wgmma::run(sums, a.high[step], high + 2 * step, true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    if (is_plain[0] != 0) return add_plain_product(totals, plain_a);
    INGOT_UNROLL
    for (int i = 0; i < columns / 2; ++i) totals[i] = tf32x3::add_scaled(totals[i], sums[i]);
  }

 private:
  /// Adjacent along K. The swizzle may swap their halves in memory.
  using Eight = Vector<float, 8>;

  INGOT_DEVICE float* at(u32 byte) const {
    return reinterpret_cast<float*>(shared_memory() + offset_ + byte);
  }

  template <bool evens_first>
  INGOT_DEVICE Eight load(u32 own, int skipped) const {
    const Vector<float, 4> halves[2] = {load_vector<4>(at(own + skipped)),
                                        load_vector<4>(at((own ^ 16) + skipped))};
    Eight values{};
    INGOT_UNROLL
    for (int i = 0; i < 8; ++i) values.set(evens_first ? i % 2 * 4 + i / 2 : i, halves[i / 4][i % 4]);
    return values;
  }

  INGOT_DEVICE void store(u32 own, int skipped, const Eight& values) const {
    INGOT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32* words = values.words + 4 * half;
      store_vector(at((own ^ 16 * half) + skipped),
                   Vector<float, 4>{{words[0], words[1], words[2], words[3]}});
    }
  }

  /// Returns whether one is huge. Then they get high parts of zero, and are their own low parts.
  INGOT_DEVICE bool store_parts(u32 own, int skipped, const Eight& values) const {
    Eight high{};
    Eight low{};
    float largest = 0;
    INGOT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const tf32x3::Parts parts = tf32x3::split(values[i]);
      high.set(i, parts.high);
      low.set(i, parts.low);
      largest = fmaxf(largest, fabsf(values[i]));
    }
    store(own, skipped, high);
    store(own, skipped + plane_bytes, low);
    if (!tf32x3::is_huge(largest)) return false;
    // Storing twice in this rare case is cheaper than selecting in every case.
    asm volatile("" ::: "memory");
    store(own, skipped, Eight{});
    store(own, skipped + plane_bytes, values);
    return true;
  }

  template <class PlainA>
  INGOT_DEVICE void add_plain_product(float (&totals)[columns / 2], PlainA plain_a) const {
    INGOT_NO_UNROLL
    for (int k = 0; k < row_bytes / 4; ++k) {
      const float a[2] = {plain_a(0, k), plain_a(1, k)};
      INGOT_UNROLL
      for (int j = 0; j < columns / 4; ++j) {
        const u32 byte =
            j / 2 * 8 * row_bytes + swizzled<row_bytes>((lane_id() % 4 * 2 + j % 2) * row_bytes + 4 * k);
        const tf32x3::Parts parts = {*at(byte), *at(plane_bytes + byte)};
        const float b = parts.high == 0 ? parts.low : tf32x3::joined(parts);
        INGOT_UNROLL
        for (int r = 0; r < 2; ++r) {
          float& total = totals[j / 2 * 4 + 2 * r + j % 2];
          total = fmaf(a[r], b, total);
        }
      }
    }
  }

  int offset_;
};
