// Loads from global memory that give zeros past an operand's edge, with no branch. A branch around each load
// would cut the mainloop into pieces that the compiler schedules apart, and would make it wait for all the
// loads in flight where it needs only the oldest.
#pragma once

#include "kernels/matrix/amd_instructions.cuh"

namespace amd {

/// What one load instruction gives.
template <int bytes>
using Loaded = Choose<(bytes > 4), Registers<unsigned, (bytes > 4 ? bytes / 4 : 1)>, Unsigned<bytes>>;

/// A descriptor's size, and its last word: 32-bit elements, and on RDNA a range check of the offset alone.
constexpr unsigned buffer_end = 1U << 31;
constexpr unsigned buffer_format = wave_size == 64 ? 0x00020000 : 0x31004000;

template <class T>
INGOT_DEVICE unsigned byte_in_buffer(int offset, bool valid) {
  return valid ? offset * static_cast<unsigned>(sizeof(T)) : buffer_end;
}

#if defined(__HIP__)
/// Not constant to the compiler, which would turn a choice of address back into a branch.
__attribute__((device, used, aligned(16))) static unsigned zeros[4];
#endif

}  // namespace amd

template <int n, class T>
INGOT_DEVICE Vector<T, n> load_or_zeros(const T* from, bool valid) {
#if defined(__HIP__)
  using Address = const __attribute__((address_space(1))) amd::Loaded<n * sizeof(T)>*;
  const amd::Loaded<n * sizeof(T)> loaded = *(valid ? (Address)from : (Address)amd::zeros);
  return bit_cast<Vector<T, n>>(loaded);
#else
  return valid ? load_vector<n>(from) : Vector<T, n>{};
#endif
}

/// A buffer load has its base in scalar registers, and gives zeros for an offset past the buffer's end.
template <int n, class T>
INGOT_DEVICE Vector<T, n> buffer_load(const T* base, int offset, bool valid) {
// These builtins came with clang 19.
#if defined(INGOT_SIMULATED) || __has_builtin(__builtin_amdgcn_raw_buffer_load_b128)
  const auto buffer =
      __builtin_amdgcn_make_buffer_rsrc(const_cast<T*>(base), 0, amd::buffer_end, amd::buffer_format);
  const unsigned byte = amd::byte_in_buffer<T>(offset, valid);
  const auto load = [&] {
    constexpr int bytes = n * sizeof(T);
    if constexpr (bytes == 1) return __builtin_amdgcn_raw_buffer_load_b8(buffer, byte, 0, 0);
    if constexpr (bytes == 2) return __builtin_amdgcn_raw_buffer_load_b16(buffer, byte, 0, 0);
    if constexpr (bytes == 4) return __builtin_amdgcn_raw_buffer_load_b32(buffer, byte, 0, 0);
    if constexpr (bytes == 8) return __builtin_amdgcn_raw_buffer_load_b64(buffer, byte, 0, 0);
    if constexpr (bytes == 16) return __builtin_amdgcn_raw_buffer_load_b128(buffer, byte, 0, 0);
  };
  return bit_cast<Vector<T, n>>(load());
#else
  return load_or_zeros<n>(base + offset, valid);
#endif
}

/// The compiler would take a Vector apart into words, and may fail to join their stores again.
template <class T, int n>
INGOT_DEVICE void store_piece(T* to, const Vector<T, n>& vector) {
  *reinterpret_cast<amd::Loaded<n * sizeof(T)>*>(to) = bit_cast<amd::Loaded<n * sizeof(T)>>(vector);
}
