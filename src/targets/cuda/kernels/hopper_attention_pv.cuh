// The second GEMM of Hopper's flash attention, O += P V, over one step of keys after another. P, the
// softmax's weights, goes to wgmma from registers, so it never touches shared memory. A thread holds two
// rows; its accumulator i is in row i / 2 % 2 of them.
#pragma once

#include "kernels/functions.cuh"
#include "kernels/hopper.cuh"

/// For 16-bit floats. The values lie as they do in memory, in panels of `value_row_bytes`.
template <class Config, class Wgmma>
class PvGemm16 {
  using Element = typename Config::Element;
  static constexpr int row_bytes = Config::value_row_bytes;
  static constexpr int panels = (2 * Config::v_dim - 1) / row_bytes + 1;
  static constexpr int panel_bytes = Config::keys * row_bytes;
  static constexpr int count = Config::v_dim / 2;

 public:
  /// Strides are for batch, head and query.
  struct Output {
    Element* first;
    long long strides[3];
  };

  static constexpr int stage_bytes = panels * panel_bytes;
  /// The logarithm to base 2 of the weight of a row's pivot.
  static constexpr float weight_exponent = 0;
  /// Whether a weight may be far above that.
  static constexpr bool has_headroom = true;
  static constexpr bool sums_rows = false;

  static INGOT_DEVICE void prepare(int /*offset*/) {}

  static INGOT_DEVICE void load(u32 to, Mbarrier done, const Descriptor& map, int column, int key, int head,
                                int batch) {
    done.arrive_expecting(stage_bytes);
    INGOT_UNROLL
    for (int panel = 0; panel < panels; ++panel)
      tma_load(to + panel * panel_bytes, done, map, column + row_bytes / 2 * panel, key, head, batch);
  }

  INGOT_DEVICE void take_weights(const float (&weights)[Config::keys / 2]) {
    INGOT_UNROLL
    for (int i = 0; i < Config::keys / 4; ++i) weights_[i] = pack(weights[2 * i], weights[2 * i + 1]);
  }

  INGOT_DEVICE void rescale(const float (&factors)[2]) {
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) acc_[i] *= factors[i / 2 % 2];
  }

  INGOT_DEVICE void start(u32 stage) {
    const u64 values = wgmma_descriptor<row_bytes>(stage, panel_bytes);
    pin(acc_);
    pin(weights_);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < Config::keys / 16; ++i)
      Wgmma::run(acc_, weights_ + 4 * i, values + i * row_bytes, true);
    wgmma_commit();
  }

  INGOT_DEVICE void finish() { pin(acc_); }

  /// Every lane calls this for its row `r`, which is stored only if it `exists`.
  template <class Problem, class Divide>
  INGOT_DEVICE void store(const Problem& problem, int batch, int head, int query, int first_column, int r,
                          Divide divided, bool exists) const {
    const Output& output = problem.output;
    Element* row =
        output.first + batch * output.strides[0] + head * output.strides[1] + query * output.strides[2];
    INGOT_UNROLL
    for (int group = 0; group < (count + 15) / 16; ++group) {
      Vector<Element, 8> vector;
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int first = 16 * group + 4 * i + 2 * r;
        vector.words[i] =
            first < count ? pack(divided(acc_[first % count]), divided(acc_[first % count + 1])) : 0;
      }
      transpose_in_quad(vector.words);
      const int column = 32 * group + lane_id() % 4 * 8;
      if (exists && column < Config::v_dim && first_column + column < problem.value_dim)
        store_vector(row + first_column + column, vector);
    }
  }

 private:
  static INGOT_DEVICE u32 pack(float low, float high) {
    return is_same<Element, f16> ? pack_halves(low, high) : pack_bfloats(low, high);
  }

  /// Transposes words among the four lanes that share a row, so that each holds 8 adjacent columns.
  static INGOT_DEVICE void transpose_in_quad(u32 (&words)[4]) {
    INGOT_UNROLL
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool is_upper = (lane_id() & bit) != 0;
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        if ((i & bit) != 0) continue;
        const u32 received = shuffle_xor(is_upper ? words[i] : words[i + bit], bit);
        words[i] = is_upper ? received : words[i];
        words[i + bit] = is_upper ? words[i + bit] : received;
      }
    }
  }

  float acc_[count] = {};
  u32 weights_[Config::keys / 4];
};

