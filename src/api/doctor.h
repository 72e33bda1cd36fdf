#pragma once

#include "ingot/options.h"
#include "targets/gpu/self_test.h"

/// What `ingot doctor` finds out about the GPU that `options.target` and `options.device` name. An AMD GPU is
/// taken as it is, whatever its cached self-test says. All throw if there is no such GPU.
namespace ingot {

/// Lines that name the GPU, its figures, and the software in use.
std::vector<std::string> describe_gpu(const Options& options);

/// The whole self-test.
std::vector<gpu::Check> check_gpu(const Options& options);

}  // namespace ingot
