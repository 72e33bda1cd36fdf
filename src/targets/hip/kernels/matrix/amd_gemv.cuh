// kernels/matrix/mma_gemv.cuh for AMD's matrix cores, with the same Config. The weights are operand B, so a
// lane loads codes of one column and holds sums of that column, and its own scale serves them. The groups of
// a wave take successive parts of K. Where those have different scales, each of the `parts` gets the
// instruction's rows whose sums its own lanes hold, and the other parts' activations are zero there.
//
// Loads return in order, so waiting for a step's activations would wait for the codes of later steps too.
// They are loaded ahead together, and the loop has no branch but its own.
#pragma once

#include "kernels/matrix/accumulators.cuh"
#include "kernels/matrix/amd_instructions.cuh"
#include "kernels/matrix/encoded_weights.cuh"
#include "kernels/matrix/gemv.cuh"

template <class Config, class Weights>
class AmdGemvWave {
 public:
  using Index = typename Config::Index;
  static constexpr int tile_m = 16 / Config::parts;
  static constexpr int k_groups = amd::groups_repeat ? 1 : amd::groups;
  /// How much of K a wave loads at once.
  static constexpr int step = k_groups * Weights::width;
  using Accumulators =
      SharedAccumulators<float, Config::m_tiles * tile_m, 16 * Config::n_tiles, Config::waves>;

  struct Step {
    typename Weights::Loaded codes[Config::n_tiles];
    Vector<typename Weights::T, 8> x[Config::m_tiles][Weights::width / 8];
  };

  /// A lane past the `end` of K repeats the last codes, since it still applies their scale.
  template <class Activations>
  static INGOT_DEVICE Step load(const Activations& a, const Weights& b, const ResultRange<Index>& range,
                                Index k, Index end) {
    Step loaded;
    const int group = amd::group() % k_groups;
    const Index own = k + group * width;
    INGOT_UNROLL
    for (int j = 0; j < n_tiles; ++j) {
      loaded.codes[j] = b.load(range.first_column + smaller(16 * j + amd::member(), range.columns - 1),
                               smaller<Index>(own, end - width));
    }
    const bool feeds = (own < end) & (amd::member() / tile_m == group * Config::parts / k_groups);
    INGOT_UNROLL
    for (int n = 0; n < m_tiles * (width / 8); ++n) {
      const int i = n / (width / 8);
      const int row = i * tile_m + amd::member() % tile_m;
      loaded.x[i][n % (width / 8)] =
          buffer_load<8>(a.data, (range.first_row + row) * a.position_stride + own + n % (width / 8) * 8,
                         feeds & (row < range.rows));
    }
    return loaded;
  }

  INGOT_DEVICE void add(const Step& loaded) {
    float coded[m_tiles][n_tiles][amd::lane_accumulators] = {};
    // What raising the codes adds to their sums, and the sums of the activations.
    float raised[m_tiles][amd::lane_accumulators] = {};
    float plain[m_tiles][amd::lane_accumulators] = {};
    INGOT_UNROLL
    for (int first = 0; first < width; first += 2 * words) {
      Operand x[m_tiles];
      INGOT_UNROLL
      for (int i = 0; i < m_tiles; ++i)
        x[i] = operand(first, [&](int start, int p) { return Pairs::pair(loaded.x[i][start / 8], p); });
      const auto multiply = [&](const Operand& weights, auto sums_of) {
        INGOT_UNROLL
        for (int i = 0; i < m_tiles; ++i) amd::multiply<T, T>(*sums_of(i), x[i], weights);
      };
      INGOT_UNROLL
      for (int j = 0; j < n_tiles; ++j)
        multiply(code_operand(loaded.codes[j], first), [&](int i) { return &coded[i][j]; });
      if constexpr (Pairs::by_masks) multiply(code_operand({}, first), [&](int i) { return &raised[i]; });
      if constexpr (has_zero) {
        multiply(operand(first, [](int, int) { return is_same<T, f16> ? 0x3c003c00U : 0x3f803f80U; }),
                 [&](int i) { return &plain[i]; });
      }
    }
    for_each_sum([&](int i, int j, int e) {
      const typename Weights::Loaded& own = loaded.codes[j];
      const float offset = has_zero ? fmaf(own.zero(), plain[i][e], raised[i][e]) : raised[i][e];
      sums_[i][j][e] = fmaf(coded[i][j][e] - offset, to_float(own.scale), sums_[i][j][e]);
    });
  }

