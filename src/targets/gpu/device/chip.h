#pragma once

#include <cstdint>
#include <string>

namespace ingot::gpu {

/// A family of tensor core instructions.
enum class TensorCores : std::uint8_t { none, mma_sync, mfma, wmma };

/// What a GPU can do. Code asks for these features, never for a vendor.
struct Chip {
  /// What the compiler builds for, such as "sm_90a".
  std::string architecture;
  int wave_size = 32;
  /// Streaming multiprocessors, or AMD's compute units.
  int sms = 1;
  /// The most shared memory for one block, and for all the blocks on an SM.
  int shared_bytes_per_block = 48 * 1024;
  int shared_bytes_per_sm = 48 * 1024;
  TensorCores tensor_cores = TensorCores::none;
  /// Whether three tf32 products on the tensor cores are faster than one of float32 FMAs.
  bool fast_tf32 = false;
  /// Whether both halves of a wave must bring the tensor cores the same operands.
  bool repeats_operands = false;
  /// Whether the tensor cores take f8e4m3fn and f8e5m2.
  bool fp8_tensor_cores = false;
  /// Whether they take f8e4m3fnuz and f8e5m2fnuz in their place.
  bool fp8_is_fnuz = false;
  /// Whether shared memory can be filled without passing through registers.
  bool async_copies = true;
  /// Whether, though it lacks those, a wave can load a run of shared memory straight from a buffer, and can
  /// transpose what it reads from there.
  bool direct_loads = false;
  /// Whether one instruction scales two codes of f4e2m1 or f8e4m3fn, and gives them as 16-bit floats.
  bool converts_codes = false;
  /// Whether it has a native kernel for attention in fp8.
  bool fp8_attention = false;
  /// Whether it has a kernel that takes 4-bit codes fastest when they are interleaved.
  bool interleaves_codes = false;
  /// Programmatic dependent launch: whether a kernel may start while the one before it finishes.
  bool pdl = false;
  /// Whether it can start a kernel with all its blocks resident at once.
  bool cooperative_launch = false;
  /// For cost models: dense 16-bit matrix arithmetic, and memory bandwidth.
  double flops_per_second = 1;
  double bytes_per_second = 1;
};

}  // namespace ingot::gpu
