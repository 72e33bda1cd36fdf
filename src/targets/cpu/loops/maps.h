#pragma once

#include "targets/cpu/blocks.h"
#include "targets/cpu/simd/routines.h"

namespace ingot::cpu {

/// The routine for `fn` on operands of a held type. The caller must rule out integer division by zero, and
/// `wrap` the results of a narrower integer type. A lone operand must not repeat.
Map find_map(const Routines& routines, Fn fn, DType held);

/// in[0] + in[1] * in[2].
Map find_multiply_add(const Routines& routines, DType held);

/// Combines one or more adjacent held elements into `total`, which may be the first of them.
void reduce_run(const Routines& routines, Combine combine, DType held, const void* x, std::int64_t count,
                void* total);

/// Replaces each of some adjacent elements of a wide type with the combination of all up to it.
void scan_run(Combine combine, DType wide, void* x, std::int64_t count);

/// Brings held integers into the range of `type`, as storing and loading them would.
void wrap(DType type, void* held, std::int64_t count);

/// Sets held elements to the result of combining no values of `type`.
void fill_with_identity(Combine combine, DType type, void* held, std::int64_t count);

}  // namespace ingot::cpu
