// The recurrent product in float32 FMAs. A thread holds every gate of one unit, for one slice of K: every
// `slices`-th vector of four. The slices that share a wave add up by shuffles.
#pragma once

#include "kernels/recurrent/recurrent.cuh"

namespace recurrent {

/// Config::units divides the wave or is a multiple of it. A thread has Config::chunks vectors.
template <class Config>
class SimtProduct {
  static constexpr int gates = Config::gates;
  static constexpr int slices = Config::threads / Config::units;
  /// Gives the FMAs independent chains, and the loads time to arrive.
  static constexpr int rows_at_once = smaller(Config::rows, 2);

 public:
  INGOT_DEVICE SimtProduct(const Operands<Config>& in, const Job& job) {
    INGOT_UNROLL
    for (int gate = 0; gate < gates; ++gate) {
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk)
        decode_vector(load_weights<Config, 4>(in, job, gate, unit(), column(chunk)), weights_[gate][chunk]);
    }
  }

  INGOT_DEVICE void multiply(const float* state, float* sums, int rows) const {
    sums += thread_id() / larger(Config::units, wave_size) * Config::rows * Config::sums_pitch + unit();
    INGOT_NO_UNROLL
    for (int first = 0; first < rows; first += rows_at_once) {
      float totals[rows_at_once][gates] = {};
      INGOT_UNROLL
      for (int chunk = 0; chunk < Config::chunks; ++chunk) {
        INGOT_UNROLL
        for (int row = 0; row < rows_at_once; ++row) {
          const auto values = load_vector<4>(state + (first + row) * Config::pitch + column(chunk));
          INGOT_UNROLL
          for (int i = 0; i < 4 * gates; ++i)
            totals[row][i % gates] += weights_[i % gates][chunk][i / gates] * values[i / gates];
        }
      }
      INGOT_UNROLL
      for (int i = 0; i < rows_at_once * gates; ++i) {
        float& total = totals[i / gates][i % gates];
        INGOT_UNROLL
        for (int mask = Config::units; mask < wave_size; mask *= 2) total += shuffle_xor(total, mask);
      }
      INGOT_UNROLL
      for (int i = 0; i < rows_at_once * gates; ++i) {
        if (lane_id() < Config::units)
          sums[(first + i / gates) * Config::sums_pitch + i % gates * Config::units] =
              totals[i / gates][i % gates];
      }
    }
  }

 private:
  static INGOT_DEVICE int unit() { return thread_id() % Config::units; }
  static INGOT_DEVICE int column(int chunk) { return (chunk * slices + thread_id() / Config::units) * 4; }

  float weights_[gates][Config::chunks][4];
};

}  // namespace recurrent
