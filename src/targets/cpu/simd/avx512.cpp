#ifdef __x86_64__
#include "targets/cpu/simd/table.h"

constinit const ingot::cpu::Routines ingot::cpu::avx512_routines = routines_named("avx512");

constinit const ingot::cpu::Routines ingot::cpu::avx512_vnni_routines = [] {
  Routines routines = routines_named("avx512 with VNNI");
  routines.multiply_quads = multiply<QuadProduct<0>>;
  routines.multiply_signed_quads = multiply_signed_quads;
  routines.multiply_rounded = rounded_routine<VnniDot>;
  return routines;
}();
#endif
