#pragma once

#include "targets/gpu/providers/candidate.h"

/// What the cost models of Hopper's matrix kernels share. Times are in clocks.
namespace ingot::cuda {

/// Registers that a consumer needs beside its accumulators and what it fetches ahead.
constexpr int working_registers = 44;
/// A block's mbarriers, and the kilobyte of shared memory that the system keeps.
constexpr int block_overhead_bytes = 1024 + 512;
/// Bytes a clock from L2 to one SM.
constexpr double sm_intake = 52;
/// What TMA takes for one pixel of up to 128 bytes.
constexpr double pixel_clocks = 2.3;

/// One m64nN wgmma, which reads both operands from shared memory.
double wgmma_clocks(int n);
double epilogue_clocks(const Fused& epilogue, int results, int warpgroups);
/// What split-K adds, for tiles of `n` columns and so many blocks in all.
double split_k_clocks(int n, int splits, double blocks, const gpu::Chip& chip);
/// For a step whose busiest SM, holding this many blocks, computes for so long.
double launch_and_run_microseconds(double clocks, int blocks, const gpu::StepRequest& request);

}  // namespace ingot::cuda
