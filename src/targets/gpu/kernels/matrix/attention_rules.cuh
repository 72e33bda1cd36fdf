// What every attention kernel does with a mask's element, and with a row that has no softmax. The portable
// and the Hopper kernels share this, so that they agree on masked rows and NaN.
//
// Config gives these, as ir/ops.h defines them: zero_masked_rows, zero_nan_rows, and replacing_limit if it
// `replaces`.
#pragma once

#include "kernels/prelude.cuh"

template <class Config, class Real, class Mask>
INGOT_DEVICE Real masked_score(Real score, Real scale, Mask element) {
  if constexpr (is_same<Mask, boolean>) {
    if constexpr (Config::replaces) return decode(element) ? score * scale : -infinity;
    return score * scale + (decode(element) ? 0 : -infinity);
  } else {
    const Real term = decode(element);
    const Real sum = score * scale + term;
    return Config::replaces && term <= static_cast<Real>(Config::replacing_limit) ? term : sum;
  }
}

/// Whether a row whose weights add up to `row_sum` gives zeros.
template <class Config, class Real>
INGOT_DEVICE bool gives_zeros(Real row_sum) {
  return Config::zero_nan_rows ? !(row_sum > 0) : Config::zero_masked_rows && row_sum == 0;
}
