#include "targets/cuda/addresses.h"

#include "base/check.h"
#include "targets/cuda/api.h"

namespace ingot::cuda {

Memory memory_at(const void* address, int ordinal) {
  const SharedLibrary& library = api().library;
  static const INGOT_IMPORT(cuPointerGetAttributes);
  // Unlike the query for one attribute, this succeeds on memory that the driver does not know, with type 0.
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;
  int owner = 0;
  void* answers[] = {&type, &owner};
  check(cuPointerGetAttributes(std::size(attributes), attributes, answers,
                               reinterpret_cast<CUdeviceptr>(address)),
        "looking up an address");
  if (type == 0) return Memory::host;
  if (type == CU_MEMORYTYPE_HOST) return Memory::pinned;
  if (owner != ordinal) fail<InputError>("the address is on GPU {}, but GPU {} is in use", owner, ordinal);
  return Memory::device;
}

int current_device() {
  const SharedLibrary& library = api().library;
  static const INGOT_IMPORT(cuCtxGetDevice);
  CUdevice device = 0;
  return cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
}

std::int64_t free_memory() {
  const SharedLibrary& library = api().library;
  static const INGOT_IMPORT(cuMemGetInfo);
  std::size_t free = 0;
  std::size_t total = 0;
  check(cuMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<std::int64_t>(free);
}

}  // namespace ingot::cuda
