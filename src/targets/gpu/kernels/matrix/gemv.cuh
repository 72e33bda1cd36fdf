// A product of a few rows, which is bound by reading the weights once. A team of threads shares a few
// columns, and each thread takes every team-th vector of their depth.
//
// Config gives Index; the most `rows`; a team's `columns` and size, `team`; the block's
// `threads`; how many vectors of each column a thread loads at once, `unroll`; and `constant_b`.
#pragma once

#include "kernels/matrix/unit_fma.cuh"

/// Weights whose depth is adjacent in memory, in aligned vectors of `Access::width`.
template <class Access, class Index>
struct WeightColumns {
  using T = typename Access::Type;
  static constexpr int width = Access::width;
  using Loaded = Vector<T, width>;

  const T* data;
  Index position_stride;
  Index depth_stride;

  INGOT_DEVICE Loaded load(Index column, Index k) const {
    return load_vector<width>(data + column * position_stride + (width > 1 ? k : k * depth_stride));
  }

  template <class Sum>
  static INGOT_DEVICE Sum dot(const Loaded& loaded, const Sum* x, Sum sum) {
    Value<T> values[width];
    decode_vector(loaded, values);
    INGOT_UNROLL
    for (int i = 0; i < width; ++i) sum = multiply_add(static_cast<Sum>(values[i]), x[i], sum);
    return sum;
  }
};

/// The grid is (batches * column_blocks).
template <class Index>
struct VectorShape {
  int rows;
  Index columns;
  Index depth;
  Divisor column_blocks;

  INGOT_DEVICE int batch() const { return column_blocks.divide(block_id()); }
};

/// Adds up each sum over a team. The totals reach the first wave of the team.
template <int team, int count, class Sum>
INGOT_DEVICE void sum_over_team(Sum (&sums)[count]) {
  INGOT_UNROLL
  for (int i = 0; i < count; ++i) {
    INGOT_UNROLL
    for (int mask = smaller(team, wave_size) / 2; mask > 0; mask /= 2) sums[i] += shuffle_xor(sums[i], mask);
  }
  if constexpr (team > wave_size) {
    Sum* shared = reinterpret_cast<Sum*>(shared_memory()) + wave_id() * count;
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      if (lane_id() == 0) shared[i] = sums[i];
    }
    sync_block();
    if (thread_id() % team >= wave_size) return;
    INGOT_UNROLL
    for (int i = count; i < team / wave_size * count; ++i) sums[i % count] += shared[i];
  }
}

template <class Config, class Epilogue, class Rows, class Weights>
INGOT_DEVICE void gemv(const Arguments& args, const VectorShape<typename Config::Index>& shape, const Rows& a,
                       const Weights& b) {
  using Index = typename Config::Index;
  using Sum = SumOf<typename Rows::T>;
  constexpr int rows = Config::rows;
  constexpr int columns = Config::columns;
  constexpr int width = Weights::width;
  constexpr int stride = Config::team * width;
  const int member = static_cast<unsigned>(thread_id()) % Config::team;
  const Index first_column =
      (static_cast<Index>(shape.column_blocks.remainder(block_id())) * (Config::threads / Config::team) +
       static_cast<unsigned>(thread_id()) / Config::team) *
      columns;

  typename Weights::Loaded weights[Config::unroll][columns];
  const auto load_weights = [&](Index k) {
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) {
      if (k + u * stride >= shape.depth) continue;
      INGOT_UNROLL
      for (int j = 0; j < columns; ++j) {
        weights[u][j] = b.load(smaller<Index>(first_column + j, shape.columns - 1), k + u * stride);
      }
    }
  };

  pdl_launch_dependents();
  if constexpr (!Config::constant_b) pdl_wait();
  load_weights(member * width);
  if constexpr (Config::constant_b) pdl_wait();

  Sum sums[rows * columns] = {};
  INGOT_NO_UNROLL
  for (Index k = member * width; k < shape.depth; k += Config::unroll * stride) {
    INGOT_UNROLL
    for (int u = 0; u < Config::unroll; ++u) {
      if (k + u * stride >= shape.depth) continue;
      INGOT_UNROLL
      for (int i = 0; i < rows; ++i) {
        Sum x[width];
        INGOT_UNROLL
        for (int first = 0; first < width; first += Rows::width) {
          // The depth may end within a vector of weights only if the rows' vectors are narrower.
          const Index at = k + u * stride + first;
          typename Rows::Loaded loaded{};
          if (first == 0 || at < shape.depth) loaded = a.load(smaller(i, shape.rows - 1), at);
          Value<typename Rows::T> values[Rows::width];
          decode_vector(loaded, values);
          INGOT_UNROLL
          for (int e = 0; e < Rows::width; ++e) x[first + e] = static_cast<Sum>(values[e]);
        }
        INGOT_UNROLL
        for (int j = 0; j < columns; ++j)
          sums[i * columns + j] = Weights::dot(weights[u][j], x, sums[i * columns + j]);
      }
    }
    load_weights(k + Config::unroll * stride);
  }
  sum_over_team<Config::team>(sums);

  // The first members each finish one sum.
  static_assert(Epilogue::width == 1 && rows * columns <= smaller(Config::team, 32));
  Sum mine = 0;
  INGOT_UNROLL
  for (int i = 0; i < rows * columns; ++i) mine = member == i ? sums[i] : mine;
  const Index column = first_column + member % columns;
  if (member / columns >= shape.rows || column >= shape.columns) return;
  const auto result = static_cast<typename Epilogue::Result>(mine);
  const auto row = Epilogue::row(args, shape.batch(), member / columns);
  Epilogue::store(args, row, column, Epilogue::columns(args, column), Epilogue::inputs(args, row, column),
                  &result);
}
