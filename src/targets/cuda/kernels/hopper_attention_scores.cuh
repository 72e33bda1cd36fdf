// What Hopper's flash attention does to the scores of one step: the function or the softcap, the biases and
// the mask.
//
// A thread's scores come in pairs of adjacent keys, so loading a matrix of floats from global memory would
// touch eight lines for 128 bytes. One such term is therefore staged: it comes by TMA with the step's keys.
// A mask of bits takes a load or two for each row. With a grid bias, a step is whole rows of the grid, so a
// thread meets the same columns in every step and keeps their biases in registers.
//
// Config gives `staged`, `advance` (the keys from one step to the next), and what
// kernels/matrix/attention_rules.cuh reads.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/matrix/attention_rules.cuh"

enum class Staged { nothing, mask, bias };

/// Some keys that a tile of queries takes together.
struct KeyStep {
  int key;
  bool is_last;
  /// Whether the mask has to be applied.
  bool is_masked;
  /// False if all of them are hidden from this warpgroup.
  bool is_taken = true;
};

/// Score i of a thread is in row i / 2 % 2 of its two, and this many keys after its first.
INGOT_DEVICE constexpr int key_of_score(int i) { return i / 4 * 8 + i % 2; }

/// The staged term of one step, in swizzled panels of 128 bytes for each query.
template <class Config>
struct StagedTerm {
  using Type = Choose<Config::staged == Staged::mask, typename Config::Mask, typename Config::Bias>;
  static constexpr int panel_keys = 128 / sizeof(Type);
  static constexpr int panels = Config::staged == Staged::nothing ? 0 : (Config::keys - 1) / panel_keys + 1;
  static constexpr int panel_bytes = 64 * Config::warpgroups * 128;
  static constexpr int bytes = panels * panel_bytes;

  /// Which tile the latest step had, if it was of the first keys, and how many steps before it had that too.
  int latest[3] = {-1};
  int repeats = 0;

  /// The producer asks this of every step. Short windows often give a block the same tile of a bias again and
  /// again, and then each stage soon holds it already.
  INGOT_DEVICE bool is_needed(const ScoreOperands<Config>& operands, const KeyStep& step, int query, int head,
                              int batch) {
    if constexpr (Config::staged == Staged::nothing) return false;
    const bool is_read = Config::staged == Staged::bias || step.is_masked;
    to_coordinates(operands, head, batch);
    const int own = is_read && step.key == 0 ? query : -1;
    repeats = own >= 0 && own == latest[0] && head == latest[1] && batch == latest[2] ? repeats + 1 : 0;
    latest[0] = own;
    latest[1] = head;
    latest[2] = batch;
    return is_read && repeats < Config::stages;
  }

  /// The map has a size of 1 where the term repeats.
  static INGOT_DEVICE void to_coordinates(const ScoreOperands<Config>& operands, int& head, int& batch) {
    const i64* strides = Config::staged == Staged::mask ? operands.mask.strides : operands.bias.strides;
    if constexpr (Config::staged == Staged::mask) batch = operands.mask_batch(batch);
    if (strides[0] == 0) batch = 0;
    if (strides[1] == 0) head = 0;
  }

  /// The map counts in pairs of bytes.
  static INGOT_DEVICE void load(u32 to, Mbarrier done, const Descriptor& map,
                                const ScoreOperands<Config>& operands, int key, int query, int head,
                                int batch) {
    to_coordinates(operands, head, batch);
    INGOT_UNROLL
    for (int panel = 0; panel < panels; ++panel) {
      tma_load(to + panel * panel_bytes, done, map, key * (sizeof(Type) / 2) + 64 * panel, query, head,
               batch);
    }
  }

  /// For the thread's scores from 8 * `group` on.
  static INGOT_DEVICE void read(u32 from, int group, float (&values)[8]) {
    const u32 lane = lane_id();
    from += 16 * group / panel_keys * panel_bytes + wave_id() * 16 * 128;
    if constexpr (sizeof(Type) == 2) {
      Vector<Type, 8> vector;
      const u32 chunk = 2 * (group % 4) + lane / 16;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(vector.words[0]), "=r"(vector.words[1]), "=r"(vector.words[2]),
                     "=r"(vector.words[3])
                   : "r"(from + lane % 16 * 128 + (chunk ^ lane % 8) * 16));
      decode_vector(vector, values);
    } else {
      INGOT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const u32 chunk = 4 * (group % 2) + pair / 2 * 2 + lane % 4 / 2;
        asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                     : "=f"(values[2 * pair]), "=f"(values[2 * pair + 1])
                     : "r"(from + (pair % 2 * 8 + lane / 4) * 128 + (chunk ^ lane / 4) * 16 + lane % 2 * 8));
      }
    }
  }
};

