// GEMV, and GEMM with an M of a few rows, as in decoding. Reading the weights once is the bound, so it uses
// no tensor cores and stages no operand in shared memory. A team of threads shares a few columns: each thread
// takes every team-th vector along K, and the team then reduces its accumulators. Constant weights start to
// load before the PDL wait.
//
// Config gives Index; `tile_m`, which is at least M; a team's columns, `tile_n`, and its size, `team`; the
// block's `threads`; how many vectors of each column a thread loads at once, `unroll`; and `constant_b`.
#pragma once

#include "kernels/matrix/mma_simt.cuh"

/// An operand that is read along K, in aligned vectors of `Access::width`.
template <class Access, class Index>
struct GemvOperand {
  using T = typename Access::Type;
  static constexpr int width = Access::width;
  using Loaded = Vector<T, width>;

  const T* data;
  Index position_stride;
  Index k_stride;

  INGOT_DEVICE Loaded load(Index column, Index k) const {
    return load_vector<width>(data + column * position_stride + (width > 1 ? k : k * k_stride));
  }

  template <class Accumulator>
  static INGOT_DEVICE Accumulator dot(const Loaded& loaded, const Accumulator* x, Accumulator sum) {
    Value<T> values[width];
    decode_vector(loaded, values);
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) sum = multiply_add(static_cast<Accumulator>(values[i]), x[i], sum);
    return sum;
  }
};

/// The grid is (batches * n_blocks).
template <class Index>
struct GemvShape {
  int m;
  Index n;
  Index k;
  Divisor n_blocks;

  INGOT_DEVICE int batch() const { return n_blocks.divide(block_id()); }
};

/// For the GEMVs on tensor cores. The grid is (batches * n_blocks * m_blocks), so that blocks which read the
/// same weights run together.
template <class Index>
struct MmaGemvShape {
  Index m;
  Index n;
  Index k;
  Divisor m_blocks;
  Divisor n_blocks;

  INGOT_DEVICE int batch() const { return n_blocks.divide(m_blocks.divide(block_id())); }
};

/// For a GroupedMatMul, each of whose rows is a batch. An earlier kernel writes the indices.
INGOT_DEVICE i64 chosen_matrix(const i64* indices, int batch) {
  pdl_launch_dependents();
  pdl_wait();
  return indices[batch];
}

/// Sums each accumulator over a team. The totals reach the first wave of the team.
template <int team, int count, class Accumulator>
INGOT_DEVICE void reduce_over_team(Accumulator (&acc)[count]) {
  INGOT_UNROLL
  for (int i = 0; i < count; ++i) {
    INGOT_UNROLL
    for (int mask = smaller(team, wave_size) / 2; mask > 0; mask /= 2) acc[i] += shuffle_xor(acc[i], mask);
  }
  if constexpr (team > wave_size) {
    Accumulator* shared = reinterpret_cast<Accumulator*>(shared_memory()) + wave_id() * count;
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      if (lane_id() == 0) shared[i] = acc[i];
    }
    sync_block();
    if (thread_id() % team >= wave_size) return;
    INGOT_UNROLL
    for (int i = count; i < team / wave_size * count; ++i) acc[i % count] += shared[i];
  }
}

template <class Config, class Epilogue, class Activations, class Weights>
INGOT_DEVICE void gemv(const Arguments& args, const GemvShape<typename Config::Index>& shape,
                       const Activations& a, const Weights& b) {
  using Index = typename Config::Index;
  using Accumulator = AccumulatorOf<typename Activations::T>;
  constexpr int tile_m = Config::tile_m;
  constexpr int tile_n = Config::tile_n;
  constexpr int width = Weights::width;
  constexpr int stride = Config::team * width;
  const int member = static_cast<unsigned>(thread_id()) % Config::team;
  const Index first_column =
      (static_cast<Index>(shape.n_blocks.remainder(block_id())) * (Config::threads / Config::team) +
       static_cast<unsigned>(thread_id()) / Config::team) *
      tile_n;

  typename Weights::Loaded weights[Config::unroll][tile_n];
  const auto load_weights = [&](Index k) {
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) {
      if (k + u * stride >= shape.k) continue;
      INGOT_UNROLL
      for (int j = 0; j < tile_n; ++j) {
        weights[u][j] = b.load(smaller<Index>(first_column + j, shape.n - 1), k + u * stride);
      }
    }
  };

  pdl_launch_dependents();
  if constexpr (!Config::constant_b) pdl_wait();
  load_weights(member * width);
  if constexpr (Config::constant_b) pdl_wait();

  Accumulator acc[tile_m * tile_n] = {};
  INGOT_NO_UNROLL
  for (Index k = member * width; k < shape.k; k += Config::unroll * stride) {
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) {
      if (k + u * stride >= shape.k) continue;
      INGOT_UNROLL
      for (int i = 0; i < tile_m; ++i) {
        Accumulator x[width];
        INGOT_UNROLL
        for (int first = 0; first < width; first += Activations::width) {
          // K may end within a vector of B only if A's vectors are narrower.
          const Index at = k + u * stride + first;
          typename Activations::Loaded loaded{};
          if (first == 0 || at < shape.k) loaded = a.load(smaller(i, shape.m - 1), at);
          Value<typename Activations::T> values[Activations::width];
          decode_vector(loaded, values);
          INGOT_UNROLL
          for (int e = 0; e < Activations::width; ++e) x[first + e] = static_cast<Accumulator>(values[e]);
        }
        INGOT_UNROLL
        for (int j = 0; j < tile_n; ++j)
          acc[i * tile_n + j] = Weights::dot(weights[u][j], x, acc[i * tile_n + j]);
      }
    }
    load_weights(k + Config::unroll * stride);
  }
  reduce_over_team<Config::team>(acc);

  // The first members each finish one call's accumulators.
  constexpr int run = Epilogue::width;
  static_assert(tile_n % run == 0 && tile_m * tile_n <= smaller(Config::team, 32));
  typename Epilogue::Result results[run] = {};
  INGOT_UNROLL
  for (int i = 0; i < tile_m * tile_n; ++i) {
    if (member == i / run) results[i % run] = static_cast<typename Epilogue::Result>(acc[i]);
  }
  const Index column = first_column + member * run % tile_n;
  if (member * run / tile_n >= shape.m || column >= shape.n) return;
  const auto row = Epilogue::row(args, shape.batch(), member * run / tile_n);
  Epilogue::store(args, row, column, Epilogue::columns(args, column), Epilogue::inputs(args, row, column),
                  results);
}
