#pragma once

#include <string>
#include <vector>

/// What `ingot doctor` finds out about a GPU. An AMD GPU is taken as it is, whatever its cached self-test
/// says. Both functions throw if there is no such GPU.
namespace ingot {

/// Lines that name the GPU, its figures, and the software in use.
std::vector<std::string> describe_gpu(const std::string& target, int device = 0);

struct GpuCheck {
  std::string name;
  /// Empty if it passed.
  std::string failure;
};

/// Compares each family of portable kernels with the reference.
std::vector<GpuCheck> check_gpu(const std::string& target, int device = 0);

}  // namespace ingot
