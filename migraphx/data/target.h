#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "ingot/tensor.h"

namespace ingot::mgx {

/// One of MIGraphX's targets, and which of Ingot's it means.
struct Target {
  /// "gpu", "cpu" or "ref".
  std::string name;
  std::string backend;
  int ordinal = 0;
};

/// Which GPU "gpu" is: the first that Ingot can use, or the one that the thread has set, as by hipSetDevice.
enum class Gpu : std::uint8_t { first, current };

/// Makes "gpu" mean one of Ingot's targets. Without one, INGOT_MIGRAPHX_GPU may name it.
void set_gpu_target(const std::optional<std::string>& backend);
/// What "gpu" means, but the CPU where there is none.
Target gpu_or_cpu(Gpu which);
Target get_target(const std::string& name, Gpu which);
/// A stream comes with the name of the type that its handle points to.
void require_stream_type(const std::string& name);
/// Null for the host's targets.
std::shared_ptr<Device> device_of(const Target& target);

}  // namespace ingot::mgx
