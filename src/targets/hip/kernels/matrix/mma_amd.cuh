// The wave-level MMA on AMD's matrix cores: MFMA on CDNA, and WMMA on RDNA. kernels/matrix/mma_simt.cuh
// describes the interface.
//
// The instructions are given their operands swapped, and so compute the transposed product. That gives a lane
// adjacent columns of one row, which are stored as vectors, and are already fragment A of attention's second
// GEMM.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"
#include "kernels/matrix/shared_tile.cuh"

namespace amd {

INGOT_DEVICE int group() { return static_cast<unsigned>(lane_id()) / 16; }
INGOT_DEVICE int member() { return static_cast<unsigned>(lane_id()) % 16; }

/// Stops the compiler from moving loads up past this point, each into registers of its own.
INGOT_DEVICE void keep_order() {
#if defined(__HIP__)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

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

/// `extent` positions of a tile, over one step of K. A lane's elements lie along K in pieces of `piece`,
/// interleaved by group.
template <class Tile, int extent, int piece, bool is_left>
struct Fragment {
  using T = typename Tile::Type;
  static constexpr int count = extent / 16;
  static constexpr int elements = sizeof(Operand) / sizeof(T);
  static constexpr int per_word = 4 / sizeof(T);
  /// Where memory runs along the positions, a lane takes this many adjacent ones, for as many instructions.
  static constexpr int spread = Tile::k_major ? 1 : count % 4 == 0 ? 4 : count % 2 == 0 ? 2 : 1;

  Operand operands[count];

  /// Of one of the 16 places of operand `i`.
  static INGOT_DEVICE constexpr int position(int i, int place) {
    return (i / spread * 16 + place) * spread + i % spread;
  }
  static INGOT_DEVICE constexpr int k_of(int element) {
    return groups_repeat ? element : element / piece * piece * groups + element % piece;
  }

  static INGOT_DEVICE int start(int first, int k) {
    const unsigned lane = member();
    const int place = groups_repeat && !is_left ? column_of(lane % groups, lane / groups) : lane;
    return Tile::offset(first + position(0, place), groups_repeat ? k : k + group() * piece);
  }

  INGOT_DEVICE void load(int tile, int start, int k) {
    INGOT_UNROLL
    for (int i = 0; i < count; i += spread) load_some(i, tile, start, k);
  }

  /// The `spread` operands from `i`.
  INGOT_DEVICE void load_some(int i, int tile, int start, int k) {
    INGOT_UNROLL
    for (int element = 0; element < elements; element += Tile::k_major ? piece : per_word) {
      const auto address = [&](int next) {
        return Tile::at(tile, start, Tile::offset(position(i, 0), k + k_of(element + next)));
      };
      if constexpr (Tile::k_major) {
        const auto vector = load_vector<piece>(address(0));
        INGOT_UNROLL
        for (int word = 0; word < piece / per_word; ++word)
          set(i, element / per_word + word, vector.words[word]);
      } else {
        Registers<Unsigned<sizeof(T)>, per_word> words[spread];
        INGOT_UNROLL
        for (int next = 0; next < per_word; ++next) {
          const auto line =
              bit_cast<Registers<Unsigned<sizeof(T)>, spread>>(load_vector<spread>(address(next)));
          INGOT_UNROLL
          for (int j = 0; j < spread; ++j) words[j][next] = line[j];
        }
        INGOT_UNROLL
        for (int j = 0; j < spread; ++j) set(i + j, element / per_word, bit_cast<unsigned>(words[j]));
      }
    }
  }

  INGOT_DEVICE void set(int i, int word, unsigned bits) {
    operands[i].words[word] = is_lowered<T> ? bits ^ 0x80808080U : bits;
  }
};

}  // namespace amd

template <class TileA, class TileB, int tile_m, int tile_n>
struct AmdMma {
  using A = typename TileA::Type;
  using B = typename TileB::Type;
  using Accumulator = Choose<is_same<Value<A>, float>, float, int>;
  static constexpr bool chains = sizeof(A) == 2;
  /// Attention's values are read in the order in which `as_fragment_a` has their weights.
  static constexpr int piece = chains && !TileB::k_major ? amd::lane_accumulators : 16 / sizeof(A);
  using FragmentA = amd::Fragment<TileA, tile_m, piece, true>;
  using FragmentB = amd::Fragment<TileB, tile_n, piece, false>;
  static constexpr int step = FragmentA::elements * (amd::groups_repeat ? 1 : amd::groups);
  static constexpr int run = 4;
  static constexpr int lane_rows = FragmentA::count;
  static constexpr int lane_columns = FragmentB::count * amd::lane_accumulators;
  static_assert(tile_m % 16 == 0 && tile_n % 16 == 0);

