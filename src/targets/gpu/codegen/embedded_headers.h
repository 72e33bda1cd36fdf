#pragma once

namespace ingot::gpu {

struct EmbeddedHeader {
  /// As kernels include it: "kernels/platform.cuh".
  const char* name;
  const char* text;
};

/// Every target's kernel headers as they were at build time, then an entry whose name is null.
extern const EmbeddedHeader embedded_headers[];

}  // namespace ingot::gpu
