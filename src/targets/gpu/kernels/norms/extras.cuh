// What GEMMs and convolutions do for the norms and rotations around them: the device's side of
// schedule/epilogue_extras.h. A generated Epilogue has a member type for each extra that it needs.
//
// A thread holds vectors of 8 adjacent columns, and four adjacent lanes, a quad, hold a run of 32. Whole
// waves call every function here. All sums are taken in a fixed order.
#pragma once

#include "kernels/loops/rows.cuh"

template <class Epilogue>
constexpr bool has_row_norm = requires { typename Epilogue::RowNorm; };
template <class Epilogue>
constexpr bool has_row_moments = requires { typename Epilogue::RowMoments; };
template <class Epilogue>
constexpr bool has_group_moments = requires { typename Epilogue::GroupMoments; };
template <class Epilogue>
constexpr bool has_heads = requires { typename Epilogue::Heads; };

constexpr int moment_columns = 32;

/// A thread's moments of one row. They are taken about its first value, so no large sums cancel, and a row of
/// equal values has no spread at all.
class RowSums {
 public:
  INGOT_DEVICE void add(const float (&values)[8], bool is_first) {
    if (is_first) pivot_ = values[0];
    INGOT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float distance = values[i] - pivot_;
      sum_ += distance;
      squares_ += distance * distance;
    }
  }

  /// Joins the quad's by Chan's formula, and shares them among the `runs` runs that it has added, which are
  /// at most `most_runs`.
  template <class Moments, int most_runs>
  INGOT_DEVICE void leave(const Arguments& args, long long row, int first_run, int runs, bool exists) const {
    const float share = most_runs == 1 ? 1 : quick_reciprocal(static_cast<float>(runs));
    const float shift = sum_ * share / 8;
    float mean = pivot_ + shift;
    float spread = (squares_ - sum_ * shift) * share;
    INGOT_UNROLL
    for (int mask = 1; mask < 4; mask *= 2) {
      const float other = shuffle_xor(mean, mask);
      spread += shuffle_xor(spread, mask);
      spread += (other - mean) * (other - mean) * static_cast<float>(4 * mask);
      mean = (mean + other) / 2;
    }
    const float both[2] = {mean, spread};
    float* parts = Moments::parts(args) + 2 * (row * Moments::runs(args) + first_run);
    INGOT_UNROLL
    for (int first = 0; first < most_runs; first += 4) {
      const int run = first + lane_id() % 4;
      if (exists && run < runs) store_vector(parts + 2 * run, encode_vector<float, 2>(both));
    }
  }

 private:
  float pivot_ = 0;
  float sum_ = 0;
  float squares_ = 0;
};

/// One lane's share of a row's moments. `team` adjacent lanes have the same row.
template <class Norm, int team>
class RowParts {
 public:
  INGOT_DEVICE void load(const Arguments& args, long long row) {
    const float* parts = Norm::parts(args) + row * (2 * Norm::runs);
    INGOT_UNROLL
    for (int i = 0; i < count; ++i)
      pairs_[i] = load_vector<4>(parts + 4 * smaller(i * team + member(), pairs - 1));
    gain_ = Norm::gain(args);
  }

  /// Gives the row its mean and its scale.
  template <class Row>
  INGOT_DEVICE void join(const Arguments& args, Row& row) const {
    const float pivot = Norm::is_centered ? shuffle(pairs_[0][0], lane_id() - member()) : 0;
    float sum = 0;
    float squares = 0;
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) {
      const float a = pairs_[i][0] - pivot;
      const float b = pairs_[i][2] - pivot;
      const bool counts = (i + 1) * team <= pairs || i * team + member() < pairs;
      sum += counts ? a + b : 0;
      squares += counts ? a * a + b * b + (pairs_[i][1] + pairs_[i][3]) / moment_columns : 0;
    }
    INGOT_UNROLL
    for (int mask = 1; mask < team; mask *= 2) {
      if constexpr (Norm::is_centered) sum += shuffle_xor(sum, mask);
      squares += shuffle_xor(squares, mask);
    }
    const float shift = Norm::is_centered ? sum * (1.0F / Norm::runs) : 0;
    const float variance = squares * (1.0F / Norm::runs) - shift * shift;
    row.mean = pivot + shift;
    // The moments are those of the values before they were rounded. So the spread that rounding adds is put
    // back, which bounds the result as a norm's is. A row of equal values gives zeros.
    const float rounding = row.mean * (is_same<typename Norm::Stored, f16> ? 0x1p-12F : 0x1p-9F) * 0.8F;
    const float noise = variance == 0 ? 0 : rounding * rounding;
    row.scale = reciprocal_root(variance + noise + Norm::epsilon(args)) * (variance == 0 ? 0 : gain_);
  }

 private:
  static constexpr int pairs = Norm::runs / 2;
  static constexpr int count = (pairs + team - 1) / team;

  static INGOT_DEVICE int member() { return lane_id() % team; }

  Vector<float, 4> pairs_[count];
  float gain_;
};

