#pragma once

#include "targets/gpu/device/driver.h"
#include "targets/sim/kernels/machine.cuh"

namespace ingot::sim {

/// Starts the architecture of every simulated chip: "sim_wave32", "sim_gfx942".
constexpr std::string_view simulated_prefix = "sim_";

/// The chip of the target "sim:NAME", where NAME is 32, 64 or an AMD architecture. Throws an OptionError for
/// any other.
gpu::Chip simulated_chip(std::string_view name);

/// Builds kernels into shared objects with the compiler that built Ingot.
std::shared_ptr<const gpu::Toolchain> make_host_toolchain(gpu::Chip chip);

/// One of those shared objects, loaded.
class HostFunction final : public gpu::Function {
 public:
  HostFunction(const std::string& code, std::string symbol, SimulatedMachine& machine);
  HostFunction(const HostFunction&) = delete;
  HostFunction& operator=(const HostFunction&) = delete;
  ~HostFunction() override;

  std::string name;
  void (*entry)(const void* arguments) = nullptr;
  SimulatedKernelLimits limits = {};

 private:
  void* library_ = nullptr;
};

}  // namespace ingot::sim
