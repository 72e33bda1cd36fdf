// Passes a recurrent layer's state between the blocks of a cluster. Each block stores its units into every
// block's shared memory, where the bytes complete an mbarrier. Two buffers are enough: a block that sends the
// next state but one has had the next from every other, which has therefore done with this one.
//
// The hardware runs a cluster's blocks together, so their waits end whatever else shares the GPU.
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/recurrent/recurrent.cuh"

namespace recurrent {

template <class Config>
class ClusterExchange {
 public:
  using Held = typename Config::Held;
  static constexpr int buffer = Config::rows * Config::pitch;
  /// The buffers, and then their mbarriers.
  static constexpr int shared_bytes = 2 * buffer * sizeof(Held) + 16;

  INGOT_DEVICE Held* state() const { return reinterpret_cast<Held*>(shared_memory()); }

  INGOT_DEVICE void begin(const Job& job) {
    bytes_ = job.rows * Config::blocks * Config::units * sizeof(Held);
    sync_block();
    // Were two lanes to share this, one would initialise both barriers, which racecheck reports as a hazard.
    if (thread_id() == 0) {
      for (int side = 0; side < 2; ++side) {
        filled(side).initialize(1);
        filled(side).arrive_expecting(bytes_);
      }
    }
    publish_mbarriers<false>();
    share_with_cluster();
  }

  /// The lanes whose units make up 16 bytes each gather them all, and send them to some of the blocks.
  INGOT_DEVICE void publish(i64 step, int row, int unit, float value, bool is_cell) const {
    u32 word = bit_cast<u32>(value);
    if constexpr (sizeof(Held) == 2) {
      const float pair[2] = {value, shuffle_xor(value, 1)};
      word = encode_vector<Held, 2>(pair).words[0];
    }
    const int place = lane_id() % per_vector;
    u32 words[4];
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = shuffle(word, lane_id() - place + i * per_vector / 4);
    const int side = static_cast<int>(step & 1);
    const u32 address = shared_address(state() + side * buffer + row * Config::pitch + unit - place);
    INGOT_UNROLL
    for (int first = 0; first < Config::blocks; first += per_vector) {
      const int rank = first + place;
      if (is_cell && rank < Config::blocks)
        st_async(in_block(address, rank), in_block(filled(side).address, rank), words);
    }
  }

  /// No bytes of the barrier's next phase come before the whole block has passed this one.
  INGOT_DEVICE const Held* receive(i64 step) const {
    const int side = static_cast<int>(step & 1);
    // The next product overwrites the sums. This barrier costs nothing, as the state is still on its way.
    sync_block();
    filled(side).wait(static_cast<int>((step - 1) >> 1 & 1));
    if (thread_id() == 0) filled(side).arrive_expecting(bytes_);
    return state() + side * buffer;
  }

  INGOT_DEVICE void end() const { share_with_cluster(); }

 private:
  static constexpr int per_vector = 16 / sizeof(Held);

  INGOT_DEVICE Mbarrier filled(int side) const {
    return Mbarrier{shared_address(state() + 2 * buffer)}[side];
  }

  int bytes_ = 0;
};

}  // namespace recurrent