/// For the steps that come later. One thread calls it for each row, or several that agree.
template <class Norm, class Row>
INGOT_DEVICE void store_row_statistics(const Arguments& args, const Row& row) {
  if constexpr (Norm::is_stored) {
    const float both[2] = {row.mean, row.scale};
    store_vector(Norm::statistics(args) + 2 * static_cast<long long>(row.number),
                 encode_vector<float, 2>(both));
  }
}

/// A thread's sums, and sums of squares, of what it has stored in one image's rows: one pair for each run of
/// channels. A wave adds up a few hundred values of 16 bits, so float32 loses far less than their rounding
/// has.
template <class Moments>
class ColumnSums {
 public:
  INGOT_DEVICE void add(const Vector<typename Moments::Stored, 8>& stored) {
    float values[8];
    decode_vector(stored, values);
    INGOT_UNROLL
    for (int i = 0; i < 8; ++i) {
      sums_[0][i / Moments::run] += values[i];
      sums_[1][i / Moments::run] += values[i] * values[i];
    }
  }

  /// Adds up the lanes that are multiples of `gap` apart, which have the same `column`, and fills a slot. It
  /// also clears the one that is `cleared` further on, unless that is 0.
  template <int gap>
  INGOT_DEVICE void leave(const Arguments& args, int image, int slot, int column, bool exists,
                          int cleared = 0) {
    const long long line = static_cast<long long>(image) * Moments::slots(args) + slot;
    exchange<gap, wave_size / 2, runs>(args, line * Moments::runs(args) + column / Moments::run, exists,
                                       cleared);
  }

 private:
  static constexpr int runs = 8 / Moments::run;

  /// While a lane has several runs, it gives half of them away at each step.
  template <int gap, int mask, int count>
  INGOT_DEVICE void exchange(const Arguments& args, long long place, bool stores, int cleared) {
    if constexpr (mask < gap) {
      if (!stores) return;
      INGOT_UNROLL
      for (int i = 0; i < 2 * count; ++i) {
        float* to = Moments::sums(args) + i / count * Moments::to_squares(args) + place + i % count;
        *to = sums_[i / count][i % count];
        if (cleared != 0) to[cleared * Moments::runs(args)] = 0;
      }
    } else {
      constexpr int half = count / 2;
      const bool is_high = (lane_id() & mask) != 0;
      INGOT_UNROLL
      for (int i = 0; i < larger(count, 2); ++i) {
        float* values = sums_[i % 2] + i / 2;
        const float low = values[0];
        const float high = values[half];
        values[0] = (is_high ? high : low) + shuffle_xor(is_high ? low : high, mask);
      }
      exchange<gap, mask / 2, larger(half, 1)>(args, place + (is_high ? half : 0),
                                               stores && (half > 0 || !is_high), cleared);
    }
  }

  float sums_[2][runs] = {};
};

/// Runs generated loops on heads of `size_` results. Each loop also has `first_head`, `heads`, and
/// `give(inputs, own, opposite)`, which fills in the `given` loads that would read the results.
template <class Stored_, int size_, class... Loops>
struct HeadLoops {
  using Stored = Stored_;
  static constexpr int size = size_;
  static constexpr int parts = size / moment_columns;
  /// A thread's part of one head.
  using Head = Vector<Stored, 8>[parts];

  /// Takes `count` heads from `column` on, in each of a quad's rows. A row that does not exist has a number
  /// that does. A head that no loop covers is stored as it is. So many `registers` are free.
  template <class Heads, int registers, int most, int rows, class Index>
  static INGOT_DEVICE void run(const Arguments& args, int column, int count, const Index (&numbers)[rows],
                               const bool (&exists)[rows], const Head (&heads)[most][rows]) {
    (run_loop<Loops, registers>(args, column / size, count, numbers, exists, heads), ...);
    INGOT_UNROLL
    for (int h = 0; h < most; ++h) {
      if (h >= count || (covers<Loops>(column / size + h) || ...)) continue;
      INGOT_UNROLL
      for (int i = 0; i < rows * parts; ++i) {
        Stored* to = Heads::results(args) + numbers[i / parts] * Heads::columns(args) + column + h * size;
        if (exists[i / parts]) store_vector(to + 8 * chunk(i % parts), heads[h][i / parts][i % parts]);
      }
    }
  }