  /// Adds up the parts, and leaves the wave's slice of the accumulators in shared memory.
  INGOT_DEVICE void share() const {
    for_each_sum([&](int i, int j, int e) {
      float sum = sums_[i][j][e];
      INGOT_UNROLL
      for (int mask = wave_size / 2; mask >= wave_size / Config::parts; mask /= 2)
        sum += shuffle_xor(sum, mask);
      const int row = amd::accumulator_row(e);
      if (row < tile_m) *Accumulators::at(wave_id(), i * tile_m + row, 16 * j + amd::member()) = sum;
    });
  }

 private:
  using T = typename Weights::T;
  using Pairs = CodePairs<Weights>;
  using Operand = amd::OperandOf<T>;
  static constexpr int m_tiles = Config::m_tiles;
  static constexpr int n_tiles = Config::n_tiles;
  static constexpr int width = Weights::width;
  static constexpr int words = sizeof(Operand) / 4;
  static constexpr bool has_zero = Weights::Access::has_zeros || Weights::Access::zero != 0;
  static_assert(sizeof(T) == 2 && width % 8 == 0 && Config::parts <= k_groups);

  /// `pair(start, p)` gives pair p of the eight elements from `start`.
  template <class Pair>
  static INGOT_DEVICE Operand operand(int first, Pair pair) {
    Operand made = {};
    INGOT_UNROLL
    for (int word = 0; word < smaller(words, width / 2); ++word)
      made.words[word] = pair(first + word / 4 * 8, word % 4);
    return made;
  }

  static INGOT_DEVICE Operand code_operand(const typename Weights::Loaded& codes, int first) {
    return operand(first, [&](int start, int p) { return Pairs::pair(codes, start, p); });
  }

  template <class Visit>
  static INGOT_DEVICE void for_each_sum(Visit visit) {
    constexpr int count = amd::lane_accumulators;
    INGOT_UNROLL
    for (int n = 0; n < m_tiles * n_tiles * count; ++n)
      visit(n / count / n_tiles, n / count % n_tiles, n % count);
  }

  float sums_[m_tiles][n_tiles][amd::lane_accumulators] = {};
};

template <class Config, class Epilogue, class Activations, class Weights>
INGOT_DEVICE void amd_gemv(const Arguments& args, const MmaGemvShape<typename Config::Index>& shape,
                           const Activations& a, const Weights& b) {
  using Index = typename Config::Index;
  using Wave = AmdGemvWave<Config, Weights>;
  using Accumulators = typename Wave::Accumulators;
  constexpr int stride = Config::waves * Config::unroll * Wave::step;
  const Index row = shape.m_blocks.remainder(block_id()) * Accumulators::rows;
  const Index column = shape.n_blocks.remainder(shape.m_blocks.divide(block_id())) * Accumulators::columns;
  const ResultRange<Index> range{shape.batch(), row, column,
                                 smaller<Index>(shape.m - row, Accumulators::rows),
                                 smaller<Index>(shape.n - column, Accumulators::columns)};
  pdl_wait();

  Wave wave;
  typename Wave::Step ahead[Config::unroll];
  const Index begin = wave_id() * Config::unroll * Wave::step;
  INGOT_UNROLL
  for (int u = 0; u < Config::unroll; ++u) {
    ahead[u] = Wave::load(a, b, range, begin + u * Wave::step, shape.k);
    amd::keep_order();
  }
  INGOT_NO_UNROLL
  for (Index k = begin; k < shape.k; k += stride) {
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) {
      wave.add(ahead[u]);
      amd::keep_order();
      ahead[u] = Wave::load(a, b, range, k + stride + u * Wave::step, shape.k);
      amd::keep_order();
    }
  }
  TileEpilogue<Epilogue, Accumulators, Config::waves * wave_size, Index> results(args, range);
  results.begin();
  wave.share();
  sync_block();
  results.finish();
}
