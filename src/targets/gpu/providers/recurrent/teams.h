#pragma once

#include <cstdint>
#include <vector>

#include "ir/ops.h"
#include "targets/gpu/device/chip.h"

/// The ways to spread a recurrent layer over blocks, for kernels/recurrent/recurrent.cuh, and their cost.
namespace ingot::gpu {

/// How the blocks of a team pass the hidden state to each other.
enum class Exchange : std::uint8_t { block, cluster, grid };

/// A layer at the sizes that its kernel is chosen for.
struct RecurrentProblem {
  /// For a state [directions, batch, hidden]. It fixes the width, and guards a symbolic batch to a range.
  RecurrentProblem(const op::Recurrent& layer, const TensorType& state);

  DType dtype;
  int gates;
  std::int64_t directions;
  std::int64_t batch;
  std::int64_t hidden;
};

/// The members are those of the kernel's Config.
struct Team {
  Exchange exchange = Exchange::block;
  bool uses_mma = false;
  int blocks = 1;
  int units = 0;
  int rows = 1;
  int threads = 0;
  int parts = 1;
  int tiles = 0;
  int chunks = 0;
  int polled = 0;
  int pitch = 0;
  int sums_pitch = 0;
  int shared_bytes = 0;
  /// The modelled time of one step of the whole batch, and of what comes before the first.
  double step_microseconds = 0;
  double start_microseconds = 0;
};

/// The best team for each number of units and of rows, of those whose registers hold the weights.
std::vector<Team> teams_for(const RecurrentProblem& problem, Exchange exchange, const Chip& chip);

/// The modelled time of a step as a GEMM and a loop of its own.
double looped_step_microseconds(const RecurrentProblem& problem, const Chip& chip);

}  // namespace ingot::gpu