 private:
  static INGOT_DEVICE int chunk(int part) { return 4 * part + lane_id() % 4; }

  template <class Loop>
  static INGOT_DEVICE bool covers(int head) {
    return static_cast<unsigned>(head - Loop::first_head) < Loop::heads;
  }

  template <class Loop>
  static INGOT_DEVICE typename Loop::Row place_of(const Arguments& args, typename Loop::Index row, int head) {
    return Loop::row(args, row * Loop::heads + smaller(larger(head - Loop::first_head, 0), Loop::heads - 1));
  }

  template <class Loop>
  static INGOT_DEVICE typename Loop::Inputs tables(const Arguments& args, const typename Loop::Row& place,
                                                   int part) {
    typename Loop::Inputs inputs;
    Loop::load_constants(args, place, chunk(part), inputs);
    Loop::load(args, place, chunk(part), inputs);
    return inputs;
  }

  template <class Loop>
  static INGOT_DEVICE typename Loop::Inputs with_head(typename Loop::Inputs inputs, const Head& head,
                                                      int part) {
    Loop::give(inputs, head[part], head[(part + parts / 2) % parts]);
    return inputs;
  }

  /// RoPE's tables may be four times the size of a head, so each part of them is loaded once for all the
  /// heads.
  template <class Loop, int registers, int most, int rows, class Index>
  static INGOT_DEVICE void run_loop(const Arguments& args, int first, int count, const Index (&numbers)[rows],
                                    const bool (&exists)[rows], const Head (&heads)[most][rows]) {
    if (first + count <= Loop::first_head || first >= Loop::first_head + Loop::heads) return;
    constexpr int each = larger(static_cast<int>(sizeof(typename Loop::Inputs)) / 4 - 4 * Loop::given, 1);
    constexpr int ahead = larger(smaller(registers / each, rows * parts), 1);
    const auto fetch = [&](int i) {
      return tables<Loop>(args, place_of<Loop>(args, numbers[i / parts], 0), i % parts);
    };
    typename Loop::Inputs fetched[ahead];
    INGOT_UNROLL
    for (int i = 0; i < ahead; ++i) fetched[i] = fetch(i);
    INGOT_UNROLL
    for (int r = 0; r < rows; ++r) {
      typename Loop::Row places[most];
      typename Loop::Totals totals[most];
      INGOT_UNROLL
      for (int h = 0; h < most; ++h) {
        places[h] = place_of<Loop>(args, numbers[r], first + h);
        reduce<Loop, 0>(args, places[h], heads[h][r], totals[h]);
      }
      INGOT_UNROLL
      for (int part = 0; part < parts; ++part) {
        const int i = r * parts + part;
        INGOT_UNROLL
        for (int h = 0; h < most; ++h) {
          if (exists[r] && h < count && covers<Loop>(first + h))
            Loop::store(args, places[h], chunk(part), with_head<Loop>(fetched[i % ahead], heads[h][r], part),
                        totals[h]);
        }
        if (i + ahead < rows * parts) fetched[i % ahead] = fetch(i + ahead);
      }
    }
  }

  template <class Loop, int pass>
  static INGOT_DEVICE void reduce(const Arguments& args, const typename Loop::Row& place, const Head& head,
                                  typename Loop::Totals& totals) {
    if constexpr (pass < Loop::passes) {
      Loop::template each_total<pass>(totals, [](auto& total, int) { total.clear(); });
      INGOT_UNROLL
      for (int part = 0; part < parts; ++part) {
        Loop::template accumulate<pass>(args, place, chunk(part),
                                        with_head<Loop>(tables<Loop>(args, place, part), head, part), totals);
      }
      Loop::template each_total<pass>(totals, [](auto& total, int) {
        total.add(0, shuffle_xor(total.values[0], 1));
        total.add(0, shuffle_xor(total.values[0], 2));
      });
      reduce<Loop, pass + 1>(args, place, head, totals);
    }
  }
};
