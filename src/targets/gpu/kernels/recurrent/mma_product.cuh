// The recurrent product on tensor cores, with the weights as mma.sync's A and eight rows of the batch as its
// B. The waves divide the gates' rows and K. Within 32 of K the order is free, so a lane takes eight adjacent
// elements of both operands, which are one load and serve two MMAs.
#pragma once

#include "kernels/matrix/mma_instructions.cuh"
#include "kernels/recurrent/recurrent.cuh"

namespace recurrent {

/// A wave has Config::tiles of 16 rows by Config::chunks of 32 columns, and Config::parts waves share K.
template <class Config>
class MmaProduct {
  using T = typename Config::T;
  static constexpr int tiles = Config::tiles;
  static constexpr int waves_across = Config::threads / wave_size / Config::parts;
  /// An MMA waits for the one before it on the same accumulators.
  static constexpr int chains = tiles < 4 ? 2 : 1;

 public:
  INGOT_DEVICE MmaProduct(const Operands<Config>& in, const Job& job) {
    INGOT_UNROLL
    for (int i = 0; i < 2 * tiles; ++i) {
      const int row = first_row() + 8 * i;
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk) {
        const auto loaded =
            load_weights<Config, 8>(in, job, row / Config::units, row % Config::units, column(chunk));
        INGOT_UNROLL
        for (int word = 0; word < 4; ++word)
          weights_[i / 2][chunk][word / 2][word % 2 * 2 + i % 2] = loaded.words[word];
      }
    }
    // A load and an MMA both want adjacent registers, in different orders. Without an instruction between the
    // two, the compiler keeps the load's order and moves every word again in each step.
    INGOT_UNROLL
    for (int i = 0; i < tiles * Config::chunks * 8; ++i) {
      unsigned& word = weights_[i / 8 / Config::chunks][i / 8 % Config::chunks][i / 4 % 2][i % 4];
      word = shuffle_word(word, lane_id());
    }
  }

  INGOT_DEVICE void multiply(const T* state, float* sums, int rows) const {
    state += lane_id() / 4 % Config::rows * Config::pitch;
    const int own_row = lane_id() % 4 * 2;
    sums += (part() * Config::rows + own_row) * Config::sums_pitch + first_row();
    INGOT_NO_UNROLL
    for (int first = 0; first < (Config::rows <= 8 ? 1 : rows); first += 8) {
      float totals[chains][tiles][4] = {};
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk) {
        const auto values = load_vector<8>(state + first * Config::pitch + column(chunk));
        INGOT_UNROLL
        for (int i = 0; i < 2 * tiles; ++i) {
          const int half = i / tiles;
          mma<T, T>(totals[half % chains][i % tiles], weights_[i % tiles][chunk][half],
                    values.words[2 * half], values.words[2 * half + 1]);
        }
      }
      INGOT_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float total =
              chains == 1 ? totals[0][tile][i] : totals[0][tile][i] + totals[chains - 1][tile][i];
          if (Config::rows >= 8 || own_row + i % 2 < Config::rows)
            sums[(first + i % 2) * Config::sums_pitch + 16 * tile + i / 2 * 8] = total;
        }
      }
    }
  }

 private:
  static INGOT_DEVICE int part() { return wave_id() / waves_across; }
  static INGOT_DEVICE int first_row() { return wave_id() % waves_across * tiles * 16 + lane_id() / 4; }
  static INGOT_DEVICE int column(int chunk) {
    return (part() * Config::chunks + chunk) * 32 + lane_id() % 4 * 8;
  }

  unsigned weights_[tiles][Config::chunks][2][4];
};

}  // namespace recurrent
