#pragma once

#include "targets/gpu/device/gpu_device.h"

namespace ingot::gpu {

struct Check {
  std::string name;
  /// Empty if it passed.
  std::string failure;
};

/// The name of the only check, if the kernels could not be built.
constexpr const char* building_check = "building the kernels";

enum class Coverage : std::uint8_t {
  /// A small GEMM for each type of matrix instruction, and attention.
  instructions,
  /// Also other tiles and layouts, and each family of general kernels.
  everything,
};

/// Runs portable kernels on the device, and compares their results with those of the plain evaluator.
std::vector<Check> run_self_test(const std::shared_ptr<GpuDevice>& device, Coverage coverage);

}  // namespace ingot::gpu
