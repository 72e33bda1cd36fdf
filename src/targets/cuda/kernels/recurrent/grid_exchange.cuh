// Passes a recurrent layer's state between the blocks of a team through global memory. Each step has a
// mailbox of its own, which an earlier kernel has filled with a word that no state is. So a word says by
// itself that it has arrived, and a step costs one store and one load, with no fence and no flag.
//
// Blocks spin on each other, so the launch must be cooperative.
#pragma once

#include "kernels/recurrent/recurrent.cuh"

namespace recurrent {

/// A thread has Config::polled loads in flight.
template <class Config>
class GridExchange {
 public:
  using Held = typename Config::Held;
  static constexpr int shared_bytes = Config::rows * Config::pitch * sizeof(Held);

  /// `mail` is [jobs][steps - 1][rows][blocks * units].
  INGOT_DEVICE GridExchange(void* mail, i64 steps) : all_(static_cast<Held*>(mail)), steps_(steps) {}

  INGOT_DEVICE Held* state() const { return reinterpret_cast<Held*>(shared_memory()); }

  INGOT_DEVICE void begin(const Job& job) {
    mail_ = all_ + (job.number * (steps_ - 1) - 1) * mailbox;
    vectors_ = job.rows * (width / per_vector);
    sync_block();
  }

  INGOT_DEVICE void publish(i64 step, int row, int unit, float value, bool is_cell) const {
    u32 word = bit_cast<u32>(value);
    if constexpr (sizeof(Held) == 2) {
      const float pair[2] = {value, shuffle_xor(value, 1)};
      word = encode_vector<Held, 2>(pair).words[0];
    }
    if (!is_cell || unit * sizeof(Held) % 4 != 0) return;
    Held* place = mail_ + step * mailbox + row * width + unit;
    // That word is a NaN, and stays one with another sign.
    if (word == absent) word = absent >> 1;
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(place), "r"(word) : "memory");
    if (step + prefetched_steps < steps_) prefetch(place + prefetched_steps * mailbox);
  }

  INGOT_DEVICE const Held* receive(i64 step) const {
    // A load that overtakes the stores costs a whole second trip, so they are given a start.
    constexpr unsigned head_start_clocks = 150;
    sync_block();
    for (const unsigned start = clocks(); clocks() - start < head_start_clocks;) {
    }
    const Held* box = mail_ + step * mailbox;
    INGOT_NO_UNROLL
    for (int first = thread_id(); first < vectors_; first += Config::polled * Config::threads) {
      Vector<u32, 4> loaded[Config::polled] = {};
      bool is_missing;
      do {
        INGOT_UNROLL
        for (int i = 0; i < Config::polled; ++i) {
          const int vector = first + i * Config::threads;
          if (i == 0 || vector < vectors_) poll(loaded[i].words, box + vector * per_vector);
        }
        is_missing = false;
        INGOT_UNROLL
        for (int i = 0; i < 4 * Config::polled; ++i) is_missing |= loaded[i / 4].words[i % 4] == absent;
      } while (is_missing);
      INGOT_UNROLL
      for (int i = 0; i < Config::polled; ++i) {
        const unsigned element = (first + i * Config::threads) * per_vector;
        Held* place = state() + element / width * Config::pitch + element % width;
        if (first + i * Config::threads < vectors_) store_vector(reinterpret_cast<u32*>(place), loaded[i]);
      }
    }
    sync_block();
    return state();
  }

  INGOT_DEVICE void end() const { sync_block(); }

 private:
  static constexpr u32 absent = 0xffffffffU;
  static constexpr int width = Config::blocks * Config::units;
  static constexpr int mailbox = Config::rows * width;
  static constexpr int per_vector = 16 / sizeof(Held);
  /// In a long sequence a mailbox has left the cache since it was filled.
  static constexpr int prefetched_steps = 4;

  static INGOT_DEVICE unsigned clocks() {
    unsigned count;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
    return count;
  }

  static INGOT_DEVICE void poll(u32 (&words)[4], const Held* address) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address)
                 : "memory");
  }

  Held* const all_;
  const i64 steps_;
  Held* mail_ = nullptr;
  int vectors_ = 0;
};

}  // namespace recurrent