/// For fp8, in steps of 128 keys, with the values as kernels/hopper_values.cuh leaves them.
///
/// The tensor cores keep 13 bits of an fp8 accumulator, which would lose a twentieth of a long row of equal
/// weights. So they accumulate one step, and the steps are added in float32. Eight further columns of ones
/// give the row sums of the weights as they were rounded.
template <class Config, class Wgmma, class Epilogue>
class PvGemmFp8 {
  static constexpr int loaded_bytes = Config::v_dim * 128;
  static constexpr int ones_bytes = 8 * 128;
  static constexpr int count = Config::v_dim / 2;
  static_assert(Config::keys == 128);

 public:
  using Output = const Arguments&;

  static constexpr int stage_bytes = loaded_bytes + ones_bytes;
  /// This uses most of the type's range.
  static constexpr float weight_exponent = 8;
  static constexpr bool has_headroom = false;
  static constexpr bool sums_rows = true;

  /// The whole block calls this for the stages at `offset` in shared memory, and then synchronizes.
  static INGOT_DEVICE void prepare(int offset) {
    constexpr u32 ones = 0x38383838U;
    if (thread_id() < ones_bytes / 16) {
      for (int stage = 0; stage < Config::stages; ++stage) {
        auto* rows = reinterpret_cast<u32*>(shared_memory() + offset + stage * stage_bytes + loaded_bytes);
        store_vector(rows + 4 * thread_id(), Vector<u32, 4>{{ones, ones, ones, ones}});
      }
    }
    fence_async_proxy();
  }

  static INGOT_DEVICE void load(u32 to, Mbarrier done, const Descriptor& map, int /*column*/, int key,
                                int head, int batch) {
    done.arrive_expecting(loaded_bytes);
    tma_load(to, done, map, key, 0, head, batch);
  }

  INGOT_DEVICE void take_weights(const float (&weights)[64]) {
    INGOT_UNROLL
    for (int i = 0; i < 16; ++i) {
      const float* first = weights + i / 2 * 8 + i % 2 * 2;
      weights_[i] = fn::pack_codes<f8e4m3fn>({first[0], first[1], first[4], first[5]});
    }
  }

  INGOT_DEVICE void rescale(const float (&factors)[2]) {
    factors_[0] = factors[0];
    factors_[1] = factors[1];
  }

  INGOT_DEVICE void start(u32 stage) {
    const u64 values = wgmma_descriptor<128>(stage);
    pin(step_);
    pin(weights_);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) Wgmma::run(step_, weights_ + 4 * i, values + 2 * i, i > 0);
    wgmma_commit();
  }

  INGOT_DEVICE void finish() {
    pin(step_);
    INGOT_UNROLL
    for (int i = 0; i < count; ++i) acc_[i] = fmaf(acc_[i], factors_[i / 2 % 2], step_[i]);
    INGOT_UNROLL
    for (int r = 0; r < 2; ++r) row_sums_[r] = fmaf(row_sums_[r], factors_[r], step_[count + 2 * r]);
  }

  INGOT_DEVICE float row_sum(int r) const { return row_sums_[r]; }

  template <class Problem, class Divide>
  INGOT_DEVICE void store(const Problem& problem, int batch, int head, int query, int /*first_column*/, int r,
                          Divide divided, bool exists) const {
    if (!exists) return;
    const Arguments& args = problem.output;
    const auto row = Epilogue::row(args, 0, (batch * problem.heads.value + head) * problem.queries + query);
    INGOT_UNROLL
    for (int group = 0; group < count / 16; ++group) {
      float results[8];
      INGOT_UNROLL
      for (int i = 0; i < 8; ++i) results[i] = divided(acc_[16 * group + i / 2 * 4 + 2 * r + i % 2]);
      INGOT_UNROLL
      for (int i = 0; i < 8; i += Epilogue::width) {
        const int column = 32 * group + lane_id() % 4 * 8 + i;
        if (column >= problem.value_dim) continue;
        Epilogue::store(args, row, column, Epilogue::columns(args, column),
                        Epilogue::inputs(args, row, column), results + i);
      }
    }
  }

 private:
  float acc_[count] = {};
  float row_sums_[2] = {};
  float factors_[2];
  float step_[count + 4];
  u32 weights_[16];
};
