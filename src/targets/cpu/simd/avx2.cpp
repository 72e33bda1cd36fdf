#ifdef __x86_64__
#include "targets/cpu/simd/table.h"

constinit const ingot::cpu::Routines ingot::cpu::avx2_routines = routines_named("avx2");

constinit const ingot::cpu::Routines ingot::cpu::avx2_vnni_routines = [] {
  Routines routines = routines_named("avx2 with VNNI");
  routines.multiply_rounded = rounded_routine<VnniDot>;
  return routines;
}();
#endif
