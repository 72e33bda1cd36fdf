// GroupNorm and InstanceNorm of a channels-last tensor that fits in the chip's registers, in one launch.
//
// A cluster takes a slab of whole groups of one image, and its blocks share the pixels. A thread keeps one
// vector of 8 channels, of several pixels. After each pass of reductions, every block sends its groups' sums
// to all the cluster's blocks, which add them in the order of rank.
//
// `Loop` is as codegen/loop_source.h describes it, with a row for each channel and only sums of floats. It
// also has: threads; vectors, of a slab; team, the threads to a vector; unroll, the pixels to a thread;
// parts, the blocks of a cluster; group_size; run, the adjacent channels that always share a group;
// keep_packed(inputs).
#pragma once

#include "kernels/hopper.cuh"
#include "kernels/loops/rows.cuh"

template <class Loop>
class ClusterNorm {
 public:
  INGOT_DEVICE explicit ClusterNorm(const Arguments& args)
      : args_(args),
        vector_(static_cast<u32>(thread_id()) % Loop::vectors),
        member_(static_cast<u32>(thread_id()) / Loop::vectors),
        rank_(static_cast<u32>(block_id()) % parts),
        row_(Loop::row(args, static_cast<u32>(block_id()) / parts * Loop::vectors + vector_)) {}

  INGOT_DEVICE void run() {
    pdl_launch_dependents();
    if constexpr (parts > 1) {
      if (thread_id() < Loop::passes) {
        arrived()[thread_id()].initialize(1);
        arrived()[thread_id()].arrive_expecting(groups * parts * 4);
      }
      publish_mbarriers<true>();
    }
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) Loop::load_constants(args_, row_, clamped(i), inputs_[i]);
    pdl_wait();
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) Loop::load(args_, row_, clamped(i), inputs_[i]);
    run_from<0>();
  }

 private:
  static constexpr int parts = Loop::parts;
  static constexpr int groups = 8 * Loop::vectors / Loop::group_size;
  static constexpr int runs = 8 / Loop::run;
  static constexpr int sums_of_group = Loop::group_size / Loop::run * Loop::team;

  static INGOT_DEVICE Mbarrier arrived() { return {shared_address(shared_memory())}; }
  /// [groups, parts].
  static INGOT_DEVICE float* totals(int pass) {
    return reinterpret_cast<float*>(shared_memory() + 16) + pass * groups * parts;
  }
  /// [runs of the slab, team].
  static INGOT_DEVICE float* sums() { return totals(Loop::passes); }

  INGOT_DEVICE int pixel(int i) const { return (rank_ * Loop::unroll + i) * Loop::team + member_; }
  INGOT_DEVICE int clamped(int i) const { return smaller<int>(pixel(i), Loop::chunk_count(args_) - 1); }
  INGOT_DEVICE bool has(int i) const { return member_ < Loop::team && pixel(i) < Loop::chunk_count(args_); }

  template <int pass>
  INGOT_DEVICE void run_from() {
    if constexpr (pass < Loop::passes)
      Loop::template each_total<pass>(totals_, [](auto& total, int) { total.clear(); });
    INGOT_UNROLL
    for (int i = 0; i < Loop::unroll; ++i) {
      if constexpr (pass > 0) Loop::keep_packed(inputs_[i]);
      if (!has(i)) continue;
      if constexpr (pass < Loop::passes) {
        Loop::template accumulate<pass>(args_, row_, pixel(i), inputs_[i], totals_);
      } else {
        Loop::store(args_, row_, pixel(i), inputs_[i], totals_);
      }
    }
    if constexpr (pass < Loop::passes) {
      Loop::template each_total<pass>(totals_, [this](auto& total, int) { share(total.values, pass); });
      run_from<pass + 1>();
    }
  }

  /// Gives each channel the total of its group.
  INGOT_DEVICE void share(float (&channels)[8], int pass) const {
    INGOT_UNROLL
    for (int run = 0; run < runs; ++run) {
      float sum = channels[run * Loop::run];
      INGOT_UNROLL
      for (int i = 1; i < Loop::run; ++i) sum += channels[run * Loop::run + i];
      if (member_ < Loop::team) sums()[(vector_ * runs + run) * Loop::team + member_] = sum;
    }
    sync_block();
    INGOT_NO_UNROLL
    for (int group = wave_id(); group < groups; group += Loop::threads / wave_size) {
      float sum = 0;
      INGOT_UNROLL
      for (int first = 0; first < sums_of_group; first += wave_size) {
        if (first + lane_id() < sums_of_group) sum += sums()[group * sums_of_group + first + lane_id()];
      }
      INGOT_UNROLL
      for (int mask = 1; mask < wave_size; mask *= 2) sum += shuffle_xor(sum, mask);
      if (lane_id() < parts) send(totals(pass) + group * parts + rank_, sum, pass);
    }
    if constexpr (parts > 1) {
      arrived()[pass].wait(0);
    } else {
      sync_block();
    }
    INGOT_UNROLL
    for (int run = 0; run < runs; ++run) {
      const float* of_group =
          totals(pass) + static_cast<u32>(8 * vector_ + run * Loop::run) / Loop::group_size * parts;
      float sum = of_group[0];
      INGOT_UNROLL
      for (int part = 1; part < parts; ++part) sum += of_group[part];
      INGOT_UNROLL
      for (int i = 0; i < Loop::run; ++i) channels[run * Loop::run + i] = sum;
    }
  }

  /// To the block that has the lane's number.
  static INGOT_DEVICE void send(float* place, float sum, int pass) {
    if constexpr (parts > 1) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                       in_block(shared_address(place), lane_id())),
                   "r"(in_block(arrived()[pass].address, lane_id())), "f"(sum)
                   : "memory");
    } else {
      *place = sum;
    }
  }

  const Arguments& args_;
  const int vector_;
  const int member_;
  const int rank_;
  const typename Loop::Row row_;
  typename Loop::Inputs inputs_[Loop::unroll];
  typename Loop::Totals totals_;
};
