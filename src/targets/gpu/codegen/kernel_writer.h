#pragma once

#include <string>
#include <string_view>

#include "targets/gpu/codegen/kernel.h"

namespace ingot::gpu {

/// Gathers a kernel's arguments while its text is written. The functions that return text give a C++
/// expression over `args`, the kernel's `const Arguments&`.
class KernelWriter {
 public:
  explicit KernelWriter(const Schedule& schedule) : schedule_(schedule) {}

  const Schedule& schedule() const { return schedule_; }

  /// A pointer to the view's first element, of the type that `storage_type` names.
  std::string pointer(const View& view);
  /// A `long long` that is a literal if the size is static.
  std::string size(const Dim& value);
  /// A `long long` that is always an argument, so that one compiled kernel serves many sizes.
  std::string argument(const Dim& value);
  std::string argument(LateSize value);
  /// The same as an `int`.
  std::string narrow_argument(const Dim& value);
  /// A `Divisor` of kernels/prelude.cuh: quick division of numbers in [0, 2^31) by an argument in [1, 2^31).
  std::string divisor(const Dim& value);
  /// A `const Descriptor&` in the parameter space.
  std::string descriptor(Descriptor descriptor);
  /// A statement that reports a fault with this message.
  std::string fault(std::string message);
  /// A statement that raises the alarm of the node with this name.
  std::string alarm(std::string name);
  /// A `bool` that tells the kernel to take its last rows first. See directions.h.
  std::string backwards();
  /// A `LaterWeights`, for the kernel to bring into the cache. `own` is any view that it reads in any case.
  std::string later_weights(const View& own);
  /// The number of earlier runs.
  std::string run_count();

  /// The kernel, whose source is kernels/prelude.cuh, the definition of Arguments, and `body`. The caller
  /// sets its grid, threads and shared memory.
  Kernel finish(std::string name, std::string_view body);

 private:
  /// Adds an entry to the kernel's faults, and gives its number in the stage.
  std::string fault_number(std::string entry);

  const Schedule& schedule_;
  Kernel kernel_;
};

/// The kernels' name for an element in memory: DType's own enumerator, such as "f16", "i64" or "boolean".
std::string storage_type(DType type);

/// Whether `value` stays far enough below 2^31 for 32-bit indexing, with room for a tile's overhang. The
/// answer is guarded. It is always false while `force_wide_indices` is set, which is how tests reach the
/// 64-bit kernels.
bool fits_32_bits(const Dim& value);
/// Whether that holds for the view's count of elements and for the offsets that it reaches.
bool fits_32_bits(const View& view);
extern bool force_wide_indices;

}  // namespace ingot::gpu