/// The grid bias of a thread's two queries.
template <class Config>
class GridBias {
  using Type = typename Config::Grid;
  static constexpr int width = larger(Config::grid_columns, 1);
  static constexpr int rows = Config::grid_columns > 0 ? Config::advance / width : 1;
  /// After so many groups of 8 keys a thread's columns come again.
  static constexpr int period = smaller(Config::keys / 8, width / smaller(width & -width, 8));

 public:
  INGOT_DEVICE void begin(const ScoreOperands<Config>& operands, int batch, int head, int r, int query) {
    row_biases_[r] = operands.row_bias.row(batch, head, query);
    const Type* biases = operands.column_bias.row(batch, head, query);
    INGOT_UNROLL
    for (int group = 0; group < period; ++group) {
      const u32 key = 8 * group + lane_id() % 4 * 2;
      if constexpr (Config::grid_width > 1) {
        columns_[r][group] = load_vector<2>(biases + key % width);
      } else {
        columns_[r][group] = {};
        INGOT_UNROLL
        for (int e = 0; e < 2; ++e)
          columns_[r][group].set(e, biases[(key + e) % width * operands.column_bias.strides[4]]);
      }
    }
  }

  INGOT_DEVICE void fetch(const ScoreOperands<Config>& operands, u32 key) {
    INGOT_UNROLL
    for (int i = 0; i < 2 * rows; ++i) {
      const int row = smaller<int>(key / width + i / 2, operands.row_bias.length - 1);
      rows_[i % 2][i / 2] = row_biases_[i % 2][row * operands.row_bias.strides[4]];
    }
  }

  INGOT_DEVICE float added(float score, float scale, int i) const {
    const int r = i / 2 % 2;
    const int first = smaller(key_of_score(i) / width, rows - 1);
    float row_bias = decode(rows_[r][first]);
    INGOT_UNROLL
    for (int row = 1; row < rows; ++row) {
      const int start = row * width - key_of_score(i);
      if (start > 0 && start <= 6 && lane_id() % 4 * 2 >= start) row_bias = decode(rows_[r][row]);
    }
    float pair[2];
    decode_vector(columns_[r][i / 4 % period], pair);
    return fmaf(score, scale, pair[i % 2]) + row_bias;
  }

 private:
  const Type* row_biases_[2];
  Type rows_[2][rows];
  Vector<Type, 2> columns_[2][period];
};

/// For one tile, and a thread's two queries.
template <class Config>
class ScoreChanges {
  using Mask = typename Config::Mask;
  static constexpr int count = Config::keys / 2;
  static constexpr bool has_grid = Config::grid_columns > 0;
  static constexpr bool has_bits = has_mask_bits<Config>;
  static constexpr bool changes_all =
      has_bias<Config> || has_grid || changes_scores<Config> || is_capped<Config>;
  /// Minus infinity needs no scaled score.
  static constexpr bool mask_scales =
      Config::masked && !((has_bits || is_same<Mask, boolean>) && Config::fill == -infinity);

 public:
  /// Whether a row's maximum may be so large that it must not be multiplied before it is subtracted.
  static constexpr bool may_be_huge = has_bias<Config> || changes_scores<Config> || has_grid || mask_scales;

