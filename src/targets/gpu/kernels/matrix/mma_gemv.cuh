// A few rows by encoded weights, on the tensor cores, as in decoding. The weights are operand A of mma.sync,
// 16 columns of them at a time, and the rows are its 8 columns. A sum may take K in any order, so a lane
// feeds the instruction straight from the codes that it loaded, as they lie in the file, and orders the
// activations to match. Nothing passes through shared memory until the waves, which share K, add their sums.
//
// The instruction multiplies raised codes, which are exact in 16 bits. One more instruction for each step
// sums the activations, and zero points and scales are then applied to the float32 sums. The four lanes that
// share a column of weights may hold up to four groups. Each of those `parts` gets columns of the instruction
// to itself, where the other parts' activations are zero, and so fewer rows fit.
//
// Config gives Index; `parts`; how many instructions a wave has along each axis, `m_tiles` and `n_tiles`; the
// block's `waves`; how many steps of K are loaded ahead, `unroll`; and `constant_b`.
#pragma once

#include "kernels/matrix/accumulators.cuh"
#include "kernels/matrix/encoded_weights.cuh"
#include "kernels/matrix/gemv.cuh"
#include "kernels/matrix/mma_instructions.cuh"

template <class Config, class Epilogue, class Activations, class Weights>
class MmaGemv {
 public:
  using Index = typename Config::Index;

  static INGOT_DEVICE void run(const Arguments& args, const MmaGemvShape<Index>& shape, const Activations& a,
                               const Weights& b) {
    const Index row = static_cast<Index>(shape.m_blocks.remainder(block_id())) * block_m;
    const Index column =
        static_cast<Index>(shape.n_blocks.remainder(shape.m_blocks.divide(block_id()))) * block_n;
    const int rows = static_cast<int>(smaller<Index>(shape.m - row, block_m));
    const int columns = static_cast<int>(smaller<Index>(shape.n - column, block_n));

    // A lane past the end of K repeats the last codes, since it still applies their scale.
    Loaded loaded[Config::unroll][2 * n_tiles];
    const auto load = [&](Loaded(&codes)[2 * n_tiles], Index k) {
      if (k >= shape.k) return;
      const Index own = smaller<Index>(k + member() * width, shape.k - width);
      INGOT_UNROLL
      for (int j = 0; j < 2 * n_tiles; ++j)
        codes[j] = b.load(column + smaller(8 * j + quad(), columns - 1), own);
    };
    const Index begin = wave_id() * Config::unroll * step;
    pdl_launch_dependents();
    if constexpr (!Config::constant_b) pdl_wait();
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) load(loaded[u], begin + u * step);
    if constexpr (Config::constant_b) pdl_wait();

