// A GEMM of many rows and few columns whose operand A is computed in registers, and never read from memory.
// It comes from a prologue, such as the norm and activation before a dense block's 1 by 1 convolution, or
// from an earlier GEMM and its epilogue, as a bottleneck's tail feeds the next one's head.
//
// A block keeps all the weights in shared memory. After that its waves never meet: each takes tiles of rows,
// and walks through the middle channels, which are the last GEMM's K, in groups. A lane makes 16 bytes of a
// group for each of its rows. The weights' K is in the order that makes those its fragments of A.
//
// Config gives: the type Middle; `waves`; `slabs` of 16 rows in a tile; `tile_n`; `ahead`, the groups
// that loads run ahead by; `column_bytes`, which bounds either epilogue's Columns for a column; and for the
// first GEMM the type X and `input_groups`, which is 0 if there is none.
#pragma once

#include "kernels/conv/fragments.cuh"

template <class Config>
struct RowGemmProblem {
  const typename Config::X* x;
  const void* first_weights;
  const void* weights;
  int x_pitch;
  int input_channels;
  int m;
  int middle_channels;
  int n;
  Divisor n_tiles;
  bool backwards;
};

/// Multiplies with the instructions by which each wave is on its own.
template <class A, class B>
struct WaveMma {
  /// The waves that must multiply together.
  static constexpr int team = 1;

  /// A thread calls this once its part of the weights is in shared memory.
  static INGOT_DEVICE void publish() {}

  /// Adds `steps` groups of K. Each has `count` fragments of weights, which start at `offset`.
  template <int steps, int slabs, int count>
  static INGOT_DEVICE void add(SumOf<A> (&acc)[slabs][count][slab::lane_sums],
                               const Vector<u32, 4> (*a)[slab::lane_rows * slabs], int offset) {
    INGOT_UNROLL
    for (int step = 0; step < steps; ++step)
      slab::add_held<A, B>(acc, a[step], offset + step * count * 16 * wave_size);
  }
};

/// `Middle` keeps what it computes, and `Last` is the last GEMM's epilogue. Each GEMM has an MMA like
/// WaveMma.
template <class Config, class FirstMma, class Middle, class LastMma, class Last>
class RowGemm {
 public:
  INGOT_DEVICE RowGemm(const Arguments& args, const RowGemmProblem<Config>& problem)
      : args_(args),
        problem_(problem),
        groups_((problem.middle_channels + group_channels - 1) / group_channels),
        tiles_((problem.m + tile_m - 1) / tile_m),
        n_tile_(problem.n_tiles.remainder(block_id())) {}

  INGOT_DEVICE void run() {
    pdl_launch_dependents();
    copy_to_shared<threads>(0, problem_.first_weights, groups_ * first_group_bytes);
    copy_to_shared<threads>(weights_at(0),
                            static_cast<const char*>(problem_.weights) + n_tile_ * groups_ * group_bytes,
                            groups_ * group_bytes);
    commit_copies();
    int tile = problem_.n_tiles.divide(block_id()) * Config::waves + same_in_wave(shuffle(wave_id(), 0));
    const int stride = problem_.n_tiles.divide(block_count()) * Config::waves;
    Place place = place_of(tile);
    pdl_wait();
    fetch_x(place);
    INGOT_UNROLL
    for (int i = 0; i < ahead; ++i) fetch(inputs_[i], place, i);
    cache_columns();
    wait_for_copies<0>();
    LastMma::publish();
    sync_block();

    INGOT_NO_UNROLL
    for (; tile / LastMma::team * LastMma::team < tiles_; tile += stride) {
      const Place next = place_of(tile + stride);
      run_tile(place, next, tile + stride < tiles_);
      place = next;
    }
  }