  /// Rows past `queries` repeat the last one.
  INGOT_DEVICE ScoreChanges(const ScoreOperands<Config>& operands, float scale, int batch, int head,
                            int query, int queries)
      : operands_(operands), scale_(scale), batch_(batch), head_(head) {
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int own = queries_[r] = smaller(query + 8 * r, queries - 1);
      if constexpr (Config::masked) mask_rows_[r] = operands.mask.row(operands.mask_batch(batch), head, own);
      if constexpr (Config::biased) bias_rows_[r] = operands.bias.row(batch, head, own);
      if constexpr (has_grid) grid_.begin(operands, batch, head, r, own);
    }
  }

  /// Starts the loads that `apply` will need for this step.
  INGOT_DEVICE void fetch(const KeyStep& step) {
    if constexpr (has_grid) grid_.fetch(operands_, step.key);
    if constexpr (has_bits) {
      if (!step.is_masked) return;
      INGOT_UNROLL
      for (int i = 0; i < 2 * bit_vectors; ++i) {
        bits_[i % 2][i / 2] = operands_.mask.template load<bit_width, Config::mask_width>(
            mask_rows_[i % 2], static_cast<int>(static_cast<u32>(step.key) / 32) + i / 2 * bit_width);
      }
    }
  }

  /// Returns what the scores still have to be multiplied by.
  INGOT_DEVICE float apply(float (&scores)[count], const KeyStep& step, u32 staged) const {
    if constexpr (changes_scores<Config>) {
      INGOT_UNROLL
      for (int i = 0; i < count; ++i)
        scores[i] = operands_.function.changed(batch_, head_, queries_[i / 2 % 2], own_key(step.key),
                                               key_of_score(i), scores[i] * scale_);
    }
    if (Config::masked && step.is_masked) {
      change<Config::masked>(scores, step.key, staged);
      return changes_all || mask_scales ? 1.0F : scale_;
    }
    if constexpr (changes_all) change<false>(scores, step.key, staged);
    return changes_all ? 1.0F : scale_;
  }

 private:
  static constexpr int bit_width = Config::keys % 64 == 0 ? 2 : 1;
  static constexpr int bit_vectors = (Config::keys - 1) / (32 * bit_width) + 1;

  /// The thread's first key in a step.
  static INGOT_DEVICE int own_key(int first_key) { return first_key + lane_id() % 4 * 2; }

  template <Staged which, int width, class T, class Decoded>
  static INGOT_DEVICE void read(const ScoreTerm<T>& term, const T* const (&rows)[2], int key, u32 staged,
                                int group, Decoded (&values)[8]) {
    if constexpr (Config::staged == which) {
      StagedTerm<Config>::read(staged, group, values);
    } else {
      INGOT_UNROLL
      for (int i = 0; i < 8; i += 2) {
        decode_vector(
            term.template load<2, width>(rows[i / 2 % 2], own_key(key) + key_of_score(8 * group + i)),
            values + i);
      }
    }
  }

  INGOT_DEVICE float capped(float score) const {
    if constexpr (is_capped<Config>) {
      constexpr auto cap = static_cast<float>(Config::softcap);
      asm("tanh.approx.f32 %0, %1;" : "=f"(score) : "f"(score * (scale_ * (1 / cap))));
    }
    return score;
  }

  INGOT_DEVICE float factor() const {
    if constexpr (is_capped<Config>) return static_cast<float>(Config::softcap);
    return (changes_all || mask_scales) && !changes_scores<Config> ? scale_ : 1.0F;
  }

  template <bool with_mask>
  INGOT_DEVICE void change(float (&scores)[count], int key, u32 staged) const {
    INGOT_UNROLL
    for (int group = 0; group < count / 8; ++group) {
      float biases[8] = {};
      Choose<has_bits, bool, Value<Mask>> elements[8];
      if constexpr (Config::biased)
        read<Staged::bias, Config::bias_width>(operands_.bias, bias_rows_, key, staged, group, biases);
      if constexpr (with_mask && has_bits) {
        INGOT_UNROLL
        for (int i = 0; i < 8; ++i) {
          const u32 word =
              bits_[i / 2 % 2][group / 2 / bit_width][group / 2 % bit_width] >> lane_id() % 4 * 2;
          elements[i] = (word & 1U << key_of_score(8 * group + i) % 32) != 0;
        }
      } else if constexpr (with_mask) {
        read<Staged::mask, Config::mask_width>(operands_.mask, mask_rows_, key, staged, group, elements);
      }
      INGOT_UNROLL
      for (int i = 0; i < 8; ++i) {
        float& score = scores[8 * group + i];
        if constexpr (computes_bias<Config>)
          biases[i] = operands_.function.bias(batch_, head_, queries_[i / 2 % 2], own_key(key),
                                              key_of_score(8 * group + i));
        if constexpr (has_grid) {
          score = grid_.added(capped(score), factor(), 8 * group + i);
        } else if constexpr (with_mask) {
          score = masked_score<Config>(capped(score) * factor(), biases[i], elements[i]);
        } else {
          score = has_bias<Config> ? fmaf(capped(score), factor(), biases[i]) : capped(score) * factor();
        }
      }
    }
  }

  const ScoreOperands<Config>& operands_;
  float scale_;
  int batch_;
  int head_;
  int queries_[2];
  const Mask* mask_rows_[2];
  const typename Config::Bias* bias_rows_[2];
  Vector<u32, bit_width> bits_[2][bit_vectors];
  GridBias<Config> grid_;
};
