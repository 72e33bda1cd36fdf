// One wave's part of a product, on TensorCores::mfma or wmma. kernels/matrix/unit_fma.cuh describes the
// interface.
//
// The instructions compute the transposed product, which gives a lane adjacent columns of one row: those are
// stored as vectors, and are already the left operand of attention's second product.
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

/// A lane's sums are runs of this many of an instruction's 16 columns, and the groups take turns.
constexpr int column_run = groups_repeat ? 4 : lane_sums;

INGOT_DEVICE constexpr int column_of(unsigned group, unsigned sum) {
  return (sum / column_run * groups + group) * column_run + sum % column_run;
}

/// Where the instructions take only signed bytes, unsigned ones are lowered by 128.
template <class T>
constexpr bool is_lowered = is_same<T, u8> && !takes_unsigned_bytes;
template <class T>
using Multiplied = Choose<is_lowered<T>, i8, T>;

/// `extent` positions of a tile, over one step of depth. A lane's elements lie along the depth in pieces of
/// `piece`, on which the groups take turns.
template <class Tile, int extent, int piece, bool is_left>
struct Fragment {
  using T = typename Tile::Type;
  static constexpr int count = extent / 16;
  static constexpr int elements = sizeof(Operand) / sizeof(T);
  static constexpr int per_word = 4 / sizeof(T);
  /// Where memory runs along the positions, a lane takes this many adjacent ones, for as many instructions.
  static constexpr int spread = Tile::depth_fastest ? 1 : count % 4 == 0 ? 4 : count % 2 == 0 ? 2 : 1;

  Operand operands[count];

  /// Of one of the 16 places of operand `i`.
  static INGOT_DEVICE constexpr int position(int i, int place) {
    return (i / spread * 16 + place) * spread + i % spread;
  }
  static INGOT_DEVICE constexpr int depth_of(int element) {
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
    for (int element = 0; element < elements; element += Tile::depth_fastest ? piece : per_word) {
      const auto address = [&](int next) {
        return Tile::at(tile, start, Tile::offset(position(i, 0), k + depth_of(element + next)));
      };
      if constexpr (Tile::depth_fastest) {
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

template <class TileA, class TileB, int rows, int columns>
struct AmdUnit {
  using A = typename TileA::Type;
  using B = typename TileB::Type;
  using Sum = Choose<is_same<Value<A>, float>, float, int>;
  static constexpr bool chains = sizeof(A) == 2;
  /// Attention's values are read in the order in which `as_left` has their weights.
  static constexpr int piece = chains && !TileB::depth_fastest ? amd::lane_sums : 16 / sizeof(A);
  using Left = amd::Fragment<TileA, rows, piece, true>;
  using Right = amd::Fragment<TileB, columns, piece, false>;
  static constexpr int step = Left::elements * (amd::groups_repeat ? 1 : amd::groups);
  static constexpr int run = 4;
  static constexpr int lane_rows = Left::count;
  static constexpr int lane_columns = Right::count * amd::lane_sums;
  static_assert(rows % 16 == 0 && columns % 16 == 0);

  Sum sums[Left::count][Right::count][amd::lane_sums] = {};
  /// What makes up for lowered operands: the totals of the other one, and the depth so far.
  int row_totals[Left::count][amd::lane_sums] = {};
  int column_totals[Right::count][amd::lane_sums] = {};
  unsigned depth = 0;

  static INGOT_DEVICE constexpr int operand_of(int j) {
    return j / (amd::lane_sums * Right::spread) * Right::spread + j % Right::spread;
  }
  static INGOT_DEVICE constexpr int sum_of(int j) { return j / Right::spread % amd::lane_sums; }

  INGOT_DEVICE decltype(auto) at(int i, int j) {
    if constexpr (amd::is_lowered<A> || amd::is_lowered<B>) {
      const unsigned missing = 128 * depth + row_totals[i][0] + column_totals[operand_of(j)][sum_of(j)];
      return static_cast<int>(sums[i][operand_of(j)][sum_of(j)] + 128 * missing);
    } else {
      return sums[i][operand_of(j)][sum_of(j)];
    }
  }
  static INGOT_DEVICE int row(int i) { return Left::position(i, amd::member()); }
  static INGOT_DEVICE int column(int j) {
    return Right::position(operand_of(j), amd::column_of(amd::group(), sum_of(j)));
  }

  INGOT_DEVICE void add(const Left& left, const Right& right) {
    constexpr amd::Operand ones = {{0x01010101, 0x01010101, 0x01010101, 0x01010101}};
    INGOT_UNROLL
    for (int i = 0; i < Left::count; ++i) {
      INGOT_UNROLL
      for (int j = 0; j < Right::count; ++j) {
        amd::multiply<amd::Multiplied<B>, amd::Multiplied<A>>(sums[i][j], right.operands[j],
                                                              left.operands[i]);
      }
      if constexpr (amd::is_lowered<B>) amd::multiply<i8, i8>(row_totals[i], ones, left.operands[i]);
    }
    if constexpr (amd::is_lowered<A>) {
      INGOT_UNROLL
      for (int j = 0; j < Right::count; ++j) amd::multiply<i8, i8>(column_totals[j], right.operands[j], ones);
      if constexpr (amd::is_lowered<B>) depth += step;
    }
  }

  /// `add` that loads the right operand a little at a time, where all of it would take too many registers.
  INGOT_DEVICE void add_from_tile(const Left& left, int tile, int k)
    requires(amd::groups_repeat && chains)
  {
    constexpr int at_once = Right::spread == 1 && Right::count % 2 == 0 ? 2 : Right::spread;
    Right right;
    INGOT_UNROLL
    for (int j = 0; j < Right::count; ++j) {
      if (j % Right::spread == 0) right.load_some(j, tile, Right::start(0, 0), k);
      INGOT_UNROLL
      for (int i = 0; i < Left::count; ++i)
        amd::multiply<B, A>(sums[i][j], right.operands[j], left.operands[i]);
      if ((j + 1) % at_once == 0) amd::keep_order();
    }
  }

  template <class Join>
  static INGOT_DEVICE float across_row(float value, Join join) {
    INGOT_UNROLL
    for (int mask = 16; mask < wave_size; mask *= 2) value = join(value, shuffle_xor(value, mask));
    return value;
  }

  /// The sums of the columns from `k`, in 16 bits, as the left operand of another product with these rows.
  template <class Fragment>
  INGOT_DEVICE Fragment as_left(int k) const {
    static_assert(Right::spread == 1);
    Fragment fragment;
    INGOT_UNROLL
    for (int i = 0; i < Left::count; ++i) {
      INGOT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Sum* two = sums[i][k / 16 + 2 * pair / amd::lane_sums] + 2 * pair % amd::lane_sums;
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
