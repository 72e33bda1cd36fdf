#include "model/safetensors/safetensors.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "ingot/error.h"

/// Any bytes give tensors whose elements can all be read, and which together are no larger, or a ModelError.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const int file = memfd_create("fuzzed", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();
  try {
    std::size_t bytes = 0;
    for (const auto& [name, stored] : ingot::open_safetensors("/proc/self/fd/" + std::to_string(file))) {
      const ingot::Tensor tensor = stored.read();
      tensor.to_doubles();
      bytes += tensor.bytes();
    }
    if (bytes > size) std::abort();
  } catch (const ingot::ModelError&) {
  }
  return 0;
}
