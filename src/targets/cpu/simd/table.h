#pragma once

#include "targets/cpu/simd/bytes.h"
#include "targets/cpu/simd/cells.h"
#include "targets/cpu/simd/codes.h"
#include "targets/cpu/simd/halves.h"
#include "targets/cpu/simd/longs.h"
#include "targets/cpu/simd/maps.h"
#include "targets/cpu/simd/moves.h"
#include "targets/cpu/simd/multiply.h"
#include "targets/cpu/simd/pages.h"
#include "targets/cpu/simd/rounded.h"
#include "targets/cpu/simd/rows.h"
#include "targets/cpu/simd/windows.h"
#include "targets/cpu/simd/winograd.h"

namespace ingot::cpu {
namespace {

/// The routines, for the instruction set that the including file is compiled for.
constexpr Routines routines_named(const char* name) {
  return {.name = name,
          .lanes = lanes,
          .panel_width = panel_width,
          .panel_rows = panel_rows,
          .map = float_map,
          .integer_map = integer_map,
          .long_map = long_map,
          .conversion = conversion,
          .transpose_words = transpose_words<>,
          .gather_words = gather_words,
          .multiply_add = ternary([](auto sum, auto a, auto b) { return sum + a * b; }),
          .scale_sums = ternary(scaled_sum),
          .quantize = quantize,
          .quantize_by_dividing = quantize_by_dividing,
          .dequantize = dequantize,
          .requantize = requantize,
          .softmax_rows = softmax_rows,
          .normalize_rows = normalize_rows,
          .reduce = reduce,
          .reduce_longs = reduce_longs,
          .exponentiate = exponentiate,
          .multiply_floats = multiply<FloatProduct>,
          .multiply_doubles = multiply<DoubleProduct>,
          .multiply_pairs = multiply<PairProduct>,
          .narrow = narrow_routines,
          .multiply_rounded = rounded_routine<PlainDot>,
          .strip_width = strip_width,
          .round_row = round_row,
          .cache = cache_routines,
          .weigh_taps = weigh_taps<>,
          .pool_taps = pool_taps,
          .winograd = {transforms<SmallTile>(), transforms<LargeTile>()},
          .lstm_cell = lstm_cell,
          .gru_cell = gru_cell,
          .tanh_cell = tanh_cell,
          .relu_cell = relu_cell};
}

}  // namespace
}  // namespace ingot::cpu
