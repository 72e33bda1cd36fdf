#include "targets/cpu/simd/table.h"

constinit const ingot::cpu::Routines ingot::cpu::baseline_routines = routines_named("baseline");