    TileEpilogue<Epilogue, Accumulators, Config::waves * wave_size, Index> results(
        args, {shape.batch(), row, column, rows, columns});
    if constexpr (m_tiles == 1) results.begin();
    Sums sums = {};
    constexpr int stride = Config::waves * Config::unroll * step;
    INGOT_NO_UNROLL
    for (Index k = begin; k < shape.k; k += stride) {
      INGOT_UNROLL
      for (int u = 0; u < Config::unroll; ++u) {
        const Index at = k + u * step;
        if (at >= shape.k) continue;
        const Index own = at + member() * width;
        const bool feeds = own < shape.k && quad() / tile_m == member() * Config::parts / 4;
        multiply(sums, loaded[u], [&](int tile, int first) {
          const int i = tile * tile_m + quad() % tile_m;
          return feeds && i < rows ? a.load(row + i, own + first) : Vector<T, 8>{};
        });
        load(loaded[u], at + stride);
      }
    }
    if constexpr (m_tiles > 1) results.begin();
    share(sums);
    sync_block();
    results.finish();
  }

 private:
  using T = typename Weights::T;
  using Loaded = typename Weights::Loaded;
  using Pairs = CodePairs<Weights>;
  static constexpr int m_tiles = Config::m_tiles;
  static constexpr int n_tiles = Config::n_tiles;
  static constexpr int tile_m = 8 / Config::parts;
  static constexpr int block_m = m_tiles * tile_m;
  static constexpr int block_n = 16 * n_tiles;
  static constexpr int width = Weights::width;
  /// How much of K a wave loads at once.
  static constexpr int step = 4 * width;
  using Sums = float[m_tiles][n_tiles][4];
  using Accumulators = SharedAccumulators<float, block_m, block_n, Config::waves>;
  static_assert(wave_size == 32 && sizeof(T) == 2 && width % 8 == 0 && Activations::width == 8);

  /// The four members of a quad share columns of weights.
  static INGOT_DEVICE int quad() { return static_cast<unsigned>(lane_id()) / 4; }
  static INGOT_DEVICE int member() { return static_cast<unsigned>(lane_id()) % 4; }

  /// Adds one step. `activations(tile, first)` gives those that meet this lane's eight codes from `first`.
  template <class Source>
  static INGOT_DEVICE void multiply(Sums& sums, const Loaded (&loaded)[2 * n_tiles], Source activations) {
    constexpr u32 ones = is_same<T, f16> ? 0x3c003c00U : 0x3f803f80U;
    Sums coded = {};
    // For two rows, what raising the codes adds to their sums, and then the sums of the activations.
    float plain[m_tiles][4] = {};
    INGOT_UNROLL
    for (int first = 0; first < width; first += 8) {
      Vector<T, 8> x[m_tiles];
      INGOT_UNROLL
      for (int i = 0; i < m_tiles; ++i) x[i] = activations(i, first);
      INGOT_UNROLL
      for (int p = 0; p < 4; p += 2) {
        const auto add = [&](float (&acc)[4], const u32(&codes)[4], int i) {
          mma<T, T, float>(acc, codes, Pairs::pair(x[i], p), Pairs::pair(x[i], p + 1));
        };
        INGOT_UNROLL
        for (int j = 0; j < n_tiles; ++j) {
          u32 codes[4];
          INGOT_UNROLL
          for (int e = 0; e < 4; ++e) codes[e] = Pairs::pair(loaded[2 * j + e % 2], first, p + e / 2);
          INGOT_UNROLL
          for (int i = 0; i < m_tiles; ++i) add(coded[i][j], codes, i);
        }
        if constexpr (Weights::has_offset) {
          const u32 raises[4] = {Pairs::pair(Loaded{}, first, p), ones, Pairs::pair(Loaded{}, first, p + 1),
                                 ones};
          INGOT_UNROLL
          for (int i = 0; i < m_tiles; ++i) add(plain[i], raises, i);
        }
      }
    }
    INGOT_UNROLL
    for (int number = 0; number < m_tiles * n_tiles * 4; ++number) {
      const int i = number / 4 % m_tiles;
      const int j = number / 4 / m_tiles;
      const int e = number % 4;
      const Loaded& own = loaded[2 * j + e / 2];
      const float offset = Weights::has_offset ? fmaf(own.zero(), plain[i][2 + e % 2], plain[i][e % 2]) : 0;
      sums[i][j][e] = fmaf(coded[i][j][e] - offset, to_float(own.scale), sums[i][j][e]);
    }
  }

  /// Adds up the parts, and leaves the wave's slice of the accumulators in shared memory.
  static INGOT_DEVICE void share(const Sums& sums) {
    INGOT_UNROLL
    for (int number = 0; number < m_tiles * n_tiles * 4; ++number) {
      const int i = number / 4 % m_tiles;
      const int j = number / 4 / m_tiles;
      const int e = number % 4;
      float sum = sums[i][j][e];
      if constexpr (Config::parts >= 2) sum += shuffle_xor(sum, 2);
      if constexpr (Config::parts == 4) sum += shuffle_xor(sum, 1);
      if (2 * member() < tile_m)
        *Accumulators::at(wave_id(), i * tile_m + 2 * member() + e % 2, 16 * j + e / 2 * 8 + quad()) = sum;
    }
  }
};

template <class Config, class Epilogue, class Activations, class Weights>
INGOT_DEVICE void mma_gemv(const Arguments& args, const MmaGemvShape<typename Config::Index>& shape,
                           const Activations& a, const Weights& b) {
  MmaGemv<Config, Epilogue, Activations, Weights>::run(args, shape, a, b);
}
