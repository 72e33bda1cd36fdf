#pragma once

#include "targets/gpu/device/gpu_device.h"

/// Large transfers of pageable memory. Many threads copy between it and one pinned window while the device
/// works on the other. Both functions wait for the stream.
namespace ingot::gpu {

/// A host tensor of any strides, and the device address of its dense copy.
struct Upload {
  Tensor source;
  char* destination;
};

/// The destinations must lie in one allocation, since neighbours go as one copy, which may not span two.
void send_staged(GpuDevice& device, const std::vector<Upload>& uploads, Stream stream);
void fetch_staged(GpuDevice& device, const char* from, char* to, std::int64_t bytes, Stream stream);

}  // namespace ingot::gpu
