#pragma once

#include <string_view>
#include <vector>

#include "targets/gpu/device/chip.h"

namespace ingot::hip {

enum class Generation : std::uint8_t { cdna1, cdna2, cdna3, cdna4, rdna2, rdna3, rdna4 };

/// An architecture, with the figures of its largest product. On RDNA, HIP counts a pair of compute units as
/// one SM.
struct KnownChip {
  std::string_view architecture;
  Generation generation;
  /// As Api::version.
  int first_rocm;
  /// The first from which on hipBLASLt is called, or 0 if it has no kernels for the chip.
  int first_hipblaslt;
  int sms;
  int cache_megabytes;
  /// In float16, on the matrix cores if it has any.
  double teraflops;
  double terabytes_per_second;

  gpu::Chip chip() const;
  /// The compiler flag that tells kernels the generation.
  std::string generation_flag() const;
};

/// For a name such as "gfx942", with or without features such as ":xnack-". Null if it is unknown.
const KnownChip* find_chip(std::string_view architecture);
std::vector<std::string_view> known_architectures();

}  // namespace ingot::hip
