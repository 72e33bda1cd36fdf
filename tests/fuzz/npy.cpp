#include "npy.h"

#include "ingot/error.h"

/// Any bytes give an array whose elements can all be read, or a FileError.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto expected : {ingot::DType::bf16, ingot::DType::f8e5m2, ingot::DType::i4}) {
    try {
      ingot::cli::parse_npy({reinterpret_cast<const char*>(data), size}, "fuzzed", expected).to_doubles();
    } catch (const ingot::FileError&) {
    }
  }
  return 0;
}