  Accumulator acc[FragmentA::count][FragmentB::count][amd::lane_accumulators] = {};
  /// What makes up for lowered operands: the totals of the other one, and how much of K has been added.
  int row_totals[FragmentA::count][amd::lane_accumulators] = {};
  int column_totals[FragmentB::count][amd::lane_accumulators] = {};
  unsigned k_added = 0;

  static INGOT_DEVICE constexpr int operand_of(int j) {
    return j / (amd::lane_accumulators * FragmentB::spread) * FragmentB::spread + j % FragmentB::spread;
  }
  static INGOT_DEVICE constexpr int accumulator_of(int j) {
    return j / FragmentB::spread % amd::lane_accumulators;
  }

  INGOT_DEVICE decltype(auto) at(int i, int j) {
    if constexpr (amd::is_lowered<A> || amd::is_lowered<B>) {
      const unsigned missing =
          128 * k_added + row_totals[i][0] + column_totals[operand_of(j)][accumulator_of(j)];
      return static_cast<int>(acc[i][operand_of(j)][accumulator_of(j)] + 128 * missing);
    } else {
      return acc[i][operand_of(j)][accumulator_of(j)];
    }
  }
  static INGOT_DEVICE int row(int i) { return FragmentA::position(i, amd::member()); }
  static INGOT_DEVICE int column(int j) {
    return FragmentB::position(operand_of(j), amd::column_of(amd::group(), accumulator_of(j)));
  }

  INGOT_DEVICE void add(const FragmentA& left, const FragmentB& right) {
    constexpr amd::Operand ones = {{0x01010101, 0x01010101, 0x01010101, 0x01010101}};
    INGOT_UNROLL
    for (int i = 0; i < FragmentA::count; ++i) {
      INGOT_UNROLL
      for (int j = 0; j < FragmentB::count; ++j) {
        amd::multiply<amd::Multiplied<B>, amd::Multiplied<A>>(acc[i][j], right.operands[j], left.operands[i]);
      }
      if constexpr (amd::is_lowered<B>) amd::multiply<i8, i8>(row_totals[i], ones, left.operands[i]);
    }
    if constexpr (amd::is_lowered<A>) {
      INGOT_UNROLL
      for (int j = 0; j < FragmentB::count; ++j)
        amd::multiply<i8, i8>(column_totals[j], right.operands[j], ones);
      if constexpr (amd::is_lowered<B>) k_added += step;
    }
  }

  /// `add` that loads fragment B a little at a time, where all of it would take too many registers.
  INGOT_DEVICE void add_from_tile(const FragmentA& left, int tile, int k)
    requires(amd::groups_repeat && chains)
  {
    constexpr int at_once = FragmentB::spread == 1 && FragmentB::count % 2 == 0 ? 2 : FragmentB::spread;
    FragmentB right;
    INGOT_UNROLL
    for (int j = 0; j < FragmentB::count; ++j) {
      if (j % FragmentB::spread == 0) right.load_some(j, tile, FragmentB::start(0, 0), k);
      INGOT_UNROLL
      for (int i = 0; i < FragmentA::count; ++i)
        amd::multiply<B, A>(acc[i][j], right.operands[j], left.operands[i]);
      if ((j + 1) % at_once == 0) amd::keep_order();
    }
  }

  template <class Join>
  static INGOT_DEVICE float across_row(float value, Join join) {
    INGOT_UNROLL
    for (int mask = 16; mask < wave_size; mask *= 2) value = join(value, shuffle_xor(value, mask));
    return value;
  }

  /// The accumulators of the columns from `k`, in 16 bits, as fragment A of another GEMM with these rows.
  template <class Fragment>
  INGOT_DEVICE Fragment as_fragment_a(int k) const {
    static_assert(FragmentB::spread == 1);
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
