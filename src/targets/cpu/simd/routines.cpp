#include "targets/cpu/simd/routines.h"

#include "targets/cpu/cpu_target.h"

namespace ingot::cpu {

std::vector<const Routines*> usable_routines() {
  std::vector<const Routines*> usable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512_vnni_routines);
    usable.push_back(&avx512_routines);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c")) {
    if (__builtin_cpu_supports("avxvnni")) usable.push_back(&avx2_vnni_routines);
    usable.push_back(&avx2_routines);
  }
#endif
  usable.push_back(&baseline_routines);
  return usable;
}

const Routines& fastest_routines() {
  static const Routines& fastest = *usable_routines().front();
  return fastest;
}

}  // namespace ingot::cpu