 private:
  using X = typename Config::X;
  using Words = Vector<u32, 4>;
  static constexpr int threads = Config::waves * wave_size;
  static constexpr int slabs = Config::slabs;
  static constexpr int tile_m = 16 * slabs;
  /// A thread's.
  static constexpr int rows = slab::lane_rows * slabs;
  static constexpr int ahead = Config::ahead;
  static constexpr int input_groups = Config::input_groups;
  static constexpr int middle_run = 16 / sizeof(typename Config::Middle);
  static_assert(Middle::width == middle_run);
  static constexpr int group_channels = slab::row_lanes * middle_run;
  static constexpr int fragment_bytes = 16 * wave_size;
  static constexpr int first_group_bytes = input_groups * group_channels / slab::columns * fragment_bytes;
  static constexpr int group_bytes = Config::tile_n / slab::columns * fragment_bytes;
  static constexpr int last_run = 8;
  static constexpr int last_groups = Config::tile_n / (slab::row_lanes * last_run);
  static constexpr int pieces = last_run / Last::width;
  static_assert(sizeof(typename Middle::Columns) <= Config::column_bytes * Middle::width &&
                sizeof(typename Last::Columns) <= Config::column_bytes * Last::width);

  using Part = Vector<typename Config::Middle, middle_run>;
  using Inputs = typename Middle::Inputs[rows];
  using LastInputs = typename Last::Inputs[rows][pieces];
  /// A residual that takes few registers is read before the walk.
  static constexpr bool fetches_last_early = sizeof(LastInputs) * last_groups <= 64;

  /// Rows past the end read the last one, and are not stored.
  struct Place {
    int first_row;
    typename Middle::Row starts[rows];
  };

  static INGOT_DEVICE int number_of(const Place& place, int r) {
    return place.first_row + 16 / slab::lane_rows * r;
  }
  INGOT_DEVICE bool has(const Place& place, int r) const { return number_of(place, r) < problem_.m; }
  INGOT_DEVICE int row_of(const Place& place, int r) const {
    return smaller(number_of(place, r), problem_.m - 1);
  }

