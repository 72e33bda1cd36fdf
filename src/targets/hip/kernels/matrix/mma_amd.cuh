// The wave-level MMA on AMD's matrix cores: MFMA on CDNA, and WMMA on RDNA. kernels/matrix/mma_simt.cuh
// describes the interface.
//
// The instructions are given their operands swapped, and so compute the transposed product. That gives a lane
// adjacent columns of one row, which are stored as vectors, and are already fragment A of attention's second
// GEMM.
#pragma once

#include "kernels/matrix/amd_mainloop.cuh"
#include "kernels/matrix/ping_pong.cuh"
#include "kernels/matrix/transposed_tile.cuh"

namespace amd {

/// A lane's accumulators are runs of this many of an instruction's 16 columns, interleaved by group.
constexpr int column_run = groups_repeat ? 4 : lane_accumulators;

INGOT_DEVICE constexpr int column_of(unsigned group, unsigned accumulator) {
  return (accumulator / column_run * groups + group) * column_run + accumulator % column_run;
}

/// Where the instructions take only signed bytes, unsigned ones are lowered by 128.
template <class T>
constexpr bool is_lowered = is_same<T, u8> && !takes_unsigned_bytes;
template <class T>
using Multiplied = Choose<is_lowered<T>, i8, T>;

/// `extent` positions of a tile, over one step of K. A lane's elements lie along K in pieces of 16 bytes,
/// interleaved by group.
template <class Tile, int extent, bool is_left>
struct Fragment {
  using T = typename Tile::Type;
  static constexpr int tile_bytes = Tile::bytes;
  static constexpr int count = extent / 16;
  static constexpr int piece = 16 / sizeof(T);
  static constexpr int pieces = sizeof(OperandOf<T>) / 16;
  /// How much of K the wave takes with each of a lane's pieces.
  static constexpr int piece_pitch = groups_repeat ? piece : groups * piece;

  OperandOf<T> operands[count];

  /// With one operand, half 1 is empty.
  static INGOT_DEVICE constexpr int half_of(int i) { return 2 * i / count; }

  static INGOT_DEVICE int start(int first, int k) {
    const unsigned lane = member();
    if constexpr (is_read_transposed<Tile>)
      return Tile::offset(first + lane % 4 * 4, k + group() * Tile::group_pitch + lane / 4);
    const int place = groups_repeat && !is_left ? column_of(lane % groups, lane / groups) : lane;
    return Tile::offset(first + place, groups_repeat ? k : k + group() * piece);
  }

  INGOT_DEVICE void load(int tile, int start, int k) {
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) load_one(i, tile, start, k);
  }

  INGOT_DEVICE void load_half(int half, int tile, int start, int k) {
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      if (half_of(i) == half) load_one(i, tile, start, k);
    }
  }

  INGOT_DEVICE void load_one(int i, int tile, int start, int k) {
    if constexpr (is_read_transposed<Tile>) {
      INGOT_UNROLL
      for (int part = 0; part < 2; ++part) {
        const auto words =
            read_transposed(Tile::at(tile, start, Tile::offset(16 * i, k + part * Tile::read_pitch)));
        set(i, 2 * part, words[0]);
        set(i, 2 * part + 1, words[1]);
      }
    } else {
      INGOT_UNROLL
      for (int part = 0; part < pieces; ++part) {
        const auto words = *reinterpret_cast<const Loaded<16>*>(
            Tile::at(tile, start, Tile::offset(16 * i, k + part * piece_pitch)));
        INGOT_UNROLL
        for (int word = 0; word < 4; ++word) set(i, 4 * part + word, words[word]);
      }
    }
  }

  INGOT_DEVICE void set(int i, int word, unsigned bits) {
    operands[i].words[word] = is_lowered<T> ? bits ^ 0x80808080U : bits;
  }
};

}  // namespace amd

/// Unless `across` is plain, its tiles are DirectTiles, and that is how it reads those that run along M or N.
template <class TileA, class TileB, int tile_m, int tile_n, amd::Reads across = amd::Reads::plain>
struct AmdMma {
  using A = typename TileA::Type;
  using B = typename TileB::Type;
  using Accumulator = Choose<is_same<Value<A>, float>, float, int>;
  static constexpr bool chains = sizeof(A) == 2;
  static constexpr bool is_direct = across != amd::Reads::plain;
  template <class Tile, bool chained = false>
  using Stored =
      Choose<is_direct, amd::DirectTile<Tile, Tile::k_major ? amd::Reads::plain : across>,
             Choose<Tile::k_major, Tile,
                    amd::TransposedTile<typename Tile::Type, Tile::extent, Tile::k_extent, chained>>>;
  /// For attention's tiles: values as `Stored` gives them, and keys as a SharedTile with a line for each.
  template <class Tile, bool of_values, int threads>
  using DirectLoader =
      amd::DirectLines<Choose<of_values, Tile, amd::DirectTile<Tile, amd::Reads::plain>>, threads>;
  using FragmentA = amd::Fragment<Stored<TileA>, tile_m, true>;
  using FragmentB = amd::Fragment<Stored<TileB>, tile_n, false>;
  static constexpr int step = FragmentA::pieces * FragmentA::piece_pitch;
  static constexpr int run = 4;
  static constexpr int lane_rows = FragmentA::count;
  static constexpr int lane_columns = FragmentB::count * amd::lane_accumulators;
  static_assert(tile_m % 16 == 0 && tile_n % 16 == 0);

