#ifdef __x86_64__
#include "targets/cpu/simd/table.h"

constinit const ingot::cpu::Routines ingot::cpu::avx512_routines = routines_named("avx512");
#endif
