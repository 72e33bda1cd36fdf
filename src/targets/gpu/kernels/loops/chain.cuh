// Several small steps in one launch. A block takes some rows, such as a token's, through all the steps that
// depend on one another, with a barrier wherever one reads what another has stored. Each step starts at
// another thread, `shift`, so that those between two barriers run side by side.
//
// A step's tiles or items are numbered with the rows outermost, and each row has `each` of them.
#pragma once

#include "kernels/loops/rows.cuh"
#include "kernels/loops/scatter.cuh"

namespace loops {

template <int threads>
struct ChainRows {
  int first;
  int end;

  /// For the block numbered `block` among those that share `rows`.
  INGOT_DEVICE ChainRows(int block, int per_block, int rows)
      : first(block * per_block), end(smaller(first + per_block, rows)) {}

  template <int shift>
  static INGOT_DEVICE int place() {
    return static_cast<unsigned>(thread_id() + threads - shift % threads) % threads;
  }

  template <class Loop, int each, int shift>
  INGOT_DEVICE void pointwise(const Arguments& args) const {
    INGOT_NO_UNROLL
    for (int number = first * each + place<shift>(); number < end * each; number += threads) {
      const typename Loop::Row row = Loop::row(args, number);
      typename Loop::Inputs inputs;
      Loop::load_constants(args, row, 0, inputs);
      Loop::load(args, row, 0, inputs);
      Loop::store(args, row, 0, inputs, {});
    }
  }

  /// A team lies within a wave, and holds its row.
  template <class Loop, int each, int shift>
  INGOT_DEVICE void reduction(const Arguments& args) const {
    const int team = place<shift>() / Loop::team;
    const int in_wave = lane_id() / Loop::team;
    INGOT_NO_UNROLL
    for (int number = first * each + team; number - in_wave < end * each; number += threads / Loop::team)
      RowTeam<Loop>(args, number, end * each).run();
  }

  /// The undo log would otherwise wait for memory at the end of the chain.
  template <class Scatter, int each, int shift>
  INGOT_DEVICE void prepare_update(const Arguments& args) const {
    if (const int number = first * each + place<shift>(); number < end * each)
      Scatterer<Scatter>::prefetch_item(args, number);
  }

  template <class Scatter, int each, int shift>
  INGOT_DEVICE void update(const Arguments& args) const {
    INGOT_NO_UNROLL
    for (int number = first * each + place<shift>(); number < end * each; number += threads)
      Scatterer<Scatter>::run_item(args, number);
  }
};

}  // namespace loops