  Accumulator acc[FragmentA::count][FragmentB::count][amd::lane_accumulators] = {};
  /// What makes up for lowered operands: the totals of the other one, and how much of K has been added.
  int row_totals[FragmentA::count][amd::lane_accumulators] = {};
  int column_totals[FragmentB::count][amd::lane_accumulators] = {};
  unsigned k_added = 0;

  static INGOT_DEVICE constexpr int operand_of(int j) { return j / amd::lane_accumulators; }
  static INGOT_DEVICE constexpr int accumulator_of(int j) { return j % amd::lane_accumulators; }

  INGOT_DEVICE decltype(auto) at(int i, int j) {
    if constexpr (amd::is_lowered<A> || amd::is_lowered<B>) {
      const unsigned missing =
          128 * k_added + row_totals[i][0] + column_totals[operand_of(j)][accumulator_of(j)];
      return static_cast<int>(acc[i][operand_of(j)][accumulator_of(j)] + 128 * missing);
    } else {
      return acc[i][operand_of(j)][accumulator_of(j)];
    }
  }
  static INGOT_DEVICE int row(int i) { return 16 * i + amd::member(); }
  static INGOT_DEVICE int column(int j) {
    return 16 * operand_of(j) + amd::column_of(amd::group(), accumulator_of(j));
  }

  INGOT_DEVICE void add(const FragmentA& left, const FragmentB& right) {
    INGOT_UNROLL
    for (int quadrant = 0; quadrant < 4; ++quadrant) add_quadrant(left, right, quadrant / 2, quadrant % 2);
  }

  /// The part of `add` that needs one half of each fragment.
  INGOT_DEVICE void add_quadrant(const FragmentA& left, const FragmentB& right, int left_half,
                                 int right_half) {
    constexpr amd::OperandOf<i8> ones = {{0x01010101, 0x01010101, 0x01010101, 0x01010101}};
    INGOT_UNROLL
    for (int n = 0; n < FragmentA::count * FragmentB::count; ++n) {
      const int i = n / FragmentB::count;
      const int j = n % FragmentB::count;
      if (FragmentA::half_of(i) != left_half || FragmentB::half_of(j) != right_half) continue;
      amd::multiply<amd::Multiplied<B>, amd::Multiplied<A>>(acc[i][j], right.operands[j], left.operands[i]);
      if constexpr (amd::is_lowered<B>) {
        if (j == 0) amd::multiply<i8, i8>(row_totals[i], ones, left.operands[i]);
      }
      if constexpr (amd::is_lowered<A>) {
        if (i == 0) amd::multiply<i8, i8>(column_totals[j], right.operands[j], ones);
      }
      if (amd::is_lowered<A> && amd::is_lowered<B> && n == 0) k_added += step;
    }
  }
  static constexpr int quadrant_instructions = (FragmentA::count * FragmentB::count + 3) / 4;

  template <int stages, int steps, bool in_ping_pong, class LoaderA, class LoaderB>
  INGOT_DEVICE void mainloop(LoaderA& a, LoaderB& b, int start_a, int start_b, int k_tiles) {
    if constexpr (in_ping_pong) {
      amd::ping_pong<stages, steps>(*this, a, b, start_a, start_b, k_tiles);
    } else {
      static_assert(!is_direct);
      amd::mainloop<stages, steps>(*this, a, b, start_a, start_b, k_tiles);
    }
  }
  static constexpr bool has_mainloop = true;

  /// `add` that loads fragment B a little at a time, where all of it would take too many registers.
  INGOT_DEVICE void add_from_tile(const FragmentA& left, int tile, int k)
    requires(amd::groups_repeat && chains)
  {
    FragmentB right;
    INGOT_UNROLL
    for (int j = 0; j < FragmentB::count; ++j) {
      right.load_one(j, tile, FragmentB::start(0, 0), k);
      INGOT_UNROLL
      for (int i = 0; i < FragmentA::count; ++i)
        amd::multiply<B, A>(acc[i][j], right.operands[j], left.operands[i]);
      if (j % 2 == 1 || j + 1 == FragmentB::count) amd::keep_order();
    }
  }

  template <class Join>
  static INGOT_DEVICE float across_row(float value, Join join) {
    return amd::across_groups(value, join);
  }

  /// The accumulators of the columns from `k`, in 16 bits, as fragment A of another GEMM with these rows.
  template <class Fragment>
  INGOT_DEVICE Fragment as_fragment_a(int k) const {
    Fragment fragment;
    INGOT_UNROLL
    for (int i = 0; i < FragmentA::count; ++i) {
      INGOT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Accumulator* two =
            acc[i][k / 16 + 2 * pair / amd::lane_accumulators] + 2 * pair % amd::lane_accumulators;
        const unsigned own = encode_vector<A, 2>(two).words[0];
        if constexpr (amd::groups_repeat) {
          const unsigned other = shuffle_word_xor(own, 16);
          fragment.set(i, amd::column_of(0, 2 * pair) / 2, amd::group() == 0 ? own : other);
          fragment.set(i, amd::column_of(1, 2 * pair) / 2, amd::group() == 0 ? other : own);
        } else {
          fragment.set(i, pair, own);
        }
      }
    }
    return fragment;
  }
};