  INGOT_DEVICE Place place_of(int tile) const {
    Place place;
    const int number = tile >= tiles_ ? tiles_ : problem_.backwards ? tiles_ - 1 - tile : tile;
    place.first_row = number * tile_m + slab::row(0);
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) place.starts[r] = Middle::row(args_, 0, row_of(place, r));
    return place;
  }

  INGOT_DEVICE int weights_at(int group) const { return groups_ * first_group_bytes + group * group_bytes; }
  INGOT_DEVICE typename Last::Columns* last_columns() const {
    return reinterpret_cast<typename Last::Columns*>(shared_memory() + weights_at(groups_));
  }
  INGOT_DEVICE typename Middle::Columns* middle_columns() const {
    return reinterpret_cast<typename Middle::Columns*>(shared_memory() + weights_at(groups_) +
                                                       Config::tile_n * Config::column_bytes);
  }

  /// A load from global memory would wait for all that is being read ahead.
  INGOT_DEVICE void cache_columns() const {
    for (int i = thread_id(); i * middle_run < problem_.middle_channels; i += threads)
      middle_columns()[i] = Middle::columns(args_, i * middle_run);
    for (int i = thread_id(); i * Last::width < Config::tile_n; i += threads) {
      const int column = n_tile_ * Config::tile_n + i * Last::width;
      if (column < problem_.n) last_columns()[i] = Last::columns(args_, column);
    }
  }

  /// The number of the lane's run in a group, counted from the first group's first.
  static INGOT_DEVICE int run_of(int group) { return slab::row_lanes * group + slab::place(); }
  static INGOT_DEVICE int middle_column(int group) { return run_of(group) * middle_run; }
  static INGOT_DEVICE int last_column(int group, int piece) {
    return run_of(group) * last_run + piece * Last::width;
  }

  INGOT_DEVICE void fetch(Inputs& inputs, const Place& place, int group) const {
    if (middle_column(group) >= problem_.middle_channels) return;
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) inputs[r] = Middle::inputs(args_, place.starts[r], middle_column(group));
  }

  INGOT_DEVICE void fetch(LastInputs& inputs, const Place& place, int group) const {
    INGOT_UNROLL
    for (int i = 0; i < rows * pieces; ++i) {
      const int column = n_tile_ * Config::tile_n + last_column(group, i % pieces);
      inputs[i / pieces][i % pieces] = Last::inputs(args_, Last::row(args_, 0, row_of(place, i / pieces)),
                                                    column < problem_.n ? column : 0);
    }
  }

  INGOT_DEVICE void fetch_x(const Place& place) {
    INGOT_UNROLL
    for (int group = 0; group < input_groups; ++group) {
      const int channel = run_of(group) * (16 / sizeof(X));
      INGOT_UNROLL
      for (int r = 0; r < rows; ++r) {
        const X* address = problem_.x + (row_of(place, r) * problem_.x_pitch + channel);
        x_[group][r] = Words{};
        if (channel < problem_.input_channels)
          x_[group][r] = load_vector<4>(reinterpret_cast<const u32*>(address));
      }
    }
  }

  /// Channels and rows past the end are zeros.
  INGOT_DEVICE void make_group(Words (&made)[rows], const Inputs& inputs, const Place& place,
                               int group) const {
    SumOf<X> acc[slabs][group_channels / slab::columns][slab::lane_sums] = {};
    if constexpr (input_groups > 0) FirstMma::template add<input_groups>(acc, x_, group * first_group_bytes);
    const int column = middle_column(group);
    const bool has_columns = column < problem_.middle_channels;
    const typename Middle::Columns columns = middle_columns()[has_columns ? run_of(group) : 0];
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      typename Middle::Result results[middle_run];
      slab::take_results(results, acc[r / slab::lane_rows], r % slab::lane_rows, 0);
      Part part{};
      if (has_columns && has(place, r))
        Middle::store(args_, place.starts[r], column, columns, inputs[r], results, &part);
      made[r] = bit_cast<Words>(part);
    }
  }

  INGOT_DEVICE void run_tile(const Place& place, const Place& next, bool has_next) {
    LastInputs last_inputs[fetches_last_early ? last_groups : 1];
    if constexpr (fetches_last_early) {
      INGOT_UNROLL
      for (int group = 0; group < last_groups; ++group) fetch(last_inputs[group], place, group);
    }
    if (input_groups > 0 && has_next) prefetch_x(next);

    SumOf<typename Config::Middle> acc[slabs][Config::tile_n / slab::columns][slab::lane_sums] = {};
    INGOT_NO_UNROLL
    for (int first = 0; first < groups_; first += ahead) {
      INGOT_UNROLL
      for (int i = 0; i < ahead; ++i) {
        const int group = first + i;
        if (group >= groups_) break;
        Words made[rows];
        make_group(made, inputs_[i], place, group);
        if (group + ahead < groups_) {
          fetch(inputs_[i], place, group + ahead);
        } else if (has_next) {
          fetch(inputs_[i], next, i);
        }
        LastMma::template add<1>(acc, &made, weights_at(group));
      }
    }
    if (has_next) fetch_x(next);

    INGOT_UNROLL
    for (int group = 0; group < last_groups; ++group) {
      LastInputs& inputs = last_inputs[fetches_last_early ? group : 0];
      if constexpr (!fetches_last_early) fetch(inputs, place, group);
      INGOT_UNROLL
      for (int piece = 0; piece < pieces; ++piece) {
        const int column = n_tile_ * Config::tile_n + last_column(group, piece);
        if (column >= problem_.n) continue;
        const typename Last::Columns columns = last_columns()[last_column(group, piece) / Last::width];
        INGOT_UNROLL
        for (int r = 0; r < rows; ++r) {
          typename Last::Result results[Last::width];
          slab::take_results(results, acc[r / slab::lane_rows] + last_run / slab::lane_columns * group,
                             r % slab::lane_rows, piece * Last::width);
          if (has(place, r))
            Last::store(args_, Last::row(args_, 0, row_of(place, r)), column, columns, inputs[r][piece],
                        results);
        }
      }
    }
  }

  /// Registers hold this tile's inputs to its end, so the next one's come only as far as the cache.
  INGOT_DEVICE void prefetch_x(const Place& place) const {
    INGOT_UNROLL
    for (int first = 0; first < input_groups; first += 4) {
      const int channel = (first + lane_id() % 4) * (64 / sizeof(X));
      if (channel >= problem_.input_channels) continue;
      INGOT_UNROLL
      for (int r = 0; r < rows; ++r) prefetch(problem_.x + (row_of(place, r) * problem_.x_pitch + channel));
    }
  }

  const Arguments& args_;
  const RowGemmProblem<Config> problem_;
  const int groups_;
  const int tiles_;
  const int n_tile_;
  Inputs inputs_[ahead] = {};
  Words x_[larger(input_groups, 1)][rows];
};
