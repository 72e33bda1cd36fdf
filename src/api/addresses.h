#pragma once

#include "tensor/device.h"

namespace ingot {

/// The kind of memory at any address. What the device's driver does not know counts as the host's.
Memory memory_at(Device& device, const void* address);

/// Waits for every stream of the device, whoever made it.
void synchronize_all_streams(Device& device);

}  // namespace ingot
