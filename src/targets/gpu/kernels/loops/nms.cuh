// Greedy non-maximum suppression. A block takes one class of one image, in batches of one box to a thread.
// All overlaps are found in parallel, and only the choice among a batch's survivors is serial, on bit masks.
#pragma once

#include "kernels/prelude.cuh"

namespace loops {

struct alignas(16) Box {
  float low[2];
  float high[2];

  static INGOT_DEVICE Box from_corners(const float* corners) {
    return {{smaller(corners[0], corners[2]), smaller(corners[1], corners[3])},
            {larger(corners[2], corners[0]), larger(corners[3], corners[1])}};
  }

  INGOT_DEVICE float area() const { return rounded_product(high[0] - low[0], high[1] - low[1]); }

  INGOT_DEVICE float common_length(const Box& other, int axis) const {
    return larger(smaller(high[axis], other.high[axis]) - larger(low[axis], other.low[axis]), 0.0F);
  }

  INGOT_DEVICE float intersection_over_union(const Box& other) const {
    const float common = rounded_product(common_length(other, 0), common_length(other, 1));
    return common > 0 ? common / (area() + other.area() - common) : 0.0F;
  }
};

/// One batch, in shared memory.
template <int size>
struct BoxBatch {
  static constexpr int words = size / 32;

  Box boxes[size];
  /// For each box, the later ones that it would hide.
  u32 hides[size][words];
  /// Whether a box is still in the running, and in the end whether it is kept.
  int alive[size];
  int kept_count;

  INGOT_DEVICE void find_hidden(int own, float threshold) {
    const Box box = boxes[own];
    for (int word = 0; word < words; ++word) {
      u32 mask = 0;
      for (int other = larger(word * 32, own + 1); other < word * 32 + 32; ++other) {
        if (alive[other] != 0 && boxes[other].intersection_over_union(box) > threshold)
          mask |= 1U << (other % 32);
      }
      hides[own][word] = mask;
    }
  }

  /// Keeps at most `room` boxes, and appends them to `kept`.
  INGOT_DEVICE void choose(i64 room, Box* kept) {
    u32 hidden[words] = {};
    int count = 0;
    INGOT_UNROLL
    for (int word = 0; word < words; ++word) {
      INGOT_NO_UNROLL
      for (int bit = 0; bit < 32; ++bit) {
        const int box = word * 32 + bit;
        if (alive[box] == 0 || (hidden[word] >> bit & 1U) != 0 || count >= room) {
          alive[box] = 0;
          continue;
        }
        kept[count++] = boxes[box];
        INGOT_UNROLL
        for (int later = word; later < words; ++later) hidden[later] |= hides[box][later];
      }
    }
    kept_count = count;
  }
};

/// `Nms` is written by providers/loops/nms.cpp.
template <class Nms>
INGOT_DEVICE void run_nms(const Arguments& args) {
  static_assert(sizeof(BoxBatch<Nms::threads>) <= Nms::shared_bytes);
  pdl_launch_dependents();
  pdl_wait();
  auto& batch = *reinterpret_cast<BoxBatch<Nms::threads>*>(shared_memory());
  const int own = thread_id();
  const i64 length = Nms::length(args);
  const i64 row_start = block_id() * length;
  const float* corners = Nms::boxes(args) + block_id() / Nms::classes(args) * length * 4;
  const i64 eligible = smaller(Nms::counts(args)[block_id()], length);
  const i64 limit = *Nms::limit(args);
  const float threshold = *Nms::threshold(args);
  Box* kept = reinterpret_cast<Box*>(Nms::kept_boxes(args)) + row_start;
  boolean* output = Nms::output(args) + row_start;

  i64 kept_count = 0;
  i64 first = 0;
  for (; first < eligible && kept_count < limit; first += Nms::threads) {
    bool alive = first + own < eligible;
    const Box box =
        alive ? Box::from_corners(corners + Nms::order(args)[row_start + first + own] * 4) : Box{};
    for (i64 i = 0; alive && i < kept_count; ++i) alive = !(box.intersection_over_union(kept[i]) > threshold);
    batch.boxes[own] = box;
    batch.alive[own] = alive;
    sync_block();
    if (alive) batch.find_hidden(own, threshold);
    sync_block();
    if (own == 0) batch.choose(limit - kept_count, kept + kept_count);
    sync_block();
    kept_count += batch.kept_count;
    if (first + own < length) output[first + own] = encode<boolean>(batch.alive[own] != 0);
  }
  for (i64 i = first + own; i < length; i += Nms::threads) output[i] = encode<boolean>(false);
}

}  // namespace loops
